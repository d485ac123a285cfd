"""A worker's side of moving connections.

It keeps each descriptor until the adopter has confirmed, since the kernel silently drops those
that a receiver has no room for. One batch is in flight at a time.
"""

import math
import resource
import time
from collections import deque
from collections.abc import Callable, Sequence

from rollcluster.common import native
from rollcluster.engines.base import HttpEngine
from rollcluster.wire.channel import MAX_FDS, Channel, close_all
from rollcluster.wire.messages import IdleConnection, Offer, Taken

_RESERVED_FDS = 16
_PATIENCE = 2.0


class MovingConnections:
    engine: HttpEngine  # set once it is made, since it takes `collect`

    def __init__(self, channel: Channel, wake: Callable[[], None]) -> None:
        self._channel = channel
        self._wake = wake
        self._waiting: deque[IdleConnection] = deque()
        self._offered: list[IdleConnection] = []
        self._answer_due = math.inf

    def __len__(self) -> int:
        return len(self._waiting) + len(self._offered)

    def collect(self, connection: IdleConnection) -> None:
        """Called by the engine, from any thread."""
        self._waiting.append(connection)
        self._wake()

    def offer(self) -> None:
        if self._waiting and not self._offered:
            count = min(len(self._waiting), MAX_FDS)
            self._offered = [self._waiting.popleft() for _ in range(count)]
            self._answer_due = time.monotonic() + _PATIENCE
            self._channel.send(Offer(self._offered), [each.fd for each in self._offered])

    def finish_offer(self, answer: Taken) -> None:
        for connection, taken in zip(self._offered, answer.taken, strict=True):
            if taken:
                native.close(connection.fd)
            else:
                self.engine.adopt(connection, pinned=True)
        self._offered, self._answer_due = [], math.inf

    def take_back_overdue(self) -> None:
        """If the master is slow to answer, serve those that wait their turn to be offered."""
        if time.monotonic() > self._answer_due:
            while self._waiting:
                self.engine.adopt(self._waiting.popleft(), pinned=True)

    def adopt(self, offer: Offer, fds: Sequence[int]) -> None:
        # The kernel gives out the lowest free numbers. Leave the last few to the app.
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        count = sum(fd < limit - _RESERVED_FDS for fd in fds)
        close_all(fds[count:])
        # Confirm before reading: if we die unconfirmed, the sender must find them untouched.
        self._channel.send(Taken([index < count for index in range(len(offer.connections))]))
        for connection in offer.received_with(fds[:count]):
            self.engine.adopt(connection)

    def give_up(self) -> None:
        """The master is gone. What we offered may have a new owner; the rest is ours again."""
        close_all(connection.fd for connection in self._offered)
        self._offered = []
        self._answer_due = -math.inf  # so `take_back_overdue` takes all that waits, from now on
