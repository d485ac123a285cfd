"""From the last release to this version, with that release's own code."""

import shutil
import time

import pytest

from tests.support import released
from tests.support.site import until
from tests.support.traffic import Traffic

COUNTING = "def status(path): path == '/count' and cache_sync.incr('count'); return 200"
FILL = """(
    [cache_sync.save(number, {'number': number}) for number in range(2000)],
    cache_sync.save('large', 'x' * 3_000_000),
    cache_sync.save('lasting', 1, ttl=1000),
    cache_sync.save('brief', 1, ttl=0.5),
    cache_sync.store('other').save('a', [b'bytes']),
    cache_sync.delete(7),
) and 0"""
READ = """[
    sum(cache_sync.get(number) == {'number': number} for number in range(2000)),
    len(cache_sync.get('large')),
    900 < cache_sync.ttl('lasting') < 1000,
    cache_sync.get('brief'),
    cache_sync.store('other').get('a') == [b'bytes'],
]"""
WHOLE = [1999, 3_000_000, True, None, True]
FLAGS = "--cache-file=cache", "--log-index=logs.db"

pytestmark = pytest.mark.slow


@pytest.fixture
def old(site):
    """A cluster of 0.2.0 with a full cache. Removing `old.installed` is the upgrade."""
    released.unpack("0.2.0", site.base / "installed")
    site.env["PYTHONPATH"] = str(site.base / "installed")
    site.deploy(1, COUNTING)
    cluster = site.run("asgi", *FLAGS)
    cluster.installed = site.base / "installed"
    assert cluster.eval("rollcluster.__file__").startswith(str(cluster.installed))
    cluster.eval(FILL)
    until(lambda: cluster.eval(READ) == WHOLE)
    return cluster


def test_a_running_cluster_restarts_into_this_version(site, old):
    with Traffic(old.port) as traffic, old.connect() as idle:
        assert idle.get()["version"] == 1
        shutil.rmtree(old.installed)
        assert site.cli("status").returncode == 0
        site.deploy(2, "raise ImportError")
        assert "ImportError" in site.cli("restart").stderr
        site.deploy(2, COUNTING)
        site.cli("restart").check_returncode()
        upgraded = time.monotonic()
        assert idle.get()["version"] == 2
        traffic.wait_for()
    traffic.assert_lossless(site)
    assert (traffic.closes, traffic.versions(since=upgraded)) == (0, {2})
    assert not old.eval("rollcluster.__file__").startswith(str(old.installed))
    assert old.eval(READ) == WHOLE
    assert old.eval("cache_sync.get('count')") == len(traffic.answers)
    assert [each["state"] for each in old.status()["rollouts"]] == [
        "complete",
        "failed",
        "complete",
    ]
    assert old.stop() == 0
    assert site.run("asgi", *FLAGS, workers=1).eval(READ) == WHOLE


def test_its_files_open_after_a_stop(site, old):
    old.eval("__import__('logging').getLogger('shop').error('from before')")
    old.wait_for_log("from before")
    assert old.stop() == 0
    shutil.rmtree(old.installed)
    assert site.run("asgi", *FLAGS, workers=1).eval(READ) == WHOLE
    assert "from before" in site.cli("logs").stdout


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["gunicorn's file", "start()"])
def test_other_ways_of_starting_restart_too(site, way):
    released.unpack("0.2.0", installed := site.base / "installed")
    site.env["PYTHONPATH"] = str(installed)
    site.write("rollcluster.toml", "[services.jobs]\nmodule = 'jobs'\nworkers = 1")
    site.deploy(1, "def status(path): return rollcluster.call('jobs.echo', 200)")
    if way == "start()":
        keywords = "port=0, workers=1, preload='never', max_memory='1GB'"
        cluster = site.script(
            f"import probe, rollcluster as r; r.start(probe.create_wsgi, {keywords})"
        )
    else:
        site.write("gunicorn.conf.py", "threads = 2\nraw_env = ['A=1']")
        flags = "-c", "gunicorn.conf.py", "--access-logfile=access.log", "--max-requests-jitter=5"
        cluster = site.run("wsgi", *flags, "--pid=app.pid", workers=1)
    with Traffic(cluster.port, busy=0) as traffic:
        shutil.rmtree(installed)
        outcome = cluster.try_restart()
        assert outcome["state"] == "complete", outcome
        traffic.wait_for()
    traffic.assert_lossless(site)
    assert cluster.status()["awaiting_restart"] == []
