"""Makes a connection of each socket, whether it is new or comes from another worker."""

import os
import socket
from time import monotonic
from typing import Any
from wsgiref.types import WSGIEnvironment

from rollcluster.common.descriptors import lift, open_socket
from rollcluster.engines.base import HttpEngine, IdleConnection
from rollcluster.engines.forwarding import SOCKET_PEER
from rollcluster.engines.http2 import HTTP2_PREFACE
from rollcluster.engines.proxy_protocol import Endpoint, ProxyHeader, ProxyRules
from rollcluster.engines.wsgi.connection import HttpConnection
from rollcluster.engines.wsgi.request import RequestReader, RequestRules

Address = Any  # as the socket module gives it: a tuple for TCP, else a path
Announced = tuple[Endpoint | None, Endpoint | None]  # the client and the server, by a PROXY header


class ConnectionFactory:
    def __init__(self, engine: HttpEngine, constant: WSGIEnvironment) -> None:
        self.open: set[HttpConnection] = set()
        self.are_rationed = False  # each that is accepted uses up some of max_requests
        self._keep_alive = engine.settings.keep_alive
        self._rules = RequestRules(engine.settings, engine.proxies)
        self.tls = engine.tls
        self._trusts = engine.proxies.trusts
        self._constant = constant
        reads_header = engine.settings.proxy_protocol != "off"
        self._proxy_rules = ProxyRules(engine.settings) if reads_header else None
        self._tell_version = _tell_version if engine.settings.http2 else None
        self._listening = [listener.getsockname() for listener in engine.listeners]

    def environ_at(self, server: Address) -> WSGIEnvironment:
        """What all requests to that address have in common."""
        name, port = server[:2] if isinstance(server, tuple) else (os.fsdecode(server), "")
        return {**self._constant, "SERVER_NAME": name, "SERVER_PORT": str(port)}

    def make(
        self,
        sock: socket.socket,
        peer: Address,
        common: WSGIEnvironment,
        plain: bool = False,
        pinned: bool = False,
        announced: Announced = (None, None),
    ) -> HttpConnection:
        """Take over a socket. Raises `OSError` if the client has left."""
        address = peer[0] if isinstance(peer, tuple) else ""
        if plain or not self._proxy_rules:
            parts = self._parts(sock, peer, common, plain, announced)
            connection = HttpConnection(*parts, self.open, pinned)
            connection.is_tcp = bool(address)
            connection.opening = self._tell_version
            return connection
        header = ProxyHeader(self._proxy_rules, sock, address)

        def read_header(connection: HttpConnection) -> bool:
            if not header.read():
                return False
            if self.tls and header.unparsed:
                raise ConnectionAbortedError  # it is neither a header nor TLS
            connection.peer, connection.server = ends = header.client, header.server
            connection.set_up(*self._parts(sock, peer, common, False, ends), pinned)
            connection.reader.preload(header.unparsed)
            connection.opening = None if header.unparsed else self._tell_version
            return True

        # It is pinned until then, since another worker would not expect the header.
        connection = HttpConnection(*self._parts(sock, peer, common, True), self.open, pinned=True)
        connection.opening = read_header
        return connection

    def make_inner(self, outer: HttpConnection, fd: int) -> HttpConnection:
        """One end of a socket pair, on which streams of an HTTP/2 connection come as HTTP/1.1."""
        reader = outer.reader.for_same_client({"SERVER_PROTOCOL": "HTTP/2.0"})
        inner = HttpConnection(open_socket(fd), outer.address, reader, self.open, pinned=True)
        inner.is_tcp = False
        return inner

    def make_from_fd(self, fd: int) -> HttpConnection:
        """Like `make`, for what another worker has accepted and not yet read from."""
        return self._open(IdleConnection(fd, 0), plain=False, pinned=False)

    def adopt(self, idle: IdleConnection, *, pinned: bool = False) -> HttpConnection:
        """Like `make`, for what another worker has given up."""
        connection = self._open(idle, plain=True, pinned=pinned)
        connection.peer, connection.server = idle.peer, idle.server
        connection.rest(min(idle.idle_deadline - self._keep_alive, monotonic()), idle.idle_deadline)
        if connection.opening:
            connection.preface = idle.received
        else:
            connection.reader.preload(idle.received)
        return connection

    def _open(self, idle: IdleConnection, plain: bool, pinned: bool) -> HttpConnection:
        sock = open_socket(lift(idle.fd))
        try:
            common = self.environ_at(self._listener_of(sock.getsockname()))
            return self.make(
                sock, sock.getpeername(), common, plain, pinned, (idle.peer, idle.server)
            )
        except OSError:
            sock.close()
            raise

    def _parts(
        self,
        sock: socket.socket,
        peer: Address,
        common: WSGIEnvironment,
        plain: bool,
        announced: Announced = (None, None),
    ) -> tuple[socket.socket, str, RequestReader]:
        environ = common.copy()
        if self.tls and not plain:
            sock = self.tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
            environ["wsgi.url_scheme"] = "https"
        environ["gunicorn.socket"] = sock
        if isinstance(peer, tuple):
            environ["REMOTE_ADDR"] = address = peer[0]
            environ["REMOTE_PORT"] = str(peer[1])
        else:
            environ["REMOTE_ADDR"] = address = ""
        client, server = announced
        if client and server:  # by gunicorn's names
            environ[SOCKET_PEER] = address
            environ["PROXY_PROTOCOL"] = "TCP6" if ":" in client[0] else "TCP4"
            environ["REMOTE_ADDR"], environ["REMOTE_PORT"] = client[0], str(client[1])
            environ["PROXY_ADDR"], environ["PROXY_PORT"] = server[0], str(server[1])
        reader = RequestReader(self._rules, environ, self._trusts(address))
        return sock, environ["REMOTE_ADDR"], reader

    def _listener_of(self, local: Address) -> Address:
        """gunicorn names the server after its listener, which may be a wildcard."""
        if isinstance(local, tuple):
            wildcard = ("::" if ":" in local[0] else "0.0.0.0", local[1])
            if any(name[:2] == wildcard for name in self._listening):
                return wildcard
        return local


def _tell_version(connection: HttpConnection) -> bool:
    """Leaves the first bytes in `preface` if they are HTTP/2's, or else in the reader."""
    while len(start := connection.preface) < len(HTTP2_PREFACE) and HTTP2_PREFACE.startswith(start):
        if not (data := connection.receive()):
            return False
        connection.preface += data
    if not start.startswith(HTTP2_PREFACE):
        connection.reader.preload(start)
        connection.preface = b""
    connection.opening = None
    return True
