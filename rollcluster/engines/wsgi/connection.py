"""One client's socket, which we use without ever waiting.

The socket itself stays in blocking mode, because libraries that take it over from the environ
expect that. Each of our own calls asks not to wait instead.
"""

import os
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from rollcluster.common import native
from rollcluster.engines.base import IdleConnection
from rollcluster.engines.tcp import seconds_since_data
from rollcluster.engines.wsgi.request import RequestReader
from rollcluster.settings import MB

STALL_LIMIT = 75.0  # seconds that a head, body or answer may go without progress
MAX_READ = MB  # in one turn, so that others get theirs
NO_WAIT = socket.MSG_DONTWAIT
MORE_FOLLOWS = NO_WAIT | socket.MSG_MORE

_READ = 64 * 1024
_FILE_READ = 256 * 1024
_TLS_RECORD = 16 * 1024
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class TlsStream:
    """Makes a TLS socket's calls behave like a plain one's with `NO_WAIT`."""

    def __init__(self, sock: ssl.SSLSocket) -> None:
        self._sock = sock

    def recv(self, size: int, _flags: int) -> bytes:
        self._sock.setblocking(False)
        try:
            return self._sock.recv(size)  # a whole record, so epoll misses nothing
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None
        finally:
            self._sock.setblocking(True)

    def send(self, data: bytes | memoryview, _flags: int) -> int:
        sent, view = 0, memoryview(data)
        self._sock.setblocking(False)
        try:
            # A record at a time, since what is refused must be offered again at no less a length.
            while sent < len(view) and (more := self._sock.send(view[sent : sent + _TLS_RECORD])):
                sent += more
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        finally:
            self._sock.setblocking(True)
        return sent


class HttpConnection:
    def __init__(
        self,
        sock: socket.socket,
        address: str,
        reader: RequestReader,
        all_open: set["HttpConnection"],
        pinned: bool,
    ) -> None:
        self.fd = sock.fileno()
        self.is_tcp = bool(address)
        self.peer: tuple[str, int] | None = None  # as in `IdleConnection`
        self.server: tuple[str, int] | None = None
        # Reads what precedes the first request, and says whether it is done.
        self.opening: Callable[[HttpConnection], bool] | None = None
        self.preface = b""  # its first bytes, for as long as they could be HTTP/2's
        self.received = 0
        self.is_counted = False  # whether max_requests has counted its current request
        self.active = 0.0  # when this worker last left it idle
        self.idle_deadline = 0.0
        self._open = all_open
        self.set_up(sock, address, reader, pinned)
        all_open.add(self)

    def set_up(
        self, sock: socket.socket, address: str, reader: RequestReader, pinned: bool
    ) -> None:
        """Called again after a PROXY header, which names the client and may be followed by TLS."""
        self.sock = sock
        self.address = address  # empty on a unix socket
        self.reader = reader
        self.is_tls = isinstance(sock, ssl.SSLSocket)
        self.movable = not (self.is_tls or pinned)
        self._stream = TlsStream(sock) if isinstance(sock, ssl.SSLSocket) else sock

    @property
    def can_move_now(self) -> bool:
        return self.movable and not self.is_counted and self.reader.replay is not None

    @property
    def is_in_handshake(self) -> bool:
        return isinstance(self.sock, ssl.SSLSocket) and not self.sock.version()

    def rest(self, now: float, idle_deadline: float) -> None:
        self.active = now
        self.idle_deadline = idle_deadline

    def read(self) -> bool:
        """Parse what has arrived, and say whether a request is complete, or HTTP/2 has begun.

        Raises `BadRequest`, or `OSError` if the client has hung up.
        """
        while self.opening:
            if not self.opening(self):
                return False
        reader = self.reader
        if self.preface or reader.is_complete or (reader.unparsed and reader.feed_unparsed()):
            return True
        enough = self.received + MAX_READ
        size = MAX_READ if reader.request and reader.disk else _READ
        while self.received < enough and (data := self.receive(size)):
            if reader.feed(data):
                return True
        return False

    def receive(self, size: int = _READ) -> bytes | None:
        """None if nothing has arrived. Raises `OSError` if the client has hung up."""
        if self.sock.timeout is not None:  # the app has set one, and we would wait for it
            self.sock.setblocking(True)
        try:
            data = self._stream.recv(size, NO_WAIT)
        except BlockingIOError:
            return None
        if not data:
            raise ConnectionResetError
        self.received += len(data)
        return data

    def skip_input(self) -> bool:
        """After `end_output`: drop what has arrived, and say whether more may."""
        self.sock.setblocking(False)
        try:
            return bool(self.sock.recv(MAX_READ, NO_WAIT))
        except BlockingIOError:
            return True

    def send(self, data: bytes | memoryview, flags: int = NO_WAIT) -> int:
        if self.sock.timeout is not None:
            self.sock.setblocking(True)
        try:
            return self._stream.send(data, flags)
        except BlockingIOError:
            return 0

    def send_file(self, fd: int, offset: int, count: int) -> int:
        if self.is_tls:
            if data := os.pread(fd, min(count, _FILE_READ), offset):
                return self.send(data)
        else:
            self.sock.setblocking(False)  # sendfile has no flag for it
            try:
                if sent := os.sendfile(self.fd, fd, offset, count):
                    return sent
            except BlockingIOError:
                return 0
            finally:
                self.sock.setblocking(True)
        raise EOFError("the file became shorter while it was sent")

    def quiet_for(self) -> float:
        """The seconds since the client's last byte arrived. Only TCP can tell."""
        return seconds_since_data(self.sock) if self.is_tcp else 0

    def has_event(self, wanted: int = 0) -> bool:
        """With nothing wanted: whether the client has surely gone, not just finished sending."""
        poller = native.poll()
        poller.register(self.fd, wanted)
        return bool(poller.poll(0))

    def end_output(self) -> None:
        """Unlike `close`, this reaches the client even if the app has forked."""
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_WR)

    def reset_on_close(self) -> None:
        """Free the kernel's buffers too, and let no client take half an answer for the whole."""
        with suppress(OSError):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    def close(self) -> None:
        if self.reader.request:
            self.reader.discard()
        self.sock.close()
        self._open.discard(self)

    def as_idle(self) -> IdleConnection:
        """What another worker needs to go on with it."""
        deadline = self.idle_deadline or monotonic() + STALL_LIMIT
        received = self.preface or self.reader.replay or b""
        return IdleConnection(self.fd, deadline, received, self.peer, self.server)

    def detach(self) -> None:
        """Like `close`, but the descriptor stays open, in the mode that other workers expect."""
        self.sock.setblocking(False)
        self.sock.detach()
        self.close()
