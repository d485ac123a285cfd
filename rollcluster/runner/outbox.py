"""A channel to the master on which sending does not wait, so that serving never does."""

import logging
import math
import os
import select
import socket
import threading
import time
from collections.abc import Sequence

from rollcluster.common import native
from rollcluster.wire.base import Message
from rollcluster.wire.channel import Channel, Decoder, SendQueue, frame
from rollcluster.wire.messages import Logged, StatusReport

MAX_BUFFERED = 8 * 1024 * 1024
_PATIENCE = 0.25  # a master that has read nothing for this long is not merely busy


class BufferedChannel(Channel):
    """What the socket has no room for waits in a buffer, which a thread sends on.

    When the buffer is full, log lines are held up for as long as the master keeps reading, and
    dropped once it does not. Descriptors must stay open until the master has answered for them.
    """

    def __init__(self, sock: socket.socket, decoder: Decoder) -> None:
        super().__init__(sock, decoder)
        self._changed = threading.Condition(native.RLock())
        self._buffer = SendQueue(sock)
        self._dropped = 0
        self._is_writing = False
        self._last_write = time.monotonic()

    def send(self, message: Message, fds: Sequence[int] = (), deadline: float = math.inf) -> None:
        data = frame(message, bool(fds))
        with self._changed:
            if self._buffer.size > MAX_BUFFERED:
                if isinstance(message, StatusReport):  # the next one says it all again
                    return
                if isinstance(message, Logged) and not self._wait_for_room():
                    self._dropped += 1
                    return
            self._buffer.append(data, fds)
            # A signal handler or a destructor may send in the midst of a write.
            if not self._is_writing:
                self._begin_writing()

    def flush(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._buffer, deadline - time.monotonic())

    def _wait_for_room(self) -> bool:
        while self._buffer.size > MAX_BUFFERED:
            if not self._changed.wait(self._last_write + _PATIENCE - time.monotonic()):
                return False
        return True

    def _begin_writing(self) -> None:
        has_thread = False
        try:
            self._is_writing = True
            if not self._write():
                native.Thread(self._write_on)
                has_thread = True
        finally:
            self._is_writing = has_thread

    def _write_on(self) -> None:
        while True:
            room = native.poll()
            room.register(self, select.POLLOUT)
            room.poll()
            with self._changed:
                self._changed.notify_all()
                try:
                    self._is_writing = not self._write()
                except OSError:  # the next send, or a read, finds that the master is gone
                    self._is_writing = False
                if not self._is_writing:
                    return

    def _write(self) -> bool:
        """Write what the socket has room for, and say whether that was all."""
        while self._buffer:
            if not self._buffer.write():
                return False
            self._last_write = time.monotonic()
            if self._dropped and not self._buffer:
                self._report_dropped()
        return True

    def _report_dropped(self) -> None:
        text = f"worker {os.getpid()} dropped {self._dropped} log lines while the master read none"
        self._dropped = 0
        self._buffer.append(frame(Logged(time.time(), logging.WARNING, "rollcluster", text)))
