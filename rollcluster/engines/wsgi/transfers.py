"""Waits for slow clients on one thread, so that no request thread has to.

A transfer first sends what its client has not yet taken. Then, once its request thread has let go,
it either gathers the rest of the next request or waits for the client to hang up. One lock guards
all transfers; a request that arrives whole and whose answer fits the socket never touches it.
"""

import errno
import logging
import math
import os
import select
import tempfile
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from time import monotonic

from rollcluster.common import native
from rollcluster.common.descriptors import OUT_OF_DESCRIPTORS, connection_budget
from rollcluster.engines.wsgi.buffers import MemorySpan, OutputBuffer, Span
from rollcluster.engines.wsgi.connection import MAX_READ, STALL_LIMIT, HttpConnection
from rollcluster.engines.wsgi.cuts import CutLog
from rollcluster.engines.wsgi.request import BadRequest
from rollcluster.engines.wsgi.scheduler import Scheduler
from rollcluster.settings import GB, MB
from rollcluster.wire.channel import wait_for

log = logging.getLogger("rollcluster")

# For each client:
BODY_IN_MEMORY = MB
STREAM_BUFFER = 32 * MB  # how far a stream may run ahead, when its thread is needed
# For all of a worker's clients together:
MEMORY_KEPT = 32 * MB  # beyond this, what has waited for a second goes to disk
MEMORY_LIMIT = 128 * MB  # and beyond this, all that is new does
HEADS_LIMIT = 32 * MB
DISK_LIMIT = 8 * GB  # or a quarter of the room there

_REAL_PROGRESS = 16 * 1024  # a client that trickles less counts as stalled when room runs out
# The seconds without real progress after which a client may be cut:
_STOPPED_AFTER = 0.1  # for its descriptor
_IDLE_AFTER = 1.0  # for its descriptor, if it is idle, as its next request may be on its way
_PAUSED_AFTER = 0.25  # when the disk is full
_STALLED_AFTER = 2.0  # past DISK_LIMIT
_CUT_SHARE = 32  # one in this many descriptors is freed at a time, so that we sort seldom
_WORTH_A_FILE = 16 * 1024
_LINGER, _LONGEST_LINGER = 2.0, 30.0
_SWEEP_EVERY = 1.0
_LOOK_EVERY = 0.01  # how often some waiting stream looks whether its thread is needed
_MAX_FLUSH = 4 * MB  # in one turn, so that others get theirs
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


class Transfer:
    def __init__(self, connection: HttpConnection) -> None:
        self.connection = connection
        self.output = OutputBuffer()
        self.has_thread = True  # a request thread still owns the connection
        self.is_last = self.is_cut = False
        self.lingering_since = math.inf
        self.memory = self.head_memory = 0  # its part of the worker's totals
        self.began = self.progress = self.real_progress = monotonic()
        self._trickled = 0

    @property
    def disk(self) -> int:
        request = self.connection.incoming
        return self.output.disk + (request.disk if request else 0)

    @property
    def waits_for_client(self) -> bool:
        """If not, it waits for the app."""
        return bool(self.output.unsent) or not self.has_thread

    def note_progress(self, count: int) -> None:
        if count:
            self.progress = monotonic()
            self._trickled += count
            if self._trickled >= _REAL_PROGRESS:
                self.real_progress, self._trickled = self.progress, 0

    def check_client(self) -> None:
        if self.is_cut:
            raise BrokenPipeError(errno.EPIPE, "the client has gone, or was cut off")


