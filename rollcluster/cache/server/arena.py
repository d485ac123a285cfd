"""Gives out blocks of the shared memory, and returns unused pages to the kernel.

Blocks of one size stand in a row of slabs. A freed block is a hole, which the next block of that
size fills. When holes add up, a row's last blocks move into them, so no mix of sizes can leave much
more memory in use than the blocks need.
"""

import mmap
import os
from collections.abc import Callable

import msgspec

from rollcluster.cache.memory import RECORDS
from rollcluster.settings import MB

_SLAB_SIZE = 256 * 1024
_MARGIN = 24 * MB
_FREE_WASTE = 4 * MB

Move = Callable[[int, int, int], None]  # a block's offset, its new offset, and its size


def block_size(size: int) -> int:
    """There are eight sizes to each doubling."""
    step = 16 if size <= 256 else 1 << size.bit_length() - 4
    return size + step - 1 & -step


class Row(msgspec.Struct):
    size: int
    per_slab: int
    slab_size: int
    slabs: list[int] = []  # those past `length` hold no pages
    length: int = 0  # in blocks, with the holes
    holes: set[int] = set()

    @classmethod
    def of(cls, size: int) -> "Row":
        per_slab = max(_SLAB_SIZE // size, 1)
        return cls(size, per_slab, size * per_slab + mmap.PAGESIZE - 1 & -mmap.PAGESIZE)

    def offset(self, index: int) -> int:
        slab, place = divmod(index, self.per_slab)
        return self.slabs[slab] + place * self.size


class ArenaState(msgspec.Struct):
    end: int = RECORDS
    rows: dict[int, Row] = {}


class Arena:
    def __init__(self, fd: int, state: ArenaState) -> None:
        if not os.fstat(fd).st_size:
            os.ftruncate(fd, RECORDS + 64 * MB)
        self.data = mmap.mmap(fd, 0)
        self.words = memoryview(self.data).cast("Q")  # `allocate` and `extend` may replace it
        self._state = state
        self._rows = state.rows
        self._wasted = sum(len(row.holes) * row.size for row in state.rows.values())
        self._used = sum(row.length * row.size for row in state.rows.values()) - self._wasted

    @property
    def is_wasteful(self) -> bool:
        return self._wasted > _FREE_WASTE + self._used // 8

    def allocate(self, size: int) -> int:
        row = self._rows.get(size) or self._rows.setdefault(size, Row.of(size))
        self._used += size
        if row.holes:
            self._wasted -= size
            return row.holes.pop()
        if row.length == len(row.slabs) * row.per_slab:
            self.extend(row.slab_size)
            row.slabs.append(self._state.end)
            self._state.end += row.slab_size
        row.length += 1
        return row.offset(row.length - 1)

    def extend(self, size: int) -> None:
        """Make the file long enough for that much more, and a slab of every small size."""
        while self._state.end + size + _MARGIN > (length := len(self.data)):
            self.words.release()
            try:
                self.data.resize(2 * length - RECORDS)
            finally:
                self.words = memoryview(self.data).cast("Q")
            # No slab spans the old end, so a reader's old mapping has a record whole or not at all.
            self._state.end = length

    def free(self, offset: int, size: int) -> None:
        self._rows[size].holes.add(offset)
        self._used -= size
        self._wasted += size

    def compact(self, steps: int, move: Move) -> None:
        """Fill up to that many holes."""
        while steps > 0 and self.is_wasteful:
            row = max(self._rows.values(), key=lambda row: len(row.holes) * row.size)
            for _ in range(min(len(row.holes), row.per_slab, steps)):
                self._shorten(row, move)
                steps -= 1

    def _shorten(self, row: Row, move: Move) -> None:
        last = row.offset(row.length - 1)
        if last in row.holes:
            row.holes.remove(last)
        else:
            move(last, row.holes.pop(), row.size)
        row.length -= 1
        self._wasted -= row.size
        if row.length % row.per_slab == 0:
            self.data.madvise(mmap.MADV_REMOVE, last, row.slab_size)
