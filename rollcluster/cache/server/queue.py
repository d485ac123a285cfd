"""The one queue that all writers share. The kernel's order is the cache's."""

import array
import fcntl
import mmap
import socket
import termios
from collections.abc import Iterator

import msgspec

from rollcluster.settings import MB
from rollcluster.wire import cache as wire

_BUFFER = MB // 2  # a few milliseconds of work, which is what an answer may wait behind
_FD_SPACE = socket.CMSG_SPACE(4)
_KIND = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
_MAP = mmap.MAP_SHARED | mmap.MAP_POPULATE
_decode = msgspec.msgpack.Decoder(wire.Asked).decode


class RequestQueue:
    def __init__(self, fds: tuple[int, int] | None) -> None:
        if fds:
            self.exit, self.entrance = (socket.socket(socket.AF_UNIX, _KIND, 0, fd) for fd in fds)
        else:
            self.exit, self.entrance = socket.socketpair(socket.AF_UNIX, _KIND)
            self.entrance.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self.fds = self.exit.fileno(), self.entrance.fileno()
        self._waiting = array.array("i", [0])

    def bytes_waiting(self) -> int:
        fcntl.ioctl(self.fds[0], termios.FIONREAD, self._waiting)
        return self._waiting[0]

    def take(self, size: int) -> Iterator[wire.Asked]:
        """The packets in the first `size` bytes. `InFile` remains if its file was not received."""
        while size > 0:
            data, ancillary, _, _ = self.exit.recvmsg(wire.MAX_PACKET, _FD_SPACE)
            size -= len(data)
            asked = _decode(data)
            for _, _, fds in ancillary:
                if fds and type(asked.request) is wire.InFile:
                    (fd,), length = array.array("i", fds), asked.request.size
                    with open(fd, "rb", 0), mmap.mmap(fd, length, _MAP, mmap.PROT_READ) as file:
                        asked = _decode(file)
            yield asked

    def close(self) -> None:
        self.exit.close()
        self.entrance.close()
