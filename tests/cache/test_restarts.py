"""What the cache's users notice of `rollcluster restart`: a pause, and nothing else."""

import os
import sys

import pytest

from tests.support.site import until

# These run in a script that has attached, since a restart goes on to replace the workers.
COUNTERS = """
    import asyncio, threading, time
    from notes import note, noted
    from rollcluster import cache_sync

    cache_sync.attach("shop")
    heard, changes = cache_sync.subscribe("news"), []
    cache_sync.store("watched").on_change(changes.append)
    held = cache_sync.lock("held")
    held.acquire()

    def count(name):
        calls = 0
        while not noted("enough"):
            calls += 1
            cache_sync.save(f"{name}:saved", calls)
            assert cache_sync.incr(name) == cache_sync.get(f"{name}:saved") == calls
            assert cache_sync.update(f"{name}:updated", lambda n: n + 1, 0) == calls
            time.sleep(0.002)

    def tell():
        calls = 0
        while not noted("enough"):
            calls += 1
            with cache_sync.subscribe("brief") as brief:
                cache_sync.publish("brief", calls)
                cache_sync.publish("news", calls)
                cache_sync.store("watched").save("n", calls)
                for message in brief.get(30), heard.get(30):
                    assert (message.data, message.missed) == (calls, 0)
            assert len(cache_sync.store("many").keys()) == 6000
            time.sleep(0.05)
        while len(changes) < calls:
            time.sleep(0.01)
        assert [change.data for change in changes] == [*range(1, calls + 1)]

    async def count_on_a_busy_loop():
        async def be_busy():  # so that answers pile up in the master
            time.sleep(0.1)

        calls, large = 0, "x" * 90_000
        while not noted("enough"):
            for id in range(40):
                await cache_sync.asave(id, large)
            counts = [cache_sync.aincr("async") for _ in range(20)]
            got = await asyncio.gather(*map(cache_sync.apop, range(40)), *counts, be_busy())
            assert got[:40] == [large] * 40
            assert sorted(got[40:60]) == [*range(calls + 1, calls + 21)]
            calls += 20

    def wait_for_the_lock():
        with cache_sync.lock("held"):
            assert noted("enough")

    def run(function, *arguments):
        function(*arguments)
        note("finished")

    for id in range(6000):
        cache_sync.store("many").save(id, id)
    jobs = [count, "a"], [count, "b"], [tell], [asyncio.run, count_on_a_busy_loop()]
    threads = [threading.Thread(target=run, args=job) for job in jobs]
    for thread in *threads, threading.Thread(target=run, args=[wait_for_the_lock]):
        thread.start()
    note("counting")
    for thread in threads:
        thread.join()
    held.release()
"""


@pytest.mark.parametrize(
    "restarts", [2, pytest.param(100, marks=[pytest.mark.thorough, pytest.mark.timeout(900)])]
)
def test_calls_locks_and_watches_carry_over(site, restarts):
    cluster = site.run("wsgi", "--name=shop", "--cache-file=cache.db", workers=1)
    cluster.eval("cache_sync.save('lasting', 1, ttl=5000)")
    script = site.spawn(sys.executable, site.write("counters.py", COUNTERS))
    until(lambda: site.notes("counting"))
    for _ in range(restarts):
        assert cluster.try_restart()["state"] == "complete"
        assert not cluster.eval("cache_sync.lock('held').acquire(blocking=False)")
    site.note("enough")
    assert (script.wait(), script.log, len(site.notes("finished"))) == (0, "", 5)
    assert 4000 < cluster.eval("cache_sync.ttl('lasting')") < 5000
    items = "sorted(cache_sync.items(), key=str)"
    before = cluster.eval(items)
    assert cluster.stop() == 0
    assert "WARNING" not in cluster.log
    assert site.run("wsgi", "--cache-file=cache.db", workers=1).eval(items) == before


MEMOIZED = """
    store = cache_sync.store("small", max_size="10kB", evict=True)

    @cache_sync.memoize(across_releases=True)
    def compute():
        note("computing")
        wait_for_note("go")
        return os.getpid()
"""


def test_memoize_waits_on_and_the_file_is_not_written_anew(site, background):
    site.deploy(1, MEMOIZED)
    flags = "--cache-file=cache.db", "--cache-timeout=0.2"  # shorter than the pause
    cluster, file = site.run("wsgi", *flags), site.path / "cache.db"
    cluster.eval("[cache_sync.save(n, 'x' * 10_000) and 0 for n in range(200)]")
    first, second = cluster.each_worker()
    calls = [background(each.eval, "note('calling') or compute()") for each in (first, second)]
    until(lambda: len(site.notes("calling")) == 2 and site.notes("computing"))
    inode = file.stat().st_ino
    os.mkdir(site.path / "cache.db.new")  # so that it could not be written anew
    generation = cluster.control.post("/restart")["generation"]
    until(lambda: len({first.pid, second.pid} - set(cluster.pids())) > 0)
    site.note("go")
    assert calls[0].result() == calls[1].result()
    assert cluster.outcome(generation)["state"] == "complete"
    assert len(site.notes("computing")) == 1
    assert cluster.eval("[store.save(n, 'x' * 1000) for n in range(99)] and len(store)") == 9
    assert cluster.stop() == 0
    assert file.stat().st_ino == inode
    assert site.run("wsgi", *flags, workers=1).eval("len(cache_sync.store())") == 200
