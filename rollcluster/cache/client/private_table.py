"""The entries of a process that has no master, as `cache.state.Table` describes them."""

import heapq
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rollcluster.wire.cache import Entry, Key


@dataclass(eq=False, slots=True)
class _Record:
    store: str
    key: Key
    entry: Entry
    size: int
    version: int
    was_read: bool = False


class PrivateTable:
    def __init__(self) -> None:
        self.version = 0
        self._stores: defaultdict[str, OrderedDict[Key, _Record]] = defaultdict(OrderedDict)
        self._due: dict[int, set[_Record]] = {}  # by the second in which they expire
        self._seconds: list[int] = []  # the same, as a heap

    def get(self, store: str, key: Key) -> Entry | None:
        record = self._stores[store].get(key)
        return record.entry if record else None

    def look_up(self, store: str, key: Key) -> tuple[Entry | None, int]:
        if record := self._stores[store].get(key):
            record.was_read = True
            return record.entry, record.version
        return None, 0

    def size_of(self, store: str, key: Key) -> int:
        record = self._stores[store].get(key)
        return record.size if record else 0

    def scan(self, store: str, with_values: bool) -> Iterator[tuple[Key, Entry]]:
        return ((key, entry) for key in [*self._stores[store]] if (entry := self.get(store, key)))

    def write(self, store: str, key: Key, entry: Entry, size: int, renew: bool) -> int:
        old_size = self._release(self._stores[store].get(key))
        self.version += 1
        record = self._stores[store][key] = _Record(store, key, entry, size, self.version)
        if entry.expires:
            if int(entry.expires) not in self._due:
                heapq.heappush(self._seconds, int(entry.expires))
            self._due.setdefault(int(entry.expires), set()).add(record)
        if renew:
            self._stores[store].move_to_end(key)
        return old_size

    def remove(self, store: str, key: Key) -> int:
        return self._release(self._stores[store].pop(key, None))

    def clear(self, store: str) -> None:
        for key in list(self._stores[store]):
            self.remove(store, key)

    def victim(self, store: str) -> Key:
        records = self._stores[store]
        while (record := next(iter(records.values()))).was_read:
            record.was_read = False
            records.move_to_end(record.key)
        return record.key

    def sweep(self, now: float) -> Iterator[tuple[str, Key] | None]:
        while self._seconds and self._seconds[0] < int(now):
            if records := self._due[self._seconds[0]]:
                record = records.pop()
                yield record.store, record.key
            else:
                del self._due[heapq.heappop(self._seconds)]

    def count_expired(self, store: str, now: float) -> int:
        due = self._due.get(int(now), ())
        return sum(record.store == store and record.entry.has_expired(now) for record in due)

    def _release(self, record: _Record | None) -> int:
        """Forget its expiry, and return its size."""
        if record and record.entry.expires:
            self._due[int(record.entry.expires)].discard(record)
        return record.size if record else 0
