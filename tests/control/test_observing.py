"""`status`, `top`, `stack` and the metrics."""

import json
import os
import pty
import re
import signal
import sys
import termios
from collections import Counter
from contextlib import suppress

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.site import COMMAND, ROOT, Connection, until
from tests.support.traffic import Traffic

ADMIN = "--admin=127.0.0.1:0", "--token=chosen-by-hand"
JOBS = "[services.jobs]\nmodule = 'jobs'\nworkers = 1"
PAGE = (ROOT / "docs/production.md").read_text()
HOLD = """
    def status(path):
        if path.startswith("/held"):
            note("held")
            wait_for_note("go")
        return 500 if path == "/fail" else 200
"""


def parse(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def scrape(cluster):
    """Without the prefix of the names."""
    with Connection(cluster.status()["admin"].removeprefix("http://")) as admin:
        _, text = admin.exchange("/metrics", None, {"Authorization": "Bearer chosen-by-hand"})
    return parse(text.replace("rollcluster_", ""))


def test_status_from_a_sound_cluster_to_one_that_is_down(site):
    site.write("REVISION", "0123456789abcdef0123456789abcdef01234567")
    site.deploy(1, "def in_factory(): assert not noted('fail'), 'no \\x1b[2Jdatabase'")
    cluster = site.run("wsgi", "--name=shop", workers=1)
    with cluster.connect() as connection:
        connection.eval("cache_sync.save('a', 'x' * 2**21) and 0")
        site.write("REVISION", "v2")
        site.deploy(2, "raise ValueError('no good\\nweb 9  forged')")
        cluster.try_reload()
        until(lambda: cluster.workers()[0]["requests"] and cluster.status()["on_disk"])
        result = site.cli("status")
    report = result.stdout
    assert result.returncode == 0
    assert report.startswith(f"shop: serving, generation 1, master {cluster.pid}")
    assert f"release:   0123456789ab in {site.path}\n" in report
    assert f"on disk:   v2 in {site.path} (refused)\n" in report
    (row,) = [line.split() for line in report.splitlines() if line.startswith("web ")]
    assert row[2:5] == [str(cluster.pids()[0]), "serving", "1"]
    assert row[-3:] == ["1", "1", "0"]
    assert "cache: 1 entry, 2.0 MB of 512.0 MB" in report
    assert re.search(r"^2 +reload +v2 .* failed .* ValueError: no good", report, re.M)
    site.spawn(COMMAND, "status", "--watch").wait_for_log("shop: serving", 2)

    site.note("fail")
    os.kill(cluster.pids()[0], signal.SIGKILL)
    until(lambda: len(cluster.status()["crashes"]) > 3)
    result = site.cli("status")
    assert result.returncode == site.cli("status", "--json").returncode == 4
    assert result.stdout.startswith("shop: down")
    assert re.search(r"^problem: .*AssertionError: no \\x1b\[2Jdatabase", result.stdout, re.M)
    assert re.search(r"^ +File .*release.py.*in in_factory", result.stdout, re.M)
    assert "\x1b" not in result.stdout


def test_a_held_request_shows_in_top_stack_and_the_metrics(site, interface, background):
    """With ASGI it blocks the event loop."""
    site.deploy(1, HOLD)
    cluster = site.run(interface, *ADMIN, workers=1)
    (pid,) = cluster.pids()
    cluster.get()
    until(lambda: cluster.status()["latency"]["p50"])
    held = background(cluster.get, "/held/%1B[2J?password=hunter2")
    until(lambda: site.notes("held"))
    waiting = background(cluster.get)
    until(lambda: (now := scrape(cluster))["backlog",] + now["requests_queued",] == 1)

    top, stack = site.cli("top").stdout, site.cli("stack").stdout
    assert re.search(rf"^[\d.]+m?s +web 0 +{pid} +GET /held/%1B\[2J$", top, re.M)
    assert re.search(r"^latency: +p50 [\d.]+m?s +p90 .* p99 ", top, re.M)
    assert ("1 of 1 thread busy" in top) == (interface == "wsgi")
    assert stack.startswith(f"web 0: pid {pid}, generation 1, serving\n  GET /held/%1B[2J, for ")
    assert "in wait_for_note" in stack
    assert "/runner/" not in stack
    assert "/runner/" in site.cli("stack", "--full").stdout
    load = json.loads(site.cli("top", "--json").stdout)
    assert load["in_flight"] == load["queued"] + load["backlog"] == 1
    assert "hunter2" not in top + stack + str(load)
    now = scrape(cluster)
    assert now["requests_in_flight",] == 1
    assert now["threads_busy",] == now["threads",] == (1 if interface == "wsgi" else 0)

    for words in ["web", "0"], [pid]:
        assert json.loads(site.cli("stack", *words, "--json").stdout)[0]["pid"] == pid
    unknown = site.cli("stack", "web 7&worker=0")
    assert unknown.returncode == 1
    assert "web 7&worker=0" in unknown.stderr
    site.note("go")
    held.result(), waiting.result()


def test_streams_and_failing_paths_are_named_on_either_interface(site, interface):
    site.deploy(1, HOLD)
    cluster = site.run(interface, *["--threads=2"] * (interface == "wsgi"), workers=1)
    with cluster.connect() as stream:
        stream.request("GET", "/stream")
        stream.getresponse()
        for _ in range(3):
            cluster.request("/fail?token=secret")
        until(lambda: cluster.status()["incidents"])
        until(lambda: [each["is_stream"] for each in cluster.workers()[0]["running"]] == [True])
        assert "GET /stream (a stream)" in site.cli("top").stdout
    report = site.cli("status").stdout
    assert re.search(
        r"^incident: +3 of .*, release site\n +3 +GET /fail \(last: .*web 0", report, re.M
    )


def test_top_on_a_terminal_marks_old_figures_and_leaves_it_as_it_was(site):
    cluster = site.run("wsgi", workers=1)
    keyboard, terminal = pty.openpty()
    os.set_blocking(keyboard, False)
    termios.tcsetwinsize(terminal, (8, 100))
    modes, screen = termios.tcgetattr(terminal), bytearray()

    def shows(text):
        with suppress(BlockingIOError):
            screen.extend(os.read(keyboard, 65536))
        return text in screen

    top = site.spawn("sh", "-c", f"exec {COMMAND} top --interval=0.1 >&0", stdin=terminal)
    until(lambda: shows(b"and 4 more lines"))
    cluster.stop()
    until(lambda: shows(b"OLD FIGURES, from "))
    os.write(keyboard, b"q")
    assert top.wait() == 0
    until(lambda: shows(b"\x1b[?1049l"))
    assert termios.tcgetattr(terminal) == modes
    os.close(keyboard), os.close(terminal)


def test_top_and_stack_import_nothing_heavy(site):
    code = "import sys, rollcluster.cli.top, rollcluster.cli.stack; print(*sys.modules)"
    loaded = set(site.execute(sys.executable, "-c", code).stdout.split())
    assert "rollcluster.cli.top" in loaded
    assert not loaded & {"asyncio", "msgspec", "psutil", "inspect", "curses"}


def test_the_metrics_outlast_reloads_and_count_tasks_apart(site):
    site.write("rollcluster.toml", JOBS)
    site.deploy(1, HOLD)
    cluster = site.run("wsgi", *ADMIN)
    with Traffic(cluster.port) as traffic:
        site.write("REVISION", 'v2 "\\')
        cluster.reload()
        cluster.reload()
    cluster.request("/fail")
    site.cli("cache", "save", "a", "1")
    cluster.get("/sleep?s=0.3")
    for task in "echo", "fail", "fail":
        site.cli("send", f"jobs.{task}")
    requests = len(traffic.answers) + 2
    expected = {
        ("requests_total",): requests,
        ("errors_total",): 1,
        ("task_calls_total",): 3,
        ("task_faults_total",): 2,
        ("request_duration_seconds_count",): requests,
        ("request_duration_seconds_bucket", "+Inf"): requests,
        ("queue_wait_seconds_count",): requests,
        ("reloads_complete_total",): 2,
        ("workers", "web", "serving"): 2,
        ("workers_wanted", "service:jobs"): 1,
        ("release_info", str(site.path), 'v2 "\\'): 1,
        ("state", "serving"): 1,
        ("state", "down"): 0,
        ("at_strength",): 1,
        ("crash_loops",): 0,
    }
    with suppress(AssertionError):  # the comparison below says more
        until(lambda: scrape(cluster).items() >= expected.items())
    metrics = scrape(cluster)
    assert {key: metrics.get(key) for key in expected} == expected
    assert metrics["request_duration_seconds_bucket", "0.25"] < requests
    assert metrics["request_duration_seconds_sum",] > 0.3

    cells = re.findall(r"^\| (.*?) \|", PAGE.partition("| Metric |")[2].partition("\n\n")[0], re.M)
    documented = set(re.findall(r"`(\w+)", " ".join(cells)))
    names = {re.sub("_(bucket|count|sum)$", "", name) for name, *_ in metrics}
    assert documented - names == {"fleet_connected", "fleet_hosts_lost"}
    assert names <= documented


def test_the_prometheus_recipe_through_recycles_and_a_kill(site):
    site.deploy(
        1,
        """
        from prometheus_client import Counter, Gauge
        from rollcluster.contrib import prometheus

        prometheus.setup("metrics")
        ORDERS = Counter("orders", "")
        WORKERS = Gauge("workers", "", multiprocess_mode="livesum")
        rollcluster.on_worker_start(lambda: WORKERS.set(1))
        """,
    )
    cluster = site.run("wsgi")

    def metrics():
        return parse(cluster.eval("prometheus.render().decode()"))

    for round in range(1, 22):
        cluster.eval("ORDERS.inc()")
        old = cluster.pids()
        os.kill(old[round % 2], signal.SIGKILL if round == 10 else signal.SIGTERM)
        until(
            lambda old=old: (
                len(set(cluster.pids()) - set(old)) == 1 and len(cluster.pids(state=None)) == 2
            )
        )
        assert metrics()["orders_total",] == round
        assert metrics()["workers",] == 2
    assert len(list((site.path / "metrics").glob("counter_*"))) <= 4
    processes = [psutil.Process(pid) for pid in cluster.pids()]
    written = Counter(
        path for p in processes for path in {f.path for f in p.open_files()} if path.endswith(".db")
    )
    assert set(written.values()) == {1}
