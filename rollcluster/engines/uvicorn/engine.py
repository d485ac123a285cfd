"""ASGI on uvicorn's protocols. We run the loop ourselves, so that connections can come and go."""

import asyncio
import contextvars
import math
import os
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from email.utils import formatdate
from functools import partial
from importlib import import_module
from typing import Any

# `Config.load` would import these two in each worker, where the template can do it once.
import uvicorn.lifespan.off
import uvicorn.protocols.websockets.auto  # noqa: F401
from uvicorn.config import Config
from uvicorn.importer import ImportFromStringError

from rollcluster.common.descriptors import borrowed_socket, open_socket
from rollcluster.engines.asgi import App
from rollcluster.engines.backlog import StopQueue
from rollcluster.engines.base import HEAD_TIMEOUT, STOP_LINGER, EngineSetup
from rollcluster.engines.limits import TIMED_OUT
from rollcluster.engines.reporting import added_headers
from rollcluster.engines.uvicorn import announced
from rollcluster.engines.uvicorn.protocol import (
    HANDSHAKE_TIMEOUT,
    HttpProtocol,
    ProtocolHost,
    check_private_names,
    extend,
)
from rollcluster.errors import ConfigError
from rollcluster.peers.active import peers
from rollcluster.settings import Settings
from rollcluster.wire.channel import close_all
from rollcluster.wire.messages import IdleConnection, StatusReport

_PROTOCOL_OPTIONS = {
    *("http", "h11_max_incomplete_event_size", "limit_connection_max_age"),
    *("ws", "ws_max_queue", "reset_contextvars"),
}


