"""Writes to the shared stores. Each is a record in the log, and returns once it is read back.

One batch of records is under way at a time, and those that come meanwhile make up the next, so
they share one round trip and one sync to disk. An atomic operation is worked out on this host's
copy and written as a conditional record, and again if another writer came first.
"""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from rollcluster.cache.server.server import CacheServer
from rollcluster.cache.state import NotYet
from rollcluster.common.background import wait_until
from rollcluster.errors import CacheError, CacheFull, CacheUnavailable, CacheValueError
from rollcluster.fleet.connection import NETWORK_ERRORS, NatsConnection
from rollcluster.fleet.follower import Follower
from rollcluster.fleet.limits import HostLimits
from rollcluster.fleet.state import CONFLICT
from rollcluster.fleet.stream import Stream
from rollcluster.wire import fleet_log as wire
from rollcluster.wire.base import encode
from rollcluster.wire.cache import (
    INTERNAL,
    Clear,
    DeleteBroadcast,
    Key,
    PublishMessage,
    SaveBroadcast,
    Write,
    cost,
)
from rollcluster.wire.fleet import Node

T = TypeVar("T")

BATCH_SIZE = 256 * 1024
OWN_STORE = "rollcluster.leases"  # as in format 1, whose leases must still count


@dataclass(slots=True)
class QueuedWrite:
    """A record for the log, or a process's write, from which one is drafted for each batch."""

    reply: Callable[[object], None] = lambda _: None
    record: wire.Record | None = None
    write: Write | None = None
    pid: int = 0
    result: object = True  # for `reply`, if the record counts
    deadline: float = 0
    is_over: bool = False

    def end(self, outcome: object) -> None:
        if not self.is_over:
            self.is_over, self.record = True, None
            self.reply(outcome)


