"""The reference copy of the cache and the rules for changing it. No I/O, no clock."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from rollcluster.errors import CacheError, CacheFull, CacheValueError
from rollcluster.wire.cache import (
    INTERNAL,
    Answer,
    Change,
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


def answer_for(request: Request, outcome: int | CacheError) -> Answer:
    if isinstance(outcome, int):
        return Answer(request.ticket, outcome)
    return Answer(request.ticket, error=(type(outcome).__name__, str(outcome)))


class Shelf:
    """One store's entries."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.entries: dict[Key, Entry] = {}
        self.size = 0
        self.max_size: int | None = None
        self.evict = False
        self.local = False  # to this host, in a fleet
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
        except CacheError as error:
            return answer_for(request, error)

    def put(self, shelf: Shelf, key: Key, entry: Entry, size: int, pid: int) -> None:
        """Store an entry for which there is room in the cache."""
        # Where entries are evicted, a rewritten one must become the newest.
        old = shelf.entries.pop(key, None) if shelf.evict else shelf.entries.get(key)
        if old is not None:
            self._discount(shelf, key, old)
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
            if not name.startswith(INTERNAL)
        }
        totals = {
            key: sum(each[key] or 0 for each in stores.values()) for key in ("entries", "size")
        }
        return {**totals, "max_size": self.max_size, "stores": stores}

    def resolve(self, request: Swap | Incr, now: float) -> tuple[int, Entry | None] | None:
        """An atomic operation's result and new entry, or None if it must change nothing."""
        entry = self.shelf(request.store).entries.get(request.key)
        value = live(entry, now)
        if isinstance(request, Swap):
            return (
                (1, request.entry)
                if request.expected == (None if value is None else entry)
                else None
            )
        if value is None:
            value, expires = 0, request.expires
        else:
            expires = entry[1] if isinstance(entry, tuple) else None
        if not isinstance(value, int) or value + request.by not in INT_RANGE:
            raise CacheValueError(
                f"cannot incr {request.key!r}: its value and the result must be 64-bit integers; "
                "use update() for others"
            )
        value += request.by
        return value, value if expires is None else (value, expires)

    def impose(self, change: Change) -> None:
        """Make a change that can no longer be refused."""
        store, key, entry, pid = change
        shelf = self.shelf(store)
        if key is None:
            self.size -= shelf.size
            shelf.size = 0
            shelf.entries.clear()
            shelf.due.clear()
            self._changed(change)
        elif entry is None:
            self._delete(shelf, key, pid)
        else:
            self.put(shelf, key, entry, cost(key, entry), pid)

    def _decide(self, request: Request, pid: int, now: float) -> int:
        key: Key | None = None
        entry: Entry | None = None
        result, shelf = 1, self.shelf(request.store)
        if isinstance(request, Swap | Incr):
            if (resolved := self.resolve(request, now)) is None:
                return 0
            key, (result, entry) = request.key, resolved
        elif isinstance(request, SaveBroadcast):
            key, entry = request.key, request.entry
        elif isinstance(request, DeleteBroadcast):
            key = request.key
        elif isinstance(request, Configure):
            self._configure(shelf, request, pid)
            return result
        if key is not None and entry is not None:
            self.make_room(shelf, key, cost(key, entry), pid, now)
        self.impose((shelf.name, key, entry, pid))
        return result

    def _configure(self, shelf: Shelf, wanted: Configure, pid: int) -> None:
        if wanted.evict and not shelf.evict:
            shelf.entries = OrderedDict(shelf.entries)  # finds its oldest key at once
        shelf.max_size, shelf.evict, shelf.local = wanted.max_size, wanted.evict, wanted.local
        if shelf.evict:
            self._trim(shelf, pid)

    def make_room(self, shelf: Shelf, key: Key, size: int, pid: int, now: float) -> None:
        """Expire and evict as far as is needed and allowed, or raise CacheFull."""
        if size <= self.free and shelf.max_size is None:
            return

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
            self._discount(shelf, key, shelf.entries.pop(key))
            self._changed((shelf.name, key, None, pid))

    def _discount(self, shelf: Shelf, key: Key, entry: Entry) -> None:
        size = cost(key, entry)
        shelf.size -= size
        self.size -= size
        if isinstance(entry, tuple):
            second = max(int(entry[1]), shelf.swept)
            shelf.due[second].discard(key)
            if not shelf.due[second]:
                del shelf.due[second]
