"""Decides which connection a free thread attends next: as a rule, the one that has waited longest.

Idle connections, the listeners and the workers' shared queue are in one epoll set. Free threads
take turns at it, and what it reports goes into a list ordered by arrival. The listeners and the
shared queue are in that order too, so taking just the first of each is enough to merge them, and
leaves the rest to other workers.

Under overload that order would reach every request just as its client leaves. So once clients are
found to have left, the worker takes in all that waits, and serves the newest first.
"""

import math
import os
import select
import socket
from bisect import insort
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import attrgetter
from time import monotonic

from rollcluster.common import descriptors, native
from rollcluster.engines.backlog import StopQueue
from rollcluster.engines.base import HttpEngine
from rollcluster.engines.wsgi.connection import HttpConnection
from rollcluster.engines.wsgi.factory import ConnectionFactory
from rollcluster.engines.wsgi.shared import SharedQueue

PRECISION = 0.005  # of an arrival's time, and about that of the kernel's own record
OVERLOAD_LASTS = 5.0
OLDEST_EVERY = 10  # turns under overload, so that patient clients are answered too
STARVED_AFTER = 1.0
_STARVED_LASTS = 10.0  # or each new slow client would cost another STARVED_AFTER
_SLEPT = 0.001  # a poll that took this long had nothing to do
_SHARE_AFTER, _MOST_SHARED = 0.05, 64
_RETRY_ACCEPT = 0.01
_SHORT_FOR = 1.0  # after descriptors ran short, look before each accept for this long
_MAX_EVENTS = 1024
_BY_ARRIVAL = attrgetter("arrival")

Source = socket.socket | StopQueue | SharedQueue


