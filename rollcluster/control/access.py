"""Decides who may steer the cluster."""

import asyncio
import ipaddress
import os
import secrets
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil

from rollcluster.master.processes.releases import Releases
from rollcluster.wire.messages import Caller, Origin

LOOKUPS_PER_SECOND = 20
_STATE, _TCP_INODE = 3, 9  # columns of /proc/net/tcp
_FLAGS, _UNIX_INODE = 3, 6  # columns of /proc/net/unix
_TCP_LISTEN = "0A"
_UNIX_LISTENING = 0x10000  # __SO_ACCEPTCON
_REMEDY = (
    "run `rollcluster reload`, or send the header "
    "'Authorization: Bearer TOKEN' with the output of `rollcluster token`"
)


class Access:
    def __init__(self, releases: Releases, generated: str | None) -> None:
        self.generated = generated or secrets.token_urlsafe(32)
        self._releases = releases
        self._lookups = deque([0.0] * LOOKUPS_PER_SECOND, maxlen=LOOKUPS_PER_SECOND)
        self._looking = asyncio.Semaphore(1)

    @property
    def token(self) -> str:
        return self._releases.settings.token or self.generated

    def is_token(self, offered: str | None) -> bool:
        offered = offered or ""
        return offered.isascii() and secrets.compare_digest(offered, self.token)

    async def refusal(self, caller: Caller) -> str | None:
        """Why this caller of the app's own port may not steer, or None if it may."""
        if self.is_token(caller.token):
            return None
        if caller.token is not None:
            return f"the token is wrong; {_REMEDY}"
        settings, origin = self._releases.settings, caller.origin
        is_trusting = not settings.token and settings.profile != "production"
        if is_trusting and caller.direct and origin and _is_loopback(origin.host):
            if time.monotonic() - self._lookups[0] < 1:
                return f"too many callers without a token; wait a second, or {_REMEDY}"
            self._lookups.append(time.monotonic())
            async with self._looking:
                if await asyncio.to_thread(_is_users_own_command, origin):
                    return None
        return f"this caller may not steer the cluster; {_REMEDY}"


def _is_users_own_command(origin: Origin) -> bool:
    """Like `curl`; unlike a proxy, a tunnel, a program tricked into a fetch, or the app itself."""
    wanted = _plain(origin.host), origin.port, origin.own_port
    owners = {
        each.pid
        for each in psutil.net_connections("tcp")
        if each.laddr and each.raddr
        if (_plain(each.laddr.ip), each.laddr.port, each.raddr.port) == wanted
    }
    with suppress(psutil.Error, OSError):
        if len(owners) == 1 and (pid := owners.pop()):
            caller = psutil.Process(pid)
            lineage = [caller, *caller.parents()]
            return (
                caller.uids().real == caller.uids().effective == os.geteuid()
                and all(process.pid != os.getpid() for process in lineage)
                and not any(_listens(process.pid) for process in lineage[:2])
                and not _is_connected_elsewhere(caller, origin)
            )
    return False


def _is_connected_elsewhere(caller: psutil.Process, origin: Origin) -> bool:
    """Whatever is at the other end of such a connection may have asked for this request."""
    return any(
        each.raddr and not (each.raddr.port == origin.own_port and _is_loopback(each.raddr.ip))
        for each in caller.net_connections("tcp")
    )


def _listens(pid: int) -> bool:
    """Raises OSError for a process that we may not inspect, such as a proxy's root parent."""
    # psutil credits a shared socket to one of its holders only, and skips unix sockets' states.
    listening = set()
    for table in "tcp", "tcp6":
        with suppress(FileNotFoundError):
            listening |= {
                row[_TCP_INODE] for row in _rows(pid, table) if row[_STATE] == _TCP_LISTEN
            }
    unix = _rows(pid, "unix")
    listening |= {row[_UNIX_INODE] for row in unix if int(row[_FLAGS], 16) & _UNIX_LISTENING}
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(fd).removeprefix("socket:[").removesuffix("]") in listening:
                return True
    return False


def _rows(pid: int, table: str) -> list[list[str]]:
    lines = Path(f"/proc/{pid}/net/{table}").read_text(errors="replace").split("\n")[1:]
    return [row for line in lines if len(row := line.split()) > 6]


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(_plain(host)).is_loopback


def _plain(host: str) -> str:
    return host.removeprefix("::ffff:")
