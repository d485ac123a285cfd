"""The master's state, its shared memory and a reader of that, against a plain model."""

import os
import random
from contextlib import suppress
from io import FileIO
from unittest import mock

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollcluster.cache import memory
from rollcluster.cache.client import reader as reading
from rollcluster.cache.client.private_table import PrivateTable
from rollcluster.cache.server import arena, listing
from rollcluster.cache.server.options import Declarations
from rollcluster.cache.server.table import SharedTable, TableState
from rollcluster.cache.state import CacheChange, CacheState, NotYet
from rollcluster.errors import CacheError
from rollcluster.wire import cache as wire
from rollcluster.wire.cache import Entry, Options


class Rig:
    """It also keeps the model, from the changes alone."""

    def __init__(self, max_size):
        self.model = {"plain": {}, "evicting": {}}
        self.listing = None
        self.table = SharedTable.create(max_size)
        self.state = CacheState(self.table, self, max_size, 0)
        self.files = [FileIO(fd, "r+") for fd in (self.table.versions_fd, self.table.data_fd)]
        self.reader = reading.Reader(self.table.id, *self.files)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for file in self.files:
            file.close()

    def admit(self, size):
        pass

    def changed(self, change):
        if self.listing:
            self.listing.note(change)
        store, key, entry = change.store, change.key, change.entry
        if key is None:
            self.model[store].clear()
        elif entry is None:
            del self.model[store][key]
        else:
            self.model[store][key] = entry

    def restart(self):
        text = msgspec.msgpack.encode(self.table.hand_over())
        self.table = SharedTable(msgspec.msgpack.decode(text, type=TableState))
        last = self.state.limits
        self.state = CacheState(self.table, self, last.max_size, 0, last.stores.values())

    def put(self, store, key, value, expires=0.0):
        self.state.impose(CacheChange(store, key, None if value is None else Entry(value, expires)))

    def settle(self):
        while self.table.tidy():
            pass
        self.table.settle(self.table.copy_stamps())


def entry_in(found):
    return None if found.value is None else Entry(found.value, found.expires)


def living(entries, now):
    return {key for key, entry in entries.items() if not entry.has_expired(now)}


KEYS = [*range(5), "0", "é", "", b"\0" * 16, b"\2" * 16]
OPERATIONS = st.tuples(
    st.sampled_from(["save"] * 5 + ["delete", "incr", "touch", "clear", "wait", "restart"]),
    st.sampled_from(["plain", "evicting"]),
    st.sampled_from(KEYS),
    st.sampled_from([7, "", "text", "x" * 100, b"y" * 100, b"z" * 600]),
    st.sampled_from([None, 0.5, 3, 2**14 + 1]),
)


@settings(max_examples=60)
@given(st.lists(OPERATIONS, min_size=20, max_size=80))
def test_limits_hold_and_a_reader_sees_what_the_changes_say(operations):
    with Rig(3000) as rig, mock.patch.object(arena, "_FREE_WASTE", 0):  # so that records move
        state, model, now, held = rig.state, rig.model, 100.0, {}
        state.limit("evicting", 1500, evict=True)
        for verb, store, key, value, ttl in operations:
            expires, plain_before = now + ttl if ttl else 0.0, dict(model["plain"])
            if verb == "wait":
                now += ttl or 1
                while state.expire(now):
                    pass
            elif verb == "restart":
                rig.restart()
                state = rig.state
            else:
                write = {
                    "save": wire.SaveBroadcast(store, key, Entry(value, expires)),
                    "delete": wire.DeleteBroadcast(store, key),
                    "incr": wire.Incr(store, key, 1, expires),
                    "touch": wire.Touch(store, key, expires),
                    "clear": wire.Clear(store),
                }[verb]
                with suppress(CacheError):
                    state.decide(write, 0, now)
                    assert verb != "save" or model[store][key] == write.entry
            sizes = {
                name: sum(wire.cost(key, entry.value) for key, entry in entries.items())
                for name, entries in model.items()
            }
            assert state.limits.size == sum(sizes.values()) <= 3000
            assert sizes["evicting"] <= 1500
            if store != "plain" or verb not in ("delete", "clear"):  # nothing live goes unasked
                assert living(plain_before, now) <= set(model["plain"])
            for name, entries in model.items():
                assert state.query(wire.Count(name), now) == len(living(entries, now))
                assert set(state.keys(name)) == set(entries)
            for (name, each), found in held.items():
                is_current = rig.reader.stamps[found.bucket] == found.stamp
                assert not is_current or entry_in(found) == model[name].get(each)
            rig.settle()
            held = {(name, each): rig.reader.read(name, each) for name in model for each in KEYS}
            for (name, each), found in held.items():
                assert entry_in(found) == model[name].get(each)
        while state.expire(now + 2**15):
            pass
        assert not any(entry.expires for each in model.values() for entry in each.values())


def test_a_fleets_entry_that_expired_before_this_machine_booted_is_gone():
    with Rig(3000) as rig:
        rig.put("plain", "claim", 5, expires=-100.0)
        assert rig.state.decide(wire.Swap("plain", "claim", None, Entry(1)), 0, 30.0) is True