class SharedCache:
    def __init__(
        self,
        connection: NatsConnection,
        stream: Stream,
        cache: CacheServer,
        own: Callable[[], Node],
    ) -> None:
        cache.stores.fleet = self
        self.follower = Follower(stream, cache)
        self.limits = HostLimits(own, stream, cache.stores, self.follower)
        self.is_paused = False  # then the writes of processes wait, as for the next master
        self._stores = cache.stores
        self._connection = connection
        self._stream = stream
        self._id = secrets.token_hex(8)
        self._number = 0
        self._queue: list[QueuedWrite] = []  # with the batch that is under way
        self._is_queued = asyncio.Event()
        self._failure = ""  # of that batch

    @property
    def problem(self) -> str | None:
        """Why writes fail."""
        if not self._connection.is_up:
            return self._connection.problem
        if self.follower.problem or time.monotonic() < self._stream.heard_at + 3:
            return self.follower.problem
        return "the log has no leader; check that most hubs run, and reach each other"

    def submit(
        self, request: Write | PublishMessage, pid: int, reply: Callable[[object], None]
    ) -> None:
        if self.is_paused:
            raise NotYet("the master to restart; try again")
        if isinstance(request, PublishMessage):
            self._enqueue(QueuedWrite(reply, wire.Publication(request.topic, request.value, pid)))
        else:
            self._enqueue(QueuedWrite(reply, write=request, pid=pid))

    def max_size_of(self, store: str) -> int | None:
        return self.follower.state.limits.store(store).max_size

    def get_own(self, key: str, kind: type[T]) -> T | None:
        """What the fleet keeps under that key for itself."""
        data = self.follower.value(OWN_STORE, key)
        return msgspec.msgpack.decode(data, type=kind) if isinstance(data, bytes) else None

    async def put_own(self, key: str, value: object, expected: int | None = None) -> bool:
        data = None if value is None else encode(value)
        put = wire.Put(OWN_STORE, key, data, pid=0, size=cost(key, data or b""), expected=expected)
        return await self.commit(put)

    async def commit(self, record: wire.Record) -> bool:
        """Write a record, and say whether its condition held."""
        outcomes = asyncio.Queue[object]()
        self._enqueue(QueuedWrite(outcomes.put_nowait, record))
        if isinstance(outcome := await outcomes.get(), CacheError):
            raise outcome
        return bool(outcome)

    async def pause(self) -> None:
        """Take no more writes of processes, and answer each that we have taken."""
        self.is_paused = True
        self._enqueue(QueuedWrite())  # for this host's limits
        await wait_until(lambda: all(each.is_over for each in self._queue), 2)
        self._fail_overdue(math.inf)

    def tick(self) -> None:
        self._fail_overdue(time.monotonic())
        self.follower.check_local_stores()
        if not self._queue and not self.follower.problem and self.limits.declaration():
            self._enqueue(QueuedWrite())

    async def send_batches(self) -> None:
        while True:
            await self._is_queued.wait()
            batch, growth = self._next_batch()
            if batch:
                await self._send(await self.limits.news(growth), batch)
            elif self._queue:
                await asyncio.sleep(0.01)
            else:
                self._is_queued.clear()

    def _enqueue(self, queued: QueuedWrite) -> None:
        if not self._connection.is_up and self._connection.tried.is_set():
            queued.end(CacheUnavailable(f"this host cannot reach NATS ({self.problem})"))
            return
        queued.deadline = time.monotonic() + 0.9 * self._stores.timeout  # before the caller's
        self._queue.append(queued)
        self._is_queued.set()

    def _fail_overdue(self, now: float) -> None:
        for each in self._queue:
            if now > each.deadline:
                cause = self.problem or self._failure or "NATS did not confirm it in time"
                each.end(CacheUnavailable(f"a shared write may not have happened: {cause}"))
        self._queue = [each for each in self._queue if not each.is_over]

    def _next_batch(self) -> tuple[list[QueuedWrite], int]:
        """What can go now, and how many bytes it may add to the stores."""
        self._queue = [each for each in self._queue if not each.is_over]
        # Within a message, the state and the cache may disagree on an entry.
        if self.follower.problem or self.follower.is_within_message:
            return [], 0
        must_hold, most = self.follower.state.must_hold_writes, self._stream.max_size
        batch: list[QueuedWrite] = []
        room, growth, contended = min(BATCH_SIZE, most), 0, set[tuple[str, Key] | None]()
        for each in self._queue:
            if room <= 0:
                break
            if (place := _condition_of(each.write)) and place in contended:
                continue
            size, grows = self._draft(each, most), _grows(each.record)
            if not each.is_over and not (grows and must_hold) and (size <= room or not batch):
                batch.append(each)
                contended.add(place)
                room -= size
                growth += size if grows else 0
        return batch, growth

    def _draft(self, queued: QueuedWrite, most: int) -> int:
        """Work out its record and return the size of that. This ends it if it needs none."""
        if write := queued.write:
            try:
                queued.result, change = self._stores.state.resolve(
                    write, queued.pid, time.monotonic()
                )
            except CacheError as error:
                queued.result, change = error, None
            if change is None:
                queued.end(queued.result)
                return 0
            put = queued.record = wire.Put(change.store, change.key, value=None, pid=change.pid)
            if change.key is not None and (entry := change.entry):
                put.value, put.size = entry.value, cost(change.key, entry.value)
                put.expires = entry.expires + self._stream.clock_offset if entry.expires else None
            if _condition_of(write):
                put.expected = self.follower.state.version(put.store, put.key)
        if (size := len(encode(queued.record))) > most:
            queued.end(
                CacheValueError(
                    f"a shared value may have about {most} bytes, not {size}; "
                    "split it, use a local store, or raise max_payload in NATS"
                )
            )
        return size

    async def _send(self, news: list[wire.Record | None], batch: list[QueuedWrite]) -> None:
        """Send it until its receipt is in the state, or all in it are overdue."""
        self._number += 1
        while not (receipt := self._receipt()):
            if all(each.is_over for each in batch):
                return
            records = news + [each.record for each in batch]
            try:
                await self._stream.append(wire.RecordBatch(self._id, self._number, records))
                self._failure, send_again_at = "", time.monotonic() + 1
                while not self._receipt() and time.monotonic() < send_again_at:
                    await self.follower.changed()
            except NETWORK_ERRORS as error:
                self._failure = str(error)
                await asyncio.sleep(0.05)
        for position, each in enumerate(batch, len(news)):
            refusal = receipt.refusals.get(position)
            if refusal != CONFLICT:
                each.end(CacheFull(refusal) if refusal else each.result)
            elif not each.write:  # a process's write stays in the queue, to be drafted again
                each.end(False)

    def _receipt(self) -> wire.Receipt | None:
        receipt = self.follower.state.summary.receipts.get(self._id)
        return receipt if receipt and receipt.number == self._number else None


def _condition_of(write: Write | None) -> tuple[str, Key] | None:
    """The entry that its outcome depends on, if any."""
    if write is None or isinstance(write, SaveBroadcast | DeleteBroadcast | Clear):
        return None
    return write.store, write.key


def _grows(record: wire.Record | None) -> bool:
    """Leases and deletions do not count. They must go on while the log is too long, to end that."""
    if isinstance(record, wire.Put):
        return record.value is not None and not record.store.startswith(INTERNAL)
    return isinstance(record, wire.Publication)
