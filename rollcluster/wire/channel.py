"""Typed messages, with descriptors, over a unix stream socket.

A frame is a length, a flag for "descriptors came with this", and a MessagePack body. The kernel
never merges two sets of descriptors in one read, so sets and flagged frames pair up in order.
"""

import array
import itertools
import math
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from rollcluster.common import native
from rollcluster.wire.base import Message, encode

MAX_FDS = 64
_HEADER = struct.Struct("<I?")
_LONGEST_POLL = 2**31 - 1
_READ_SIZE = 120 * 1024  # below the size at which malloc turns to mmap
_FRAMES_PER_WRITE = 512
_FD_SPACE = socket.CMSG_SPACE(4 * MAX_FDS)
# Plain integers, because operations on the enum cost more than the system call.
# Only Linux is sure to have two of them. Elsewhere this module loads, but no channel is opened.
_READ_FLAGS = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_TRUNCATED = int(socket.MSG_CTRUNC)
SEND_FLAGS = _DONT_WAIT | int(getattr(socket, "MSG_NOSIGNAL", 0))

Decoder = msgspec.msgpack.Decoder[Any]
Delivery = tuple[Any, Sequence[int]]


def frame(message: Message, with_fds: bool = False) -> bytes:
    body = encode(message)
    return _HEADER.pack(len(body), with_fds) + body


def rights(fds: Sequence[int]) -> list[tuple[int, int, "array.array[int]"]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        native.close(fd)


def wait_for(fd: int, event: int, timeout: float | None) -> bool:
    poller = select.poll()
    poller.register(fd, event)
    return bool(
        poller.poll(None if timeout is None else min(max(timeout, 0) * 1000, _LONGEST_POLL))
    )


class SendQueue:
    """The frames that a socket has yet to take. Its user does the waiting, and any locking."""

    def __init__(self, sock: socket.socket, closes_fds: bool = False) -> None:
        self.size = 0  # in bytes
        self._sock = sock
        self._closes_fds = closes_fds  # once they are sent or dropped
        self._frames: deque[tuple[bytes | memoryview, Sequence[int]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._frames)

    def append(self, data: bytes, fds: Sequence[int] = ()) -> None:
        self._frames.append((data, fds))
        self.size += len(data)

    def contents(self) -> bytes:
        return b"".join(data for data, _ in self._frames)

    def write(self) -> bool:
        """Send some without waiting. False if the socket is full. An OSError empties the queue."""
        first, fds = self._frames[0]
        batch = [first]
        for data, later_fds in itertools.islice(self._frames, 1, _FRAMES_PER_WRITE):
            if later_fds:  # they must go with the first byte of a write
                break
            batch.append(data)
        try:
            self._remove(self._sock.sendmsg(batch, rights(fds), SEND_FLAGS))
        except BlockingIOError:
            return False
        except OSError:
            self.clear()
            raise
        return True

    def clear(self) -> None:
        self._remove(sum(len(data) for data, _ in self._frames))

    def _remove(self, size: int) -> None:
        self.size -= size
        while size > 0:
            data, fds = self._frames.popleft()
            if fds and self._closes_fds:
                close_all(fds)
            if len(data) > size:
                self._frames.appendleft((memoryview(data)[size:], ()))
            size -= len(data)


class Channel:
    """The blocking end. Any thread may send; one at a time may receive."""

    def __init__(self, sock: socket.socket, decoder: Decoder) -> None:
        sock.setblocking(True)  # whatever default timeout the app has set
        sock.set_inheritable(False)
        self.sock = sock
        self.decoder = decoder
        self.unread = bytearray()  # what has come from the socket, and has not been taken
        self._fd_sets: deque[Sequence[int]] = deque()
        self._sending = threading.RLock()
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)

    def fileno(self) -> int:
        return self.sock.fileno()

    def close(self) -> None:
        self.sock.close()
        self.unread.clear()
        while self._fd_sets:
            close_all(self._fd_sets.pop())

    def send(self, message: Message, fds: Sequence[int] = (), deadline: float = math.inf) -> None:
        """At the deadline this raises TimeoutError, and the channel is of no further use."""
        unsent = SendQueue(self.sock)  # its own, so that an interrupted call leaves nothing behind
        unsent.append(frame(message, bool(fds)), fds)
        with self._sending:
            while unsent:
                left = deadline - time.monotonic()
                if not unsent.write() and not wait_for(self.fileno(), select.POLLOUT, left):
                    raise TimeoutError

    def receive(self, timeout: float = math.inf) -> Delivery:
        """Wait for the next message. Raises TimeoutError, or EOFError if the other end is gone."""
        deadline = time.monotonic() + timeout
        while not (delivery := self.take()):
            if timeout < math.inf and not self.wait(deadline - time.monotonic()):
                raise TimeoutError
            self.fill(_READ_FLAGS)
        return delivery

    def wait(self, timeout: float) -> bool:
        return bool(self._readable.poll(min(max(timeout, 0) * 1000, _LONGEST_POLL)))

    def fill(self, flags: int = _READ_FLAGS | _DONT_WAIT) -> bool:
        """Read what has arrived, by default without waiting, and say whether there was anything."""
        try:
            data, ancillary, flags, _ = self.sock.recvmsg(_READ_SIZE, _FD_SPACE, flags)
        except BlockingIOError:
            return False
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        if ancillary or flags & _TRUNCATED:
            # At the limit of open files the set comes short, or empty. Receivers count it.
            self._fd_sets.append(array.array("i", ancillary[0][2] if ancillary else b"").tolist())
        self.unread += data
        return True

    def take(self) -> Delivery | None:
        """The next message, if `fill` has read the whole of it."""
        if len(self.unread) < _HEADER.size:
            return None
        length, with_fds = _HEADER.unpack_from(self.unread)
        if len(self.unread) < (end := _HEADER.size + length):
            return None
        message = self.decoder.decode(self.unread[_HEADER.size : end])
        del self.unread[:end]
        return message, self._fd_sets.popleft() if with_fds and self._fd_sets else ()
