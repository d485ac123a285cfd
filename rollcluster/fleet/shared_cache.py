"""Stores that span hosts. JetStream orders the writes, and each master applies them to its ledger.

A write returns once it is acknowledged and this host has read it back. An atomic operation is
worked out on the local copy and written as a conditional record, and again if another came first.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import aclosing
from weakref import WeakValueDictionary

import msgspec
from nats.errors import NoRespondersError

from rollcluster.background import spawn
from rollcluster.cache.ledger import answer_for
from rollcluster.cache.relay import Relay
from rollcluster.errors import CacheError, CacheUnavailable
from rollcluster.fleet.connection import NETWORK_ERRORS
from rollcluster.fleet.records import Heads, Place, Record, decode
from rollcluster.fleet.stream import Deposed, Stream
from rollcluster.wire import cache as wire
from rollcluster.wire.channel import encode

log = logging.getLogger("rollcluster")

KEEP_DELETIONS = 600.0
KEEP_HISTORY = 5.0  # so that a writer can still read back its record
_LOADING = "this host is still loading the shared stores"
_SLICE = 500  # entries between turns of the loop
_DELETE_AT_ONCE = 32


class SharedCache:
    def __init__(self, stream: Stream, relay: Relay) -> None:
        self.problem: str | None = _LOADING
        self.received = 0
        self.ledger = relay.ledger
        self._stream = stream
        self._relay = relay
        self._heads = Heads()
        self._applied = 0
        self._progress = asyncio.Event()
        self._identity: object = None  # of the stream that `_applied` counts in
        self._current_at = 0.0
        self._reading = 0  # counts the fresh starts
        self._turns: WeakValueDictionary[Place, asyncio.Lock] = WeakValueDictionary()
        self._verdicts: dict[bytes, bool | None] = {}  # on our records that are under way
        self._superseded: list[list[int]] = []

    # Reading the log

    async def run(self) -> None:
        self.problem = _LOADING  # even on a return: NATS may have lost the stream meanwhile
        while True:
            try:
                await self._follow()
            except (*NETWORK_ERRORS, CacheUnavailable) as error:
                problem = f"JetStream is unavailable: {str(error) or 'no answer'}"
                if problem != self.problem:
                    log.warning("%s; shared writes fail until it is back", problem)
                self.problem = problem
                if isinstance(error, Deposed):
                    self._distrust_what_was_read()
            await asyncio.sleep(0.2)

    async def _follow(self) -> None:
        info = await self._stream.ensure()
        if info.created != self._identity:  # another stream, whose sequences mean other messages
            self._identity = info.created
            self._distrust_what_was_read()
        # After a long absence, deletions that we missed may be gone from the log.
        is_whole = time.time() - self._current_at > KEEP_DELETIONS / 2
        if is_whole:
            self.problem = _LOADING
        heads, last = (Heads(), 0) if is_whole else (self._heads, self._applied)
        loaded: dict[Place, Record] = {}
        async with aclosing(self._stream.follow(last)) as messages:
            async for sequence, body in messages:
                if body:
                    self._hear(sequence, decode(body), heads, loaded if is_whole else None)
                elif sequence != last:
                    log.error("ignored message %d of the cache: its signature is wrong", sequence)
                last = sequence
                if is_whole and last >= info.state.last_seq:
                    await self._replace_all(heads, loaded)
                    is_whole = False
                if not is_whole:
                    self._applied, self._current_at, self.problem = last, time.time(), None
                    self._progress.set()
                    self._progress = asyncio.Event()
                if body and not self.received % _SLICE:
                    await asyncio.sleep(0)

    def _distrust_what_was_read(self) -> None:
        """Load everything again, and delete nothing on the strength of the old reading."""
        self._superseded, self._current_at = [], 0
        self._reading += 1

    def _hear(
        self, sequence: int, record: Record, heads: Heads, loaded: dict[Place, Record] | None
    ) -> None:
        self.received += 1
        superseded, is_ours = heads.accept(sequence, record), record.id in self._verdicts
        if is_ours:
            self._verdicts[record.id] = self._verdicts[record.id] or superseded is not None
        if superseded is None:
            return
        # A writer cleans up after itself, and a host that loads does so for any that died.
        if superseded and (is_ours or loaded is not None):
            self._superseded.append(superseded)
        if loaded is None:
            self._apply(record)
        else:
            loaded.pop(record.place, None)  # the order of writing is the order of eviction
            loaded[record.place] = record

    async def _replace_all(self, heads: Heads, loaded: dict[Place, Record]) -> None:
        """Make the ledger equal to the log, with no moment at which a kept entry is missing."""
        for count, place in enumerate([*(self._heads.keys() - heads.keys()), *loaded], 1):
            is_kept = heads.get(place, 0) > heads.get((place[0], None), 0)
            if place[1] is not None:
                self._apply(loaded[place] if is_kept else Record(*place, None, None, os.getpid()))
            if not count % _SLICE:
                await asyncio.sleep(0)
        loaded.clear()
        self._heads = heads
        self._relay.mark_loaded()

    def _apply(self, record: Record) -> None:
        entry: wire.Entry | None = record.value
        if record.value is not None and record.expires:
            entry = record.value, time.monotonic() + record.expires - time.time()
        if not self.ledger.shelf(record.store).local:
            self._relay.impose((record.store, record.key, entry, record.pid))

    # Writing

    def decide(
        self, request: wire.Request, pid: int, answer: Callable[[wire.Answer], None]
    ) -> None:
        async def decide() -> None:
            try:
                answer(answer_for(request, await self.perform(request, pid)))
            except CacheError as error:
                answer(answer_for(request, error))

        spawn(decide())

    async def perform(self, request: wire.Request, pid: int) -> int:
        self._stream.client()  # raises at once without NATS
        place = request.store, getattr(request, "key", None)
        try:
            async with asyncio.timeout(0.9 * self._relay.timeout):  # before the caller gives up
                while self.problem:
                    await self._progress.wait()
                async with self._turns.setdefault(place, asyncio.Lock()):
                    while (drafted := self._draft(request, place, pid)) is not None:
                        if await self._commit(drafted[1]):
                            return drafted[0]
                    return 0
        except TimeoutError:
            cause = self.problem or "NATS did not confirm it in time; check that most hubs run"
            raise CacheUnavailable(f"a shared write may not have happened: {cause}") from None

    def _draft(self, request: wire.Request, place: Place, pid: int) -> tuple[int, Record] | None:
        """The request's result and record, given the state that we know."""
        record, result = Record(*place, None, None, pid), 1
        entry = request.entry if isinstance(request, wire.SaveBroadcast) else None
        if isinstance(request, wire.Swap | wire.Incr):
            if (resolved := self.ledger.resolve(request, time.monotonic())) is None:
                return None
            (result, entry), record.unseen = resolved, self._applied + 1
        # A full cache must not cost the singleton its lease.
        if (
            entry is not None
            and record.key is not None
            and not record.store.startswith(wire.INTERNAL)
        ):
            self._relay.make_room(record.store, record.key, entry)
        if isinstance(entry, tuple):
            record.value, record.expires = entry[0], time.time() + entry[1] - time.monotonic()
        else:
            record.value = entry
        return result, record

    async def _commit(self, record: Record) -> bool:
        """Write a record, and say whether it was accepted."""
        unseen, sent = self._applied + 1, record
        self._verdicts[record.id] = None
        try:
            while True:
                try:
                    sequence = await self._stream.append(encode(sent))
                    break
                except NoRespondersError:  # the stream is between leaders
                    await asyncio.sleep(0.05)
                except NETWORK_ERRORS:
                    # It may be stored. As a conditional record, a second copy does no harm.
                    sent = msgspec.structs.replace(record, unseen=record.unseen or unseen)
                    await asyncio.sleep(0.05)
            while self._applied < sequence:
                await self._progress.wait()
            accepted = self._verdicts[record.id]
        finally:
            del self._verdicts[record.id]
        if accepted is None:
            raise CacheUnavailable("a shared write may not have happened: this host fell behind")
        return accepted

    # Forgetting

    async def delete_history(self) -> None:
        while True:
            groups, self._superseded = self._superseded, []
            reading = self._reading
            await asyncio.sleep(KEEP_HISTORY)
            while groups and reading == self._reading:
                batch, groups[-_DELETE_AT_ONCE:] = groups[-_DELETE_AT_ONCE:], []
                await asyncio.gather(*map(self._stream.delete, batch))

    async def forget_absent_keys(self, is_our_turn: Callable[[], bool]) -> None:
        """Forget the keys that have been deleted, expired or evicted for a whole period."""
        absent: dict[Place, int] = {}
        while True:
            await asyncio.sleep(KEEP_DELETIONS)
            before, absent = absent, {}
            for count, place in enumerate(list(self._heads)):
                if not count % _SLICE:
                    await asyncio.sleep(0)
                head, shelf = self._heads.get(place), self.ledger.shelf(place[0])
                if self.problem or shelf.local or place[1] is None or place[1] in shelf.entries:
                    continue
                if head and before.get(place) != head:
                    absent[place] = head
                # The last message stays: by it a host knows that it has loaded everything.
                elif head and head < self._applied:
                    remains = self._heads.forget(place)
                    if is_our_turn():
                        await self._stream.delete(remains)
