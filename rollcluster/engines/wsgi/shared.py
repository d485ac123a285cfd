"""The queue that all WSGI workers draw on, beside the listeners.

A worker with no free thread sends the connections that wait into a socket pair, and whichever
worker is free takes the first. They belong to the kernel meanwhile, so a crash loses none of them.
"""

import ctypes
import math
import mmap
import socket
from collections.abc import Sequence

import msgspec

from rollcluster.common import native
from rollcluster.common.descriptors import open_shared_queue, open_socket
from rollcluster.engines.backlog import receive_connection
from rollcluster.engines.wsgi.request import MAX_REPLAY
from rollcluster.wire.messages import IdleConnection

_LARGEST_ENTRY = MAX_REPLAY + 1024
_decode = msgspec.msgpack.Decoder(tuple[float, IdleConnection]).decode


class SharedQueue:
    def __init__(self, fds: Sequence[int]) -> None:
        """With no descriptors, it is this worker's alone."""
        inlet, outlet, clock = fds or open_shared_queue()
        self._inlet, self._outlet = open_socket(inlet), open_socket(outlet)
        # When any worker last had a thread with nothing to do.
        self.last_free = ctypes.c_double.from_buffer(mmap.mmap(clock, 0))
        native.close(clock)

    def fileno(self) -> int:
        return self._outlet.fileno()

    def put(self, arrival: float, connection: IdleConnection) -> bool:
        """False if there is no room, as it holds a few hundred. The caller closes its own copy."""
        entry = msgspec.msgpack.encode((arrival, connection))
        try:
            socket.send_fds(self._inlet, [entry], [connection.fd])
        except OSError:
            return False
        return True

    def first_arrival(self) -> float:
        """Infinite if it is empty."""
        try:
            arrival, _ = _decode(self._outlet.recv(_LARGEST_ENTRY, socket.MSG_PEEK))
        except BlockingIOError:
            return math.inf
        return arrival

    def is_empty(self) -> bool:
        return self.first_arrival() == math.inf

    def take(self) -> tuple[float, IdleConnection]:
        """Raises `BlockingIOError` if another worker was first."""
        entry, fd = receive_connection(self._outlet, _LARGEST_ENTRY)
        arrival, connection = _decode(entry)
        return arrival, connection._replace(fd=fd)
