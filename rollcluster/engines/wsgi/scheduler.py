"""Decides which connection a free thread attends next: as a rule, the one that has waited longest.

Idle connections, the listeners and the workers' shared queue are in one epoll set. Free threads
take turns at it, and what it reports goes into a list ordered by arrival. The listeners and the
shared queue are in that order too, so taking just the first of each is enough to merge them, and
leaves the rest to other workers.

Under overload that order would reach every request just as its client leaves. So once clients are
found to have left, the worker takes in all that waits, and serves the newest first.
"""

import itertools
import math
import os
import select
from bisect import insort
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from rollcluster.common import native
from rollcluster.engines.base import IdleConnection
from rollcluster.engines.wsgi.connection import HttpConnection
from rollcluster.engines.wsgi.factory import ConnectionFactory
from rollcluster.engines.wsgi.listeners import Acceptor, DescriptorBudget, StopAcceptor
from rollcluster.engines.wsgi.shared import SharedQueue
from rollcluster.engines.wsgi.transfers import OUT_OF_DESCRIPTORS

PRECISION = 0.005  # of an arrival's time, and about that of the kernel's own record
OVERLOAD_LASTS = 5.0
OLDEST_EVERY = 10  # turns under overload, so that patient clients are answered too
STARVED_AFTER = 1.0
_STARVED_LASTS = 10.0  # or each new slow client would cost another STARVED_AFTER
_SLEPT = 0.001  # a poll that took this long had nothing to do
_ACTIVE_FOR = 0.1
_SHARE_AFTER, _MOST_SHARED = 0.05, 64
_RETRY_ACCEPT = 0.01
_SHORT_FOR = 1.0  # after descriptors ran short, look before each accept for this long
_MAX_EVENTS = 1024
# In a run of quick requests, accepting several at a time is cheaper and delays nobody.
_MAX_BATCH, _BATCH_GROWTH = 16, 0.25
_ONCE = select.EPOLLIN | select.EPOLLONESHOT

Source = Acceptor | StopAcceptor | SharedQueue


class Turn(NamedTuple):
    arrival: float
    serial: int  # breaks ties
    connection: HttpConnection


