"""Takes the requests of all writers from their one queue, and answers them."""

import asyncio
import functools
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any, get_args

import msgspec

from rollcluster.cache import memory
from rollcluster.cache.locks import LockClaim, Locks
from rollcluster.cache.server.listing import StoreListing
from rollcluster.cache.server.queue import RequestQueue
from rollcluster.cache.server.stores import Stores
from rollcluster.cache.server.writers import Writer, Writers
from rollcluster.cache.state import NotYet
from rollcluster.common.background import spawn, wait_until
from rollcluster.errors import CacheError, CacheFull, CacheUnavailable, LockError
from rollcluster.settings import MB
from rollcluster.wire import cache as wire
from rollcluster.wire.peer import Peer

MAX_CREDIT = 64 * 1024
_CREDIT_SHARES = 64  # a writer is promised at most one such part of the room that is left
_LONGEST_VISIT = 0.002  # before the master's other work gets its turn
_LATE_STAMPS = 0.01  # a writer stamps after it has sent, and we may be quicker
_LONG_BACKLOG = 16  # saves on credit; a read that has waited behind more pauses all credit
_CREDIT_PAUSE = 0.1
_RETRY_AFTER = 0.001
_MOST_UNSENT = 8 * MB  # of a listing
_NO_FILE = "the master is out of file descriptors; see its log"


class RequestsState(msgspec.Struct):
    queue: tuple[int, int] | None = None
    writers: dict[int, Writer] = {}
    last_writer: int = 0
    claims: list[LockClaim] = []
    unfinished: list[wire.Asked] = []  # the next master begins them again


