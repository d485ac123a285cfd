"""The master's copy of the cache, with all that follows it: the relay, listings and the file.

In a fleet, the log orders the writes of all but local stores, and decides their evictions. This
copy then only holds their entries, and removes those whose lifetime is over.
"""

import logging
import os
import time
from collections.abc import Callable
from typing import Protocol

import msgspec

from rollcluster.cache import memory
from rollcluster.cache.limits import StoreUsage
from rollcluster.cache.server.file import CacheFile, FileState
from rollcluster.cache.server.listing import StoreListing
from rollcluster.cache.server.log import Log, Unreadable, changes_in
from rollcluster.cache.server.options import RESTORED, Declarations
from rollcluster.cache.server.relay import Relay
from rollcluster.cache.server.table import SharedTable, TableState
from rollcluster.cache.state import CacheChange, CacheState
from rollcluster.errors import CacheFull, CacheUnavailable, ConfigError
from rollcluster.settings import Settings
from rollcluster.wire import cache as wire
from rollcluster.wire.fleet import DIRECTORY_STORE

log = logging.getLogger("rollcluster")

_UNDECLARED = wire.Options()
_NO_MEMORY = "the cache cannot map shared memory: {}; lift `ulimit -f` and `ulimit -v`"


class Fleet(Protocol):
    def submit(
        self, request: wire.Write | wire.PublishMessage, pid: int, reply: Callable[[object], None]
    ) -> None:
        """Raise NotYet, or else call `reply` once, with the result or a CacheError."""

    def max_size_of(self, store: str) -> int | None: ...


class StoresState(msgspec.Struct):
    max_size: int
    table: TableState | None = None
    stores: list[StoreUsage] = []
    declarations: Declarations = msgspec.field(default_factory=Declarations)
    options: dict[str, wire.Options] = {}
    is_in_fleet: bool = False
    is_loading: bool = False
    file: FileState | None = None


