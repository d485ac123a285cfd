"""The rules for changing entries: limits, eviction, expiry. No I/O, no clock.

No call does more than a few milliseconds of work. One that leaves some says so.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from rollcluster.errors import CacheFull, CacheValueError
from rollcluster.wire import cache as wire
from rollcluster.wire.cache import Entry, Key, cost, entry_of, live, parts_of, value_of

H = TypeVar("H")

_REMOVALS_PER_CALL = 500
_MAX_TOLD_KEYS = 20_000  # of a clear; past that, listeners are told that they have missed changes


class NotYet(Exception):
    """Room is being made for the write. Try it again."""


class CacheChange(msgspec.Struct, gc=False):
    """Without an entry it deletes the key, and without a key it clears the store."""

    store: str
    key: Key | None = None
    entry: Entry | None = None
    pid: int = 0  # the writer's


class Table(Protocol[H]):
    """Holds the entries, and knows each by a handle, which is good until the next change.

    A store's entries stand in a line. To renew one is to send it to the back.
    """

    version: int  # it rises with each change

    def find(self, store: str, key: Key) -> H | None: ...
    def scan(self, store: str) -> Iterator[H]:
        """Each entry that stays, at least once, whatever changes between the steps."""

    def key(self, handle: H) -> Key: ...
    def read(self, handle: H) -> Entry: ...
    def look_up(self, handle: H) -> tuple[wire.Value, float, int]:
        """Its value, expiry and version, for a process. This counts as a read."""

    def size_and_expiry(self, handle: H) -> tuple[int, float]: ...
    def write(self, store: str, key: Key, entry: Entry, size: int, renew: bool) -> int:
        """Return the size of the entry that it replaces, or 0."""

    def set_expiry(self, store: str, handle: H, expires: float, renew: bool) -> None: ...
    def remove(self, handle: H) -> int:
        """Return its size."""

    def clear(self, store: str) -> None: ...
    def victim(self, store: str, spared: H | None) -> H:
        """The entry to evict next. There must be one beside `spared`."""

    def sweep(self, now: float) -> Iterator[tuple[str, H] | None]:
        """What expired before this second, with its store, to be removed. None is another step."""

    def count_expired(self, store: str, now: float) -> int | None:
        """After a sweep: those of this second, or None if that would take long."""


class Observer(Protocol):
    def observes(self, store: str) -> bool: ...
    def changed(self, change: CacheChange) -> None:
        """A clear is told while the store still has its keys."""

    def admit(self, size: int) -> None:
        """Raise CacheFull if an entry of that size cannot be kept, or NotYet."""


@dataclass(eq=False)
class Changes:
    """What has changed in a store, for one who reads it in parts."""

    keys: set[Key] = field(default_factory=set)
    was_cleared: bool = False

    def take_clear(self) -> bool:
        was_cleared, self.was_cleared = self.was_cleared, False
        return was_cleared


class StoreState(msgspec.Struct, eq=False, gc=False):
    name: str
    count: int = 0
    size: int = 0
    reserved: int = 0  # promised to writers as credit
    max_size: int | None = None
    evict: bool = False
    evicted: int = 0
    expired: int = 0


class CacheState(Generic[H]):
    def __init__(self, table: Table[H], observer: Observer, max_size: int, pid: int) -> None:
        self.table = table
        self.max_size = max_size
        self.size = 0
        self.reserved = 0
        self.stores: dict[str, StoreState] = {}
        self._observer = observer
        self._pid = pid  # named as the writer of evictions and expiries
        self._evictable = 0  # the size of all stores that evict
        self._overfull: set[StoreState] = set()  # since their limits were lowered
        # A full cache evicts from its largest stores, until each has shrunk to `_level` bytes.
        self._largest: list[StoreState] = []
        self._level = 0
        self._evictions = itertools.count()
        self._changes: dict[Changes, str] = {}

    def adopt(self, stores: list[StoreState]) -> None:
        """Take up those of an earlier state, on the same table."""
        self.stores = {store.name: store for store in stores}
        self.size = sum(store.size for store in stores)
        self.reserved = sum(store.reserved for store in stores)
        self._evictable = sum(store.size for store in stores if store.evict)
        self._overfull = set(filter(_is_overfull, stores))

    @property
    def free(self) -> int:
        return self.max_size - self.size - self.reserved

    def store(self, name: str) -> StoreState:
        return self.stores.get(name) or self.stores.setdefault(name, StoreState(name))

    # Reading

    def get(self, store: str, key: Key) -> Entry | None:
        handle = self.table.find(store, key)
        return None if handle is None else self.table.read(handle)

    def keys(self, store: str) -> Iterator[Key]:
        """As `Table.scan` meets them."""
        return map(self.table.key, self.table.scan(store))

    def entries(self, store: str) -> Iterator[tuple[Key, Entry]]:
        """As `Table.scan` meets them, with those that have expired and are not yet removed."""
        return ((self.table.key(each), self.table.read(each)) for each in self.table.scan(store))

    def count(self, store: str) -> int:
        """With those that have expired and are not yet removed."""
        return self.stores[store].count if store in self.stores else 0

    def query(self, query: wire.Query, now: float) -> Any:
        if type(query) is wire.Get:
            handle = self.table.find(query.store, query.key)
            return (None, 0, 0) if handle is None else self.table.look_up(handle)
        expired = None if self.expire(now) else self.table.count_expired(query.store, now)
        return None if expired is None else self.count(query.store) - expired

    @contextmanager
    def noting_changes(self, store: str) -> Iterator[Changes]:
        changes = Changes()
        self._changes[changes] = store
        try:
            yield changes
        finally:
            del self._changes[changes]

    def event_of(self, change: CacheChange) -> wire.Changed | wire.Cleared | None:
        """What listeners hear of it. None for a clear of too many keys to name."""
        store, key, pid = change.store, change.key, change.pid
        if key is not None:
            return wire.Changed(store, key, value_of(change.entry), pid)
        if self.count(store) > _MAX_TOLD_KEYS:
            return None
        return wire.Cleared(store, list(self.keys(store)), pid)

    # Writing

    def decide(self, write: wire.Write, pid: int, now: float) -> Any:
        """Make the write and return its result, or else raise a CacheError or NotYet."""
        if type(write) is wire.Touch:
            return self._touch(write, pid, now)
        result, change = self.resolve(write, pid, now)
        if change is None:
            return result
        key, entry = change.key, change.entry
        if key is None or entry is None:
            self.impose(change)
        else:
            store, size = self.store(change.store), cost(key, entry)
            self._observer.admit(size)
            if size > self.free or size > _room_in(store):
                self._make_room(store, key, size, now)
            self.put(store, key, entry, size, pid)
        return result

    def resolve(self, write: wire.Write, pid: int, now: float) -> tuple[Any, CacheChange | None]:
        """The result that a write would have, and the change that it would make."""
        if type(write) is wire.SaveBroadcast:
            return None, CacheChange(write.store, write.key, write.entry, pid)
        if type(write) is wire.DeleteBroadcast:
            return None, CacheChange(write.store, write.key, pid=pid)
        if type(write) is wire.Clear:
            return None, CacheChange(write.store, pid=pid)
        entry = self.get(write.store, write.key)
        value = live(entry, now)
        if type(write) is wire.Incr:
            expires = write.expires if entry is None or value is None else parts_of(entry)[1]
            count = _sum(write, 0 if value is None else value)
            return count, CacheChange(write.store, write.key, entry_of(count, expires), pid)
        if type(write) is wire.Pop:
            return value, CacheChange(write.store, write.key, pid=pid)
        if type(write) is wire.Touch:
            if value is None:
                return False, None
            return True, CacheChange(write.store, write.key, entry_of(value, write.expires), pid)
        if write.expected != (None if value is None else entry):
            return False, None
        return True, CacheChange(write.store, write.key, write.entry, pid)

    def impose(self, change: CacheChange, evicted: bool = False) -> None:
        """Make a change that can no longer be refused."""
        store, key, entry, pid = self.store(change.store), change.key, change.entry, change.pid
        if key is None:
            self._clear(store, pid)
        elif entry is not None:
            self.put(store, key, entry, cost(key, entry), pid)
        elif (handle := self.table.find(store.name, key)) is not None:
            store.evicted += evicted
            self._delete(store, handle, pid)

    def put(self, store: StoreState, key: Key, entry: Entry, size: int, pid: int) -> None:
        """Store an entry for which the cache has room."""
        if store.evict and size > _room_in(store):
            for _ in self._evictions_for(store, key, size):
                pass
        old_size = self.table.write(store.name, key, entry, size, store.evict)
        if size != old_size:
            self._account(store, not old_size, size - old_size)
        self._tell(CacheChange(store.name, key, entry, pid))

    def _touch(self, touch: wire.Touch, pid: int, now: float) -> bool:
        """Unlike a save, it costs the same for a value of any size."""
        if (handle := self.table.find(touch.store, touch.key)) is None:
            return False
        store, (size, expires) = self.stores[touch.store], self.table.size_and_expiry(handle)
        if 0 < expires <= now:
            return False
        self._observer.admit(size)
        self.table.set_expiry(store.name, handle, touch.expires or 0.0, store.evict)
        if self._changes or self._observer.observes(store.name):
            self._tell(CacheChange(store.name, touch.key, self.table.read(handle), pid))
        return True

    def _clear(self, store: StoreState, pid: int) -> None:
        self._tell(CacheChange(store.name, pid=pid))
        self.table.clear(store.name)
        self._account(store, -store.count, -store.size)

    def _delete(self, store: StoreState, handle: H, pid: int) -> None:
        key = self.table.key(handle)
        self._account(store, -1, -self.table.remove(handle))
        self._tell(CacheChange(store.name, key, pid=pid))

    def _account(self, store: StoreState, count: int, size: int) -> None:
        store.count += count
        store.size += size
        self.size += size
        if store.evict:
            self._evictable += size

    def _tell(self, change: CacheChange) -> None:
        self._observer.changed(change)
        if not self._changes:
            return
        for changes in (each for each, store in self._changes.items() if store == change.store):
            if change.key is None:
                changes.keys, changes.was_cleared = set(), True
            else:
                changes.keys.add(change.key)

    # Limits

    def limit(self, name: str, max_size: int | None, evict: bool) -> None:
        """`shrink` then evicts what is too much."""
        store = self.store(name)
        self._evictable += store.size * (evict - store.evict)
        store.max_size, store.evict = max_size, evict
        if _is_overfull(store):
            self._overfull.add(store)

    def shrink(self) -> bool:
        """Evict some of what is over a limit, and may be evicted. Say whether there is more."""
        if not self._overfull and self.size <= self.max_size:
            return False
        for _ in range(_REMOVALS_PER_CALL):
            if self._overfull:
                if _is_overfull(store := self._overfull.pop()):
                    self._evict(store)
                    self._overfull.add(store)
            elif self.size > self.max_size and self._evictable:
                self._evict_from_largest()
            else:
                return False
        return True

    def room_for_credit(self, name: str) -> int:
        """The most that one more writer may be promised."""
        store, room = self.store(name), self.free
        if store.max_size is not None:
            room = min(room, store.max_size if store.evict else _room_in(store))
        return max(room, 0) // 64

    def reserve(self, store: StoreState, size: int) -> None:
        """A negative size ends a promise."""
        store.reserved += size
        self.reserved += size

    def _make_room(self, store: StoreState, key: Key, size: int, now: float) -> None:
        """Expire and evict as far as is needed and allowed, or raise CacheFull or NotYet."""

        def growth() -> int:
            old = self.table.find(store.name, key)
            return size if old is None else size - self.table.size_and_expiry(old)[0]

        def overfills_store() -> bool:
            if store.evict:
                return store.max_size is not None and size > store.max_size
            return growth() > _room_in(store)

        def overfills_cache() -> bool:
            return size > self.free and growth() > max(self.free, 0)

        def evictions() -> Iterator[None]:
            if store.evict:
                yield from self._evictions_for(store, key, size)
            while overfills_cache():
                needed = size if store.evict else growth()
                if needed > self.free + self._evictable:
                    raise CacheFull(
                        f"{size} more bytes do not fit in the cache ({self.size} of "
                        f"{self.max_size} used); delete entries, give them a ttl, or raise "
                        "cache_max_size"
                    )
                self._evict_from_largest()
                yield

        is_too_much = overfills_store() or overfills_cache()
        if is_too_much and self.expire(now) and (overfills_store() or overfills_cache()):
            raise NotYet
        if overfills_store():
            raise CacheFull(
                f"{size} more bytes do not fit in store {store.name!r} ({store.size} of "
                f"{store.max_size} used); delete entries, raise its max_size, or let it evict"
            )
        for _ in itertools.islice(evictions(), _REMOVALS_PER_CALL, None):
            raise NotYet

    def _evictions_for(self, store: StoreState, key: Key, size: int) -> Iterator[None]:
        """Each step evicts another entry, until this one adds nothing past the store's limit."""
        if store.max_size is None:
            return
        old = self.table.find(store.name, key)
        growth = size if old is None else size - self.table.size_and_expiry(old)[0]
        goal = max(store.max_size, store.size) - growth
        while store.size > goal and store.count > (old is not None):
            self._evict(store, old)
            yield

    def _evict_from_largest(self) -> None:
        """Some store must have an entry to evict."""
        largest = self._largest
        if next(self._evictions) % _REMOVALS_PER_CALL == 0:  # other stores may have grown larger
            largest.clear()
        while largest and not (largest[-1].evict and largest[-1].size > self._level):
            largest.pop()
        if not largest:  # seldom, since there may be many stores to look through
            evicting = [store for store in self.stores.values() if store.evict]
            self._level = max(store.size for store in evicting) * 15 // 16
            largest += (store for store in evicting if store.size > self._level)
        self._evict(largest[-1])

    def _evict(self, store: StoreState, spared: H | None = None) -> None:
        store.evicted += 1
        self._delete(store, self.table.victim(store.name, spared), self._pid)

    # Lifetimes

    def expire(self, now: float) -> bool:
        """Delete some of the entries that expired before this second. Say whether more remain."""
        for steps, expired in enumerate(self.table.sweep(now), 1):
            if expired:
                name, handle = expired
                self.stores[name].expired += 1
                self._delete(self.stores[name], handle, self._pid)
            if steps == _REMOVALS_PER_CALL:
                return True
        return False


def _room_in(store: StoreState) -> int:
    """What it can take without evicting."""
    if store.max_size is None:
        return wire.INT_RANGE.stop
    return max(store.max_size - store.size - (0 if store.evict else store.reserved), 0)


def _is_overfull(store: StoreState) -> bool:
    return store.evict and store.max_size is not None and store.size > store.max_size


def _sum(incr: wire.Incr, value: wire.Value) -> int:
    if not isinstance(value, int) or value + incr.by not in wire.INT_RANGE:
        raise CacheValueError(
            f"cannot incr {incr.key!r}: its value and the result must be 64-bit integers; "
            "use update() for others"
        )
    return value + incr.by
