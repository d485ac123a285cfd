"""One client's socket, which we use without ever waiting.

The socket itself stays in blocking mode, because libraries that take it over from the environ
expect that. Each of our own calls asks not to wait instead.
"""

import os
import select
import socket
import ssl
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from wsgiref.types import WSGIEnvironment

from rollcluster.common import native
from rollcluster.common.descriptors import connection_budget
from rollcluster.engines.forwarding import SOCKET_PEER
from rollcluster.engines.proxy_protocol import Endpoint
from rollcluster.engines.tcp import seconds_since_data
from rollcluster.engines.wsgi.request import MAX_REPLAY, RequestRules, WsgiRequest
from rollcluster.settings import MB
from rollcluster.wire.messages import IdleConnection

STALL_LIMIT = 75.0  # seconds that a head, body or answer may go without progress
MAX_READ = MB  # in one turn, so that others get theirs
NO_WAIT = socket.MSG_DONTWAIT
MORE_FOLLOWS = NO_WAIT | socket.MSG_MORE

_READ = 64 * 1024
_FILE_READ = 256 * 1024
_TLS_RECORD = 16 * 1024
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class HttpConnection:
    def __init__(
        self,
        sock: socket.socket,
        environ: WSGIEnvironment,
        rules: RequestRules,
        all_open: set["HttpConnection"],
    ) -> None:
        self.sock = environ["gunicorn.socket"] = sock
        self.fd = sock.fileno()
        self.environ = environ  # what all its requests have in common
        self.is_tcp = bool(environ["REMOTE_ADDR"])
        self.is_tls = self.is_http2 = self.movable = False
        self.is_over_budget = self.fd >= connection_budget()  # then it gets one request only
        self.peer: Endpoint | None = None  # as in `IdleConnection`
        self.server: Endpoint | None = None
        # Reads what precedes the first request, and yields False whenever it must wait.
        self.opening: Iterator[bool] = iter(())
        self.unparsed = b""  # what it has sent, and no request has been fed yet
        self.incoming: WsgiRequest | None = None  # from its first byte until its app is called
        self.answering: WsgiRequest | None = None  # from then until the answer has been sent
        self.received = 0
        self.arrival = 0.0  # of the request with which it waits for a thread
        self.active = 0.0  # when this worker last left it idle
        self.idle_deadline = 0.0
        self._has_ended_output = False
        self._rules = rules
        self._open = all_open
        all_open.add(self)

    @property
    def replay(self) -> bytes | None:
        """The bytes that another worker must parse to go on from here. None if it cannot."""
        if self.incoming:
            return None if self.incoming.is_counted else self.incoming.replay
        return self.unparsed if len(self.unparsed) <= MAX_REPLAY else None

    @property
    def can_move_now(self) -> bool:
        return self.movable and self.replay is not None

    @property
    def is_in_handshake(self) -> bool:
        return isinstance(self.sock, ssl.SSLSocket) and not self.sock.version()

    def announce(self, peer: Endpoint | None, server: Endpoint | None) -> None:
        """Take the two ends from a PROXY header. The environ has them by gunicorn's names."""
        if peer and server:
            self.peer, self.server, environ = peer, server, self.environ
            (peer_host, peer_port), (server_host, server_port) = peer, server
            environ[SOCKET_PEER] = environ["REMOTE_ADDR"]
            environ["PROXY_PROTOCOL"] = "TCP6" if ":" in peer_host else "TCP4"
            environ["REMOTE_ADDR"], environ["REMOTE_PORT"] = peer_host, str(peer_port)
            environ["PROXY_ADDR"], environ["PROXY_PORT"] = server_host, str(server_port)

    def start_tls(self, context: ssl.SSLContext) -> None:
        self.sock = context.wrap_socket(self.sock, server_side=True, do_handshake_on_connect=False)
        self.environ |= {"gunicorn.socket": self.sock, "wsgi.url_scheme": "https"}
        self.is_tls = True

    def rest(self, seconds: float) -> None:
        """It is idle from now, and may stay so for that long."""
        self.answering = None
        self.active = monotonic()
        self.idle_deadline = self.active + seconds

    def read(self) -> bool:
        """Parse what has arrived, and say whether a request is ready, or HTTP/2 has begun.

        Raises `BadRequest`, or `OSError` if the client has hung up.
        """
        if not next(self.opening, True) or self.is_http2:
            return self.is_http2
        request, enough = self.incoming, self.received + MAX_READ
        size = MAX_READ if request and request.disk else _READ
        while not (request and (request.is_ready or request.owes_continue)):
            if self.received >= enough or not (data := self.unparsed or self.receive(size)):
                return False
            self.unparsed = b""
            if not request:
                if not (data := data.lstrip(b"\r\n")):  # some clients end a body with a line break
                    continue
                request = self.incoming = WsgiRequest(self._rules, self.environ.copy())
            request.feed(data)
        return request.is_ready

    def take_request(self) -> WsgiRequest:
        """Take the request that is ready. Nothing more may be read until `end_request`."""
        assert self.incoming
        if self.incoming.is_whole:
            self.incoming.open_body()
        self.answering, self.incoming = self.incoming, None
        return self.answering

    def end_request(self) -> None:
        assert self.answering
        self.unparsed = self.answering.close().lstrip(b"\r\n")

    def drop_incoming(self) -> None:
        if self.incoming:
            self.incoming.close()
            self.incoming = None

    def receive(self, size: int = _READ) -> bytes | None:
        """None if nothing has arrived. Raises `OSError` if the client has hung up."""
        if self.sock.gettimeout() is not None:  # the app has set one, and we would wait for it
            self.sock.setblocking(True)
        try:
            data = self._receive_record(size) if self.is_tls else self.sock.recv(size, NO_WAIT)
        except BlockingIOError:
            return None
        if not data:
            raise ConnectionResetError
        self.received += len(data)
        return data

    def send(self, data: bytes | memoryview, flags: int = NO_WAIT) -> int:
        """Returns how much the socket has taken."""
        if self.is_tls:
            return self._send_records(memoryview(data))
        if self.sock.gettimeout() is not None:
            self.sock.setblocking(True)
        try:
            return self.sock.send(data, flags)
        except BlockingIOError:
            return 0

    def send_file(self, fd: int, offset: int, count: int) -> int:
        with self._not_blocking():
            if not self.is_tls:
                if sent := os.sendfile(self.fd, fd, offset, count):
                    return sent
            elif data := os.pread(fd, min(count, _FILE_READ), offset):
                return self.send(data)
            raise EOFError("the file became shorter while it was sent")
        return 0

    def quiet_for(self) -> float:
        """The seconds since the client's last byte arrived. Only TCP can tell."""
        return seconds_since_data(self.sock) if self.is_tcp else 0

    def has_event(self, wanted: int = 0) -> bool:
        """With nothing wanted: whether the client has surely gone, not just finished sending."""
        poller = native.poll()
        poller.register(self.fd, wanted)
        return bool(poller.poll(0))

    def watch(self, epoll: "select.epoll", events: int) -> None:
        """Have `epoll` report its next such event, and no later one."""
        try:
            epoll.modify(self.fd, events | select.EPOLLONESHOT)
        except FileNotFoundError:
            epoll.register(self.fd, events | select.EPOLLONESHOT)

    def unwatch(self, epoll: "select.epoll") -> None:
        with suppress(OSError, ValueError):  # it was never there, or the app has closed it
            epoll.unregister(self.sock)

    def end_output(self) -> None:
        """Unlike `close`, this reaches the client even if the app has forked."""
        if not self._has_ended_output:
            self._has_ended_output = True
            with suppress(OSError):
                self.sock.shutdown(socket.SHUT_WR)

    def reset_on_close(self) -> None:
        """Free the kernel's buffers too, and let no client take half an answer for the whole."""
        with suppress(OSError):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    def close(self) -> None:
        self.drop_incoming()
        self.opening = iter(())  # an unfinished generator would make a cycle
        self.sock.close()
        self._open.discard(self)

    def as_idle(self) -> IdleConnection:
        """What another worker needs to go on with it."""
        deadline = self.idle_deadline or monotonic() + STALL_LIMIT
        return IdleConnection(self.fd, deadline, self.replay or b"", self.peer, self.server)

    def detach(self) -> None:
        """Like `close`, but the descriptor stays open, in the mode that other workers expect."""
        self.sock.setblocking(False)
        self.sock.detach()
        self.close()

    def _receive_record(self, size: int) -> bytes:
        """`size` must hold a whole TLS record, since epoll cannot see what OpenSSL keeps."""
        with self._not_blocking():
            return self.sock.recv(size)
        raise BlockingIOError

    def _send_records(self, data: memoryview) -> int:
        """A TLS record at a time, since OpenSSL wants all of a refused write offered again."""
        sent = 0
        with self._not_blocking():
            while sent < len(data) and (more := self.sock.send(data[sent : sent + _TLS_RECORD])):
                sent += more
        return sent

    @contextmanager
    def _not_blocking(self) -> Iterator[None]:
        """For calls that take no flags. The block ends where one would have waited."""
        self.sock.setblocking(False)
        try:
            yield
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        finally:
            self.sock.setblocking(True)
