"""The part of the ASGI engine that runs the event loop on the main thread, and the lifespan."""

import asyncio
import contextvars
import signal
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import uvicorn
import uvloop  # noqa: F401  (so that workers have it from the template)

from rollcluster import hooks
from rollcluster.engines.base import PULSE, EngineSetup, HttpEngine
from rollcluster.engines.eventloop import cancel_tasks, choose_loop, empty_loop
from rollcluster.engines.lifespan import Lifespan

T = TypeVar("T")

_SIGNAL_WAIT = 0.01  # for the loop to read a signal from its pipe


class LoopEngine(HttpEngine):
    loop: asyncio.AbstractEventLoop

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        self.loop = choose_loop(self.settings)
        # Each request begins with a copy of what the import and the factory have set.
        self.context = contextvars.copy_context()
        self.lifespan = Lifespan(self.app, self.settings.lifespan)
        self.tasks: set[asyncio.Task[None]] = set()
        self.streams_ended = False  # WebSockets are now to be closed, with code 1012
        self._stopped = asyncio.Event()

    @abstractmethod
    def websockets(self) -> Collection[Any]: ...

    @abstractmethod
    def cut_connections(self) -> None:
        """The grace period is over."""

    def start(self) -> None:
        self.loop.run_until_complete(self._start())

    def serve(self) -> None:
        self.loop.run_until_complete(self._serve())

    def signal_app(self, send_signal: Callable[[], None]) -> None:
        async def send_on_loop() -> None:
            send_signal()
            await asyncio.sleep(_SIGNAL_WAIT)

        # The app's handler may stop the loop, or exit.
        with suppress(RuntimeError, SystemExit, asyncio.CancelledError):
            self.loop.run_until_complete(send_on_loop())

    def finish(self) -> None:
        self.loop.run_until_complete(self._finish())

    def end_leftovers(self, deadline: float) -> None:
        empty_loop(self.loop, deadline)

    def announce_drain(self) -> None:
        self.await_on_loop(self._announce_drain())

    def stop(self) -> bool:
        self.loop.call_soon_threadsafe(self._stopped.set)
        return True

    def running(self) -> set[object]:
        return self.call_on_loop(lambda: set[object](self.tasks))

    def await_on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """A blocked loop blocks the caller too, and that silence is how the master finds it."""
        submit = asyncio.run_coroutine_threadsafe
        return self.context.copy().run(submit, coroutine, self.loop).result()

    def call_on_loop(self, function: Callable[[], T]) -> T:
        async def call() -> T:
            return function()

        return self.await_on_loop(call())

    async def _start(self) -> None:
        await self.lifespan.startup()
        await hooks.starting.arun()

    async def _serve(self) -> None:
        self._pulse()
        await self._stopped.wait()
        self.cut_connections()
        await cancel_tasks(self.tasks, 0)

    def _pulse(self) -> None:
        """Shows the watchdog that the loop is not blocked."""
        if not self._stopped.is_set():
            self.pulse_due = time.monotonic() + PULSE
            self.loop.call_later(PULSE, self._pulse)

    async def _announce_drain(self) -> None:
        close_at = time.monotonic() + self.last_word
        # Libraries such as sse-starlette end their streams by wrapping this method.
        server = uvicorn.Server(uvicorn.Config(self.app, log_config=None, workers=1))
        server.handle_exit(signal.SIGTERM, None)
        await hooks.draining.arun()
        if self.websockets():
            await asyncio.sleep(close_at - time.monotonic())
        self.streams_ended = True

    async def _finish(self) -> None:
        await hooks.stopping.arun()
        await self.lifespan.shutdown()
