"""Serves an HTTP/2 connection to an ASGI app, with a task for each stream."""

import asyncio
import logging
from time import monotonic
from typing import Any
from urllib.parse import unquote

import zttp
from uvicorn.protocols.utils import get_client_addr, get_path_with_query_string
from zttp import H2ErrorCode

from rollcluster.engines.asgi import ARRIVED, UNSIZED, Event
from rollcluster.engines.http2.session import (
    HIGH_WATER,
    Http2Session,
    answer_fields,
    request_fields,
)
from rollcluster.engines.reporting import UVICORNS_LINE, uvicorn_access
from rollcluster.engines.uvicorn.protocol import HttpProtocol

log = logging.getLogger("uvicorn.error")


class AsgiSession(Http2Session["AsgiStream"], asyncio.Protocol):
    """Takes the connection over from the protocol that has read the start of the preface."""

    def __init__(self, first: HttpProtocol) -> None:
        self._engine = engine = first.engine
        super().__init__(engine.settings, lambda: engine.is_leaving)
        self.transport = first.transport
        self.app = first.app
        self.logs_access = first.access_log
        self.server_state = engine.state
        self.is_write_paused = False
        self._first = first
        self._senders: list[asyncio.Future[None]] = []  # which wait for room
        self._full: set[AsgiStream] = set()  # their apps have yet to take the body so far
        self._is_reading = True
        self.transport.set_protocol(self)
        self.transport.write(self.greeting())
        engine.sessions.add(self)

    def data_received(self, data: bytes | memoryview) -> None:
        self._first.note_arrival()
        self.receive(data)
        self._wake_senders()

    def connection_lost(self, exc: Exception | None) -> None:
        self._engine.sessions.discard(self)
        self.abandon_streams()
        self._wake_senders()

    def pause_writing(self) -> None:
        self.is_write_paused = True
        self._pace_reading()

    def resume_writing(self) -> None:
        self.is_write_paused, self.last_used = False, monotonic()
        self._pace_reading()
        self._wake_senders()

    def open(self, request: zttp.Request) -> "AsgiStream":
        first, engine = self._first, self._engine
        root_path, path = first.root_path, request.path.decode("ascii")
        scope: dict[str, Any] = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "2",
            "server": first.server,
            "client": first.client,
            "scheme": first.scheme,
            "method": request.method.decode("ascii"),
            "root_path": root_path,
            "path": root_path + (unquote(path) if "%" in path else path),
            "raw_path": root_path.encode("ascii") + request.path,
            "query_string": request.query,
            "headers": request_fields(request),
            "state": first.app_state.copy(),
            "extensions": {"http.response.early_hint": {}, "http.response.trailers": {}},
        }
        if not request.end_stream:
            scope[UNSIZED] = True
        if first.arrived:
            scope[ARRIVED] = first.arrived
        stream = AsgiStream(self, request, scope)
        if engine.limit.is_set:
            engine.count_request()
        engine.start_request(stream.run())
        return stream

    def write(self, data: bytes) -> None:
        if data and not self.transport.is_closing():
            self.transport.write(data)

    def has_unsent(self) -> bool:
        return bool(self.transport.get_write_buffer_size())

    def close(self) -> None:
        self.abandon_streams()
        if self.has_unsent():
            self.transport.abort()
        else:
            self.transport.close()

    async def wait_for_room(self) -> None:
        self._senders.append(waiter := self._engine.loop.create_future())
        await waiter

    def set_full(self, stream: "AsgiStream", is_full: bool) -> None:
        """zttp widens its windows unasked, so only the socket can hold a client back."""
        if is_full != (stream in self._full):
            self._full ^= {stream}
            self._pace_reading()

    def _pace_reading(self) -> None:
        may_read = not (self._full or self.is_write_paused)
        if may_read != self._is_reading and not self.transport.is_closing():
            self._is_reading = may_read
            (self.transport.resume_reading if may_read else self.transport.pause_reading)()

    def _wake_senders(self) -> None:
        while self._senders:
            if not (waiter := self._senders.pop()).done():
                waiter.set_result(None)


