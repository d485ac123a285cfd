"""What stands between any engine and an ASGI app: control routes, proxies, counts and lifespan."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rollcluster.engines.base import HttpEngine
from rollcluster.errors import AppError
from rollcluster.worker import process, steering
from rollcluster.worker.logs import log_access

log = logging.getLogger("rollcluster")

Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
App = Callable[[Event, Receive, Send], Awaitable[None]]


def front(engine: HttpEngine) -> App:
    """Wrap the engine's app. This runs for each request, so it is one flat function."""
    app: App = engine.app
    root = engine.settings.root_path
    routes = {root + path: action for path, action in steering.routes(engine.settings).items()}
    control_threads = ThreadPoolExecutor(steering.MAX_WAITING + 1, "rollcluster-control")

    async def steer(scope: Event, send: Send) -> None:
        status, headers, body = await asyncio.get_running_loop().run_in_executor(
            control_threads,
            steering.answer,
            routes[scope["path"]],
            scope["method"],
            scope["query_string"].decode("latin-1"),
            {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]},
            scope["client"],
            scope["server"] if scope["client"] else None,
        )
        encoded = [(name.encode(), value.encode()) for name, value in headers]
        await send({"type": "http.response.start", "status": status.value, "headers": encoded})
        await send({"type": "http.response.body", "body": body})

    async def serve(scope: Event, receive: Receive, send: Send) -> None:
        if scope["path"] in routes and scope["type"] == "http":
            return await steer(scope, send)
        for name, _ in scope["headers"]:
            if name in _FORWARDING:
                _apply_forwarding(scope, engine)
                break
        engine.requests += 1
        if scope["type"] != "http":
            return await app(scope, receive, send)
        status = 500  # what the engine answers if the app does not

        async def send_and_note(event: Event) -> None:
            nonlocal status
            if "status" in event:
                status = event["status"]
            await send(event)

        began = engine.logs_access and time.monotonic()
        try:
            return await app(scope, receive, send_and_note)
        finally:
            if status >= 500:
                engine.errors += 1
            if began:
                _log(scope, status, time.monotonic() - began)

    return serve


_FORWARDING = frozenset({b"x-forwarded-for", b"x-forwarded-proto"})


def _apply_forwarding(scope: Event, engine: HttpEngine) -> None:
    if not engine.proxies.trusts(scope["client"][0] if scope["client"] else None):
        return
    hops = []
    for name, value in scope["headers"]:
        if name == b"x-forwarded-for":
            hops.append(value.decode("latin-1"))
        elif name == b"x-forwarded-proto":
            secure = engine.proxies.is_secure(value.decode("latin-1"))
            scope["scheme"] = ("http" if scope["type"] == "http" else "ws") + "s" * secure
    if client := engine.proxies.client(",".join(hops)):
        scope["client"] = client, 0


def _log(scope: Event, status: int, seconds: float) -> None:
    target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    client = scope["client"][0] if scope["client"] else ""
    log_access(client, scope["method"], target.decode("latin-1"), status, seconds)


class Lifespan:
    """Runs the lifespan protocol, and tells a startup that failed from an app that has none."""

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
            took_part = self._events.empty() or getattr(self._app, "middleware_stack", 1) is None
            if took_part or self._mode == "on":
                reason = f"lifespan startup raised {process.summary(reply)}"
                remedy = "(if the app has no lifespan, set lifespan to off)"
                raise AppError(f"{reason} {remedy}", process.users_traceback(reply))
        elif reply and reply["type"] == "lifespan.startup.failed":
            details = reply.get("message", "").strip()
            last_line = details.rpartition("\n")[2] or "no reason given"
            raise AppError(f"lifespan startup failed: {last_line}", details)
        elif reply and reply["type"] == "lifespan.startup.complete":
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
