"""Task services on one host."""

import json
import os
import signal
import sys
from collections import Counter

import pytest

from tests.support.site import Connection, RemoteError, is_alive, until

CLIENTS = """
    from rollcluster import call, acall, amap

    def fault(name, payload=None, **options):
        try:
            call(name, payload, **options)
        except rollcluster.TaskError as error:
            return type(error).__name__, str(error), getattr(error, "traceback", "")

    async def faults(name, count, payload=None, **options):
        calls = [acall(name, payload, **options) for _ in range(count)]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        return [type(each).__name__ for each in outcomes]
"""


def serve(site, *flags, interface="asgi", more="", workers=2, **options):
    site.deploy(1, CLIENTS)
    site.write("rollcluster.toml", f"[services.jobs]\nmodule = 'jobs'\nworkers = {workers}\n{more}")
    return site.run(interface, *flags, workers=1, **options)


def test_calls_sync_and_async_and_between_services(site, interface):
    cluster = serve(
        site, interface=interface, more="[services.other]\nmodule = 'jobs'\nworkers = 1"
    )
    assert cluster.eval("call('jobs.echo', {'a': [1, None, 'é']})") == {"a": [1, None, "é"]}
    assert cluster.eval("call('jobs.relay', 5), call('jobs.nap', 0), cache_sync.get('naps')") == [
        5,
        1,
        1,
    ]
    assert cluster.eval("len(call('jobs.echo', 'x' * 20_000_000))") == 20_000_000
    run = "asyncio.run" if interface == "wsgi" else ""
    for _ in range(2):
        assert cluster.eval(f"{run}(acall('jobs.echo', 7))") == 7
        assert cluster.eval(f"{run}(amap('jobs.echo', 'abc'))") == ["a", "b", "c"]


def test_each_fault_has_its_own_exception(site):
    cluster = serve(site, workers=1)

    def fault(*arguments):
        return cluster.eval(f"fault({', '.join(arguments)})")

    assert fault("'jobs.ecko'")[:2] == [
        "UnknownTask",
        "service 'jobs' has no task 'ecko'; did you mean 'echo'?",
    ]
    assert fault("'job.echo'")[:2] == [
        "UnknownTask",
        "there is no service 'job'; did you mean 'jobs'?",
    ]
    kind, message, traceback = fault("'jobs.fail'", "'why'")
    assert (kind, message) == ("TaskFailed", "jobs.fail raised KeyError: 'why'")
    assert "jobs.py" in traceback
    for not_json in "b'bytes'", "float('nan')", "{1}", "(loop := [], loop.append(loop))":
        assert fault("'jobs.echo'", not_json)[0] == "BadPayload"
    assert fault("'jobs.echo'", "'x' * 40_000_000")[0] == "PayloadTooLarge"
    assert fault("'jobs.inflate'", "40_000_000")[0] == "PayloadTooLarge"
    assert fault("'jobs.nap'", "60", "timeout=0.2")[0] == "TaskTimeout"
    assert fault("'jobs.crash'")[0] == "WorkerLost"
    assert len(site.notes("crashes")) == 3
    assert cluster.eval("call('jobs.echo', 1)") == 1


def test_a_call_that_timed_out_or_was_refused_in_the_queue_never_starts(site, background):
    cluster = serve(site, workers=1)
    blocking = background(cluster.eval, "acall('jobs.block', 'go')")
    until(lambda: site.notes("blocked"))
    assert cluster.eval("fault('jobs.once', 'late', timeout=0.1)")[0] == "TaskTimeout"
    outcomes = Counter(cluster.eval("faults('jobs.once', 10_005, 'late', timeout=4)"))
    assert outcomes == {"TaskTimeout": 10_000, "QueueFull": 5}
    site.note("go")
    blocking.result()
    cluster.eval("call('jobs.once', 'in time')")
    assert site.notes("once") == ["in time"]


