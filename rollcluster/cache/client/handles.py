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

from rollcluster.cache import memory
from rollcluster.cache.client.reader import Reader
from rollcluster.errors import CacheUnavailable
from rollcluster.settings import MB
from rollcluster.wire import cache as wire
from rollcluster.wire.channel import SEND_FLAGS, rights, wait_for

_LARGEST_KEPT_FILE = 4 * MB
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None)
_NO_DESCRIPTORS = "this process is out of file descriptors"


class NotSent(Exception):
    """The master has gone without taking the request, so another may be asked."""


def unreachable(cause: str) -> CacheUnavailable:
    return CacheUnavailable(f"the cache cannot reach the master: {cause}")


def overdue(timeout: float) -> CacheUnavailable:
    return unreachable(f"no answer in {timeout:g}s; see its log, or raise cache_timeout")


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
        self._spare_files: list[FileIO] = []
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

    def try_send(self, packet: bytes, file: FileIO | None = None) -> bool:
        """False if the queue is full."""
        try:
            self.queue.sendmsg([packet], rights([file.fileno()] if file else []), SEND_FLAGS)
        except BlockingIOError:
            return False
        except ConnectionError:
            raise NotSent from None
        return True

    def send(self, packet: bytes, file: FileIO | None = None, deadline: float = 0) -> None:
        while not self.try_send(packet, file):
            deadline = deadline or time.monotonic() + self.timeout
            wait_for(self.queue.fileno(), select.POLLOUT, self.time_left(deadline))

    def unlock(self, unlock: wire.Unlock) -> bool:
        """Never wait, and say whether it has been sent. If not, a thread sends it when it can."""
        packet = wire.packet(writer=0, request=unlock)
        with suppress(NotSent):  # the lock has ended with the master
            if not self.try_send(packet):
                self._late_sender.submit(self.send, packet, deadline=math.inf)
                return False
        return True

    def put_in_file(self, packet: bytes) -> FileIO:
        try:
            file = self._spare_files.pop()
        except IndexError:
            file = _new_memory_file()
        os.pwrite(file.fileno(), packet, 0)
        return file

    def give_back(self, file: FileIO) -> None:
        """Its pages are kept for the next large request, as new ones cost more than the copy."""
        if self._spare_files or os.fstat(file.fileno()).st_size > _LARGEST_KEPT_FILE:
            file.close()
        else:
            self._spare_files.append(file)

    def close(self) -> None:
        self.queue.close()
        for file in self._data_file, self._lifeline, *self._spare_files:
            file.close()


def _new_memory_file() -> FileIO:
    # Through `map`, no Python code runs while the descriptor has no owner. So no signal handler
    # can raise there and leak it.
    fds = map(_libc.memfd_create, [b"rollcluster-request"], [_MFD_CLOEXEC])
    try:
        return next(map(FileIO, fds, ["r+"]))
    except ValueError:
        raise unreachable(_NO_DESCRIPTORS) from None
