"""The rules by which every host reads the log, on seeded logs."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from rollcluster.fleet.snapshots import LogLoader, snapshot_messages
from rollcluster.fleet.state import CONFLICT, DECLARATION_TERM
from rollcluster.wire import fleet_log as wire
from rollcluster.wire.base import encode
from rollcluster.wire.cache import Options


class Log:
    """A log, and a host that has read it from the start."""

    def __init__(self):
        self.messages, self.now, self.host = [], 0, LogLoader(1)
        self.state, self._numbers = self.host.state, itertools.count(1)

    def append(self, message):
        self.messages.append((self.now, encode(message)))
        self.host.apply(self.read(len(self.messages)))

    def read(self, sequence):
        now, data = self.messages[sequence - 1]
        return wire.LogEntry(sequence, now, len(data), wire.decode(data))

    def write(self, record):
        self.append(wire.RecordBatch("writer", next(self._numbers), [record]))
        return self.state.summary.receipts["writer"].refusals.get(0)

    def keys(self, store):
        return list(self.state.stores[store])


def put(store, key, size=10, **more):
    return wire.Put(store, key, "value", 1, size, **more)


def contents(loader):
    stores = {store: list(items.values()) for store, items in loader.state.stores.items() if items}
    values = {store: values for store, values in loader.values.items() if values}
    return stores, values, loader.state.summary, loader.state.limits.size


STORES, KEYS = st.sampled_from("st"), st.sampled_from(["a", "b", "c", 1, b"u"])
PUTS = st.builds(
    wire.Put,
    STORES,
    KEYS,
    st.integers(0, 99),
    st.just(1),
    st.integers(10, 40),
    st.none() | st.integers(0, 60).map(float),
    st.sampled_from([None, None, None, 0, 3]),
)
REMOVALS = st.builds(wire.Put, STORES, st.none() | KEYS, st.none(), st.just(1))
OPTIONS = st.dictionaries(
    STORES, st.builds(Options, st.none() | st.integers(20, 90), st.booleans())
)
DECLARES = st.builds(
    wire.HostDeclaration,
    st.sampled_from("xy"),
    st.integers(40, 200),
    OPTIONS,
    st.sampled_from(["", "1"]),
)
RECORDS = st.lists(st.one_of(PUTS, PUTS, PUTS, REMOVALS, DECLARES), max_size=20)


@settings(max_examples=150)
@given(RECORDS, RECORDS, RECORDS)
def test_a_host_that_loads_a_snapshot_written_among_other_writes_ends_like_the_rest(
    before, during, after
):
    log = Log()

    def write(record):
        log.now += 1
        size = log.state.limits.size
        log.write(record)
        assert log.state.limits.size <= max(log.state.limits.max_size, size)

    for record in put("s", "first"), *before:
        write(record)
    first = len(log.messages) + 1
    for message in snapshot_messages(log.state, lambda s, key: log.host.values[s][key], 30):
        for record in during[:4]:
            write(record)
        del during[:4]
        log.append(message)
        log.append(message)  # as after a timeout
    for record in after:
        write(record)

    joiner = LogLoader(first)
    for sequence in range(first, len(log.messages) + 1):
        joiner.apply(log.read(sequence))
    assert contents(joiner) == contents(log.host)


def test_a_snapshot_whose_start_was_purged_is_not_loaded():
    log = Log()
    log.write(put("s", "a"))
    for message in snapshot_messages(log.state, lambda *_: "value", 30):
        log.append(message)
    joiner = LogLoader(3)
    joiner.apply(log.read(3))
    assert joiner.state is None


def test_of_two_writers_that_saw_the_same_state_only_the_first_counts():
    log = Log()
    assert [log.write(put("s", "n", expected=0)) for _ in range(2)] == [None, CONFLICT]


def test_a_batch_that_is_stored_again_does_not_bring_a_deleted_entry_back():
    log, batch = Log(), wire.RecordBatch("slow", 1, [put("s", "session")])
    log.append(batch)
    log.write(wire.Put("s", "session", None, 1))
    log.append(batch)
    assert log.keys("s") == []


def test_the_latest_takeover_sets_a_stores_limit_until_its_host_is_gone():
    log, small, large = Log(), {"s": Options(20, True)}, {"s": Options(40, True)}
    log.write(wire.HostDeclaration("x", None, small, "1"))
    log.write(wire.HostDeclaration("y", None, large, "1"))
    log.write(wire.HostDeclaration("x", None, small, "1"))  # only repeated
    log.write(wire.HostDeclaration("starting", None, small))
    log.write(wire.HostDeclaration("not using it", None, {}, "1"))
    for key in "abcde":
        log.write(put("s", key))
    assert log.keys("s") == [*"bcde"]
    log.write(wire.HostDeclaration("x", None, small, "2"))
    assert log.keys("s") == [*"de"]
    log.now += DECLARATION_TERM
    log.write(wire.HostDeclaration("not using it", None, {}, "1"))
    assert log.state.options == {}


def test_the_smallest_host_bounds_all_stores_but_not_leases_or_shrinking_writes():
    log = Log()
    log.write(wire.HostDeclaration("x", 30, {"pages": Options(None, True)}, "1"))
    log.write(wire.HostDeclaration("y", 1000, {}, "1"))
    for record in put("pages", "p"), put("kept", "a"), put("kept", "b"), put("kept", "c"):
        assert log.write(record) is None
    assert log.keys("pages") == []
    assert "raise cache_max_size" in log.write(put("kept", "d"))
    assert log.write(put("rollcluster.leases", "job")) is None
    assert log.write(put("kept", "a", size=9)) is None


def test_a_full_fleet_evicts_from_its_largest_store_and_of_equals_the_first_by_name():
    log = Log()
    log.write(wire.HostDeclaration("x", 50, dict.fromkeys("cba", Options(None, True)), "1"))
    for store, key in "c1", "c2", "b1", "b2", "a1":
        log.write(put(store, key))
    left = []
    for key in range(4):
        log.write(put("kept", key))
        left.append("".join(store + key for store in "abc" for key in log.keys(store)))
    assert left == ["a1b2c1c2", "a1b2c2", "b2c2", "c2"]


def test_entries_expire_by_the_logs_time_and_rewrites_leave_nothing_behind():
    log = Log()
    log.write(put("s", "brief", expires=5.0))
    for _ in range(3000):
        log.write(put("s", "renewed", expires=100.0))
    assert len(log.state._expiries) < 1100
    log.now = 5
    log.write(None)
    assert log.keys("s") == ["renewed"]


def test_records_of_format_1_are_judged_as_they_were_then():
    loader = LogLoader(7)  # what came before was deleted
    old = [("cleared", 1, None), (None, None, None), ("n", 1, 9), ("n", 2, 9), ("m", 3, 8)]
    for sequence, (key, value, unseen) in enumerate(old, 7):
        message = wire.OldRecord("s", key, value, None, 1, unseen)
        loader.apply(wire.LogEntry(sequence, 0, 1, message))
    assert loader.values == {"s": {"n": 1}}
    assert loader.state.needs_compaction
