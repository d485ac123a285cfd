"""`cache_file`: stops, kills, damage and a full disk."""

import asyncio
import random
import resource
import shutil
import signal
import stat
import time
from contextlib import suppress

import psutil
import pytest

from rollcluster.cache.server import file
from rollcluster.cache.server.stores import Stores, StoresState
from rollcluster.cache.state import CacheChange
from rollcluster.errors import ConfigError
from rollcluster.wire import cache as wire
from tests.support.site import RemoteError, until

FLAG = "--cache-file=cache.db"


def test_the_cache_outlasts_a_stop_and_a_kill_and_belongs_to_one_cluster(site):
    cluster = site.run("wsgi", FLAG, workers=1)
    cluster.eval("[cache_sync.save(n, [n], ttl=ttl) for n, ttl in enumerate([None, 1000, 0.2, 9])]")
    cluster.eval("cache_sync.delete(3), cache_sync.store('other').incr('é')")
    second = site.cli("run", "probe:wsgi", "-b", "127.0.0.1:0", "--name=second", FLAG)
    assert (second.returncode, "another cluster uses" in second.stderr) == (2, True)
    assert cluster.stop() == 0
    assert stat.S_IMODE((site.path / "cache.db").stat().st_mode) == 0o600

    cluster = site.run("wsgi", FLAG, workers=1)
    assert cluster.eval("cache_sync.items()") == [[0, [0]], [1, [1]]]
    assert 900 < cluster.eval("cache_sync.ttl(1)") < 1000
    cluster.eval("[cache_sync.save('busy', b'x' * 100_000) and 0 for _ in range(200)]")
    cluster.eval("cache_sync.store('other').incr('é')")
    promised = time.monotonic() + 1
    until(lambda: (site.path / "cache.db").stat().st_size < 8 * 2**20)
    until(lambda: time.monotonic() > promised)
    cluster.signal(signal.SIGKILL)
    until(lambda: not site.leftovers())

    cluster = site.run("wsgi", FLAG, workers=1)
    read = "cache_sync.store('other').get('é'), len(cache_sync.get('busy'))"
    assert cluster.eval(read) == [2, 100_000]
    assert "WARNING" not in cluster.log


def test_a_full_disk_refuses_saves_and_loses_none_that_it_took(site):
    cluster = site.run("wsgi", FLAG, workers=1)
    resource.prlimit(cluster.pid, resource.RLIMIT_FSIZE, (2 * 2**20, resource.RLIM_INFINITY))
    fill = "[note('saved', n) for n in range(9999) if cache_sync.save(n, 'x' * 1000)]"
    with pytest.raises(RemoteError, match=r"CacheFull.*cache_file"):
        cluster.eval(fill)
    saved = len(site.notes("saved"))
    assert cluster.eval("len(cache_sync.store())") == saved > 1000
    cluster.eval(f"[cache_sync.delete(n) for n in range(10, {saved})]")

    def has_room():
        with suppress(RemoteError):
            return cluster.eval("len(cache_sync.save('after', 'x' * 1_000_000))")
        return False

    until(has_room)
    assert cluster.stop() == 0
    assert site.run("wsgi", FLAG, workers=1).eval("cache_sync.keys()") == [*range(10), "after"]


def opened(path, max_size=2**20):
    stores = Stores(StoresState(max_size))
    stores.load_file(str(path))
    return stores


def contents(stores):
    return dict(stores.state.entries("s"))


def change_at_random(stores, dice):
    for _ in range(5):
        entry = dice.choice([None, wire.Entry(dice.randbytes(30)), wire.Entry(dice.randrange(99))])
        stores.state.impose(CacheChange("s", dice.randrange(20), entry))
    stores.file.tick()
    return contents(stores)


def test_damage_gives_an_older_state_or_an_empty_cache(tmp_path, caplog):
    path, dice = tmp_path / "cache", random.Random(1)

    async def check():
        stores = opened(path)
        states = [{}] + [change_at_random(stores, dice) for _ in range(30)]
        stores.close_file()
        whole, outcomes = path.read_bytes(), set()
        for at in [0, 19, 22, *dice.sample(range(len(whole) - 100), 15)]:
            flipped = bytes([whole[at] ^ 1]) + whole[at + 1 :]
            for rest in flipped, b"\0" * 64 + whole[at + 64 :], b"":
                path.write_bytes(whole[:at] + rest)
                caplog.clear()
                stores = opened(path)
                outcomes.add(states.index(contents(stores)))
                assert "cannot read" in caplog.text or not rest
                changed = change_at_random(stores, dice)
                stores.close_file()
                stores = opened(path)
                assert contents(stores) == changed
                stores.close_file()
        assert len(outcomes) > 5
        assert (tmp_path / "cache.unreadable").exists()

    asyncio.run(check())


