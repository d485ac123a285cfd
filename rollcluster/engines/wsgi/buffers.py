"""Holds bytes for slow clients, in memory and in temporary files."""

import io
import os
import tempfile
import time
from collections import deque
from typing import BinaryIO, Protocol

from rollcluster.common.descriptors import lift
from rollcluster.settings import MB

PART_OVERHEAD = 256  # Python's objects around each piece, which a trickle makes many of
_SMALL_PART = 16 * 1024
_SPOOL_SIZE = 16 * MB  # a stream moves on to a new file, so that what was sent is given back
_READ_BUFFER = 64 * 1024
_FRESH_FOR = 60.0  # seconds after a change, in which a file may well be changed again


class Sink(Protocol):
    """Both return how much was taken, and never wait."""

    def send(self, data: bytes | memoryview, /) -> int: ...

    def send_file(self, fd: int, offset: int, count: int, /) -> int: ...


class FileSpan:
    """The unsent part of a file, of which it has its own descriptor."""

    def __init__(self, fd: int, offset: int, end: int) -> None:
        self._file = io.FileIO(lift(os.dup(fd)), "r+")
        self.offset = offset
        self.end = end

    @property
    def unsent(self) -> int:
        return self.end - self.offset

    @property
    def disk(self) -> int:
        """The room that the file takes only because we hold it."""
        return self.end

    def send(self, sink: Sink, most: int) -> int:
        sent = sink.send_file(self._file.fileno(), self.offset, min(self.unsent, most))
        self.offset += sent
        return sent

    def close(self) -> None:
        self._file.close()


class StableFile(FileSpan):
    """Part of a file of the app's, which is sent from where it lies for as long as it is unchanged.

    `sendfile` queues references to pages, so even what it has taken would show a later write.
    """

    def __init__(self, fd: int, offset: int, end: int) -> None:
        super().__init__(fd, offset, end)
        self._version = self._current_version()

    @property
    def disk(self) -> int:
        facts = os.fstat(self._file.fileno())
        return 0 if facts.st_nlink else facts.st_size  # the app has deleted it

    def send(self, sink: Sink, most: int) -> int:
        if self._current_version() != self._version:
            raise EOFError("the file was changed while it was sent")
        return super().send(sink, most)

    def _current_version(self) -> tuple[int, int]:
        facts = os.fstat(self._file.fileno())
        return facts.st_size, facts.st_mtime_ns  # ctime also moves when the file is deleted


class Spool(FileSpan):
    """A temporary file, which has no name and so cannot be left behind."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile(buffering=0) as file:
            super().__init__(file.fileno(), 0, 0)

    def append(self, data: bytes | memoryview) -> None:
        """Add all of it, or raise and add nothing."""
        written = 0
        try:
            while written < len(data):
                rest = memoryview(data)[written:]
                written += os.pwrite(self._file.fileno(), rest, self.end + written)
        except OSError:
            self._file.truncate(self.end)
            raise
        self.end += written

    def reader(self) -> BinaryIO:
        return io.BufferedReader(self._file, _READ_BUFFER)

    def copy_from(self, fd: int, offset: int, end: int) -> None:
        """Begin with part of a file, or as much of that as is still there."""
        while copied := os.sendfile(self._file.fileno(), fd, offset, end - offset):
            offset += copied
            self.end += copied


def preserve(fd: int, offset: int, end: int) -> FileSpan:
    """Part of a file of the app's, in a form that a later request cannot rewrite."""
    facts = os.fstat(fd)
    if facts.st_nlink and time.time() > max(facts.st_mtime, facts.st_ctime) + _FRESH_FOR:
        return StableFile(fd, offset, end)
    copy = Spool()
    try:
        copy.copy_from(fd, offset, end)
    except OSError:
        copy.close()
        raise
    return copy


class MemorySpan:
    """The unsent part of a chunk. The whole chunk stays in memory until all is sent."""

    def __init__(self, data: bytes, offset: int = 0) -> None:
        self.rest = memoryview(data)[offset:]
        self.memory = len(data) + PART_OVERHEAD

    @property
    def unsent(self) -> int:
        return len(self.rest)

    def send(self, sink: Sink, most: int) -> int:
        sent = sink.send(self.rest[:most])
        self.rest = self.rest[sent:]
        return sent


Span = MemorySpan | FileSpan


class OutputBuffer:
    """What a client has yet to take, in order."""

    def __init__(self) -> None:
        self._parts: deque[Span] = deque()
        self.unsent = 0
        self.memory = 0

    @property
    def disk(self) -> int:
        return sum(part.disk for part in self._parts if isinstance(part, FileSpan))

    def add(self, part: Span) -> None:
        self.unsent += part.unsent
        if isinstance(part, MemorySpan):
            last = self._parts[-1] if self._parts else None
            if isinstance(last, MemorySpan) and last.unsent + part.unsent < _SMALL_PART:
                part = MemorySpan(b"".join([last.rest, part.rest]))
                self._forget(self._parts.pop())
            self.memory += part.memory
        self._parts.append(part)

    def flush(self, sink: Sink, most: int) -> int:
        """Send until the sink is full or about `most` has gone, and return how much has."""
        total = 0
        while self._parts:
            part = self._parts[0]
            if part.unsent and total < most:
                sent = part.send(sink, most)
                total += sent
                self.unsent -= sent
            if part.unsent:
                break
            self._forget(self._parts.popleft())
        return total

    def spill(self) -> None:
        """Move what is in memory to disk. May be tried again after an `OSError`."""
        parts, index = self._parts, 0
        while index < len(parts):
            part, before = parts[index], parts[index - 1] if index else None
            if isinstance(part, FileSpan):
                index += 1
            elif isinstance(before, Spool) and before.end < _SPOOL_SIZE:
                before.append(part.rest)
                self._forget(part)
                del parts[index]
            else:
                parts.insert(index, Spool())

    def discard(self) -> None:
        while self._parts:
            self._forget(self._parts.pop())
        self.unsent = 0

    def _forget(self, part: Span) -> None:
        if isinstance(part, MemorySpan):
            self.memory -= part.memory
        else:
            part.close()