class Scheduler:
    """Any thread may call any method. `free_descriptors` is called with no lock held."""

    def __init__(
        self,
        engine: HttpEngine,
        connections: ConnectionFactory,
        shared: SharedQueue,
        free_descriptors: Callable[[], bool],
    ) -> None:
        self._engine = engine
        self._connections = connections
        self._shared = shared
        self._free_descriptors = free_descriptors
        self._epoll = native.epoll()
        self._wake_event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll.register(self._wake_event, select.EPOLLIN)
        self._polling = native.Lock()  # held by one free thread, for which the others wait
        self._lock = native.Lock()  # for all below, and never held while waiting
        self._sources: dict[int, Source] = {}
        self._idle: dict[int, HttpConnection] = {}
        self._queue: list[HttpConnection] = []
        self._newcomers: dict[HttpConnection, Source] = {}  # those in the queue from a source
        self._polled = self._next_poll = self._taken = 0.0
        self._quota: float = 0  # connections still to release
        self._turns_to_oldest = 0
        self._overloaded_until = self._starved_until = self._short_until = 0.0
        self._stopped = False

    @property
    def queued(self) -> int:
        """How many wait for a thread, but for those in the listeners and the shared queue."""
        return len(self._queue)

    @property
    def in_flight(self) -> int:
        return len(self._connections.open) - len(self._idle)

    def fileno(self) -> int:
        """Readable when something has arrived."""
        return self._epoll.fileno()

    # For request threads

    def take(self, wait: Callable[[], object] | None = None) -> HttpConnection | None:
        """Wait for a connection that has something to read. None after `stop`.

        `wait` is for a caller that has its own way to wait for `fileno`.
        """
        with self._polling:
            while not self._stopped:
                if not self._queue:
                    self._await_arrivals(wait)
                elif monotonic() > self._next_poll:
                    self._poll(0)
                with self._lock:
                    if self._queue:
                        return self._next_turn()
        return None

    def rest(self, connection: HttpConnection) -> None:
        """Take a connection that has had its answer."""
        connection.rest(self._engine.settings.keep_alive)
        self.keep_idle(connection)

    def keep_idle(self, connection: HttpConnection) -> None:
        """Take an idle connection, until its next request or its deadline."""
        with self._lock:
            if self._quota and connection.movable:
                self._release(connection)
            else:
                self._idle[connection.fd] = connection
                connection.watch(self._epoll, select.EPOLLIN)

    def enqueue(self, connection: HttpConnection, waited: float = 0) -> None:
        """Take a connection whose next request has been read already."""
        with self._lock:
            if self._quota == math.inf and connection.can_move_now:
                self._release(connection)
                return
            self._push(connection, monotonic() - waited)
        os.eventfd_write(self._wake_event, 1)

    def note_overload(self) -> None:
        """A client has left while it waited."""
        now = monotonic()
        if now > self._overloaded_until:
            self._turns_to_oldest = OLDEST_EVERY - 1
        self._overloaded_until = now + OVERLOAD_LASTS

    def repeat_turn(self) -> None:
        """The last turn served no request, so it does not count towards `OLDEST_EVERY`."""
        self._turns_to_oldest = (self._turns_to_oldest + 1) % OLDEST_EVERY

    def is_starved(self) -> bool:
        """Whether a request waits, and for some time no worker has had a thread for it."""
        now = monotonic()
        with self._lock:
            oldest = self._queue[0].arrival if self._queue else math.inf
            # A thread of another worker is no help to a request of ours that cannot move.
            since = min(self._shared.last_free.value, oldest)
            if self._polling.locked() or self._starved_until < now < since + STARVED_AFTER:
                return False
            if not self._queue:
                sources = native.poll()
                for fd in self._sources:
                    sources.register(fd, select.POLLIN)
                if not sources.poll(0):
                    return False
        self._starved_until = now + _STARVED_LASTS
        return True

    # For the relay

    def wait_until_busy(self) -> bool:
        """Wait until a request thread takes a turn. False after `stop`."""
        with self._polling:
            return not self._stopped

    def busy_for(self) -> float:
        """The seconds for which no thread has been free."""
        return 0 if self._polling.locked() or self._stopped else monotonic() - self._taken

    def collect(self) -> None:
        """Queue the requests that have arrived on our connections, though no thread is free."""
        self._poll(0, has_thread=False)
        if self._queue and self._polling.locked():  # one has become free, and may have missed them
            os.eventfd_write(self._wake_event, 1)

    def pass_on(self, *, is_blocked: bool) -> bool:
        """Move to the shared queue what another worker may serve sooner, and say if there was any.

        A blocked worker moves all that waits. One that is merely behind moves a few that have
        waited long. Unless it is blocked with no overload, it waits for that queue to be empty.
        """
        now = monotonic()
        with self._lock:
            if not self._queue or self._shared.fileno() not in self._sources:
                return False
            waiting, before = self._queue[:], len(self._queue)
            if not is_blocked or now < self._overloaded_until:
                latest = now if is_blocked else now - _SHARE_AFTER
                waiting = [each for each in waiting[:_MOST_SHARED] if each.arrival <= latest]
                if not waiting or not self._shared.is_empty():
                    return False
            for connection in waiting:
                if connection.can_move_now:
                    if not self._shared.put(connection.arrival, connection.as_idle()):
                        break
                    self._queue.remove(connection)
                    self._forget(connection)
                    connection.close()
            return len(self._queue) < before

    # For the worker's own thread

    def listen(self, sources: Iterable[Source]) -> None:
        """Accept from these, and from no others."""
        with self._lock:
            for fd in self._sources:
                self._epoll.unregister(fd)
            self._sources = {source.fileno(): source for source in sources}
            for fd in self._sources:
                self._epoll.register(fd, select.EPOLLIN)

    def shed(self, count: float) -> None:
        """Release that many connections, now or as they become idle. Those that wait go first."""
        with self._lock:
            self._quota = count
            for connection in [*self._queue, *self._idle.values()]:
                if self._quota and connection.can_move_now:
                    if not self._idle.pop(connection.fd, None):
                        self._queue.remove(connection)
                    self._release(connection)

    def tick(self) -> None:
        now = monotonic()
        if self._sources and self._polling.locked() and now > self._polled + _SLEPT:
            self._shared.last_free.value = now

    def stop(self) -> list[HttpConnection]:
        """Returns those that were still waiting for a thread."""
        self._stopped = True
        os.eventfd_write(self._wake_event, 1)
        return self._queue[:]

    def idle_since(self) -> list[float]:
        with self._lock:
            return [each.active for each in self._idle.values()]

    def take_idle(self, is_due: Callable[[HttpConnection], bool]) -> list[HttpConnection]:
        """Give the caller the idle connections that are due, and have sent nothing meanwhile."""
        with self._lock:
            due = filter(is_due, self._idle.values())
            taken = [each for each in due if not each.has_event(select.POLLIN)]
            for connection in taken:
                self._forget(self._idle.pop(connection.fd))
            return taken

    def _await_arrivals(self, wait: Callable[[], object] | None) -> None:
        began = monotonic()
        if wait:
            wait()
        self._poll(0 if wait else -1)
        if self._polled > began + _SLEPT and self._sources:
            self._shared.last_free.value = self._polled

    def _next_turn(self) -> HttpConnection:
        self._taken = now = monotonic()
        index = 0
        if now < self._overloaded_until:
            index = -1 if self._turns_to_oldest else 0
            self._turns_to_oldest = (self._turns_to_oldest - 1) % OLDEST_EVERY
        connection = self._queue.pop(index)
        if self._newcomers.pop(connection, None):
            self._next_poll = 0  # the one behind it may be the next in order
        return connection

    def _push(self, connection: HttpConnection, arrival: float) -> None:
        connection.arrival = arrival
        insort(self._queue, connection, key=_BY_ARRIVAL)

    def _poll(self, timeout: float, has_thread: bool = True) -> None:
        was_away = monotonic() > self._polled + PRECISION
        events = self._epoll.poll(timeout, _MAX_EVENTS)
        now = self._polled = monotonic()
        if has_thread:
            self._next_poll = now + PRECISION
        is_short = has_shared = False
        with self._lock:
            for fd, _ in events:
                if connection := self._idle.pop(fd, None):
                    waited = connection.quiet_for() if was_away or not connection.received else 0
                    self._push(connection, max(now - waited, connection.active))
                elif isinstance(source := self._sources.get(fd), SharedQueue):
                    has_shared = has_thread
                elif source:
                    count = self._share_of(source, len(events), has_thread)
                    is_short |= self._accept(source, count)
                elif fd == self._wake_event and has_thread:
                    os.eventfd_read(fd)
            if has_shared:
                is_short |= self._take_shared()
        if is_short:
            self._short_until = now + _SHORT_FOR
            if not self._free_descriptors() and not self._queue:
                native.sleep(_RETRY_ACCEPT)

    def _share_of(self, source: Source, ready: int, has_thread: bool) -> int:
        """How many connections to accept now."""
        engine, is_unix = self._engine, source in self._connections.unix_listeners
        if is_unix and engine.settings.max_queue_wait:
            return _MAX_EVENTS  # nothing tells how long they have waited, so they must wait here
        if not has_thread:
            return 0
        is_rationed = engine.tls and engine.limit.is_set  # each uses up some of max_requests
        if self._polled < self._overloaded_until and not is_rationed:
            return _MAX_EVENTS  # the newest is the last in the kernel's queue
        if source in self._newcomers.values():
            return 0
        # A unix socket gives no times of arrival, so new connections take turns with the old.
        return ready if is_unix and not engine.tls else 1

    def _accept(self, source: socket.socket | StopQueue, count: int) -> bool:
        """Queue a source's next connections, and say whether descriptors are running out."""
        try:
            for _ in range(count):
                if self._polled < self._short_until and descriptors.are_spent():
                    return True
                connection = self._connections.accept(source)
                self._push(connection, monotonic() - connection.quiet_for())
                self._newcomers[connection] = source
                if connection.is_over_budget:
                    return True
        except EOFError:
            self._epoll.unregister(self._sources.pop(source.fileno()))
        except OSError as error:  # as a rule there are no more, or another worker was first
            return error.errno in descriptors.OUT_OF_DESCRIPTORS
        return False

    def _take_shared(self) -> bool:
        """Queue the first of the shared queue, and say whether descriptors are running out.

        It stays there while we have an older one: if we sent it back, it would lose its place.
        """
        if self._queue and self._queue[0].arrival <= self._shared.first_arrival():
            return False
        if descriptors.are_spent():
            return True
        with suppress(OSError):  # another worker was first, or the client has left
            arrival, idle = self._shared.take()
            connection = self._connections.adopt(idle)
            self._push(connection, arrival)
            self._newcomers[connection] = self._shared
        return False

    def _release(self, connection: HttpConnection) -> None:
        self._quota -= 1
        self._forget(connection)
        idle = connection.as_idle()
        connection.detach()
        self._engine.on_release(idle)

    def _forget(self, connection: HttpConnection) -> None:
        self._newcomers.pop(connection, None)
        connection.unwatch(self._epoll)
