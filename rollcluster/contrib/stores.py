"""What the adapters do alike."""

import hashlib
import importlib.metadata
import logging
import re
from contextlib import suppress
from typing import Any

from rollcluster import cache_sync
from rollcluster.app.context import context
from rollcluster.cache.client.codec import MISSING, is_valid_key
from rollcluster.errors import CacheFull, CacheValueError
from rollcluster.wire.cache import MAX_ID_SIZE

log = logging.getLogger("rollcluster")


def require(library: str, lowest: str) -> None:
    """So that an old one fails the import, and with it the reload, and not the first request."""
    found = importlib.metadata.version(library)
    if _numbers(found) < _numbers(lowest):
        raise ImportError(
            f"rollcluster's adapter needs {library} {lowest} or later, not {found}; upgrade it"
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def join(cluster: str) -> None:
    """Attach to the cluster of that name, if there is a name and this process has no cluster."""
    if cluster and not context.has_master:
        cache_sync.attach(cluster)


class EvictingStore:
    """`cluster` is the name of the one to attach to, if this process has none."""

    def __init__(self, name: str, max_size: int | str, cluster: str) -> None:
        self.name = name
        self._store = cache_sync.store(name, max_size=max_size, evict=True)
        self._cluster = cluster

    def open(self) -> cache_sync.Store:
        # Not in __init__: a command such as `migrate` builds its backends before a first start too.
        join(self._cluster)
        return self._store

    def replace(self, id: str, value: Any, ttl: float | None) -> bool:
        """Save the value, or else leave no older one in its place, and say which.

        A `ttl` of 0 is over at once.
        """
        if ttl != 0:
            try:
                self.open().save(id, value, ttl)
            except (CacheFull, CacheValueError) as error:
                if error.__cause__:  # it cannot be pickled, which is the caller's bug
                    raise
                log.warning("%r is not cached: %s", id, error)
            else:
                return True
        self.open().delete(id)
        return ttl == 0

    def add(self, id: str, value: Any, ttl: float | None) -> bool:
        if ttl == 0:
            return id not in self.open()
        with suppress(CacheFull):
            return self.open().add(id, value, ttl)
        return False

    def remove(self, id: str) -> bool:
        """Say whether it was there."""
        return self.open().pop(id, MISSING) is not MISSING


def fitted(key: object) -> str:
    """An id for any key. Keys often hold a client's text, which may be too long or not Unicode."""
    text = str(key)
    if is_valid_key(text):
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    # Its beginning stays, for patterns to match.
    return text[: MAX_ID_SIZE - len(digest)].encode(errors="replace").decode() + digest
