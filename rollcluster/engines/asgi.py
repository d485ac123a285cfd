"""What stands between any engine and an ASGI app: control routes, proxies and counts."""

import asyncio
import time
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rollcluster.engines.base import HttpEngine
from rollcluster.wire.messages import Origin
from rollcluster.worker import steering
from rollcluster.worker.logs import log_access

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
        client = scope["client"]
        status, headers, body = await asyncio.get_running_loop().run_in_executor(
            control_threads,
            steering.answer,
            routes[scope["path"]],
            scope["method"],
            scope["query_string"].decode("latin-1"),
            {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]},
            Origin(client[0], int(client[1]), int(scope["server"][1]))
            if client and client[0]
            else None,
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
