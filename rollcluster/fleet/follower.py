"""Reads the log, and keeps this host's shared stores as it says."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, suppress

from rollcluster.cache.server.server import CacheServer
from rollcluster.cache.state import CacheChange
from rollcluster.fleet.connection import NETWORK_ERRORS
from rollcluster.fleet.snapshots import LogLoader, Values
from rollcluster.fleet.state import SharedState
from rollcluster.fleet.stream import FellBehind, Stream
from rollcluster.wire import fleet_log as wire
from rollcluster.wire.cache import Entry, Key, Published, Value

log = logging.getLogger("rollcluster")

_LOADING = "this host is still loading the shared stores"
_LONGEST_SLICE = 0.005  # of work between turns of the loop


class Follower:
    def __init__(self, stream: Stream, cache: CacheServer) -> None:
        self.state = SharedState(self._apply, wire.Summary())
        self.problem: str | None = _LOADING  # why it is not following
        self.progress = 0  # rises while a load gets on
        self.is_within_message = False  # then the state is halfway from one to the next
        self._stream = stream
        self._cache = cache
        self._stores = cache.stores
        self._identity: str | None = None  # of the stream in which the state's sequences count
        self._local: set[str] = set()
        self._is_stalled = False
        self._changed = asyncio.Event()

    async def run(self) -> None:
        warned = None
        while True:
            try:
                await self._follow()
            except FellBehind:
                self._load_anew()
            except NETWORK_ERRORS as error:
                problem = f"JetStream is unavailable: {str(error) or 'no answer'}"
                if problem != warned or not self.problem:
                    log.warning("%s; shared writes wait until it is back", problem)
                self.problem = warned = problem
                await asyncio.sleep(0.1)
            finally:
                self.problem = self.problem or _LOADING

    async def watch_stream(self) -> None:
        """A consumer seems merely idle when its hub is cut off, or the stream is another now."""
        while True:
            applied, last = self.state.summary.sequence, 0
            with suppress(*NETWORK_ERRORS):
                last = await self.check_stream()
            await asyncio.sleep(1)
            self._is_stalled = applied == self.state.summary.sequence < last

    async def check_stream(self) -> int:
        """Load anew unless the leader's log goes on from our state. Return its last sequence."""
        identity, applied = self._identity, self.state.summary.sequence
        info = await self._stream.open()
        if identity and (info.identity != identity or info.last < applied):
            self._load_anew()
        return info.last

    def check_local_stores(self) -> None:
        """Load anew if one has become shared, since we have ignored the log's changes to it."""
        local = {store for store in self._stores.state.stores if not self._stores.is_shared(store)}
        if self._local - local:
            self._load_anew()
        self._local = local

    def _load_anew(self) -> None:
        self._identity, self.problem = None, _LOADING

    async def changed(self) -> None:
        await self._changed.wait()

    def value(self, store: str, key: Key) -> Value | None:
        entry = self._stores.table.get(store, key)
        return entry.value if entry and self._stores.is_shared(store) else None

    async def _follow(self) -> None:
        # To read on we do not wait for the stream's leader, so that we are ready when it is.
        info = None if self._identity else await self._stream.open()
        after = max(info.first - 1, 0) if info else self.state.summary.sequence
        async with aclosing(self._stream.read(after)) as messages:
            if info:
                await self._load(LogLoader(info.first), messages, info.last)
                self._identity = info.identity
                self._announce()
            async for logged in messages:
                if not self._identity or (self._is_stalled and not logged.size):
                    self._is_stalled = False
                    return
                await self._take(logged)
                self._announce()

    async def _take(self, logged: wire.LogEntry) -> None:
        steps, self.is_within_message = self.state.apply_in_steps(logged), True
        try:
            await _in_slices(steps)
        finally:
            for _ in steps:  # if cancelled, since reading goes on from the next message
                pass
            self.is_within_message = False

    async def _load(
        self, loader: LogLoader, messages: AsyncIterator[wire.LogEntry], last: int
    ) -> None:
        async for logged in messages:
            loader.apply(logged)
            self.progress += logged.size
            if logged.sequence >= last:
                break
        if loader.state is None:
            raise ConnectionError(
                f"the stream {self._stream.name} has lost its start, as by a purge; "
                "delete it, and the shared stores begin empty"
            )
        await _in_slices(self._mend(loader.state, loader.values))
        self.state = loader.state
        self.state.listener = self._apply
        self._cache.mark_loaded()

    def _mend(self, state: SharedState, values: Values) -> Iterator[None]:
        """Make the cache hold these entries. One that it has already is at no moment missing.

        Removals come first, to make room.
        """
        for store in list(self._stores.state.stores):
            for key in self._stores.state.keys(store):
                if values[store].get(key) is None:
                    self._apply(wire.Put(store, key, value=None, pid=0))
                self.progress += 1
                yield
        for store, items in state.stores.items():
            for key, item in items.items():
                put = wire.Put(store, key, values[store].pop(key), pid=0, expires=item.expires)
                if not _are_alike(self._stores.table.get(store, key), self._entry(put)):
                    self._apply(put)
                self.progress += 1
                yield

    def _apply(self, record: wire.Put | wire.Publication, is_eviction: bool = False) -> None:
        pid = record.pid or os.getpid()
        if isinstance(record, wire.Publication):
            self._stores.relay.published(Published(record.topic, record.value, pid))
        elif self._stores.is_shared(record.store):
            entry = self._entry(record)
            self._cache.impose(CacheChange(record.store, record.key, entry, pid, is_eviction))

    def _entry(self, put: wire.Put) -> Entry | None:
        if put.value is None:
            return None
        return Entry(put.value, put.expires - self._stream.clock_offset if put.expires else 0.0)

    def _announce(self) -> None:
        self.problem = None
        self._changed.set()
        self._changed.clear()


async def _in_slices(steps: Iterator[None]) -> None:
    rest_at = time.monotonic() + _LONGEST_SLICE
    for _ in steps:
        if time.monotonic() > rest_at:
            await asyncio.sleep(0)
            rest_at = time.monotonic() + _LONGEST_SLICE


def _are_alike(one: Entry | None, other: Entry | None) -> bool:
    if one is None or other is None:
        return one is other
    # Each expiry was converted with the estimate of the hubs' clock that held at the time.
    return one.value == other.value and abs(one.expires - other.expires) < 0.1
