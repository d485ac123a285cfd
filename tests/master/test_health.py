"""The probes and the snapshot say what serves now, and what it is doing."""

import os
import signal
from urllib.parse import quote

import pytest

from rollcluster.errors import RollclusterError
from rollcluster.master.statistics import percentile
from tests.support.site import Connection, until
from tests.support.traffic import Traffic


def probe(cluster, path):
    with Connection(cluster.status()["admin"].removeprefix("http://"), timeout=30) as admin:
        return admin.exchange(path)[0]


def test_the_probes_through_a_start_a_full_worker_and_a_delayed_stop(site, background):
    site.deploy(1, "def in_factory(): wait_for_note('go')")
    cluster = site.run("wsgi", "--admin=127.0.0.1:0", "--stop-delay=100", workers=1, wait=False)
    cluster.wait_until_serving("starting")
    assert [probe(cluster, path) for path in ("/live", "/ready", "/status")] == [200, 503, 401]
    assert not cluster.status()["at_strength"]
    site.note("go")
    cluster.wait_until_serving()
    busy = background(cluster.eval, "note('busy'), wait_for_note('free')")
    until(lambda: site.notes("busy"))
    assert probe(cluster, "/ready") == 200
    site.note("free")
    busy.result()

    with Traffic(cluster.port) as traffic:
        cluster.signal(signal.SIGTERM)
        until(lambda: probe(cluster, "/ready") == 503)
        cluster.signal(signal.SIGTERM)
        traffic.wait_for()
    traffic.assert_lossless(site)
    status = cluster.status()
    assert (status["state"], probe(cluster, "/live")) == ("stopping", 200)
    assert "serves until then" in status["notices"][0]
    cluster.signal(signal.SIGINT)
    assert cluster.wait() == 0


def test_a_stop_goes_on_by_itself_after_its_delay(site):
    cluster = site.run("asgi", "--stop-delay=0.5", workers=1)
    assert site.cli("stop").stdout == "stopped\n"
    assert "master stopping in 0.5s" in cluster.log


def test_the_state_tells_of_dead_services_crashes_and_failing_requests(site):
    site.write("rollcluster.toml", "[services.jobs]\nmodule = 'jobs'\nworkers = 1")
    site.deploy(
        1,
        """
        rollcluster.on_worker_start(lambda: noted("stall") and wait_for_note("never"))
        def status(path): return 500 if path == "/fail" else 200
        """,
    )
    cluster = site.run("wsgi", "--admin=127.0.0.1:0", workers=1)
    with pytest.raises(ConnectionError):
        cluster.eval("__import__('ctypes').string_at(0)")
    until(lambda: cluster.status()["crashes"] and cluster.status()["at_strength"])
    status = cluster.status()
    assert "killed by SIGSEGV" in status["crashes"][0]["reason"]
    assert "in string_at" in status["crashes"][0]["traceback"]
    assert (status["state"], status["notices"][0][:16]) == ("serving", "1 worker crashed")

    for _ in range(5):
        cluster.request("/fail")
    assert "failed with 5xx, since" in until(lambda: cluster.status()["problems"])[0]

    site.note("stall")
    os.kill(cluster.pids("service:jobs")[0], signal.SIGKILL)
    until(lambda: cluster.pids("service:jobs", "booting"))
    status = cluster.status()
    assert (status["state"], status["services"]["jobs"]["state"]) == ("degraded", "down")
    assert status["problems"][0].startswith("service:jobs has 0 of 1 workers serving: ")
    assert (status["at_strength"], probe(cluster, "/ready")) == (False, 200)

    os.kill(cluster.pids()[0], signal.SIGKILL)
    until(lambda: cluster.pids(state="booting"))
    status = cluster.status()
    assert (status["state"], probe(cluster, "/ready")) == ("down", 503)
    until(lambda: "web 0 has been starting for" in cluster.status()["strength"]["web"]["cause"])


def test_a_blocked_worker_shows_its_request_and_its_stack(site, interface, background):
    site.deploy(
        1,
        """
        def stuck_here(): note("stuck"); wait_for_note("free")
        def status(path): stuck_here(); return 200
        """,
    )
    cluster = site.run(interface, workers=1)
    (pid,) = cluster.pids()
    stuck = background(cluster.get, "/stuck?password=secret")
    until(lambda: site.notes("stuck"))
    for name in pid, 0, "web 0":
        (found,) = cluster.control.get(f"/stacks?worker={quote(str(name))}")
        assert found["stacks"].count("in stuck_here") == 1
        assert [(r["method"], r["path"]) for r in found["running"]] == [("GET", "/stuck")]
    assert cluster.workers()[0]["in_flight"] == 1
    assert "secret" not in str(cluster.status())
    with pytest.raises(RollclusterError, match=f"no worker '7'; there are: web 0 .pid {pid}"):
        cluster.control.get("/stacks?worker=7")
    site.note("free")
    assert stuck.result()["pid"] == pid

    until(lambda: sum(cluster.status()["latency"]["counts"]) == 1)
    assert cluster.status()["latency"]["p50"] > 0.025
    os.kill(pid, signal.SIGKILL)
    (crash,) = until(lambda: cluster.status()["crashes"])
    assert crash["traceback"] == ""
    assert sum(cluster.status()["latency"]["counts"]) == 1


def test_percentiles_are_interpolated_within_buckets():
    counts = [50, 0, 40, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 10]
    assert [percentile(counts, p) for p in (0.25, 0.5, 0.7, 0.99)] == [0.0005, 0.001, 0.00375, 60]
    assert percentile([0] * 16, 0.5) is None
