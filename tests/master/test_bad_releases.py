"""A release that fails anywhere never replaces one that serves."""

import json
import os
import signal

import pytest

from tests.support.site import is_alive, until
from tests.support.traffic import Traffic

FAILURES = {
    "raise ValueError('at import')": ["ValueError: at import", 'release.py", line'],
    "def broken(:": ["SyntaxError", "def broken(:"],
    "os._exit(0)": ["the import exited with code 0"],
    "sys.exit('no database')": ["SystemExit: no database"],
    "def in_factory(): raise KeyError('in factory')": ["KeyError: 'in factory'", "in in_factory"],
    "def in_factory(): __import__('ctypes').string_at(0)": ["killed by SIGSEGV", "in in_factory"],
    "rollcluster.on_worker_start(lambda: 1 / 0)": ["ZeroDivisionError"],
    "rollcluster.before_release(lambda: 1 / 0)": ["before_release failed: ZeroDivisionError"],
    "def status(path): return 503 if path == '/health' else 200": ["GET /health", "answered 503"],
}


def test_failed_releases_harm_no_request(site, interface, preload):
    cluster = site.run(interface, preload, "--health-path=/health")
    pids = cluster.pids()
    with Traffic(cluster.port) as traffic:
        for code, expected in FAILURES.items():
            site.deploy(2, code)
            refused = site.cli("reload")
            assert refused.returncode != 0, code
            assert all(text in refused.stderr for text in expected), refused.stderr
    traffic.assert_lossless(site)
    assert traffic.versions() == {1}
    assert cluster.pids() == pids
    cluster.assert_logged("reload failed: ", times=len(FAILURES))


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("wait_for_note('never')", "the import took over 3s"),
        ("in_factory = lambda: wait_for_note('never')", "was not ready after 3s"),
    ],
)
def test_a_startup_that_never_ends_meets_a_deadline(site, preload, code, reason):
    cluster = site.run("asgi", preload, "--ready-timeout=3", workers=1)
    family = cluster.family()
    site.deploy(2, code)
    assert reason in cluster.try_reload()["reason"]
    assert cluster.get()["version"] == 1
    until(lambda: cluster.family() == family)


def test_a_failure_at_the_third_slot_rolls_all_back(site, interface, preload):
    cluster = site.run(interface, preload, workers=4)
    with Traffic(cluster.port) as traffic:
        site.deploy(2, "def in_factory(): assert worker.id != 2, 'the third'")
        outcome = cluster.try_reload()
        assert outcome["reason"] == "AssertionError: the third"
        assert "rolling back to generation 1" in outcome["steps"]
        assert [w["generation"] for w in cluster.workers()] == [1] * 4
        traffic.wait_for()
        assert cluster.get()["version"] == 1

        site.deploy(3)
        cluster.reload()
        assert [w["generation"] for w in cluster.workers()] == [3] * 4
    traffic.assert_lossless(site)


def test_a_new_worker_that_dies_mid_rollout_rolls_all_back(site, preload):
    cluster = site.run("wsgi", preload, "--pause=60")
    site.deploy(2)
    generation = cluster.begin_reload()
    (new,) = until(lambda: [w for w in cluster.workers() if w["generation"] == 2])
    os.kill(new["pid"], signal.SIGKILL)
    assert "killed by SIGKILL" in cluster.outcome(generation)["reason"]
    until(lambda: [w["generation"] for w in cluster.workers()] == [1, 1])
    assert cluster.get()["version"] == 1


@pytest.mark.parametrize("workers", [1, 3])
def test_a_canary_that_answers_5xx_is_rolled_back(site, interface, preload, workers):
    cluster = site.run(interface, preload, "--canary=60", workers=workers)
    site.deploy(2, "def status(path): return 500")
    with Traffic(cluster.port):
        outcome = cluster.try_reload()
    assert "the canary answered" in outcome["reason"]
    assert outcome["done"] == 1
    assert [w["generation"] for w in cluster.workers()] == [1] * workers


