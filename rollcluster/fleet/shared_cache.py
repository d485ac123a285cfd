"""Stores that span hosts. JetStream orders the writes, and each master applies them to its ledger.

A write returns once it is acknowledged and this host has applied it. Each names the message of its
key that it follows, and is worked out again if another came first. That makes `incr` atomic.
"""

import asyncio
import logging
import math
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

Place = tuple[str, wire.Key | None]  # None stands for the whole store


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
    forgets: bool = False  # the key's messages are about to be purged
    nonce: bytes = msgspec.field(default_factory=lambda: os.urandom(8))  # tells ours from others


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
        stale = self._revisions
        self._revisions = {(r.store, None): at for at, r in records if r.key is None}
        for count, (sequence, record) in enumerate(records, 1):
            if record.key is not None:
                stale.pop((record.store, record.key), None)
                self._apply(sequence, record)
            if not count % _SLICE:
                await asyncio.sleep(0)
        for store, key in stale:
            if key is not None:
                self._relay.impose((store, key, None, os.getpid()))
        self._relay.mark_loaded()

    def _apply(self, sequence: int, record: Record) -> None:
        if self._ledger.shelf(record.store).local:
            return
        entry: wire.Entry | None = None
        is_cleared = sequence < self._cleared(record.store) or self._is_void(record, sequence)
        if record.value is not None and not is_cleared:
            left = record.expires and record.expires - time.time()
            entry = record.value if left is None else (record.value, time.monotonic() + left)
        self._revisions[record.store, record.key] = sequence
        if record.forgets:
            del self._revisions[record.store, record.key]
        self._relay.impose((record.store, record.key, entry, record.pid))

    def _cleared(self, store: str) -> int:
        return self._revisions.get((store, None), 0)

    def _is_void(self, record: Record, sequence: int) -> bool:
        return record.unseen is not None and record.unseen <= self._cleared(record.store) < sequence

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
        store, result = request.store, 1

        def draft() -> Record | None:
            nonlocal result
            if isinstance(request, wire.SaveBroadcast):
                return self._record(store, request.key, request.entry, pid)
            if not isinstance(request, wire.Swap | wire.Incr):
                return Record(store, key, None, None, pid)
            if (resolved := self._ledger.resolve(request, time.monotonic())) is None:
                return None
            result, record = resolved[0], self._record(store, request.key, resolved[1], pid)
            record.unseen = self._applied + 1
            return record

        key = getattr(request, "key", None)
        written = await self._write((store, key), draft, deadline)
        return result if written else 0

    def _record(self, store: str, key: wire.Key, entry: wire.Entry | None, pid: int) -> Record:
        if entry is not None:
            self._relay.make_room(store, key, entry)
        if isinstance(entry, tuple):
            return Record(store, key, entry[0], time.time() + entry[1] - time.monotonic(), pid)
        return Record(store, key, entry, None, pid)

    async def _write(
        self, place: Place, draft: Callable[[], Record | None], deadline: float
    ) -> int:
        """Write what `draft` makes of the place's latest state. Returns its sequence, or 0."""
        async with self._turns.setdefault(place, asyncio.Lock()):
            topic, after = self._topic(place), self._revisions.get(place, 0)
            while record := draft():
                link = self._revisions.get(place, 0)
                try:
                    sequence = await self._stream.write(
                        topic, encode(record), deadline, after, link
                    )
                except Conflict as conflict:
                    await self._reach(conflict.sequence)
                    revision = self._revisions.get(place, 0)
                    after = conflict.sequence if revision == link else revision
                    continue
                await self._reach(after := sequence)
                # The stream skips what is overwritten before delivery, and more may be to come.
                if self._revisions.get(place, 0) < sequence and record.key is not None:
                    self._apply(sequence, record)
                if not self._is_void(record, sequence):
                    return sequence
        return 0

    async def _reach(self, sequence: int) -> None:
        while self._applied < sequence:
            await self._progress.wait()

    def _topic(self, place: Place) -> str:
        return self._keys.name(repr(place))

    # Forgetting

    async def collect_garbage(self, is_our_turn: Callable[[], bool]) -> None:
        """Remove from the stream what has been deleted, expired or evicted for a whole period."""
        absent: dict[Place, int] = {}
        while True:
            await asyncio.sleep(KEEP_DELETIONS)
            before, absent = absent, {}
            for count, place in enumerate(list(self._revisions) if is_our_turn() else ()):
                if not count % _SLICE:
                    await asyncio.sleep(0)
                if not (revision := self._revisions.get(place)) or not self._is_absent(place):
                    continue
                if before.get(place) == revision:
                    with suppress(*NETWORK_ERRORS, CacheUnavailable):
                        await self._forget(place, revision)
                else:
                    absent[place] = revision

    def _is_absent(self, place: Place) -> bool:
        shelf = self._ledger.shelf(place[0])
        return not (self.problem or place[1] is None or shelf.local or place[1] in shelf.entries)

    async def _forget(self, place: Place, revision: int) -> None:
        """Tell every host first, so that none follows a message that is about to vanish."""

        def draft() -> Record | None:
            unchanged = self._revisions.get(place) == revision
            return Record(*place, None, None, os.getpid(), forgets=True) if unchanged else None

        async with asyncio.timeout(self._relay.timeout):
            if sequence := await self._write(place, draft, math.inf):
                await self._stream.purge(self._topic(place), below=sequence + 1)
