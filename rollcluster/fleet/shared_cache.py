"""Stores that span hosts. JetStream orders the writes, and each master applies them to its ledger.

A write returns once it is acknowledged and this host has applied it. An atomic operation is worked
out on the local copy, and written on condition that nobody has written that key since.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from weakref import WeakValueDictionary

import msgspec

from rollcluster.background import spawn
from rollcluster.cache.ledger import answer_for
from rollcluster.cache.relay import Relay
from rollcluster.errors import CacheError, CacheUnavailable
from rollcluster.fleet.connection import NETWORK_ERRORS
from rollcluster.fleet.keys import Keys
from rollcluster.fleet.stream import Conflict, Stream
from rollcluster.wire import cache as wire
from rollcluster.wire.channel import encode

log = logging.getLogger("rollcluster")

KEEP_DELETIONS = 600.0
_SLICE = 500  # entries between turns of the loop

Place = tuple[str, wire.Key]


class Record(msgspec.Struct, array_like=True):
    """The stored form of a change: see FORMAT_VERSION in `stream`."""

    store: str
    key: wire.Key | None  # None clears the store
    value: wire.Value | None  # None deletes
    expires: float | None  # on the wall clock
    pid: int
    # For an atomic operation, the first sequence that its writer had not seen. A clear from there
    # on makes it void, which the condition on its own key cannot.
    unseen: int | None = None


_decode = msgspec.msgpack.Decoder(Record).decode


class SharedCache:
    def __init__(self, stream: Stream, keys: Keys, relay: Relay) -> None:
        self.problem: str | None = "it has not loaded the shared stores yet"
        self.received = 0
        self._stream = stream
        self._keys = keys
        self._relay = relay
        self._ledger = relay.ledger
        self._applied = 0
        self._progress = asyncio.Event()
        self._revisions: dict[Place, int] = {}
        self._cleared: dict[str, int] = {}
        self._identity: object = None  # of the stream that `_applied` counts in
        self._current_at = 0.0
        self._turns: WeakValueDictionary[Place, asyncio.Lock] = WeakValueDictionary()

    # Reading the stream

    async def run(self) -> None:
        complaint = None
        while True:
            try:
                await self._follow()
            except (*NETWORK_ERRORS, CacheUnavailable) as error:
                self.problem = f"JetStream is unavailable: {str(error) or 'no answer'}"
                if self.problem != complaint:
                    log.warning(
                        "%s; shared writes fail until it is back", complaint := self.problem
                    )
            await asyncio.sleep(0.2)

    async def _follow(self) -> None:
        info = await self._stream.ensure()
        is_same = info.created == self._identity and info.state.last_seq >= self._applied
        # After a long absence, deletions that we missed may be gone from the stream.
        whole = not is_same or time.time() - self._current_at > KEEP_DELETIONS / 2
        backlog: list[tuple[int, Record]] | None = [] if whole else None
        last = 0 if whole else self._applied
        async with aclosing(self._stream.follow(last)) as deliveries:
            async for sequence, body, is_latest in deliveries:
                self.received += bool(sequence)
                last = sequence or last
                if sequence and body is None:
                    log.error("ignored message %d of the cache: its signature is wrong", sequence)
                elif body and backlog is not None:
                    backlog.append((sequence, _decode(body)))
                elif body:
                    self._apply(sequence, _decode(body))
                if backlog is not None and (is_latest or last >= info.state.last_seq):
                    await self._replace_all(backlog)
                    backlog, self._identity = None, info.created
                if backlog is None:
                    self._applied, self._current_at, self.problem = last, time.time(), None
                    self._progress.set()
                    self._progress = asyncio.Event()
                if not self.received % _SLICE:
                    await asyncio.sleep(0)

    async def _replace_all(self, records: list[tuple[int, Record]]) -> None:
        """Make the ledger equal to the stream, with no moment at which a kept entry is missing."""
        self._cleared = {record.store: at for at, record in records if record.key is None}
        stale, self._revisions = self._revisions, {}
        for count, (sequence, record) in enumerate(records, 1):
            if record.key is not None and sequence > self._cleared.get(record.store, 0):
                stale.pop((record.store, record.key), None)
                self._apply(sequence, record)
            if not count % _SLICE:
                await asyncio.sleep(0)
        for store, key in stale:
            self._relay.impose((store, key, None, os.getpid()))
        self._relay.mark_loaded()

    def _apply(self, sequence: int, record: Record) -> None:
        if self._ledger.shelf(record.store).local:
            return
        entry: wire.Entry | None = None
        if record.key is None:
            self._cleared[record.store] = sequence
        else:
            self._revisions[record.store, record.key] = sequence
            if record.value is not None and not self._is_void(record, sequence):
                left = record.expires and record.expires - time.time()
                entry = record.value if left is None else (record.value, time.monotonic() + left)
        self._relay.impose((record.store, record.key, entry, record.pid))

    def _is_void(self, record: Record, sequence: int) -> bool:
        cleared = self._cleared.get(record.store, 0)
        return record.unseen is not None and record.unseen <= cleared < sequence

    # Writing

    def decide(
        self, request: wire.Request, pid: int, answer: Callable[[wire.Answer], None]
    ) -> None:
        async def decide() -> None:
            deadline = time.monotonic() + 0.9 * self._relay.timeout  # before the caller gives up
            try:
                async with asyncio.timeout(deadline - time.monotonic() + 0.01):
                    outcome: int | CacheError = await self._decide(request, pid, deadline)
            except CacheError as error:
                outcome = error
            except NETWORK_ERRORS as error:
                cause = self.problem or str(error) or "NATS did not answer in time"
                outcome = CacheUnavailable(f"a shared write is in doubt: {cause}")
            answer(answer_for(request, outcome))

        spawn(decide())

    async def _decide(self, request: wire.Request, pid: int, deadline: float) -> int:
        self._stream.client()  # raises at once without NATS
        while self.problem:
            await self._progress.wait()
        if isinstance(request, wire.Swap | wire.Incr):
            async with self._turns.setdefault((request.store, request.key), asyncio.Lock()):
                return await self._decide_atomically(request, pid, deadline)
        if isinstance(request, wire.SaveBroadcast | wire.DeleteBroadcast):
            entry = request.entry if isinstance(request, wire.SaveBroadcast) else None
            await self._write(self._record(request.store, request.key, entry, pid), deadline)
            return 1
        sequence = await self._write(Record(request.store, None, None, None, pid), deadline)
        with suppress(*NETWORK_ERRORS):  # the clear holds without this, which only frees space
            await self._stream.purge(f"{self._keys.name(request.store)}.*", below=sequence)
        return 1

    async def _decide_atomically(
        self, request: wire.Swap | wire.Incr, pid: int, deadline: float
    ) -> int:
        place = request.store, request.key
        while True:
            resolved = self._ledger.resolve(request, time.monotonic())
            if resolved is None:
                return 0
            record = self._record(*place, resolved[1], pid)
            record.unseen, known = self._applied + 1, self._revisions.get(place, 0)
            try:
                sequence = await self._write(record, deadline, after=known)
            except Conflict as conflict:
                await self._reach(conflict.sequence)
                if self._revisions.get(place, 0) == known:  # so the stream has moved on unheard
                    self._revisions[place] = conflict.sequence
                    if not conflict.sequence:
                        self._relay.impose((*place, None, pid))
            else:
                if not self._is_void(record, sequence):
                    return resolved[0]

    def _record(self, store: str, key: wire.Key, entry: wire.Entry | None, pid: int) -> Record:
        if entry is not None:
            self._relay.make_room(store, key, entry)
        if isinstance(entry, tuple):
            return Record(store, key, entry[0], time.time() + entry[1] - time.monotonic(), pid)
        return Record(store, key, entry, None, pid)

    async def _write(self, record: Record, deadline: float, after: int | None = None) -> int:
        topic = self._topic(record.store, record.key)
        sequence = await self._stream.write(topic, encode(record), deadline, after)
        await self._reach(sequence)
        # The stream skips what is overwritten before delivery, and the newer may yet be to come.
        if record.key is not None:
            revision = self._revisions.get((record.store, record.key), 0)
            if max(revision, self._cleared.get(record.store, 0)) < sequence:
                self._apply(sequence, record)
        return sequence

    async def _reach(self, sequence: int) -> None:
        while self._applied < sequence:
            await self._progress.wait()

    def _topic(self, store: str, key: wire.Key | None) -> str:
        return f"{self._keys.name(store)}.{self._keys.name(repr(key))}"

    # Forgetting

    async def collect_garbage(self, is_our_turn: Callable[[], bool]) -> None:
        """Remove from the stream what has been deleted, expired or evicted for a whole period."""
        absent: dict[Place, int] = {}
        while True:
            await asyncio.sleep(KEEP_DELETIONS)
            before, absent = absent, {}
            for count, place in enumerate(list(self._revisions)):
                if not count % _SLICE:
                    await asyncio.sleep(0)
                revision, shelf = self._revisions.get(place), self._ledger.shelf(place[0])
                if revision is None or place[1] in shelf.entries or shelf.local or self.problem:
                    continue
                if before.get(place) != revision:
                    absent[place] = revision
                    continue
                del self._revisions[place]
                if revision and is_our_turn():
                    with suppress(*NETWORK_ERRORS, CacheUnavailable):
                        await self._stream.purge(self._topic(*place), below=revision + 1)
