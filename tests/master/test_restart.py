"""`rollcluster restart`: a new master under the same pid, with nothing lost."""

import json
import os
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import msgspec
import psutil
import pytest

from rollcluster.errors import ConfigError
from rollcluster.master.restart.state import FORMAT, read_state
from tests.support.site import COMMAND, UnixConnection, free_port, until
from tests.support.traffic import Traffic

COUNTING = "def status(path): path == '/count' and cache_sync.incr('count'); return 200"
ANOTHER_WIRE = "import rollcluster.wire; rollcluster.wire.VERSION += 1"


def restart(site):
    result = site.cli("restart")
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("upgrade", ["", ANOTHER_WIRE], ids=["same-wire", "another-wire"])
def test_a_restart_loses_no_request_connection_or_entry(site, interface, upgrade, background):
    (site.path / "path").mkdir()
    site.deploy(1, COUNTING)
    cluster = site.run(interface, "--pid=app.pid", env={"PYTHONPATH": "path"})
    site.cli("scale", 3)
    token = site.cli("token").stdout
    cluster.eval("cache_sync.save('kept', [1], 1000), rollcluster.register('db', 'there')")
    with Traffic(cluster.port) as traffic, cluster.connect() as idle:
        assert idle.get()["version"] == 1
        slow = background(cluster.eval, "note('slow'), time.sleep(2.5), cache_sync.incr('late')")
        until(lambda: site.notes("slow"))
        site.deploy(2, COUNTING)
        site.write("path/sitecustomize.py", upgrade)
        assert ("draining the workers" in restart(site)) == bool(upgrade)
        assert idle.get()["version"] == 2
        assert slow.result()[-1] == 1
        traffic.wait_for()
    traffic.assert_lossless(site)
    assert traffic.closes == 0
    entries = cluster.eval("[*map(cache_sync.get, ['count', 'late', 'kept'])]")
    assert entries == [len(traffic.answers), 1, [1]]
    assert cluster.eval("rollcluster.locate('db')") == ["there"]
    status = cluster.status()
    assert (status["pid"], status["strength"]["web"]["wanted"]) == (cluster.pid, 3)
    assert [rollout["kind"] for rollout in status["rollouts"]] == ["start", "restart"]
    assert site.cli("token").stdout == token
    assert (site.path / "app.pid").read_text() == f"{cluster.pid}\n"
    until(lambda: len(cluster.family()) == 6)
    assert "ERROR" not in cluster.log
    assert cluster.stop() == 0
    assert not [*site.path.glob("app.pid"), *(site.base / "run").iterdir()]


def test_a_restart_takes_up_fixed_settings_and_leaks_nothing(site):
    first, admin = free_port(), free_port()
    kept = f"'127.0.0.1:{first}'"
    site.write("rollcluster.toml", f"bind = [{kept}, 'unix:old.sock', 'unix:kept.sock']")
    site.deploy(1, "rollcluster.before_release(lambda: note('hooks'))")
    cluster = site.run("wsgi", bind=None, workers=1)
    site.write(
        "rollcluster.toml",
        f"""
        bind = [{kept}, 'unix:new.sock', 'unix:kept.sock']
        socket_mode = '600'
        admin = '127.0.0.1:{admin}'
        name = 'renamed'
        timeout = 20
        log_file = 'app.log'
        """,
    )
    restart(site)
    with UnixConnection(site.path / "new.sock") as connection:
        assert connection.get()["generation"] == 2
    assert not (site.path / "old.sock").exists()
    assert (site.path / "kept.sock").stat().st_mode & 0o777 == 0o600
    assert site.execute("curl", "-f", f"localhost:{admin}/ready").returncode == 0
    assert {file.stem for file in (site.base / "run").iterdir()} == {"renamed"}
    until(lambda: "restart complete" in (site.path / "app.log").read_text())
    settings = (site.path / "rollcluster.toml").read_text()
    site.write("rollcluster.toml", settings.replace(kept, f"'[::]:{first}'"))
    assert "cannot move from 127.0.0.1 to ::" in site.cli("restart").stderr
    site.write("rollcluster.toml", settings)
    assert len(site.notes("hooks")) == 2

    master = psutil.Process(cluster.pid)
    until(lambda: len(cluster.family()) == 4)
    before = master.num_fds()
    restart(site)
    until(lambda: master.num_fds() <= before)
    assert site.cli("rollback").returncode == 0
    cluster.eval("os.system('ls /proc/self/fd > fds')")
    assert (site.path / "fds").read_text().split() == [*"0123"]


