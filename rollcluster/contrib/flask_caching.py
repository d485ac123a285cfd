"""A Flask-Caching backend: `CACHE_TYPE = "rollcluster.contrib.flask_caching.Cache"`.

CACHE_OPTIONS are `max_size` ("128MB") and `cluster`, which names a cluster for a process outside it
to attach to. Each CACHE_KEY_PREFIX has a store of its own.
"""

from datetime import timedelta
from typing import Any

from flask import Flask
from flask_caching.backends.base import BaseCache

from rollcluster.contrib.stores import EvictingStore, fitted, require

require("flask-caching", "2.1")

Timeout = int | timedelta | None


class Cache(BaseCache):
    """When it is full, it evicts."""

    def __init__(
        self, store: str, max_size: int | str = "128MB", cluster: str = "", **options: Any
    ) -> None:
        super().__init__(**options)
        self._store = EvictingStore(store, max_size, cluster)

    @classmethod
    def factory(
        cls, app: Flask, config: dict[str, Any], args: list[Any], kwargs: dict[str, Any]
    ) -> "Cache":
        return cls(config.get("CACHE_KEY_PREFIX") or "flask_cache", *args, **kwargs)

    def get(self, key: str) -> Any:
        return self._store.open().get(fitted(key))

    def has(self, key: str) -> bool:
        return fitted(key) in self._store.open()

    def set(self, key: str, value: Any, timeout: Timeout = None) -> bool:
        return self._store.replace(fitted(key), value, self._ttl(timeout))

    def add(self, key: str, value: Any, timeout: Timeout = None) -> bool:
        return self._store.add(fitted(key), value, self._ttl(timeout))

    def delete(self, key: str) -> bool:
        return self._store.remove(fitted(key))

    def clear(self) -> bool:
        self._store.open().clear()
        return True

    def inc(self, key: str, delta: int = 1) -> int:
        return self._store.open().incr(fitted(key), delta)

    def dec(self, key: str, delta: int = 1) -> int:
        return self.inc(key, -delta)

    def _ttl(self, timeout: Timeout) -> float | None:
        """To Flask-Caching 0 means for ever, and less than 0 means not at all."""
        given = self.default_timeout if timeout is None else timeout
        seconds = given.total_seconds() if isinstance(given, timedelta) else given
        return max(seconds, 0) if seconds else None
