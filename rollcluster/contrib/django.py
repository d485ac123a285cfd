"""A Django cache backend: `"BACKEND": "rollcluster.contrib.django.Cache"`.

OPTIONS are STORE ("django"), MAX_SIZE ("128MB") and HOST_LOCKS (False). LOCATION names a cluster
for processes outside it, such as management commands, to attach to; without it they get a private
cache. It also has django-redis's own calls, with that library's results.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache
from django.utils.module_loading import import_string

from rollcluster import cache_sync
from rollcluster.cache.client.process import process_cache
from rollcluster.contrib import django_lock, redis_glob
from rollcluster.contrib.stores import EvictingStore, fitted, require
from rollcluster.errors import CacheValueError
from rollcluster.wire.cache import Unlock

require("django", "4.2")


class Cache(BaseCache):
    def __init__(self, location: str, params: dict[str, Any]) -> None:
        super().__init__(params)
        options = params.get("OPTIONS", {})
        self._evicting = EvictingStore(
            options.get("STORE", "django"), options.get("MAX_SIZE", "128MB"), location
        )
        self._accepts_host_locks = bool(options.get("HOST_LOCKS"))
        reverse = params.get("REVERSE_KEY_FUNCTION") or (lambda key: key.split(":", 2)[2])
        self._reverse_key = reverse if callable(reverse) else import_string(reverse)

    @property
    def _store(self) -> cache_sync.Store:
        return self._evicting.open()

    def get(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        return self._store.get(self._id(key, version), default)

    def set(  # type: ignore[override]
        self,
        key: Any,
        value: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: int | None = None,
        *,
        nx: bool = False,
        xx: bool = False,
    ) -> bool:
        """With `nx` only if the key is free, and with `xx` only if it is taken."""
        if nx:
            return self.add(key, value, timeout, version)
        id, ttl = self._id(key, version), self._ttl(timeout)
        if ttl == 0:
            return self.delete(key, version)
        return self._set_existing(id, value, ttl) if xx else self._set(id, value, ttl)

    def set_many(
        self, data: dict[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[Any]:
        ttl = self._ttl(timeout)
        return [key for key in data if not self._set(self._id(key, version), data[key], ttl)]

    def add(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> bool:
        with _raising_pickles_errors():
            return self._evicting.add(self._id(key, version), value, self._ttl(timeout))

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        if (ttl := self._ttl(timeout)) == 0:
            return self.delete(key, version)
        return self._store.touch(self._id(key, version), ttl)

    def delete(self, key: Any, version: int | None = None) -> bool:
        id = self._id(key, version)
        if self._evicting.remove(id):
            return True
        name = self._lock_name(id)
        holder = django_lock.holder_of(name)
        return holder is not None and bool(process_cache.link.ask(Unlock(name, holder.token)))

    def incr(
        self, key: Any, delta: int = 1, version: int | None = None, ignore_key_check: bool = False
    ) -> int:
        default = 0 if ignore_key_check else _Absent
        return self._store.update(self._id(key, version), _adding(key, delta), default)

    async def aincr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        # Django's own is a get and a set, which is not atomic.
        return await self._store.aupdate(self._id(key, version), _adding(key, delta), _Absent)

    def has_key(self, key: Any, version: int | None = None) -> bool:
        return self._time_left(key, version) is not None

    def clear(self) -> None:
        self._store.clear()

    # django-redis's own

    def lock(
        self,
        key: Any,
        version: int | None = None,
        timeout: float | None = None,
        sleep: float = 0.1,
        blocking: bool = True,
        blocking_timeout: float | None = None,
        thread_local: bool = True,
    ) -> django_lock.Lock:
        """It keeps out this host's processes only. In a fleet, taking it needs HOST_LOCKS."""
        self._evicting.open()
        name, is_strict = self._lock_name(self._id(key, version)), not self._accepts_host_locks
        return django_lock.Lock(name, timeout, blocking, blocking_timeout, thread_local, is_strict)

    def ttl(self, key: Any, version: int | None = None) -> int | None:
        """Whole seconds: 0 with no entry, and None with no lifetime."""
        left = self._time_left(key, version) or 0
        return None if left == math.inf else round(left)

    def pttl(self, key: Any, version: int | None = None) -> int | None:
        left = self._time_left(key, version) or 0
        return None if left == math.inf else round(1000 * left)

    def expire(self, key: Any, timeout: Any, version: int | None = None) -> bool:
        return self.touch(key, timeout, version)

    def pexpire(self, key: Any, timeout: Any, version: int | None = None) -> bool:
        is_number = isinstance(timeout, int | float)
        return self.touch(key, timeout / 1000 if is_number else timeout, version)

    def expire_at(self, key: Any, when: float | datetime, version: int | None = None) -> bool:
        moment = when.timestamp() if isinstance(when, datetime) else when
        return self.touch(key, moment - time.time(), version)

    def pexpire_at(self, key: Any, when: float | datetime, version: int | None = None) -> bool:
        return self.expire_at(key, when if isinstance(when, datetime) else when / 1000, version)

    def persist(self, key: Any, version: int | None = None) -> bool:
        """Say whether there was a lifetime to remove."""
        id = self._id(key, version)
        return self._store.ttl(id) not in (None, math.inf) and self._store.touch(id, None)

    def keys(self, search: str, version: int | None = None) -> list[str]:
        return [self._reverse_key(id) for id in self._matching(search, version, None)]

    def iter_keys(
        self, search: str, itersize: int | None = None, version: int | None = None
    ) -> Iterator[str]:
        yield from self.keys(search, version)

    def delete_pattern(
        self,
        pattern: str,
        version: int | None = None,
        prefix: str | None = None,
        itersize: int | None = None,
    ) -> int:
        ids = self._matching(pattern, version, prefix)
        for id in ids:
            self._store.delete(id)
        return len(ids)

    def _matching(self, pattern: str, version: int | None, prefix: str | None) -> list[str]:
        prefix = self.key_prefix if prefix is None else prefix
        version = self.version if version is None else version
        whole = self.key_func(pattern, redis_glob.escape(prefix), redis_glob.escape(str(version)))
        matches = redis_glob.matcher(whole)
        return [id for id in self._store.keys() if isinstance(id, str) and matches(id)]  # noqa: SIM118

    def _time_left(self, key: Any, version: int | None) -> float | None:
        """In Redis a lock is a key like any other, and apps look at it so."""
        id = self._id(key, version)
        if (left := self._store.ttl(id)) is not None:
            return left
        if (holder := django_lock.holder_of(self._lock_name(id))) is None:
            return None
        return math.inf if holder.ends is None else max(holder.ends - time.monotonic(), 0)

    def _lock_name(self, id: str) -> str:
        return f"the lock {id!r} of store {self._evicting.name!r}"

    def _set_existing(self, id: str, value: Any, ttl: float | None) -> bool:
        def replace(old: Any) -> Any:
            if old is _Absent:
                raise KeyError(id)
            return value

        try:
            with _raising_pickles_errors():
                self._store.update(id, replace, _Absent, ttl)
        except KeyError:
            return False
        if ttl is None:  # `update` has kept the old lifetime
            self._store.touch(id, None)
        return True

    def _set(self, id: str, value: Any, ttl: float | None) -> bool:
        with _raising_pickles_errors():
            return self._evicting.replace(id, value, ttl)

    def _id(self, key: Any, version: int | None) -> str:
        return fitted(self.make_and_validate_key(key, version))

    def _ttl(self, timeout: Any) -> float | None:
        seconds = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        return None if seconds is None else max(seconds, 0)


class _Absent:
    """Stands for no entry. A class is the same object after pickling, and None is a value."""


def _adding(key: Any, delta: int) -> Callable[[Any], int]:
    def add_delta(value: Any) -> int:
        if value is _Absent:
            raise ValueError(f"Key '{key}' not found")
        total: int = value + delta
        return total

    return add_delta


@contextmanager
def _raising_pickles_errors() -> Iterator[None]:
    """As Django's other backends do."""
    try:
        yield
    except CacheValueError as error:
        if error.__cause__:
            raise error.__cause__ from None
        raise
