"""The life of an HTTP/2 connection, alike for ASGI and WSGI. zttp parses; subclasses do the I/O.

A connection ends without losing a request. We first limit the client to one stream at a time. The
GOAWAY then goes with the answer that leaves no stream open, so no new request can cross it.

The usual way is to begin with a GOAWAY. But if that finds a stream open, Chromium fails the
requests that it is just starting (`SpdySession::TryCreateStream`), and httpx fails the open ones.
A limit of zero would make httpx fail every later request.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Generic, Protocol, TypeVar

import zttp
from zttp import H2ErrorCode

from rollcluster.engines.base import HEAD_TIMEOUT, STOP_LINGER
from rollcluster.settings import Settings

HIGH_WATER = 256 * 1024  # of what waits in memory, for a stream or a socket
# zttp cuts a connection after this many in all its life, so we ask the client to move before that.
MAX_STREAMS, MAX_RESETS = 4096, 256

_LAST_STREAMS = 256  # twice what a client may have on its way
# A stream that stays open must not keep the client's new requests back for long.
_WAIT_FOR_EACH, _WAIT_FOR_ALL = 1.0, 5.0
# zttp has no call for these frames. The answer to the PING shows that the limit has arrived.
_LIMIT_TO_ONE = bytes.fromhex("000006 04 00 00000000  0003 00000001")
_PING = bytes.fromhex("000008 06 00 00000000  0000000000000000")
# zttp offers WebSockets over HTTP/2, which browsers would then use in place of HTTP/1.1.
_OFFERS_CONNECT, _OFFERS_NO_CONNECT = b"\0\x08\0\0\0\x01", b"\0\x08\0\0\0\0"
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade"),
}

Fields = list[tuple[bytes, bytes]]


class OpenStream(Protocol):
    def take(self, data: bytes) -> None:
        """More of the request's body."""

    def end(self) -> None:
        """The request is whole."""

    def abandon(self) -> None:
        """Nothing more may be sent on it."""


S = TypeVar("S", bound=OpenStream)


