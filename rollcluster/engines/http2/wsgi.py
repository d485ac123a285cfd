"""Serves HTTP/2 to a WSGI app by passing each stream to the engine as a connection of HTTP/1.1.

That goes through a socket pair. So threads, queues, limits, timeouts and slow clients are for a
stream just what they are for any request. One thread does it for all of a worker's sessions.
"""

import logging
import os
import select
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import zttp
from zttp import H2ErrorCode

from rollcluster.common import native
from rollcluster.common.descriptors import open_socket, socket_pair
from rollcluster.engines.http2.session import (
    HIGH_WATER,
    Http2Session,
    answer_fields,
    request_fields,
)
from rollcluster.engines.wsgi.connection import NO_WAIT, HttpConnection
from rollcluster.settings import Settings

log = logging.getLogger("rollcluster")

_TICK = 0.05
_READ = 64 * 1024
_REUSE_WITHIN = 0.25  # the engine closes no idle connection this soon, so none is lost in use


class Gateway:
    """`serve_inner` gives the engine one end of a pair, to serve as a part of that connection."""

    def __init__(
        self,
        settings: Settings,
        serve_inner: Callable[[HttpConnection, int], None],
        is_leaving: Callable[[], bool],
    ) -> None:
        self.settings = settings
        self.serve_inner = serve_inner
        self.is_leaving = is_leaving
        self.sessions: set[WsgiSession] = set()
        self.touched: set[WsgiSession] = set()  # in this round of events
        self._arrivals: deque[tuple[HttpConnection, bytes]] = deque()
        self._epoll = native.epoll()
        self._events: dict[int, int] = {}  # those for which each descriptor is watched
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._wake_event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._stopped = False
        self.watch(self._wake_event, select.EPOLLIN, self._welcome)

    @property
    def count(self) -> int:
        return len(self._arrivals) + len(self.sessions)

    def take(self, connection: HttpConnection, received: bytes) -> None:
        """For any thread. The connection has begun with HTTP/2's preface."""
        self._arrivals.append((connection, received))
        os.eventfd_write(self._wake_event, 1)

    def stop(self) -> None:
        self._stopped = True
        os.eventfd_write(self._wake_event, 1)

    def run(self) -> None:
        next_tick = 0.0
        while not self._stopped:
            self._handle_events(_TICK if self.sessions else -1)
            if monotonic() > next_tick:
                next_tick = monotonic() + _TICK
                for session in list(self.sessions):
                    session.tick()
        self._handle_events(0)  # for the answers to requests that were cut
        for session in list(self.sessions):
            session.close()

    def watch(self, fd: int, events: int, handler: Callable[[int], None]) -> None:
        """With no events it leaves the set, which would still report a hang-up."""
        known = self._events.get(fd, 0)
        if events == known:
            return
        if not events:
            del self._events[fd], self._handlers[fd]
            self._epoll.unregister(fd)
            return
        self._events[fd], self._handlers[fd] = events, handler
        (self._epoll.modify if known else self._epoll.register)(fd, events)

    def _handle_events(self, timeout: float) -> None:
        for fd, events in self._epoll.poll(timeout):
            if handler := self._handlers.get(fd):
                try:
                    handler(events)
                except Exception:  # this thread must live, or all HTTP/2 would stop
                    log.exception("serving HTTP/2 failed")
                    for session in list(self.touched):
                        session.close()
        while self.touched:
            self.touched.pop().end_round()

    def _welcome(self, _: int) -> None:
        os.eventfd_read(self._wake_event)
        while self._arrivals:
            connection, received = self._arrivals[0]
            self.sessions.add(session := WsgiSession(self, connection))
            self._arrivals.popleft()  # only now, or `count` could miss it
            session.receive(received)


class WsgiSession(Http2Session["InnerConnection"]):
    def __init__(self, gateway: Gateway, connection: HttpConnection) -> None:
        super().__init__(gateway.settings, gateway.is_leaving)
        self.gateway = gateway
        self.connection = connection
        self.resting: deque[InnerConnection] = deque()  # the longest first
        self.held: set[InnerConnection] = set()  # their answers wait for the client
        self.full: set[InnerConnection] = set()  # their requests wait for the engine
        self._unsent = bytearray(self.greeting())

    @property
    def is_backed_up(self) -> bool:
        return len(self._unsent) > HIGH_WATER

    def open(self, request: zttp.Request) -> "InnerConnection | None":
        try:
            is_fresh = self.resting and monotonic() < self.resting[-1].rests_until
            inner = self.resting.pop() if is_fresh else InnerConnection(self)
        except OSError:  # out of descriptors
            self.reset(request.stream_id, H2ErrorCode.REFUSED_STREAM)
            return None
        try:
            inner.begin(request)
        except zttp.LocalProtocolError:  # HTTP/1.1 has no way to say it
            inner.abandon()
            self.reset(request.stream_id, H2ErrorCode.PROTOCOL_ERROR)
            return None
        return inner

    def write(self, data: bytes) -> None:
        self._unsent += data
        self.gateway.touched.add(self)

    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def end_round(self) -> None:
        """Send what the events have queued, and choose what to wait for."""
        if self not in self.gateway.sessions:
            return
        try:
            self._send()
        except OSError:
            self.close()
            return
        for inner in list(self.held):
            inner.watch()
        # zttp widens its windows unasked, so only the socket can hold a client back.
        reading = 0 if self.full or self.is_backed_up else select.EPOLLIN
        writing = select.EPOLLOUT if self._unsent else 0
        self.gateway.watch(self.connection.fd, reading | writing, self._on_event)

    def tick(self) -> None:
        while self.resting and monotonic() > self.resting[0].rests_until:
            self.resting.popleft().abandon()
        super().tick()

    def close(self) -> None:
        if self not in self.gateway.sessions:
            return
        with suppress(OSError):
            self._send()
        self.abandon_streams()
        while self.resting:
            self.resting.pop().abandon()
        self.gateway.watch(self.connection.fd, 0, self._on_event)
        self.connection.end_output()
        self.connection.close()
        self.gateway.sessions.remove(self)

    def _send(self) -> None:
        if self._unsent and (sent := self.connection.send(bytes(self._unsent))):
            if self.is_backed_up:
                self.last_used = monotonic()
            del self._unsent[:sent]

    def _on_event(self, events: int) -> None:
        self.gateway.touched.add(self)
        try:
            data = self.connection.receive() if events != select.EPOLLOUT else None
        except OSError:
            self.close()
        else:
            if data:
                self.receive(data)


