"""What all of a process's connections to one master share: its queue, its memory, a lifeline."""

import ctypes
import math
import os
import select
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import FileIO
from typing import Self

from rollcluster.cache import memory
from rollcluster.cache.client.reader import Reader
from rollcluster.errors import CacheUnavailable
from rollcluster.wire import cache as wire
from rollcluster.wire.channel import SEND_FLAGS, rights, wait_for

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None)
_NO_DESCRIPTORS = "this process is out of file descriptors"


class NotSent(Exception):
    """The master has gone without taking the request, so another may be asked."""


def unreachable(cause: str) -> CacheUnavailable:
    return CacheUnavailable(f"the cache cannot reach the master: {cause}")


def overdue(timeout: float) -> CacheUnavailable:
    return unreachable(f"no answer in {timeout:g}s; see its log, or raise cache_timeout")


class Packet:
    """What is `attached` goes along in a file, which is open until the `with` block ends."""

    def __init__(self, data: bytes, attached: bytes = b"") -> None:
        self.data = data
        self.file = _memory_file(attached) if attached else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.file:
            self.file.close()


class MasterHandles:
    def __init__(self, welcome: wire.Welcome, fds: Sequence[int]) -> None:
        files = [FileIO(fd, "r+") for fd in fds]
        if len(files) < 4:
            raise unreachable(_NO_DESCRIPTORS)
        queue, versions, self._data_file, self._lifeline = files
        self.id = welcome.master
        self.owner = welcome.owner
        with queue, versions:
            kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
            self.queue = socket.socket(socket.AF_UNIX, kind, fileno=os.dup(queue.fileno()))
            self.queue.setblocking(False)  # gevent's sockets would wait, whatever the flags
            self.reader = Reader(self.id, versions, self._data_file)
        self._late_sender = ThreadPoolExecutor(1, "rollcluster-unlock")

    @property
    def timeout(self) -> float:
        return self.reader.words[memory.TIMEOUT_MS] / 1000

    @property
    def patience(self) -> float:
        """How much longer to wait, past any timeout, for a master that is restarting."""
        return self.reader.words[memory.PATIENT_UNTIL_MS] / 1000 - time.monotonic()

    def time_left(self, deadline: float = 0) -> float:
        """How long to wait on. Past the deadline it raises CacheUnavailable, but in a restart."""
        if (left := max(deadline - time.monotonic(), min(self.patience, self.timeout))) <= 0:
            raise overdue(self.timeout)
        return left

    def timeout_for(self, request: wire.Request) -> float:
        if type(request) is not wire.Lock:
            return self.timeout
        deadline = math.inf if request.deadline is None else request.deadline
        return self.timeout + max(deadline - time.monotonic(), 0)

    def try_send(self, packet: Packet) -> bool:
        """False if the queue is full."""
        try:
            fds = [packet.file.fileno()] if packet.file else []
            self.queue.sendmsg([packet.data], rights(fds), SEND_FLAGS)
        except BlockingIOError:
            return False
        except ConnectionError:
            raise NotSent from None
        return True

    def send(self, packet: Packet, deadline: float = 0) -> None:
        while not self.try_send(packet):
            deadline = deadline or time.monotonic() + self.timeout
            wait_for(self.queue.fileno(), select.POLLOUT, self.time_left(deadline))

    def unlock(self, unlock: wire.Unlock) -> bool:
        """Never wait, and say whether it has been sent. If not, a thread sends it when it can."""
        packet = Packet(wire.packet(writer=0, request=unlock))
        with suppress(NotSent):  # the lock has ended with the master
            if not self.try_send(packet):
                self._late_sender.submit(self.send, packet, math.inf)
                return False
        return True

    def close(self) -> None:
        for each in self.queue, self._data_file, self._lifeline:
            each.close()


def _memory_file(data: bytes) -> FileIO:
    # Through `map`, no Python code runs while the descriptor has no owner. So no signal handler
    # can raise there and leak it.
    fds = map(_libc.memfd_create, [b"rollcluster-request"], [_MFD_CLOEXEC])
    try:
        file = next(map(FileIO, fds, ["r+"]))
    except ValueError:
        raise unreachable(_NO_DESCRIPTORS) from None
    file.write(data)
    return file
