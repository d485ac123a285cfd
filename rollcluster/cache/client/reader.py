"""Reads the master's shared memory by the rule in `cache.memory`, and holds the entries in use."""

import mmap
import struct
from collections import defaultdict, deque
from collections.abc import Sequence
from io import FileIO
from time import monotonic

import msgspec
from xxhash import xxh3_64_intdigest

from rollcluster.cache import memory
from rollcluster.cache.memory import (
    BUCKET_MASK,
    DECODERS,
    HEAD_COUNT,
    HEAD_MASK,
    HEADS,
    MARK_MASK,
    NAME_AT,
    PICKLE,
    name_of,
)
from rollcluster.settings import MB
from rollcluster.wire.cache import Key, Value

HOT_SIZE = 4 * MB
_OVERHEAD = 320  # what Python needs to hold an entry
_ADMIT_EVERY = 16  # a full hot set takes in one read of this many, which favours keys in much use
_unpack = memory.RECORD.unpack_from


class Found(msgspec.Struct, gc=False):
    """What a read has found. It holds for as long as `stamps[bucket]` is `stamp`."""

    stamps: Sequence[int]
    bucket: int
    stamp: int
    value: Value | None  # None if there is no entry
    expires: float  # 0 if it has no lifetime
    version: int
    size: int  # the memory that holding it takes

    def live_value(self) -> Value | None:
        return None if self.expires and self.expires <= monotonic() else self.value


def found_once(value: Value | None, expires: float, version: int = 0) -> Found:
    """What is out of date at once."""
    return Found((1,), 0, 0, value, expires, version, 0)


class HotSet:
    """This process's copies of the entries that it has read, and its way to the others."""

    def __init__(self) -> None:
        self.stores: defaultdict[str, dict[Key, Found]] = defaultdict(dict)
        self.reader: Reader | None = None
        self._room = HOT_SIZE
        self._order: deque[tuple[dict[Key, Found], Key]] = deque()  # the oldest is first
        self._refusals_left = _ADMIT_EVERY

    def read(self, store: str, key: Key, held_size: int) -> Found | None:
        """Read shared memory, and perhaps hold the result, in place of one that is out of date."""
        reader = self.reader
        found = reader.read(store, key) if reader else None
        if found is None:
            return None
        if found.size - held_size > self._room:
            self._refusals_left -= 1
            if self._refusals_left > 0 or found.size > HOT_SIZE // 2:
                return found
            self._refusals_left = _ADMIT_EVERY
            self._make_room(found.size)
        entries = self.stores[store]
        if replaced := entries.get(key):
            self._room += replaced.size - found.size
        else:
            self._order.append((entries, key))
            self._room -= found.size
        entries[key] = found
        return found

    def start_afresh(self, reader: "Reader | None") -> None:
        self.reader = reader
        for entries in list(self.stores.values()):
            entries.clear()
        self._order.clear()
        self._room = HOT_SIZE

    def _make_room(self, size: int) -> None:
        while self._room < size:
            try:
                entries, key = self._order.popleft()
            except IndexError:  # threads have raced, and `_room` is too low
                self.start_afresh(self.reader)
                return
            if dropped := entries.pop(key, None):
                self._room += dropped.size


class Reader:
    def __init__(self, master: int, versions: FileIO, data: FileIO) -> None:
        self._seed = master
        self._file = data
        shared = memoryview(mmap.mmap(versions.fileno(), 0))
        self.stamps = shared[: memory.STAMPS_SIZE].cast("Q")
        self._marks = shared[memory.STAMPS_SIZE :]
        self._data = self._map()
        self.words = memoryview(self._data)[: memory.RECORDS].cast("Q")

    def bucket(self, store: str, key: Key) -> int:
        return xxh3_64_intdigest(name_of(store, key), self._seed) & BUCKET_MASK

    def read(self, store: str, key: Key, with_value: bool = True) -> Found | None:
        """None if only the master can tell. Without the value, an entry has an empty one."""
        try:
            name = name_of(store, key)
        except ValueError:  # no entry can have this key
            return None
        hash = xxh3_64_intdigest(name, self._seed)
        stamps, words, data, bucket = self.stamps, self.words, self._data, hash & BUCKET_MASK
        stamp = words[bucket]
        # ARM may reorder loads, and Python has no fence as cheap as the one in the kernel's clock.
        monotonic()
        mask = words[HEAD_MASK]
        chain = hash & mask
        offset = words[HEADS + (chain if chain < words[HEAD_COUNT] else chain & mask >> 1)]
        while offset:
            try:
                following, version, expires, _, name_size, size, kind, _, _ = _unpack(data, offset)
            except (struct.error, OverflowError):
                self._data = self._map()  # it has grown, or the record has changed under us
                return None
            offset += NAME_AT
            start = offset + len(name)
            if name_size == len(name) and data[offset:start] == name:
                raw = data[start : start + size] if with_value else b""
                monotonic()
                if stamps[bucket] != stamp:
                    return None
                self._marks[hash & MARK_MASK] = 1
                value = DECODERS[kind](raw) if kind != PICKLE and with_value else raw
                held_size = name_size + size + _OVERHEAD
                return Found(stamps, bucket, stamp, value, expires, version, held_size)
            if stamps[bucket] != stamp:
                return None
            offset = following
        monotonic()
        if stamps[bucket] != stamp:
            return None
        return Found(stamps, bucket, stamp, None, 0, 0, len(name) + _OVERHEAD)

    def _map(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ)
