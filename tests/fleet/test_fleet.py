"""Many hosts, on real NATS servers."""

import json
import signal
import time
from collections import Counter

import pytest

from tests.fleet.workloads import ITEMS, JOBS, SINGLETON, singleton_runs, succeeds
from tests.support.fleet import SECRET, STREAM, Fleet, names, wait_until_met
from tests.support.operator import make_operator
from tests.support.site import Connection, RemoteError, is_alive, until
from tests.support.tls import make_certificate
from tests.support.traffic import Traffic

ENFORCED = JOBS + "enforce_performance = true\nperformance = {}"


def other_hosts(host):
    hosts = host.status()["fleet"]["hosts"]
    return [(each["name"], each["health"]["state"], bool(each["lost_at"])) for each in hosts]


def test_hosts_join_leave_and_are_dropped_and_their_registrations_go_with_them(site):
    fleet = Fleet(site)
    code = "rollcluster.ring.on_change(lambda nodes: note('rings', sorted(nodes)))"
    a, b, c = fleet.host("a", code=code), fleet.host("b"), fleet.host("c", "--weight=2")
    wait_until_met(a, b, c)
    assert b.eval("[(node.name, node.weight) for node in rollcluster.nodes()]") == [
        ["a", 1],
        ["b", 1],
        ["c", 2],
    ]
    assert a.eval("rollcluster.locate('shop')") == [f"http://127.0.0.1:{h.port}" for h in (a, b, c)]
    assert site.cli("nodes", cwd="a").stdout.splitlines()[3].split()[:4] == ["c", "shop", "1", "2"]

    assert b.eval("rollcluster.register('db', 'b:5432'), rollcluster.locate('db')")[1] == ["b:5432"]
    c.eval("rollcluster.register('db', 'c:5432'), rollcluster.register('db', 'gone')")
    c.eval("rollcluster.unregister('db', 'gone')")
    until(lambda: a.eval("rollcluster.locate('db')") == ["b:5432", "c:5432"])
    b.stop()
    until(lambda: names(a) == ["a", "c"], timeout=2)
    until(lambda: other_hosts(a) == [("c", "serving", False)])
    c.signal(signal.SIGKILL)
    until(lambda: names(a) == ["a"], timeout=5)
    assert a.eval("rollcluster.locate('db')") == []
    assert other_hosts(a) == [("c", "serving", True)]
    assert "lost" in site.cli("status", cwd="a").stdout
    until(lambda: site.notes("rings")[-2:] == ["['a', 'c']", "['a']"])

    crash = "@rollcluster.singleton\ndef job(): wait_for_note('crash'), 1 / 0"
    fleet.host("c", code=crash)  # a crash during the start would fail the start
    site.note("crash")
    until(lambda: other_hosts(a) == [("c", "degraded", False)])


def test_the_ring_is_the_same_on_every_host_and_routes_keyed_calls(site):
    fleet = Fleet(site)
    a = fleet.host("a", "--admin=127.0.0.1:0", "--token=chosen-by-hand", toml=JOBS.format(1))
    b = fleet.host("b", toml=JOBS.format(1))
    wait_until_met(a, b)
    owners = "[rollcluster.ring.node_for(key) for key in range(40)]"
    routed = "[rollcluster.call('jobs.who', key=key)['host'] for key in range(40)]"
    assert a.eval(owners) == b.eval(owners) == a.eval(routed) == b.eval(routed)
    assert set(a.eval(owners)) == {"a", "b"}
    with Connection(a.status()["admin"].removeprefix("http://")) as admin:
        token = {"Authorization": "Bearer chosen-by-hand"}
        assert admin.get("/hashring/nodes", headers=token) == {"a": 1, "b": 1}
        assert admin.get("/hashring/nodes/get?key=7", headers=token)["node"] == a.eval(owners)[7]


