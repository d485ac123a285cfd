"""Whatever fails, at whichever step of a restart, the site serves on and the cache stays whole."""

import os
import shutil
import signal

import pytest

from tests.support.fleet import Fleet, wait_until_met
from tests.support.site import free_port, is_alive, until
from tests.support.traffic import Traffic

COUNTING = "def status(path): path == '/count' and cache_sync.incr('count'); return 200"
IN_THE_OLD_MASTER = (
    "rollcluster.master.processes.children:Children.start",
    "rollcluster.tasks.server.broker:Broker.finish_outside_calls",
    "rollcluster.tasks.server.broker:Broker.hand_over",
    "rollcluster.master.restart.succession:write_state",
    "os:chdir",
    "os:execve",
)
IN_THE_NEW_MASTER = (
    "rollcluster.master.restart.state:read_state",
    "rollcluster.master.claims:Claims.drop_unclaimed",
    "rollcluster.master.parts:CacheServer",
    "rollcluster.master.parts:IpcServer",
    "rollcluster.master.processes.workers:Workers.adopt",
)
# Each step fails once for each line of its note. The trial is a child, so it passes.
SABOTAGE = f"""
import importlib, os, pathlib, sys

def sabotage(step):
    module, _, path = step.partition(":")
    *owners, name = path.split(".")
    owner = importlib.import_module(module)
    owner = getattr(owner, owners[0]) if owners else owner
    real, note = getattr(owner, name), pathlib.Path(os.environ["NOTES"], step)
    def failing(*arguments, **keywords):
        if note.exists() and (lines := note.read_text().splitlines()):
            note.write_text("\\n".join(lines[1:]))
            raise OSError(5, "sabotage")
        return real(*arguments, **keywords)
    setattr(owner, name, failing)

if os.getppid() == int(os.environ["TESTER"]) and "restart" not in sys.orig_argv:
    is_new = "rollcluster.master.restart" in sys.orig_argv
    for step in {IN_THE_OLD_MASTER!r} + {IN_THE_NEW_MASTER!r} * is_new:
        sabotage(step)
"""

pytestmark = pytest.mark.slow


@pytest.fixture
def sabotaged(site):
    site.write("path/sitecustomize.py", SABOTAGE)
    return {"PYTHONPATH": str(site.path / "path"), "TESTER": str(os.getpid())}


def fail_at(site, step, times=1):
    (site.base / "notes" / step).write_text("fail\n" * times)


def test_a_failure_at_each_step(site, sabotaged):
    site.deploy(1, COUNTING)
    site.write("rollcluster.toml", "pid = 'old.pid'")
    flags = "--cache-file=cache", "--log-index=logs.db"
    cluster = site.run("wsgi", *flags, workers=1, env=sabotaged)
    cluster.eval("cache_sync.save('kept', 1)")
    pids = cluster.pids()
    site.write("rollcluster.toml", "pid = 'new.pid'")
    with Traffic(cluster.port, busy=1) as traffic:
        for step in *IN_THE_OLD_MASTER, *IN_THE_NEW_MASTER:
            fail_at(site, step, times=2 if step.endswith("read_state") else 1)
            outcome = cluster.try_restart()
            assert (outcome["state"], "sabotage" in outcome["reason"]) == ("failed", True), step
            assert (cluster.pids(), cluster.eval("cache_sync.get('kept')")) == (pids, 1), step
            assert [file.name for file in site.path.glob("*.pid")] == ["old.pid"], step
        assert cluster.try_restart()["state"] == "complete"
        traffic.wait_for()
    traffic.assert_lossless(site)
    assert [file.name for file in site.path.glob("*.pid")] == ["new.pid"]
    assert cluster.stop() == 0
    entries = site.run("wsgi", *flags, workers=1).eval("[*map(cache_sync.get, ['kept', 'count'])]")
    assert entries == [1, len(traffic.answers)]


@pytest.mark.thorough
def test_a_host_whose_exec_fails_returns_to_its_fleet(site, sabotaged):
    fleet = Fleet(site)
    a, b = fleet.host("a", code=COUNTING, env=sabotaged), fleet.host("b")
    wait_until_met(a, b)
    with Traffic(a.port, busy=0) as traffic:
        for step in "os:execve", "rollcluster.master.parts:IpcServer":
            fail_at(site, step)
            assert "sabotage" in a.try_restart()["reason"]
            wait_until_met(a, b)
    assert not traffic.failures
    assert b.eval("cache_sync.incr('count', 0)") == len(traffic.answers)


@pytest.mark.thorough
def test_a_stop_ends_a_master_that_keeps_failing(site, sabotaged):
    cluster = site.run("wsgi", "--graceful-timeout=1", workers=1, env=sabotaged)
    fail_at(site, IN_THE_NEW_MASTER[0], times=1000)
    cluster.control.post("/restart")
    cluster.wait_for_log("the new master failed", 2)
    assert cluster.get()["version"] == 1
    assert cluster.stop() == 1


def test_a_refused_app_leaves_the_old_workers_to_the_new_master_on_every_address(site):
    site.write("rollcluster.toml", "bind = ['127.0.0.1:0']\ncache_file = 'data/cache'")
    (site.path / "data").mkdir()
    site.deploy(1, "rollcluster.before_release(lambda: cache_sync.add('once', 1) and note('once'))")
    cluster = site.run("wsgi", workers=1, bind=None)
    assert cluster.try_restart()["state"] == "complete"
    assert len(site.notes("once")) == 1

    shutil.rmtree(site.path / "data")
    assert "cannot open the cache_file" in cluster.try_restart()["reason"]

    cluster.port = free_port()
    site.write("rollcluster.toml", f"bind = ['127.0.0.1:{cluster.port}']")
    site.deploy(2, "1 / 0")
    result = site.cli("restart")
    assert result.returncode == 3
    assert "the master was replaced, but the app's reload failed: ZeroDiv" in result.stderr
    assert (cluster.get()["version"], cluster.eval("cache_sync.get('once')")) == (1, 1)


def test_an_app_that_passed_its_trial_is_tried_until_it_starts(site):
    (site.path / "path").mkdir()
    cluster = site.run("wsgi", workers=1, env={"PYTHONPATH": "path"})
    cluster.eval("cache_sync.save('kept', 1)")
    site.write("path/sitecustomize.py", "import rollcluster.wire; rollcluster.wire.VERSION += 1")
    site.deploy(2, "def in_factory(): assert noted('mended') or not noted('tried'); note('tried')")
    assert cluster.try_restart()["state"] == "failed"
    until(lambda: cluster.status()["state"] == "down")
    site.note("mended")
    assert (cluster.get()["version"], cluster.eval("cache_sync.get('kept')")) == (2, 1)


def test_nothing_outlives_a_master_that_is_killed_between_two_programs(site, sabotaged):
    site.deploy(1, "import subprocess\ndef in_factory(): subprocess.Popen(['sleep', '777'])")
    cluster = site.run("wsgi", "--graceful-timeout=0.5", workers=1, env=sabotaged)
    family = cluster.family()
    fail_at(site, IN_THE_NEW_MASTER[0], times=1000)
    cluster.control.post("/restart")
    cluster.wait_for_log("the new master failed")
    cluster.signal(signal.SIGKILL)
    until(lambda: not any(map(is_alive, family)))
