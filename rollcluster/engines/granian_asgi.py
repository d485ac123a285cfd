"""ASGI on granian."""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from granian._granian import ASGIWorker

from rollcluster.engines.asgi import Event, Send, front
from rollcluster.engines.granian_server import GranianEngine
from rollcluster.engines.looping import LoopEngine
from rollcluster.wire.messages import Vitals

log = logging.getLogger("rollcluster")

_GOING_AWAY = {"type": "websocket.close", "code": 1012}


class GranianAsgiEngine(GranianEngine, LoopEngine):
    worker_class = ASGIWorker

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._front = front(self)
        self._context = contextvars.copy_context()
        self._arrived: deque[tuple[Any, Event]] = deque()
        self._is_woken = False
        self._websockets: set[Any] = set()

    def on_request(self, protocol: Any, scope: Event) -> None:
        """On granian's thread. Waking the loop is costly, so one wake-up serves all that wait."""
        self._arrived.append((protocol, scope))
        if not self._is_woken:
            self._is_woken = True
            self.loop.call_soon_threadsafe(self._start_tasks, context=self._context)

    on_websocket = on_request

    def websockets(self) -> Collection[Any]:
        return self._websockets

    def tick(self) -> Vitals:
        self.await_on_loop(self._end_streams())
        return super().tick()

    def _start_tasks(self) -> None:
        self._is_woken = False
        while self._arrived:
            task = self.loop.create_task(self._answer(*self._arrived.popleft()))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    async def _answer(self, protocol: Any, scope: Event) -> None:
        scope["state"] = self.lifespan.state.copy()
        scope["root_path"] = root = self.settings.root_path
        if root:
            scope["path"], scope["raw_path"] = (
                root + scope["path"],
                root.encode() + scope["raw_path"],
            )
        is_websocket = scope["type"] == "websocket"
        if is_websocket:
            self._websockets.add(protocol)
        try:
            send = _closing(protocol.send) if self.leaving else protocol.send
            await self._front(scope, protocol.receive, send)
        except Exception:
            log.exception("the app raised an exception")
        finally:
            if is_websocket:
                self._websockets.discard(protocol)
            protocol._close()

    async def _end_streams(self) -> None:
        while self.streams_ended and self._websockets:
            with suppress(Exception):  # it has closed already
                await asyncio.wait_for(self._websockets.pop().send(_GOING_AWAY), 1)


def _closing(send: Send) -> Send:
    async def send_with_close(event: Event) -> None:
        if event["type"] == "http.response.start":
            event = {**event, "headers": [*event.get("headers", ()), (b"connection", b"close")]}
        await send(event)

    return send_with_close
