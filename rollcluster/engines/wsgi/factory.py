"""Makes a connection of each socket, whether it is new or comes from another worker."""

import os
import socket
from collections.abc import Iterator
from time import monotonic
from typing import Any
from wsgiref.types import WSGIEnvironment

from rollcluster.common import native
from rollcluster.common.descriptors import LOW_DESCRIPTORS, lift, open_socket
from rollcluster.engines.backlog import StopQueue
from rollcluster.engines.base import HttpEngine
from rollcluster.engines.http2 import HTTP2_PREFACE
from rollcluster.engines.proxy_protocol import ProxyHeader
from rollcluster.engines.wsgi.connection import HttpConnection
from rollcluster.engines.wsgi.request import RequestRules
from rollcluster.wire.messages import IdleConnection

Address = Any  # as the socket module gives it: a tuple for TCP, else a path


class ConnectionFactory:
    def __init__(self, engine: HttpEngine, constant: WSGIEnvironment) -> None:
        self._settings = settings = engine.settings
        self._tls = engine.tls
        self._constant = constant
        self._rules = RequestRules(settings, engine.proxies)
        self._proxy_rules = engine.proxy_rules
        self._names = {listener: listener.getsockname() for listener in engine.listeners}
        self.open: set[HttpConnection] = set()
        self.unix_listeners = {each for each in engine.listeners if each.family == socket.AF_UNIX}
        for listener in self._names.keys() - self.unix_listeners:
            # Accept only once a request has come, so that a free worker takes one at a time.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)

    def accept(self, source: socket.socket | StopQueue) -> HttpConnection:
        """Raises `OSError` if none waits or it has left, and `EOFError` at a stop queue's end."""
        if isinstance(source, StopQueue):
            connection = self._make_from_fd(source.take())
        else:
            sock, peer = source.accept()
            if sock.fileno() >= LOW_DESCRIPTORS or type(sock) is not native.Socket:  # or gevent's
                sock = open_socket(lift(sock.detach()))
            connection = self._make(sock, peer, self._names[source])
        # Another worker would not expect a PROXY header.
        connection.movable = not (self._tls or self._proxy_rules)
        connection.opening = self._open_new(connection)
        return connection

    def adopt(self, idle: IdleConnection, *, pinned: bool = False) -> HttpConnection:
        """Take what another worker has given up. Raises `OSError` if the client has left."""
        connection = self._make_from_fd(idle.fd)
        connection.movable = not pinned
        connection.announce(idle.peer, idle.server)
        connection.active = min(idle.idle_deadline - self._settings.keep_alive, monotonic())
        connection.idle_deadline = idle.idle_deadline
        connection.unparsed = idle.received
        connection.opening = self._tell_version(connection)
        return connection

    def make_inner(self, outer: HttpConnection, fd: int) -> HttpConnection:
        """One end of a socket pair, on which streams of an HTTP/2 connection come as HTTP/1.1."""
        inner = HttpConnection(open_socket(fd), outer.environ.copy(), self._rules, self.open)
        inner.environ |= {"SERVER_PROTOCOL": "HTTP/2.0", "gunicorn.socket": outer.sock}
        inner.is_tcp = False
        return inner

    def _make_from_fd(self, fd: int) -> HttpConnection:
        sock = open_socket(lift(fd))
        try:
            return self._make(sock, sock.getpeername(), self._listener_of(sock.getsockname()))
        except OSError:
            sock.close()
            raise

    def _make(self, sock: socket.socket, peer: Address, server: Address) -> HttpConnection:
        environ = self._constant.copy()
        if isinstance(server, tuple):
            peer_host, peer_port = peer[:2]
            server_host, server_port = server[:2]
            environ["REMOTE_ADDR"], environ["REMOTE_PORT"] = peer_host, str(peer_port)
            environ["SERVER_NAME"], environ["SERVER_PORT"] = server_host, str(server_port)
        else:
            environ |= {"REMOTE_ADDR": "", "SERVER_NAME": os.fsdecode(server), "SERVER_PORT": ""}
        return HttpConnection(sock, environ, self._rules, self.open)

    def _listener_of(self, local: Address) -> Address:
        """gunicorn names the server after its listener, which may be a wildcard."""
        if isinstance(local, tuple):
            host, port = local[:2]
            wildcard = "::" if ":" in host else "0.0.0.0", port
            if any(name[:2] == wildcard for name in self._names.values()):
                return wildcard
        return local

    def _open_new(self, connection: HttpConnection) -> Iterator[bool]:
        if self._proxy_rules:
            peer = connection.environ["REMOTE_ADDR"]
            header = ProxyHeader(self._proxy_rules, connection.sock, peer)
            while not header.read():
                yield False
            connection.announce(header.client, header.server)
            connection.unparsed, connection.movable = header.unparsed, not self._tls
        if self._tls:
            connection.start_tls(self._tls.context)
        yield from self._tell_version(connection)

    def _tell_version(self, connection: HttpConnection) -> Iterator[bool]:
        while self._settings.http2 and HTTP2_PREFACE[:-1].startswith(connection.unparsed):
            if data := connection.receive():
                connection.unparsed += data
            else:
                yield False
        connection.is_http2 = self._settings.http2 and connection.unparsed.startswith(HTTP2_PREFACE)
