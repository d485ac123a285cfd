"""The life of an HTTP/2 connection, alike for ASGI and WSGI. zttp parses; subclasses do the I/O.

A connection ends in three steps, so that no request is lost. A first GOAWAY asks for no more
streams. A second, once those on their way must have come, names the last that is served, and the
client may send any later one again. The close comes when the open streams have finished.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from time import monotonic
from typing import Generic, Protocol, TypeVar

import zttp
from zttp import H2ErrorCode

from rollcluster.engines.base import HEAD_TIMEOUT, STOP_LINGER
from rollcluster.settings import Settings

HIGH_WATER = 256 * 1024  # of what waits in memory, for a stream or a socket
# zttp cuts a connection after this many in all its life, so we ask the client to move before that.
MAX_STREAMS, MAX_RESETS = 4096, 256

_ROUND_TRIP = 1.0
_PAUSE, _LONGEST_WAIT, _BURST = 0.5, 2.0, 200  # for a pause in a client's streams
_ANY_STREAM = 2**31 - 1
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
    def __init__(self, settings: Settings) -> None:
        self.conn = zttp.Connection(zttp.SERVER, zttp.HTTP2)
        self.streams: dict[int, S] = {}  # until their answers are whole
        self.last_used = self._all_sent = monotonic()
        self._keep_alive = settings.keep_alive or _ROUND_TRIP
        self._newest = self._begun = self._resets = 0
        self._last_served = _ANY_STREAM
        self._second_goaway = math.inf
        self._patience: tuple[float, int] | None = None

    @abstractmethod
    def open(self, request: zttp.Request) -> S | None:
        """Begin to serve it, or else reset it."""

    @abstractmethod
    def flush(self) -> None:
        """Send what `conn` has to send."""

    @abstractmethod
    def has_unsent(self) -> bool:
        """Whether the socket has yet to take some of that."""

    @abstractmethod
    def close(self) -> None:
        """Close the socket now, and abandon the streams."""

    def greeting(self) -> bytes:
        self.conn.initiate_connection()
        return self.conn.data_to_send().replace(_OFFERS_CONNECT, _OFFERS_NO_CONNECT)

    def receive(self, data: bytes | memoryview) -> None:
        conn, streams = self.conn, self.streams
        try:
            conn.receive_data(data)
            while (event := conn.next_event()) is not zttp.NEED_DATA:
                if isinstance(event, zttp.Request):
                    self._begin(event)
                elif isinstance(event, zttp.Data) and event.stream_id in streams:
                    streams[event.stream_id].take(event.data)
                elif isinstance(event, zttp.EndOfMessage) and event.stream_id in streams:
                    streams[event.stream_id].end()
                elif isinstance(event, zttp.RstStream):
                    self._note_reset(event.stream_id)
                elif isinstance(event, zttp.WindowUpdate):  # it is reading an answer
                    self.last_used = monotonic()
        except zttp.RemoteProtocolError:
            self.flush()  # zttp has queued a GOAWAY that says why
            self.close()
        else:
            self.flush()

    def finish(self, stream_id: int, *, is_request_whole: bool) -> None:
        """Its answer is whole."""
        del self.streams[stream_id]
        self.last_used = monotonic()
        # A reset stops the rest of the upload, but would also drop what the answer has queued.
        if not is_request_whole and not (stream := self.conn.stream(stream_id)).pending_bytes:
            stream.reset(H2ErrorCode.NO_ERROR)

    def reset(self, stream_id: int, code: H2ErrorCode) -> None:
        self.conn.stream(stream_id).reset(code)
        self._drop(stream_id)

    def go_away(self) -> None:
        if self._second_goaway == math.inf:
            self._second_goaway = monotonic() + _ROUND_TRIP
            self.conn.close(H2ErrorCode.NO_ERROR, _ANY_STREAM)
            self.flush()

    def tick(self, *, is_leaving: bool) -> None:
        now = monotonic()
        quiet = 0 if self.streams else now - self.last_used
        is_sending = self.conn.has_pending_send() or self.has_unsent()
        if is_leaving or self._begun > MAX_STREAMS - 4 * _BURST:
            self._go_away_in_a_pause(now)
        if quiet > self._keep_alive and not is_sending:
            self.go_away()
        if not is_sending:
            self._all_sent = now
        if now > max(self._all_sent, self.last_used) + HEAD_TIMEOUT:  # it has stopped reading
            self.close()
        elif self._last_served != _ANY_STREAM:
            if quiet > STOP_LINGER and not is_sending:
                self.close()
        elif now > self._second_goaway:
            self._last_served, self.last_used = self._newest, now
            self.conn.close(H2ErrorCode.NO_ERROR, self._newest)
            self.flush()

    def abandon_streams(self) -> None:
        while self.streams:
            self.streams.popitem()[1].abandon()

    def _go_away_in_a_pause(self, now: float) -> None:
        """Chromium fails the requests that it is just starting, as when it has read a page."""
        self._patience = self._patience or (now + _LONGEST_WAIT, self._begun + _BURST)
        until, most = self._patience
        if now > min(self.last_used + _PAUSE, until) or self._begun > most:
            self.go_away()

    def _begin(self, request: zttp.Request) -> None:
        stream_id = request.stream_id
        if stream_id > self._last_served:
            self.reset(stream_id, H2ErrorCode.REFUSED_STREAM)
            return
        self._newest, self.last_used = stream_id, monotonic()
        self._begun += 1
        if self._begun == MAX_STREAMS - 2 * _BURST:
            self.go_away()
        if request.method == b"CONNECT":
            self.reset(stream_id, H2ErrorCode.HTTP_1_1_REQUIRED)
        elif not request.target.isascii():
            self.reset(stream_id, H2ErrorCode.PROTOCOL_ERROR)
        elif stream := self.open(request):
            self.streams[stream_id] = stream

    def _note_reset(self, stream_id: int) -> None:
        self._drop(stream_id)
        self._resets += 1
        if self._resets == MAX_RESETS // 2:
            self.go_away()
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
        fields = [field for field in fields if field[0] != b"cookie"]
        fields.append((b"cookie", b"; ".join(cookies)))
    return fields


def answer_fields(fields: Iterable[tuple[bytes, bytes]]) -> Fields:
    """Those of an answer that was written for HTTP/1.1."""
    return [
        (lowered, value.strip(b" \t"))
        for name, value in fields
        if (lowered := name.lower()) not in _HOP_BY_HOP
    ]