def test_changes_during_a_compaction_are_kept_and_a_smaller_cache_leaves_entries_out(tmp_path):
    path, dice = tmp_path / "cache", random.Random(1)

    async def check():
        stores = opened(path, 2**30)
        first = path.stat().st_ino
        for number in [*range(30)] * 4:
            stores.state.impose(CacheChange("s", number, wire.Entry(dice.randbytes(100_000))))
        while path.stat().st_ino == first:
            expected = change_at_random(stores, dice)
            await asyncio.sleep(0)
        stores.close_file()
        for max_size in 2**30, 500_000:
            stores = opened(path, max_size)
            assert contents(stores).items() <= expected.items()
            assert contents(stores) == expected or 400_000 < stores.state.limits.size <= max_size
            kept = contents(stores)
            stores.close_file()
        stores = opened(path, 2**30)
        assert contents(stores) == kept
        stores.close_file()

    asyncio.run(check())


@pytest.mark.parametrize("mishap", ["removed", "replaced", "emptied", "directory removed"])
def test_a_file_that_is_lost_is_noticed_and_written_again(tmp_path, caplog, monkeypatch, mishap):
    path, dice = tmp_path / "data/cache", random.Random(1)
    path.parent.mkdir()
    monkeypatch.setattr(file, "_RETRY_AFTER", 0)

    async def wait_for_log(stores, text):
        async with asyncio.timeout(30):
            while text not in caplog.text:
                stores.state.decide(wire.SaveBroadcast("s", "still taken", wire.Entry(1)), 0, 0)
                change_at_random(stores, dice)
                await asyncio.sleep(0.001)

    async def check():
        stores = opened(path)
        change_at_random(stores, dice)
        if mishap == "emptied":
            path.write_bytes(b"")
        elif mishap == "directory removed":
            shutil.rmtree(path.parent)
            await wait_for_log(stores, "cannot be written anew")
            path.parent.mkdir()
        else:
            path.unlink()
        if mishap == "replaced":
            path.write_text("somebody's notes")
        await wait_for_log(stores, "up to date again")
        assert "was removed or replaced" in caplog.text
        with pytest.raises(ConfigError, match="another cluster"):
            file.check(str(path), is_ours=False)
        expected = change_at_random(stores, dice)
        shutil.copy(path, tmp_path / "copy")
        stores.close_file()
        stores = opened(tmp_path / "copy")
        assert contents(stores) == expected
        stores.close_file()

    with caplog.at_level("INFO", "rollcluster"):
        asyncio.run(check())
    assert mishap != "replaced" or path.with_suffix(".replaced").read_text() == "somebody's notes"


TENANTS = """
    def visit():
        for tenant in range(3000):
            cache_sync.store(f"tenant-{tenant}", max_size="1MB", evict=True).save("seen", 1)
        return len(cache_sync.save("page", "x" * 2_000_000))

    def flood():
        for number in range(3000):
            cache_sync.save(number % 60, "x" * 100_000)

    @cache_sync.memoize()
    def price():
        return VERSION
"""


def test_the_file_stays_in_proportion_and_new_code_computes_afresh(site, background):
    def disk():
        with suppress(FileNotFoundError):
            return sum(each.stat().st_size for each in site.path.glob("cache.db*"))
        return 0

    site.deploy(1, TENANTS)
    cluster = site.run("wsgi", FLAG, "--cache-max-size=16MB", workers=1)
    assert cluster.eval("visit(), price()") == [2_000_000, 1]
    assert psutil.Process(cluster.pid).io_counters().write_chars < 8 * 2**20
    flooding, most = background(cluster.eval, "flood()"), 0
    while not flooding.done():
        most = max(most, disk())
        time.sleep(0.002)
    flooding.result()
    assert most < 3 * cluster.status()["cache"]["size"] + 16 * 2**20
    assert cluster.stop() == 0
    site.deploy(2, TENANTS)
    cluster = site.run("wsgi", FLAG, workers=1)
    assert cluster.eval("price(), len(cache_sync.store())") == [2, 61]