class Stores:
    def __init__(self, last: StoresState) -> None:
        try:
            self.table = (
                SharedTable(last.table) if last.table else SharedTable.create(last.max_size)
            )
        except OSError as error:
            raise ConfigError(_NO_MEMORY.format(error.strerror)) from None
        self.state = CacheState(self.table, self, last.max_size, os.getpid(), last.stores)
        self.relay = Relay(self.state)
        self.listings: set[StoreListing] = set()
        self.fleet: Fleet | None = None
        self.is_loading = last.is_loading  # the stores that a fleet shares
        self.declarations = last.declarations
        self._was_in_fleet = last.is_in_fleet
        self._options = last.options | {DIRECTORY_STORE: wire.Options(local=True)}  # in force
        self.file = CacheFile(last.file, self.state, self._options) if last.file else None

    def hand_over(self) -> StoresState:
        return StoresState(
            max_size=self.state.limits.max_size,
            table=self.table.hand_over(),
            stores=list(self.state.stores.values()),
            declarations=self.declarations,
            options=self._options,
            is_in_fleet=self.fleet is not None,
            is_loading=self.is_loading,
            file=self.file.hand_over() if self.file else None,
        )

    def begin(self) -> None:
        """By now it is known whether there is a fleet."""
        self.ask_for_patience(self.timeout)
        # Otherwise the last master's copy serves, as it would through a loss of NATS.
        if (self.fleet is not None) != self._was_in_fleet:
            self.is_loading = self.fleet is not None
            self.void_credit()
            self.table.stamp_all()
            for store in list(self.state.stores):
                self._limit(store)
                if self.is_shared(store):
                    self.state.impose(CacheChange(store, pid=os.getpid()))  # the log will refill it

    # What processes read in shared memory

    @property
    def timeout(self) -> float:
        return self.table.words[memory.TIMEOUT_MS] / 1000

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self.table.words[memory.TIMEOUT_MS] = int(min(seconds, 1e9) * 1000)

    def ask_for_patience(self, seconds: float) -> None:
        """No call times out for that long."""
        self.table.words[memory.PATIENT_UNTIL_MS] = int((time.monotonic() + seconds) * 1000)

    def void_credit(self) -> None:
        self.table.words[memory.CREDIT_EPOCH] += 1

    def settle(self, stamps: bytes) -> None:
        if not self.is_loading:  # until then readers must ask, and meet `check_loaded`
            self.table.settle(stamps)

    def check_loaded(self, store: str) -> None:
        if self.is_loading and self.is_shared(store):
            raise CacheUnavailable(
                f"store {store!r} is not loaded, since this host has yet to reach NATS; "
                "see `rollcluster status`"
            )

    # Options

    def options(self, store: str) -> wire.Options:
        """What this host's releases ask of the store."""
        return self._options.get(store, _UNDECLARED)

    def is_shared(self, store: str) -> bool:
        return self.fleet is not None and not self.options(store).local

    def declare(self, store: str, generation: int, options: wire.Options) -> None:
        if store == DIRECTORY_STORE:  # it is the master's own
            return
        if self.declarations.declare(store, generation, options, store in self.state.stores):
            self._enforce(store)

    def take_over(self, generation: int, settings: Settings) -> None:
        self.declarations.take_over(generation)
        for store in self.declarations.declared:
            self._enforce(store)
        self.timeout = settings.cache_timeout
        if settings.cache_max_size != self.state.limits.max_size:
            self.void_credit()
            self.state.limits.max_size = settings.cache_max_size

    def end(self, generation: int) -> None:
        for store in self.declarations.end(generation):
            self._enforce(store)

    def _enforce(self, store: str) -> None:
        if (options := self.declarations.in_force(store)) != self.options(store):
            self._options[store] = options
            if options == _UNDECLARED:
                del self._options[store]
            self.void_credit()
            if self.file:
                self.file.note_new_options()
            self._limit(store)

    def _limit(self, store: str) -> None:
        limits = _UNDECLARED if self.is_shared(store) else self.options(store)
        self.state.limit(store, limits.max_size, limits.evict)

    # What the state tells and asks

    def changed(self, change: CacheChange) -> None:
        if self.file:
            self.file.record(change)
        if change.store in self.relay.stores:
            self.relay.changed(change)
        for listing in self.listings:
            listing.note(change)

    def admit(self, size: int) -> None:
        if self.file:
            self.file.admit(size)
        try:
            self.table.make_space(size)
        except OSError as error:
            raise CacheFull(_NO_MEMORY.format(error.strerror)) from None

    # Keeping the entries

    def load_file(self, path: str) -> None:
        file = CacheFile(FileState(os.path.realpath(path)), self.state, self._options)
        found, is_current = file.open(), False
        if os.fstat(found.fd).st_size:
            is_current = self.load(found, f"the cache_file {path}")
            if not found.end:
                log.warning("it is kept as %s", file.set_aside(".unreadable"))
        self.file = file
        file.start(is_current)
        self._drop_excess()

    def go_on_with_file(self, path: str | None, last_path: str | None) -> None:
        """After a restart. Whatever is wrong with the file is only logged."""
        path = path and os.path.realpath(path)
        if self.file and self.file.path == path:
            return
        # Unless the last master was given the real path, a symlink may have led it to another file.
        was_kept = self.file is None and last_path == path
        self.close_file()
        if path:
            self.file = CacheFile(FileState(path), self.state, self._options)
            self.file.carry_on(is_current=was_kept)

    def close_file(self) -> None:
        if self.file:
            self.file.close()
            self.file = None

    def load(self, source: Log, what: str) -> bool:
        """Fill an empty cache, as far as the log can be read. Say whether it held a whole one."""
        options: dict[str, wire.Options] = {}
        is_whole, damage = False, None
        try:
            for batch in source.read():
                for change in changes_in(batch):
                    self.state.impose(change)
                options = options if batch.options is None else batch.options
                is_whole |= batch.is_whole
        except Unreadable as error:
            damage = str(error)
        if not is_whole:
            damage = damage or "it is cut short"
            for store in list(self.state.stores):
                self.state.impose(CacheChange(store))
        if damage:
            outcome = "has an older state" if is_whole else "starts empty"
            log.warning("cannot read all of %s: %s; the cache %s", what, damage, outcome)
        for store, each in options.items():
            self.declare(store, RESTORED, each)
        return is_whole

    def dump(self, target: Log) -> None:
        if self.file:
            self.file.bring_up_to_date()
        target.begin()
        target.append_whole(self.state, self._options)

    def _drop_excess(self) -> None:
        """The file may come from a larger cache."""
        state, dropped = self.state, 0
        while state.shrink():
            pass
        for store in sorted(state.stores.values(), key=lambda store: -store.size):
            for key in state.keys(store.name):
                if state.limits.free >= 0:
                    break
                state.impose(CacheChange(store.name, key, pid=os.getpid()))
                dropped += 1
        if dropped:
            log.warning("%d entries of the cache_file are dropped; raise cache_max_size", dropped)