class InnerConnection:
    """Our end of a socket pair to the engine, which carries one stream after another."""

    def __init__(self, session: WsgiSession) -> None:
        ours, theirs = socket_pair()
        self.rests_until = 0.0
        self._session = session
        self._sock = open_socket(ours)
        self._client = zttp.Connection(zttp.CLIENT)
        self._unsent = bytearray()
        self._is_whole = False
        session.gateway.serve_inner(session.connection, theirs)

    def begin(self, request: zttp.Request) -> None:
        self._stream = self._session.conn.stream(request.stream_id)
        self._is_whole = request.end_stream
        fields = request_fields(request)
        if not (request.end_stream or b"content-length" in dict(fields)):
            fields.append((b"transfer-encoding", b"chunked"))
        self._client.send_request(request.method, request.target, b"1.1", fields)
        if request.end_stream:
            self._client.end_message()
        self._send()

    def take(self, data: bytes) -> None:
        self._pass_on(lambda: self._client.send_data(data))

    def end(self) -> None:
        self._is_whole = True
        self._pass_on(self._client.end_message)

    def abandon(self) -> None:
        self._session.held.discard(self)
        self._session.full.discard(self)
        self._session.gateway.watch(self._sock.fileno(), 0, self._on_event)
        self._sock.close()

    def watch(self) -> None:
        session = self._session
        is_held = session.is_backed_up or self._stream.pending_bytes
        (session.held.add if is_held else session.held.discard)(self)
        (session.full.add if len(self._unsent) > HIGH_WATER else session.full.discard)(self)
        events = (0 if is_held else select.EPOLLIN) | (select.EPOLLOUT if self._unsent else 0)
        session.gateway.watch(self._sock.fileno(), events, self._on_event)

    def _pass_on(self, write: Callable[[], None]) -> None:
        try:
            write()
        except zttp.LocalProtocolError:  # the body does not match its Content-Length
            self._session.reset(self._stream.stream_id, H2ErrorCode.PROTOCOL_ERROR)
        else:
            self._send()

    def _send(self) -> None:
        self._unsent += self._client.data_to_send()
        try:
            if self._unsent:
                del self._unsent[: self._sock.send(self._unsent, NO_WAIT)]
        except BlockingIOError:
            pass
        except OSError:  # the engine wants no more of it, but may have answered
            self._unsent.clear()
        self.watch()

    def _on_event(self, events: int) -> None:
        session = self._session
        session.gateway.touched.add(session)
        if session.streams.get(self._stream.stream_id) is not self:  # closed while it rested
            session.resting.remove(self)
            self.abandon()
            return
        try:
            if events == select.EPOLLOUT or not self._relay(self._sock.recv(_READ, NO_WAIT)):
                self._send()
        except BlockingIOError:
            pass
        except (OSError, zttp.ProtocolError):  # the answer broke off
            session.reset(self._stream.stream_id, H2ErrorCode.INTERNAL_ERROR)
        session.flush()

    def _relay(self, data: bytes) -> bool:
        """Pass on more of the answer, and say whether it is whole."""
        client, stream = self._client, self._stream
        event = client.receive_event(data)
        while event is not zttp.NEED_DATA:
            if isinstance(event, zttp.Response):
                send = (
                    stream.send_informational if event.status_code < 200 else stream.send_response
                )
                send(event.status_code, answer_fields(event.headers))
            elif isinstance(event, zttp.Data):
                stream.send_data(event.data)
            elif isinstance(event, zttp.EndOfMessage):
                stream.end_message()
                self._session.finish(stream.stream_id)
                self._rest()
                return True
            else:
                raise ConnectionResetError
            event = client.next_event()  # type: ignore[assignment]
        return False

    def _rest(self) -> None:
        if self._unsent or not self._is_whole or self._client.should_close():
            self.abandon()
            return
        self._client.start_next_cycle()
        self._session.held.discard(self)
        self.rests_until = monotonic() + _REUSE_WITHIN
        self._session.resting.append(self)
