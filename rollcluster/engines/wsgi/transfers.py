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
from collections.abc import Callable, Iterable
from contextlib import suppress
from http import HTTPStatus
from time import monotonic

from rollcluster.common import native
from rollcluster.engines.wsgi.buffers import FileSpan, OutputBuffer
from rollcluster.engines.wsgi.connection import STALL_LIMIT, HttpConnection
from rollcluster.engines.wsgi.cuts import CutLog
from rollcluster.engines.wsgi.request import BadRequest, WsgiRequest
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

OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_OUT_OF_DISK = (errno.ENOSPC, errno.EDQUOT)
_REAL_PROGRESS = 16 * 1024  # a client that trickles less counts as stalled when room runs out
_PAUSED_AFTER, _STALLED_AFTER = 0.25, 2.0
_WORTH_A_FILE = 16 * 1024
_LINGER, _LONGEST_LINGER = 2.0, 30.0
_SWEEP_EVERY = 1.0
_LOOK_EVERY = 0.01  # one of the waiting streams looks whether its thread is needed
_MAX_FLUSH = 4 * MB  # in one turn, so that others get theirs
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


class Transfer:
    def __init__(self, connection: HttpConnection, request: WsgiRequest | None) -> None:
        self.connection = connection
        self.answering = request
        self.output = OutputBuffer()
        self.has_thread = True  # a request thread still owns the connection
        self.is_last = False
        self.is_cut = False
        self.lingering_since = math.inf
        self.events = 0  # those for which it is in the epoll set
        self.charged_memory = self.charged_head = 0  # its part of the worker's totals
        self.began = self.progress = self.real_progress = monotonic()
        self._trickled = 0

    @property
    def memory(self) -> int:
        """What could go to disk."""
        return self.output.memory + self.connection.reader.body_memory

    @property
    def disk(self) -> int:
        return self.output.disk + self.output.deleted_size() + self.connection.reader.disk

    def note_progress(self, count: int) -> None:
        if count:
            self.progress = monotonic()
            self._trickled += count
            if self._trickled >= _REAL_PROGRESS:
                self.real_progress, self._trickled = self.progress, 0

    def check_client(self) -> None:
        if self.is_cut:
            raise BrokenPipeError(errno.EPIPE, "the client has gone, or was cut off")

    def let_go(self, is_last: bool) -> None:
        self.has_thread, self.is_last = False, is_last
        self.progress = monotonic()  # the time until now was the app's

    def spill(self) -> None:
        self.output.spill()
        self.connection.reader.spill()


