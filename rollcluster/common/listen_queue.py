"""Asks the kernel how many connections wait to be accepted."""

import select
import socket
import struct

from rollcluster.wire.channel import wait_for

_TCP_INFO = struct.Struct("24xI")  # on a listener, tcpi_unacked is the length of its queue


def waiting_at(listener: socket.socket) -> int:
    if listener.family == socket.AF_UNIX:  # it only tells whether there is one
        return 1 if wait_for(listener.fileno(), select.POLLIN, 0) else 0
    info = listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return int(_TCP_INFO.unpack(info)[0])