class Http2Session(ABC, Generic[S]):
    def __init__(self, settings: Settings, is_leaving: Callable[[], bool]) -> None:
        self.conn = zttp.Connection(zttp.SERVER, zttp.HTTP2)
        self.streams: dict[int, S] = {}  # until their answers are whole
        self.last_used = self._all_sent = monotonic()
        self._is_worker_leaving = is_leaving
        self._keep_alive = settings.keep_alive or STOP_LINGER
        self._newest = self._begun = self._resets = self._discarded = 0
        self._began_leaving = self._last_finished = 0.0
        self._limited_since = math.inf
        self._has_sent_goaway = False

    @abstractmethod
    def open(self, request: zttp.Request) -> S | None:
        """Begin to serve it, or else reset it."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Send it, or keep it until the socket has room."""

    @abstractmethod
    def has_unsent(self) -> bool:
        """Whether the socket has yet to take some of that."""

    @abstractmethod
    def close(self) -> None:
        """Close the socket now, and abandon the streams."""

    def greeting(self) -> bytes:
        self.conn.initiate_connection()
        return self.conn.data_to_send().replace(_OFFERS_CONNECT, _OFFERS_NO_CONNECT)

    def flush(self) -> None:
        self.write(self.conn.data_to_send())

    def receive(self, data: bytes | memoryview) -> None:
        conn, streams = self.conn, self.streams
        try:
            conn.receive_data(data)
            while (event := conn.next_event()) is not zttp.NEED_DATA:
                if isinstance(event, zttp.Request):
                    self._begin(event)
                elif isinstance(event, zttp.Data) and event.stream_id in streams:
                    streams[event.stream_id].take(event.data)
                elif isinstance(event, zttp.Data):
                    self._discard(event)
                elif isinstance(event, zttp.EndOfMessage) and event.stream_id in streams:
                    streams[event.stream_id].end()
                elif isinstance(event, zttp.RstStream):
                    self._note_reset(event.stream_id)
                elif isinstance(event, zttp.WindowUpdate):  # it is reading an answer
                    self.last_used = monotonic()
                elif isinstance(event, zttp.Ping) and event.ack:
                    self._limited_since = monotonic()
        except zttp.RemoteProtocolError:
            self.flush()  # zttp has queued a GOAWAY that says why
            self.close()
        else:
            self._go_away_if_finished()
            self.flush()

    def finish(self, stream_id: int) -> None:
        """Its answer is whole."""
        del self.streams[stream_id]
        self.last_used = self._last_finished = monotonic()
        self._go_away_if_finished()

    def reset(self, stream_id: int, code: H2ErrorCode) -> None:
        self.conn.stream(stream_id).reset(code)
        self._drop(stream_id)

    def tick(self) -> None:
        now = monotonic()
        is_sending = self.conn.has_pending_send() or self.has_unsent()
        quiet = 0 if self.streams or is_sending else now - self.last_used
        if not is_sending:
            self._all_sent = now
        has_stopped_reading = now > max(self._all_sent, self.last_used) + HEAD_TIMEOUT
        if has_stopped_reading or (self._has_sent_goaway and quiet > STOP_LINGER):
            self.close()
        elif self._began_leaving:
            progress = max(self._began_leaving, self._last_finished)
            if now > min(progress + _WAIT_FOR_EACH, self._began_leaving + _WAIT_FOR_ALL):
                self._go_away()
        elif self._is_worker_leaving() or quiet > self._keep_alive:
            self._leave()

    def abandon_streams(self) -> None:
        while self.streams:
            _, stream = self.streams.popitem()
            stream.abandon()

    def _leave(self) -> None:
        if not self._began_leaving:
            self._began_leaving = monotonic()
            self.write(self.conn.data_to_send() + _LIMIT_TO_ONE + _PING)

    def _go_away_if_finished(self) -> None:
        has_answered_since = self._last_finished > self._limited_since
        if has_answered_since and not self.streams and not self.conn.has_pending_send():
            self._go_away()

    def _go_away(self) -> None:
        if not self._has_sent_goaway:
            self._has_sent_goaway, self.last_used = True, monotonic()
            self.conn.close(H2ErrorCode.NO_ERROR, self._newest)
            self.flush()

    def _begin(self, request: zttp.Request) -> None:
        stream_id = request.stream_id
        if self._has_sent_goaway:
            self.reset(stream_id, H2ErrorCode.REFUSED_STREAM)
            return
        self._newest, self.last_used = stream_id, monotonic()
        self._begun += 1
        if self._begun == MAX_STREAMS - _LAST_STREAMS:  # some stream has stayed open
            self._go_away()
        elif self._begun == MAX_STREAMS - 2 * _LAST_STREAMS or self._is_worker_leaving():
            self._leave()
        if request.method == b"CONNECT":
            self.reset(stream_id, H2ErrorCode.HTTP_1_1_REQUIRED)
        elif not request.target.isascii():
            self.reset(stream_id, H2ErrorCode.PROTOCOL_ERROR)
        elif stream := self.open(request):
            self.streams[stream_id] = stream

    def _discard(self, upload: zttp.Data) -> None:
        """It has been answered. Only a long one is stopped, since httpx fails at the reset."""
        self._discarded += len(upload.data)
        stream = self.conn.stream(upload.stream_id)
        if self._discarded > HIGH_WATER and not stream.pending_bytes:  # which a reset would drop
            self._discarded = 0
            stream.reset(H2ErrorCode.NO_ERROR)

    def _note_reset(self, stream_id: int) -> None:
        self._drop(stream_id)
        self._resets += 1
        if self._resets == MAX_RESETS // 2:
            self._leave()
        elif self._resets > MAX_RESETS:  # zttp does not count those that it makes itself
            self.conn.close(H2ErrorCode.ENHANCE_YOUR_CALM, self._newest)
            raise zttp.RemoteProtocolError("too many streams were reset")

    def _drop(self, stream_id: int) -> None:
        if stream := self.streams.pop(stream_id, None):
            self.last_used = monotonic()
            stream.abandon()


def request_fields(request: zttp.Request) -> Fields:
    """With the cookies in one field again, as apps expect them."""
    fields = list(request.headers)
    if len(cookies := [value for name, value in fields if name == b"cookie"]) > 1:
        fields = [(name, value) for name, value in fields if name != b"cookie"]
        fields.append((b"cookie", b"; ".join(cookies)))
    return fields


def answer_fields(fields: Iterable[tuple[bytes, bytes]]) -> Fields:
    """Those of an answer that was written for HTTP/1.1."""
    return [
        (lowered, value.strip(b" \t"))
        for name, value in fields
        if (lowered := name.lower()) not in _HOP_BY_HOP
    ]
