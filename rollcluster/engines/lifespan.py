"""The ASGI lifespan protocol."""

import asyncio
import logging
from typing import Any

from rollcluster.common import process
from rollcluster.engines.asgi import Event
from rollcluster.errors import AppError
from rollcluster.peers.active import peers

log = logging.getLogger("rollcluster")


class Lifespan:
    """Unlike uvicorn's own, this says why a startup has failed, for the master's report."""

    def __init__(self, app: Any, mode: str) -> None:
        self.state: dict[str, Any] = {}
        self._app = app
        self._mode = mode
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._replies: asyncio.Queue[Event | BaseException | None] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

    async def startup(self) -> None:
        if self._mode == "off":
            return
        self._task = asyncio.create_task(self._run())
        reply = await self._ask("startup")
        if isinstance(reply, BaseException):
            # Starlette has no middleware stack if building it is what failed.
            is_broken = getattr(self._app, "middleware_stack", 1) is None
            reason = f"lifespan startup raised {process.summary(reply)}"
            if is_broken or self._mode == "on":
                raise AppError(reason, process.users_traceback(reply))
            if self._events.empty():  # ASGI's spec has us go on, but this one did look at the event
                log.warning("%s, so the app is served without; `--lifespan on` refuses it", reason)
        elif reply and reply["type"] == "lifespan.startup.failed":
            details = reply.get("message", "").strip()
            last_line = details.rpartition("\n")[2] or "no reason given"
            raise AppError(f"lifespan startup failed: {last_line}", details)
        elif reply and reply["type"] == "lifespan.startup.complete":
            if peers.writes_log:  # scripts and test harnesses wait for these words
                logging.getLogger("uvicorn.error").info("Application startup complete.")
            return
        self._task.cancel()
        self._task = None

    async def shutdown(self) -> None:
        if self._task:
            reply = await self._ask("shutdown")
            if isinstance(reply, BaseException):
                log.error("lifespan shutdown failed", exc_info=reply)
            elif reply and reply["type"] == "lifespan.shutdown.failed":
                log.error("lifespan shutdown failed\n%s", reply.get("message", ""))

    async def _ask(self, step: str) -> Event | BaseException | None:
        self._events.put_nowait({"type": f"lifespan.{step}"})
        return await self._replies.get()

    async def _run(self) -> None:
        versions = {"version": "3.0", "spec_version": "2.0"}
        scope = {"type": "lifespan", "asgi": versions, "state": self.state}
        try:
            await self._app(scope, self._events.get, self._replies.put)
        except BaseException as error:
            self._replies.put_nowait(error)
        else:
            self._replies.put_nowait(None)
