"""A singleton's hold on its fleet-wide lease. The kernel ends the process before the lease does."""

import ctypes
import signal
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from rollcluster.app.context import context
from rollcluster.common import native
from rollcluster.wire import fleet as wire
from rollcluster.wire.channel import Channel

_SIGEV_SIGNAL = 0
_TIMER_ABSTIME = 1


def hold_lease(name: str, on_held: Callable[[], None]) -> None:
    """Ask for the lease, and keep it for as long as this process lives."""
    sock = native.Socket(fileno=context.dial().detach())  # gevent's would be bound to this thread
    channel, timer = Channel(sock, wire.to_process), KillTimer()
    channel.send(wire.Lease(name))

    def follow() -> None:
        with suppress(EOFError):
            while True:
                lease, _ = channel.receive()
                timer.set(lease.until)
                on_held()

    native.Thread(follow)


class KillTimer:
    """A POSIX timer that sends SIGKILL, so it works even if the process is stuck or stopped."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("librt.so.1", use_errno=True)
        self._id = ctypes.c_void_p()
        event = struct.pack("Pii", 0, signal.SIGKILL, _SIGEV_SIGNAL).ljust(64, b"\0")
        self._check(self._library.timer_create(time.CLOCK_BOOTTIME, event, ctypes.byref(self._id)))

    def set(self, until: float) -> None:
        # The boot clock, unlike the monotonic one, runs on while the machine is suspended.
        moment = time.clock_gettime(time.CLOCK_BOOTTIME) + until - time.monotonic()
        setting = struct.pack("llll", 0, 0, int(moment), int(moment % 1 * 1e9))
        self._check(self._library.timer_settime(self._id, _TIMER_ABSTIME, setting, None))

    @staticmethod
    def _check(result: int) -> None:
        if result:
            raise OSError(ctypes.get_errno(), "cannot set the lease's timer")