def test_apps_of_a_fleet_call_each_other_but_share_no_cache_and_fleets_never_mix(site):
    fleet = Fleet(site)
    stranger = fleet.host("s", "--fleet=other", toml=JOBS.format(1))
    shop, search = fleet.host("a"), fleet.host("b", app="search", toml=JOBS.format(1))
    wait_until_met(shop, search)
    shop.eval("cache_sync.save('k', 1)")
    assert shop.eval("rollcluster.call('jobs.who')['host'], rollcluster.locate('jobs')") == [
        "b",
        ["task://b/jobs"],
    ]
    assert shop.eval("len(rollcluster.call('jobs.echo', 'x' * 20_000_000))") == 20_000_000
    assert json.loads(site.cli("send", "jobs.who", cwd="a").stdout)["host"] == "b"
    assert shop.eval("rollcluster.ring.nodes()") == {"a": 1}
    assert [search.eval(ITEMS), stranger.eval(ITEMS), names(stranger)] == [[], [], ["s"]]


def test_a_map_splits_across_hosts_and_then_within_each(site):
    fleet = Fleet(site)
    a = fleet.host("a", toml=ENFORCED.format(2, [1, 4]))
    b = fleet.host("b", toml=ENFORCED.format(2, [3, 2]))
    c = fleet.host("c")
    wait_until_met(a, b, c)
    for caller in a, c:
        results = caller.eval("rollcluster.map('jobs.who', range(100))")
        assert [result["payload"] for result in results] == list(range(100))
        shares = Counter((result["host"], result["id"]) for result in results)
        assert shares == {("a", 0): 10, ("a", 1): 40, ("b", 0): 30, ("b", 1): 20}

    assert site.cli("service", "stop", "jobs", "--all", cwd="c").stdout.count("done") == 2
    until(lambda: "not running" in site.cli("send", "jobs.echo", cwd="c").stderr)
    site.cli("service", "start", "jobs", "--all", cwd="a").check_returncode()
    until(lambda: succeeds(c, "rollcluster.call('jobs.echo')"))


def test_calls_on_a_host_that_dies_are_rerun_only_if_that_is_safe(site, background):
    fleet = Fleet(site)
    a, b = fleet.host("a"), fleet.host("b", "--graceful-timeout=0", toml=JOBS.format(2))
    wait_until_met(a, b)
    unsafe, safe = (
        background(a.eval, f"rollcluster.acall('jobs.{t}', 'go')")
        for t in ("block", "block_safely")
    )
    until(lambda: len(site.notes("blocked")) == 2)
    wait_until_met(a, b, fleet.host("c", toml=JOBS.format(1)))
    b.signal(signal.SIGKILL)
    with pytest.raises(RemoteError, match="WorkerLost"):
        unsafe.result()
    site.note("go")
    assert safe.result() == "c"


CONTENDERS = """
    heard = []
    cache_sync.store("log").on_change(lambda change: heard.append(change.id))
    mine = cache_sync.store("mine", local=True)

    def contend(host):
        for number in range(60):
            cache_sync.incr("count")
            cache_sync.update("list", lambda items: [*items, host], default=[])
            cache_sync.store("log").save(f"{host} {number}", 1)
            assert cache_sync.save("last", (host, number)) and cache_sync.get("last")
            assert cache_sync.save(host, number) == cache_sync.get(host)
        return sum(cache_sync.add(f"claim {number}", host) for number in range(60))
"""


def test_the_cache_spans_hosts_in_one_order_with_atomic_operations(site, background):
    fleet = Fleet(site)
    hosts = {name: fleet.host(name, code=CONTENDERS) for name in "abc"}
    claims = [background(host.eval, f"contend({name!r})") for name, host in hosts.items()]
    assert sum(claim.result() for claim in claims) == 60
    a, b, c = hosts.values()
    until(lambda: a.eval(ITEMS) == b.eval(ITEMS) == c.eval(ITEMS))
    assert a.eval("cache_sync.get('count'), len(cache_sync.get('list'))") == [180, 180]
    until(lambda: [len(host.eval("heard")) for host in (a, b, c)] == [180] * 3)
    assert a.eval("heard") == b.eval("heard") == c.eval("heard")

    a.eval("mine.save('k', 1), cache_sync.clear(), cache_sync.save('brief', 1, ttl=1)")
    a.eval("cache_sync.save('. * > é', {1}), cache_sync.save(7, 7), cache_sync.delete(7)")
    assert b.eval("cache_sync.incr('count')") == 1
    with pytest.raises(RemoteError, match=r"CacheValueError.*max_payload"):
        a.eval("cache_sync.save('large', 'x' * 9_000_000)")
    expected = [[". * > é", "{1}"], ["count", 1]]
    until(lambda: c.eval(ITEMS) == expected)
    assert c.eval("mine.items()") == []
    late = fleet.host("d", code="in_factory = lambda: note('loaded', len(cache_sync.store('log')))")
    assert (site.notes("loaded"), late.eval(ITEMS)) == (["180"], expected)


