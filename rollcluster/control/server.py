"""Serves the control API on the master's loop."""

import asyncio
import socket
from importlib import import_module
from typing import Self
from weakref import WeakSet

from rollcluster.common.background import spawn, wait_until
from rollcluster.control.api import ControlApi
from rollcluster.control.http import Handler, Request, Response, converse
from rollcluster.master.parts import Master

_LAST_REQUESTS = 0.03
_LAST_ANSWERS = 1.0


class ControlServer:
    """An async context manager. Connections that come after it are left for the next master."""

    def __init__(self, master: Master) -> None:
        self._resources = master.resources
        self._api = ControlApi(master)
        self._servers: list[asyncio.Server] = []
        self._answering = 0
        self._clients: WeakSet[asyncio.StreamWriter] = WeakSet()

    async def __aenter__(self) -> Self:
        resources, registration, api = self._resources, self._resources.registration, self._api
        if resources.control_socket or resources.admin:  # now, before an upgrade can replace it
            import_module("rollcluster.control.metrics")
        if resources.control_socket:
            await self._listen(resources.control_socket, api.trusting)
        if resources.admin:
            await self._listen(resources.admin, api.guarded)
        registration.on_new_socket = lambda sock: spawn(self._move_to(sock))
        await self._listen(registration.socket, api.trusting)  # last, as `_move_to` expects
        return self

    async def __aexit__(self, *_: object) -> None:
        self._resources.registration.on_new_socket = lambda _: None
        self._api.end_waits()
        for server in self._servers:
            server.close()
        await asyncio.sleep(_LAST_REQUESTS)
        await wait_until(lambda: not self._answering, _LAST_ANSWERS)
        for writer in list(self._clients):
            writer.close()

    async def _move_to(self, sock: socket.socket) -> None:
        self._servers.pop().close()
        await self._listen(sock, self._api.trusting)

    async def _listen(self, sock: socket.socket, handle: Handler) -> None:
        async def answer(request: Request) -> Response:
            self._answering += 1
            try:
                return await handle(request)
            finally:
                self._answering -= 1

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._clients.add(writer)
            spawn(converse(answer, reader, writer))

        # A copy, so that `rollcluster stop` sees the socket live until the master's last moment.
        server = await asyncio.start_server(accept, sock=sock.dup(), backlog=socket.SOMAXCONN)
        self._servers.append(server)
