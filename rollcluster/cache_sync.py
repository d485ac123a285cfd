"""An in-memory cache that every worker of a cluster agrees on.

The functions here act on the default store; `store(name)` gives others with the same methods.
Outside a cluster they act on a store that is private to the process.
"""

import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rollcluster.app.context import context
from rollcluster.cache.client import lifecycle
from rollcluster.cache.client.codec import Id, Lifetime
from rollcluster.cache.client.listeners import Change
from rollcluster.cache.client.locks import AsyncHostLock, HostLock
from rollcluster.cache.client.memoize import memoized
from rollcluster.cache.client.process import process_cache
from rollcluster.cache.client.store import Store
from rollcluster.cache.client.topics import (
    Subscription,
    TopicMessage,
    apublish,
    asubscribe,
    publish,
    subscribe,
)
from rollcluster.common import discovery
from rollcluster.config.fields import parse_size
from rollcluster.errors import CacheFull, CacheUnavailable, CacheValueError, LockError, LockTimeout
from rollcluster.wire.cache import Options

__all__ = [
    "AsyncHostLock",
    "CacheFull",
    "CacheUnavailable",
    "CacheValueError",
    "Change",
    "HostLock",
    "Id",
    "LockError",
    "LockTimeout",
    "Store",
    "Subscription",
    "TopicMessage",
    "aadd",
    "aclear",
    "add",
    "adelete",
    "aget",
    "aincr",
    "alock",
    "apop",
    "apublish",
    "asave",
    "asubscribe",
    "atouch",
    "attach",
    "attl",
    "aupdate",
    "clear",
    "delete",
    "get",
    "incr",
    "items",
    "keys",
    "lock",
    "memoize",
    "on_change",
    "pop",
    "publish",
    "save",
    "store",
    "subscribe",
    "touch",
    "ttl",
    "update",
]  # fmt: skip

P = ParamSpec("P")
R = TypeVar("R")

_stores: dict[str, Store] = {}


def store(
    name: str = "default",
    *,
    max_size: int | str | None = None,
    evict: bool = False,
    local: bool = False,
) -> Store:
    """The store of that name. `max_size` is bytes, or text like "64MB".

    When it or the whole cache is full, a store raises CacheFull, or with `evict` drops the entries
    that have been used least of late. In a fleet, a `local` store stays on its host. A call with no
    option leaves the store as it is.
    """
    if name not in _stores:
        if not isinstance(name, str) or not re.fullmatch(r"[ -~]{1,100}", name):
            raise CacheValueError(f"a store cannot be named {name!r}; use up to 100 ASCII letters")
        _stores.setdefault(name, Store(name))
    if max_size is not None or evict or local:
        size = None if max_size is None else _size(max_size)
        process_cache.declare(name, Options(size, bool(evict), bool(local)))
    return _stores[name]


def lock(id: Id, timeout: Lifetime = None) -> HostLock:
    """The lock of that id, which all processes of this host share. It is not a fleet's.

    `timeout` is how long to wait for it: without end by default, and with 0 not at all. It is held
    until it is released or its process ends, and cannot be taken again by its holder.
    """
    return HostLock(id, timeout)


def alock(id: Id, timeout: Lifetime = None) -> AsyncHostLock:
    """Like `lock`, for `async with`."""
    return AsyncHostLock(id, timeout)


def memoize(
    *,
    ttl: Lifetime = None,
    across_releases: bool = False,
    timeout: float = 60,
    store: Store | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Cache a sync or async function's results by its arguments, computing each once.

    Other callers wait up to `timeout` seconds for the one that computes. A new release computes
    afresh unless `across_releases` is set. Results live in an evicting store of 64 MB, or `store`.
    """
    results = store or _memoize_store()
    options = process_cache.options.get(results.name, Options())
    if not options.local:  # each host has its own releases, and its own locks
        raise CacheValueError(f"memoize needs a local store; give {results!r} local=True")
    return lambda function: memoized(function, results, ttl, across_releases, timeout)


def attach(name: str) -> None:
    """Join the running cluster of that name, from a script. Raises NotRunning without it."""
    discovery.find(name)
    lifecycle.start_afresh()
    context.attach(lambda: str(discovery.find(name, waits=False)["address"]))
    lifecycle.connect()


def _size(given: int | str) -> int:
    try:
        return parse_size(str(given))
    except ValueError as error:
        raise CacheValueError(f"max_size: {error}") from None


def _memoize_store() -> Store:
    return store("memoize", max_size="64MB", evict=True, local=True)


_default = store()
get, aget = _default.get, _default.aget
save, asave = _default.save, _default.asave
delete, adelete = _default.delete, _default.adelete
add, aadd = _default.add, _default.aadd
incr, aincr = _default.incr, _default.aincr
update, aupdate = _default.update, _default.aupdate
pop, apop = _default.pop, _default.apop
touch, atouch = _default.touch, _default.atouch
ttl, attl = _default.ttl, _default.attl
clear, aclear = _default.clear, _default.aclear
items = _default.items
keys = _default.keys
on_change = _default.on_change
