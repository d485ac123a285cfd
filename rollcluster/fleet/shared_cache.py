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
from rollcluster.cache.server.sharing import Write
from rollcluster.common.background import wait_until
from rollcluster.errors import CacheError, CacheFull, CacheUnavailable, CacheValueError
from rollcluster.fleet.connection import NETWORK_ERRORS, NatsConnection
from rollcluster.fleet.follower import Follower
from rollcluster.fleet.limits import HostLimits
from rollcluster.fleet.state import CONFLICT
from rollcluster.fleet.stream import Stream
from rollcluster.wire import fleet_log as wire
from rollcluster.wire.base import encode
from rollcluster.wire.cache import INTERNAL, Key, Value, cost
from rollcluster.wire.fleet import Node

T = TypeVar("T")

BATCH_SIZE = 256 * 1024
_OWN_STORE = "rollcluster.leases"  # as in format 1, whose leases must still count


@dataclass(slots=True)
class QueuedWrite:
    """Either a process's write, or a record of this master's whose outcome is awaited."""

    write: Write | None = None
    record: wire.Record | None = None
    outcome: asyncio.Future[CacheError | bool] | None = None
    deadline: float = 0
    is_over: bool = False

    def end(self, outcome: CacheError | bool) -> None:
        if self.outcome and not self.outcome.cancelled():
            self.outcome.set_result(outcome)
        elif self.write and isinstance(outcome, CacheError):
            self.write.fail(outcome)
        elif self.write:
            self.write.succeed()
        self.is_over = True
        self.write = self.record = None


