"""The hooks of gunicorn's file run where and when they do under gunicorn."""

import signal
import socket
import urllib.request
from collections import Counter

import pytest

from tests.parity.test_workers import from_every_worker
from tests.support.site import COMMAND, free_port, until

APP = """
    import json, os, time
    from notes import meet, note
    note("events", f"import {os.getpid()}")

    def create():
        note("events", f"factory {os.getpid()}")
        return app

    def app(environ, start_response):
        if environ["PATH_INFO"] == "/hang":
            time.sleep(60)
        if environ["PATH_INFO"] == "/all":
            meet("workers", 2)
        start_response("200 OK", [])
        facts = {"pid": os.getpid(), "seen": environ.get("wrapped"), "key": os.getenv("KEY")}
        return [json.dumps(facts).encode()]
"""
EVERY_HOOK = """
    import os
    from notes import note

    def event(name, *facts):
        note("events", " ".join(map(str, [name, os.getpid(), *facts])))

    def nworkers_changed(server, new, old): event("nworkers_changed", new, old)
    def on_starting(server):
        os.environ["KEY"] = "from on_starting"
        event("on_starting", server.cfg.workers, server.address[0][0], server.app.cfg.timeout)
    def when_ready(server):
        event("when_ready", server.LISTENERS[0].getsockname()[1] == int(os.environ["port"]))
    def on_reload(server): event("on_reload")
    def pre_fork(server, worker):
        worker.label = f"label-{worker.age}"
        event("pre_fork", worker.age, worker.pid)
    def post_fork(server, worker):
        event("post_fork", worker.label, worker.pid == os.getpid(), server.pid == os.getppid())
    def post_worker_init(worker):
        app = worker.wsgi
        worker.wsgi = lambda environ, start: app(environ | {"wrapped": worker.age}, start)
        event("post_worker_init", worker.booted)
    def worker_int(worker): event("worker_int")
    def worker_abort(worker): event("worker_abort")
    def worker_exit(server, worker): event("worker_exit", worker.age, worker.nr > 0)
    def child_exit(server, worker): event("child_exit", worker.age, worker.pid in server.WORKERS)
    def on_exit(server):
        server.log.info("goodbye from %s", "on_exit")
        event("on_exit")
"""


def events(server, name=""):
    return [line.split() for line in server.site.notes("events") if line.startswith(name)]


def by_role(server):
    """In order, for each worker, and for whatever stands in the master's place."""
    workers = [pid for _, pid, *_ in events(server, "post_fork")]
    found = {}
    for name, pid, *facts in events(server):
        role = f"worker {workers.index(pid)}" if pid in workers else "master"
        found.setdefault(role, []).append(" ".join([name, *facts]))
    return found


@pytest.mark.parametrize("flags", ["", "--preload"])
def test_a_start_and_a_stop(parity, flags):
    parity.write("app.py", APP)
    parity.write("gunicorn.conf.py", EVERY_HOOK)

    def observe(server):
        answer = server.get()
        server.stop()
        return answer["seen"], answer["key"], by_role(server), "goodbye from on_exit" in server.log

    seen = parity.compare(f"gunicorn app:create() {flags}", observe)
    assert seen[:2] == (1, "from on_starting")
    assert seen[2]["master"][-2:] == ["child_exit 1 False", "on_exit"]
    assert seen[2]["worker 0"][-1] == "worker_exit 1 True"


def test_a_reload_a_scale_a_timeout_and_a_quick_stop(parity):
    parity.write("app.py", APP)
    parity.write("gunicorn.conf.py", EVERY_HOOK)

    def observe(server):
        first = server.get()
        server.signal(signal.SIGHUP)
        until(lambda: events(server, "child_exit"))
        second = server.get()
        status = server.request("/hang")[0]
        until(lambda: len(events(server, "child_exit")) == 2)
        server.get()
        server.signal(signal.SIGTTIN)
        from_every_worker(server)
        until(lambda: events(server, "nworkers_changed")[-1][2:] == ["2", "1"])
        server.signal(signal.SIGQUIT)
        server.wait()
        counts = Counter(name for name, *_ in events(server))
        return first["seen"], second["seen"], second["key"], status, counts

    *answers, counts = parity.compare("gunicorn app:app --timeout 5", observe)
    assert answers == [1, 2, "from on_starting", 500]
    once = "on_starting", "when_ready", "on_reload", "worker_abort", "on_exit"
    assert [counts[name] for name in (*once, "worker_int", "child_exit")] == [1] * 5 + [2, 4]