class AsgiStream:
    def __init__(self, session: AsgiSession, request: zttp.Request, scope: Any) -> None:
        self._session = session
        self._stream = session.conn.stream(request.stream_id)
        self._scope = scope
        self._is_head = request.method == b"HEAD"
        self._owes_continue = request.expect_continue
        self._body = bytearray()
        self._is_whole = self._has_news = request.end_stream
        self._news: asyncio.Event | None = None  # most apps never wait for any
        self._expected = "http.response.start"  # the app's next event
        self._has_body = True
        self._left: int | None = None  # of the Content-Length
        self._trailers: list[tuple[bytes, bytes]] | None = None
        self._is_gone = False

    def take(self, data: bytes) -> None:
        self._body += data
        self._session.set_full(self, len(self._body) > HIGH_WATER)
        self._tell_app()

    def end(self) -> None:
        self._is_whole = True
        self._tell_app()

    def abandon(self) -> None:
        self._is_gone = True
        self._release()

    async def run(self) -> None:
        try:
            await self._session.app(self._scope, self.receive, self.send)
            if self._expected and not self._is_gone:
                log.error("ASGI callable returned without completing response.")
        except BaseException as error:
            log.error("Exception in ASGI application\n", exc_info=error)
        if self._expected == "http.response.start":
            fields = [(b"content-type", b"text/plain; charset=utf-8")]
            await self.send({"type": "http.response.start", "status": 500, "headers": fields})
            await self.send({"type": "http.response.body", "body": b"Internal Server Error"})
        elif self._expected and not self._is_gone:
            self._session.reset(self._stream.stream_id, H2ErrorCode.INTERNAL_ERROR)
            self._session.flush()

    async def receive(self) -> Event:
        if self._owes_continue and self._expected == "http.response.start" and not self._is_gone:
            self._owes_continue = False
            self._stream.send_informational(100)
            self._session.flush()
        while self._expected and not (self._has_news or self._is_gone):
            self._news = self._news or asyncio.Event()
            self._news.clear()
            await self._news.wait()
        if self._is_gone or not self._expected:
            return {"type": "http.disconnect"}
        body, self._body, self._has_news = bytes(self._body), bytearray(), False
        self._session.set_full(self, False)
        return {"type": "http.request", "body": body, "more_body": not self._is_whole}

    async def send(self, event: Event) -> None:
        if self._is_gone:
            return
        kind, session = event["type"], self._session
        if kind == "http.response.early_hint" and self._expected == "http.response.start":
            self._stream.send_informational(103, [(b"link", link) for link in event["links"]])
        elif kind != self._expected:
            raise RuntimeError(f"expected ASGI message {self._expected or None!r}, got {kind!r}")
        elif kind == "http.response.start":
            self._send_head(event)
        elif kind == "http.response.body":
            self._send_body(event)
        else:
            self._send_trailers(event)
        session.flush()
        while self._expected and (session.is_write_paused or self._stream.pending_bytes):
            if self._is_gone:
                return
            await session.wait_for_room()

    def _send_head(self, event: Event) -> None:
        status, scope = event["status"], self._scope
        fields = answer_fields(event.get("headers", ()))
        self._has_body = not (self._is_head or status in (204, 304))
        for name, value in fields:
            if name == b"content-length" and self._has_body:
                self._left = int(value)
        self._stream.send_response(status, self._session.server_state.default_headers + fields)
        self._expected = "http.response.body"
        if event.get("trailers"):
            self._trailers = []
        if self._session.logs_access:
            client, target = get_client_addr(scope), get_path_with_query_string(scope)
            uvicorn_access.info(UVICORNS_LINE, client, scope["method"], target, "2", status)

    def _send_body(self, event: Event) -> None:
        body, is_last = event.get("body", b""), not event.get("more_body")
        if self._left is not None:
            self._left -= len(body)
            if self._left < 0 or (is_last and self._left):
                raise RuntimeError("the answer's body does not match its Content-Length")
        if body and self._has_body:
            self._stream.send_data(body)
        if is_last and self._trailers is None:
            self._finish(None)
        elif is_last:
            self._expected = "http.response.trailers"

    def _send_trailers(self, event: Event) -> None:
        self._trailers = (self._trailers or []) + answer_fields(event.get("headers", ()))
        if not event.get("more_trailers"):
            are_wanted = (b"te", b"trailers") in self._scope["headers"]
            self._finish(self._trailers if are_wanted else None)

    def _finish(self, trailers: list[tuple[bytes, bytes]] | None) -> None:
        self._stream.end_message(trailers or None)
        self._expected = ""
        self._session.finish(self._stream.stream_id)
        self._release()

    def _release(self) -> None:
        if self._body:
            self._body = bytearray()
            self._session.set_full(self, False)
        self._tell_app()

    def _tell_app(self) -> None:
        self._has_news = True
        if self._news:
            self._news.set()
