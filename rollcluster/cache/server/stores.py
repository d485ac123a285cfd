"""The master's copy of the cache, with all that follows it: the relay, the file and a fleet."""

import logging
import os
import time

import msgspec

from rollcluster.cache import memory
from rollcluster.cache.server.file import CacheFile, FileState
from rollcluster.cache.server.log import Log, Replay
from rollcluster.cache.server.options import OUTSIDE, RESTORED, Declarations
from rollcluster.cache.server.relay import Relay
from rollcluster.cache.server.table import SharedTable, TableState
from rollcluster.cache.state import CacheChange, CacheState, StoreState
from rollcluster.errors import CacheFull, CacheUnavailable, ConfigError
from rollcluster.settings import Settings
from rollcluster.wire import cache as wire

log = logging.getLogger("rollcluster")

_UNDECLARED = wire.Options()
_NO_MEMORY = "the cache cannot map shared memory: {}; lift `ulimit -f` and `ulimit -v`"


class StoresState(msgspec.Struct):
    table: TableState
    max_size: int
    timeout: float
    stores: list[StoreState] = []
    declarations: Declarations = msgspec.field(default_factory=Declarations)
    options: dict[str, wire.Options] = {}
    own: set[str] = set()
    credit_epoch: int = 0
    has_fleets_entries: bool = False
    was_in_fleet: bool = False
    file: FileState | None = None


