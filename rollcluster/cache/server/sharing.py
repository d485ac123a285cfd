"""What a fleet needs of the cache, to keep the stores that are not local the same on every host.

The fleet's log orders such a store's writes and decides its evictions. The server then only holds
the entries, and removes those whose lifetime is over.
"""

import time
from collections.abc import Callable, Iterator
from typing import Protocol

from rollcluster.cache.server.stores import Stores
from rollcluster.cache.server.writers import Writer
from rollcluster.cache.state import CacheChange
from rollcluster.errors import CacheError
from rollcluster.wire import cache as wire
from rollcluster.wire.cache import Entry, Key, Options, Value


class Write:
    """A process's write to a shared store. It waits for one call of `succeed` or `fail`."""

    def __init__(self, stores: Stores, request: wire.Write, writer: Writer, ticket: int) -> None:
        self.store = request.store
        self.key = None if type(request) is wire.Clear else request.key
        self.pid = writer.pid
        # Whether what `resolve` gives depends on the key's present entry.
        self.is_conditional = type(request) in (wire.Swap, wire.Incr, wire.Touch, wire.Pop)
        self._state = stores.state
        self._request = request
        self._writer = writer
        self._ticket = ticket
        self._result = None

    def resolve(self) -> CacheChange | None:
        """The change that it would make now, if any. It may raise CacheValueError."""
        self._result, change = self._state.resolve(self._request, self.pid, time.monotonic())
        return change

    def succeed(self) -> None:
        """Give the caller the result of the last `resolve`."""
        self._writer.answer(self._ticket, self._result)

    def fail(self, error: CacheError) -> None:
        self._writer.refuse(self._ticket, error)


class Fleet(Protocol):
    """The server calls these. None of them may block."""

    def write(self, write: Write) -> None: ...

    async def publish(self, topic: str, value: Value, pid: int) -> None:
        """Have every host `deliver` it, this one too, or raise a CacheError."""


class SharedStores:
    """The fleet calls these."""

    def __init__(
        self, stores: Stores, settle_soon: Callable[[], None], hold: Callable[[bool], None]
    ) -> None:
        self.hold = hold  # while held, the fleet is given no more requests; they wait
        self.limits: dict[str, int | None] = {}
        self._stores = stores
        self._state = stores.state
        self._settle_soon = settle_soon

    @property
    def timeout(self) -> float:
        """How long a caller waits for its write."""
        return self._stores.timeout

    @property
    def max_size(self) -> int:
        """This host's `cache_max_size`."""
        return self._state.max_size

    def names(self) -> list[str]:
        """All stores, local ones too."""
        return list(self._state.stores)

    def options(self, store: str) -> Options:
        """What this host's releases ask of the store."""
        return self._stores.options(store)

    def keys(self, store: str) -> Iterator[Key]:
        """The store may change meanwhile."""
        return self._state.keys(store)

    def get(self, store: str, key: Key) -> Entry | None:
        """It may have expired a moment ago; see `wire.live`."""
        return self._state.get(store, key)

    def room(self) -> int:
        """`max_size`, less what local stores hold and cannot evict."""
        kept = (store for store in self._state.stores.values() if not store.evict)
        return self.max_size - sum(store.size for store in kept if self.options(store.name).local)

    def apply(self, change: CacheChange, evicted: bool = False) -> None:
        """Make a change from the log, for which local stores may soon evict. It cannot fail.

        `evicted` counts a deletion in the stats.
        """
        self._state.impose(change, evicted)
        self._settle_soon()

    def show_limit(self, store: str, max_size: int | None) -> None:
        """The limit that the fleet's log has decided, for the stats."""
        self.limits[store] = max_size

    def deliver(self, topic: str, value: Value, pid: int) -> None:
        """Pass a published message to this host's subscribers."""
        self._stores.relay.published(wire.Published(topic, value, pid))

    def report_gap(self) -> None:
        """Tell all subscribers that messages may have been missed."""
        self._stores.relay.report_gap(lambda source: source.is_topic)

    def mark_loaded(self) -> None:
        """Until this, reads of shared stores raise CacheUnavailable."""
        self._stores.mark_loaded()
        self._settle_soon()