def test_a_read_that_stalls_at_any_step_gives_the_right_value_or_none():
    """Meanwhile the entry is deleted, and another takes its place in memory."""
    for stall_at in range(3):
        with Rig(2**20) as rig:
            rig.put("plain", "a", "first")
            rig.settle()
            steps = iter(range(9))

            def stall(steps=steps, stall_at=stall_at, rig=rig):
                if next(steps) == stall_at:
                    rig.put("plain", "a", None)
                    rig.put("plain", "b", "other")
                    rig.put("plain", "a", "third")
                    rig.settle()

            with mock.patch.object(reading, "monotonic", stall):
                found = rig.reader.read("plain", "a")
            assert (found and found.value) == [None, None, "first"][stall_at]


def test_long_chains_and_a_file_that_has_grown_are_read_right(monkeypatch):
    monkeypatch.setattr("rollcluster.cache.server.table._MIN_HEADS", memory.BUCKETS)
    with Rig(1000) as rig:
        for number in range(5000):
            rig.put("plain", number, number)
        for number in range(4):
            rig.put("evicting", number, bytes([number]) * 20 * 2**20)
        for number in range(0, 5000, 3):
            rig.put("plain", number, None)
        rig.settle()
        assert os.fstat(rig.table.data_fd).st_size > memory.RECORDS + 64 * 2**20
        assert rig.reader.read("evicting", 3) is None  # it finds that it must map more
        assert rig.reader.read("evicting", 3).value == rig.model["evicting"][3].value
        assert [rig.reader.read("plain", n).value for n in range(5000)] == [
            n if n % 3 else None for n in range(5000)
        ]


@pytest.mark.parametrize("seed", range(20))
def test_a_listing_under_writes_is_the_store_as_it_was_at_the_end(seed):
    dice = random.Random(seed)
    with (
        Rig(2**20) as rig,
        mock.patch.object(arena, "_FREE_WASTE", 0),
        mock.patch.object(listing, "_PART_SIZE", 2000),
    ):
        rig.state.limit("evicting", 20_000, evict=True)

        def change(count):
            for _ in range(count):
                value = dice.choice([None, "x" * dice.randrange(200), dice.randrange(9)])
                key = None if dice.random() < 0.004 else dice.randrange(150)
                rig.put("evicting", key, value)
                rig.reader.read("evicting", dice.randrange(150))
            rig.settle()

        change(200)
        merged = {}
        rig.listing = listing.StoreListing(rig.table, wire.ListEntries("evicting", True), 1)
        while True:
            part = rig.listing.next_part(0)
            merged = part.entries if part.is_first else merged | part.entries
            if part.is_last:
                break
            change(seed)
        assert {k: Entry(v) for k, v in merged.items() if v is not None} == rig.model["evicting"]


@pytest.mark.parametrize("is_shared", [True, False])
def test_no_call_removes_more_than_a_few_hundred_entries(is_shared):
    with Rig(2**30) as rig:
        state = rig.state = rig.state if is_shared else CacheState(PrivateTable(), rig, 2**30, 0)
        state.limit("evicting", 2**20, evict=True)
        for number in range(7000):
            rig.put("evicting", number, number)
            rig.put("plain", number, number, 5.0)

        def save_large():
            with suppress(NotYet):
                large = Entry("x" * 2**19)
                return state.decide(wire.SaveBroadcast("evicting", "large", large), 0, 1)
            return True

        def finish(step, store):
            counts = [state.count(store)]
            while step():
                counts.append(state.count(store))
                assert counts[-2] - counts[-1] <= 501
            assert len(counts) > 3

        finish(save_large, "evicting")
        assert state.table.get("evicting", "large")
        state.limit("evicting", 2**19 + 1000, evict=True)
        finish(state.shrink, "evicting")
        assert state.stores["evicting"].size <= 2**19 + 1000
        finish(lambda: state.query(wire.Count("plain"), 7) is None, "plain")
        assert not rig.model["plain"]


def test_a_candidate_may_set_up_a_store_or_raise_a_limit_and_nothing_else():
    declarations = Declarations()
    declarations.declare("old", 1, Options(100, True), is_used=False)
    declarations.take_over(1)

    def in_force():
        return [declarations.in_force(store) for store in ("old", "new", "used")]

    for generation, size in (2, 500), (3, 50):
        declarations.declare("old", generation, Options(size, False, True), is_used=True)
        declarations.declare("new", generation, Options(10), is_used=False)
        declarations.declare("used", generation, Options(10, True), is_used=True)
        assert in_force() == [Options(max(size, 100), True), Options(10), Options()]
        if generation == 2:
            declarations.end(2)
            assert in_force() == [Options(100, True), Options(), Options()]
    declarations.take_over(3)
    declarations.take_over(4)
    assert in_force() == [Options(50, False, True), Options(10), Options(10, True)]
    declarations.end(3)
    assert in_force() == [Options(100, True), Options(), Options()]
