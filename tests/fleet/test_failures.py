"""Three hosts on three hubs, which are killed, or cut apart by nftables.

`scripts/fleet_trials.py repeat` runs these many times over.
"""

import signal
import warnings
from contextlib import suppress

import pytest

from tests.fleet.workloads import (
    ITEMS,
    JOBS,
    SINGLETON,
    WRITER,
    assert_nothing_acknowledged_is_lost,
    singleton_runs,
    stop_writing,
    succeeds,
    wait_until_all_write,
)
from tests.support.fleet import Fleet, names, wait_until_met
from tests.support.network import MACHINES, SpreadFleet, machines
from tests.support.site import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture
def fleet(site):
    with machines(site):
        fleet = SpreadFleet(site)
        fleet.compact_often()
        yield fleet


def test_a_partitioned_host_keeps_serving_gives_up_the_singleton_and_catches_up(site, fleet):
    hosts = {name: fleet.host_on(name, name, SINGLETON, JOBS.format(1)) for name in MACHINES}
    wait_until_met(*hosts.values())
    hosts["a"].eval("cache_sync.save('before', 1), cache_sync.save('deleted', 1)")
    until(lambda: all(len(host.eval(ITEMS)) == 2 for host in hosts.values()))

    cut_name = until(lambda: singleton_runs(site))[-1][0]
    cut, (one, two) = hosts[cut_name], (host for name, host in hosts.items() if name != cut_name)
    with fleet.cut_off(cut_name):
        until(lambda: names(cut) == [cut_name] and cut_name not in names(one), timeout=10)
        writes = "cache_sync.save('during', 1), cache_sync.delete('deleted')"
        until(lambda: succeeds(one, writes), timeout=90)
        assert not succeeds(cut, "cache_sync.save('refused', 1)")
        assert cut.eval("cache_sync.get('before')") == 1
        assert cut.eval("rollcluster.call('jobs.who')['host']") == cut_name
        until(lambda: singleton_runs(site)[-1][0] != cut_name, timeout=90)
        cut.reload()

    until(lambda: all(len(names(host)) == 3 for host in hosts.values()), timeout=60)
    until(lambda: succeeds(cut, "cache_sync.save('after', 1)"), timeout=90)
    until(lambda: cut.eval(ITEMS) == one.eval(ITEMS) == two.eval(ITEMS), timeout=60)
    assert set(cut.eval("cache_sync.keys()")) - {"refused"} == {"before", "during", "after"}
    pids = [pid for _, pid, _ in singleton_runs(site)]
    assert len(set(pids)) == len(pids)


def test_no_acknowledged_write_is_lost_when_a_leader_is_cut_off_and_elected_again(site, fleet):
    hosts = [fleet.host_on(name, name, WRITER) for name in MACHINES]
    wait_until_all_write(site, MACHINES)
    (leader,) = until(fleet.leaders)
    with fleet.cut_off(MACHINES[leader]):
        wait_until_all_write(site, MACHINES.replace(MACHINES[leader], ""))
    wait_until_all_write(site, MACHINES)
    stop_writing(site, 3)
    # NATS 2.15.1 often needs many tries to bring the old leader up to date ("Expected first catchup
    # entry to be a snapshot"), and with no writes that has taken over 90 s.
    for attempt in range(1, 10):
        with suppress(AssertionError):
            until(fleet.is_replicated, timeout=8)
            break
        warnings.warn(f"the old leader is still behind, {attempt}", stacklevel=1)
        succeeds(hosts[0], "cache_sync.save('filler', 'x' * 100_000), cache_sync.delete('filler')")
    fleet.elect(leader)
    assert_nothing_acknowledged_is_lost(site, [*hosts, fleet.host_on("a", "joiner")])


def test_no_acknowledged_write_is_lost_when_any_hub_or_host_dies(site):
    fleet = Fleet(site, hubs=3)
    fleet.compact_often()
    hosts = [fleet.host(name, hub=hub, code=WRITER) for hub, name in enumerate("abc")]
    for hub in range(3):
        wait_until_all_write(site, "abc")
        fleet.kill_hub(hub)
        wait_until_all_write(site, "abc")  # each host knew only one hub's address
        fleet.start_hub(hub)
        wait_until_all_write(site, "abc")
        until(fleet.is_replicated, timeout=90)
    hosts.pop().signal(signal.SIGKILL)
    wait_until_all_write(site, "ab")
    stop_writing(site, 2)
    assert_nothing_acknowledged_is_lost(site, [*hosts, fleet.host("d")])
    assert fleet.stream().state.first_seq > 1  # so snapshots and purges took part
