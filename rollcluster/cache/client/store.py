"""A named store: the methods that users call."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar, overload

from rollcluster.cache.client.codec import (
    MISSING,
    Id,
    Lifetime,
    to_data,
    to_expiry,
    to_id,
    to_key,
    to_value,
)
from rollcluster.cache.client.listeners import Callback, Listener, listeners
from rollcluster.cache.client.locks import awith_lock, new_claim, still_computing, with_lock
from rollcluster.cache.client.process import process_cache
from rollcluster.cache.client.reader import Found
from rollcluster.errors import CacheValueError
from rollcluster.wire import cache as wire
from rollcluster.wire.cache import Entry, Key

T = TypeVar("T")
C = TypeVar("C", bound=Callback)


class Store:
    """A dict that all workers share. Safe to use from any thread.

    Every method may raise CacheUnavailable, and those that store may raise CacheFull or
    CacheValueError. Lifetimes are seconds or a timedelta.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"cache_sync.store({self.name!r})"

    def get(self, id: Id, default: Any = None) -> Any:
        """Return a copy of the value, never older than a write that has returned."""
        key = _key_to_read(id)
        return to_data(process_cache.find(self.name, key).live_value(), key, default)

    def save(self, id: Id, data: T, ttl: Lifetime = None) -> T:
        """Store a copy of `data` for every worker, and return `data`."""
        process_cache.link.ask(wire.SaveBroadcast(self.name, to_key(id), _entry(data, ttl)))
        return data

    def delete(self, id: Id) -> None:
        """Remove the entry, if there is one."""
        process_cache.link.ask(wire.DeleteBroadcast(self.name, to_key(id)))

    def add(self, id: Id, data: Any, ttl: Lifetime = None) -> bool:
        """Atomically store `data` unless the id is taken, and say whether it was stored."""
        key, entry = to_key(id), _entry(data, ttl)
        swap = self._add(key, entry, process_cache.find(self.name, key))
        return bool(swap and process_cache.link.ask(swap))

    def incr(self, id: Id, by: int = 1, ttl: Lifetime = None) -> int:
        """Atomically add to a counter that starts at 0. `ttl` counts from its creation."""
        count: int = process_cache.link.ask(self._incr(id, by, ttl))
        return count

    def update(
        self, id: Id, fn: Callable[[Any], T], default: Any = None, ttl: Lifetime = None
    ) -> T:
        """Atomically replace the value with `fn(value)`, and return the result.

        `fn` gets `default` if there is no entry, and runs again if another writer came first.
        The entry keeps its lifetime unless `ttl` is given.
        """
        update = _Update(self.name, id, default, ttl)

        def compare_and_swap() -> T:
            while True:
                result = fn(update.start_from(process_cache.find(self.name, update.key)))
                if process_cache.link.ask(update.swap_for(result)):
                    return result

        # Rivals take turns, or a slow one could be beaten for ever. A plain save can still win.
        return with_lock(update.claim, compare_and_swap)

    def pop(self, id: Id, default: Any = None) -> Any:
        """Atomically remove the entry and return its value."""
        key = to_key(id)
        return to_data(process_cache.link.ask(wire.Pop(self.name, key)), key, default)

    def touch(self, id: Id, ttl: Lifetime) -> bool:
        """Give the entry a new lifetime, and say whether there was one."""
        return bool(process_cache.link.ask(wire.Touch(self.name, to_key(id), to_expiry(ttl))))

    def ttl(self, id: Id) -> float | None:
        """The seconds that the entry has left: `math.inf` with no lifetime, None with no entry."""
        return _time_left(process_cache.find(self.name, _key_to_read(id)))

    def clear(self) -> None:
        """Remove all entries of this store."""
        process_cache.link.ask(wire.Clear(self.name))

    def items(self) -> list[tuple[Id, Any]]:
        """All ids, with copies of their values."""
        entries = process_cache.entries(self.name, with_values=True)
        loaded = [(to_id(key), to_data(value, key)) for key, value in entries.items()]
        return [(id, data) for id, data in loaded if data is not MISSING]

    def keys(self) -> list[Id]:
        """All ids."""
        return list(map(to_id, process_cache.entries(self.name, with_values=False)))

    def __len__(self) -> int:
        count: int | None = process_cache.link.ask(wire.Count(self.name))
        return len(self.keys()) if count is None else count

    def __bool__(self) -> bool:
        return True  # `store or fallback` must not pick the fallback for an empty store

    def __contains__(self, id: Id) -> bool:
        return self.ttl(id) is not None

    @overload
    def on_change(self, listener: C, *, existing: bool = False) -> C: ...
    @overload
    def on_change(self, *, existing: bool = False) -> Callable[[C], C]: ...
    def on_change(
        self, listener: C | None = None, *, existing: bool = False
    ) -> C | Callable[[C], C]:
        """Call `listener(change)` for each change, in the same order in every worker.

        With `existing`, it first hears a save for each entry that is already there.
        """

        def register(callback: C) -> C:
            listeners.add(Listener(self.name, callback, existing))
            return callback

        return register if listener is None else register(listener)

    async def aget(self, id: Id, default: Any = None) -> Any:
        """Like `get`, but it waits on the event loop."""
        key = _key_to_read(id)
        return to_data((await process_cache.afind(self.name, key)).live_value(), key, default)

    async def asave(self, id: Id, data: T, ttl: Lifetime = None) -> T:
        """Like `save`, but it waits on the event loop."""
        await process_cache.link.aask(wire.SaveBroadcast(self.name, to_key(id), _entry(data, ttl)))
        return data

    async def adelete(self, id: Id) -> None:
        """Like `delete`, but it waits on the event loop."""
        await process_cache.link.aask(wire.DeleteBroadcast(self.name, to_key(id)))

    async def aadd(self, id: Id, data: Any, ttl: Lifetime = None) -> bool:
        """Like `add`, but it waits on the event loop."""
        key, entry = to_key(id), _entry(data, ttl)
        swap = self._add(key, entry, await process_cache.afind(self.name, key))
        return bool(swap and await process_cache.link.aask(swap))

    async def aincr(self, id: Id, by: int = 1, ttl: Lifetime = None) -> int:
        """Like `incr`, but it waits on the event loop."""
        count: int = await process_cache.link.aask(self._incr(id, by, ttl))
        return count

    async def aupdate(
        self, id: Id, fn: Callable[[Any], T], default: Any = None, ttl: Lifetime = None
    ) -> T:
        """Like `update`, but it waits on the event loop, and `fn` runs in a thread."""
        update = _Update(self.name, id, default, ttl)

        async def compare_and_swap() -> T:
            while True:
                data = update.start_from(await process_cache.afind(self.name, update.key))
                result = await process_cache.run_in_thread(fn, data)
                if await process_cache.link.aask(update.swap_for(result)):
                    return result

        return await awith_lock(update.claim, compare_and_swap)

    async def apop(self, id: Id, default: Any = None) -> Any:
        """Like `pop`, but it waits on the event loop."""
        key = to_key(id)
        return to_data(await process_cache.link.aask(wire.Pop(self.name, key)), key, default)

    async def atouch(self, id: Id, ttl: Lifetime) -> bool:
        """Like `touch`, but it waits on the event loop."""
        return bool(
            await process_cache.link.aask(wire.Touch(self.name, to_key(id), to_expiry(ttl)))
        )

    async def attl(self, id: Id) -> float | None:
        """Like `ttl`, but it waits on the event loop."""
        return _time_left(await process_cache.afind(self.name, _key_to_read(id)))

    async def aclear(self) -> None:
        """Like `clear`, but it waits on the event loop."""
        await process_cache.link.aask(wire.Clear(self.name))

    def _add(self, key: Key, entry: Entry, found: Found) -> wire.Swap | None:
        """None if the id is taken. A value that cannot be loaded counts as missing."""
        old = _live(found)
        if old and to_data(old.value, key) is not MISSING:
            return None
        return wire.Swap(self.name, key, old, entry)

    def _incr(self, id: Id, by: int, ttl: Lifetime) -> wire.Incr:
        if type(by) is not int or by not in wire.INT_RANGE:
            raise CacheValueError(f"by cannot be {by!r}; give an integer, or use update()")
        return wire.Incr(self.name, to_key(id), by, to_expiry(ttl))