@pytest.mark.parametrize(("task", "runs"), [("block", 1), ("block_safely", 2)])
def test_a_call_whose_worker_dies_is_rerun_only_if_that_is_safe(site, background, task, runs):
    cluster = serve(site)
    call = background(cluster.eval, f"fault('jobs.{task}', 'go')")
    os.kill(int(until(lambda: site.notes("blocked"))[0]), signal.SIGKILL)
    site.note("go")
    assert (call.result() or [None])[0] == ("WorkerLost" if runs == 1 else None)
    assert len(site.notes("blocked")) == runs


def test_a_call_times_out_though_the_master_does_not_read_it(site):
    cluster = serve(site)
    with cluster.connect() as worker:
        worker.eval("call('jobs.echo', 1)")
        cluster.signal(signal.SIGSTOP)
        assert worker.eval("fault('jobs.echo', 'x' * 9_000_000, timeout=0.3)")[0] == "TaskTimeout"
        cluster.signal(signal.SIGCONT)
        assert worker.eval("call('jobs.echo', 2)") == 2


def test_a_task_that_its_caller_gave_up_on_long_ago_is_a_hang(site):
    cluster = serve(site, "--timeout=1", workers=1)
    assert cluster.eval("fault('jobs.block', 'never', timeout=0.2)")[0] == "TaskTimeout"
    until(lambda: not is_alive(int(site.notes("blocked")[0])))
    cluster.wait_for_log("in wait_for_note")
    assert cluster.eval("call('jobs.echo', 1)") == 1


def test_reloads_lose_no_call_and_a_stop_lets_handlers_finish_theirs(site, preload, background):
    cluster = serve(site, preload, interface="wsgi")

    def keep_calling(caller):
        count = 0
        with cluster.connect() as connection:
            while not (site.base / "notes/enough").exists():
                names = [f"{caller} {count + offset}" for offset in range(5)]
                assert connection.eval(f"call('jobs.once', {names[0]!r})") == names[0]
                assert connection.eval(f"rollcluster.map('jobs.once', {names[1:]})") == names[1:]
                count += 5
        return count

    callers = [background(keep_calling, number) for number in range(3)]
    for version in 2, 3, 4:
        site.deploy(version, CLIENTS)
        cluster.reload()
        assert cluster.eval("call('jobs.who')")["version"] == version
    site.note("enough")
    assert (
        sum(caller.result() for caller in callers)
        == len(site.notes("once"))
        == len(set(site.notes("once")))
    )

    late = background(cluster.eval, "note('in') or wait_for_note('go') or call('jobs.echo', 1)")
    until(lambda: site.notes("in"))
    cluster.signal(signal.SIGTERM)
    cluster.wait_for_log("master stopping")
    site.note("go")
    assert (late.result(), cluster.wait()) == (1, 0)


def test_enforced_indices_split_a_map_exactly(site):
    cluster = serve(site, workers=4, more="performance = [1, 4, 3, 2]\nenforce_performance = true")
    results = cluster.eval("rollcluster.map('jobs.who', [str(n) for n in range(100)])")
    assert [result["payload"] for result in results] == [str(n) for n in range(100)]
    assert Counter(result["id"] for result in results) == {0: 10, 1: 40, 2: 30, 3: 20}
    segments = cluster.eval("rollcluster.map('jobs.stretch', range(100))")
    assert [segment[1:] for segment in segments] == [
        [0, 0, 10],
        [1, 10, 50],
        [2, 50, 80],
        [3, 80, 100],
    ]
    assert cluster.eval("call('jobs.who')")["id"] == 1
    report = site.cli("status").stdout
    assert "0=1! 1=4! 2=3! 3=2!" in report
    assert "stretch=2!" in report


def test_estimates_follow_a_worker_that_turns_slow_and_progress_shows(site):
    cluster = serve(site, workers=3)
    cluster.eval("rollcluster.map('jobs.uneven', range(100))")
    site.note("slow")
    ids = cluster.eval(
        "rollcluster.map('jobs.uneven', range(400), progress=lambda *p: note('done', p))"
    )
    assert ids.count(0) < 40  # an equal split would give it 133
    performance = cluster.status()["services"]["jobs"]["performance"]
    assert performance["0"]["value"] * 4 < min(performance["1"]["value"], performance["2"]["value"])
    done = [eval(line) for line in site.notes("done")]
    assert len(done) > 10
    assert done == sorted(done)
    assert done[-1] == (400, 400)
    segments = cluster.eval("rollcluster.map('jobs.stretch', range(5, 10**12))")
    assert [s[2] for s in segments] + [10**12] == [5] + [s[3] for s in segments]
    assert cluster.eval(
        "rollcluster.map('jobs.echo', []), rollcluster.map('jobs.echo', range(0, 6, 2))"
    ) == [[], [0, 2, 4]]
    with pytest.raises(RemoteError, match="TaskFailed"):
        cluster.eval("rollcluster.map('jobs.fail', range(100))")


