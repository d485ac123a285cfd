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

from rollcluster.master.processes import janitor
from rollcluster.master.processes.janitor import signal_group

log = logging.getLogger("rollcluster")

_PR_SET_CHILD_SUBREAPER = 36
_KILL_WAIT = 2.0  # a process in uninterruptible sleep outlasts even SIGKILL


class Children:
    def __init__(self, cluster: str, grace: float, groups: Iterable[int] = ()) -> None:
        # Workers whose template has died, and what apps leave behind, become our children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.groups = set(groups)
        self.on_exit: Callable[[int, int], None] = lambda pid, code: None
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._grace = grace
        self._janitor = Janitor(cluster)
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
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = reaped[0], os.waitstatus_to_exitcode(reaped[1])
                self._janitor.note_exit(pid)
                if (exited := self._exits.pop(pid, None)) and not exited.done():
                    exited.set_result(code)
                self.on_exit(pid, code)

    def tick(self) -> None:
        self.reap()
        # An empty group's id could come to name somebody else's processes.
        empty = {pid for pid in self.groups - self._exits.keys() if not signal_group(pid, 0)}
        if empty or not self._janitor.is_running:
            self.groups -= empty
            self._brief_janitor()

    def janitor(self) -> tuple[int, int] | None:
        """Its pid and its input. A restart keeps that open, or it would take it for our death."""
        return self._janitor.describe()

    def relieve(self, pid: int, fd: int) -> None:
        """End the last master's janitor, once ours is on duty."""
        self._brief_janitor()
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        os.close(fd)

    def kill_all(self) -> None:
        for group in self.groups:
            signal_group(group, signal.SIGKILL)
        ending = self.groups | {self._janitor.pid} - {0}
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._janitor.dismiss()
        deadline = time.monotonic() + _KILL_WAIT
        for group in ending:
            with suppress(ChildProcessError):
                while time.monotonic() < deadline:
                    if not os.waitpid(-group, os.WNOHANG)[0]:
                        time.sleep(0.002)

    def _brief_janitor(self) -> None:
        self._janitor.brief(self._grace, self.groups)


class Janitor:
    """The master's handle on the process of janitor.py."""

    def __init__(self, cluster: str) -> None:
        self.pid = 0
        self._cluster = cluster
        self._input: socket.socket | None = None
        self._has_complained = False

    @property
    def is_running(self) -> bool:
        return self._input is not None

    def describe(self) -> tuple[int, int] | None:
        return (self.pid, self._input.fileno()) if self._input else None

    def brief(self, grace: float, groups: Iterable[int]) -> None:
        """If this fails, it is no longer running, and the next briefing starts another."""
        line = " ".join(map(str, [grace, *groups, "\n"])).encode()
        try:
            self._input = self._input or self._start()
            self._input.sendall(line, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except OSError as error:
            if not self._has_complained:
                log.warning("the janitor is out of order, and will be replaced: %s", error.strerror)
            self._has_complained = True
            self.dismiss()
        else:
            self._has_complained = False

    def note_exit(self, pid: int) -> None:
        if pid == self.pid:
            self.pid = 0
            self.dismiss()

    def dismiss(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)  # first, as the end of its input sets it off
        if self._input:
            self._input.close()
        self.pid, self._input = 0, None

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.pid = os.posix_spawn(
                sys.executable,
                [
                    sys.executable,
                    "-I",
                    "-S",
                    janitor.__file__,
                    f"rollcluster[{self._cluster}] janitor",
                ],
                os.environ,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                ],
                setpgroup=0,
                setsigmask=signal.valid_signals(),
            )
            return socket.socket(fileno=ours.detach())


def describe_exit(code: int | None) -> str:
    if code is None:
        return "ended"
    return f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
