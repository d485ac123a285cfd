"""The rules of the shared stores. No I/O, and no clock but the log's own timestamps.

Every host applies the same messages to the same state, so all decide alike which conditions hold,
which writes fit, and which entries are evicted. The state lists the entries; the cache holds their
values. Changing a rule changes what a stored log means, and so needs a new format.
"""

import heapq
import itertools
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Generator, Iterator

from rollcluster.wire import fleet_log as wire
from rollcluster.wire.cache import INTERNAL, Key, Options, cost

CONFLICT = "conflict"  # any other refusal says what is full
DECLARATION_TERM = 180
DISK_FACTOR = 6  # the log, at its longest, for each byte of entries
_RECEIPT_TERM = 3600
_SLACK = 8 * 2**20
_NO_OPTIONS = Options()

Listener = Callable[[wire.Put | wire.Publication, bool], None]  # and whether it is an eviction


class SharedState:
    def __init__(self, listener: Listener, summary: wire.Summary) -> None:
        self.listener = listener
        self.summary = summary
        self.stores: defaultdict[str, OrderedDict[Key, wire.Item]] = defaultdict(OrderedDict)
        self.size = 0
        self._sizes: Counter[str] = Counter()
        self._expiries: list[tuple[float, int, str, Key]] = []  # a heap, with outdated ones too
        self._ties = itertools.count()
        self._old_versions: dict[tuple[str, Key | None], int] = {}
        self._compute_limits()

    def version(self, store: str, key: Key | None) -> int:
        item = None if key is None else self.stores[store].get(key)
        return item.version if item else 0

    @property
    def needs_compaction(self) -> bool:
        return self._is_longer_than(2, 1) or bool(self._old_versions)

    @property
    def must_hold_writes(self) -> bool:
        """Whether the log may not grow until it is compacted."""
        return self._is_longer_than(3, 2)

    def apply(self, logged: wire.LogEntry) -> None:
        for _ in self.apply_in_steps(logged):
            pass

    def apply_in_steps(self, logged: wire.LogEntry) -> Iterator[None]:
        """One message may remove a million entries. The summary is right only after the last."""
        self.summary.sequence = logged.sequence
        self.summary.written += logged.size
        message, now, receipts = logged.message, logged.time, self.summary.receipts
        if isinstance(message, wire.RecordBatch):
            if (last := receipts.get(message.writer)) and message.number <= last.number:
                return
            receipt = wire.Receipt(message.number, {}, now)
            yield from self._expire(now)
            for position, record in enumerate(message.records):
                if record and (refusal := (yield from self._decide(record, now))):
                    receipt.refusals[position] = refusal
            self.summary.receipts[message.writer] = receipt
        elif isinstance(message, wire.OldRecord) and not receipts:
            yield from self._apply_old(message)

    def add(self, store: str, item: wire.Item) -> None:
        self.stores[store][item.key] = item
        self._sizes[store] += item.size
        self.size += item.size
        self._schedule(store, item)

    def _decide(self, record: wire.Record, now: float) -> Generator[None, None, str | None]:
        summary = self.summary
        match record:
            case wire.Put():
                if record.expected not in (None, self.version(record.store, record.key)):
                    return CONFLICT
                return (yield from self._put(record))
            case wire.Publication():
                self.listener(record, False)
            case wire.HostDeclaration():
                yield from self._declare(record, now)
            case wire.Reserved():
                summary.reserved = record.size
                self._compute_limits()
            case wire.Purged():
                summary.purged = max(summary.purged, record.size)
                self._old_versions.clear()
        return None

    def _put(self, put: wire.Put) -> Generator[None, None, str | None]:
        store, key = put.store, put.key
        cleared: dict[Key, wire.Item] = {}
        if key is None:
            self.size -= self._sizes.pop(store, 0)
            cleared = self.stores.pop(store, cleared)
        elif put.value is None:
            self._forget(store, key)
        else:
            is_limited = not store.startswith(INTERNAL)  # a full cache must not cost a lease
            if is_limited and (refusal := self._refusal(store, key, put.size)):
                return refusal
            self._forget(store, key)
            if is_limited:
                yield from self._evict(store, put.size, put.pid)
            self.add(store, wire.Item(key, self.summary.sequence, put.size, put.expires))
        self.listener(put, False)
        while cleared:  # freeing them takes time too
            cleared.popitem()
            yield
        return None

    def _refusal(self, store: str, key: Key, size: int) -> str | None:
        old, options = self.stores[store].get(key), self.options.get(store, _NO_OPTIONS)
        growth = size - old.size if old and not options.evict else size
        kept = 0 if options.evict else self._sizes[store]
        if growth > 0 and options.max_size is not None and kept + growth > options.max_size:
            return (
                f"{size} more bytes do not fit in store {store!r} ({self._sizes[store]} of "
                f"{options.max_size} used); delete entries, raise its max_size, or let it evict"
            )
        if growth <= 0 or self.size + growth <= self.room:
            return None
        if self.size + growth - sum(self._sizes[name] for name in self._evicting) <= self.room:
            return None
        is_hub_full = self._room_on_hubs < self._room_on_hosts
        remedy = "give the hubs more disk" if is_hub_full else "raise cache_max_size on every host"
        return (
            f"{size} more bytes do not fit in the shared stores ({self.size} of {self.room} used); "
            f"delete entries, give them a ttl, or {remedy}"
        )

    def _evict(self, store: str, size: int, pid: int) -> Iterator[None]:
        """Make room for `size` more bytes in that store, as far as eviction can."""
        options = self.options.get(store, _NO_OPTIONS)
        while options.evict and self._sizes[store] + size > (options.max_size or math.inf):
            self._remove(store, next(iter(self.stores[store])), pid, is_eviction=True)
            yield
        while self.size + size > self.room and self._evicting:
            largest = max(self._evicting, key=lambda name: self._sizes[name])
            if not self.stores[largest]:
                return
            self._remove(largest, next(iter(self.stores[largest])), pid, is_eviction=True)
            yield

    def _expire(self, now: float) -> Iterator[None]:
        while self._expiries and self._expiries[0][0] <= now:
            expires, _, store, key = heapq.heappop(self._expiries)
            if (item := self.stores[store].get(key)) and item.expires == expires:
                self._remove(store, key, 0, is_eviction=False)
            yield
        if len(self._expiries) > self.size / 32 + 1000:  # then most are outdated
            outdated, self._expiries = self._expiries, []
            while outdated:
                outdated.pop()
                yield
            for store, items in list(self.stores.items()):
                for item in items.values():
                    self._schedule(store, item)
                    yield

    def _schedule(self, store: str, item: wire.Item) -> None:
        if item.expires is not None:
            heapq.heappush(self._expiries, (item.expires, next(self._ties), store, item.key))

    def _remove(self, store: str, key: Key, pid: int, is_eviction: bool) -> None:
        self._forget(store, key)
        self.listener(wire.Put(store, key, None, pid), is_eviction)

    def _forget(self, store: str, key: Key) -> None:
        if item := self.stores[store].pop(key, None):
            self._sizes[store] -= item.size
            self.size -= item.size

    def _declare(self, new: wire.HostDeclaration, now: float) -> Iterator[None]:
        summary, old = self.summary, self.summary.declarations.get(new.node)
        rank = summary.sequence if new.takeover else 0
        if old and old.declared.takeover == new.takeover:
            rank = old.rank
        summary.declarations[new.node] = wire.RankedDeclaration(new, rank, now)
        summary.declarations = {
            node: each
            for node, each in summary.declarations.items()
            if now < each.time + DECLARATION_TERM
        }
        summary.receipts = {
            id: each for id, each in summary.receipts.items() if now < each.time + _RECEIPT_TERM
        }
        self._compute_limits()
        for store in self._evicting:
            yield from self._evict(store, 0, 0)

    def _compute_limits(self) -> None:
        """A store's options are the latest takeover's, and all must fit on the smallest host."""
        reserved = self.summary.reserved
        ranked = sorted(self.summary.declarations.values(), key=lambda each: each.rank)
        hosts = [each.declared for each in ranked]
        self.options = {store: each for host in hosts for store, each in host.options.items()}
        self._evicting = sorted(store for store, each in self.options.items() if each.evict)
        self._room_on_hubs = math.inf if reserved is None else reserved // DISK_FACTOR
        rooms = [host.room for host in hosts if host.room is not None]
        self._room_on_hosts = min(rooms, default=math.inf)
        self.room = min(self._room_on_hubs, self._room_on_hosts)

    def _is_longer_than(self, copies: int, slacks: int) -> bool:
        slack = min(_SLACK, self._room_on_hubs / 2)
        return self.summary.written - self.summary.purged > copies * self.size + slacks * slack

    def _apply_old(self, old: wire.OldRecord) -> Iterator[None]:
        versions, store, key, value = self._old_versions, old.store, old.key, old.value
        changed = max(versions.get((store, key), 0), versions.get((store, None), 0))
        if old.unseen is None or old.unseen > changed:
            versions[store, key] = self.summary.sequence
            size = 0 if key is None or value is None else cost(key, value)
            yield from self._put(wire.Put(store, key, value, old.pid, size, old.expires))
