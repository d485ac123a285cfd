"""Serves the control API on the master's loop."""

import asyncio
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Self

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rollcluster.common.background import spawn
from rollcluster.common.control_socket import credentials
from rollcluster.control.api import ControlApi
from rollcluster.master.parts import Master

_LAST_REQUESTS = 0.03


class ControlServer:
    """An async context manager."""

    def __init__(self, master: Master) -> None:
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        resources, registration = master.resources, master.resources.registration
        self._api = api = ControlApi(master)
        self._on_file = _SocketServer(api.app, registration.socket)
        self._others = [_SocketServer(api.app, registration.abstract_socket, _OwnUserOnly)]
        if resources.control_socket:
            self._others.append(_SocketServer(api.app, resources.control_socket))
        if resources.admin:
            self._others.append(_SocketServer(api.guarded, resources.admin))
        if resources.control_socket or resources.admin:  # now, before an upgrade can replace it
            import_module("rollcluster.control.metrics")
        registration.on_new_socket = self._move_to

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._api.end_waits()
        await asyncio.gather(*(server.finish() for server in [self._on_file, *self._others]))

    def _move_to(self, sock: socket.socket) -> None:
        removed, self._on_file = self._on_file, _SocketServer(self._api.app, sock)
        spawn(removed.finish())


class _OwnUserOnly(HttpToolsProtocol):
    """For the abstract socket, which has no permissions."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if credentials(transport.get_extra_info("socket"))[1] != os.geteuid():
            transport.abort()


class _SocketServer(uvicorn.Server):
    """Starts at once, leaves signals to the master, and does not wake ten times a second."""

    def __init__(
        self,
        app: ASGIApp,
        sock: socket.socket,
        protocol: type[asyncio.Protocol] = HttpToolsProtocol,
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            workers=1,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self._ended = asyncio.Event()
        # A copy, so that `rollcluster stop` sees the socket live until the master's last moment.
        self._task = spawn(self.serve([sock.dup()]))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        """New connections are left for the next master, and the last ones get their answers."""
        await self._ended.wait()
        for listening in self.servers:
            listening.close()
        await asyncio.sleep(_LAST_REQUESTS)

    async def finish(self) -> None:
        self._ended.set()
        await asyncio.wait([self._task])
