"""What each store holds, which writes fit, and which store must evict. No I/O.

A fleet's log is read by these rules too. Changing one changes what a stored log means, and so
needs a new format.
"""

import heapq
from collections.abc import Iterable

import msgspec

from rollcluster.errors import CacheFull


class StoreUsage(msgspec.Struct, eq=False, gc=False):
    """One store's contents and limits."""

    name: str
    count: int = 0
    size: int = 0
    reserved: int = 0  # promised to writers as credit
    max_size: int | None = None
    evict: bool = False
    evicted: int = 0
    expired: int = 0

    def must_evict(self, growth: int = 0) -> bool:
        return self.evict and self.max_size is not None and self.size + growth > self.max_size

    @property
    def kept(self) -> int:
        """What no eviction can free."""
        return 0 if self.evict else self.size + self.reserved


class CacheLimits:
    def __init__(self, max_size: int, stores: Iterable[StoreUsage] = ()) -> None:
        self.max_size = max_size
        self.name, self.remedy = "the cache", "raise cache_max_size"  # for a refusal
        self.stores = {store.name: store for store in stores}
        self.size = sum(store.size for store in self.stores.values())
        self.reserved = sum(store.reserved for store in self.stores.values())
        self._evictable = sum(store.size for store in self.stores.values() if store.evict)
        # There may be thousands of stores, so a heap finds the largest. It has outdated sizes too.
        self._by_size: list[tuple[int, str]] = []
        self._resized = set(self.stores.values())  # since the heap was last used

    @property
    def free(self) -> int:
        return self.max_size - self.size - self.reserved

    def store(self, name: str) -> StoreUsage:
        return self.stores.get(name) or self.stores.setdefault(name, StoreUsage(name))

    def set_options(self, store: StoreUsage, max_size: int | None, evict: bool) -> None:
        self._evictable += store.size * (evict - store.evict)
        store.max_size, store.evict = max_size, evict
        self._resized.add(store)

    def add(self, store: StoreUsage, count: int, size: int) -> None:
        store.count += count
        store.size += size
        self.size += size
        if store.evict:
            self._evictable += size
            self._resized.add(store)

    def reserve(self, store: StoreUsage, size: int) -> None:
        """A negative size ends a promise."""
        store.reserved += size
        self.reserved += size

    def room_in(self, store: StoreUsage) -> int:
        """What it can surely take, if it evicts only its own entries."""
        return self.free if store.max_size is None else min(self.free, store.max_size - store.kept)

    def check(self, store: StoreUsage, size: int, old_size: int) -> None:
        """Raise CacheFull unless an entry of that size can take the old one's place."""
        needed = size if store.evict else size - old_size
        if needed <= 0:
            return
        if store.max_size is not None and store.kept + needed > store.max_size:
            raise CacheFull(
                f"{size} more bytes do not fit in store {store.name!r} ({store.size} of "
                f"{store.max_size} used); delete entries, raise its max_size, or let it evict"
            )
        if needed > self.free + self._evictable:
            raise CacheFull(
                f"{size} more bytes do not fit in {self.name} ({self.size} of {self.max_size} "
                f"used); delete entries, give them a ttl, or {self.remedy}"
            )

    def to_evict(self, store: StoreUsage | None, growth: int) -> StoreUsage | None:
        """The store that must lose an entry before this one grows by that much, if any can."""
        if store and store.must_evict(growth):
            return store
        return self._largest() if growth > self.free and self._evictable else None

    def _largest(self) -> StoreUsage:
        """Of those that evict. Of equals, the first by name."""
        if len(self._by_size) > 2 * len(self.stores):
            self._by_size, self._resized = [], set(self.stores.values())
        while self._resized:
            store = self._resized.pop()
            heapq.heappush(self._by_size, (-store.size, store.name))
        while True:
            negated_size, name = self._by_size[0]
            if (store := self.stores[name]).evict and store.size == -negated_size:
                return store
            heapq.heappop(self._by_size)
