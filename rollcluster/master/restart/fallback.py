"""Tries again when a new master fails before it has taken over. The workers serve meanwhile.

The next try has the last master's fixed settings, for which everything is open already, and its
interpreter if that can still run the workers. This module needs only the standard library, since
what failed may be an import.
"""

import gc
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

_PAUSE = 1.0
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}  # held back since before the exec


def command(python: str, state_file: int, failures: int = 0, reason: str = "") -> list[str]:
    words = [python, "-P", "-m", "rollcluster.master.restart", str(state_file)]
    return [*words, str(failures), reason] if failures else words


def read_whole(fd: int) -> bytes:
    return os.pread(fd, os.fstat(fd).st_size, 0)


class Fallback:
    """Keeps a copy of each inherited descriptor, whatever a half-built master does with it."""

    def __init__(self, state_file: int, text: bytes, fds: list[int], earlier: list[str]) -> None:
        state = json.loads(text)
        self.reason = earlier[1] if earlier else None  # why the first try failed
        self._failures = int(earlier[0]) if earlier else 0
        self._state_file = state_file
        self._pythons: list[str] = state.get("fallback_pythons") or [sys.executable]
        self._environ = dict(os.environ)
        # Idle connections can be too many to copy, and nothing touches them yet.
        self._connections = {connection[0] for connection in state.get("connections", ())}
        self._copies = {fd: os.dup(fd) for fd in fds if fd not in self._connections}

    def dismiss(self) -> None:
        os.close(self._state_file)
        while self._copies:
            os.close(self._copies.popitem()[1])

    def try_again(self, error: Exception) -> NoReturn:
        gc.disable()  # a socket object that is collected would close its number again
        reason = traceback.format_exception_only(error)[-1].strip()[:1000]
        with suppress(OSError):
            print(f"rollcluster: the new master failed: {reason}", file=sys.stderr, flush=True)
        for fd, copy in self._copies.items():
            os.dup2(copy, fd)
        for fd in self._connections:
            os.set_inheritable(fd, True)
        while True:
            if self._failures and signal.sigtimedwait(_STOP_SIGNALS, _PAUSE):
                os._exit(1)
            python = self._pythons[self._failures % len(self._pythons)]
            self._failures += 1
            words = command(python, self._state_file, self._failures, self.reason or reason)
            with suppress(OSError):
                os.execve(python, words, self._environ)
