"""What a worker is doing, in a file in memory that the master can read even if the worker is stuck.

The file is a header, then one slot for each request in flight. A request writes its own slot, so
it shows even if it never lets another thread run. Its timings only go on a list, which `publish`
adds to the header's histograms a few times a second.
"""

import mmap
import os
import re
import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

# The histograms' upper bounds in seconds. One more bucket takes what is above the last.
BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
MAX_SHOWN = 16_384  # further requests in flight share the last slot
MAX_FAILURES = 20  # kinds in one report; further errors are counted under an empty path

_BUCKETS = len(BOUNDS) + 1
_HISTOGRAM = struct.Struct(f"{_BUCKETS}Qd")
_GAUGES = struct.Struct("QQ")  # threads, queued
_SLOTS_USED = struct.Struct("Q")
# The method, the target, whether it is a stream, and the start.
# The start is written last, and is 0 in a free slot.
_SLOT = struct.Struct("16p231p?d")
_NO_START = struct.pack("d", 0)
_START_AT = _SLOT.size - len(_NO_START)
_STREAM_AT = _START_AT - 1

_LATENCY_AT = 0
_QUEUE_WAIT_AT = _LATENCY_AT + _HISTOGRAM.size
_GAUGES_AT = _QUEUE_WAIT_AT + _HISTOGRAM.size
_SLOTS_USED_AT = _GAUGES_AT + _GAUGES.size
_HEADER_SIZE = _SLOTS_USED_AT + _SLOTS_USED.size
_FILE_SIZE = _HEADER_SIZE + MAX_SHOWN * _SLOT.size  # only the pages in use take memory

_UNPRINTABLE = re.compile(rb"[^!-~]")


class Histogram(NamedTuple):
    counts: tuple[int, ...] = (0,) * _BUCKETS  # for each bucket alone, not cumulative
    seconds: float = 0  # the sum of all that was counted

    def plus(self, other: "Histogram") -> "Histogram":
        counts = tuple(a + b for a, b in zip(self.counts, other.counts, strict=True))
        return Histogram(counts, self.seconds + other.seconds)

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Histogram":
        ordered = sorted(samples)
        ends = [0, *(bisect_right(ordered, bound) for bound in BOUNDS), len(ordered)]
        return cls(tuple(end - start for start, end in pairwise(ends)), sum(samples))


class RunningRequest(NamedTuple):
    method: str
    path: str  # printable ASCII, without the query, and cut if it is long
    began: float  # on the monotonic clock, which all processes share
    is_stream: bool = False  # its answer has begun and goes on, so its age means nothing


class FailedRequest(NamedTuple):
    method: str
    path: str  # empty for the engine's own 503s, and for errors past `MAX_FAILURES`
    timed_out: bool
    times: int


class Activity(NamedTuple):
    """One reading. The histograms cover the worker's life."""

    running: tuple[RunningRequest, ...] = ()  # the oldest first
    latency: Histogram = Histogram()
    queue_wait: Histogram = Histogram()  # empty if the engine has no queue that we can see
    threads: int = 0  # 0 for an event loop
    queued: int = 0  # requests that wait for a thread

    @property
    def busy_threads(self) -> int:
        return min(len(self.running), self.threads)


