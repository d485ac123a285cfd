"""Runs a plain function as a worker's work: a singleton, or what `start(run=...)` was given."""

import asyncio
import fcntl
import inspect
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

from rollcluster import hooks
from rollcluster.app.context import context
from rollcluster.common import native
from rollcluster.common.process import INTERRUPT_SIGNAL
from rollcluster.engines.base import Engine
from rollcluster.runner import signals
from rollcluster.runner.ending import interrupt_main_thread
from rollcluster.runner.lease import hold_lease
from rollcluster.wire.messages import StatusReport

NOTICE = 1.0  # for a function that cannot know of the drain


def can_hear_of_drain() -> bool:
    return context.is_drain_watched or bool(hooks.draining.functions)


class FunctionEngine(Engine):
    def __init__(
        self, function: hooks.Function, lock_path: str | None = None, lease: str | None = None
    ) -> None:
        self._function = function
        self._lock_path = lock_path
        self._lease = lease
        self._begin = native.Event()
        self._returned = native.Event()
        self._stopped = native.Event()
        self._has_signalled = False
        self._task: asyncio.Task[object] | None = None

    def start(self) -> None:
        if self._lock_path:
            # Held for life. It shuts out a predecessor whose master was killed.
            self._lock = open(self._lock_path, "ab")  # noqa: SIM115
            fcntl.lockf(self._lock, fcntl.LOCK_EX)
        super().start()

    def serve(self) -> None:
        signal.signal(INTERRUPT_SIGNAL, self._raise_exit)
        try:
            self._begin.wait()
            if not context.is_draining and inspect.isawaitable(result := self._function()):
                asyncio.run(self._await(result))
        except SystemExit:
            if not context.is_draining:
                raise
        finally:
            self._returned.set()
        self._stopped.wait()  # it may have left its work to threads

    def signal_app(self, send_signal: Callable[[], None]) -> None:
        if not self._has_signalled:
            send_signal()

    def accept(self) -> None:
        if self._lease:
            hold_lease(self._lease, self._begin.set)
        else:
            self._begin.set()

    def announce_drain(self) -> None:
        super().announce_drain()
        if self.running() and signals.has_app_taken_sigterm():  # that is how it expects to be told
            self._has_signalled = True
            interrupt_main_thread(signal.SIGTERM)
            return
        # A function that never looks at `draining` would hold every reload for the grace period.
        ended = self._returned.wait(NOTICE) if self._begin.is_set() else True
        if not ended and not can_hear_of_drain():
            self._interrupt()

    def stop(self) -> bool:
        self._stopped.set()
        self._begin.set()
        if self.running():
            self._interrupt()
        return self._returned.wait(NOTICE)

    def running(self) -> set[object]:
        return {self} if self._begin.is_set() and not self._returned.is_set() else set()

    def tick(self) -> StatusReport:
        return StatusReport()

    async def _await(self, result: Awaitable[object]) -> None:
        self._task = asyncio.current_task()
        with suppress(asyncio.CancelledError):
            await result

    def _interrupt(self) -> None:
        if self._task:
            with suppress(RuntimeError):  # its loop has closed
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        else:
            interrupt_main_thread()

    def _raise_exit(self, *_: object) -> None:
        if not self._returned.is_set():
            raise SystemExit
