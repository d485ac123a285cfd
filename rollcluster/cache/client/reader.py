"""Reads the master's shared memory by the rule in `cache.memory`, and holds the entries in use."""

import itertools
import mmap
import struct
from collections import defaultdict
from io import FileIO
from time import monotonic

import msgspec
from xxhash import xxh3_64_intdigest

from rollcluster.cache import memory
from rollcluster.cache.memory import (
    BUCKET_MASK,
    DECODERS,
    HEAD_MASK,
    HEADS,
    MARK_MASK,
    NAME_AT,
    PICKLE,
    name_of,
)
from rollcluster.settings import MB
from rollcluster.wire.cache import Key, Value

MOST_HELD = 4 * MB
_START_OVER_AFTER = 100_000  # reads with no room; the keys in most use are then the first back
_OVERHEAD = 320  # what Python needs to hold an entry
_unpack = memory.RECORD.unpack_from


class Found(msgspec.Struct, gc=False):
    """What a read has found. From shared memory, it holds for as long as its bucket's stamp."""

    value: Value | None  # None if there is no entry
    expires: float = 0  # 0 if it has no lifetime
    version: int = 0
    bucket: int = 0
    stamp: int = 0
    size: int = 0  # of its name and value

    def live_value(self) -> Value | None:
        return None if self.expires and self.expires <= monotonic() else self.value


class Reader:
    def __init__(self, master: int, versions: FileIO, data: FileIO) -> None:
        self._seed = master
        self._file = data
        shared = memoryview(mmap.mmap(versions.fileno(), 0))
        self.stamps = shared[: memory.STAMPS_SIZE].cast("Q")
        self._marks = shared[memory.STAMPS_SIZE :]
        self._data = self._map()
        self.words = memoryview(self._data)[: memory.RECORDS].cast("Q")
        self._held: defaultdict[str, dict[Key, Found]] = defaultdict(dict)
        self._room = MOST_HELD
        self._refusals = itertools.count(1)

    def bucket(self, store: str, key: Key) -> int:
        return xxh3_64_intdigest(name_of(store, key), self._seed) & BUCKET_MASK

    def find(self, store: str, key: Key) -> Found | None:
        """Like `read`, but it holds what it has room for, and reads again only on a change."""
        held = self._held[store].get(key)
        if held is not None and self.stamps[held.bucket] == held.stamp:
            return held
        found = self.read(store, key)
        if found is not None:
            growth = found.size - held.size if held else found.size + _OVERHEAD
            if growth <= self._room:
                self._held[store][key] = found
                self._room -= growth
            elif next(self._refusals) % _START_OVER_AFTER == 0:
                self._held, self._room = defaultdict(dict), MOST_HELD
        return found

    def read(self, store: str, key: Key) -> Found | None:
        """None if only the master can tell."""
        try:
            name = name_of(store, key)
        except ValueError:  # no entry can have this key
            return None
        hash = xxh3_64_intdigest(name, self._seed)
        stamps, words, data, bucket = self.stamps, self.words, self._data, hash & BUCKET_MASK
        stamp = words[bucket]
        # ARM may reorder loads, and Python has no fence as cheap as the one in the kernel's clock.
        monotonic()
        offset = words[HEADS + (hash & words[HEAD_MASK])]
        while offset:
            try:
                following, version, expires, _, name_size, size, kind, _, _ = _unpack(data, offset)
            except (struct.error, OverflowError):
                self._data = self._map()  # it has grown, or the record has changed under us
                return None
            offset += NAME_AT
            start = offset + len(name)
            if name_size == len(name) and data[offset:start] == name:
                raw = data[start : start + size]
                monotonic()
                if stamps[bucket] != stamp:
                    return None
                self._marks[hash & MARK_MASK] = 1
                value = DECODERS[kind](raw) if kind != PICKLE else raw
                return Found(value, expires, version, bucket, stamp, name_size + size)
            if stamps[bucket] != stamp:
                return None
            offset = following
        monotonic()
        if stamps[bucket] != stamp:
            return None
        return Found(None, bucket=bucket, stamp=stamp, size=len(name))

    def _map(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ)