class SharedCache:
    def __init__(
        self,
        connection: NatsConnection,
        stream: Stream,
        cache: CacheServer,
        own: Callable[[], Node],
    ) -> None:
        self._stores = cache.share(self)
        self.follower = Follower(stream, self._stores)
        self.limits = HostLimits(own, stream, self._stores, self.follower)
        self._connection = connection
        self._stream = stream
        self._id = secrets.token_hex(8)
        self._number = 0
        self._open: list[QueuedWrite] = []  # all that may not be over
        self._queue: list[QueuedWrite] = []  # those that wait for a batch
        self._batch: list[QueuedWrite] = []
        self._is_queued = asyncio.Event()
        self._failure = ""  # of the batch that is under way

    @property
    def problem(self) -> str | None:
        """Why writes fail."""
        if not self._connection.is_up:
            return self._connection.problem
        if self.follower.problem or time.monotonic() < self._stream.heard_at + 3:
            return self.follower.problem
        return "the log has no leader; check that most hubs run, and reach each other"

    def write(self, write: Write) -> None:
        self._enqueue(QueuedWrite(write))

    async def publish(self, topic: str, value: Value, pid: int) -> None:
        await self.commit(wire.Publication(topic, value, pid))

    def get_own(self, key: str, kind: type[T]) -> tuple[T | None, int]:
        """What the fleet keeps under that key for itself, and the version of that."""
        data = self.follower.value(_OWN_STORE, key)
        value = msgspec.msgpack.decode(data, type=kind) if isinstance(data, bytes) else None
        return value, self.follower.state.version(_OWN_STORE, key)

    async def put_own(self, key: str, value: object, expected: int | None = None) -> bool:
        data = None if value is None else encode(value)
        size = cost(key, data or b"")
        return await self.commit(wire.Put(_OWN_STORE, key, data, 0, size, expected=expected))

    async def commit(self, record: wire.Record) -> bool:
        """Write a record, and say whether its condition held."""
        outcome = asyncio.Future[CacheError | bool]()
        self._enqueue(QueuedWrite(None, record, outcome))
        if isinstance(held := await outcome, CacheError):
            raise held
        return held

    async def close(self) -> None:
        """Answer each write that we have taken. Later ones wait, as for the next master."""
        self._stores.hold(True)
        await asyncio.sleep(0)  # for publications that are about to reach us
        self._enqueue(QueuedWrite())  # for this host's limits
        await wait_until(lambda: all(each.is_over for each in self._open), 2)
        self._fail_overdue(math.inf)

    def resume(self) -> None:
        """Undo `close`."""
        self._stores.hold(False)

    def tick(self) -> None:
        self._fail_overdue(time.monotonic())
        self.limits.refresh_stores()
        if not self._queue and not self.follower.problem and self.limits.declaration():
            self._enqueue(QueuedWrite())

    def _fail_overdue(self, now: float) -> None:
        self._open = [each for each in self._open if not each.is_over]
        self._queue = [each for each in self._queue if not each.is_over]
        for each in self._open:
            if now > each.deadline:
                cause = self.problem or self._failure or "NATS did not confirm it in time"
                each.end(CacheUnavailable(f"a shared write may not have happened: {cause}"))

    async def send_batches(self) -> None:
        while True:
            await self._is_queued.wait()
            growth = self._fill_batch()
            if self._batch:
                await self._send_batch(await self.limits.news(growth))
            elif self._queue:
                await asyncio.sleep(0.01)
            else:
                self._is_queued.clear()

    def _enqueue(self, queued: QueuedWrite) -> None:
        if not self._connection.is_up and self._connection.tried.is_set():
            queued.end(
                CacheUnavailable(f"this host cannot reach NATS ({self._connection.problem})")
            )
            return
        queued.deadline = time.monotonic() + 0.9 * self._stores.timeout  # before the caller's
        self._open.append(queued)
        self._queue.append(queued)
        self._is_queued.set()

    def _fill_batch(self) -> int:
        """Take what can go now from the queue, and return how many bytes it may add to stores."""
        queue = [each for each in self._queue if not each.is_over]
        self._queue, self._batch = [], []
        must_hold, most = self.follower.state.must_hold_writes, self._stream.max_size
        room, growth, contended = min(BATCH_SIZE, most), 0, set[tuple[str, Key | None]]()
        for each in queue:
            write = each.write
            place = (write.store, write.key) if write and write.is_conditional else None
            # Within a message, the state and the cache may disagree on an entry.
            is_early = self.follower.problem or self.follower.is_within_message
            if room <= 0 or is_early or place in contended:
                self._queue.append(each)
            elif size := self._draft(each, most):
                grows = _grows(each.record)
                if (grows and must_hold) or (self._batch and size > room):
                    self._queue.append(each)
                    continue
                self._batch.append(each)
                room -= size
                growth += size if grows else 0
                if place:
                    contended.add(place)
        return growth

    def _draft(self, queued: QueuedWrite, most: int) -> int | None:
        """Work out its record and return the size of that, or else end it."""
        try:
            if write := queued.write:
                if (change := write.resolve()) is None:
                    queued.end(True)
                    return None
                store, key, entry = change.store, change.key, change.entry
                value, expires = entry if isinstance(entry, tuple) else (entry, None)
                put = queued.record = wire.Put(store, key, value, change.pid)
                if key is not None and entry is not None:
                    put.size = cost(key, entry)
                if expires is not None:
                    put.expires = expires + self._stream.clock_offset
                if write.is_conditional:
                    put.expected = self.follower.state.version(store, key)
            if (size := len(encode(queued.record))) > most:
                raise CacheValueError(
                    f"a shared value may have about {most} bytes, not {size}; "
                    "split it, use a local store, or raise max_payload in NATS"
                )
        except CacheError as error:
            queued.end(error)
            return None
        return size

    async def _send_batch(self, limits: list[wire.Record | None]) -> None:
        """Send it until its receipt is in the state, or all in it are overdue."""
        self._number += 1
        while not self._receipt() and not all(each.is_over for each in self._batch):
            records = limits + [each.record for each in self._batch]
            try:
                await self._stream.append(wire.RecordBatch(self._id, self._number, records))
                self._failure, send_again_at = "", time.monotonic() + 1
                while not self._receipt() and time.monotonic() < send_again_at:
                    await self.follower.changed()
            except NETWORK_ERRORS as error:
                self._failure = str(error)
                await asyncio.sleep(0.05)
        receipt, conflicts = self._receipt(), []
        for position, each in enumerate(self._batch, len(limits)):
            if receipt and not each.is_over:
                refusal = receipt.refusals.get(position)
                if refusal != CONFLICT:
                    each.end(CacheFull(refusal) if refusal else True)
                elif each.write:
                    conflicts.append(each)
                else:
                    each.end(False)
        self._queue[:0] = conflicts

    def _receipt(self) -> wire.Receipt | None:
        receipt = self.follower.state.summary.receipts.get(self._id)
        return receipt if receipt and receipt.number == self._number else None


def _grows(record: wire.Record | None) -> bool:
    """Leases and deletions do not count. They must go on while the log is too long, to end that."""
    if isinstance(record, wire.Put):
        return record.value is not None and not record.store.startswith(INTERNAL)
    return isinstance(record, wire.Publication)