SUBSCRIBER = """
    heard = []

    @rollcluster.on_worker_start
    def subscribe():
        messages = cache_sync.subscribe("chat")
        hear = lambda: [heard.append((each.data, each.missed)) for each in messages]
        threading.Thread(target=hear, daemon=True).start()
"""


def test_published_messages_reach_every_host_in_one_order_and_no_later_one(site, background):
    fleet = Fleet(site)
    hosts = [fleet.host(name, code=SUBSCRIBER) for name in "ab"]
    send = "[cache_sync.publish('chat', f'{} {{number}}') for number in range(50)]"
    for sending in [background(host.eval, send.format(host.pid)) for host in hosts]:
        sending.result()
    until(lambda: all(len(host.eval("heard")) == 100 for host in hosts))
    assert hosts[0].eval("heard") == hosts[1].eval("heard")
    late = fleet.host("late", code=SUBSCRIBER)
    hosts[0].eval("cache_sync.publish('chat', 'welcome')")
    assert until(lambda: late.eval("heard")) == [["welcome", 0]]


def test_a_joiner_loads_a_log_of_many_pulls_with_values_larger_than_one(site):
    fleet = Fleet(site)
    a = fleet.host("a")
    a.eval("[cache_sync.save(n, 'x' * (7_000_000 if n % 500 < 2 else 200)) for n in range(1500)]")
    sizes = "sorted((id, len(value)) for id, value in cache_sync.items())"
    assert fleet.host("b").eval(sizes) == a.eval(sizes)
    assert len(a.eval(sizes)) == 1500
    assert "unavailable" not in a.log


def test_a_forged_value_is_never_unpickled(site):
    fleet = Fleet(site)
    a = fleet.host("a")
    a.eval("cache_sync.save('k', ['genuine'])")

    async def forge(client):
        log = [await client.jetstream().get_msg(STREAM, at + 1) for at in range(last)]
        (stored,) = [message for message in log if b"genuine" in message.data]
        await client.request(stored.subject, stored.data.replace(b"genuine", b"forgery"))

    last = fleet.stream().state.last_seq
    fleet.with_client(forge)
    a.wait_for_log("its signature is wrong")
    assert a.eval("cache_sync.get('k')") == ["genuine"]


def test_a_host_starts_and_serves_without_nats_and_catches_up(site):
    fleet = Fleet(site)
    a = fleet.host("a", toml=JOBS.format(1))
    a.eval("cache_sync.save('k', 1)")
    fleet.kill_hub(0)
    until(lambda: a.status()["state"] == "degraded")
    began = time.monotonic()
    with pytest.raises(RemoteError, match=r"CacheUnavailable.*cannot reach NATS"):
        a.eval("cache_sync.save('k', 2)")
    assert time.monotonic() - began < 2
    a.reload()
    assert a.eval("cache_sync.get('k'), rollcluster.call('jobs.echo', 5)") == [1, 5]

    b = fleet.host("b", wait=False).wait_until_serving("degraded")
    assert b.eval("cache_sync.store('mine', local=True).incr('n')") == 1
    with pytest.raises(RemoteError, match=r"CacheUnavailable.*not loaded"):
        b.eval("cache_sync.get('k')")
    fleet.start_hub(0)
    wait_until_met(a, b)
    until(lambda: succeeds(b, "cache_sync.get('k')"))
    assert b.eval("cache_sync.get('k'), cache_sync.incr('k')") == [1, 2]
    until(lambda: a.eval("cache_sync.get('k')") == 2)


