"""Lists a store in parts, between which it may change. No I/O, and the clock is given.

After the entries come those that have changed meanwhile, until one part holds all that are left.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

from rollcluster.cache.state import CacheState
from rollcluster.wire import cache as wire

H = TypeVar("H")

_PART_SIZE = 1024 * 1024  # a few milliseconds of copying
_WORK_PER_ENTRY = 512  # as many bytes as take the same time


def list_in_parts(
    state: CacheState[H], request: wire.ListEntries, ticket: int, clock: Callable[[], float]
) -> Iterator[wire.ListingPart]:
    table, store = state.table, request.store
    part, work, most, now = wire.ListingPart(ticket, {}, is_first=True), 0, _PART_SIZE, clock()

    def add(key: wire.Key, handle: H | None) -> int:
        """Return the bytes that it has copied."""
        size, expires = (0, 0) if handle is None else table.size_and_expiry(handle)
        if handle is None or 0 < expires <= now:
            part.entries[key] = None
        elif request.with_values:
            part.entries[key] = wire.parts_of(table.read(handle))[0]
            return size
        else:
            part.entries[key] = 0
        return 0

    with state.noting_changes(store) as changes:
        for handle in table.scan(store):
            key = table.key(handle)
            work += _WORK_PER_ENTRY + (0 if key in changes.keys else add(key, handle))
            if work > most:
                yield part
                part, work, now = wire.ListingPart(ticket, {}, changes.take_clear()), 0, clock()
        behind = len(changes.keys)
        while changes.keys:
            key = changes.keys.pop()
            work += _WORK_PER_ENTRY + add(key, table.find(store, key))
            if work > most and changes.keys:
                yield part
                part, work, now = wire.ListingPart(ticket, {}, changes.take_clear()), 0, clock()
                if len(changes.keys) >= behind:  # writers are outrunning us
                    most *= 2
                behind = len(changes.keys)
    part.is_last = True
    yield part
