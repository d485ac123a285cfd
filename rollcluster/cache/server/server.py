"""The cache, as the master sees it.

A restart hands over the shared memory, the queue and every connection as they are, so the cache's
processes notice only a pause. A master of another `LAYOUT` gets a dump of the entries instead, in
the format of the cache file, and a file to `revoke`. All versions can read that.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from rollcluster.cache.server.log import Log
from rollcluster.cache.server.relay import Subscriber
from rollcluster.cache.server.requests import Requests, RequestsState
from rollcluster.cache.server.sharing import Fleet, SharedStores
from rollcluster.cache.server.stores import Stores, StoresState
from rollcluster.cache.server.table import revoke
from rollcluster.cache.state import CacheChange
from rollcluster.cache.stats import CacheStats, StoreStats
from rollcluster.common.descriptors import memory_file
from rollcluster.settings import Settings
from rollcluster.wire import cache as wire
from rollcluster.wire.base import Message, encode
from rollcluster.wire.peer import Peer

LAYOUT = wire.PROTOCOL
_RESTART_PATIENCE = 60


class CacheHandover(msgspec.Struct):
    stores: StoresState
    requests: RequestsState
    subscribers: dict[int, Subscriber]

    def fds(self) -> list[int]:
        table, file, requests = self.stores.table, self.stores.file, self.requests
        fds = [table.versions_fd, table.data_fd, *(requests.queue or ()), *requests.writers.fds()]
        return fds + (file.fds() if file else [])


class CacheServer:
    def __init__(
        self, settings: Settings, inherited: Sequence[int] = (), last_file: str | None = None
    ) -> None:
        """`inherited` is from the last master's `handing_over`, and `last_file` was its file.

        It stays fit for another try until `commit`. Raises ConfigError.
        """
        self._settings = settings
        self._inherited = inherited
        self._last_file = last_file
        self._is_dump = bool(inherited) and Log(inherited[0]).has_header()
        if inherited and not self._is_dump:
            text = os.pread(inherited[0], os.fstat(inherited[0]).st_size, 0)
            handover = msgspec.msgpack.decode(text, type=CacheHandover)
            self._stores = Stores(handover.stores)
            self._requests = Requests(self._stores, handover.requests)
            self._stores.relay.adopt(handover.subscribers, self._requests.writers.by_id)
        else:
            self._stores = Stores.create(settings)
            if inherited:
                self._stores.load(Log(inherited[0]), "what the last master left of the cache")
            elif settings.cache_file:
                self._stores.load_file(settings.cache_file)
            self._requests = Requests(self._stores, RequestsState())
        self._last_generations = self._stores.generations()
        self._shared: SharedStores | None = None
        self.handlers: dict[type[Message], Callable[[Peer, Any, int], None]] = {
            wire.Join: self._requests.join
        }

    def commit(self) -> None:
        """Begin to serve."""
        if self._inherited:
            os.close(self._inherited[0])
            if self._is_dump:
                # Until now, processes could go on reading the last master's memory.
                revoke(versions_fd=self._inherited[1])
            self._stores.go_on_with_file(self._settings.cache_file, self._last_file)
        self._stores.begin()
        self._requests.open()

    def tick(self) -> None:
        if not self._requests.is_open:
            return
        self._end_last_generations()
        self._stores.table.give_memory_back()
        self._expire()
        if self._stores.file:
            self._stores.file.tick()

    def stats(self) -> CacheStats:
        limits = self._shared.limits if self._shared else {}
        stores = {
            name: StoreStats(
                entries=store.count,
                size=store.size,
                max_size=limits.get(name) if self._stores.is_shared(name) else store.max_size,
                evicted=store.evicted,
                expired=store.expired,
            )
            for name, store in self._stores.state.stores.items()
            if not name.startswith(wire.INTERNAL)
        }
        return CacheStats(
            entries=sum(store.entries for store in stores.values()),
            size=sum(store.size for store in stores.values()),
            max_size=self._stores.state.max_size,
            stores=stores,
        )

    def put(self, store: str, key: wire.Key, value: wire.Value) -> None:
        """Save to a local store of the master's own, whatever the limits."""
        self._stores.make_own(store)
        self._stores.state.impose(CacheChange(store, key, value, os.getpid()))
        self._requests.take_soon()

    def release_took_over(self, generation: int, settings: Settings) -> None:
        self._stores.take_over(generation, settings)
        self._requests.take_soon()

    def release_ended(self, generation: int) -> None:
        """It was refused, or its last worker has gone. Saying so again does no harm."""
        self._stores.end(generation)
        self._requests.take_soon()

    def share(self, fleet: Fleet) -> SharedStores:
        """Leave published messages, and the writes of all but local stores, to a fleet."""
        self._shared = self._requests.share(fleet)
        return self._shared

    @contextmanager
    def handing_over(self, layout: int) -> Iterator[list[int]]:
        """Descriptors for the next master, which has that layout. The body must not await.

        If the body does not replace this master, the cache serves on.
        """
        stores, fd = self._stores, memory_file("rollcluster-cache-handover")
        try:
            stores.ask_for_patience(_RESTART_PATIENCE)
            if layout != LAYOUT:
                stores.void_credit()  # the queue ends with us, so every write must be answered
            self._requests.catch_up()
            if layout == LAYOUT:
                state = CacheHandover(
                    stores.hand_over(), self._requests.hand_over(), stores.relay.hand_over()
                )
                with open(fd, "wb", closefd=False) as file:
                    file.write(encode(state))
                yield [fd, *state.fds()]
            else:
                stores.dump(Log(fd))
                yield [fd, stores.table.versions_fd]
        finally:
            os.close(fd)
            stores.ask_for_patience(stores.timeout)

    def close(self) -> None:
        if self._requests.is_open:
            self._requests.close()
            self._stores.close_file()
            revoke(self._stores.table.versions_fd)
            self._requests.writers.disconnect_all()

    def _end_last_generations(self) -> None:
        """This master may never have heard of the last one's, so nobody else would."""
        if self._last_generations:
            living = {writer.generation for writer in self._requests.writers.by_id.values()}
            for generation in self._last_generations - living - {self._stores.latest}:
                self._last_generations.remove(generation)
                self.release_ended(generation)

    def _expire(self) -> None:
        if self._requests.is_open and self._stores.state.expire(time.monotonic()):
            asyncio.get_running_loop().call_soon(self._expire)
        self._requests.take()
