"""Decides which connection a free thread attends next: the one whose request arrived first.

Idle connections and the listeners are in one epoll set. Free threads take turns at it, and what it
reports goes into a queue ordered by arrival. The kernel's accept queue is in that order too, so
taking just its first connection is enough to merge the two, and leaves the rest to other workers.
A queued connection can still move to another worker, unless much of it has been read.
"""

import heapq
import itertools
import math
import os
import resource
import select
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic

from rollcluster.engines.base import IdleConnection
from rollcluster.engines.wsgi.connection import STALL_LIMIT, HttpConnection
from rollcluster.engines.wsgi.listeners import Acceptor, StopAcceptor
from rollcluster.engines.wsgi.transfers import OUT_OF_DESCRIPTORS

PRECISION = 0.005  # of an arrival's time, and about that of the kernel's own record
_RETRY_ACCEPT = 0.01
_SHORT_FOR = 1.0  # after descriptors ran short, look before each accept for this long
_MAX_EVENTS = 1024
# In a run of quick requests, accepting several at a time is cheaper and delays nobody.
_MAX_BATCH, _BATCH_GROWTH = 16, 0.25
_ONCE = select.EPOLLIN | select.EPOLLONESHOT

Source = Acceptor | StopAcceptor
Turn = tuple[float, int, HttpConnection]  # the arrival, a serial number to break ties, and whose