class UvicornEngine(ProtocolHost):
    @classmethod
    def check(cls, settings: Settings) -> None:
        check_private_names()
        if settings.http2:  # so that workers have it from the template
            import_module("rollcluster.engines.http2.asgi")

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        settings = self.settings
        if settings.max_queue_wait and any(s.family == socket.AF_UNIX for s in self.listeners):
            raise ConfigError(
                "uvicorn cannot tell how long a request has waited on a unix socket; "
                "remove max_queue_wait, or bind to TCP"
            )
        self.config = _load_config(self.front.serve, settings)
        if peers.uvicorn.get("reset_contextvars"):
            self.context = contextvars.Context()
        kind = extend(self.config.http_protocol_class)
        self._can_move = kind.can_move and not self.tls
        self._new_protocol = partial(kind, self)
        self._acceptors: list[asyncio.Task[None]] = []  # the PROXY protocol's servers
        self._servers: list[asyncio.Server] = []
        self._served_options: dict[str, Any] = {}
        self._adoptions: set[asyncio.Task[None]] = set()
        self._sweep()

    def accept(self) -> None:
        self.await_on_loop(self._accept())

    def withdraw(self) -> None:
        self.call_on_loop(self._withdraw)

    def wind_down(self, stop_queue: Sequence[int]) -> None:
        self.call_on_loop(lambda: self._wind_down(stop_queue))

    def shed(self, count: int) -> None:
        self.call_on_loop(lambda: self._shed(count))

    def adopt(self, connection: IdleConnection, *, pinned: bool = False) -> None:
        sock, protocol = open_socket(connection.fd), partial(self._new_protocol, connection, pinned)
        adopting = partial(self.loop.connect_accepted_socket, protocol, sock)
        self.loop.call_soon_threadsafe(self._take_up, sock, adopting)

    def tick(self) -> StatusReport:
        return self.await_on_loop(self._tick())

    def close_idle(self) -> None:
        def close() -> None:
            for protocol in self._protocols():
                if protocol.is_idle and protocol.is_quiet(STOP_LINGER):
                    protocol.transport.close()

        self.call_on_loop(close)

    def cut_connections(self) -> None:
        for websocket in self.websockets():
            _close_websocket(websocket)
        for protocol in self._protocols():
            protocol.transport.close()
        for session in list(self.sessions):
            session.close()

    def answer_open_requests(self) -> None:
        """The loop is blocked, so this writes past it, which TLS does not allow."""
        for protocol in self.state.connections.copy():
            if isinstance(protocol, HttpProtocol) and protocol.scheme == "http":
                cycle = protocol.cycle
                is_open = cycle and not cycle.response_started
                if is_open and not protocol.transport.get_write_buffer_size():
                    with suppress(OSError), borrowed_socket(protocol.fileno()) as sock:
                        sock.send(TIMED_OUT.encode())
                        sock.shutdown(socket.SHUT_WR)

    def begin_http2(self, first: HttpProtocol, received: bytes) -> None:
        from rollcluster.engines.http2.asgi import AsgiSession

        AsgiSession(first).data_received(received)

    def _protocols(self) -> list[HttpProtocol]:
        return [each for each in self.state.connections if isinstance(each, HttpProtocol)]

    def websockets(self) -> list[Any]:
        return [each for each in self.state.connections if not isinstance(each, HttpProtocol)]

    async def _accept(self) -> None:
        if self.limit.is_reached:
            return
        self.is_leaving, self.quota = False, 0
        for protocol in list(self._paused):
            self._resume(protocol)
        await self._listen()

    async def _listen(self) -> None:
        """Called again for a new certificate. The sockets keep their queues meanwhile."""
        self._close_servers()
        self._served_options = options = self._tls_options()
        for listener in self.listeners:
            if self.proxy_rules:
                self._acceptors.append(self.loop.create_task(self._accept_announced(listener)))
                continue
            server = await self.loop.create_server(
                self._new_protocol,
                sock=open_socket(os.dup(listener.fileno())),
                backlog=self.settings.backlog,
                **options,
            )
            self._servers.append(server)

    async def _accept_announced(self, listener: socket.socket) -> None:
        with open_socket(os.dup(listener.fileno())) as own:
            while True:
                self._take_up_new(await announced.accept(own))

    def _tls_options(self) -> dict[str, Any]:
        timeouts = {"ssl_handshake_timeout": HANDSHAKE_TIMEOUT, "ssl_shutdown_timeout": 1}
        return {"ssl": self.tls.context, **timeouts} if self.tls else {}

    def _close_servers(self) -> None:
        while self._servers:
            self._servers.pop().close()
        while self._acceptors:
            self._acceptors.pop().cancel()

    def _withdraw(self) -> None:
        self._close_servers()
        self.is_leaving = True
        self._shed(math.inf)

    def _wind_down(self, fds: Sequence[int]) -> None:
        if self._stop_queue:
            close_all(fds)
            return
        self._stop_queue = queue = StopQueue(fds)
        self.loop.add_reader(queue.fileno(), self._take_queued, queue)
        self._withdraw()
        queue.fill(self.sweep_listeners())

    def _take_queued(self, queue: StopQueue) -> None:
        """One for each turn of the loop, so that a loop that is often blocked takes fewer."""
        try:
            self._take_up_new(open_socket(queue.take()))
        except EOFError:
            self.loop.remove_reader(queue.fileno())
        except OSError:  # another worker was first, or the client has left
            pass

    def _shed(self, count: float) -> None:
        self.quota = math.inf if self.is_leaving else count
        for protocol in self._protocols():
            self.see_off(protocol)

    def _take_up_new(self, sock: socket.socket) -> None:
        async def connect() -> None:
            new = IdleConnection(-1, time.monotonic() + (self.settings.keep_alive or HEAD_TIMEOUT))
            if self.proxy_rules:
                header = await announced.read_header(self.proxy_rules, sock)
                new = new._replace(
                    received=header.unparsed, peer=header.client, server=header.server
                )
            protocol = partial(self._new_protocol, new)
            await self.loop.connect_accepted_socket(protocol, sock, **self._tls_options())

        self._take_up(sock, connect)

    def _take_up(self, sock: socket.socket, connect: Callable[[], Awaitable[object]]) -> None:
        async def take_up() -> None:
            try:
                await connect()
            except OSError:  # the client has left
                sock.close()

        task = self.loop.create_task(take_up())
        self._adoptions.add(task)
        task.add_done_callback(self._adoptions.discard)

    async def _tick(self) -> StatusReport:
        if self._servers and self._served_options != self._tls_options():
            await self._listen()
        if self.is_leaving:
            self._shed(math.inf)
        if self.streams_ended:
            for websocket in self.websockets():
                if _is_accepted(websocket):
                    _close_websocket(websocket)
        if self._swept != int(time.time()):
            self._sweep()
        for session in list(self.sessions):
            session.tick()
        connections = len(self.state.connections) + len(self.sessions)
        connections += len(self._arriving) + len(self._adoptions)
        if self._stop_queue and not self._stop_queue.is_finished():
            self._stop_queue.fill()
            connections += 1
        movable = len(self._protocols()) if self._can_move else 0
        return StatusReport(self.activity.requests, self.activity.errors, connections, movable)

    def _sweep(self) -> None:
        self._swept: int = int(time.time())
        now = time.monotonic()
        date = [(b"date", formatdate(self._swept, usegmt=True).encode())]
        own = self.config.encoded_headers
        self.state.default_headers = date + own if self.settings.date_header else own
        # A failed TLS handshake is never reported to the protocol.
        self._arriving = {key: until for key, until in self._arriving.items() if until > now}
        for protocol in self._protocols():
            if protocol.idle_deadline > now or not protocol.is_answered:
                continue
            if protocol.is_idle:
                if protocol.is_quiet(0):
                    protocol.transport.close()
            elif protocol.idle_deadline + HEAD_TIMEOUT < now:  # a request that never ends
                protocol.transport.close()


def _load_config(app: App, settings: Settings) -> Config:
    """uvicorn's protocols take all from this. What `Front` and the engine do is turned off."""
    given = {name: peers.uvicorn[name] for name in _PROTOCOL_OPTIONS & peers.uvicorn.keys()}
    if given.get("http", "auto") == "auto":
        given["http"] = "httptools"
    config = Config(
        app,
        interface="asgi3",
        lifespan="off",
        log_config=None,
        proxy_headers=False,
        workers=1,
        root_path=settings.root_path,
        headers=added_headers(settings),
        server_header=settings.server_header,
        timeout_keep_alive=math.ceil(settings.keep_alive + HEAD_TIMEOUT),
        ws_max_size=settings.ws_max_size or sys.maxsize,
        ws_ping_interval=settings.ws_ping_interval or None,
        ws_ping_timeout=settings.ws_ping_timeout or None,
        ws_per_message_deflate=settings.ws_per_message_deflate,
        **given,
    )
    try:
        config.load()
    except (ImportError, ImportFromStringError) as error:
        raise ConfigError(
            f"cannot load --http or --ws: {error}; install it, or correct it"
        ) from None
    return config


def _is_accepted(websocket: Any) -> bool:
    """Older releases of uvicorn choose an implementation that has an event for this."""
    if event := getattr(websocket, "handshake_completed_event", None):
        return bool(event.is_set())
    return bool(getattr(websocket, "handshake_complete", True))


def _close_websocket(websocket: Any) -> None:
    if not websocket.transport.is_closing():
        websocket.shutdown()  # with code 1012
