"""The entries of a process that has no master, as `cache.state.Table` describes them."""

import heapq
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rollcluster.wire.cache import Entry, Key, Value, entry_of


@dataclass(eq=False, slots=True)
class _Record:
    store: str
    key: Key
    value: Value
    size: int
    version: int
    expires: float = 0.0
    was_read: bool = False


class PrivateTable:
    def __init__(self) -> None:
        self.version = 0
        self._stores: defaultdict[str, OrderedDict[Key, _Record]] = defaultdict(OrderedDict)
        self._due: dict[int, set[_Record]] = {}  # by the second in which they expire
        self._seconds: list[int] = []  # the same, as a heap

    def find(self, store: str, key: Key) -> _Record | None:
        return self._stores[store].get(key)

    def scan(self, store: str) -> Iterator[_Record]:
        return filter(None, map(self._stores[store].get, list(self._stores[store])))

    def key(self, handle: _Record) -> Key:
        return handle.key

    def read(self, handle: _Record) -> Entry:
        return entry_of(handle.value, handle.expires)

    def look_up(self, handle: _Record) -> tuple[Value, float, int]:
        handle.was_read = True
        return handle.value, handle.expires, handle.version

    def size_and_expiry(self, handle: _Record) -> tuple[int, float]:
        return handle.size, handle.expires

    def write(self, store: str, key: Key, entry: Entry, size: int, renew: bool) -> int:
        value, expires = entry if isinstance(entry, tuple) else (entry, 0.0)
        if old := self.find(store, key):
            self._unschedule(old)
        record = self._stores[store][key] = _Record(store, key, value, size, 0)
        self.set_expiry(store, record, expires, renew)
        return old.size if old else 0

    def set_expiry(self, store: str, handle: _Record, expires: float, renew: bool) -> None:
        self._unschedule(handle)
        self.version += 1
        handle.expires, handle.version = expires, self.version
        if expires:
            if int(expires) not in self._due:
                heapq.heappush(self._seconds, int(expires))
            self._due.setdefault(int(expires), set()).add(handle)
        if renew:
            self._stores[store].move_to_end(handle.key)

    def remove(self, handle: _Record) -> int:
        self._unschedule(self._stores[handle.store].pop(handle.key))
        return handle.size

    def clear(self, store: str) -> None:
        for record in self.scan(store):
            self.remove(record)

    def victim(self, store: str, spared: _Record | None) -> _Record:
        records = self._stores[store]
        while (record := next(iter(records.values()))).was_read or record is spared:
            record.was_read = False
            records.move_to_end(record.key)
        return record

    def sweep(self, now: float) -> Iterator[tuple[str, _Record] | None]:
        while self._seconds and self._seconds[0] < int(now):
            if records := self._due[self._seconds[0]]:
                record = records.pop()
                yield record.store, record
            else:
                del self._due[heapq.heappop(self._seconds)]

    def count_expired(self, store: str, now: float) -> int:
        due = self._due.get(int(now), ())
        return sum(record.store == store and record.expires <= now for record in due)

    def _unschedule(self, record: _Record) -> None:
        if record.expires:
            self._due[int(record.expires)].discard(record)