class Requests:
    def __init__(self, stores: Stores, last: RequestsState) -> None:
        self.is_open = False
        self.writers = Writers(last.writers, last.last_writer, self.take_soon, stores.relay.resume)
        self._stores = stores
        self._state = stores.state
        self._table = stores.table
        self._loop = asyncio.get_running_loop()
        self._queue = RequestQueue(last.queue)
        self._locks = Locks(self.writers.answer, time.monotonic, self._loop.call_later)
        self._locks.adopt(last.claims)
        self._inherited = last.unfinished
        self._unfinished: dict[asyncio.Task[None], wire.Asked] = {}
        # However many are unfinished, each turn of the loop gives them one step of each kind.
        self._listing, self._retrying = asyncio.Lock(), asyncio.Lock()
        self._is_due = self._is_expiring = False
        self._late_visit: asyncio.TimerHandle | None = None
        self._last_saver: Writer | None = None  # on credit
        self._saves_on_credit = 0  # since the queue was last empty
        self._no_credit_until = 0.0
        self._handlers: dict[type, Callable[[Writer, int, Any], None]] = {
            **dict.fromkeys(get_args(wire.Write), self._write),
            **dict.fromkeys(get_args(wire.Query), self._query),
            **dict.fromkeys(get_args(wire.LockRequest), self._lock),
            wire.SaveBroadcast: self._save,
            wire.ListEntries: self._list,
            wire.DeclareStore: self._declare,
            wire.PublishMessage: self._publish,
            wire.Watch: lambda writer, _, watch: stores.relay.watch(writer, watch),
            wire.Unwatch: lambda writer, _, unwatch: stores.relay.unwatch(writer, unwatch.token),
            wire.InFile: lambda writer, ticket, _: writer.reply(ticket, CacheUnavailable(_NO_FILE)),
        }
        for writer in last.writers.values():
            stores.relay.adopt(writer)

    def open(self) -> None:
        self.is_open = True
        self._loop.add_reader(self._queue.exit, self.take)
        while self._inherited:
            self._handle(self._inherited.pop(0))
        self.take_soon()

    def join(self, peer: Peer, join: wire.Join, pid: int) -> None:
        table, writer = self._table, self.writers.add(peer, pid, join.generation)
        if join.protocol != wire.PROTOCOL:
            cause = "the master runs another version of rollcluster; restart this process"
            writer.reply(1, CacheUnavailable(cause))
            return
        for store, options in join.options.items():
            self._stores.declare(store, join.generation, options)
        self.take()
        if join.known_master == table.id:
            peer.send(wire.Welcome(writer.id, table.id))
            return
        ours, theirs = socket.socketpair()
        lifeline = self.writers.add(Peer(ours, wire.to_writer), pid, join.generation)
        with theirs:
            fds = [self._queue.entrance.fileno(), table.versions_fd, table.data_fd, theirs.fileno()]
            peer.send(wire.Welcome(writer.id, table.id, lifeline.id), fds)

    def tick(self) -> None:
        self._is_expiring = True
        self.take()

    def take(self) -> None:
        """Handle what is in the queue, and let readers see all changes."""
        self._is_due = False
        deadline = time.monotonic() + _LONGEST_VISIT
        while self.is_open and self._turn():
            if time.monotonic() > deadline:
                self.take_soon()
                return
        self._saves_on_credit = 0

    def take_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self.take)

    def catch_up(self) -> None:
        """Handle all that has been sent so far, and forget all who have gone."""
        self._turn()
        self._stores.relay.flush()
        while self.writers.gone:
            self._turn()

    def hand_over(self) -> RequestsState:
        return RequestsState(
            queue=self._queue.fds,
            writers=self.writers.by_id,
            last_writer=self.writers.last_id,
            claims=self._locks.claims(),
            unfinished=[asked for task, asked in self._unfinished.items() if not task.done()],
        )

    def close(self) -> None:
        """Handle all that has been sent. From now on sending fails."""
        self._queue.exit.shutdown(socket.SHUT_RD)
        self.catch_up()
        for task in self._unfinished:
            task.cancel()
        self.is_open = False
        self._loop.remove_reader(self._queue.exit)
        self._queue.close()

    def _turn(self) -> bool:
        """Handle the queue, and do some upkeep. Say whether another turn is needed.

        Any change needs one, since a turn settles only the stamps that it began with.
        """
        table, writers, file = self._table, self.writers, self._stores.file
        gone, writers.gone = writers.gone, []
        stamps = table.copy_stamps()
        if waiting := self._queue.bytes_waiting():
            for asked in self._queue.take(waiting):
                if asked.returned and (writer := writers.by_id.get(asked.writer)):
                    for store, size in asked.returned.items():
                        self._add_credit(writer, store, -size)
                self._handle(asked)
                if asked.ticket and file:  # it may have been large
                    file.flush_if_large()
        self._stores.settle(stamps)
        for writer in gone:
            self._forget(writer)
        version = table.version
        self._is_expiring = self._is_expiring and self._state.expire(time.monotonic())
        has_more = self._is_expiring | self._state.shrink() | table.tidy()
        if file:
            file.flush_if_large()
        return bool(waiting) or has_more or table.version != version

    def _forget(self, writer: Writer) -> None:
        del self.writers.by_id[writer.id]
        self._locks.end_claims_of(writer.id)
        for token in list(writer.watches):
            self._stores.relay.unwatch(writer, token)
        for store, size in list(writer.credit.items()):
            self._add_credit(writer, store, -size)

    def _handle(self, asked: wire.Asked) -> None:
        if writer := self.writers.by_id.get(asked.writer):
            if cause := self._attempt(writer, asked):
                self._finish_later(asked, self._retry(writer, asked, cause))
        elif type(asked.request) is wire.Unlock:  # it needs no connection
            self._locks.handle((asked.writer, asked.ticket), asked.request)

    def _attempt(self, writer: Writer, asked: wire.Asked) -> str | None:
        """Return what it has to wait for, if anything."""
        try:
            self._handlers[type(asked.request)](writer, asked.ticket, asked.request)
        except CacheError as error:
            writer.reply(asked.ticket, error)
        except NotYet as cause:
            return str(cause)
        return None

    # Writes

    def _save(self, writer: Writer, ticket: int, save: wire.SaveBroadcast) -> None:
        """A save with no ticket awaits no answer, and takes room that its writer has as credit."""
        if ticket or (self._stores.fleet and self._stores.is_shared(save.store)):
            self._write(writer, ticket, save)
            return
        limits, size = self._state.limits, wire.cost(save.key, save.entry.value)
        store = limits.store(save.store)
        writer.credit[save.store] = writer.credit.get(save.store, 0) - size
        limits.reserve(store, -size)
        self._state.put(store, save.key, save.entry, size, writer.pid)
        self._last_saver = writer
        self._saves_on_credit += 1
        if not self._late_visit:
            self._expect_late_stamp()

    def _write(self, writer: Writer, ticket: int, write: wire.Write) -> None:
        if (fleet := self._stores.fleet) and self._stores.is_shared(write.store):
            fleet.submit(write, writer.pid, functools.partial(writer.reply, ticket))
            return
        result, credit = self._state.decide(write, writer.pid, time.monotonic()), None
        if not ticket:
            self._expect_late_stamp()
        elif type(write) is wire.SaveBroadcast or type(write) is wire.DeleteBroadcast:
            # Settle before the answer, or a read that follows it would have to ask the master.
            stamps = self._table.copy_stamps()
            if not self._queue.bytes_waiting():
                self._stores.settle(stamps)
            credit = self._grant(writer, write.store)
        writer.reply(ticket, result, credit)

    def _grant(self, writer: Writer, store: str) -> wire.Credit | None:
        room = self._state.limits.room_in(self._state.limits.store(store))
        size = min(room // _CREDIT_SHARES, MAX_CREDIT) - writer.credit.get(store, 0)
        if size <= 0 or time.monotonic() < self._no_credit_until:
            return None
        try:
            self._stores.admit(size)
        except (CacheFull, NotYet):
            return None
        self._add_credit(writer, store, size)
        return wire.Credit(store, size, self._table.words[memory.CREDIT_EPOCH])

    def _add_credit(self, writer: Writer, store: str, size: int) -> None:
        if left := writer.credit.pop(store, 0) + size:
            writer.credit[store] = left
        self._state.limits.reserve(self._state.limits.store(store), size)

    def _expect_late_stamp(self) -> None:
        def visit() -> None:
            self._late_visit = None
            self.take()

        self._late_visit = self._late_visit or self._loop.call_later(_LATE_STAMPS, visit)

    # Other requests

    def _query(self, writer: Writer, ticket: int, query: wire.Query) -> None:
        is_delayed = self._saves_on_credit > _LONG_BACKLOG
        if is_delayed and writer is not self._last_saver and type(query) is wire.Get:
            # Reads come first. A writer with no credit waits for each write, and so builds up no
            # queue that readers of the same buckets would have to wait behind.
            self._no_credit_until = time.monotonic() + _CREDIT_PAUSE
        self._stores.check_loaded(query.store)
        writer.reply(ticket, self._state.query(query, time.monotonic()))

    def _list(self, writer: Writer, ticket: int, request: wire.ListEntries) -> None:
        self._stores.check_loaded(request.store)
        sending = self._send_listing(writer, ticket, request)
        self._finish_later(wire.Asked(writer.id, ticket, returned=None, request=request), sending)

    def _lock(self, writer: Writer, ticket: int, request: wire.LockRequest) -> None:
        if self._stores.fleet and type(request) is wire.Lock and request.must_span_fleet:
            raise LockError(
                "this lock would keep out only the workers of this host, and not the rest of the "
                'fleet; use a lock of your database, or accept that with the option "HOST_LOCKS"'
            )
        self._locks.handle((writer.id, ticket), request)

    def _declare(self, writer: Writer, ticket: int, declared: wire.DeclareStore) -> None:
        self._stores.declare(declared.store, writer.generation, declared.options)
        writer.reply(ticket, None)

    def _publish(self, writer: Writer, ticket: int, message: wire.PublishMessage) -> None:
        if fleet := self._stores.fleet:
            fleet.submit(message, writer.pid, functools.partial(writer.reply, ticket))
        else:
            self._stores.relay.published(wire.Published(message.topic, message.value, writer.pid))
            writer.reply(ticket, None)

    # Work that takes more than one turn of the loop

    def _finish_later(self, asked: wire.Asked, work: Coroutine[Any, Any, None]) -> None:
        task = spawn(work)
        self._unfinished[task] = asked
        task.add_done_callback(self._unfinished.pop)

    async def _retry(self, writer: Writer, asked: wire.Asked, cause: str) -> None:
        deadline = time.monotonic() + 0.9 * self._stores.timeout  # before the caller's
        async with self._retrying:
            await asyncio.sleep(0)
            while not writer.peer.closed and time.monotonic() < deadline:
                self.take_soon()  # so that readers see the change in shared memory
                if not self._attempt(writer, asked):
                    return
                await asyncio.sleep(_RETRY_AFTER)
        error = CacheUnavailable(f"a write waited for {cause}, or raise cache_timeout")
        writer.reply(asked.ticket, error)

    async def _send_listing(self, writer: Writer, ticket: int, request: wire.ListEntries) -> None:
        peer, listing = writer.peer, StoreListing(self._table, request, ticket)
        self._stores.listings.add(listing)
        try:
            while await wait_until(lambda: peer.unsent < _MOST_UNSENT, self._stores.timeout):
                async with self._listing:
                    await asyncio.sleep(0)
                    peer.send(part := listing.next_part(time.monotonic()))
                if part.is_last or peer.closed:
                    return
            writer.reply(ticket, CacheUnavailable("this process stopped reading a listing halfway"))
        finally:
            self._stores.listings.remove(listing)