class ActivityWriter:
    """The worker's side. Any thread may record, and one at a time may publish."""

    def __init__(self, fd: int | None = None) -> None:
        """With no file, nobody else can read it."""
        if fd is not None:
            os.ftruncate(fd, _FILE_SIZE)
        self._memory = mmap.mmap(-1 if fd is None else fd, _FILE_SIZE)
        self._unused = iter(range(MAX_SHOWN))
        self._free: list[int] = []  # slots, each by its offset in the file
        self._latencies: list[float] = []
        self._waits: list[float] = []
        self._latency = self._queue_wait = Histogram()
        self._failures: Counter[tuple[str, str, bool]] = Counter()
        self.errors = 0
        self.record_wait = self._waits.append
        """Takes the seconds for which a request waited for a thread."""

    @property
    def requests(self) -> int:
        """How many have ended."""
        return sum(self._latency.counts) + len(self._latencies)

    def begin(self, method: bytes, target: bytes, now: float) -> int:
        """Show a request, and return its slot for `end`. Readers leave out the target's query."""
        try:
            slot = self._free.pop()
        except IndexError:
            slot = self._new_slot()
        _SLOT.pack_into(self._memory, slot, method, target, False, now)
        return slot

    def end(self, slot: int, seconds: float) -> None:
        self._memory[slot + _START_AT : slot + _SLOT.size] = _NO_START
        self._free.append(slot)
        self._latencies.append(seconds)

    def mark_stream(self, slot: int) -> None:
        self._memory[slot + _STREAM_AT] = True

    def count_error(self, method: bytes = b"", target: bytes = b"") -> None:
        """A request got a 5xx, or its answer broke off because the app raised."""
        self.errors += 1
        kind = printable(method), _path_of(target), False
        has_room = kind in self._failures or len(self._failures) < MAX_FAILURES
        self._failures[kind if has_room else ("", "", False)] += 1

    def count_timeout(self, method: bytes, target: bytes) -> None:
        """A request has passed `timeout`. If it then fails, that is counted too."""
        self._failures[printable(method), _path_of(target), True] += 1

    def count_refusal(self) -> None:
        """The engine answered 503 by itself, with no `begin` or `end`."""
        self._latencies.append(0.0)
        self.count_error()

    def take_failures(self) -> tuple[FailedRequest, ...]:
        """Those since the last call."""
        return tuple(
            FailedRequest(*kind, self._failures.pop(kind)) for kind in list(self._failures)
        )

    def set_queue(self, *, threads: int, queued: int) -> None:
        _GAUGES.pack_into(self._memory, _GAUGES_AT, threads, queued)

    def publish(self) -> None:
        self._latency = self._latency.plus(Histogram.of(_take_all(self._latencies)))
        self._queue_wait = self._queue_wait.plus(Histogram.of(_take_all(self._waits)))
        both = (_HISTOGRAM.pack(*h.counts, h.seconds) for h in (self._latency, self._queue_wait))
        self._memory[:_GAUGES_AT] = b"".join(both)  # pack_into would show zeros for a moment

    def forget(self) -> None:
        """Drop what is not yet published, such as a warm-up."""
        self._latencies.clear()
        self._waits.clear()
        self._failures.clear()
        self.errors = 0

    def running(self) -> tuple[RunningRequest, ...]:
        (used,) = _SLOTS_USED.unpack_from(self._memory, _SLOTS_USED_AT)
        slots = self._memory[_HEADER_SIZE : _HEADER_SIZE + used * _SLOT.size]
        return _running(slots, slots)

    def _new_slot(self) -> int:
        number = next(self._unused, MAX_SHOWN - 1)
        (used,) = _SLOTS_USED.unpack_from(self._memory, _SLOTS_USED_AT)
        _SLOTS_USED.pack_into(self._memory, _SLOTS_USED_AT, max(used, number + 1))
        return _HEADER_SIZE + number * _SLOT.size


def read_activity(fd: int) -> Activity:
    """The master's side. It holds nothing, and never waits for the worker."""
    header = _read_header(fd)
    (used,) = _SLOTS_USED.unpack_from(header, _SLOTS_USED_AT)
    size = min(used, MAX_SHOWN) * _SLOT.size
    return Activity(
        _running(os.pread(fd, size, _HEADER_SIZE), os.pread(fd, size, _HEADER_SIZE)),
        _histogram(header, _LATENCY_AT),
        _histogram(header, _QUEUE_WAIT_AT),
        *_GAUGES.unpack_from(header, _GAUGES_AT),
    )


def read_timings(fd: int) -> tuple[Histogram, Histogram]:
    """Only the latency and the queue wait, at a cost that does not grow with the load."""
    header = _read_header(fd)
    return _histogram(header, _LATENCY_AT), _histogram(header, _QUEUE_WAIT_AT)


def _read_header(fd: int) -> bytes:
    header = os.pread(fd, _HEADER_SIZE, 0)
    for _ in range(3):  # two readings differ if one met a write
        previous, header = header, os.pread(fd, _HEADER_SIZE, 0)
        if header == previous:
            break
    return header.ljust(_HEADER_SIZE, b"\0")  # the file is empty until the worker begins


def _take_all(samples: list[float]) -> list[float]:
    """Other threads may append meanwhile."""
    taken = samples[:]
    del samples[: len(taken)]
    return taken


def _histogram(header: bytes, offset: int) -> Histogram:
    *counts, seconds = _HISTOGRAM.unpack_from(header, offset)
    return Histogram(tuple(counts), seconds)


def _running(slots: bytes, again: bytes) -> tuple[RunningRequest, ...]:
    """A slot that differs between two readings may be half written, and its request is brief."""
    pairs = zip(_SLOT.iter_unpack(slots), _SLOT.iter_unpack(again), strict=True)
    found = [
        RunningRequest(printable(method), _path_of(target), began, is_stream)
        for (method, target, is_stream, began), second in pairs
        if began and (method, target, is_stream, began) == second
    ]
    return tuple(sorted(found, key=lambda request: request.began))


def _path_of(target: bytes) -> str:
    return printable(target[:_STREAM_AT].partition(b"?")[0])


def printable(raw: bytes) -> str:
    return _UNPRINTABLE.sub(lambda found: b"%%%02X" % ord(found.group()), raw).decode()
