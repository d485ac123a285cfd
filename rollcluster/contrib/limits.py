"""A storage for `limits`, and so for Flask-Limiter and slowapi. Importing this registers its URI.

`rollcluster://NAME` names a cluster for a process outside it to attach to. The options are `store`
("limits") and `max_size` ("64MB").
"""

import math
import time
from array import array
from bisect import bisect_left
from typing import NamedTuple
from urllib.parse import urlsplit

from limits import storage

from rollcluster.contrib.stores import EvictingStore, fitted, require
from rollcluster.errors import CacheUnavailable, NotRunning, RollclusterError

require("limits", "4.1")

URI = "rollcluster://"


class _OverLimit(Exception):
    pass


class _Window(NamedTuple):
    """The sliding window that holds the present."""

    counter: str  # the id of its count
    previous: int  # the count of the window before
    left: float  # seconds until it ends


class Storage(storage.Storage, storage.MovingWindowSupport, storage.SlidingWindowCounterSupport):
    """Counts for all workers together. If it fills, it forgets the clients that have been quiet."""

    STORAGE_SCHEME = ["rollcluster"]  # noqa: RUF012

    def __init__(
        self,
        uri: str | None = URI,
        wrap_exceptions: bool = False,
        store: str = "limits",
        max_size: int | str = "64MB",
    ) -> None:
        super().__init__(uri, wrap_exceptions)
        self._store = EvictingStore(store, max_size, urlsplit(uri or URI).netloc)

    @property
    def base_exceptions(self) -> type[Exception]:
        return RollclusterError

    def check(self) -> bool:
        try:
            self._store.open().touch("", None)  # only a write is sure to reach the master
        except (CacheUnavailable, NotRunning):
            return False
        return True

    def reset(self) -> int:
        count = len(self._store.open())
        self._store.open().clear()
        return count

    def clear(self, key: str) -> None:
        for kind in "fixed", "moving":
            self._store.open().delete(_id(kind, key))

    # A fixed window is a counter that expires.

    def incr(self, key: str, expiry: int, amount: int = 1, elastic_expiry: bool = False) -> int:
        count = self._store.open().incr(_id("fixed", key), amount, ttl=expiry)
        if elastic_expiry:  # a strategy of limits 4
            self._store.open().touch(_id("fixed", key), expiry)
        return count

    def get(self, key: str) -> int:
        return int(self._store.open().get(_id("fixed", key), 0))

    def get_expiry(self, key: str) -> float:
        return time.time() + (self._store.open().ttl(_id("fixed", key)) or 0)

    # A moving window is the times of its hits, oldest first.

    def acquire_entry(self, key: str, limit: int, expiry: int, amount: int = 1) -> bool:
        def hit(saved: bytes | None) -> bytes:
            times = _recent_times(saved, expiry)
            if len(times) + amount > limit:
                raise _OverLimit
            return (times + array("d", [time.time()]) * amount).tobytes()

        store, id = self._store.open(), _id("moving", key)
        try:
            hit(store.get(id))  # a client that is over its limit then costs no write
            store.update(id, hit, ttl=expiry)
        except _OverLimit:
            return False
        return True

    def get_moving_window(self, key: str, limit: int, expiry: int) -> tuple[float, int]:
        times = _recent_times(self._store.open().get(_id("moving", key)), expiry)
        return (times[0] if times else time.time()), len(times)

    # Sliding windows follow each other from a client's first hit, the origin. Each has a counter,
    # which counts for less and less while the next window passes.

    def acquire_sliding_window_entry(
        self, key: str, limit: int, expiry: int, amount: int = 1
    ) -> bool:
        if amount > limit:
            return False
        store, origin_id = self._store.open(), _id("origin", key)
        if (origin := store.get(origin_id)) is None:
            store.add(origin_id, now := time.time(), ttl=2 * expiry)
            origin = store.get(origin_id, now)
        window = self._window(key, origin, expiry)
        room = limit - math.floor(window.previous * window.left / expiry)
        if store.get(window.counter, 0) + amount > room:
            return False
        lifetime = window.left + expiry
        if store.incr(window.counter, amount, ttl=lifetime) > room:
            store.incr(window.counter, -amount, ttl=lifetime)  # another worker came first
            return False
        if (store.ttl(origin_id) or 0) < expiry:  # it must last as long as this counter
            store.touch(origin_id, lifetime)
        return True

    def get_sliding_window(self, key: str, expiry: int) -> tuple[int, float, int, float]:
        store = self._store.open()
        if (origin := store.get(_id("origin", key))) is None:
            return 0, 0, 0, 0
        counter, previous, left = self._window(key, origin, expiry)
        return previous, left, store.get(counter, 0), left + expiry

    def clear_sliding_window(self, key: str, expiry: int) -> None:
        self._store.open().delete(_id("origin", key))

    def _window(self, key: str, origin: float, expiry: int) -> _Window:
        number, elapsed = divmod(max(time.time() - origin, 0), expiry)
        previous = self._store.open().get(_id(f"{origin}+{number - 1}", key), 0)
        return _Window(_id(f"{origin}+{number}", key), previous, expiry - elapsed)


def _id(kind: str, key: str) -> str:
    """With its kind, since a new release may count the same key by another strategy."""
    return fitted(f"{kind}:{key}")


def _recent_times(saved: bytes | None, expiry: int) -> "array[float]":
    times = array("d", saved or b"")
    return times[bisect_left(times, time.time() - expiry) :]
