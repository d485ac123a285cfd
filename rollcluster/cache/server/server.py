"""The cache, as the master sees it."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from rollcluster.cache import memory
from rollcluster.cache.server.log import Log
from rollcluster.cache.server.requests import Requests
from rollcluster.cache.server.sharing import Fleet, SharedStores
from rollcluster.cache.server.stores import Stores
from rollcluster.cache.server.table import revoke
from rollcluster.cache.stats import CacheStats, StoreStats
from rollcluster.common.descriptors import memory_file
from rollcluster.settings import Settings
from rollcluster.wire import cache as wire
from rollcluster.wire.base import Message
from rollcluster.wire.peer import Peer

LAYOUT = 1  # of the shared memory and of what is handed over with it


class CacheServer:
    def __init__(self, settings: Settings, inherited: Sequence[int] = ()) -> None:
        """`inherited` is what an earlier master's `hand_over` gave. Raises ConfigError."""
        self._stores = stores = Stores(settings)
        if inherited:
            stores.load(Log(inherited[0]), "what the last master left of the cache")
        if settings.cache_file:
            stores.open_file(settings.cache_file, is_to_load=not inherited)
        if inherited:
            os.close(inherited[0])
            revoke(inherited[1])  # up to now nothing has changed, so its readers could go on
        self._requests = Requests(stores)
        self._shared: SharedStores | None = None
        self.handlers: dict[type[Message], Callable[[Peer, Any, int], None]] = {
            wire.Join: self._requests.join
        }

    def tick(self) -> None:
        if self._requests.is_closed:
            return
        self._requests.pass_on_stuck_locks()
        self._stores.table.give_memory_back()
        self._expire()
        if self._stores.file:
            self._stores.file.flush()

    def stats(self) -> CacheStats:
        limits = self._shared.limits if self._shared else {}
        stores = {
            name: StoreStats(
                entries=len(store.entries),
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
        self._stores.state.impose((store, key, value, os.getpid()))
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

    def hand_over(self) -> list[int]:
        """Close, and return descriptors from which the next master takes up every entry.

        Later versions rely on their order: a log of the cache, then a file to `revoke`.
        """
        self._stop()
        self._stores.table.set_word(memory.HANDED_OVER, 1)
        self._requests.disconnect_all()
        fds = [memory_file("rollcluster-cache-log"), self._stores.table.versions_fd]
        self._stores.dump(Log(fds[0]))
        for fd in fds:
            os.set_inheritable(fd, True)
        return fds

    def close(self) -> None:
        if not self._requests.is_closed:
            self._stop()
            revoke(self._stores.table.versions_fd)
            self._requests.disconnect_all()

    def _stop(self) -> None:
        self._requests.close()
        self._stores.close_file()

    def _expire(self) -> None:
        if self._stores.state.expire(time.monotonic()):
            asyncio.get_running_loop().call_soon(self._expire)
        self._requests.take()
