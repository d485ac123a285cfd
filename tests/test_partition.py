"""Three hosts and three hubs, each pair in a network namespace, cut apart by nftables."""

import os

import pytest

from tests.support.fleet import SECRET, names, wait_until_met
from tests.support.site import COMMAND, UnixConnection, until
from tests.test_fleet import ITEMS, JOBS, SINGLETON, runners, succeeds

ADDRESSES = {name: f"10.99.0.{number}" for number, name in enumerate("abc", 1)}


@pytest.fixture
def inside(site):
    """Gives the words that run a command in a host's namespace. None has a way to the outside."""
    site.env["PATH"] += ":/usr/sbin:/sbin"
    space = {name: f"rc{os.getpid()}{name}" for name in [*ADDRESSES, "switch"]}

    def ip(name, words):
        site.execute("ip", "-n", space[name], *words.split()).check_returncode()

    try:
        if any(site.execute("ip", "netns", "add", each).returncode for each in space.values()):
            pytest.skip("making network namespaces takes root")
        ip("switch", "link add bridge0 up type bridge")
        for name, address in ADDRESSES.items():
            ip("switch", f"link add to-{name} type veth peer name eth0 netns {space[name]}")
            ip("switch", f"link set to-{name} master bridge0 up")
            for words in f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up":
                ip(name, words)
        # Not `ip netns exec`, which would also give the command a /sys of its own.
        yield lambda name: ["nsenter", f"--net=/run/netns/{space[name]}"]
    finally:
        for each in space.values():
            site.execute("ip", "netns", "delete", each)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_partitioned_host_keeps_serving_gives_up_the_singleton_and_catches_up(site, inside):
    site.env["ROLLCLUSTER_SECRET"] = SECRET
    hubs, hosts = [], {}
    for name, address in ADDRESSES.items():
        peers = [f"--peer={other}" for other in ADDRESSES.values() if other != address]
        hubs.append(
            site.spawn(*inside(name), COMMAND, "hub", "-b", address, f"--data=hub-{name}", *peers)
        )
    until(lambda: any("metadata leader" in hub.log for hub in hubs), 60)
    for name, address in ADDRESSES.items():
        site.deploy(1, SINGLETON, into=name)
        site.write(f"{name}/rollcluster.toml", JOBS.format(1))
        flags = "-w1", "-bunix:app.sock", "--name=shop", f"--cluster={address}", "--cache-timeout=2"
        words = *inside(name), COMMAND, "run", "probe:asgi", *flags
        host = hosts[name] = site.launch(*words, cwd=name, env={"ROLLCLUSTER_NODE": name})
        host.connect = lambda name=name: UnixConnection(site.path / name / "app.sock")
    wait_until_met(*hosts.values())
    hosts["a"].eval("cache_sync.save('before', 1), cache_sync.save('deleted', 1)")
    until(lambda: all(len(host.eval(ITEMS)) == 2 for host in hosts.values()))

    cut_name = until(lambda: runners(site))[-1][0]
    cut, (one, two) = hosts[cut_name], (host for name, host in hosts.items() if name != cut_name)
    rules = "".join(
        f"chain {hook} {{ type filter hook {hook} priority 0; {side} eth0 drop; }};"
        for hook, side in (("input", "iifname"), ("output", "oifname"))
    )
    site.execute(*inside(cut_name), "nft", f"table inet cut {{ {rules} }}").check_returncode()
    until(lambda: names(cut) == [cut_name] and cut_name not in names(one), timeout=10)
    until(lambda: succeeds(one, "cache_sync.save('during', 1), cache_sync.delete('deleted')"), 90)
    assert not succeeds(cut, "cache_sync.save('refused', 1)")
    assert cut.eval("cache_sync.get('before'), rollcluster.call('jobs.who')['host']") == [
        1,
        cut_name,
    ]
    until(lambda: runners(site)[-1][0] != cut_name, timeout=90)
    cut.reload()

    site.execute(*inside(cut_name), "nft", "delete table inet cut").check_returncode()
    until(lambda: all(len(names(host)) == 3 for host in hosts.values()), timeout=60)
    until(lambda: succeeds(cut, "cache_sync.save('after', 1)"), timeout=90)
    until(lambda: cut.eval(ITEMS) == one.eval(ITEMS) == two.eval(ITEMS), timeout=60)
    assert set(cut.eval("cache_sync.keys()")) - {"refused"} == {"before", "during", "after"}
    pids = [pid for _, pid, _ in runners(site)]
    assert len(set(pids)) == len(pids)
