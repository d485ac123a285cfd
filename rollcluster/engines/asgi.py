"""What stands between the engine and an ASGI app: control routes, limits, proxies and counts."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic
from typing import Any

from rollcluster.app.steering import MAX_WAITING
from rollcluster.engines.base import HttpEngine
from rollcluster.engines.limits import BODY_TOO_LARGE, OVERLOADED, Limits, Refusal
from rollcluster.engines.reporting import AsgiExchange, AsgiReporter, target_of
from rollcluster.wire.messages import Origin

Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
App = Callable[[Event, Receive, Send], Awaitable[None]]

# With max_queue_wait, the engine puts the time of the request's arrival in the scope.
ARRIVED = "rollcluster.arrived"
UNSIZED = "rollcluster.unsized"  # a body follows, though no header may say so, as in HTTP/2
ANNOUNCED = "rollcluster.announced"  # the client's address is from a PROXY header

_FORWARDING = frozenset({b"x-forwarded-for", b"x-forwarded-proto"})
_NOTABLE = _FORWARDING | {b"content-length", b"transfer-encoding"}


class Front:
    def __init__(self, engine: HttpEngine, concurrency: Callable[[], int]) -> None:
        """`concurrency` gives the number that limit_concurrency bounds."""
        self._engine = engine
        self._app: App = engine.app
        self._activity = engine.activity
        self._concurrency = concurrency
        self._settings = settings = engine.settings
        self.limits = Limits(settings)
        self._has_optional_limits = bool(
            self.limits.checks_head or settings.limit_concurrency or settings.max_queue_wait
        )
        self.reporter = AsgiReporter(settings)
        routes = engine.control.actions
        self._routes = {settings.root_path + path: action for path, action in routes.items()}
        self._control_threads = ThreadPoolExecutor(MAX_WAITING + 1, "rollcluster-control")

    async def serve(self, scope: Event, receive: Receive, send: Send) -> None:
        """The ASGI app that the engine calls."""
        if scope["type"] != "http":
            _apply_forwarding(scope, self._engine)
            return await self._app(scope, receive, send)
        if scope["path"] in self._routes:
            return await self._steer(scope, send)
        app = self._serve_chunked if scope.pop(UNSIZED, False) else self._app
        for name, _ in scope["headers"]:
            if name in _NOTABLE:
                app = self._read_headers(scope, app)
                break
        if self._has_optional_limits and (refusal := self._check_optional_limits(scope)):
            app = partial(_refuse, refusal)
        status = 500  # what the engine answers if the app does not
        answered = 0.0  # the app may run on, with background tasks
        exchange = AsgiExchange(self.reporter, scope) if self.reporter.is_on else None

        async def send_and_note(event: Event) -> None:
            nonlocal status, answered
            if "status" in event:
                status = event["status"]
                if exchange:
                    exchange.headers = list(event.get("headers", ()))  # it may be an iterator
                    event = {**event, "headers": exchange.headers}
            else:
                body = event.get("body", b"")
                if type(body) is not bytes:  # the app could reuse it while it is queued
                    event = {**event, "body": bytes(body)}
                if exchange:
                    exchange.sent += len(body)
                if event.get("more_body"):
                    self._activity.mark_stream(slot)
                else:
                    answered = monotonic()
            await send(event)

        began = monotonic()
        slot = self._activity.begin(scope["method"].encode(), scope["raw_path"], began)
        has_raised = True
        try:
            if exchange:
                exchange.begin()
            await app(scope, receive, send_and_note)
            has_raised = False
        finally:
            seconds = (answered or monotonic()) - began
            self._activity.end(slot, seconds)
            if status >= 500 or (has_raised and not answered):
                self._activity.count_error(scope["method"].encode(), scope["raw_path"])
            if exchange:
                exchange.end(status, seconds)
        return None

    def _read_headers(self, scope: Event, app: App) -> App:
        """Apply a proxy's headers, and return what is to answer, given the body's size."""
        is_forwarded = False
        for name, value in scope["headers"]:
            if name in _FORWARDING:
                is_forwarded = True
            elif name == b"content-length" and int(value) > self.limits.body:
                app = partial(_refuse, BODY_TOO_LARGE)
            elif name == b"transfer-encoding":
                app = self._serve_chunked
        if is_forwarded:
            _apply_forwarding(scope, self._engine)
        return app

    def _check_optional_limits(self, scope: Event) -> Refusal | None:
        settings = self._settings
        if arrived := scope.pop(ARRIVED, None):
            waited = monotonic() - arrived
            self._activity.record_wait(waited)
            if waited > settings.max_queue_wait:
                return OVERLOADED
        if 0 < settings.limit_concurrency < self._concurrency():
            return OVERLOADED
        length = len(scope["method"]) + len(target_of(scope)) - len(settings.root_path)
        return self.limits.check_head(length, scope["headers"])

    async def _serve_chunked(self, scope: Event, receive: Receive, send: Send) -> None:
        """Past max_body the client gets 413, and the app hears that the client has gone."""
        size, has_begun_answer = 0, False

        async def receive_within_limit() -> Event:
            nonlocal size
            if size <= self.limits.body:
                event = await receive()
                size += len(event.get("body", b""))
                if size <= self.limits.body:
                    return event
                if not has_begun_answer:
                    await _refuse(BODY_TOO_LARGE, scope, receive, send)
            return {"type": "http.disconnect"}

        async def send_unless_refused(event: Event) -> None:
            nonlocal has_begun_answer
            if has_begun_answer or size <= self.limits.body:
                has_begun_answer = True
                await send(event)

        try:
            await self._app(scope, receive_within_limit, send_unless_refused)
        except Exception:
            if size <= self.limits.body:  # past the limit, it only reports our disconnect
                raise

    async def _steer(self, scope: Event, send: Send) -> None:
        host, port = scope["client"] or ("", 0)
        status, headers, body = await asyncio.get_running_loop().run_in_executor(
            self._control_threads,
            self._engine.control.answer,
            self._routes[scope["path"]],
            scope["method"],
            scope["query_string"].decode("latin-1"),
            {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]},
            Origin(host, int(port), int(scope["server"][1]))
            if host and ANNOUNCED not in scope
            else None,
        )
        await _answer(send, status.value, headers, body)


async def _refuse(refusal: Refusal, scope: Event, receive: Receive, send: Send) -> None:
    await _answer(send, refusal.status.value, refusal.headers, refusal.body)


async def _answer(send: Send, status: int, headers: list[tuple[str, str]], body: bytes) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers]
    await send({"type": "http.response.start", "status": status, "headers": encoded})
    await send({"type": "http.response.body", "body": body})


def _apply_forwarding(scope: Event, engine: HttpEngine) -> None:
    if not engine.proxies.trusts(scope["client"][0] if scope["client"] else None):
        return
    hops = []
    for name, value in scope["headers"]:
        if name == b"x-forwarded-for":
            hops.append(value.decode("latin-1"))
        elif name == b"x-forwarded-proto" and (
            scheme := engine.proxies.scheme(value.decode("latin-1"))
        ):
            scope["scheme"] = scheme if scope["type"] == "http" else scheme.replace("http", "ws")
    if client := engine.proxies.client_and_port(",".join(hops), believes_any=True):
        scope["client"] = client
