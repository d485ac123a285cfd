"""Serves the control API on the master's loop, and answers the workers' control routes."""

import asyncio
import logging
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from rollcluster.background import spawn
from rollcluster.control.access import Access
from rollcluster.control.api import create_api, status_of, with_token
from rollcluster.errors import NotRunning
from rollcluster.wire.messages import Steer, Steered
from rollcluster.wire.peer import Peer

if TYPE_CHECKING:
    from rollcluster.master.main import Master

TRAFFIC_SECONDS = 300


class ControlServer:
    def __init__(self, master: "Master") -> None:
        self.master = master
        self.access = Access()
        # Each second's time, requests and errors so far.
        self.traffic: deque[tuple[float, int, int]] = deque(maxlen=TRAFFIC_SECONDS)

    @asynccontextmanager
    async def serving(
        self, sockets: list[socket.socket], admin: socket.socket | None
    ) -> AsyncIterator[None]:
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        api = create_api(self)
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(_serving(api, sockets))
            if admin:
                guarded = with_token(api, self._is_token)
                await stack.enter_async_context(_serving(guarded, [admin]))
            yield

    def tick(self) -> None:
        now, totals = time.time(), self.master.supervisor.totals
        if not self.traffic or abs(now - self.traffic[-1][0]) > 0.9:
            self.traffic.append((now, totals["requests"], totals["errors"]))

    def steer(self, peer: Peer, steer: Steer) -> None:
        async def answer() -> None:
            try:
                peer.send(await self._steer(steer))
            except NotRunning as error:
                peer.send(Steered(503, {"error": str(error)}))

        spawn(answer())

    async def _steer(self, steer: Steer) -> Steered:
        supervisor, caller = self.master.supervisor, steer.caller
        if caller and (refusal := await self.access.refusal(caller, supervisor.settings)):
            return Steered(403, {"error": refusal})
        if steer.action == "reset":
            supervisor.reset()
            return Steered(200, {"state": "reset"})
        entry = supervisor.reload()
        if steer.wait:
            await entry.wait()
        # A traceback can hold secrets, so a caller with no token learns only the outcome.
        has_token = caller and self._is_token(caller.token)
        return Steered(status_of(entry), entry.details() if has_token else entry.outcome())

    def _is_token(self, offered: str | None) -> bool:
        return self.access.is_token(offered, self.master.supervisor.settings)


class _Server(uvicorn.Server):
    """Leaves signals to the master, and does not wake ten times a second."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.running = asyncio.Event()
        self.ended = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        self.running.set()
        await self.ended.wait()


@asynccontextmanager
async def _serving(app: ASGIApp, sockets: list[socket.socket]) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        workers=1,
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)
    # Copies, so that `rollcluster stop` sees the sockets live until the master's last moment.
    task = asyncio.create_task(server.serve([sock.dup() for sock in sockets]))
    await server.running.wait()
    try:
        yield
    finally:
        server.ended.set()
        await task
