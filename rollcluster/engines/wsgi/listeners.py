"""Where new connections come from: the listening sockets, and in a stop what was queued there."""

import socket
from collections.abc import Sequence

from rollcluster.engines.backlog import StopQueue
from rollcluster.engines.wsgi.connection import ConnectionFactory, HttpConnection


class _QuickSocket(socket.socket):
    """`accept` reads these two, and the standard ones build an enum each time."""

    family = socket.SocketType.family  # type: ignore[assignment]
    type = socket.SocketType.type  # type: ignore[assignment]


class Acceptor:
    def __init__(self, sock: socket.socket, factory: ConnectionFactory) -> None:
        self.is_unix = sock.family == socket.AF_UNIX
        if not self.is_unix:
            # Or one thread could accept two connections before either had sent its request.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        self.sock = _QuickSocket(sock.family, sock.type | socket.SOCK_NONBLOCK, 0, sock.detach())
        self.is_tls = bool(factory.tls)
        self._factory = factory
        self._environ = factory.environ_at(self.sock.getsockname())

    def fileno(self) -> int:
        return self.sock.fileno()

    def accept(self) -> HttpConnection:
        sock, peer = self.sock.accept()
        return self._factory.make(sock, peer, self._environ)


class StopAcceptor(StopQueue):
    """Stands in for the listeners once a stop has closed them."""

    is_unix = False

    def __init__(self, ends: Sequence[int], factory: ConnectionFactory) -> None:
        super().__init__(ends)
        self._factory = factory

    def accept(self) -> HttpConnection:
        """Raises `EOFError` at the end."""
        return self._factory.take_over(self.take(), plain=False)