def test_the_singleton_runs_on_one_host_and_stops_before_its_lease_passes_on(site):
    fleet = Fleet(site)
    hosts = {name: fleet.host(name, "--cluster-lease=3", code=SINGLETON) for name in "abc"}
    ((first, pid, _),) = until(lambda: singleton_runs(site))
    hosts[first].signal(signal.SIGSTOP)  # its singleton lives on, with nobody to tell it anything
    second = until(lambda: singleton_runs(site)[1:])[0][0]
    assert not is_alive(int(pid))
    hosts[first].signal(signal.SIGCONT)
    hosts[second].stop()
    until(lambda: singleton_runs(site)[2:], timeout=2.5)  # released, not run out
    assert len({pid for _, pid, _ in singleton_runs(site)}) == len(singleton_runs(site)) == 3


def test_reload_and_rollback_go_host_by_host_and_stop_at_the_first_failure(site, background):
    fleet = Fleet(site)
    hosts = [fleet.host(name, "--keep-previous=100", code=SINGLETON) for name in "abc"]
    wait_until_met(*hosts)

    def plan():
        return hosts[0].status()["fleet"]["rollback"]

    def deploy(version, **faults):
        for name in "abc":
            site.deploy(version, SINGLETON + "    " + faults.get(name, ""), into=name)

    with Traffic(hosts[0].port, path="/") as first, Traffic(hosts[2].port, path="/") as last:
        deploy(2, b="note('importing'); wait_for_note('go'); raise ValueError('not on b')")
        failing = background(site.cli, "reload", "--all", cwd="c")
        until(lambda: site.notes("importing"))
        assert "already running" in site.cli("reload", "--all", cwd="a").stderr
        site.note("go")
        failed = failing.result()
        assert failed.returncode != 0
        assert failed.stdout.splitlines() == [
            "waiting for a",
            "a: reloaded",
            "waiting for b",
            "b: failed: ValueError: not on b",
            "c: not reloaded",
        ]
        assert [host.get()["version"] for host in hosts] == [2, 1, 1]
        assert hosts[0].status()["fleet"]["rollouts"][-1]["reason"] == "b: ValueError: not on b"

        undone = site.cli("rollback", "--all", cwd="b").stdout.splitlines()[1:]
        assert undone[0].startswith("a: rolled back to ")
        assert undone[1:3] == [f"{name}: serves the earlier release already" for name in "bc"]
        assert [host.get()["version"] for host in hosts] == [1, 1, 1]
        deploy(3)
        site.cli("reload", "--all", cwd="b").check_returncode()
        assert [host.get()["version"] for host in hosts] == [3, 3, 3]
        until(lambda: singleton_runs(site)[-1][2] == "3")
        site.cli("rollback", cwd="b").check_returncode()
        until(lambda: [each["returns_to"] is None for each in plan()] == [False, True, False])
        site.cli("rollback", "--all", cwd="a").check_returncode()
        assert [host.get()["version"] for host in hosts] == [1, 1, 1]
    assert not first.failures + last.failures
    until(lambda: singleton_runs(site)[-1][2] == "1")
    pids = [pid for _, pid, _ in singleton_runs(site)]
    assert len(set(pids)) == len(pids)


def test_a_restart_in_place_loses_no_shared_call_and_never_doubles_the_singleton(site):
    fleet = Fleet(site)
    code = (
        SINGLETON
        + "    def status(path): return cache_sync.incr('n') and cache_sync.get('n') and 200"
    )
    a = fleet.host("a", code=code)
    until(lambda: singleton_runs(site))
    b = fleet.host("b", code=SINGLETON)
    with Traffic(a.port, path="/") as traffic:
        site.cli("restart", cwd="a").check_returncode()
        until(lambda: len(singleton_runs(site)) > 1)
    assert not traffic.failures
    assert b.eval("cache_sync.incr('n', 0)") == len(traffic.answers)
    pids = [pid for _, pid, _ in singleton_runs(site)]
    assert len(set(pids)) == len(pids)
    until(lambda: other_hosts(b) == [("a", "serving", False)])


