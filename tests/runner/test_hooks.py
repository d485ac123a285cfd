"""Hooks, singletons and plain worker functions."""

import itertools
import os
import signal
import sys

import pytest

from tests.support.site import until

HOOKS = """
    def hook(name):
        {kind}def run():
            note("events", f"{{name}} {{VERSION}} {{worker.pool}}")
            note(name, os.getpid())
        return run

    for name in "before_release", "on_worker_start", "on_drain", "on_worker_stop":
        getattr(rollcluster, name)(hook(name))
"""


@pytest.mark.parametrize("kind", ["", "async "], ids=["sync", "async"])
def test_hooks_run_once_each_and_in_order(site, interface, kind):
    site.deploy(1, HOOKS.format(kind=kind))
    cluster = site.run(interface, workers=1)
    site.deploy(2, HOOKS.format(kind=kind))
    cluster.reload()
    until(lambda: site.notes("on_worker_stop"))
    cluster.stop()
    assert site.notes("events") == [
        "before_release 1 before_release",
        "on_worker_start 1 web",
        "before_release 2 before_release",
        "on_worker_start 2 web",
        "on_drain 1 web",
        "on_worker_stop 1 web",
        "on_drain 2 web",
        "on_worker_stop 2 web",
    ]
    assert len({*site.notes("before_release"), *site.notes("on_worker_start")}) == 4


def test_a_builtin_may_be_a_hook(site):
    site.deploy(1, "left = {'by': 'import'}; rollcluster.on_worker_start(left.clear)")
    assert site.run("wsgi", workers=1).eval("left") == {}


@pytest.mark.parametrize(
    ("code", "remedy"),
    [("on_drain(lambda worker: 0)", "of no arguments"), ("singleton(lambda: 0)", "with def")],
)
def test_an_unfit_function_is_refused(site, code, remedy):
    site.deploy(1, f"rollcluster.{code}")
    result = site.cli("run", "probe:create_wsgi()", "-b", "127.0.0.1:0")
    assert result.returncode != 0
    assert remedy in result.stderr


def test_before_release_is_not_repeated_for_a_crashed_worker(site, preload):
    site.deploy(1, "rollcluster.before_release(lambda: cache_sync.incr('migrations'))")
    cluster = site.run("wsgi", preload, workers=1)
    with pytest.raises(ConnectionError):
        cluster.eval("os._exit(1)")
    assert cluster.eval("cache_sync.get('migrations')") == 1


JOBS = {
    "watching": "def job():\n while not worker.draining: tick(); time.sleep(0.02)",
    "endless": "def job():\n while True: tick(); time.sleep(0.02)",
    "async": "async def job():\n while True: tick(); await asyncio.sleep(0.02)",
}
SINGLETON = """
def tick(): note("ticks", f"{{os.getpid()}} {{VERSION}}"); cache_sync.incr("ticks")
@rollcluster.singleton
{}
"""


def tickers(site):
    """Who ticked, in order. One that overlapped with another would appear twice."""
    return [tuple(map(int, run.split())) for run, _ in itertools.groupby(site.notes("ticks"))]


@pytest.mark.parametrize("job", JOBS)
def test_a_singleton_never_runs_twice_and_takes_up_each_release(site, job):
    site.deploy(1, SINGLETON.format(JOBS[job]))
    cluster = site.run("wsgi", workers=4)
    until(lambda: tickers(site))
    site.deploy(2, SINGLETON.format(JOBS[job]))
    assert cluster.reload()["seconds"] < 15  # far from the grace period
    until(lambda: len(tickers(site)) == 2)
    os.kill(tickers(site)[-1][0], signal.SIGKILL)
    until(lambda: len(tickers(site)) == 3)
    assert cluster.eval("cache_sync.get('ticks')") >= 2
    assert cluster.stop() == 0
    assert [version for _, version in tickers(site)] == [1, 2, 2]


def test_a_singleton_waits_for_the_one_of_a_killed_master(site):
    stubborn = (
        "def job():\n while not noted(str(os.getpid())): worker.draining; tick(); time.sleep(0.02)"
    )
    site.deploy(1, SINGLETON.format(stubborn))
    first = site.run("wsgi", "--name=shop", workers=1)
    ((orphan, _),) = until(lambda: tickers(site))
    first.signal(signal.SIGKILL)
    first.wait()
    second = site.run("wsgi", "--name=shop", workers=1, wait=False)
    second.wait_for_log("worker up")
    ticks = len(site.notes("ticks"))
    until(lambda: len(site.notes("ticks")) > ticks + 20)
    site.note(str(orphan))
    second.wait_until_serving()
    site.note(str(until(lambda: tickers(site)[1:])[0][0]))
    assert len(tickers(site)) == 2


def test_start_with_no_web_app_supervises_a_plain_function(site):
    site.deploy()
    site.write(
        "main.py",
        """
        import time, release, rollcluster
        from rollcluster import worker

        def consume():
            release.note("runs", (release.VERSION, worker.id))
            while not worker.draining:
                time.sleep(0.02)
            release.note("finished")

        rollcluster.start(run=consume, workers=2)
        """,
    )
    cluster = site.launch(sys.executable, "main.py")
    assert cluster.status()["listening"] == []
    site.deploy(2)
    until(lambda: len(site.notes("runs")) == 2)  # one that is drained first never begins
    cluster.reload()
    until(lambda: len(site.notes("runs")) == 4)
    assert cluster.stop() == 0
    assert sorted(site.notes("runs")) == ["(1, 0)", "(1, 1)", "(2, 0)", "(2, 1)"]
    assert len(site.notes("finished")) == 4


def test_a_hook_that_runs_a_loop_leaves_the_factory_its_own(site):
    site.deploy(1, "LOOPS = []\ndef in_factory(): LOOPS.append(asyncio.get_running_loop())")
    hook = "import asyncio\ndef post_worker_init(worker): asyncio.run(asyncio.sleep(0))"
    site.write("gunicorn.conf.py", hook)
    cluster = site.run("probe:create_asgi", "--config=gunicorn.conf.py", workers=1)
    assert cluster.eval("LOOPS == [asyncio.get_running_loop()]")
