"""The reference copy of the cache and the rules for changing it. No I/O, no clock."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from rollcluster.errors import CacheFull, CacheValueError
from rollcluster.wire.cache import (
    Answer,
    Change,
    Clear,
    Configure,
    DeleteBroadcast,
    Entry,
    Incr,
    Key,
    Request,
    SaveBroadcast,
    Swap,
    cost,
    live,
)

INT_RANGE = range(-(2**63), 2**63)
_EXPIRIES_PER_TURN = 2000  # about 3 ms, after which the relay gets its turn


class Shelf:
    """One store's entries."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.entries: dict[Key, Entry] = {}
        self.size = 0
        self.max_size: int | None = None
        self.evict = False
        self.evicted = 0
        self.expired = 0
        self.due: dict[int, set[Key]] = {}  # by the second in which they expire
        self.swept = 0


class Ledger:
    def __init__(self, max_size: int, changed: Callable[[Change], None]) -> None:
        self.max_size = max_size
        self.size = 0
        self.reserved = 0  # promised to writers as credit
        self.shelves: dict[str, Shelf] = {}
        self._changed = changed

    @property
    def free(self) -> int:
        return self.max_size - self.size - self.reserved

    def shelf(self, name: str) -> Shelf:
        return self.shelves.get(name) or self.shelves.setdefault(name, Shelf(name))

    def decide(self, request: Request, pid: int, now: float) -> Answer:
        try:
            return Answer(request.ticket, self._decide(request, pid, now))
        except CacheFull as error:
            return Answer(request.ticket, full=str(error))
        except CacheValueError as error:
            return Answer(request.ticket, invalid=str(error))

    def put(self, shelf: Shelf, key: Key, entry: Entry, size: int, pid: int) -> None:
        """Store an entry for which there is room in the cache."""
        if key in shelf.entries:
            self._unlist(shelf, key)
        shelf.entries[key] = entry
        shelf.size += size
        self.size += size
        if isinstance(entry, tuple):
            shelf.due.setdefault(max(int(entry[1]), shelf.swept), set()).add(key)
        self._changed((shelf.name, key, entry, pid))
        if shelf.evict:
            self._trim(shelf, pid)

    def expire(self, now: float, pid: int) -> bool:
        """Delete some of the entries that have expired, and say whether more remain."""
        budget = _EXPIRIES_PER_TURN
        for shelf in self.shelves.values():
            passed = range(shelf.swept, int(now))
            for second in passed if len(passed) < len(shelf.due) else sorted(shelf.due):
                while second < int(now) and (keys := shelf.due.get(second)):
                    if not budget:
                        return True
                    budget -= 1
                    shelf.expired += 1
                    self._delete(shelf, keys.pop(), pid)
            shelf.swept = int(now)
        return False

    def stats(self) -> dict[str, Any]:
        stores = {
            name: {
                "entries": len(shelf.entries),
                "size": shelf.size,
                "max_size": shelf.max_size,
                "evicted": shelf.evicted,
                "expired": shelf.expired,
            }
            for name, shelf in self.shelves.items()
        }
        entries = sum(len(shelf.entries) for shelf in self.shelves.values())
        return {"entries": entries, "size": self.size, "max_size": self.max_size, "stores": stores}

    def _decide(self, request: Request, pid: int, now: float) -> int:
        shelf = self.shelf(request.store)
        match request:
            case Incr(key=key, by=by, expires=expires):
                return self._incr(shelf, key, by, expires, pid, now)
            case SaveBroadcast(key=key, entry=entry):
                self._admit(shelf, key, entry, pid, now)
            case DeleteBroadcast(key=key):
                self._delete(shelf, key, pid)
            case Swap(key=key, expected=expected, entry=replacement):
                current = shelf.entries.get(key)
                if (None if live(current, now) is None else current) != expected:
                    return 0
                if replacement is None:
                    self._delete(shelf, key, pid)
                else:
                    self._admit(shelf, key, replacement, pid, now)
            case Clear():
                self.size -= shelf.size
                shelf.size = 0
                shelf.entries.clear()
                shelf.due.clear()
                self._changed((shelf.name, None, None, pid))
            case Configure(max_size=max_size, evict=evict):
                if evict and not shelf.evict:
                    shelf.entries = OrderedDict(shelf.entries)  # finds its oldest key at once
                shelf.max_size, shelf.evict = max_size, evict
                if evict:
                    self._trim(shelf, pid)
        return 1

    def _incr(
        self, shelf: Shelf, key: Key, by: int, expires: float | None, pid: int, now: float
    ) -> int:
        entry = shelf.entries.get(key)
        value = live(entry, now)
        if value is None:
            value = 0
        else:
            expires = entry[1] if isinstance(entry, tuple) else None
        if not isinstance(value, int) or value + by not in INT_RANGE:
            raise CacheValueError(
                f"cannot incr {key!r}: its value and the result must be 64-bit integers; "
                "use update() for others"
            )
        value += by
        self._admit(shelf, key, value if expires is None else (value, expires), pid, now)
        return value

    def _admit(self, shelf: Shelf, key: Key, entry: Entry, pid: int, now: float) -> None:
        size = cost(key, entry)
        if size > self.free or shelf.max_size is not None:
            self._make_room(shelf, key, size, pid, now)
        self.put(shelf, key, entry, size, pid)

    def _make_room(self, shelf: Shelf, key: Key, size: int, pid: int, now: float) -> None:
        def growth() -> int:
            return size - (cost(key, shelf.entries[key]) if key in shelf.entries else 0)

        def overfills_store() -> bool:
            if shelf.max_size is None:
                return False
            if shelf.evict:
                return size > shelf.max_size
            return growth() > max(shelf.max_size - shelf.size, 0)

        def overfills_cache() -> bool:
            return growth() > max(self.free, 0)

        while (overfills_store() or overfills_cache()) and self.expire(now, pid):
            pass
        if overfills_store():
            raise CacheFull(
                f"{size} more bytes do not fit in store {shelf.name!r} ({shelf.size} of "
                f"{shelf.max_size} used); delete entries, raise its max_size, or let it evict"
            )
        evicting = [other for other in self.shelves.values() if other.evict]
        if overfills_cache() and growth() > self.free + sum(other.size for other in evicting):
            evicting = []  # it would be in vain
        while overfills_cache():
            largest = max(evicting, key=lambda other: other.size, default=None)
            if largest is None or not largest.entries:
                raise CacheFull(
                    f"{size} more bytes do not fit in the cache ({self.size} of {self.max_size} "
                    "used); delete entries, give them a ttl, or raise cache_max_size"
                )
            self._evict_oldest(largest, pid)

    def _trim(self, shelf: Shelf, pid: int) -> None:
        while shelf.max_size is not None and shelf.size > shelf.max_size:
            self._evict_oldest(shelf, pid)

    def _evict_oldest(self, shelf: Shelf, pid: int) -> None:
        shelf.evicted += 1
        self._delete(shelf, next(iter(shelf.entries)), pid)

    def _delete(self, shelf: Shelf, key: Key, pid: int) -> None:
        if key in shelf.entries:
            self._unlist(shelf, key)
            self._changed((shelf.name, key, None, pid))

    def _unlist(self, shelf: Shelf, key: Key) -> None:
        entry = shelf.entries.pop(key)
        size = cost(key, entry)
        shelf.size -= size
        self.size -= size
        if isinstance(entry, tuple):
            second = max(int(entry[1]), shelf.swept)
            shelf.due[second].discard(key)
            if not shelf.due[second]:
                del shelf.due[second]