class _Update:
    """The attempts of one `update`."""

    def __init__(self, store: str, id: Id, default: Any, ttl: Lifetime) -> None:
        self.key = to_key(id)
        self._timeout = process_cache.timeout
        self.claim = new_claim(f"{to_id(self.key)!r} in store {store!r}", self._timeout)
        # The swap keeps an update atomic, so a holder that hangs may lose the lock. At 0.4, those
        # who wait behind two such holders still get their turn in time.
        self.claim.lapse = 0.4 * self._timeout
        self._store = store
        self._blank = to_value(default)
        self._ttl = ttl
        self._old: Entry | None = None
        self._deadline: float | None = None

    def start_from(self, found: Found) -> Any:
        if self._deadline and time.monotonic() > self._deadline:
            raise still_computing(self.claim.name)
        self._deadline = self._deadline or time.monotonic() + self._timeout
        self._old = _live(found)
        data = to_data(self._old.value, self.key) if self._old else MISSING
        return to_data(self._blank, self.key) if data is MISSING else data

    def swap_for(self, result: Any) -> wire.Swap:
        kept = self._old.expires if self._old else 0.0
        entry = Entry(to_value(result), to_expiry(self._ttl) or kept)
        return wire.Swap(self._store, self.key, self._old, entry)


def _key_to_read(id: Id) -> Key:
    """An id past the limits is no error here, only a miss."""
    return id if type(id) is str or type(id) is int else to_key(id)


def _entry(data: Any, ttl: Lifetime) -> Entry:
    return Entry(to_value(data), to_expiry(ttl))


def _live(found: Found) -> Entry | None:
    value = found.live_value()
    return None if value is None else Entry(value, found.expires)


def _time_left(found: Found) -> float | None:
    left = found.expires - time.monotonic() if found.expires else math.inf
    return None if found.value is None or left <= 0 else left
