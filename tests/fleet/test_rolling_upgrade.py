"""Hosts of the last release and of this version in one fleet, each with its own code."""

import os
import shutil

import pytest

from tests.fleet.workloads import ITEMS, JOBS, SINGLETON, singleton_runs
from tests.support import released
from tests.support.fleet import Fleet, wait_until_met
from tests.support.site import until

pytestmark = pytest.mark.slow

APP = (
    SINGLETON
    + """
    pages = cache_sync.store("pages", max_size=3000, evict=True)
    heard = []

    @rollcluster.on_worker_start
    def subscribe():
        messages = cache_sync.subscribe("chat")
        hear = lambda: [heard.append(each.data) for each in messages]
        threading.Thread(target=hear, daemon=True).start()

    def write(name):
        for number in range(40):
            pages.save(f"{name} {number}", "x" * 100, ttl=1000)
            cache_sync.save("filler", name * 1000)
            cache_sync.incr("count")
        cache_sync.publish("chat", name)
"""
)
CONTENTS = f"{ITEMS}, sorted(pages.keys())"


def old_host(fleet, node, *flags, **options):
    """Removing `host.installed` is the upgrade."""
    released.unpack("0.2.0", installed := fleet.site.base / f"installed-{node}")
    paths = filter(None, [str(installed), fleet.site.env.get("PYTHONPATH")])
    host = fleet.host(node, *flags, env={"PYTHONPATH": os.pathsep.join(paths)}, **options)
    assert host.eval("rollcluster.__file__").startswith(str(installed))
    host.installed = installed
    return host


def write_on_all(hosts):
    for host in hosts:
        host.eval(f"write('{host.pid}')")
    until(lambda: all(host.eval(CONTENTS) == hosts[0].eval(CONTENTS) for host in hosts))
    until(lambda: all(host.eval("heard")[-1:] == [str(hosts[-1].pid)] for host in hosts))


@pytest.mark.thorough
@pytest.mark.timeout(300)
def test_a_fleet_works_at_each_step_of_an_upgrade(site):
    fleet = Fleet(site)
    fleet.compact_often()
    hosts = a, b = [old_host(fleet, name, code=APP, toml=JOBS.format(1)) for name in "ab"]
    wait_until_met(a, b)
    write_on_all(hosts)
    for name, upgraded in zip("ab", hosts, strict=True):
        before = a.eval(CONTENTS)
        shutil.rmtree(upgraded.installed)
        site.cli("restart", cwd=name).check_returncode()
        assert not upgraded.eval("rollcluster.__file__").startswith(str(upgraded.installed))
        assert upgraded.eval(CONTENTS) == before
        wait_until_met(a, b)
        write_on_all(hosts)
        routed = "sorted({rollcluster.call('jobs.who', key=key)['host'] for key in range(20)})"
        until(lambda routed=routed: a.eval(routed) == b.eval(routed) == ["a", "b"])
        for leader in "ab":
            assert site.cli("status", cwd=leader).returncode == 0
            site.cli("reload", "--all", cwd=leader).check_returncode()
            site.cli("service", "stop", "jobs", "--all", cwd=leader).check_returncode()
            site.cli("service", "start", "jobs", "--all", cwd=leader).check_returncode()
            until(lambda: all(host.status()["state"] == "serving" for host in hosts))
    assert a.eval("cache_sync.get('count')") == 240
    pids = [pid for _, pid, _ in singleton_runs(site)]
    assert len(set(pids)) == len(pids) > 1
    assert "Traceback" not in a.log + b.log

    last = fleet.stream().state.last_seq
    write_on_all(hosts)
    until(lambda: fleet.stream().state.first_seq > last)  # this version has written the snapshot
    assert old_host(fleet, "c", code=APP).eval(CONTENTS) == a.eval(CONTENTS)


def test_a_rollback_of_all_never_takes_an_old_host_too_far(site):
    fleet = Fleet(site)
    a, b = fleet.host("a", "--keep-previous=100"), old_host(fleet, "b", "--keep-previous=100")
    wait_until_met(a, b)
    for name in "ab":
        site.deploy(2, into=name)
    site.cli("reload", "--all", cwd="a").check_returncode()
    site.deploy(3, into="a")
    site.deploy(3, "raise ValueError", into="b")
    assert "b: failed" in site.cli("reload", "--all", cwd="a").stdout
    undone = site.cli("rollback", "--all", cwd="a")
    assert undone.returncode == 3
    assert "b: failed: it runs rollcluster 0.2.0" in undone.stdout
    assert [host.get()["version"] for host in (a, b)] == [2, 2]
