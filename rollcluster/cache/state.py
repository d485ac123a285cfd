"""The rules for changing entries: atomic operations, eviction, expiry. No I/O, no clock.

No call does more than a few milliseconds of work. One that leaves some says so.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import msgspec

from rollcluster.cache.limits import CacheLimits, StoreUsage
from rollcluster.errors import CacheValueError
from rollcluster.wire import cache as wire
from rollcluster.wire.cache import Entry, Key, cost

_REMOVALS_PER_CALL = 500
_MAX_TOLD_KEYS = 20_000  # of a clear; past that, listeners are told that they have missed changes


class NotYet(Exception):
    """Try the write again. The text says what it waits for, and what to do if that takes long."""


class CacheChange(msgspec.Struct, gc=False):
    """Without an entry it deletes the key, and without a key it clears the store."""

    store: str
    key: Key | None = None
    entry: Entry | None = None
    pid: int = 0  # the writer's
    is_eviction: bool = False


class Table(Protocol):
    """Holds the entries, also those that have expired and are not yet removed."""

    version: int  # it rises with each change

    def get(self, store: str, key: Key) -> Entry | None: ...
    def look_up(self, store: str, key: Key) -> tuple[Entry | None, int]:
        """The entry and its version, for a process. This counts as a read."""

    def size_of(self, store: str, key: Key) -> int:
        """0 if there is no entry."""

    def scan(self, store: str, with_values: bool) -> Iterator[tuple[Key, Entry]]:
        """Each entry that stays, at least once, whatever changes between the steps."""

    def write(self, store: str, key: Key, entry: Entry, size: int, renew: bool) -> int:
        """Return the size that it replaces. A new or renewed entry is the last to be evicted."""

    def remove(self, store: str, key: Key) -> int:
        """Return the size that it frees."""

    def clear(self, store: str) -> None: ...
    def victim(self, store: str) -> Key:
        """The entry to evict next. The store must have one."""

    def sweep(self, now: float) -> Iterator[tuple[str, Key] | None]:
        """What expired before this second, to be removed. None is a step that found nothing."""

    def count_expired(self, store: str, now: float) -> int | None:
        """After a sweep: those of this second, or None if that would take long."""


class Observer(Protocol):
    def changed(self, change: CacheChange) -> None:
        """A clear is told while the store still has its keys."""

    def admit(self, size: int) -> None:
        """Raise CacheFull if an entry of that size cannot be kept, or NotYet."""


class CacheState:
    def __init__(
        self,
        table: Table,
        observer: Observer,
        max_size: int,
        pid: int,
        stores: Iterable[StoreUsage] = (),
    ) -> None:
        """`stores` is what the table holds already."""
        self.table = table
        self.limits = CacheLimits(max_size, stores)
        self.stores = self.limits.stores
        self._observer = observer
        self._pid = pid  # named as the writer of evictions and expiries
        self._overfull = list(self.stores.values())  # perhaps, since their limits were lowered

    # Reading

    def keys(self, store: str) -> Iterator[Key]:
        return (key for key, _ in self.table.scan(store, with_values=False))

    def entries(self, store: str) -> Iterator[tuple[Key, Entry]]:
        return self.table.scan(store, with_values=True)

    def count(self, store: str) -> int:
        """With those that have expired and are not yet removed."""
        return self.stores[store].count if store in self.stores else 0

    def query(self, query: wire.Query, now: float) -> Any:
        if type(query) is wire.Get:
            entry, version = self.table.look_up(query.store, query.key)
            return (entry.value, entry.expires, version) if entry else (None, 0, 0)
        expired = None if self.expire(now) else self.table.count_expired(query.store, now)
        return None if expired is None else self.count(query.store) - expired

    def event_of(self, change: CacheChange) -> wire.Changed | wire.Cleared | None:
        """What listeners hear of it. None for a clear of too many keys to name."""
        store, key, pid = change.store, change.key, change.pid
        if key is not None:
            return wire.Changed(store, key, change.entry.value if change.entry else None, pid)
        if self.count(store) > _MAX_TOLD_KEYS:
            return None
        return wire.Cleared(store, list(self.keys(store)), pid)

    # Writing

    def decide(self, write: wire.Write, pid: int, now: float) -> Any:
        """Make the write and return its result, or else raise a CacheError or NotYet."""
        result, change = self.resolve(write, pid, now)
        if change and change.key is not None and change.entry:
            store, size = self.limits.store(change.store), cost(change.key, change.entry.value)
            self._observer.admit(size)
            if size > self.limits.room_in(store) or store.must_evict(size):
                self._make_room(store, change.key, size, now)
            self.put(store, change.key, change.entry, size, pid)
        elif change:
            self.impose(change)
        return result

    def resolve(self, write: wire.Write, pid: int, now: float) -> tuple[Any, CacheChange | None]:
        """The result that a write would have, and the change that it would make."""
        if type(write) is wire.SaveBroadcast:
            return None, CacheChange(write.store, write.key, write.entry, pid)
        if type(write) is wire.DeleteBroadcast:
            return None, CacheChange(write.store, write.key, pid=pid)
        if type(write) is wire.Clear:
            return None, CacheChange(write.store, pid=pid)
        old = self.table.get(write.store, write.key)
        if old and old.has_expired(now):
            old = None
        if type(write) is wire.Incr:
            new = _increased(old or Entry(0, write.expires), write)
            return new.value, CacheChange(write.store, write.key, new, pid)
        if type(write) is wire.Pop:
            return old and old.value, CacheChange(write.store, write.key, pid=pid)
        if type(write) is wire.Touch and old:
            new = Entry(old.value, write.expires)
            return True, CacheChange(write.store, write.key, new, pid)
        if type(write) is wire.Swap and write.expected == old:
            return True, CacheChange(write.store, write.key, write.entry, pid)
        return False, None

    def impose(self, change: CacheChange) -> None:
        """Make a change that cannot be refused."""
        store, key, entry = self.limits.store(change.store), change.key, change.entry
        if key is None:
            self._observer.changed(change)
            self.table.clear(store.name)
            self.limits.add(store, -store.count, -store.size)
        elif entry:
            self.put(store, key, entry, cost(key, entry.value), change.pid)
        elif size := self.table.remove(store.name, key):
            store.evicted += change.is_eviction
            self.limits.add(store, -1, -size)
            self._observer.changed(change)

    def put(self, store: StoreUsage, key: Key, entry: Entry, size: int, pid: int) -> None:
        """Store an entry for which the cache has room. A store that evicts keeps to its limit."""
        if store.evict and store.must_evict(size):
            for _ in self._evict_for(store, key, size):
                pass
        old_size = self.table.write(store.name, key, entry, size, store.evict)
        if size != old_size:
            self.limits.add(store, not old_size, size - old_size)
        self._observer.changed(CacheChange(store.name, key, entry, pid))

    # Making room

    def limit(self, name: str, max_size: int | None, evict: bool) -> None:
        """`shrink` then evicts what is too much."""
        store = self.limits.store(name)
        self.limits.set_options(store, max_size, evict)
        self._overfull.append(store)

    def shrink(self) -> bool:
        """Evict some of what is over a limit, and may be evicted. Say whether there is more."""
        limits, overfull = self.limits, self._overfull
        if not overfull and limits.size <= limits.max_size:
            return False
        for _ in range(_REMOVALS_PER_CALL):
            while overfull and not overfull[-1].must_evict():
                overfull.pop()
            if overfull:
                self._evict(overfull[-1])
            elif limits.size > limits.max_size and (largest := limits.to_evict(None, 0)):
                self._evict(largest)
            else:
                return False
        return True

    def expire(self, now: float) -> bool:
        """Delete some of the entries that expired before this second. Say whether more remain."""
        for steps, expired in enumerate(self.table.sweep(now), 1):
            if expired:
                store, key = expired
                self.stores[store].expired += 1
                self.impose(CacheChange(store, key, pid=self._pid))
            if steps == _REMOVALS_PER_CALL:
                return True
        return False

    def _make_room(self, store: StoreUsage, key: Key, size: int, now: float) -> None:
        """Expire and evict as far as is needed and allowed, or raise CacheFull or NotYet."""
        growth = size - self.table.size_of(store.name, key)
        if growth > max(self.limits.room_in(store), 0) and self.expire(now):
            raise NotYet("expired entries to be removed; try again")
        self.limits.check(store, size, self.table.size_of(store.name, key))
        for _ in itertools.islice(self._evict_for(store, key, size), _REMOVALS_PER_CALL, None):
            raise NotYet("other entries to be evicted; try again")

    def _evict_for(self, store: StoreUsage, key: Key, size: int) -> Iterator[None]:
        """Each step evicts another entry. An excess that was there before is left to `shrink`."""
        before = self.limits.size
        while (growth := size - self.table.size_of(store.name, key)) > before - self.limits.size:
            victim = self.limits.to_evict(store, growth)
            if not victim or not victim.count:
                return
            self._evict(victim)
            yield

    def _evict(self, store: StoreUsage) -> None:
        key = self.table.victim(store.name)
        self.impose(CacheChange(store.name, key, pid=self._pid, is_eviction=True))


def _increased(entry: Entry, incr: wire.Incr) -> Entry:
    if not isinstance(entry.value, int) or entry.value + incr.by not in wire.INT_RANGE:
        raise CacheValueError(
            f"cannot incr {incr.key!r}: its value and the result must be 64-bit integers; "
            "use update() for others"
        )
    return Entry(entry.value + incr.by, entry.expires)
