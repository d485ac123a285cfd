"""The only worker of a program that has no master, as on a system other than Linux.

Signals take the place of orders, uvicorn serves both kinds of app, and each singleton is a thread.
"""

import asyncio
import inspect
import logging
import os
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import msgspec
from a2wsgi import WSGIMiddleware

from rollcluster import hooks
from rollcluster.app.context import context
from rollcluster.app.loader import Application, interface_of
from rollcluster.common import listening, native, process
from rollcluster.common.activity import ActivityWriter
from rollcluster.engines.base import EngineSetup, HttpEngine
from rollcluster.engines.uvicorn.engine import UvicornEngine
from rollcluster.runner import signals
from rollcluster.runner.function import NOTICE, FunctionEngine, can_hear_of_drain
from rollcluster.runner.lifecycle import Lifecycle
from rollcluster.settings import Settings
from rollcluster.wire.messages import WEB

log = logging.getLogger("rollcluster")

_TICK = 0.1
_RESTART_PAUSE = 1.0


class UnsupervisedWorker(Lifecycle):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._activity = ActivityWriter()
        self._terminations = 0
        self._urls: list[str] = []

    def run(self, app: Application) -> NoReturn:
        context.pool = WEB
        if not app.serves_http:
            self._live(FunctionEngine(app.function or (lambda: None)))
        with ExitStack() as cleanup:
            self._live(self._make_http_engine(app, cleanup))

    def _make_http_engine(self, app: Application, cleanup: ExitStack) -> HttpEngine:
        settings = msgspec.structs.replace(self._settings, control_path="off", max_queue_wait=0)
        if native.is_patched():  # threads are greenlets then, and uvloop would never let them run
            settings = msgspec.structs.replace(settings, loop="asyncio")
        UvicornEngine.check(settings)
        sockets = [listening.listen_for_app(each, settings, cleanup) for each in settings.bind]
        self._urls = [listening.url(each, bool(settings.certfile)) for each in sockets]
        process.drop_privileges(settings.user, settings.group)
        setup = EngineSetup(
            app=app.build(settings),
            settings=settings,
            listeners=[each.detach() for each in sockets],
            activity=self._activity,
            on_release=lambda connection: os.close(connection.fd),
        )
        is_wsgi = interface_of(setup.app, settings) == "wsgi"
        return WsgiOnUvicorn(setup) if is_wsgi else UvicornEngine(setup)

    def _take_signals(self) -> None:
        signals.take_termination(self._terminate)
        signals.give_back_in_children()

    def _terminate(self) -> None:
        self._terminations += 1

    def _direct(self) -> None:
        self._engine.accept()
        if self._urls:
            log.info("listening on %s", ", ".join(self._urls))
        singletons = [
            native.Thread(partial(_keep_running, function))
            for function in hooks.singletons.values()
        ]
        while not self._terminations:
            self._tick()
            time.sleep(_TICK)
        self._drain(singletons)

    def _drain(self, singletons: list[native.Thread]) -> None:
        """A second signal cuts it short."""
        engine = self._engine
        engine.withdraw()  # not `wind_down`, which needs a kind of socket that a Mac lacks
        if isinstance(engine, HttpEngine):
            for listener in engine.listeners:  # or new clients would wait there until the exit
                listener.close()
        self._begin_drain(self._settings.graceful_timeout)
        notice_ends = time.monotonic() + NOTICE
        while self._terminations == 1 and time.monotonic() < self._deadline:
            if isinstance(engine, HttpEngine):
                engine.close_idle()
            may_yet_return = can_hear_of_drain() or time.monotonic() < notice_ends
            awaits_singleton = may_yet_return and any(each.is_alive() for each in singletons)
            if self._has_drained(self._tick()) and not awaits_singleton:
                return
            time.sleep(_TICK)
        self._deadline = time.monotonic()


class WsgiOnUvicorn(UvicornEngine):
    """Its hooks run outside the event loop, as in any WSGI worker."""

    def __init__(self, setup: EngineSetup) -> None:
        def app(environ: Any, start_response: Any) -> Any:
            environ.setdefault("REMOTE_ADDR", "")  # a2wsgi leaves it out on a unix socket
            return setup.app(environ, start_response)

        self._wsgi = WSGIMiddleware(app, workers=setup.settings.threads)
        super().__init__(replace(setup, app=self._wsgi))

    def start(self) -> None:
        # With one thread, what a start hook opens belongs to the thread that serves, as on Linux.
        self._wsgi.executor.submit(hooks.starting.run).result()

    def announce_drain(self) -> None:
        hooks.draining.run()

    def finish(self) -> None:
        hooks.stopping.run()


def _keep_running(singleton: hooks.Function) -> None:
    while not context.is_draining:
        try:
            if inspect.iscoroutine(result := singleton()):
                asyncio.run(result)
            return
        except Exception:
            log.exception("singleton %s failed, and starts again", singleton.__name__)
            time.sleep(_RESTART_PAUSE)
