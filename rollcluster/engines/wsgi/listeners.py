"""Where new connections come from: the listening sockets, and in a stop what was queued there."""

import os
import resource
import socket
from collections.abc import Sequence

from rollcluster.common import native
from rollcluster.common.descriptors import LOW_DESCRIPTORS, lift, open_socket
from rollcluster.engines.backlog import StopQueue
from rollcluster.engines.wsgi.connection import HttpConnection
from rollcluster.engines.wsgi.factory import ConnectionFactory


class Acceptor:
    def __init__(self, sock: socket.socket, factory: ConnectionFactory) -> None:
        self.is_unix = sock.family == socket.AF_UNIX
        if not self.is_unix:
            # Accept only once a request has come, so that a free worker takes one at a time.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        self._sock = sock
        self._factory = factory
        self._environ = factory.environ_at(sock.getsockname())

    def fileno(self) -> int:
        return self._sock.fileno()

    def accept(self) -> HttpConnection:
        sock, peer = self._sock.accept()
        if sock.fileno() >= LOW_DESCRIPTORS or type(sock) is not native.Socket:  # or gevent's
            sock = open_socket(lift(sock.detach()))
        return self._factory.make(sock, peer, self._environ)


class StopAcceptor(StopQueue):
    """Stands in for the listeners once a stop has closed them."""

    is_unix = False

    def __init__(self, ends: Sequence[int], factory: ConnectionFactory) -> None:
        super().__init__(ends)
        self._factory = factory

    def accept(self) -> HttpConnection:
        """Raises `EOFError` at the end."""
        return self._factory.make_from_fd(self.take())


class DescriptorBudget:
    """Keeps the last descriptors below `ulimit -n` from connections, so that the app has some."""

    def __init__(self) -> None:
        self._sample = os.eventfd(0, os.EFD_CLOEXEC)
        self.read_limit()

    def read_limit(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare = min(max(limit // 8, 8), 256)
        self.first_spare = limit - spare  # from here on, a connection gets one request only
        self._first_apps = self.first_spare + spare // 4

    def is_spent(self) -> bool:
        try:
            next_free = lift(os.dup(self._sample))
        except OSError:
            return True
        native.close(next_free)
        return next_free >= self._first_apps
