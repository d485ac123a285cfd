"""Reaps every process that ends under the master, and ends those that would outlive it.

Each template leads a process group, which its workers and their subprocesses share. A process that
the app has detached, by giving it a session of its own, is in none of them, and is left alone.
"""

import asyncio
import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from rollcluster.master.processes import janitor
from rollcluster.master.processes.janitor import signal_group

log = logging.getLogger("rollcluster")

_PR_SET_CHILD_SUBREAPER = 36
_KILL_WAIT = 2.0  # a process in uninterruptible sleep outlasts even SIGKILL


class Janitor(NamedTuple):
    """The master's handle on the process of janitor.py."""

    pid: int
    input: int  # a restart keeps this open, or the janitor would take its end for our death

    def end(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)  # first, as the end of its input sets it off
        os.close(self.input)


class Children:
    def __init__(self, cluster: str, grace: float, groups: Iterable[int] = ()) -> None:
        # Workers whose template has died, and what apps leave behind, become our children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.groups = set(groups)
        self.janitor: Janitor | None = None
        self.on_exit: Callable[[int, int], None] = lambda pid, code: None
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._cluster = cluster
        self._grace = grace
        self._has_complained = self._has_killed_all = False
        self._loop = asyncio.get_running_loop()
        # uvloop refuses add_signal_handler for this one, though we start nothing through it.
        signal.signal(signal.SIGCHLD, lambda *_: self._loop.call_soon_threadsafe(self.reap))

    def start(
        self, command: Sequence[str], directory: str, environ: Mapping[str, str], fds: Sequence[int]
    ) -> int:
        """Start the leader of a new group, and return its pid. Raises OSError."""
        # Out of reach of the terminal's signals, which would disturb running requests.
        child = subprocess.Popen(
            command, cwd=directory, env=environ, pass_fds=fds, start_new_session=True
        )
        child.returncode = 0  # `reap` waits for it; Popen must not try as well
        self.groups.add(child.pid)
        self._brief_janitor()
        return child.pid

    def exit_of(self, pid: int) -> "asyncio.Future[int]":
        """The exit code of a child that has not been reaped yet."""
        return self._exits.setdefault(pid, self._loop.create_future())

    def set_grace(self, grace: float) -> None:
        self._grace = grace
        self._brief_janitor()

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):
                pid = ended.si_pid
                code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
                if self.janitor and pid == self.janitor.pid:
                    os.close(self.janitor.input)
                    self.janitor = None
                if (exited := self._exits.pop(pid, None)) and not exited.done():
                    exited.set_result(code)
                self.on_exit(pid, code)

    def tick(self) -> None:
        self.reap()
        # An empty group's id could come to name somebody else's processes.
        empty = {pid for pid in self.groups - self._exits.keys() if not signal_group(pid, 0)}
        if empty or not self.janitor:
            self.groups -= empty
            self._brief_janitor()

    def relieve(self, last: Janitor) -> None:
        """End the last master's janitor, once ours is on duty."""
        self._brief_janitor()
        last.end()

    def kill_all(self) -> None:
        self._has_killed_all = True  # the loop may turn once more, and must start no janitor
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        ending = list(self.groups)
        for group in ending:
            signal_group(group, signal.SIGKILL)
        if self.janitor:
            self.janitor.end()
            ending.append(self.janitor.pid)
            self.janitor = None
        deadline = time.monotonic() + _KILL_WAIT
        for group in ending:
            with suppress(ChildProcessError):
                while time.monotonic() < deadline:
                    if not os.waitid(os.P_PGID, group, os.WEXITED | os.WNOHANG):
                        time.sleep(0.002)

    def _brief_janitor(self) -> None:
        """Start one if there is none. One that takes no input is ended, and a tick replaces it."""
        if self._has_killed_all:
            return
        line = " ".join(map(str, [self._grace, *self.groups, "\n"])).encode()
        try:
            self.janitor = self.janitor or _start_janitor(self._cluster)
            os.write(self.janitor.input, line)
            self._has_complained = False
        except OSError as error:
            if not self._has_complained:
                log.warning("the janitor is out of order, and will be replaced: %s", error.strerror)
            if self.janitor:
                self.janitor.end()
            self.janitor, self._has_complained = None, True


def _start_janitor(cluster: str) -> Janitor:
    command = [sys.executable, "-I", "-S", janitor.__file__, f"rollcluster[{cluster}] janitor"]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        files = [
            (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
        ]
        blocked = signal.valid_signals()
        pid = os.posix_spawn(
            sys.executable, command, os.environ, file_actions=files, setpgroup=0, setsigmask=blocked
        )
        return Janitor(pid, ours.detach())


def describe_exit(code: int | None) -> str:
    if code is None:
        return "ended"
    return f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
