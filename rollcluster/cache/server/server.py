"""The cache, as the master sees it.

A restart hands over the shared memory, the queue and every connection as they are, so the cache's
processes notice only a pause. A master of another `LAYOUT` gets a dump of the entries instead, in
the format of the cache file, and a file to `revoke`. All versions can read that.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from rollcluster.cache.server.log import Log
from rollcluster.cache.server.requests import Requests, RequestsState
from rollcluster.cache.server.stores import Stores, StoresState
from rollcluster.cache.server.table import revoke
from rollcluster.cache.state import CacheChange
from rollcluster.cache.stats import CacheStats, StoreStats
from rollcluster.common.descriptors import memory_file
from rollcluster.settings import Settings
from rollcluster.wire import cache as wire
from rollcluster.wire.base import Message
from rollcluster.wire.peer import Peer, PeerState

LAYOUT = wire.PROTOCOL
_RESTART_PATIENCE = 60


class CacheHandover(msgspec.Struct):
    stores: StoresState
    requests: RequestsState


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
        last = CacheHandover(StoresState(settings.cache_max_size), RequestsState())
        if inherited and not self._is_dump:
            text = os.pread(inherited[0], os.fstat(inherited[0]).st_size, 0)
            last = msgspec.msgpack.decode(text, type=CacheHandover, dec_hook=_adopt_peer)
        self.stores = Stores(last.stores)
        if not last.stores.table:
            self.stores.timeout = settings.cache_timeout
        if self._is_dump:
            self.stores.load(Log(inherited[0]), "what the last master left of the cache")
        elif settings.cache_file and not inherited:
            self.stores.load_file(settings.cache_file)
        self._requests = Requests(self.stores, last.requests)
        self._last_releases = self.stores.declarations.releases()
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
            self.stores.go_on_with_file(self._settings.cache_file, self._last_file)
        self.stores.begin()
        self._requests.open()

    def tick(self) -> None:
        if self._requests.is_open:
            self._end_last_releases()
            self._requests.tick()
            if self.stores.file:
                self.stores.file.tick()

    def stats(self) -> CacheStats:
        fleet, state, is_shared = self.stores.fleet, self.stores.state, self.stores.is_shared
        stores = {
            name: StoreStats(
                entries=store.count,
                size=store.size,
                max_size=fleet.max_size_of(name) if fleet and is_shared(name) else store.max_size,
                evicted=store.evicted,
                expired=store.expired,
            )
            for name, store in state.stores.items()
            if not name.startswith(wire.INTERNAL)
        }
        return CacheStats(
            entries=sum(store.entries for store in stores.values()),
            size=sum(store.size for store in stores.values()),
            max_size=state.limits.max_size,
            stores=stores,
        )

    def put(self, store: str, key: wire.Key, value: wire.Value) -> None:
        """Save to the master's own store, whatever the limits."""
        self.impose(CacheChange(store, key, wire.Entry(value), os.getpid()))

    def impose(self, change: CacheChange) -> None:
        self.stores.state.impose(change)
        self._requests.take_soon()

    def mark_loaded(self) -> None:
        """The stores that a fleet shares now hold all that its log does."""
        self.stores.is_loading = False
        self.stores.relay.report_gap_in_topics()
        self._requests.take_soon()

    def release_took_over(self, generation: int, settings: Settings) -> None:
        self.stores.take_over(generation, settings)
        self._requests.take_soon()

    def release_ended(self, generation: int) -> None:
        """It was refused, or its last worker has gone. Saying so again does no harm."""
        self.stores.end(generation)
        self._requests.take_soon()

    @contextmanager
    def handing_over(self, layout: int) -> Iterator[list[int]]:
        """Descriptors for the next master, which has that layout. The body must not await.

        If the body does not replace this master, the cache serves on.
        """
        stores, fd = self.stores, memory_file("rollcluster-cache-handover")
        try:
            stores.ask_for_patience(_RESTART_PATIENCE)
            if layout != LAYOUT:
                stores.void_credit()  # the queue ends with us, so every write must be answered
            self._requests.catch_up()
            if layout == LAYOUT:
                yield [fd, *self._write_state(fd)]
            else:
                stores.dump(Log(fd))
                yield [fd, stores.table.versions_fd]
        finally:
            os.close(fd)
            stores.ask_for_patience(stores.timeout)

    def close(self) -> None:
        if self._requests.is_open:
            self._requests.close()
            self.stores.close_file()
            revoke(self.stores.table.versions_fd)
            for writer in self._requests.writers.by_id.values():
                writer.peer.close()

    def _write_state(self, fd: int) -> list[int]:
        """Return the descriptors that it names."""
        stores, requests = self.stores.hand_over(), self._requests.hand_over()
        data = msgspec.msgpack.encode(CacheHandover(stores, requests), enc_hook=Peer.hand_over)
        with open(fd, "wb", closefd=False) as file:
            file.write(data)
        return [
            self.stores.table.versions_fd,
            self.stores.table.data_fd,
            *(stores.file.fds() if stores.file else ()),
            *(requests.queue or ()),
            *(writer.peer.channel.fileno() for writer in requests.writers.values()),
        ]

    def _end_last_releases(self) -> None:
        """This master may never have heard of the last one's, so nobody else would."""
        if self._last_releases:
            living = {writer.generation for writer in self._requests.writers.by_id.values()}
            for generation in self._last_releases - living - {self.stores.declarations.latest}:
                self._last_releases.remove(generation)
                self.release_ended(generation)


def _adopt_peer(_: type, state: object) -> Peer:
    return Peer.adopt(msgspec.convert(state, PeerState), wire.to_writer)
