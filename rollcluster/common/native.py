"""The system's own threads, locks and waits, as they were before any app could patch them.

gevent's `patch_all` turns threads into greenlets and removes `epoll`. What must go on while the
app's hub is blocked uses these instead, so this module is imported before any of the app's.
"""

import _thread
import select
import socket
import sys
import threading
import time
from collections.abc import Callable

Lock = _thread.allocate_lock
RLock = type(threading.RLock())
Socket = socket.socket
get_ident = _thread.get_ident
poll = select.poll
sleep = time.sleep
if sys.platform == "linux":
    epoll = select.epoll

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


def is_patched() -> bool:
    """Whether gevent has made sockets or threads cooperative in this process."""
    return socket.socket is not Socket or _thread.start_new_thread is not _start_thread