def test_a_master_that_cannot_start_changes_nothing(site):
    (site.path / "path").mkdir()
    cluster = site.run("wsgi", workers=1, env={"PYTHONPATH": "path"}, bind="unix:app.sock")
    family, files = cluster.family(), sorted((site.base / "run").iterdir())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        faults = {
            "in use": ("rollcluster.toml", f"admin = '127.0.0.1:{taken.getsockname()[1]}'"),
            "not valid TOML": ("rollcluster.toml", "= ="),
            "exited with code 7": ("path/sitecustomize.py", "import os; os._exit(7)"),
        }
        for reason, (name, text) in faults.items():
            site.write(name, text)
            assert reason in cluster.try_restart()["reason"]
            site.write(name, "")
    site.write("path/sitecustomize.py", ANOTHER_WIRE)  # so that the trial has to try the app
    site.deploy(2, "def in_factory(): 1 / 0")
    assert "ZeroDivisionError" in cluster.try_restart()["reason"]
    site.deploy(2, "note('importing'); wait_for_note('never')")
    generation = cluster.control.post("/restart")["generation"]
    until(lambda: site.notes("importing"))
    assert "in progress" in site.cli("restart").stderr
    site.cli("reset")
    assert "reset" in cluster.outcome(generation)["reason"]
    until(lambda: cluster.family() == family)
    assert sorted((site.base / "run").iterdir()) == files
    with UnixConnection(site.path / "app.sock") as connection:
        assert connection.get()["generation"] == 1
    site.write("path/sitecustomize.py", "")
    site.deploy(3)
    cluster.reload()


def test_task_calls_and_the_singleton_carry_on_and_a_reload_follows(site):
    site.write("rollcluster.toml", "[services.jobs]\nmodule = 'work'\nworkers = 1")
    site.write("work.py", "import rollcluster\n@rollcluster.task\ndef echo(value): return value")
    site.deploy(
        1,
        """
        def status(path): return rollcluster.call("jobs.echo", 200)
        @rollcluster.singleton
        def clock():
            note("clock", "in")
            while not worker.draining: time.sleep(0.01)
            note("clock", "out")
        """,
    )
    cluster = site.run("wsgi", workers=1)
    with Traffic(cluster.port) as traffic:
        generation = cluster.control.post("/restart")["generation"]
        cluster.signal(signal.SIGHUP)
        cluster.wait_for_log("reload complete")
        traffic.wait_for()
    traffic.assert_lossless(site)
    assert {worker["generation"] for worker in cluster.workers()} == {generation + 1}
    until(lambda: site.notes("clock")[-1] == "in")
    turns = site.notes("clock")
    assert turns == ["in", "out"] * (len(turns) // 2) + ["in"]
    totals = cluster.status()["totals"]
    assert totals["crashes"] == 0
    until(lambda: cluster.status()["totals"]["task_calls"] == len(traffic.answers))
    until(lambda: cluster.status()["totals"]["requests"] == len(traffic.answers))


def test_running_and_waiting_task_calls_happen_once_and_hold_up_no_request(site, background):
    site.write("rollcluster.toml", "[services.jobs]\nmodule = 'work'\nworkers = 2")
    site.write(
        "work.py",
        """
        import rollcluster
        from notes import note, wait_for_note
        @rollcluster.task
        def held(value):
            note("ran", value)
            wait_for_note("go")
            return value
        """,
    )
    cluster = site.run("wsgi", "--threads=4", workers=1)
    calls = [background(cluster.eval, "rollcluster.call('jobs.held', 100)")]
    until(lambda: site.notes("ran"))
    calls.append(background(cluster.eval, "rollcluster.map('jobs.held', range(20))"))
    calls.append(background(cluster.eval, "asyncio.run(rollcluster.acall('jobs.held', 101))"))
    until(lambda: cluster.status()["services"]["jobs"]["queued"] >= 1)
    until(lambda: cluster.workers()[0]["in_flight"] == 3)
    site.deploy(2, "note('importing'); wait_for_note('go')")
    generation = cluster.control.post("/restart")["generation"]
    until(lambda: site.notes("importing"))  # so the master has been replaced
    assert cluster.get()["version"] == 1
    site.note("go")
    assert [call.result() for call in calls] == [100, list(range(20)), 101]
    assert cluster.outcome(generation)["state"] == "complete"
    assert sorted(map(int, site.notes("ran"))) == [*range(20), 100, 101]


@pytest.mark.parametrize(
    ("upgrade", "expected"),
    [("", (200, "complete")), (ANOTHER_WIRE, (202, "queued"))],
    ids=["same-wire", "another-wire"],
)
def test_a_caller_that_waits_on_the_reload_route_is_answered(site, background, upgrade, expected):
    (site.path / "path").mkdir()
    cluster = site.run("wsgi", "--graceful-timeout=600", workers=1, env={"PYTHONPATH": "path"})
    hold = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
    site.write("path/sitecustomize.py", hold + upgrade)
    generation = cluster.control.post("/restart")["generation"] + 1
    waiting = background(cluster.request, "/reload?wait=1")
    until(lambda: cluster.status()["rollouts"][-1]["generation"] == generation)
    site.write("go", "")
    status, text = waiting.result(30)
    assert (status, json.loads(text)) == (
        expected[0],
        {"generation": generation, "state": expected[1]},
    )
    cluster.wait_for_log(f"reload complete: generation {generation}")


@pytest.mark.thorough
def test_a_reload_during_a_restart_follows_it_though_many_workers_drain(site):
    (site.path / "path").mkdir()
    cluster = site.run("wsgi", "--graceful-timeout=600", workers=1, env={"PYTHONPATH": "path"})
    with ExitStack() as streams:
        for _ in range(3):
            stream = streams.enter_context(cluster.connect())
            stream.request("GET", "/stream?stubborn=1")
            streams.enter_context(stream.getresponse())
            cluster.reload()
        hold = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"
        site.write("path/sitecustomize.py", hold)
        cluster.control.post("/restart")
        generation = cluster.control.post("/reload")["generation"]
        site.write("go", "")
        cluster.wait_for_log("restart complete")
        assert len(cluster.pids(state="draining")) >= 3
    cluster.wait_for_log(f"reload complete: generation {generation}")


@pytest.mark.thorough
def test_a_stream_does_not_hold_up_workers_that_must_drain(site, interface):
    (site.path / "path").mkdir()
    cluster = site.run(interface, "--graceful-timeout=600", workers=1, env={"PYTHONPATH": "path"})
    with cluster.connect() as stream:
        stream.request("GET", "/stream?stubborn=1")
        stream.getresponse()
        site.write("path/sitecustomize.py", ANOTHER_WIRE)
        assert "draining the workers" in restart(site)


def test_a_restart_as_pid_1_keeps_systemd_informed(site):
    site.deploy()
    namespace = "unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"
    if site.execute(*namespace, "true").returncode:
        pytest.skip("this kernel does not allow user namespaces")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(site.base / "notify"))
        systemd.settimeout(30)
        env = {"NOTIFY_SOCKET": str(site.base / "notify")}
        command = COMMAND, "run", "probe:wsgi", "-w1", "-b127.0.0.1:0"
        cluster = site.launch(*namespace, *command, env=env)
        assert systemd.recv(4096).startswith(b"READY=1")
        assert cluster.try_restart()["state"] == "complete"
        assert systemd.recv(4096).startswith(b"RELOADING=1")
        notice = next(n for n in iter(lambda: systemd.recv(4096), b"") if b"RELOADING" not in n)
        assert notice == b"READY=1\nSTATUS=generation 2 is serving"
        assert cluster.status()["pid"] == 1
        assert cluster.eval("os.getenv('NOTIFY_SOCKET')") is None
        cluster.family()[1].terminate()
        assert cluster.wait() == 0


