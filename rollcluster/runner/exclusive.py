"""Finds what this process holds that no other could have at the same time: locks and ports."""

import os
import re
import socket
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rollcluster.common.descriptors import borrowed_socket, open_fds

_WRITE_LOCK = re.compile(r"^lock:.* WRITE ", re.MULTILINE)
# A singleton's, and that of each writer under contrib.prometheus.
_OUR_LOCKS = re.compile(r"(\.singleton:[^/]+|/seat\d+)\.lock$")
_KERNELS_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")


class Holdings:
    def __init__(self) -> None:
        """Call this straight after the fork: what is inherited is shared, and so not exclusive."""
        self._held: dict[int, str] = {}
        self._ignored = set(_describe_all(open_fds()).items())

    def ignore(self, fds: Iterable[int]) -> None:
        self._ignored.update(_describe_all(fds).items())

    def at_startup(self) -> tuple[str, ...]:
        self._held = dict(_describe_all(open_fds()).items() - self._ignored)
        return tuple(sorted(set(self._held.values())))

    def still_held(self) -> tuple[str, ...]:
        """A lock that was let go since the startup was only a passing one, like SQLite's."""
        self._held = dict(_describe_all(self._held).items() & self._held.items())
        return tuple(sorted(set(self._held.values())))


def _describe_all(fds: Iterable[int]) -> dict[int, str]:
    found = {}
    for fd in fds:
        with suppress(OSError):  # another thread has just closed it
            if what := _port(fd) if stat.S_ISSOCK(os.fstat(fd).st_mode) else _lock(fd):
                found[fd] = what
    return found


def _lock(fd: int) -> str | None:
    if not _WRITE_LOCK.search(Path(f"/proc/self/fdinfo/{fd}").read_text()):
        return None
    path = os.readlink(f"/proc/self/fd/{fd}")
    return None if _OUR_LOCKS.search(path) else f"the lock on {path!r}"


def _port(fd: int) -> str | None:
    with borrowed_socket(fd) as sock:
        family, kind, listens, is_shared = (
            sock.getsockopt(socket.SOL_SOCKET, name)
            for name in (
                socket.SO_DOMAIN,
                socket.SO_TYPE,
                socket.SO_ACCEPTCONN,
                socket.SO_REUSEPORT,
            )
        )
        is_server = listens or kind == socket.SOCK_DGRAM
        if family not in (socket.AF_INET, socket.AF_INET6) or is_shared or not is_server:
            return None
    # With SOCK_NONBLOCK, Python leaves the descriptor's flags alone.
    with socket.socket(family, kind | socket.SOCK_NONBLOCK, fileno=os.dup(fd)) as sock:
        port = sock.getsockname()[1]
    lowest, highest = map(int, _KERNELS_PORTS.read_text().split())
    return None if port == 0 or lowest <= port <= highest else f"port {port}"
