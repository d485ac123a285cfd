"""The system's own threads, locks and waits, as they were before any app could patch them.

gevent's `patch_all` turns threads into greenlets and removes `epoll`. What must go on while the
app's hub is blocked uses these instead, so this module is imported before any of the app's.
"""

import _thread
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable

Lock = _thread.allocate_lock
RLock = type(threading.RLock())
Socket = socket.socket
close = os.close
get_ident = _thread.get_ident
poll = select.poll
sleep = time.sleep
waitpid = os.waitpid
if sys.platform == "linux":
    epoll = select.epoll

_fork = os.fork
_main_thread = get_ident()
_start_thread = _thread.start_new_thread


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