class Transfers:
    """`on_idle` and `on_request` give a connection back. All callbacks run under the lock."""

    def __init__(
        self,
        cuts: CutLog,
        patience: float,
        on_idle: Callable[[HttpConnection], None],
        on_request: Callable[[HttpConnection], None],
        free_descriptors: Callable[[], bool],
        is_starved: Callable[[], bool],
    ) -> None:
        self._cuts = cuts
        self._patience = patience or math.inf
        self._on_idle = on_idle
        self._on_request = on_request
        self._free_descriptors = free_descriptors
        self._is_starved = is_starved
        self._epoll = native.epoll()
        self._stop_event = os.eventfd(0, os.EFD_CLOEXEC)
        self._epoll.register(self._stop_event, select.EPOLLIN)
        self._lock = native.RLock()
        self._all: dict[HttpConnection, Transfer] = {}
        self._watched: dict[int, Transfer] = {}
        self._paced: set[Transfer] = set()  # streams that wait for their clients
        self._spilling: Transfer | None = None  # room is being made for it, so it must stay
        self._memory = self._heads = 0
        self._stopped = False

    def __contains__(self, connection: HttpConnection) -> bool:
        return connection in self._all

    def send(
        self,
        connection: HttpConnection,
        request: WsgiRequest | None,
        data: bytes | FileSpan,
        offset: int = 0,
    ) -> None:
        """For a request thread, which must then `finish`. Raises `OSError` if the client's gone."""
        with self._lock:
            transfer = self._transfer_of(connection, request)
            if isinstance(data, FileSpan):
                transfer.output.add_file(data)
            else:
                transfer.output.add(data, offset)
            self._advance(transfer)
            transfer.check_client()

    def keep_pace(self, connection: HttpConnection) -> None:
        """Wait until a stream's client has taken all so far, unless the thread is needed."""
        transfer = self._all[connection]
        while transfer.output.unsent:
            is_needed = self._is_starved()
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
            transfer = self._transfer_of(connection, None)
            transfer.let_go(is_last)
            self._advance(transfer)

    def refuse(self, connection: HttpConnection, error: BadRequest) -> None:
        with self._lock:
            self._refuse(self._transfer_of(connection, None), error)
            self.finish(connection, is_last=True)

    def stalled(self, before: float) -> dict[HttpConnection, float]:
        """Those that could be cut and last made real progress before then, each with that time."""
        with self._lock:
            stalled = (each for each in self._candidates() if each.real_progress < before)
            return {each.connection: each.real_progress for each in stalled}

    def cut(self, connection: HttpConnection, reason: str) -> bool:
        with self._lock:
            if transfer := self._all.get(connection):
                self._cut(transfer, reason)
            return transfer is not None

    def run(self) -> None:
        next_sweep = monotonic() + _SWEEP_EVERY
        while not self._stopped:
            for fd, _ in self._epoll.poll(max(next_sweep - monotonic(), 0)):
                with self._lock:
                    if transfer := self._watched.get(fd):
                        self._advance(transfer)
            if monotonic() >= next_sweep:
                self._sweep()
                next_sweep = monotonic() + _SWEEP_EVERY

    def stop(self, reason: str) -> None:
        with self._lock:
            self._stopped = True
            os.eventfd_write(self._stop_event, 1)
            for transfer in list(self._candidates()):
                self._cut(transfer, reason)

    def _transfer_of(self, connection: HttpConnection, request: WsgiRequest | None) -> Transfer:
        if connection not in self._all:
            self._all[connection] = Transfer(connection, request)
        return self._all[connection]

    def _advance(self, transfer: Transfer) -> None:
        """Do what can be done for it now. Harmless if that is nothing."""
        try:
            if transfer.is_cut:
                self._drop(transfer)
            else:
                self._step(transfer)
        except BadRequest as error:
            self._refuse(transfer, error)
            self._advance(transfer)
        except OSError as error:
            self._cuts.note_failure(transfer.connection, error)
            self._drop(transfer)
        except EOFError as error:
            self._cut(transfer, str(error))
        except Exception:
            log.exception("a transfer failed")
            self._drop(transfer)

    def _step(self, transfer: Transfer) -> None:
        connection, output = transfer.connection, transfer.output
        transfer.note_progress(output.flush(connection, _MAX_FLUSH))
        if output.unsent:
            self._watch(transfer, select.EPOLLOUT)
            self._store(transfer)
        elif transfer.has_thread:
            self._watch(transfer, 0)
            self._charge(transfer)
        elif transfer.is_last:
            self._linger(transfer)
        elif connection.reader.has_begun:
            self._gather(transfer)
        else:
            self._remove(transfer)
            self._on_idle(connection)

    def _gather(self, transfer: Transfer) -> None:
        connection, reader = transfer.connection, transfer.connection.reader
        transfer.answering = None
        before = connection.received
        is_complete = reader.is_complete if reader.owes_continue else connection.read()
        transfer.note_progress(connection.received - before)
        if reader.owes_continue:
            reader.note_continue_sent()
            transfer.output.add(CONTINUE)
            self._step(transfer)
            return
        self._watch(transfer, select.EPOLLIN)
        self._store(transfer)
        if is_complete and not transfer.is_cut:
            self._remove(transfer)
            self._on_request(connection)

    def _linger(self, transfer: Transfer) -> None:
        """To close with unread input would reset the connection, and might lose our answer."""
        if transfer.lingering_since == math.inf:
            transfer.lingering_since = monotonic()
            transfer.connection.end_output()
        transfer.progress = monotonic()
        if transfer.connection.skip_input():
            self._watch(transfer, select.EPOLLIN)
            self._charge(transfer)
        else:
            self._drop(transfer)

    def _refuse(self, transfer: Transfer, error: BadRequest) -> None:
        connection = transfer.connection
        kind = f"refused a request with {error.status.value}"
        self._cuts.note(kind, connection, connection.reader.request, str(error))
        connection.reader.discard()
        transfer.output.add(error.answer())
        transfer.is_last = True

    def _store(self, transfer: Transfer) -> None:
        """Keep what it now holds within the limits."""
        reader = transfer.connection.reader
        self._charge(transfer)
        if self._heads > HEADS_LIMIT:
            others = (each for each in self._candidates() if each is not transfer)
            for other in _longest_stalled(each for each in others if each.charged_head):
                if self._heads > HEADS_LIMIT * 0.9:  # a margin, so that we sort seldom
                    self._cut(other, "memory for requests ran short, and it had stalled longest")
        is_large = reader.body_memory > BODY_IN_MEMORY or reader.disk
        # One large answer may pass the limit, since its app has made it already.
        is_short = self._memory - transfer.memory > MEMORY_LIMIT
        if is_large or (is_short and transfer.memory > _WORTH_A_FILE):
            self._spill(transfer)

    def _spill(self, transfer: Transfer) -> None:
        self._spilling = transfer
        try:
            while error := self._try_to_spill(transfer):
                if not self._make_room(transfer, error):
                    reason = f"a temporary file cannot be written: {error.strerror} (see TMPDIR)"
                    if not transfer.output.unsent:
                        raise BadRequest(HTTPStatus.INSUFFICIENT_STORAGE, reason)
                    self._cut(transfer, reason)
                    return
        finally:
            self._spilling = None

    def _try_to_spill(self, transfer: Transfer) -> OSError | None:
        try:
            transfer.spill()
        except OSError as error:
            return error
        finally:
            self._charge(transfer)
        return None

    def _make_room(self, transfer: Transfer, error: OSError) -> bool:
        if error.errno in OUT_OF_DESCRIPTORS:
            return self._free_descriptors()
        holders = _longest_stalled(each for each in self._candidates() if each.disk)
        if error.errno not in _OUT_OF_DISK or not holders:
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
            transfers = _longest_stalled(self._all.values())
        for transfer in transfers:
            with self._lock:
                if self._is_current(transfer):
                    self._check(transfer)
        with self._lock:
            self._limit_disk()

    def _check(self, transfer: Transfer) -> None:
        now = monotonic()
        if transfer.lingering_since < math.inf:
            if now > min(transfer.progress + _LINGER, transfer.lingering_since + _LONGEST_LINGER):
                self._drop(transfer)
            return
        # Epoll is silent until a slow reader has taken a third of a buffer of megabytes.
        if transfer.output.unsent or now > transfer.progress + STALL_LIMIT:
            self._advance(transfer)
        if not self._is_current(transfer) or (transfer.has_thread and not transfer.output.unsent):
            return
        if now > transfer.progress + STALL_LIMIT:
            verb = "read" if transfer.output.unsent else "sent"
            self._cut(transfer, f"it {verb} nothing for {STALL_LIMIT:g}s")
            return
        has_waited = now > transfer.began + _SWEEP_EVERY
        if has_waited and self._memory > MEMORY_KEPT and transfer.memory > _WORTH_A_FILE:
            self._try_to_spill(transfer)

    def _limit_disk(self) -> None:
        holders = _longest_stalled(each for each in self._candidates() if each.disk)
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

    def _candidates(self) -> Iterable[Transfer]:
        others = (each for each in self._all.values() if each is not self._spilling)
        return (each for each in others if each.output.unsent or not each.has_thread)

    def _is_current(self, transfer: Transfer) -> bool:
        return self._all.get(transfer.connection) is transfer and not transfer.is_cut

    def _cut(self, transfer: Transfer, reason: str) -> None:
        connection = transfer.connection
        if not transfer.is_cut and transfer.lingering_since == math.inf:
            request = transfer.answering or connection.reader.request
            self._cuts.note(f"cut a connection: {reason}", connection, request)
            connection.reset_on_close()
        self._drop(transfer)

    def _drop(self, transfer: Transfer) -> None:
        transfer.is_cut = True
        transfer.output.discard()
        if transfer.has_thread:  # which learns of it at its next write, and then lets go
            self._watch(transfer, 0)
            self._charge(transfer)
        else:
            self._remove(transfer)
            transfer.connection.close()

    def _remove(self, transfer: Transfer) -> None:
        self._watch(transfer, 0)
        self._charge(transfer, (0, 0))
        self._all.pop(transfer.connection, None)

    def _charge(self, transfer: Transfer, amounts: tuple[int, int] | None = None) -> None:
        memory, head = amounts or (transfer.memory, transfer.connection.reader.head_memory)
        self._memory += memory - transfer.charged_memory
        self._heads += head - transfer.charged_head
        transfer.charged_memory, transfer.charged_head = memory, head

    def _watch(self, transfer: Transfer, events: int) -> None:
        fd, before = transfer.connection.fd, transfer.events
        transfer.events = events
        if events and not before:
            self._watched[fd] = transfer
            self._epoll.register(fd, events)
        elif before and not events and self._watched.get(fd) is transfer:
            del self._watched[fd]
            with suppress(OSError):  # the app may have closed the socket
                self._epoll.unregister(fd)
        elif events and events != before:
            self._epoll.modify(fd, events)


def _longest_stalled(transfers: Iterable[Transfer]) -> list[Transfer]:
    return sorted(transfers, key=lambda transfer: transfer.real_progress)