class Transfers:
    """A connection whose client has caught up goes back to the scheduler."""

    def __init__(self, scheduler: Scheduler, cuts: CutLog, patience: float) -> None:
        self._scheduler = scheduler
        self._cuts = cuts
        self._patience = patience or math.inf
        self._stopped = native.Event()
        self._epoll = native.epoll()
        self._epoll.register(self._stopped, select.EPOLLIN)
        self._lock = native.RLock()
        self._all: dict[HttpConnection, Transfer] = {}
        self._watched: dict[int, Transfer] = {}
        self._paced: set[Transfer] = set()  # streams that wait for their clients
        self._memory = self._heads = 0
        self._next_descriptor_search = 0.0

    def __contains__(self, connection: HttpConnection) -> bool:
        return connection in self._all

    def send(self, connection: HttpConnection, *parts: Span) -> None:
        """For a request thread, which must then `finish`. Raises `OSError` if the client's gone."""
        with self._lock:
            transfer = self._transfer_of(connection)
            for part in parts:
                transfer.output.add(part)
            self._advance(transfer)
            transfer.check_client()

    def keep_pace(self, connection: HttpConnection) -> None:
        """Wait until a stream's client has taken all so far, unless the thread is needed."""
        transfer = self._all[connection]
        while transfer.output.unsent:
            is_needed = self._scheduler.is_starved()
            if is_needed and transfer.output.unsent <= STREAM_BUFFER:
                return
            self._paced.add(transfer)
            try:
                wait_for(connection.fd, select.POLLOUT, _LOOK_EVERY * len(self._paced))
            finally:
                self._paced.discard(transfer)
            with self._lock:
                self._advance(transfer)
                if is_needed and monotonic() - transfer.progress >= self._patience:
                    reason = f"it read nothing of a stream for {self._patience:g}s (see timeout)"
                    self._cut(transfer, reason)
        transfer.check_client()

    def finish(self, connection: HttpConnection, *, is_last: bool = False) -> None:
        """Take a connection from its request thread."""
        with self._lock:
            transfer = self._transfer_of(connection)
            transfer.has_thread, transfer.is_last = False, is_last
            transfer.progress = monotonic()  # the time until now was the app's
            self._advance(transfer)

    def refuse(self, connection: HttpConnection, error: BadRequest) -> None:
        """Take a connection whose incoming request is at fault, and answer that."""
        with self._lock:
            kind = f"refused a request with {error.refusal.status.value}"
            self._cuts.note(kind, connection, str(error))
            connection.drop_incoming()
            self._transfer_of(connection).output.add(MemorySpan(error.refusal.encode()))
            self.finish(connection, is_last=True)

    def free_descriptors(self) -> bool:
        """Cut the connections that have been stalled or idle longest, and say if there were any."""
        now = monotonic()
        if now < self._next_descriptor_search:
            return False
        reason = "descriptors ran short (see ulimit -n), and it had stalled longest"
        with self._lock:
            stalled = self._longest_stalled(lambda each: each.real_progress < now - _STOPPED_AFTER)
            idle = [since for since in self._scheduler.idle_since() if since < now - _IDLE_AFTER]
            times = sorted(idle + [each.real_progress for each in stalled])
            if not times:
                self._next_descriptor_search = now + _STOPPED_AFTER / 2
                return False
            latest = max(times[: connection_budget() // _CUT_SHARE + 1])
            stalled = [each for each in stalled if each.real_progress <= latest]
            for transfer in stalled:
                self._cut(transfer, reason)
        latest = min(latest, now - _IDLE_AFTER)
        unused = self._scheduler.take_idle(lambda each: each.active <= latest)
        for connection in unused:
            self._cuts.note(f"cut a connection: {reason}", connection)
            connection.close()
        return bool(stalled or unused)

    def run(self) -> None:
        next_sweep = monotonic() + _SWEEP_EVERY
        while not self._stopped.is_set():
            for fd, _ in self._epoll.poll(max(next_sweep - monotonic(), 0)):
                with self._lock:
                    if transfer := self._watched.get(fd):
                        self._advance(transfer)
            if monotonic() >= next_sweep:
                self._sweep()
                next_sweep = monotonic() + _SWEEP_EVERY

    def stop(self, reason: str) -> None:
        with self._lock:
            self._stopped.set()
            for transfer in self._longest_stalled():
                self._cut(transfer, reason)

    def _transfer_of(self, connection: HttpConnection) -> Transfer:
        if connection not in self._all:
            self._all[connection] = Transfer(connection)
        return self._all[connection]

    def _advance(self, transfer: Transfer) -> None:
        """Do what can be done for it now. Harmless if that is nothing."""
        try:
            if transfer.is_cut:
                self._drop(transfer)
            else:
                self._step(transfer)
        except BadRequest as error:
            self.refuse(transfer.connection, error)
        except OSError as error:
            self._cuts.note_failure(transfer.connection, error)
            self._drop(transfer)
        except EOFError as error:
            self._cut(transfer, str(error))
        except Exception:
            log.exception("a transfer failed")
            self._drop(transfer)

    def _step(self, transfer: Transfer) -> None:
        connection = transfer.connection
        transfer.note_progress(transfer.output.flush(connection, _MAX_FLUSH))
        if transfer.output.unsent:
            self._hold(transfer, select.EPOLLOUT)
        elif transfer.has_thread:
            self._charge(transfer)
        elif transfer.is_last:
            self._linger(transfer)
        elif connection.incoming or connection.unparsed:
            self._gather(transfer)
        else:
            self._remove(transfer)
            self._scheduler.rest(connection)

    def _gather(self, transfer: Transfer) -> None:
        connection, before = transfer.connection, transfer.connection.received
        connection.answering = None
        is_ready = connection.read()
        transfer.note_progress(connection.received - before)
        if not is_ready and (request := connection.incoming) and request.owes_continue:
            request.note_continue_sent()
            transfer.output.add(MemorySpan(CONTINUE))
            self._step(transfer)
            return
        self._hold(transfer, select.EPOLLIN)
        if is_ready and not transfer.is_cut:
            self._remove(transfer)
            self._scheduler.enqueue(connection)

    def _linger(self, transfer: Transfer) -> None:
        """To close with unread input would reset the connection, and might lose our answer."""
        if transfer.lingering_since == math.inf:
            transfer.lingering_since = monotonic()
            transfer.connection.end_output()
        transfer.progress = monotonic()
        transfer.connection.receive(MAX_READ)
        self._hold(transfer, select.EPOLLIN)

    def _hold(self, transfer: Transfer, event: int) -> None:
        """Wait for its client, and keep what it holds meanwhile within the limits."""
        self._watched[transfer.connection.fd] = transfer
        transfer.connection.watch(self._epoll, event)
        self._charge(transfer)
        if self._heads > HEADS_LIMIT:
            for other in self._longest_stalled(lambda each: each.head_memory):
                if other is not transfer and self._heads > HEADS_LIMIT * 0.9:  # to sort seldom
                    self._cut(other, "memory for requests ran short, and it had stalled longest")
        request = transfer.connection.incoming
        is_large = request and (request.body_memory > BODY_IN_MEMORY or request.disk)
        # One large answer may pass the limit, since its app has made it already.
        is_short = self._memory - transfer.memory > MEMORY_LIMIT
        if is_large or (is_short and transfer.memory > _WORTH_A_FILE):
            self._spill(transfer)

    def _spill(self, transfer: Transfer) -> None:
        while error := self._try_to_spill(transfer):
            if not self._make_room(transfer, error):
                reason = f"a temporary file cannot be written: {error.strerror} (see TMPDIR)"
                if not transfer.output.unsent:
                    raise BadRequest(HTTPStatus.INSUFFICIENT_STORAGE, reason)
                self._cut(transfer, reason)

    def _try_to_spill(self, transfer: Transfer) -> OSError | None:
        try:
            transfer.output.spill()
            if request := transfer.connection.incoming:
                request.spill()
        except OSError as error:
            return error
        finally:
            self._charge(transfer)
        return None

    def _make_room(self, transfer: Transfer, error: OSError) -> bool:
        if error.errno in OUT_OF_DESCRIPTORS:
            return self.free_descriptors()
        holders = self._longest_stalled(lambda each: each is not transfer and each.disk)
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not holders:
            return False
        full = "the disk for temporary files is full"
        if monotonic() > holders[0].real_progress + _PAUSED_AFTER:
            self._cut(holders[0], f"{full}, and it had stalled longest")
            return True
        # All are under way, so one that is too large must not push out all the others.
        largest = max(holders, key=lambda each: each.disk)
        if largest.disk <= transfer.disk + transfer.memory:
            return False
        self._cut(largest, f"{full}, and it had the most there")
        return True

    def _sweep(self) -> None:
        with self._lock:
            transfers = self._longest_stalled()
        for transfer in transfers:
            with self._lock:
                # Epoll is silent until a slow reader has taken a third of a buffer of megabytes.
                if transfer.output.unsent:
                    self._advance(transfer)
                if self._all.get(transfer.connection) is transfer and transfer.waits_for_client:
                    self._check(transfer)
        with self._lock:
            self._limit_disk()

    def _check(self, transfer: Transfer) -> None:
        now = monotonic()
        has_waited = now > transfer.began + _SWEEP_EVERY
        if transfer.lingering_since < math.inf:
            if now > min(transfer.progress + _LINGER, transfer.lingering_since + _LONGEST_LINGER):
                self._drop(transfer)
        elif now > transfer.progress + STALL_LIMIT:
            if transfer.output.unsent:
                self._cut(transfer, f"it read nothing for {STALL_LIMIT:g}s")
            elif not transfer.connection.has_event(select.POLLIN):
                self._cut(transfer, f"it sent nothing for {STALL_LIMIT:g}s")
        elif has_waited and self._memory > MEMORY_KEPT and transfer.memory > _WORTH_A_FILE:
            self._try_to_spill(transfer)

    def _limit_disk(self) -> None:
        holders = self._longest_stalled(lambda each: each.disk)
        if len(holders) < 2:
            return
        used, limit = sum(each.disk for each in holders), DISK_LIMIT
        with suppress(OSError):
            room = os.statvfs(tempfile.gettempdir())
            limit = min(limit, (used + room.f_bavail * room.f_frsize) // 4)
        for transfer in holders[:-1]:
            if used > limit and monotonic() > transfer.real_progress + _STALLED_AFTER:
                used -= transfer.disk
                self._cut(transfer, "temporary files take too much, and it had stalled longest")

    def _longest_stalled(self, only: Callable[[Transfer], object] = bool) -> list[Transfer]:
        waiting = (each for each in self._all.values() if each.waits_for_client and only(each))
        return sorted(waiting, key=lambda each: each.real_progress)

    def _cut(self, transfer: Transfer, reason: str) -> None:
        if not transfer.is_cut and transfer.lingering_since == math.inf:
            self._cuts.note(f"cut a connection: {reason}", transfer.connection)
            transfer.connection.reset_on_close()
        self._drop(transfer)

    def _drop(self, transfer: Transfer) -> None:
        transfer.is_cut = True
        transfer.output.discard()
        if transfer.has_thread:  # which learns of it at its next write, and then lets go
            self._charge(transfer)
        else:
            self._remove(transfer)
            transfer.connection.close()

    def _remove(self, transfer: Transfer) -> None:
        connection = transfer.connection
        self._all.pop(connection, None)
        self._charge(transfer)
        if self._watched.get(connection.fd) is transfer:
            del self._watched[connection.fd]
            connection.unwatch(self._epoll)

    def _charge(self, transfer: Transfer) -> None:
        """Bring the worker's totals up to date."""
        self._memory -= transfer.memory
        self._heads -= transfer.head_memory
        transfer.memory, transfer.head_memory = transfer.output.memory, 0
        if transfer.connection in self._all and (request := transfer.connection.incoming):
            transfer.memory += request.body_memory
            transfer.head_memory = request.head_memory
        self._memory += transfer.memory
        self._heads += transfer.head_memory
