"""Takes the requests of all writers from their one queue, and answers them."""

import asyncio
import functools
import socket
import time
from collections.abc import Callable
from typing import Any, get_args

import msgspec

from rollcluster.cache.listing import list_in_parts
from rollcluster.cache.locks import Caller, LockClaim, Locks
from rollcluster.cache.server.queue import RequestQueue
from rollcluster.cache.server.sharing import Fleet, SharedStores, Write
from rollcluster.cache.server.stores import Stores
from rollcluster.cache.server.unfinished import Asked, Unfinished
from rollcluster.cache.server.writers import Writer, Writers, WritersState
from rollcluster.cache.state import NotYet
from rollcluster.common.background import spawn
from rollcluster.errors import CacheError, CacheFull, CacheUnavailable, LockError
from rollcluster.wire import cache as wire
from rollcluster.wire.peer import Peer

MAX_CREDIT = 64 * 1024
_LONGEST_VISIT = 0.002  # before the master's other work gets its turn
_LATE_STAMPS = 0.01  # a writer stamps after it has sent, and we may be quicker
_LONG_BACKLOG = 16  # saves on credit; a read that has waited behind more pauses all credit
_CREDIT_PAUSE = 0.1


class RequestsState(msgspec.Struct):
    queue: tuple[int, int] | None = None
    writers: WritersState = msgspec.field(default_factory=WritersState)
    claims: list[LockClaim] = []
    unfinished: list[Asked] = []


