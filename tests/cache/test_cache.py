"""The cache across the real processes of a cluster."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.site import COMMAND, RemoteError, until


def test_all_workers_agree_at_once_and_across_reloads_and_crashes(site, interface):
    cluster = site.run(interface, workers=4)
    workers = cluster.each_worker()
    for step, writer in enumerate(workers * 5):
        for write, expected in (
            (f"save('k', [{step}])", [step]),
            ("incr('n')", [step]),
            ("delete('k')", None),
        ):
            writer.eval(f"cache_sync.{write}")
            assert [each.eval("cache_sync.get('k')") for each in workers] == [expected] * 4
    workers[0].eval("len(cache_sync.save('large', 'é' * 3_000_000)), cache_sync.save(1, 1, ttl=99)")
    cluster.reload()
    old = cluster.pids()
    for pid in old:
        os.kill(pid, signal.SIGKILL)
    until(lambda: len(set(cluster.pids()) - set(old)) == 4)
    read = "cache_sync.get('n'), len(cache_sync.get('large')), cache_sync.get(1)"
    assert [each.eval(read) for each in cluster.each_worker()] == [[20, 3_000_000, 1]] * 4


def test_atomic_operations_from_many_threads_and_workers(site, background):
    site.deploy(
        1,
        """
        from concurrent.futures import ThreadPoolExecutor
        def one(number):
            cache_sync.incr("count")
            cache_sync.update("list", lambda items: [*items, number], default=[])
            return cache_sync.add(number, os.getpid())
        def many():
            with ThreadPoolExecutor(4) as pool:
                return sum(pool.map(one, range(200)))
        """,
    )
    cluster = site.run("wsgi", workers=3)
    added = [background(each.eval, "many()") for each in cluster.each_worker()]
    assert sum(each.result() for each in added) == 200
    assert cluster.eval("cache_sync.get('count'), len(cache_sync.get('list'))") == [600, 600]


def test_a_refused_value_raises_in_the_caller_and_the_worker_lives(site):
    cluster = site.run("asgi", "--cache-max-size=1MB")
    pids, (first, second) = cluster.pids(), cluster.each_worker()
    for expression in "lambda: 0", "'x' * 40_000_000":
        with pytest.raises(RemoteError, match="CacheValueError"):
            first.eval(f"cache_sync.save('bad', {expression})")
    fill = "[note('saved', n) for n in range({}, 9999, 2) if cache_sync.save(n, 'x' * 1000)]"
    second.eval("cache_sync.save('first', 1)")  # so that it holds credit while the cache fills
    for start, writer in enumerate((first, second)):
        with pytest.raises(RemoteError, match=r"CacheFull.*raise cache_max_size"):
            writer.eval(fill.format(start))
    assert set(first.eval("cache_sync.keys()")) == {"first", *map(int, site.notes("saved"))}
    assert 0.95 * 2**20 < cluster.status()["cache"]["size"] <= 2**20
    assert cluster.pids() == pids


def test_an_evicting_store_stays_bounded_across_a_reload(site):
    site.deploy(
        1,
        """
        store = cache_sync.store("recent", max_size="1MB", evict=True)
        def write(numbers):
            for number in numbers:
                store.save(number, "x" * 10_000, ttl=1 if number % 3 == 0 else None)
        """,
    )
    cluster = site.run("wsgi")
    cluster.eval("write(range(300))")
    cluster.reload()
    cluster.eval("write(range(300, 330))")
    lasting = until(
        lambda: (
            all(key % 3 for key in cluster.eval("store.keys()")) and cluster.eval("store.keys()")
        )
    )
    assert set(lasting) >= {number for number in range(240, 330) if number % 3}
    stats = lambda: json.loads(site.cli("cache", "stats", "--json").stdout)["stores"]["recent"]  # noqa: E731
    until(lambda: stats()["entries"] == len(lasting))
    assert stats()["size"] == len(lasting) * (10_000 + 8 + 128) <= 2**20
    assert stats()["evicted"] + stats()["expired"] + len(lasting) == 330


LISTENERS = """
    heard = []
    cache_sync.on_change(lambda change: 1 / 0)
    cache_sync.on_change(lambda change: time.sleep(1000))

    @cache_sync.on_change
    {kind} def listen(change):
        heard.append([change.command, change.store, change.id, change.data, change.pid])
        note(f"heard-{{os.getpid()}}")
