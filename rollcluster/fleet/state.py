"""The rules of the shared stores. No I/O, and no clock but the log's own timestamps.

Every host applies the same messages to the same state, so all decide alike which conditions hold,
which writes fit, and which entries are evicted. The state lists the entries; the cache holds their
values. Changing a rule changes what a stored log means, and so needs a new format.
"""

import heapq
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator

from rollcluster.cache.limits import CacheLimits, StoreUsage
from rollcluster.errors import CacheFull
from rollcluster.wire import fleet_log as wire
from rollcluster.wire.cache import INTERNAL, Key, Options, cost

CONFLICT = "conflict"  # any other refusal says what is full
DECLARATION_TERM = 180
DISK_FACTOR = 6  # the log, at its longest, for each byte of entries
_RECEIPT_TERM = 3600
_SLACK = 8 * 2**20
_UNLIMITED = 2**63

Listener = Callable[[wire.Put | wire.Publication, bool], None]  # and whether it is an eviction


class SharedState:
    def __init__(self, listener: Listener, summary: wire.Summary) -> None:
        self.listener = listener
        self.summary = summary
        self.stores: defaultdict[str, OrderedDict[Key, wire.Item]] = defaultdict(OrderedDict)
        self.options: dict[str, Options] = {}
        self.limits = CacheLimits(_UNLIMITED)
        self.limits.name = "the shared stores"
        self._expiries: list[tuple[float, int, str, Key]] = []  # a heap, with outdated ones too
        self._ties = itertools.count()
        self._old_versions: dict[tuple[str, Key | None], int] = {}
        self._compute_limits()

    def version(self, store: str, key: Key | None) -> int:
        item = None if key is None else self.stores[store].get(key)
        return item.version if item else 0

    @property
    def needs_compaction(self) -> bool:
        return self._is_longer_than(copies=2, slacks=1) or bool(self._old_versions)

    @property
    def must_hold_writes(self) -> bool:
        """Whether the log may not grow until it is compacted."""
        return self._is_longer_than(copies=3, slacks=2)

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
                if isinstance(record, wire.Put) and not self._holds(record):
                    receipt.refusals[position] = CONFLICT
                    continue
                try:
                    yield from self._decide(record, now)
                except CacheFull as error:
                    receipt.refusals[position] = str(error)
            self.summary.receipts[message.writer] = receipt
        elif isinstance(message, wire.OldRecord) and not receipts:
            yield from self._apply_old(message)

    def add(self, store: str, item: wire.Item) -> None:
        self.stores[store][item.key] = item
        self.limits.add(self.limits.store(store), 1, item.size)
        self._schedule(store, item)

    def _holds(self, put: wire.Put) -> bool:
        return put.expected in (None, self.version(put.store, put.key))

    def _decide(self, record: wire.Record | None, now: float) -> Iterator[None]:
        match record:
            case wire.Put():
                yield from self._put(record)
            case wire.Publication():
                self.listener(record, False)
            case wire.HostDeclaration():
                yield from self._declare(record, now)
            case wire.Reserved():
                self.summary.reserved = record.size
                self._compute_limits()
            case wire.Purged():
                self.summary.purged = max(self.summary.purged, record.size)
                self._old_versions.clear()

    def _put(self, put: wire.Put) -> Iterator[None]:
        store, key, usage = put.store, put.key, self.limits.store(put.store)
        cleared: dict[Key, wire.Item] = {}
        if key is None:
            self.limits.add(usage, -usage.count, -usage.size)
            cleared = self.stores.pop(store, cleared)
        elif put.value is None:
            self._forget(store, key)
        else:
            old = self.stores[store].get(key)
            is_limited = not store.startswith(INTERNAL)  # a full cache must not cost a lease
            if is_limited:
                self.limits.check(usage, put.size, old.size if old else 0)
            self._forget(store, key)
            if is_limited:
                yield from self._evict(usage, put.size, put.pid)
            self.add(store, wire.Item(key, self.summary.sequence, put.size, put.expires))
        self.listener(put, False)
        while cleared:  # freeing them takes time too
            cleared.popitem()
            yield

    def _evict(self, store: StoreUsage | None, growth: int, pid: int) -> Iterator[None]:
        while victim := self.limits.to_evict(store, growth):
            self._remove(victim.name, next(iter(self.stores[victim.name])), pid, is_eviction=True)
            yield

    def _expire(self, now: float) -> Iterator[None]:
        while self._expiries and self._expiries[0][0] <= now:
            expires, _, store, key = heapq.heappop(self._expiries)
            if (item := self.stores[store].get(key)) and item.expires == expires:
                self._remove(store, key, pid=0, is_eviction=False)
            yield
        if len(self._expiries) > self.limits.size / 32 + 1000:  # then most are outdated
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
        self.listener(wire.Put(store, key, value=None, pid=pid), is_eviction)

    def _forget(self, store: str, key: Key) -> None:
        if item := self.stores[store].pop(key, None):
            self.limits.add(self.limits.store(store), -1, -item.size)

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
        for name, options in sorted(self.options.items()):
            if options.evict:  # a max_size of 0 refuses writes, but evicts nothing
                store = self.limits.store(name) if options.max_size else None
                yield from self._evict(store, growth=0, pid=0)

    def _compute_limits(self) -> None:
        """A store's options are the latest takeover's, and all must fit on the smallest host."""
        limits, reserved, before = self.limits, self.summary.reserved, self.options
        ranked = sorted(self.summary.declarations.values(), key=lambda each: each.rank)
        hosts = [each.declared for each in ranked]
        self.options = {store: each for host in hosts for store, each in host.options.items()}
        for store, options in (dict.fromkeys(before, Options()) | self.options).items():
            limits.set_options(limits.store(store), options.max_size, options.evict)
        self._room_on_hubs = _UNLIMITED if reserved is None else reserved // DISK_FACTOR
        on_hosts = min((host.room for host in hosts if host.room is not None), default=_UNLIMITED)
        limits.max_size = min(self._room_on_hubs, on_hosts)
        is_hub_full = self._room_on_hubs < on_hosts
        limits.remedy = (
            "give the hubs more disk" if is_hub_full else "raise cache_max_size on every host"
        )

    def _is_longer_than(self, copies: int, slacks: int) -> bool:
        slack = min(_SLACK, self._room_on_hubs / 2)
        length = self.summary.written - self.summary.purged
        return length > copies * self.limits.size + slacks * slack

    def _apply_old(self, old: wire.OldRecord) -> Iterator[None]:
        versions, store, key, value = self._old_versions, old.store, old.key, old.value
        changed = max(versions.get((store, key), 0), versions.get((store, None), 0))
        if old.unseen is None or old.unseen > changed:
            versions[store, key] = self.summary.sequence
            size = 0 if key is None or value is None else cost(key, value)
            yield from self._put(wire.Put(store, key, value, old.pid, size, old.expires))