class Requests:
    def __init__(self, stores: Stores, state: RequestsState) -> None:
        self._stores = stores
        self._state = stores.state
        self._table = stores.table
        self._loop = asyncio.get_running_loop()
        self._queue = RequestQueue(state.queue)
        self.writers = Writers(state.writers, self.take_soon, stores.relay.resume)
        self._locks = Locks(self._answer, time.monotonic, self._loop.call_later)
        self._locks.adopt(state.claims)
        self._unfinished = Unfinished(state.unfinished)
        self._fleet: Fleet | None = None
        self._is_fleet_held = False
        self.is_open = False
        self._is_due = False
        self._late_visit: asyncio.TimerHandle | None = None
        self._last_saver: Writer | None = None  # on credit
        self._saves_on_credit = 0  # since the queue was last empty
        self._no_credit_until = 0.0
        relay = stores.relay
        self._handlers: dict[type, Callable[[Writer, int, Any], None]] = {
            **dict.fromkeys(get_args(wire.Write), self._write),
            **dict.fromkeys(get_args(wire.Query), self._query),
            **dict.fromkeys(get_args(wire.LockRequest), self._lock),
            wire.SaveBroadcast: self._save,
            wire.ListEntries: self._list,
            wire.DeclareStore: self._declare,
            wire.PublishMessage: self._publish,
            wire.Watch: lambda writer, _, watch: relay.watch(writer, watch),
            wire.Unwatch: lambda writer, _, unwatch: relay.unwatch(writer, unwatch.token),
            wire.InFile: lambda writer, ticket, _: writer.refuse(
                ticket, CacheUnavailable("the master is out of file descriptors; see its log")
            ),
        }

    def open(self) -> None:
        self.is_open = True
        self._loop.add_reader(self._queue.exit, self.take)
        self.hold_for_fleet(False)
        self.take_soon()

    def join(self, peer: Peer, join: wire.Join, pid: int) -> None:
        if join.protocol != wire.PROTOCOL:
            cause = "the master runs another version of rollcluster; restart this process"
            Writer(0, peer, pid, join.generation).refuse(1, CacheUnavailable(cause))
            return
        table, writer = self._table, self.writers.add(peer, pid, join.generation)
        for store, options in join.options.items():
            self._stores.declare(store, join.generation, options)
        self.take()
        welcome = wire.Welcome(writer.id, table.id, writer.id)
        if join.known_master == table.id:
            peer.send(welcome)
            return
        with self.writers.new_lifeline(writer.id) as lifeline:
            entrance = self._queue.entrance.fileno()
            peer.send(welcome, [entrance, table.versions_fd, table.data_fd, lifeline.fileno()])

    def share(self, fleet: Fleet) -> SharedStores:
        self._fleet = fleet
        self._stores.is_in_fleet = True
        return SharedStores(self._stores, self.take_soon, self.hold_for_fleet)

    def hold_for_fleet(self, is_held: bool) -> None:
        """Keep back the requests that the fleet would decide, or else go on with them."""
        self._is_fleet_held = is_held
        for asked in () if is_held else self._unfinished.take_held():
            if writer := self.writers.by_id.get(asked.writer):
                self._handle(writer, asked.ticket, asked.request)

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
        while self.writers.gone or self.writers.gone_owners:
            self._turn()

    def hand_over(self) -> RequestsState:
        return RequestsState(
            self._queue.fds, self.writers.hand_over(), self._locks.claims(), self._unfinished.all()
        )

    def close(self) -> None:
        """Handle all that has been sent. From now on sending fails."""
        self._queue.exit.shutdown(socket.SHUT_RD)
        self.catch_up()
        self._unfinished.cancel()
        self.is_open = False
        self._loop.remove_reader(self._queue.exit)
        self._queue.close()

    def _turn(self) -> bool:
        """Say whether it had anything to do, since the next turn settles what this one changed."""
        table, writers, file = self._table, self.writers, self._stores.file
        gone, gone_owners = writers.gone, writers.gone_owners
        if gone or gone_owners:
            writers.gone, writers.gone_owners = [], []
        stamps = table.copy_stamps()
        if waiting := self._queue.bytes_waiting():
            for id, ticket, returned, request in self._queue.take(waiting):
                if writer := writers.by_id.get(id):
                    for store, size in returned.items() if returned else ():
                        self._add_credit(writer, store, -size)
                    self._handle(writer, ticket, request)
                    if ticket and file:  # it may have been large
                        file.flush_if_large()
                elif type(request) is wire.Unlock:  # it needs no connection
                    self._locks.handle((id, ticket), request)
        if not self._stores.is_loading:
            table.settle(stamps)
        for writer in gone:
            self._forget(writer)
        for owner in gone_owners:
            self._locks.end_claims_of(owner)
        version = table.version
        has_more = self._state.shrink() | table.tidy()
        if file:
            file.flush_if_large()
        return bool(waiting) or has_more or table.version != version

    def _handle(self, writer: Writer, ticket: int, request: wire.Request) -> None:
        try:
            self._handlers[type(request)](writer, ticket, request)
        except CacheError as error:
            writer.refuse(ticket, error)

    def _forget(self, writer: Writer) -> None:
        del self.writers.by_id[writer.id]
        self._stores.relay.leave(writer)
        for store, size in list(writer.credit.items()):
            self._add_credit(writer, store, -size)

    # Writes

    def _save(self, writer: Writer, ticket: int, save: wire.SaveBroadcast) -> None:
        if ticket or (self._fleet and self._stores.is_shared(save.store)):
            self._write(writer, ticket, save)
            return
        state, size = self._state, wire.cost(save.key, save.entry)
        store = state.store(save.store)
        writer.credit[save.store] -= size
        state.reserve(store, -size)
        state.put(store, save.key, save.entry, size, writer.pid)
        self._last_saver = writer
        self._saves_on_credit += 1
        if not self._late_visit:
            self._expect_late_stamp()

    def _write(self, writer: Writer, ticket: int, write: wire.Write) -> None:
        if not (self._fleet and self._stores.is_shared(write.store)):
            try:
                self._decide(writer, ticket, write)
            except NotYet:
                again = functools.partial(self._decide_later, writer, ticket, write)
                self._unfinished.retry(writer, ticket, write, again, self._stores.timeout)
        elif self._is_fleet_held:
            self._unfinished.hold(writer, ticket, write)
        else:
            self._fleet.write(Write(self._stores, write, writer, ticket))

    def _decide_later(self, writer: Writer, ticket: int, write: wire.Write) -> None:
        self.take_soon()  # so that readers see the change in shared memory
        self._decide(writer, ticket, write)

    def _decide(self, writer: Writer, ticket: int, write: wire.Write) -> None:
        result = self._state.decide(write, writer.pid, time.monotonic())
        if not ticket:
            self._expect_late_stamp()
        elif type(write) is wire.SaveBroadcast or type(write) is wire.DeleteBroadcast:
            # Settle before the answer, or a read that follows it would have to ask the master.
            stamps = self._table.copy_stamps()
            if not self._queue.bytes_waiting() and not self._stores.is_loading:
                self._table.settle(stamps)
            writer.answer(ticket, result, self._grant(writer, write.store))
        else:
            writer.answer(ticket, result)

    def _grant(self, writer: Writer, store: str) -> wire.Credit | None:
        size = min(self._state.room_for_credit(store), MAX_CREDIT) - writer.credit[store]
        if size <= 0 or time.monotonic() < self._no_credit_until:
            return None
        try:
            self._stores.admit(size)
        except (CacheFull, NotYet):
            return None
        self._add_credit(writer, store, size)
        return wire.Credit(store, size, self._stores.credit_epoch)

    def _add_credit(self, writer: Writer, store: str, size: int) -> None:
        writer.credit[store] += size
        if not writer.credit[store]:
            del writer.credit[store]
        self._state.reserve(self._state.store(store), size)

    def _expect_late_stamp(self) -> None:
        def visit() -> None:
            self._late_visit = None
            self.take()

        self._late_visit = self._late_visit or self._loop.call_later(_LATE_STAMPS, visit)

    # The rest

    def _query(self, writer: Writer, ticket: int, query: wire.Query) -> None:
        is_delayed = self._saves_on_credit > _LONG_BACKLOG
        if is_delayed and writer is not self._last_saver and type(query) is wire.Get:
            # Reads come first. A writer with no credit waits for each write, and so builds up no
            # queue that readers of the same buckets would have to wait behind.
            self._no_credit_until = time.monotonic() + _CREDIT_PAUSE
        self._stores.check_loaded(query.store)
        writer.answer(ticket, self._state.query(query, time.monotonic()))

    def _list(self, writer: Writer, ticket: int, request: wire.ListEntries) -> None:
        self._stores.check_loaded(request.store)
        parts = list_in_parts(self._state, request, ticket, time.monotonic)
        self._unfinished.send_parts(writer, request, parts, self._stores.timeout)

    def _lock(self, writer: Writer, ticket: int, request: wire.LockRequest) -> None:
        if self._fleet and type(request) is wire.Lock and request.must_span_fleet:
            raise LockError(
                "this lock would keep out only the workers of this host, and not the rest of the "
                'fleet; use a lock of your database, or accept that with the option "HOST_LOCKS"'
            )
        self._locks.handle((writer.id, ticket), request)

    def _answer(self, caller: Caller, result: object) -> None:
        id, ticket = caller
        if writer := self.writers.by_id.get(id):
            writer.answer(ticket, result)

    def _declare(self, writer: Writer, ticket: int, declared: wire.DeclareStore) -> None:
        self._stores.declare(declared.store, writer.generation, declared.options)
        writer.answer(ticket, None)

    def _publish(self, writer: Writer, ticket: int, message: wire.PublishMessage) -> None:
        async def publish_to(fleet: Fleet) -> None:
            try:
                await fleet.publish(message.topic, message.value, writer.pid)
            except CacheError as error:
                writer.refuse(ticket, error)
            else:
                writer.answer(ticket, None)

        if not self._fleet:
            self._stores.relay.published(wire.Published(message.topic, message.value, writer.pid))
            writer.answer(ticket, None)
        elif self._is_fleet_held:
            self._unfinished.hold(writer, ticket, message)
        else:
            spawn(publish_to(self._fleet))