@pytest.mark.parametrize("step", ["trying the new master", "replacing the master"])
def test_a_stop_during_a_restart_is_obeyed(site, step):
    cluster = site.run("wsgi", workers=1)
    rollout = cluster.control.post("/restart")
    while step not in rollout["steps"]:
        rollout = cluster.control.get(f"/rollouts/2?after={len(rollout['steps'])}")
    assert cluster.stop() == 0
    assert "Traceback" not in cluster.log


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
def test_what_root_opened_is_handed_over_and_what_needs_root_is_refused(site):
    site.deploy(1, "hoard = []")
    site.base.chmod(0o777)
    site.write("rollcluster.toml", "user = 'nobody'")
    keywords = "port=0, workers=1, log_file='root.log', max_memory='80MB'"
    site.write("main.py", f"import probe, rollcluster as r; r.start(probe.create_wsgi, {keywords})")
    # The interpreter may be in root's home, so the new user keeps the right to read.
    reader = "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
    cluster = site.launch(
        "setpriv", "--securebits=+no_setuid_fixup", *reader, sys.executable, "main.py"
    )
    pids = cluster.pids()
    cluster.eval("hoard.append(b'x' * 100_000_000)")
    until(lambda: cluster.pids() != pids)
    restart(site)
    until(lambda: "restart complete" in (site.path / "root.log").read_text())
    site.write("rollcluster.toml", "")
    assert "changing user needs root" in site.cli("restart").stderr


def test_the_first_format_is_still_read_whole():
    """Masters that are running somewhere will write this. Never edit that file; add another."""
    text = Path(__file__).with_name("restart-format-1.json").read_bytes()
    read = json.loads(msgspec.json.encode(read_state(text)))
    assert_contains(read, json.loads(text))
    with pytest.raises(ConfigError, match="too old to take over"):
        read_state(json.dumps({"format": FORMAT + 1}).encode())


def assert_contains(whole, part):
    if isinstance(part, dict):
        for key, value in part.items():
            assert_contains(whole[key], value)
    elif isinstance(part, list):
        for index, value in enumerate(part):
            assert_contains(whole[index], value)
    else:
        assert whole == part