class Stores:
    def __init__(self, last: StoresState) -> None:
        try:
            self.table = SharedTable(last.table)
        except OSError as error:
            raise ConfigError(_NO_MEMORY.format(error.strerror)) from None
        self.state: CacheState[int] = CacheState(self.table, self, last.max_size, os.getpid())
        self.state.adopt(last.stores)
        self.relay = Relay(self._begin)
        self.timeout = last.timeout
        self.credit_epoch = last.credit_epoch
        self.is_in_fleet = False
        self.is_loading = False  # the stores that a fleet shares
        self._was_in_fleet = last.was_in_fleet
        self._had_fleets_entries = last.has_fleets_entries
        self._declarations = last.declarations
        self._options = last.options  # in force, where there are any
        self._own = last.own
        self.file = CacheFile(last.file, self.state, self._options) if last.file else None

    @classmethod
    def create(cls, settings: Settings) -> "Stores":
        try:
            table = SharedTable.create(settings.cache_max_size)
        except OSError as error:
            raise ConfigError(_NO_MEMORY.format(error.strerror)) from None
        return cls(StoresState(table.hand_over(), settings.cache_max_size, settings.cache_timeout))

    def hand_over(self) -> StoresState:
        return StoresState(
            table=self.table.hand_over(),
            max_size=self.state.max_size,
            timeout=self.timeout,
            stores=list(self.state.stores.values()),
            declarations=self._declarations,
            options=self._options,
            own=self._own,
            credit_epoch=self.credit_epoch,
            has_fleets_entries=self.is_in_fleet and not self.is_loading,
            was_in_fleet=self.is_in_fleet,
            file=self.file.hand_over() if self.file else None,
        )

    def begin(self) -> None:
        """By now it is known whether there is a fleet."""
        self._set_timeout(self.timeout)
        self.ask_for_patience(self.timeout)
        if self.is_in_fleet != self._was_in_fleet:
            self.void_credit()
            for store in list(self.state.stores):
                self._limit(store)
        # After a restart the last master's copy serves, as it would through a loss of NATS.
        if self.is_in_fleet and not self._had_fleets_entries:
            self.is_loading = True
            self.table.stamp_all()
            for store in filter(self.is_shared, list(self.state.stores)):
                self.state.impose(CacheChange(store, pid=os.getpid()))  # the log will refill it

    def ask_for_patience(self, seconds: float) -> None:
        """No call times out for that long."""
        self.table.set_word(
            memory.PATIENT_UNTIL_MS, int((time.monotonic() + min(seconds, 1e9)) * 1000)
        )

    # Options

    def options(self, store: str) -> wire.Options:
        return self._options.get(store, _UNDECLARED)

    def is_shared(self, store: str) -> bool:
        return self.is_in_fleet and not self.options(store).local

    def declare(self, store: str, generation: int, options: wire.Options) -> None:
        if self._declarations.declare(store, generation, options, store in self.state.stores):
            self._enforce(store)

    def make_own(self, store: str) -> None:
        """It is the master's, whatever releases declare."""
        self._own.add(store)
        self._enforce(store)

    @property
    def latest(self) -> int:
        """The generation that took over last."""
        return self._declarations.latest

    def generations(self) -> set[int]:
        """Those of releases whose options may count."""
        declared = self._declarations.declared.values()
        return {generation for each in declared for generation in each if generation > OUTSIDE}

    def take_over(self, generation: int, settings: Settings) -> None:
        self._declarations.take_over(generation)
        for store in self._declarations.declared:
            self._enforce(store)
        self._set_timeout(settings.cache_timeout)
        if settings.cache_max_size != self.state.max_size:
            self.void_credit()
            self.state.max_size = settings.cache_max_size

    def end(self, generation: int) -> None:
        for store in self._declarations.end(generation):
            self._enforce(store)

    def void_credit(self) -> None:
        self.credit_epoch += 1
        self.table.set_word(memory.CREDIT_EPOCH, self.credit_epoch)

    def _enforce(self, store: str) -> None:
        is_own = store in self._own
        options = wire.Options(local=True) if is_own else self._declarations.in_force(store)
        if options != self.options(store):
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

    def _set_timeout(self, timeout: float) -> None:
        self.timeout = timeout
        self.table.set_word(memory.TIMEOUT_MS, int(min(timeout, 1e9) * 1000))

    # A fleet

    def mark_loaded(self) -> None:
        self.is_loading = False

    def check_loaded(self, store: str) -> None:
        if self.is_loading and self.is_shared(store):
            raise CacheUnavailable(
                f"store {store!r} is not loaded, since this host has yet to reach NATS; "
                "see `rollcluster status`"
            )

    # What the state tells and asks

    def observes(self, store: str) -> bool:
        return self.file is not None or store in self.relay.stores

    def changed(self, change: CacheChange) -> None:
        if self.file:
            self.file.record(change)
        if change.store in self.relay.stores:
            if event := self.state.event_of(change):
                self.relay.changed(event)
            else:
                self.relay.report_gap(lambda source: source == wire.Source(change.store))

    def admit(self, size: int) -> None:
        if self.file:
            self.file.admit(size)
        try:
            self.table.make_space(size)
        except OSError as error:
            raise CacheFull(_NO_MEMORY.format(error.strerror)) from None

    def _begin(self, watch: wire.Watch) -> wire.Begin:
        return wire.Begin(watch.token, self.table.version, not self.state.count(watch.source.name))

    # Keeping the entries

    def load_file(self, path: str) -> None:
        file = CacheFile(FileState(os.path.realpath(path)), self.state, self._options)
        found, is_current = file.open(), False
        if os.fstat(found.fd).st_size:
            is_current = self.load(found, f"the cache_file {path}").is_whole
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

    def _drop_excess(self) -> None:
        """The file may come from a larger cache."""
        state, dropped = self.state, 0
        while state.shrink():
            pass
        for store in sorted(state.stores.values(), key=lambda store: -store.size):
            for key in state.keys(store.name):
                if state.size <= state.max_size:
                    break
                state.impose(CacheChange(store.name, key, pid=os.getpid()))
                dropped += 1
        if dropped:
            log.warning("%d entries of the cache_file are dropped; raise cache_max_size", dropped)

    def close_file(self) -> None:
        if self.file:
            self.file.close()
            self.file = None

    def load(self, source: Log, what: str) -> Replay:
        replay = Replay(source, self.state)
        for store, options in replay.options.items():
            self.declare(store, RESTORED, options)
        if replay.damage:
            outcome = "has an older state" if replay.is_whole else "starts empty"
            log.warning("cannot read all of %s: %s; the cache %s", what, replay.damage, outcome)
        return replay

    def dump(self, target: Log) -> None:
        if self.file:
            self.file.bring_up_to_date()
        target.begin()
        target.append_whole(self.state, self._options)
