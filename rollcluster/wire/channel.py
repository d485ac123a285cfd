"""Typed messages, with descriptors, over a unix stream socket.

A frame is a length, a flag for "descriptors came with this", and a MessagePack body. The kernel
never merges two sets of descriptors in one read, so sets and flagged frames pair up in order.
"""

import array
import math
import os
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

MAX_FDS = 64
_HEADER = struct.Struct("<I?")
_READ_SIZE = 64 * 1024
_FD_SPACE = socket.CMSG_SPACE(4 * 253)  # the kernel's own limit for one message
# Plain integers, because operations on the enum cost more than the system call.
_READ_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)
_TRUNCATED = int(socket.MSG_CTRUNC)

Decoder = msgspec.msgpack.Decoder[Any]
Delivery = tuple[Any, Sequence[int]]
encode = msgspec.msgpack.Encoder().encode


class Message(msgspec.Struct, tag=True, tag_field="_", array_like=True, gc=False):
    """The base of everything that is sent."""


def frame(message: Message, with_fds: bool = False) -> bytes:
    body = encode(message)
    return _HEADER.pack(len(body), with_fds) + body


def rights(fds: Sequence[int]) -> list[tuple[int, int, "array.array[int]"]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def wait_for(fd: int, event: int, timeout: float | None) -> bool:
    poller = select.poll()
    poller.register(fd, event)
    return bool(poller.poll(None if timeout is None else min(max(timeout, 0) * 1000, 2**31 - 1)))


class Channel:
    """The blocking end. Any thread may send; one at a time may receive."""

    def __init__(self, sock: socket.socket, decoder: Decoder) -> None:
        sock.setblocking(True)  # whatever default timeout the app has set
        sock.set_inheritable(False)
        self.sock = sock
        self.decoder = decoder
        self._sending = threading.RLock()
        self._buffer = bytearray()
        self._missing = 0
        self._fd_sets: deque[Sequence[int]] = deque()

    def fileno(self) -> int:
        return self.sock.fileno()

    def close(self) -> None:
        self.sock.close()
        while self._fd_sets:
            close_all(self._fd_sets.pop())

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        data = frame(message, bool(fds))
        with self._sending:
            if fds:
                data = data[self.sock.sendmsg([data], rights(fds), socket.MSG_NOSIGNAL) :]
            if data:
                self.sock.sendall(data, socket.MSG_NOSIGNAL)

    def receive(self, timeout: float = math.inf) -> Delivery:
        """Wait for the next message. Raises TimeoutError, or EOFError if the other end is gone."""
        deadline = time.monotonic() + timeout
        while (delivery := self.pop()) is None:
            if not wait_for(self.fileno(), select.POLLIN, deadline - time.monotonic()):
                raise TimeoutError
            self.fill()
        return delivery

    def fill(self) -> bool:
        """Read what has arrived, without waiting, and say whether there was anything."""
        try:
            size = max(_READ_SIZE, min(self._missing, 16 * _READ_SIZE))
            data, ancillary, flags, _ = self.sock.recvmsg(size, _FD_SPACE, _READ_FLAGS)
        except BlockingIOError:
            return False
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        if ancillary or flags & _TRUNCATED:
            # At the limit of open files the set comes short, or empty. Receivers count it.
            self._fd_sets.append(array.array("i", ancillary[0][2] if ancillary else b"").tolist())
        self._buffer += data
        return True

    def pop(self) -> Delivery | None:
        """The next message that has been read whole, if any."""
        buffer = self._buffer
        if len(buffer) < _HEADER.size:
            return None
        length, with_fds = _HEADER.unpack_from(buffer)
        end = _HEADER.size + length
        self._missing = end - len(buffer)
        if self._missing > 0:
            return None
        body = buffer[_HEADER.size : end]
        del buffer[:end]
        return self.decoder.decode(body), self._fd_sets.popleft() if with_fds else ()
