"""Reloads on real processes: what starts one, what it takes up, and that it loses nothing."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import time

import pytest

from tests.support.site import is_alive, until
from tests.support.traffic import Traffic


def test_no_request_is_lost_or_doubled_across_reloads(site, interface, preload):
    cluster = site.run(interface, preload, workers=3)
    last = 12 if "auto" in preload else 3
    with Traffic(cluster.port, busy=4, pausing=4, reconnecting=4) as traffic:
        for version in range(2, last + 1):
            site.deploy(version)
            cluster.reload()
            reloaded = time.monotonic()
            traffic.wait_for(100)
            assert traffic.versions(since=reloaded) == {version}
    traffic.assert_lossless(site)
    assert traffic.closes == 0
    assert [w["generation"] for w in cluster.workers()] == [last] * 3


TRIGGERS = {
    "command": lambda c: c.site.cli("reload").check_returncode(),
    "curl": lambda c: c.site.execute("curl", "-f", f"localhost:{c.port}/reload").check_returncode(),
    "handler": lambda c: c.eval("rollcluster.reload()"),
    "SIGHUP": lambda c: c.signal(signal.SIGHUP),
    "SIGUSR2": lambda c: c.signal(signal.SIGUSR2),
}


def test_every_trigger_rolls_to_the_code_on_disk(site, interface):
    cluster = site.run(interface)
    for count, (name, trigger) in enumerate(TRIGGERS.items(), 1):
        site.deploy(name)
        trigger(cluster)
        cluster.wait_for_log("reload complete", count)
        assert {connection.get()["version"] for connection in cluster.each_worker()} == {name}
    cluster.assert_logged("reload requested", times=len(TRIGGERS))


def test_the_command_shows_progress(site):
    site.run("wsgi")
    lines = site.cli("reload").stdout.splitlines()
    assert lines[:4] == [
        "importing generation 2",
        "starting web 0, web 1",
        "web 0 runs generation 2",
        "web 1 runs generation 2",
    ]
    assert lines[4].startswith("reload complete in")
    assert json.loads(site.cli("reload", "--json").stdout)["state"] == "complete"


def test_a_preloaded_release_is_imported_once_and_the_factory_runs_in_each_worker(site):
    site.deploy(
        1, "note('imports'); in_factory = lambda: note('ids', (worker.generation, worker.id))"
    )
    cluster = site.run("wsgi", "--preload", workers=4)
    os.kill(cluster.pids()[2], signal.SIGKILL)
    until(lambda: len(site.notes("ids")) == 5)
    cluster.reload()
    assert len(site.notes("imports")) == 2
    assert sorted(site.notes("ids")[4:]) == ["(1, 2)", "(2, 0)", "(2, 1)", "(2, 2)", "(2, 3)"]


def test_the_only_worker_serves_until_its_successor_is_ready(site, interface):
    cluster = site.run(interface, workers=1)
    site.deploy(2, "def in_factory(): note('starting'); wait_for_note('go')")
    with Traffic(cluster.port) as traffic:
        generation = cluster.begin_reload()
        until(lambda: site.notes("starting"))
        traffic.wait_for(200)
        assert traffic.versions() == {1}
        site.note("go")
        assert cluster.outcome(generation)["state"] == "complete"
        traffic.wait_for()
    traffic.assert_lossless(site)
    assert traffic.versions() == {1, 2}


def test_capacity_never_drops_and_at_most_one_extra_worker_accepts(site, background):
    site.deploy(1, "in_factory = lambda: time.sleep(0.05)")
    cluster = site.run("asgi", workers=4)
    reloading, samples = background(cluster.reload), []
    while not reloading.done():
        samples.append(cluster.workers(state=None))
    assert min(sum(w["state"] == "serving" for w in sample) for sample in samples) == 4
    assert max(sum(w["accepting"] for w in sample) for sample in samples) <= 5
    assert any(len({w["generation"] for w in sample}) == 2 for sample in samples)


def test_a_request_during_a_rollout_queues_one_more(site):
    cluster = site.run("asgi")
    site.deploy(2, "note('importing'); wait_for_note('go')")
    first = cluster.begin_reload()
    until(lambda: site.notes("importing"))
    site.deploy(3)
    assert cluster.begin_reload() == cluster.begin_reload() == first + 1
    site.note("go")
    assert cluster.outcome(first + 1)["state"] == "complete"
    assert cluster.get()["version"] == 3
    cluster.wait_for_log("reload already in progress")


def test_waiting_on_the_reload_route_holds_up_no_request(site, interface, background):
    cluster = site.run(interface, "--graceful-timeout=0.2", "--canary=1", workers=1)
    site.deploy(2, "note('importing'); wait_for_note('go')")
    waiting = background(site.execute, "curl", "-f", f"localhost:{cluster.port}/reload?wait=1")
    until(lambda: site.notes("importing"))
    assert cluster.get()["version"] == 1
    site.note("go")
    assert json.loads(waiting.result().stdout) == {"generation": 2, "state": "complete"}


def test_a_hangup_to_the_process_group_disturbs_no_request(site, interface, background):
    cluster = site.run(interface)
    slow = background(cluster.get, "/sleep?s=1.5")
    until(lambda: site.notes("sleeping"))
    os.killpg(cluster.pid, signal.SIGHUP)
    for pid in cluster.pids():  # as `pkill -HUP rollcluster` does
        os.kill(pid, signal.SIGHUP)
    assert slow.result()["version"] == 1
    cluster.wait_for_log("reload complete")
    cluster.assert_logged("reload requested", times=1)


def test_successors_import_together_and_old_workers_stay_until_the_last_one_serves(site):
    cluster = site.run("wsgi", workers=3)
    old = cluster.pids()
    site.deploy(
        2,
        """
        meet("imports", 3)
        def in_factory():
            meet("startups", 3)
            if worker.id == 2:
                wait_for_note("go")
                raise KeyError
        """,
    )
    generation = cluster.begin_reload()
    until(lambda: cluster.pids(state="parked") == old[:2])
    site.note("go")
    assert cluster.outcome(generation)["reason"] == "KeyError"
    assert cluster.pids() == old


def test_files_that_change_during_the_import_fail_the_rollout(site):
    cluster = site.run("wsgi")
    site.deploy(2, "note('importing'); wait_for_note('go')")
    generation = cluster.begin_reload()
    until(lambda: site.notes("importing"))
    site.deploy(3)
    site.note("go")
    assert "release.py changed during the import" in cluster.outcome(generation)["reason"]
    assert cluster.get()["version"] == 1
    cluster.reload()
    assert cluster.get()["version"] == 3


def test_a_module_that_the_app_writes_at_each_import_does_not_stop_a_reload(site):
    site.deploy(1, "open('stamp.py', 'w').write(f'AT = {time.time()}'); import stamp")
    cluster = site.run("wsgi", workers=1)
    cluster.reload()
    cluster.reload()


def test_queued_connections_are_answered_across_a_reload(site, background):
    cluster = site.run("wsgi")
    slow = [background(cluster.get, "/eval", b"note('busy') or wait_for_note('go')") for _ in "ab"]
    until(lambda: len(site.notes("busy")) == 2)
    queued = [background(cluster.get) for _ in range(20)]
    site.deploy(2)
    cluster.reload()
    assert [answer.result()["version"] for answer in queued] == [2] * 20
    site.note("go")
    assert [answer.result() for answer in slow] == [{"result": None}] * 2


def test_an_edit_that_keeps_size_and_mtime_is_taken_up(site):
    cluster = site.run("wsgi", workers=1)
    source = site.path / "release.py"
    before = source.stat()
    assert list(site.path.glob("__pycache__/release.*.pyc"))
    site.deploy(2)
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert source.stat().st_size == before.st_size
    cluster.reload()
    assert cluster.get()["version"] == 2


def make_release(site, number):
    """A release directory with a virtualenv of its own, which borrows the tests' packages."""
    home = site.path / f"releases/{number}"
    site.deploy(number, "import dependency", into=home)
    (home / "lazy.py").write_text(f"VERSION = {number}")
    (home / "main.py").write_text(
        "import probe, rollcluster\n"
        "rollcluster.start(probe.create_wsgi, bind='127.0.0.1:0', workers=2)"
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / ".venv"], check=True)
    (packages,) = home.glob(".venv/lib/*/site-packages")
    (packages / "dependency.py").write_text(f"VERSION = {number}")
    (packages / "borrow.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    return home


def point_current_at(site, home):
    (site.path / "next").symlink_to(home)
    (site.path / "next").replace(site.path / "current")


RUN = ["-m", "rollcluster", "run", "probe:wsgi", "-w2", "-b127.0.0.1:0"]


@pytest.mark.parametrize(
    ("cwd", "command"),
    [
        ("current", [".venv/bin/python", "main.py"]),
        ("current", [".venv/bin/python", *RUN]),
        ("current", [".venv/bin/python", *RUN, "--preload=never"]),
        (".", ["current/.venv/bin/python", *RUN, "--chdir=current"]),
    ],
    ids=["script", "command", "no-template", "chdir"],
)
def test_a_repointed_symlink_brings_its_code_virtualenv_and_directory(site, cwd, command):
    one, two, three = (make_release(site, number) for number in (1, 2, 3))
    point_current_at(site, one)
    cluster = site.launch(*command, cwd=cwd)
    facts = "VERSION, dependency.VERSION, __import__('lazy').VERSION, os.getcwd()"
    point_current_at(site, two)
    assert cluster.eval(facts) == [1, 1, 1, str(one)]
    assert site.cli("reload", cwd="current").returncode == 0
    assert cluster.eval(facts) == [2, 2, 2, str(two)]

    (three / "release.py").write_text("raise ImportError")
    point_current_at(site, three)
    victim = cluster.pids()[0]
    os.kill(victim, signal.SIGKILL)
    until(lambda: len(set(cluster.pids()) - {victim}) == 2)
    assert [c.eval(facts) for c in cluster.each_worker()] == [[2, 2, 2, str(two)]] * 2


def test_the_env_file_and_the_settings_are_read_again(site):
    site.write(".env", "KEPT=1\nCHANGED=old\nREMOVED=1\n")
    site.write("rollcluster.toml", "workers = 2\nenv_file = '.env'\n[conf]\ncolour = 'red'\n")
    cluster = site.run("asgi", workers=None)
    site.write(".env", "KEPT=1\nCHANGED=new\nADDED=1\n")
    site.write(
        "rollcluster.toml", "workers = 3\nenv_file = '.env'\nbacklog = 9\n[conf]\ncolour = 'blue'"
    )
    assert "backlog cannot change while the cluster runs" in site.cli("reload").stdout
    variables = "[os.getenv(name) for name in ('KEPT', 'CHANGED', 'ADDED', 'REMOVED')]"
    assert cluster.eval(variables) == ["1", "new", "1", None]
    assert cluster.eval("rollcluster.conf.colour") == "blue"
    assert len(cluster.workers()) == 3

    site.write("rollcluster.toml", "workers = 1\nthreads = = 2\n")
    refused = site.cli("reload")
    assert refused.returncode != 0
    assert "rollcluster.toml is not valid TOML" in refused.stderr
    assert "line 2" in refused.stderr
    assert cluster.eval("rollcluster.conf.colour") == "blue"

    before = cluster.pids()
    site.write("rollcluster.toml", "workers = 1\n")
    cluster.reload()
    assert len(cluster.workers()) == 1
    until(lambda: not any(map(is_alive, before)))


def test_a_crashed_worker_keeps_its_releases_settings(site):
    site.write(".env", "COLOUR=red")
    cluster = site.run("wsgi", "--env-file=.env", "--preload=never", workers=1)
    site.write(".env", "COLOUR=blue")
    (victim,) = cluster.pids()
    os.kill(victim, signal.SIGKILL)
    until(lambda: cluster.pids() not in ([victim], []))
    assert cluster.eval("os.environ['COLOUR']") == "red"


def test_development_reload_follows_file_changes(site):
    cluster = site.run("asgi", "--reload", workers=1)

    def save_and_look():
        if cluster.status()["state"] == "serving" and "reload requested" not in cluster.log:
            site.deploy(2)  # again, if the watcher was not yet up
            time.sleep(0.3)
        return cluster.get()["version"] == 2

    until(save_and_look)
    site.deploy(3, "def broken(:")
    cluster.wait_for_log("reload failed")
    site.deploy(4)
    until(lambda: cluster.get()["version"] == 4)