def test_a_service_may_have_its_own_encoding_and_still_speaks_json_outside(site):
    cluster = serve(
        site, "--admin=127.0.0.1:0", more="encoder = 'pickle:dumps'\ndecoder = 'pickle:loads'"
    )
    assert cluster.eval("call('jobs.echo', {b'a', 1j}) == {b'a', 1j}")
    assert site.cli("send", "jobs.echo", '"some text"').stdout == '"some text"\n'
    failed = site.cli("send", "jobs.fail", "1")
    assert failed.returncode == 1
    assert "in fail" in failed.stderr

    token = {"Authorization": f"Bearer {site.cli('token').stdout.strip()}"}
    with Connection(cluster.status()["admin"].removeprefix("http://")) as admin:
        assert admin.exchange("/tasks/jobs.echo", b"[1]", token) == (200, "[1]")
        for path, body, status in (
            ("jobs.echo", b"{", 400),
            ("jobs.nothing", b"1", 404),
            ("jobs.fail", b"1", 500),
            ("jobs.nap?timeout=0.1", b"9", 504),
        ):
            assert admin.exchange(f"/tasks/{path}", body, token)[0] == status


def test_services_start_and_stop_with_no_web_app(site):
    site.deploy()
    site.write(
        "rollcluster.toml", "[services.jobs]\nmodule = 'jobs'\nworkers = 2\nautostart = false"
    )
    cluster = site.run(None, workers=None, bind=None)
    assert "service start jobs" in site.cli("send", "jobs.echo").stderr
    assert "did you mean 'jobs'" in site.cli("service", "start", "job").stderr
    site.cli("service", "start", "jobs").check_returncode()
    cluster.reload()
    assert site.cli("send", "jobs.echo", "1").stdout == "1\n"
    assert json.loads(site.cli("service", "list", "--json").stdout)["jobs"]["workers"] == 2
    site.cli("service", "stop", "jobs").check_returncode()
    until(lambda: not cluster.status()["workers"])
    assert "stopped" in site.cli("service", "list").stdout


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("module = 'nowhere'", "no module named 'nowhere'"),
        ("module = 'notes'", "has no tasks"),
        ("module = 'jobs'\nwokers = 1", "did you mean 'workers'"),
        ("module = 'jobs'\nencoder = 'pickle:dumps'", "give both"),
        ("workers = 1", "missing required field `module`"),
    ],
)
def test_a_badly_declared_service_is_refused(site, table, message):
    site.deploy()
    site.write("rollcluster.toml", f"[services.jobs]\n{table}")
    assert message in site.cli("run").stderr


def test_the_fixture_runs_tasks_inline(site):
    site.deploy()
    site.write(
        "test_mine.py",
        """
        import asyncio, jobs, pytest, rollcluster

        def test_inline(rollcluster_local):
            assert rollcluster.call("jobs.echo", (1, 2)) == [1, 2]
            assert rollcluster.call("jobs.nap", 0) == 1
            assert asyncio.run(rollcluster.amap("jobs.nap", [0, 0])) == [2, 3]
            assert rollcluster.map("jobs.stretch", range(9)) == [[None, 0, 0, 9]]
            with pytest.raises(rollcluster.TaskFailed, match="KeyError"):
                rollcluster.call("jobs.fail", 1)

        def test_without_it():
            with pytest.raises(rollcluster.NotRunning):
                rollcluster.call("jobs.echo", 1)
        """,
    )
    assert "2 passed" in site.execute(sys.executable, "-m", "pytest", "-q").stdout