@pytest.mark.thorough
def test_calls_between_hosts_outlast_the_restart_of_either(site):
    fleet = Fleet(site)
    code = "def status(path): return rollcluster.call('jobs.echo', 200)"
    a = fleet.host("a", code=code)
    b = fleet.host("b", toml="[services.jobs]\nmodule = 'jobs'\nworkers = 1")
    until(lambda: succeeds(a, "rollcluster.call('jobs.echo')"))
    with Traffic(a.port, busy=0, path="/") as traffic:
        for host in b, a:
            assert host.try_restart()["state"] == "complete"
            traffic.wait_for()
    assert not traffic.failures


def test_a_hub_needs_the_secret_and_can_insist_on_tls(site):
    assert "needs a secret" in site.cli("hub").stderr
    assert "needs a secret" in site.cli("run", "--cluster=nats://127.0.0.1:1").stderr
    make_certificate(site.path)
    fleet = Fleet(site, hub_flags=["--certfile=cert.pem", "--keyfile=key.pem"])
    configuration = (site.path / "hub0/hub.conf").read_text()
    assert SECRET not in configuration
    assert json.loads(configuration)["jetstream"]["sync_interval"] == "always"
    trust = f"--cluster-ca={site.path}/cert.pem"
    assert fleet.host("a", trust).eval("cache_sync.incr('n')") == 1
    fleet.host("b", wait=False).wait_for_log("CERTIFICATE_VERIFY_FAILED")
    wrong = {"ROLLCLUSTER_SECRET": "not the fleet's own secret"}
    fleet.host("c", trust, env=wrong, wait=False).wait_for_log("check the secret")


def test_three_hubs_speak_tls_to_each_other(site):
    make_certificate(site.path)
    fleet = Fleet(site, 3, hub_flags=["--certfile=cert.pem", "--keyfile=key.pem", "--ca=cert.pem"])
    a, b = (
        fleet.host(name, f"--cluster-ca={site.path}/cert.pem", hub=hub)
        for hub, name in enumerate("ab")
    )
    assert [a.eval("cache_sync.incr('n')"), b.eval("cache_sync.incr('n')")] == [1, 2]


def test_an_existing_nats_with_its_own_login_and_the_usual_payload_limit(site):
    fleet = Fleet(site, start=False)
    fleet.start_plain_nats("--user", "me", "--pass", "p@ss")
    url = f"nats://me:p%40ss@{fleet.addresses[0]}"
    a, b = fleet.host("a", url=url), fleet.host("b", url=url, toml=JOBS.format(1))
    wait_until_met(a, b)
    assert a.eval("len(rollcluster.call('jobs.echo', 'x' * 5_000_000))") == 5_000_000
    a.eval("[cache_sync.save(n, 'x' * 900_000) and 0 for n in range(100)]")
    assert fleet.host("c", url=url).eval("len(cache_sync.store())") == 100  # as no slow consumer
    assert "p%40ss" not in a.log + json.dumps(a.status())


def test_an_existing_nats_that_wants_a_client_certificate(site):
    make_certificate(site.path)
    pair = [(site.path / name).read_text() for name in ("cert.pem", "key.pem")]
    fleet = Fleet(site, start=False)
    fleet.start_plain_nats(
        "--tlsverify", "--tlscert=cert.pem", "--tlskey=key.pem", "--tlscacert=cert.pem"
    )
    trust = f"--cluster-ca={site.path}/cert.pem"
    identity = f"--cluster-certfile={site.write('client.pem', ''.join(pair))}"
    assert fleet.host("a", trust, identity).eval("cache_sync.incr('n')") == 1
    fleet.host("b", trust, wait=False).wait_for_log("cannot reach NATS")


def test_an_existing_nats_that_wants_a_credentials_file_however_it_was_saved(site):
    configuration, credentials = make_operator()
    fleet = Fleet(site, start=False)
    fleet.start_plain_nats("-c", site.write("nats.conf", configuration))
    saved = {"clean": credentials, "windows": "\ufeff" + credentials.replace("\n", "\r\n")}
    for count, (name, text) in enumerate(saved.items(), 1):
        host = fleet.host(name, f"--cluster-credentials={site.write(f'{name}.creds', text)}")
        assert host.eval("cache_sync.incr('n')") == count
    fleet.host("stranger", wait=False).wait_for_log("cannot reach NATS")