"""


@pytest.mark.parametrize("kind", ["", "async"], ids=["sync", "async"])
def test_listeners_hear_one_order_on_every_worker_even_idle(site, interface, kind, background):
    site.deploy(1, LISTENERS.format(kind=kind).replace("     def", "    def"))
    cluster = site.run(interface, workers=3)
    workers = cluster.each_worker()
    writes = "[cache_sync.save(n % 5, n) for n in range(50)]"
    for writing in [background(each.eval, writes) for each in workers[:2]]:
        writing.result()
    workers[0].eval("cache_sync.delete(4)")
    until(lambda: [len(site.notes(f"heard-{each.pid}")) for each in workers] == [101] * 3)
    heard = workers[2].eval("heard")
    assert [each.eval("heard") for each in workers] == [heard] * 3
    assert heard[-1] == ["deleteCommand", "default", 4, None, workers[0].pid]
    assert [data for *_, data, pid in heard if pid == workers[1].pid] == list(range(50))
    cluster.wait_for_log("ZeroDivisionError")


MIRROR = """
    mirror, resets = {}, []

    @cache_sync.on_change(existing=True)
    def follow(change):
        if change.command == "resetCommand":
            resets.append(mirror.clear())
        elif change.command == "saveCommand":
            mirror[change.id] = change.data[:5]

    def save_and_hear(number):
        cache_sync.save(number % 3, f"{number:5}" * 200_000)
        while mirror.get(number % 3) != f"{number:5}":
            time.sleep(0.001)
"""


def test_a_stopped_worker_delays_nobody_and_is_told_that_it_missed_changes(site):
    site.deploy(1, MIRROR)
    cluster = site.run("wsgi")
    writer, sleeper = cluster.each_worker()
    master = psutil.Process(cluster.pid)
    before = master.memory_info().rss
    os.kill(sleeper.pid, signal.SIGSTOP)
    try:
        # The writer's own listener keeps up, so all that the master holds is the sleeper's.
        writer.eval("[save_and_hear(n) for n in range(300)]")
        assert master.memory_info().rss - before < 100 * 2**20
    finally:
        os.kill(sleeper.pid, signal.SIGCONT)
    assert sleeper.eval("cache_sync.get(2)[:5]") == "  299"
    expected = {"0": "  297", "1": "  298", "2": "  299"}
    until(lambda: sleeper.eval("mirror") == expected)
    assert sleeper.eval("len(resets)") == 1
    cluster.reload()
    assert cluster.eval("mirror, resets") == [expected, []]


CHURN = """
    import random

    mirror, went_back = {}, []

    @cache_sync.on_change(existing=True)
    def follow(change):
        if change.command == "deleteCommand":
            mirror.pop(change.id, None)
        elif mirror.setdefault(change.id, change.data) > change.data:
            went_back.append(change)
        else:
            mirror[change.id] = change.data

    def churn(dice=random.Random(1)):
        while not noted("enough"):
            for id in dice.choices(range(10_000), k=20):
                cache_sync.save(id, time.monotonic(), ttl=dice.choice([None, 1000]))
                cache_sync.delete(dice.randrange(10_000))
            time.sleep(0.001)
"""


def test_a_mirror_that_begins_under_writes_never_goes_back_and_ends_whole(site, background):
    site.deploy(1, CHURN)
    cluster = site.run("wsgi", workers=1)
    with cluster.connect() as writer:
        writer.eval("sum(cache_sync.save(id, 0) for id in range(10_000))")
        churning = background(writer.eval, "churn()")
        assert site.cli("scale", 3).returncode == 0
        until(lambda: len(cluster.pids()) == 3)
        site.note("enough")
        churning.result()
    for worker in cluster.each_worker():
        until(lambda worker=worker: worker.eval("mirror == dict(cache_sync.items())"))
        assert worker.eval("went_back") == []


def test_limits_hold_for_a_writer_that_does_not_know_them_and_bound_memory(site):
    site.deploy(1, "store = cache_sync.store('s')")
    cluster = site.run("wsgi", "--cache-max-size=32MB")
    declarer, writer = cluster.each_worker()
    writer.eval("store.save(0, 0)")  # so that it holds credit
    declarer.eval("cache_sync.store('s', max_size='10kB')")
    with pytest.raises(RemoteError, match="CacheFull"):
        writer.eval("[store.save(n, 'x' * 1000) for n in range(20)]")
    assert 0 < cluster.status()["cache"]["size"] <= 10 * 1024

    declarer.eval("cache_sync.store('s', evict=True)")
    master = psutil.Process(cluster.pid)
    links = Path(f"/proc/{master.pid}/fd").iterdir()
    file = next(link for link in links if "rollcluster-cache " in link.resolve().name)
    before = master.memory_full_info().uss
    for size in 20_000, 300_000, 3_000_000:  # what one size leaves behind cannot serve the next
        writer.eval(f"[store.save(n, b'x' * ({size} + n)) and 0 for n in range(10**8 // {size})]")
        assert file.stat().st_blocks * 512 < 48 * 2**20
    assert master.memory_full_info().uss - before < 80 * 2**20
    assert declarer.eval("[len(data) - id for id, data in store.items()]") == [3_000_000] * 11
    writer.eval("store.clear()")
    until(lambda: file.stat().st_blocks * 512 < 8 * 2**20)


def test_a_stores_options_follow_its_release(site):
    declare = "store = cache_sync.store('s', max_size={!r}, evict=True)\n".format
    fill = "[store.save(n, 'x' * 1000) for n in range(100)] and len(store)"
    site.deploy(1, declare("1MB"))
    cluster = site.run("wsgi", "--health-path=/health", workers=1)
    assert cluster.eval(fill) == 100
    site.deploy(2, declare("10kB") + "def status(path): return 500")
    assert cluster.try_reload()["state"] != "complete"
    assert cluster.eval("len(store)") == cluster.eval(fill) == 100
    site.deploy(3, declare("10kB"))
    cluster.reload()
    assert cluster.eval("len(store)") == 9
    site.deploy(4, "store = cache_sync.store('s')")
    cluster.reload()
    until(lambda: cluster.eval(fill) == 100)


def test_a_worker_holds_a_bounded_part_of_what_it_reads(site):
    site.deploy(
        1,
        """
        import tracemalloc

        def memory_after_reading():
            for number in range(200):
                cache_sync.save(number, "x" * 80_000)
            tracemalloc.start()
            assert all(cache_sync.get(number) for number in [*range(200)] * 2)
            return tracemalloc.get_traced_memory()[0] / 2**20
        """,
    )
    assert 3 < site.run("wsgi", workers=1).eval("memory_after_reading()") < 4.5


def test_async_calls_need_no_free_thread_and_survive_cancellation(site):
    site.deploy(
        1,
        """
        from concurrent.futures import ThreadPoolExecutor

        @cache_sync.memoize()
        async def slowly(number):
            await asyncio.sleep(0.2)
            return number

        async def work():
            loop, done = asyncio.get_running_loop(), threading.Event()
            loop.set_default_executor(ThreadPoolExecutor(1))
            loop.run_in_executor(None, done.wait)
            updates = [
                asyncio.create_task(cache_sync.aupdate("n", lambda n: n + 1, 0)) for _ in range(50)
            ]
            await asyncio.sleep(0)
            for update in updates[::2]:
                update.cancel()
            counts = await asyncio.gather(*updates[1::2])
            large = await cache_sync.asave("large", b"x" * 2**20)
            results = await asyncio.gather(*map(slowly, range(3000)))
            done.set()
            return len(set(counts)), await cache_sync.apop("large") == large, sum(results)
        """,
    )
    assert site.run("asgi", workers=1).eval("work()") == [25, True, sum(range(3000))]


def test_long_work_is_done_in_slices_and_gives_whole_answers(site):
    site.deploy(
        1,
        """
        store, heard = cache_sync.store("s", max_size="6MB", evict=True), []
        store.on_change(lambda change: heard.append(change.command))

        def fill(ttl=None):
            for number in range(25_000):
                store.save(number, number, ttl)
        """,
    )
    cluster = site.run("wsgi", workers=1)
    assert cluster.eval("fill() or store.items() == [(n, n) for n in range(25_000)]")
    assert cluster.eval("len(store.save('large', b'x' * 5_000_000)), len(store) < 10_000")[1]
    assert cluster.eval("store.keys()[-2:]") == [24_999, "large"]
    assert cluster.eval("fill() or store.clear() or store.get(24_999, len(store))") == 0
    until(lambda: cluster.eval("heard[-1]") == "resetCommand")
    assert cluster.eval("fill(0.5) or time.sleep(0.5) or len(store)") == 0


def test_deadlines_during_large_saves_leak_no_descriptor(site):
    site.deploy(
        1,
        """
        import gc, random

        def ring(*_):
            raise TimeoutError

        def leak(dice=random.Random(1)):
            signal.signal(signal.SIGALRM, ring)
            for _ in range(1500):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 1e-5 + dice.random() / 2000)
                    for _ in range(100):
                        cache_sync.save("x", "v" * 200_000)
                except (TimeoutError, cache_sync.CacheUnavailable):
                    pass
            gc.collect()
            return sum("request" in os.path.realpath(each) for each in os.scandir("/proc/self/fd"))
        """,
    )
    assert site.run("wsgi", workers=1).eval("leak()") <= 1


def test_reads_go_on_in_a_request_whose_master_was_killed(site, background):
    cluster = site.run("wsgi", workers=1)
    cluster.eval("cache_sync.save('a', 1)")
    reading = background(cluster.eval, "note('in') or wait_for_note('go') or cache_sync.get('a')")
    until(lambda: site.notes("in"))
    cluster.signal(signal.SIGKILL)
    cluster.wait()
    site.note("go")
    assert reading.result() == 1


def test_an_update_that_hangs_fails_no_other_and_loses_nothing(site, background):
    cluster = site.run("wsgi", "--cache-timeout=3")
    slow, quick = cluster.each_worker()
    hanging = "cache_sync.update('n', lambda n: note('in') or wait_for_note('go') or n + 1, 0)"
    updating = background(slow.eval, hanging)
    until(lambda: site.notes("in"))
    assert quick.eval("cache_sync.update('n', lambda n: n + 10, 0)") == 10
    site.note("go")
    assert updating.result() == 11


def test_a_stopped_master_means_an_error_at_the_deadline_and_current_reads_go_on(site):
    cluster = site.run("wsgi", "--cache-timeout=0.5", workers=1)
    with cluster.connect() as worker:
        worker.eval("cache_sync.save('a', 1), cache_sync.get('a')")
        cluster.signal(signal.SIGSTOP)
        until(lambda: psutil.Process(cluster.pid).status() == psutil.STATUS_STOPPED)
        assert worker.eval("cache_sync.save('b', 2), cache_sync.get('a')") == [2, 1]
        for call in "get('b')", "incr('c')":
            with pytest.raises(RemoteError, match="CacheUnavailable"):
                worker.eval(f"cache_sync.{call}")
        cluster.signal(signal.SIGCONT)
        assert worker.eval("cache_sync.get('b')") == 2


def test_a_value_that_a_new_release_cannot_load_is_a_logged_miss(site):
    site.deploy(1, "class Old: pass")
    cluster = site.run("wsgi")
    cluster.eval("cache_sync.save('a', Old())")
    site.deploy(2)
    cluster.reload()
    assert cluster.eval("cache_sync.get('a', 'miss'), cache_sync.add('a', 1)") == ["miss", True]
    cluster.wait_for_log("cannot load cached 'a'")


def test_saves_at_import_and_in_the_factory_reach_everyone(site, preload):
    site.deploy(
        1, "cache_sync.add('seed', VERSION)\ndef in_factory(): cache_sync.save(worker.id, VERSION)"
    )
    cluster = site.script(
        "import probe, rollcluster; rollcluster.start(probe.create_asgi, port=0, workers=2)",
        env={"ROLLCLUSTER_PRELOAD": preload.partition("=")[2]},
    )
    read = "dict(cache_sync.items())"
    assert [c.eval(read) for c in cluster.each_worker()] == [{"seed": 1, "0": 1, "1": 1}] * 2
    site.deploy(2, "cache_sync.add('seed', VERSION); cache_sync.save('new', VERSION)")
    cluster.reload()
    assert cluster.eval("cache_sync.get('seed'), cache_sync.get('new')") == [1, 2]


def test_a_template_that_has_used_the_cache_keeps_none_of_it(site):
    site.deploy(1, "cache_sync.save('a', 1), asyncio.run(cache_sync.aincr('a'))")
    cluster = site.run("wsgi", "--preload=always", workers=1)
    children = psutil.Process(cluster.pid).children()
    (template,) = [child for child in children if "template" in " ".join(child.cmdline())]
    assert "rollcluster-cache" not in Path(f"/proc/{template.pid}/maps").read_text()
    assert cluster.eval("cache_sync.get('a')") == 2


def test_processes_that_the_app_forks_share_the_cache_and_spare_its_link(site, interface):
    site.deploy(
        1,
        """
        import multiprocessing
        def count(_=None):
            return [cache_sync.incr("n") for _ in range(200)][-1]
        def count_in_forks():
            with multiprocessing.get_context("fork").Pool(3) as pool:
                counting = pool.map_async(count, range(3))
                count()
                counting.get(30)
            return cache_sync.get("n")
        """,
    )
    assert site.run(interface).eval("count_in_forks()") == 800


MEMOIZED = """
    @cache_sync.memoize(ttl=60)
    {kind}def compute(name):
        note("computing", os.getpid())
        wait_for_note(name)
        return VERSION

    @cache_sync.memoize(across_releases=True)
    def lasting():
        return VERSION
"""


def test_memoize_computes_once_even_if_the_computing_worker_dies(site, interface, background):
    code = MEMOIZED.format(kind="async " if interface == "asgi" else "")
    site.deploy(1, code)
    cluster = site.run(interface, workers=4)
    calls = {
        each.pid: background(each.eval, "note('calling') or compute('go')")
        for each in cluster.each_worker()
    }
    until(lambda: len(site.notes("calling")) == 4)
    (victim,) = map(int, until(lambda: site.notes("computing")))
    os.kill(victim, signal.SIGKILL)
    site.note("go")
    assert [call.result() for pid, call in calls.items() if pid != victim] == [1, 1, 1]
    assert len(site.notes("computing")) == 2

    assert cluster.eval("lasting()") == 1
    site.deploy(2, code)
    cluster.reload()
    assert [cluster.eval("compute('go')"), cluster.eval("lasting()")] == [2, 1]


CLOSURES = """
    def memoize_for(user):
        return cache_sync.memoize()(lambda: [user["name"], os.getpid()])

    at_import = memoize_for({"name": "everyone"})
"""


def test_closures_of_different_requests_never_share_results(site):
    site.deploy(1, CLOSURES)
    a, b = site.run("wsgi").each_worker()
    assert [each.eval("at_import()") for each in (a, b)] == [["everyone", a.pid]] * 2
    assert a.eval("memoize_for({'name': 'Ann'})()") == ["Ann", a.pid]
    assert b.eval("memoize_for({'name': 'Bob'})()") == ["Bob", b.pid]


def test_the_cache_command(site):
    cluster = site.run("wsgi")
    site.cli("cache", "save", "a", '{"b": [1]}').check_returncode()
    site.cli("cache", "save", "7", "true", "--store=flags", "--id-type=int").check_returncode()
    assert cluster.eval("cache_sync.get('a'), cache_sync.store('flags').get(7)") == [
        {"b": [1]},
        True,
    ]
    cluster.eval("cache_sync.save('\\x1b[2J', 0)")
    assert site.cli("cache", "get", "a").stdout == '{"b": [1]}\n'
    assert site.cli("cache", "list").stdout == "a\n\\x1b[2J\n"
    assert "flags" in site.cli("cache", "stats").stdout
    site.cli("cache", "delete", "a").check_returncode()
    assert "has no entry 'a'" in site.cli("cache", "get", "a").stderr
    assert "needs quotes" in site.cli("cache", "save", "a", "text").stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_uses_the_cache_command_as_the_clusters_user(site):
    site.base.chmod(0o777)
    site.deploy(1, "class Who:\n    def __reduce__(self): return os.getuid, ()")
    # The interpreter may be in root's home, so the new user keeps the right to read.
    reader = "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
    command = "setpriv", "--securebits=+no_setuid_fixup", *reader, COMMAND
    cluster = site.launch(*command, "run", "probe:wsgi", "-w1", "--port=0", "--user=nobody")
    uid = cluster.eval("cache_sync.save('who', Who()) and os.getuid()")
    assert site.execute(*command, "cache", "get", "who").stdout == f"{uid}\n" != "0\n"


def test_a_script_joins_only_by_naming_the_cluster(site):
    def script(code):
        return site.execute(
            sys.executable, "-c", f"from rollcluster import cache_sync as c; {code}"
        )

    assert "no cluster named 'shop'" in script("c.attach('shop')").stderr
    cluster = site.run("wsgi", "--name=shop")
    cluster.eval("cache_sync.save('a', 1)")
    assert script("c.clear(); print(c.get('a'))").stdout == "None\n"
    assert (
        script("c.attach('shop'); print(c.get('a')); c.save('b', 2); c.save('c', 3)").stdout
        == "1\n"
    )
    assert cluster.eval("cache_sync.get('c'), cache_sync.get('x' * 2000, 'miss')") == [3, "miss"]

    site.write(
        "follow.py",
        """
        import time
        from contextlib import suppress
        from notes import note
        from rollcluster import cache_sync

        cache_sync.attach("shop")
        for expected in 1, 2:
            value = None
            while value != expected:
                time.sleep(0.02)
                with suppress(cache_sync.CacheUnavailable):
                    value = cache_sync.get("a")
            note("seen")
        """,
    )
    follower = site.spawn(sys.executable, "follow.py")
    until(lambda: site.notes("seen"))
    cluster.signal(signal.SIGKILL)
    until(lambda: [process.pid for process in site.leftovers()] == [follower.pid])
    site.run("wsgi", "--name=shop", workers=1).eval("cache_sync.save('a', 2)")
    assert follower.wait() == 0


def test_the_fixture_gives_each_of_a_users_tests_fresh_stores(site):
    site.write(
        "test_mine.py",
        """
        import pytest
        from rollcluster import cache_sync

        @pytest.mark.parametrize("attempt", range(2))
        def test_first_visit(rollcluster_local, attempt):
            assert cache_sync.incr("visits") == cache_sync.store("other").incr("visits") == 1
        """,
    )
    assert "2 passed" in site.execute(sys.executable, "-m", "pytest", "-q").stdout