def test_a_hook_can_have_its_worker_replaced(parity):
    parity.write("app.py", APP)
    parity.write("gunicorn.conf.py", "def post_request(worker, _): worker.alive = worker.nr < 3")

    def observe(server):
        pids = [server.get()["pid"] for _ in range(3)]
        until(lambda: server.get()["pid"] != pids[0])
        return len(set(pids))

    assert parity.compare("gunicorn app:app", observe) == 1


def test_a_failing_on_starting_stops_the_start(parity):
    parity.write("app.py", APP)
    parity.write("gunicorn.conf.py", "def on_starting(server): raise KeyError('no database')")

    def observe(server):
        return server.wait(60) != 0, "KeyError: 'no database'" in server.log, events(server)

    assert parity.compare("gunicorn app:app", observe, wait=False) == (True, True, [])


def test_post_fork_gives_each_worker_its_own_pool_and_tracer(parity):
    parity.write(
        "app.py",
        """
        import json, os, sqlalchemy
        from opentelemetry import trace
        engine = sqlalchemy.create_engine("sqlite:///shop.db")
        with engine.connect() as connection:
            connection.info["opened by"] = os.getpid()

        def app(environ, start_response):
            with trace.get_tracer("shop").start_as_current_span("view"), engine.connect() as used:
                start_response("200 OK", [])
                return [json.dumps(used.info.get("opened by")).encode()]
        """,
    )
    parity.write(
        "gunicorn.conf.py",
        """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        preload_app = True

        def post_fork(server, worker):
            from app import engine
            engine.dispose(close=False)
            provider = TracerProvider()
            provider.add_span_processor(export.BatchSpanProcessor(export.ConsoleSpanExporter()))
            trace.set_tracer_provider(provider)
        """,
    )

    def observe(server):
        opened_by = server.get()
        server.stop()
        return opened_by, server.log.count('"name": "view"')

    assert parity.compare("gunicorn app:app", observe) == (None, 1)


PROMETHEUS = """
    import os
    from prometheus_client import CollectorRegistry, multiprocess, start_http_server

    def when_ready(server):
        multiprocess.MultiProcessCollector(registry := CollectorRegistry())
        start_http_server(int(os.environ["METRICS"]), "127.0.0.1", registry)

    def child_exit(server, worker):
        multiprocess.mark_process_dead(worker.pid)
"""
GAUGED = """
    from prometheus_client import Gauge
    Gauge("workers", "", multiprocess_mode="livesum").set(1)
    from probe import wsgi
"""


def test_a_metrics_server_lasts_through_reloads_and_a_restart(site):
    site.deploy()
    site.write("gunicorn.conf.py", PROMETHEUS)
    site.write("app.py", GAUGED)
    site.write("metrics/.keep", "")
    env = {"METRICS": str(port := free_port()), "PROMETHEUS_MULTIPROC_DIR": "metrics"}
    cluster = site.launch(COMMAND, "gunicorn", "app:wsgi", "-w2", "-b127.0.0.1:0", env=env)
    scrape = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    for change in cluster.try_restart, cluster.try_reload, cluster.try_restart:
        assert change()["state"] == "complete"
        until(lambda: b"\nworkers 2.0" in scrape(f"http://127.0.0.1:{port}").read())
    assert cluster.stop() == 0


def test_statsd_hears_how_many_workers_there_are(parity):
    parity.write("app.py", APP)

    def observe(server):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as statsd:
            statsd.bind(str(server.site.path / "statsd"))
            statsd.settimeout(60)
            server.site.note("listening")
            return next(m for m in iter(lambda: statsd.recv(999), b"") if b".workers:2" in m)

    parity.write("gunicorn.conf.py", "import notes; notes.wait_for_note('listening')")
    line = "gunicorn app:app -w 2 --statsd-host unix:statsd"
    assert parity.compare(line, observe, wait=False) == b"gunicorn.workers:2|g"
