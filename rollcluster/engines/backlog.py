"""Shares out the connections that were queued when a stop closed the listeners."""

import os
import socket
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress

from rollcluster.common.descriptors import open_socket


class StopQueue:
    """Whichever worker sweeps them up sends them into a socket pair that all workers hold.

    Each takes the next when it is free. The pair reaches its end once every worker has sent all.
    """

    def __init__(self, ends: Sequence[int]) -> None:
        if not ends:  # the master is gone, so this worker keeps what it sweeps
            ends = [end.detach() for end in socket.socketpair(type=socket.SOCK_SEQPACKET)]
        self._inlet, self._outlet = map(open_socket, ends)
        self._inlet.setblocking(False)
        self._outlet.setblocking(False)
        self._unsent: deque[socket.socket] = deque()

    def fileno(self) -> int:
        return self._outlet.fileno()

    def fill(self, swept: Iterable[socket.socket] = ()) -> None:
        """Send what fits. To be called again and again, since only a few hundred do."""
        self._unsent.extend(swept)
        with suppress(OSError):
            while self._unsent:
                socket.send_fds(self._inlet, [b"."], [self._unsent[0].fileno()])
                self._unsent.popleft().close()
            self._inlet.close()

    def take(self) -> int:
        """Raises BlockingIOError if another worker was first, and EOFError at the end."""
        _, fd = receive_connection(self._outlet, 1)
        return fd

    def is_finished(self) -> bool:
        try:
            return not self._outlet.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False


def receive_connection(outlet: socket.socket, size: int) -> tuple[bytes, int]:
    """The next message in a queue of connections, and the descriptor that came with it."""
    message, fds, _, _ = socket.recv_fds(outlet, size, 1)
    if not message:
        raise EOFError
    if not fds:  # the kernel had no descriptor for it
        raise ConnectionAbortedError
    os.set_inheritable(fds[0], False)
    os.set_blocking(fds[0], False)
    return message, fds[0]
