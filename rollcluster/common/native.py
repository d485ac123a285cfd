"""The system's own threads, locks and waits, as they were before any app could patch them.

gevent's `patch_all` turns threads into greenlets and removes `epoll`. What must go on while the
app's hub is blocked uses these instead.
"""

import importlib
import os
import select
import socket
import sys
import threading
from _thread import LockType
from collections.abc import Callable
from typing import Any


def _original(module: str, name: str) -> Any:
    """A script may patch before it imports us."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)


Lock: "Callable[[], LockType]" = _original("_thread", "allocate_lock")
RLock: "Callable[[], threading.RLock]" = _original("_thread", "RLock")
Socket: "type[socket.socket]" = _original("socket", "socket")
close: Callable[[int], None] = _original("os", "close")
get_ident: Callable[[], int] = _original("_thread", "get_ident")
poll: "Callable[[], select.poll]" = _original("select", "poll")
sleep: Callable[[float], None] = _original("time", "sleep")
waitpid: Callable[[int, int], tuple[int, int]] = _original("os", "waitpid")

_fork: Callable[[], int] = _original("os", "fork")
_start_thread = _original("_thread", "start_new_thread")
_main_thread = get_ident()


def epoll() -> "select.epoll":
    """Looked up late, since only Linux has it."""
    made: select.epoll = _original("select", "epoll")()
    return made


class Thread:
    """A daemon thread, which starts at once."""

    def __init__(self, run: Callable[[], object]) -> None:
        self._running = Lock()
        self._running.acquire()
        _start_thread(self._run, (run,))

    def is_alive(self) -> bool:
        return self._running.locked()

    def join(self, timeout: float = -1) -> None:
        if self._running.acquire(timeout=timeout):
            self._running.release()

    def _run(self, run: Callable[[], object]) -> None:
        try:
            run()
        finally:
            self._running.release()


class Event:
    """Works between real threads. While the main one waits, the app's greenlets still run."""

    def __init__(self) -> None:
        self._outlet, self._inlet = os.pipe()
        self._is_set = False

    def fileno(self) -> int:
        """Readable once it is set."""
        return self._outlet

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            os.write(self._inlet, b".")

    def wait(self, timeout: float | None = None) -> bool:
        poller = select.poll() if get_ident() == _main_thread else poll()
        poller.register(self._outlet, select.POLLIN)
        return bool(poller.poll(None if timeout is None else timeout * 1000))


def main_thread() -> int:
    """Its id, which a fork from it keeps."""
    return _main_thread


def fork() -> int:
    """gevent's own would watch the child, and so take its exit status from whoever waits for it."""
    pid = _fork()
    if pid == 0 and (gevent := sys.modules.get("gevent")):
        gevent.reinit()
    return pid


def is_patched() -> bool:
    """Whether gevent has made any of the standard library cooperative in this process."""
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_anything_patched())