def test_a_canary_no_worse_than_the_old_workers_passes_after_its_time(site):
    flaky = "import random\ndef status(path): return random.choice([200, 200, 200, 500])"
    site.deploy(1, flaky)
    cluster = site.run("asgi", "--canary=1.5", "--pause=0.5", workers=3)
    site.deploy(2, flaky)
    with Traffic(cluster.port):
        assert cluster.reload()["seconds"] > 2


def test_the_health_check_comes_before_any_traffic(site, interface):
    code = "def status(path): note('paths', (worker.generation, path)); return 200"
    site.deploy(1, code)
    cluster = site.run(interface, "--health-path=/health", workers=1)
    with Traffic(cluster.port) as traffic:
        cluster.reload()
        traffic.wait_for()
    paths = [path for path in site.notes("paths") if path.startswith("(2,")]
    assert paths[:2] == ["(2, '/health')", "(2, '/count')"]


RESETS = {
    "command": lambda c: c.site.cli("reset").check_returncode(),
    "curl": lambda c: c.site.execute(
        "curl", "-f", f"localhost:{c.port}/reload-reset"
    ).check_returncode(),
    "handler": lambda c: c.eval("rollcluster.reset_reload()"),
}


@pytest.mark.parametrize("reset", RESETS)
def test_a_reset_frees_a_stuck_rollout_and_its_queue(site, reset):
    cluster = site.run("wsgi")
    site.deploy(
        2, "def in_factory(): worker.id and (note('stuck', os.getpid()), wait_for_note('x'))"
    )
    stuck = cluster.begin_reload()
    (pid,) = until(lambda: site.notes("stuck"))
    queued = cluster.begin_reload()
    RESETS[reset](cluster)
    assert "reset" in cluster.outcome(stuck)["reason"]
    assert "reset" in cluster.outcome(queued)["reason"]
    assert [w["generation"] for w in cluster.workers()] == [1, 1]
    until(lambda: not is_alive(int(pid)))
    site.deploy(3)
    cluster.reload()
    assert cluster.get()["version"] == 3


def test_the_reload_route_gives_details_only_for_the_token(site):
    cluster = site.run("asgi")
    site.deploy(2, "raise ValueError('a secret')")
    plain = site.execute("curl", "-w%{http_code}", f"localhost:{cluster.port}/reload?wait=1")
    assert plain.stdout == '{"generation": 2, "state": "failed"}\n500'
    token = site.cli("token").stdout.strip()
    status, body = cluster.request("/reload?wait=1", headers={"Authorization": f"Bearer {token}"})
    assert status == 500
    assert "a secret" in json.loads(body)["traceback"]


STARLETTE = """
    from contextlib import asynccontextmanager
    from starlette.applications import Starlette
    from starlette.middleware import Middleware

    @asynccontextmanager
    async def lifespan(app):
        raise RuntimeError("no database")
        yield

    failing = Starlette(lifespan=lifespan)
    misassembled = Starlette(middleware=[Middleware(lambda app: 1 / 0)])
"""


@pytest.mark.parametrize(
    ("app", "expected"),
    [
        ("app:failing", "RuntimeError: no database"),
        ("app:misassembled", "ZeroDivisionError"),
        ("broken:app", "SyntaxError"),
    ],
)
def test_a_first_start_that_fails_ends_the_master_and_leaves_nothing(site, app, expected):
    site.write("app.py", STARLETTE)
    site.write("broken.py", "def broken(:")
    failed = site.cli("run", app, "-w3", "-b", "unix:app.sock", "--pid=app.pid", timeout=20)
    assert failed.returncode == 3
    assert expected in failed.stderr
    assert failed.stderr.count("Traceback") == 1
    assert not site.leftovers()
    assert not [*site.path.glob("app.[sp][oi]*"), *(site.base / "run").iterdir()]


def test_a_release_with_another_wire_version_is_refused(site):
    (site.path / "path").mkdir()
    cluster = site.run("wsgi", env={"PYTHONPATH": "path"})
    site.write("path/sitecustomize.py", "import rollcluster.wire; rollcluster.wire.VERSION += 1")
    assert "use `rollcluster restart`" in cluster.try_reload()["reason"]
