"""Finds what this process holds that no other could have at the same time: locks and ports."""

import os
import re
import socket
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from rollcluster.common.descriptors import borrowed_socket, open_fds

_WRITE_LOCK = re.compile(r"^lock:.* WRITE ", re.MULTILINE)
# A singleton's, and that of each writer under contrib.prometheus.
_OUR_LOCKS = re.compile(r"(\.singleton:[^/]+|/seat\d+)\.lock$")
_KERNELS_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")


class Holdings:
    def __init__(self) -> None:
        """Call this straight after the fork: what is inherited is shared, and so not exclusive."""
        self._held: set[tuple[int, str]] = set()
        self._ignored = _describe_all(open_fds())

    def ignore(self, fds: Iterable[int]) -> None:
        self._ignored |= _describe_all(fds)

    def at_startup(self) -> tuple[str, ...]:
        self._held = _describe_all(open_fds()) - self._ignored
        return self.names()

    def has_let_go(self) -> bool:
        """A lock that was let go since the startup was only a passing one, like SQLite's."""
        gone = self._held - _describe_all(fd for fd, _ in self._held)
        self._held -= gone
        return bool(gone)

    def names(self) -> tuple[str, ...]:
        return tuple(sorted({name for _, name in self._held}))


def _describe_all(fds: Iterable[int]) -> set[tuple[int, str]]:
    found = set()
    for fd in fds:
        with suppress(OSError):  # another thread has just closed it
            if name := _port(fd) if stat.S_ISSOCK(os.fstat(fd).st_mode) else _lock(fd):
                found.add((fd, name))
    return found


def _lock(fd: int) -> str | None:
    if not _WRITE_LOCK.search(Path(f"/proc/self/fdinfo/{fd}").read_text()):
        return None
    path = os.readlink(f"/proc/self/fd/{fd}")
    return None if _OUR_LOCKS.search(path) else f"the lock on {path!r}"


def _port(fd: int) -> str | None:
    with borrowed_socket(fd) as sock:
        option = partial(sock.getsockopt, socket.SOL_SOCKET)
        family, kind = option(socket.SO_DOMAIN), option(socket.SO_TYPE)
        is_server = option(socket.SO_ACCEPTCONN) or kind == socket.SOCK_DGRAM
        is_inet = family in (socket.AF_INET, socket.AF_INET6)
        if not (is_inet and is_server) or option(socket.SO_REUSEPORT):
            return None
    # With SOCK_NONBLOCK, Python leaves the descriptor's flags alone.
    with socket.socket(family, kind | socket.SOCK_NONBLOCK, fileno=os.dup(fd)) as sock:
        port = sock.getsockname()[1]
    lowest, highest = map(int, _KERNELS_PORTS.read_text().split())
    return None if port == 0 or lowest <= port <= highest else f"port {port}"
