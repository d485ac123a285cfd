"""Handles descriptors that other code, or other processes, also hold."""

import ctypes
import errno
import fcntl
import os
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from rollcluster.common import native

OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
LOW_DESCRIPTORS = 128  # `lift` leaves these alone, so a worker with few clients pays nothing
_SELECT_LIMIT = 1024
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(name: str) -> int:
    """A file that lives only in memory. Some builds of Python, like conda's, lack memfd_create."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def socket_pair() -> tuple[int, int]:
    """Two connected stream sockets, lifted. `socket.socketpair` would give gevent's if patched."""
    ends = (ctypes.c_int * 2)()
    if _libc.socketpair(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_CLOEXEC, 0, ends) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return lift(ends[0]), lift(ends[1])


def open_shared_queue() -> list[int]:
    """What web workers share to pass requests on: a socket pair, and a file for one timestamp."""
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    clock = memory_file("rollcluster-queue")
    os.ftruncate(clock, 8)
    return [*(end.detach() for end in ends), clock]


def open_fds() -> list[int]:
    listed = [int(name) for name in os.listdir("/proc/self/fd")]
    return [fd for fd in listed if fd > 2 and os.path.lexists(f"/proc/self/fd/{fd}")]


def lift(fd: int) -> int:
    """Move one of ours above what `select()` can take, to keep the numbers below for the app."""
    if not LOW_DESCRIPTORS <= fd < _SELECT_LIMIT:
        return fd
    if _limit() < 2 * _SELECT_LIMIT:
        return fd
    try:
        lifted = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _SELECT_LIMIT)
    except OSError:
        return fd
    native.close(fd)
    return lifted


def connection_budget() -> int:
    """Connections should stay below this number, so that the app has some left."""
    limit = _limit()
    return limit - min(max(limit // 8, 8), 256)


def are_spent() -> bool:
    """Whether connections have gone over their budget, by a quarter of what that leaves."""
    try:
        next_free = lift(os.eventfd(0, os.EFD_CLOEXEC))
    except OSError:
        return True
    native.close(next_free)
    budget = connection_budget()
    return next_free >= budget + (_limit() - budget) // 4


def open_socket(fd: int) -> socket.socket:
    """Take over a descriptor that is already non-blocking."""
    # With this flag, which only Linux has, Python leaves the descriptor's own flags alone.
    return native.Socket(type=socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0), fileno=fd)


@contextmanager
def borrowed_socket(fd: int) -> Iterator[socket.socket]:
    """For asking questions. It stays open."""
    sock = open_socket(fd)
    try:
        yield sock
    finally:
        sock.detach()


def _limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft
