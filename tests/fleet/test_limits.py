"""Limits, eviction and the hub's disk, on real hosts."""

import signal
import sys

import pytest

from tests.fleet.workloads import ITEMS, SINGLETON, singleton_runs, succeeds
from tests.support.fleet import STREAM, Fleet
from tests.support.site import RemoteError, until
from tests.support.tls import make_certificate

MB = 2**20
PAGES = """
    def pages():  # declared at first use, as Django does
        return cache_sync.store("pages", max_size="1MB", evict=True)

    def flood(count, size=100_000):
        for number in range(count):
            pages().save(number, "x" * size)
"""
KEYS = "sorted(cache_sync.store('pages').keys(), key=str)"


def test_hosts_evict_alike_and_the_hubs_disk_stays_small_under_a_flood(site, background):
    fleet = Fleet(site)
    a = fleet.host("a", code=PAGES)
    b = fleet.host("b", "--cache-max-size=4MB")  # which never opens the store
    a.eval("pages().save('session', 'logged in')")
    flooding, most = background(a.eval, "flood(1000)"), 0
    while not flooding.done():
        most = max(most, fleet.disk())
        assert b.status()["cache"]["size"] <= MB
    flooding.result()
    assert most < 36 * MB
    a.eval("[pages().delete(number) for number in range(992, 1000)]")
    until(lambda: b.eval(KEYS) == a.eval(KEYS) == [990, 991])
    assert fleet.host("joiner").eval(KEYS) == [990, 991]

    with pytest.raises(RemoteError, match=r"CacheFull.*in store 'tiny'"):
        a.eval("cache_sync.store('tiny', max_size=1000).save('k', 'x' * 2000)")
    with pytest.raises(RemoteError, match=r"CacheFull.*raise cache_max_size"):
        a.eval("[cache_sync.save(number, 'x' * 500_000) for number in range(10)]")
    assert 3 * MB < b.status()["cache"]["size"] <= 4 * MB
    b.stop()
    a.eval("[cache_sync.save(number, 'x' * 500_000) and 0 for number in range(10)]")


def test_a_full_hub_refuses_saves_but_keeps_the_lease_and_takes_deletions(site):
    fleet = Fleet(site, start=False)
    fleet.start_plain_nats("-c", site.write("nats.conf", "jetstream { max_file_store: 12MB }"))
    a = fleet.host("a", "--cluster-lease=3", code=SINGLETON + PAGES)
    until(lambda: singleton_runs(site))
    a.eval("flood(150)")  # more than the hub holds
    fill = "[cache_sync.save(number, 'x' * 100_000) and 0 for number in range({})]"
    with pytest.raises(RemoteError, match=r"CacheFull.*give the hubs more disk"):
        a.eval(fill.format(200))
    assert a.eval("len(cache_sync.store())") >= 10
    for _ in range(15):
        a.eval(fill.format(10))  # overwrites need no room
    ticks = len(site.notes("ticks"))
    until(lambda: len(site.notes("ticks")) > ticks + 150)  # longer than the lease
    a.eval("[cache_sync.delete(number) for number in range(200)]")
    a.eval("cache_sync.save('fits again', 'x' * 500_000) and 0")
    assert len(singleton_runs(site)) == 1


def test_a_host_that_missed_a_compaction_loads_anew_and_hears_only_what_changed(site):
    fleet = Fleet(site)
    fleet.compact_often()
    code = "heard = []\ncache_sync.on_change(lambda change: heard.append(change.id))"
    a, b = fleet.host("a"), fleet.host("b", code=code)
    a.eval("cache_sync.save('gone', 1), cache_sync.save('kept', 1, ttl=600)")
    until(lambda: len(b.eval("heard")) == 2)

    b.signal(signal.SIGSTOP)
    fleet.kill_hub(0)  # or the deletion would wait in b's socket
    fleet.start_hub(0)
    until(lambda: succeeds(a, "cache_sync.delete('gone')"))
    last = fleet.stream().state.last_seq
    a.eval("cache_sync.save('new', 'x' * 50_000), cache_sync.save('new', 1)")
    until(lambda: fleet.stream().state.first_seq > last)
    b.signal(signal.SIGCONT)
    until(lambda: b.eval(ITEMS) == [["kept", 1], ["new", 1]])
    until(lambda: b.eval("heard") == ["gone", "kept", "gone", "new"])

    a.stop()
    b.stop()
    fleet.with_client(lambda client: client.jetstream().purge_stream(STREAM))
    c = fleet.host("c", wait=False)
    c.wait_for_log("has lost its start")
    fleet.with_client(lambda client: client.jetstream().delete_stream(STREAM))
    assert c.wait_until_serving().eval("cache_sync.incr('kept')") == 1


def test_lifetimes_and_leases_hold_between_clocks_that_differ_by_a_minute(site):
    fleet, hosts = Fleet(site), []
    for name, skew in ("early", 60), ("late", -60):
        fleet.patch(f"import time; wall = time.time; time.time = lambda: wall() + {skew}")
        hosts.append(fleet.host(name, code=SINGLETON))
    early, late = hosts
    assert early.eval("time.time()") - late.eval("time.time()") > 110
    for name, host in ("early", early), ("late", late):
        host.eval(
            f"cache_sync.save('{name} brief', 1, ttl=1), cache_sync.save('{name}', 1, ttl=30)"
        )
    hosts.append(fleet.host("joiner"))
    for host in hosts:
        until(lambda host=host: host.eval(ITEMS) == [["early", 1], ["late", 1]], timeout=10)
    assert len(singleton_runs(site)) == 1


@pytest.mark.parametrize("is_tls_first", [False, True])
def test_a_nats_with_a_strict_account_and_no_login(site, is_tls_first):
    fleet, flags = Fleet(site, start=False), []
    config = """
        no_auth_user: u
        accounts { A {
            jetstream: {max_bytes_required: true, max_file: 1G}
            limits: {max_payload: 64K}
            users: [{user: u, password: p}]
        } }
    """
    if is_tls_first:
        certificate, key = site.path / "cert.pem", site.path / "key.pem"
        make_certificate(site.path)
        config += f'tls {{ cert_file: "{certificate}", key_file: "{key}", handshake_first: true }}'
        flags = [f"--cluster-ca={certificate}"]
    fleet.start_plain_nats("-c", site.write("nats.conf", config))
    host = fleet.host("a", *flags)
    assert host.eval("len(cache_sync.save('k', 'v' * 60_000))") == 60_000
    with pytest.raises(RemoteError, match=r"CacheValueError.*raise max_payload"):
        host.eval("cache_sync.save('k', 'v' * 200_000)")
    assert host.eval("cache_sync.incr('n')") == 1
    assert "lost NATS" not in host.log


def test_a_restart_costs_no_shared_call_its_answer(site):
    counter = """
        import threading
        from notes import note, noted
        from rollcluster import cache_sync

        cache_sync.attach("shop")

        def count(name):
            calls = 0
            while not noted("enough"):
                calls += 1
                assert cache_sync.incr(name) == cache_sync.get(name) == calls
                cache_sync.publish("news", calls)
                assert len(cache_sync.store("brief")) <= 3000

        for name in "abc":
            threading.Thread(target=count, args=[name]).start()
        note("counting")
    """
    host = Fleet(site).host("a")
    saves = "*[cache_sync.store('brief').asave(n, n, ttl=2) for n in range(3000)]"
    host.eval(f"asyncio.wait(map(asyncio.create_task, [{saves}]))")
    script = site.spawn(sys.executable, site.write("a/count.py", counter), cwd="a")
    until(lambda: site.notes("counting"))
    for _ in range(2):
        assert host.try_restart()["state"] == "complete"
    until(lambda: host.eval("len(cache_sync.store('brief'))") == 0)
    site.note("enough")
    assert (script.wait(), script.log) == (0, "")
