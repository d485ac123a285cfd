"""The HTTP server of `single`: plain uvicorn, with our hooks at the points that a worker has."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import uvicorn
from a2wsgi import WSGIMiddleware

from rollcluster import hooks
from rollcluster.app.context import context
from rollcluster.app.loader import Application, interface_of
from rollcluster.cache.client import lifecycle as cache
from rollcluster.common import listening, process
from rollcluster.engines import tls
from rollcluster.engines.eventloop import choose_loop
from rollcluster.engines.lifespan import Lifespan
from rollcluster.engines.reporting import added_headers
from rollcluster.runner.factory import AppBuilder
from rollcluster.settings import Settings

log = logging.getLogger("rollcluster")


def serve(application: Application, settings: Settings, on_ready: Callable[[], None]) -> None:
    """Serve until SIGINT or SIGTERM."""
    with ExitStack() as cleanup:
        sockets = [listening.listen_for_app(each, settings, cleanup) for each in settings.bind]
        process.drop_privileges(settings.user, settings.group)
        builder = AppBuilder(application, settings)
        server = _SingleServer(builder.build(), settings, on_ready)
        # uvicorn raises its signal again once it has stopped.
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda *_: None)
        with asyncio.Runner(loop_factory=lambda: builder.loop or choose_loop(settings)) as runner:
            runner.run(server.serve(sockets))


class _SingleServer(uvicorn.Server):
    def __init__(self, app: Any, settings: Settings, on_ready: Callable[[], None]) -> None:
        self._settings = settings
        self._on_ready = on_ready
        is_wsgi = interface_of(app, settings) == "wsgi"
        self._wsgi = WSGIMiddleware(app, workers=settings.threads) if is_wsgi else None
        self._app: Any = self._wsgi or app
        self._lifespan = Lifespan(self._app, settings.lifespan)
        super().__init__(_config(self._answer, settings))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._lifespan.startup()
        await self._run(hooks.starting)
        cache.start_listeners(None if self._wsgi else asyncio.get_running_loop())
        urls = [listening.url(each, bool(self._settings.certfile)) for each in sockets or ()]
        await super().startup(sockets)
        self._on_ready()
        log.info("listening on %s", ", ".join(urls))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        context.is_draining = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._run(hooks.draining), self._settings.graceful_timeout)
        await super().shutdown(sockets)
        await self._run(hooks.stopping)
        await self._lifespan.shutdown()

    async def _answer(self, scope: Any, receive: Any, send: Any) -> None:
        await self._app({**scope, "state": dict(self._lifespan.state)}, receive, send)

    async def _run(self, occasion: hooks.Hooks) -> None:
        if not self._wsgi:
            await occasion.arun()
            return
        # With one thread, what a start hook opens belongs to the thread that serves, as on Linux.
        threads = self._wsgi.executor if occasion is hooks.starting else None
        await asyncio.get_running_loop().run_in_executor(threads, occasion.run)


def _config(app: Any, settings: Settings) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        log_config=None,
        access_log=settings.logs_access,
        backlog=settings.backlog,
        root_path=settings.root_path,
        forwarded_allow_ips=list(settings.forwarded_allow_ips),
        headers=added_headers(settings),
        server_header=settings.server_header,
        date_header=settings.date_header,
        limit_concurrency=settings.limit_concurrency or None,
        timeout_keep_alive=round(settings.keep_alive),
        timeout_graceful_shutdown=round(settings.graceful_timeout),
        ws_max_size=settings.ws_max_size,
        ws_ping_interval=settings.ws_ping_interval or None,
        ws_ping_timeout=settings.ws_ping_timeout or None,
        ws_per_message_deflate=settings.ws_per_message_deflate,
    )
    config.load()
    if prepared := tls.prepared():
        config.ssl = prepared.context
        config.ssl.set_alpn_protocols(["http/1.1"])
    return config
