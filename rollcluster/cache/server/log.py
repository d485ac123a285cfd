"""The format of the cache file, which also carries the cache across a restart.

After a header come batches of changes. Each has a checksum that also depends on all before it, so
what can be read is always a beginning of what was written. Zeros may follow: space set aside.
"""

import os
import secrets
import struct
import time
from collections.abc import Iterator

import msgspec
from xxhash import xxh3_64_intdigest

from rollcluster.cache.state import CacheChange, CacheState
from rollcluster.wire import cache as wire
from rollcluster.wire.base import encode

FORMAT_VERSION = 1
BATCH_SIZE = 256 * 1024
_MAGIC = b"rollcluster cache\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sHQ")  # the version, and the first checksum's seed
_FRAME = struct.Struct("<QQ")  # a batch's size and checksum
_ALLOCATION_STEP = 256 * 1024

# A store, an id (None: all), a value (None: deleted), and its expiry on the wall clock or 0.
StoredChange = tuple[str, wire.Key | None, wire.Value | None, float]


class LogBatch(msgspec.Struct):
    changes: list[StoredChange] = []
    options: dict[str, wire.Options] | None = None  # those of all stores
    is_whole: bool = False  # before the first such batch, the log has only a part of the cache


class Unreadable(Exception):
    """The text says why."""


class Log(msgspec.Struct):
    fd: int
    end: int = 0
    allocated: int = 0
    checksum: int = 0
    header: bytes = b""

    def begin(self) -> None:
        self.checksum = secrets.randbits(64)
        self.header = _HEADER.pack(_MAGIC, FORMAT_VERSION, self.checksum)
        self.end = self._write(self.header, 0)

    def has_header(self) -> bool:
        return os.pread(self.fd, len(_MAGIC), 0) == _MAGIC

    def is_intact(self) -> bool:
        """Whether it is as long as we left it, and begins alike."""
        begins_alike = os.pread(self.fd, _HEADER.size, 0) == self.header
        return begins_alike and os.fstat(self.fd).st_size >= self.end

    def append(self, batch: LogBatch) -> None:
        """If this fails, the log still ends where it did."""
        body = encode(batch)
        checksum = xxh3_64_intdigest(body, self.checksum)
        self.end = self._write(body, self._write(_FRAME.pack(len(body), checksum), self.end))
        self.checksum = checksum

    def append_whole(self, state: CacheState, options: dict[str, wire.Options]) -> None:
        for batch, _ in batches_of(state):
            self.append(batch)
        self.append(LogBatch(options=options, is_whole=True))

    def preallocate(self, size: int) -> None:
        """Take the disk space for that many more bytes, or raise OSError."""
        if self.end + size > self.allocated:
            start = max(self.allocated, self.end)
            goal = self.end + size + _ALLOCATION_STEP
            os.posix_fallocate(self.fd, start, goal - start)
            self.allocated = goal

    def cut(self) -> None:
        """Drop whatever follows the last batch."""
        os.ftruncate(self.fd, self.end)
        self.allocated = 0

    def read(self) -> Iterator[LogBatch]:
        """Raises Unreadable at the first damage. `append` goes on from the last good batch."""
        for body in self._bodies():
            yield msgspec.msgpack.decode(body, type=LogBatch)

    def skip_to_end(self) -> bool:
        """Say whether all of it could be read."""
        try:
            return sum(1 for _ in self._bodies()) > 0
        except Unreadable:
            return False

    def _bodies(self) -> Iterator[bytes]:
        size = os.fstat(self.fd).st_size
        header = os.pread(self.fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
        magic, version, self.checksum = _HEADER.unpack(header)
        if magic != _MAGIC:
            raise Unreadable("it is damaged, or is not a cache file")
        if version != FORMAT_VERSION:
            raise Unreadable(f"it has format {version}, and this version reads {FORMAT_VERSION}")
        self.end, self.header = _HEADER.size, header
        while (frame := os.pread(self.fd, _FRAME.size, self.end)).strip(b"\0"):
            length, checksum = _FRAME.unpack(frame.ljust(_FRAME.size, b"\0"))
            start = self.end + _FRAME.size
            body = os.pread(self.fd, length, start) if start + length <= size else b""
            if xxh3_64_intdigest(body, self.checksum) != checksum:
                raise Unreadable(f"it is damaged at byte {self.end}")
            self.end, self.checksum = start + length, checksum
            yield body
        while block := os.pread(self.fd, BATCH_SIZE, size := max(size - BATCH_SIZE, self.end)):
            if block.strip(b"\0"):
                raise Unreadable(f"it has a gap at byte {self.end}")
            if size == self.end:
                return

    def _write(self, data: bytes, at: int) -> int:
        """Return where it ends."""
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self.fd, rest, at)
            at, rest = at + written, rest[written:]
        return at


def stored(store: str, key: wire.Key | None, entry: wire.Entry | None) -> StoredChange:
    if entry is None:
        return store, key, None, 0
    return store, key, entry.value, entry.expires and entry.expires - time.monotonic() + time.time()


def changes_in(batch: LogBatch) -> Iterator[CacheChange]:
    now = time.time()
    to_monotonic = time.monotonic() - now
    for store, key, value, expires in batch.changes:
        if value is None or 0 < expires <= now:
            yield CacheChange(store, key)
        else:
            yield CacheChange(store, key, wire.Entry(value, expires and expires + to_monotonic))


def batches_of(state: CacheState) -> Iterator[tuple[LogBatch, int]]:
    """Every entry, as it is when its turn comes. Each batch comes with the size of its entries."""
    batch, size = LogBatch(), 0
    for store in list(state.stores):
        for key, entry in state.entries(store):
            batch.changes.append(stored(store, key, entry))
            size += wire.cost(key, entry.value)
            if size > BATCH_SIZE:
                yield batch, size
                batch, size = LogBatch(), 0
    yield batch, size