class Scheduler:
    """Any thread may call any method. `free_descriptors` is called with no lock held."""

    def __init__(
        self,
        connections: ConnectionFactory,
        shared: SharedQueue,
        on_release: Callable[[IdleConnection], None],
        free_descriptors: Callable[[], bool],
        *,
        times_unix_queue: bool,
    ) -> None:
        self.descriptors = DescriptorBudget()
        self._connections = connections
        self._shared = shared
        self._on_release = on_release
        self._free_descriptors = free_descriptors
        self._times_unix_queue = times_unix_queue
        self._epoll = native.epoll()
        self._wake_event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll.register(self._wake_event, select.EPOLLIN)
        self._polling = native.Lock()  # held by one free thread, for which the others wait
        self._dormant = native.Lock()  # released to end `wait_until_active`
        self._dormant.acquire()
        self._lock = native.Lock()  # for all below, and never held while waiting
        self._sources: dict[int, Source] = {}
        self._idle: dict[int, HttpConnection] = {}
        self._queue: list[Turn] = []
        self._newcomers: dict[HttpConnection, Source] = {}  # each source's newest in the queue
        self._serial = itertools.count()
        self._polled = self._thread_polled = self._next_poll = self._taken = 0.0
        self._batch = 1.0
        self._quota: float = 0  # connections still to release
        self._turns_to_oldest = 0
        self._overloaded_until = self._starved_until = self._short_until = 0.0
        self._is_dormant = self._stopped = False

    @property
    def queued(self) -> int:
        """How many wait for a thread, but for those in the listeners and the shared queue."""
        return len(self._queue)

    @property
    def idle_count(self) -> int:
        return len(self._idle)

    def fileno(self) -> int:
        """Readable when something has arrived."""
        return self._epoll.fileno()

    # For request threads

    def take(self, wait: Callable[[], object] | None = None) -> Turn | None:
        """Wait for a connection that has something to read. None after `stop`.

        `wait` is for a caller that has its own way to wait for `fileno`.
        """
        queue = self._queue
        with self._polling:
            while not self._stopped:
                if not queue:
                    self._await_arrivals(wait)
                elif monotonic() > self._next_poll:
                    self._poll(0)
                with self._lock:
                    if queue:
                        return self._next_turn()
        return None

    def keep_idle(self, connection: HttpConnection) -> None:
        """Take an idle connection, until its next request or its deadline."""
        with self._lock:
            if self._quota and connection.movable:
                self._release(connection)
                return
            self._idle[connection.fd] = connection
            try:
                self._epoll.modify(connection.fd, _ONCE)
            except FileNotFoundError:
                self._epoll.register(connection.fd, _ONCE)

    def enqueue(self, connection: HttpConnection, waited: float = 0) -> None:
        """Take a connection whose next request has been read already."""
        with self._lock:
            if self._quota == math.inf and connection.can_move_now:
                self._release(connection)
                return
            self._push(monotonic() - waited, connection)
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
            since = min(self._shared.last_free, oldest)  # ours may be unable to move to a free one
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

    def wait_until_active(self) -> bool:
        """Wait for a turn to be taken, unless one was lately. False after `stop`."""
        with self._lock:
            is_idle = self._polling.locked() and monotonic() > self._taken + _ACTIVE_FOR
            self._is_dormant = must_wait = is_idle and not self._stopped
        if must_wait:
            self._dormant.acquire()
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
            turns = self._queue[:]
            if not is_blocked or now < self._overloaded_until:
                latest = now if is_blocked else now - _SHARE_AFTER
                turns = [turn for turn in turns[:_MOST_SHARED] if turn.arrival <= latest]
                if not turns or not self._shared.is_empty():
                    return False
            before = len(self._queue)
            for turn in turns:
                connection = turn.connection
                if connection.can_move_now:
                    if not self._shared.put(turn.arrival, connection.as_idle()):
                        break
                    self._queue.remove(turn)
                    self._forget(connection)
                    connection.close()
            return len(self._queue) < before

    # For the worker's own thread

    def listen(self, sources: Iterable[Source]) -> None:
        """Accept from these, and from no others."""
        with self._lock:
            while self._sources:
                self._epoll.unregister(self._sources.popitem()[0])
            for source in sources:
                self._sources[source.fileno()] = source
                self._epoll.register(source, select.EPOLLIN)

    def shed(self, count: float) -> None:
        """Release that many connections, now or as they become idle. Those that wait go first."""
        with self._lock:
            self._quota = count
            if not count:
                return
            kept = []
            for turn in self._queue:
                if self._quota and turn.connection.can_move_now:
                    self._release(turn.connection)
                else:
                    kept.append(turn)
            self._queue[:] = kept
            for connection in list(self._idle.values()):
                if self._quota and connection.movable:
                    self._release(self._idle.pop(connection.fd))

    def release_shared(self) -> None:
        """Empty the shared queue, since the workers that follow us may not draw on it."""
        with suppress(OSError):
            while not self.descriptors.is_spent():
                _, connection = self._shared.take()
                self._on_release(connection)

    def tick(self) -> None:
        self.descriptors.read_limit()
        now = monotonic()
        if self._sources and self._polling.locked() and now > self._polled + _SLEPT:
            self._shared.last_free = now

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._end_dormancy()
        os.eventfd_write(self._wake_event, 1)

    def waiting(self) -> list[HttpConnection]:
        with self._lock:
            return [turn.connection for turn in self._queue]

    def idle(self) -> list[HttpConnection]:
        with self._lock:
            return list(self._idle.values())

    def remove_idle(self, connection: HttpConnection, active: float) -> bool:
        """Give it to the caller, unless it has sent anything since it was `active`."""
        with self._lock:
            if self._idle.get(connection.fd) is not connection or connection.active != active:
                return False
            if connection.has_event(select.POLLIN):
                return False
            del self._idle[connection.fd]
            self._epoll.unregister(connection.fd)
            return True

    def _await_arrivals(self, wait: Callable[[], object] | None) -> None:
        began = monotonic()
        if wait:
            wait()
        self._poll(0 if wait else -1)
        if self._polled > began + _SLEPT and self._sources:
            self._shared.last_free = self._polled

    def _next_turn(self) -> Turn:
        self._taken = now = monotonic()
        if self._is_dormant:
            self._end_dormancy()
        index = 0
        if now < self._overloaded_until:
            index = -1 if self._turns_to_oldest else 0
            self._turns_to_oldest = (self._turns_to_oldest - 1) % OLDEST_EVERY
        turn = self._queue.pop(index)
        if self._newcomers.pop(turn.connection, None):
            self._next_poll = 0  # the one behind it may be the next in order
        return turn

    def _end_dormancy(self) -> None:
        if self._is_dormant:
            self._is_dormant = False
            self._dormant.release()

    def _push(self, arrival: float, connection: HttpConnection) -> None:
        insort(self._queue, Turn(arrival, next(self._serial), connection))

    def _poll(self, timeout: float, has_thread: bool = True) -> None:
        was_away = monotonic() > self._polled + PRECISION
        events = self._epoll.poll(timeout, _MAX_EVENTS)
        now = self._polled = monotonic()
        if has_thread:
            if now > self._thread_polled + PRECISION:
                self._batch = 1
            self._thread_polled, self._next_poll = now, now + PRECISION
        is_short = has_shared = False
        with self._lock:
            for fd, _ in events:
                if connection := self._idle.pop(fd, None):
                    arrival = now
                    if was_away or not connection.received:
                        arrival = max(now - connection.quiet_for(), connection.active)
                    self._push(arrival, connection)
                elif isinstance(source := self._sources.get(fd), SharedQueue):
                    has_shared = has_thread
                elif source:
                    if count := self._share_of(source, len(events), has_thread, now):
                        is_short |= self._accept(source, count, now)
                elif fd == self._wake_event and has_thread:
                    os.eventfd_read(fd)
            if has_shared:
                is_short |= self._take_shared()
        if is_short:
            self._short_until = now + _SHORT_FOR
            if not self._free_descriptors() and not self._queue:
                native.sleep(_RETRY_ACCEPT)

    def _share_of(
        self, source: Acceptor | StopAcceptor, ready: int, has_thread: bool, now: float
    ) -> int:
        """How many connections to accept now."""
        if source.is_unix and self._times_unix_queue:
            return _MAX_EVENTS  # nothing tells how long they have waited, so they must wait here
        if not has_thread:
            return 0
        if now < self._overloaded_until and not self._connections.are_rationed:
            return _MAX_EVENTS  # the newest is the last in the kernel's queue
        if source in self._newcomers.values():
            return 0
        if self._connections.tls or isinstance(source, StopAcceptor):
            return 1
        # A unix socket gives no times of arrival, so new connections take turns with the old.
        return max(ready, int(self._batch)) if source.is_unix else int(self._batch)

    def _accept(self, source: Acceptor | StopAcceptor, count: int, now: float) -> bool:
        """Queue a source's next connections, and say whether descriptors are running out."""
        if now < self._short_until:
            if self.descriptors.is_spent():
                return True
            count = 1
        waited, last = math.inf, None
        try:
            for _ in range(count):
                last = source.accept()
                if waited > PRECISION:  # else those behind have not waited either
                    waited = last.quiet_for()
                self._push(now - waited, last)
                if last.fd >= self.descriptors.first_spare:
                    return True
            self._batch = min(self._batch + _BATCH_GROWTH, _MAX_BATCH)
        except BlockingIOError:  # no more, or another worker was first
            self._batch = max(self._batch - 1, 1)
        except EOFError:
            self._epoll.unregister(self._sources.pop(source.fileno()))
        except OSError as error:
            return error.errno in OUT_OF_DESCRIPTORS  # else the client has left
        finally:
            if last:
                self._newcomers[last] = source
        return False

    def _take_shared(self) -> bool:
        """Queue the first of the shared queue, and say whether descriptors are running out.

        It stays there while we have an older one: if we sent it back, it would lose its place.
        """
        if self._queue and self._queue[0].arrival <= self._shared.first_arrival():
            return False
        if self.descriptors.is_spent():
            return True
        with suppress(OSError):  # another worker was first, or the client has left
            arrival, idle = self._shared.take()
            connection = self._connections.adopt(idle)
            self._push(arrival, connection)
            self._newcomers[connection] = self._shared
        return False

    def _release(self, connection: HttpConnection) -> None:
        self._quota -= 1
        self._forget(connection)
        idle = connection.as_idle()
        connection.detach()
        self._on_release(idle)

    def _forget(self, connection: HttpConnection) -> None:
        self._newcomers.pop(connection, None)
        with suppress(FileNotFoundError):  # it was never idle here
            self._epoll.unregister(connection.fd)