class Scheduler:
    """Any thread may call any method. `free_descriptors` is called with no lock held."""

    def __init__(
        self,
        on_release: Callable[[IdleConnection], None],
        free_descriptors: Callable[[], bool],
        *,
        times_unix_queue: bool,
    ) -> None:
        self._on_release = on_release
        self._free_descriptors = free_descriptors
        self._times_unix_queue = times_unix_queue
        self._epoll = select.epoll()
        self._wake_event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll.register(self._wake_event, select.EPOLLIN)
        self._polling = threading.Lock()  # other free threads wait for this, not in epoll
        self._lock = threading.Lock()  # for all below, and never held while waiting
        self._sources: dict[int, Source] = {}
        self._idle: dict[int, HttpConnection] = {}
        self._queue: list[Turn] = []
        self._newcomers: dict[HttpConnection, Source] = {}  # each source's last, while it is queued
        self._serial = itertools.count()
        self._polled = self._thread_polled = self._next_poll = 0.0
        self._batch = 1.0
        self._quota: float = 0  # connections still to release
        self._stopped = False
        self.first_spare_fd = 0  # from here on, a connection is closed after one request
        self._first_apps_fd = 0  # and from here on, descriptors are left to the app
        self._short_until = 0.0
        self.read_descriptor_limit()

    def take(self) -> Turn | None:
        """Wait for a connection that has something to read. None after `stop`."""
        queue = self._queue
        with self._polling:
            while not self._stopped:
                if not queue:
                    self._poll(-1)
                elif monotonic() > self._next_poll:
                    self._poll(0)
                with self._lock:
                    if queue:
                        turn = heapq.heappop(queue)
                        if turn[2] in self._newcomers:
                            del self._newcomers[turn[2]]
                            self._next_poll = 0  # the one behind it may be the next in order
                        return turn
        return None

    def park(self, connection: HttpConnection) -> None:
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
            heapq.heappush(self._queue, (monotonic() - waited, next(self._serial), connection))
        os.eventfd_write(self._wake_event, 1)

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
            for turn in sorted(self._queue):
                # A worker that sheds all is leaving, and answers what it has begun to read.
                stays = count == math.inf and turn[2].reader.has_begun
                if self._quota and turn[2].can_move_now and not stays:
                    self._newcomers.pop(turn[2], None)
                    self._release(turn[2])
                else:
                    kept.append(turn)
            self._queue[:] = kept
            for connection in list(self._idle.values()):
                if self._quota and connection.movable:
                    self._release(self._idle.pop(connection.fd))

    def stop(self) -> None:
        self._stopped = True
        os.eventfd_write(self._wake_event, 1)

    def waiting(self) -> list[HttpConnection]:
        """Those that wait for a thread, but for what is still in the kernel's accept queue."""
        if self._polling.acquire(blocking=False):  # no thread is free to look
            try:
                self._poll(0, has_thread=False)
            finally:
                self._polling.release()
        with self._lock:
            return [connection for _, _, connection in self._queue]

    def idle(self) -> list[HttpConnection]:
        with self._lock:
            return list(self._idle.values())

    def withdraw_idle(self, connection: HttpConnection, active: float) -> bool:
        """Give it to the caller, unless it has sent anything since it was `active`."""
        with self._lock:
            if self._idle.get(connection.fd) is not connection or connection.active != active:
                return False
            if connection.has_event(select.POLLIN):
                return False
            del self._idle[connection.fd]
            self._epoll.unregister(connection.fd)
            return True

    def read_descriptor_limit(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare = min(max(limit // 8, 8), 256)
        self.first_spare_fd = limit - spare
        self._first_apps_fd = self.first_spare_fd + spare // 4

    def is_out_of_descriptors(self) -> bool:
        try:
            lowest_free = os.dup(self._wake_event)
        except OSError:
            return True
        os.close(lowest_free)
        return lowest_free >= self._first_apps_fd

    def _poll(self, timeout: float, has_thread: bool = True) -> None:
        was_away = monotonic() > self._polled + PRECISION
        events = self._epoll.poll(timeout, _MAX_EVENTS)
        now = self._polled = monotonic()
        if has_thread:
            if now > self._thread_polled + PRECISION:
                self._batch = 1
            self._thread_polled, self._next_poll = now, now + PRECISION
        is_short = False
        with self._lock:
            for fd, _ in events:
                if connection := self._idle.pop(fd, None):
                    arrival = now
                    if was_away or not connection.received:
                        arrival = max(now - connection.quiet_for(), connection.active)
                    heapq.heappush(self._queue, (arrival, next(self._serial), connection))
                elif source := self._sources.get(fd):
                    if count := self._share_of(source, len(events), has_thread):
                        is_short |= self._accept(source, count, now)
                elif fd == self._wake_event:
                    os.eventfd_read(fd)
        if is_short:
            self._short_until = now + _SHORT_FOR
            if not self._free_descriptors() and not self._queue:
                time.sleep(_RETRY_ACCEPT)

    def _share_of(self, source: Source, ready: int, has_thread: bool) -> int:
        """How many connections to accept now."""
        if source.is_unix and self._times_unix_queue:
            return _MAX_EVENTS  # nothing tells how long they have waited, so they must wait here
        if not has_thread or source in self._newcomers.values():
            return 0
        if isinstance(source, StopAcceptor) or source.is_tls:
            return 1  # what we take cannot move on
        # For want of their order, a unix socket's new connections take turns with the old.
        return max(ready, int(self._batch)) if source.is_unix else int(self._batch)

    def _accept(self, source: Source, count: int, now: float) -> bool:
        """Queue a source's next connections, and say whether descriptors are running out."""
        if now < self._short_until:
            if self.is_out_of_descriptors():
                return True
            count = 1
        waited, last = math.inf, None
        try:
            for _ in range(count):
                last = source.accept()
                if waited > PRECISION:  # else those behind have not waited either
                    waited = last.quiet_for()
                heapq.heappush(self._queue, (now - waited, next(self._serial), last))
                if last.fd >= self.first_spare_fd:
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

    def _release(self, connection: HttpConnection) -> None:
        self._quota -= 1
        with suppress(FileNotFoundError):  # it was never idle here
            self._epoll.unregister(connection.fd)
        deadline = connection.idle_deadline or monotonic() + STALL_LIMIT
        self._on_release(
            IdleConnection(connection.detach(), deadline, connection.reader.replay or b"")
        )
        connection.close()
