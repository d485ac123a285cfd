"""A worker's life: startup, work, drain, shutdown and exit, in a cluster or as the only process."""

import math
import signal
import time
from abc import ABC, abstractmethod
from typing import NoReturn

from rollcluster.app.context import context
from rollcluster.cache.client import lifecycle as cache
from rollcluster.common import native, process
from rollcluster.common.activity import ActivityWriter
from rollcluster.engines.base import Engine
from rollcluster.logs import handler as logs
from rollcluster.runner import ending, signals
from rollcluster.settings import Settings
from rollcluster.wire.messages import StatusReport

_UNWIND_WAIT = 1.0


class Lifecycle(ABC):
    """The main thread runs the engine, and a second thread tells the engine what to do."""

    _engine: Engine
    _activity: ActivityWriter
    _settings: Settings

    def __init__(self) -> None:
        self._deadline = math.inf  # the end of the grace period
        self._announcer: native.Thread | None = None  # runs the `on_drain` hooks
        self._failure: BaseException | None = None  # on the second thread
        self._is_cut = False  # the engine did not stop when told, so we interrupt the main thread
        self._has_served = False  # the main thread is back from the engine
        self._serving = native.Lock()  # held until then, so that the second thread can wait
        self._leaving = native.Lock()

    def _live(self, engine: Engine) -> NoReturn:
        self._engine = engine
        engine.start()
        context.has_started = True
        logs.route(self._settings)
        self._take_signals()
        signal.signal(process.INTERRUPT_SIGNAL, self._cut)
        cache.start_listeners(engine.loop)
        self._serving.acquire()
        director = native.Thread(self._direct_and_stop)
        try:
            engine.serve()
        except SystemExit:
            if not self._is_cut:
                raise
        finally:
            self._has_served = True
            self._serving.release()
            self._on_served()
        self._shut_down()
        director.join()  # a thread that holds on to the app would keep Python from finalizing it
        ending.leave(0, self._deadline)

    @abstractmethod
    def _take_signals(self) -> None:
        """On the main thread, after the app's startup, which may have set handlers of its own."""

    @abstractmethod
    def _direct(self) -> None:
        """On the second thread: have the engine accept, and return once it has drained."""

    def _on_served(self) -> None:  # noqa: B027
        """On the main thread, as soon as it is back from the engine."""

    def _begin_drain(self, grace: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + grace)
        if not self._announcer:
            context.is_draining = True
            self._announcer = native.Thread(self._engine.announce_drain)

    def _tick(self) -> StatusReport:
        status = self._engine.tick()
        self._activity.publish()
        return status

    def _has_drained(self, status: StatusReport) -> bool:
        return self._is_announced() and not status.connections and not self._engine.running()

    def _is_announced(self) -> bool:
        return self._announcer is not None and not self._announcer.is_alive()

    def _finish(self) -> None:
        """Run the app's shutdown."""
        self._engine.signal_app(signals.run_apps_sigterm_handler)
        self._engine.finish()
        self._engine.end_leftovers(self._deadline)

    def _direct_and_stop(self) -> None:
        try:
            self._direct()
        except BaseException as error:
            self._failure = error
            self._deadline = time.monotonic()
        if self._engine.stop():
            return
        self._is_cut = True
        ending.interrupt_main_thread()
        if not self._serving.acquire(timeout=_UNWIND_WAIT):
            ending.abort_after(self._shut_down)

    def _cut(self, *_: object) -> None:
        """End the work that has the main thread at the end of the grace period."""
        if self._is_cut and not self._has_served:
            raise SystemExit

    def _shut_down(self) -> None:
        self._leaving.acquire()  # for good: both threads may get here
        if self._failure:
            raise self._failure
        self._finish()
