"""Lists a store in parts, between which it may change. No I/O, no clock.

After the entries come those that have changed meanwhile, until one part holds all that are left.
"""

from collections.abc import Iterator

from rollcluster.cache.state import CacheChange, Table
from rollcluster.wire import cache as wire

_PART_SIZE = 1024 * 1024  # a few milliseconds of copying
_WORK_PER_ENTRY = 512  # as many bytes as take the same time


class StoreListing:
    def __init__(self, table: Table, request: wire.ListEntries, ticket: int) -> None:
        self._table = table
        self._request = request
        self._part = wire.ListingPart(ticket, {}, is_first=True)
        self._part_size = _PART_SIZE
        self._changed: set[wire.Key] = set()
        self._entries = self._all_entries()

    def note(self, change: CacheChange) -> None:
        if change.store != self._request.store:
            return
        if change.key is None:
            self._part.is_first = True
        else:
            self._changed.add(change.key)

    def next_part(self, now: float) -> wire.ListingPart:
        part, self._part = self._part, wire.ListingPart(self._part.ticket, {}, is_first=False)
        work = 0
        for key, entry in self._entries:
            work += _WORK_PER_ENTRY
            if entry is None or entry.has_expired(now):
                part.entries[key] = None
            else:
                part.entries[key] = entry.value if self._request.with_values else 0
                work += wire.cost(key, entry.value)
            if work > self._part_size:
                return part
        part.is_last = True
        return part

    def _all_entries(self) -> Iterator[tuple[wire.Key, wire.Entry | None]]:
        store = self._request.store
        for key, entry in self._table.scan(store, self._request.with_values):
            yield key, None if key in self._changed else entry  # then it comes later
        while self._changed:
            keys, self._changed = self._changed, set()
            for key in keys:
                yield key, self._table.get(store, key)
            if len(self._changed) >= len(keys):  # writers are outrunning us
                self._part_size *= 2
