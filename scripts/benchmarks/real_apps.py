"""Other people's apps on default settings, each in its own virtualenv, beside its usual server.

`APPS=gradio,dash scripts/bench apps` measures only those.
"""

import gzip
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

from scripts.benchmarks.real_catalog import APPS, ROUNDS, Visitor
from scripts.benchmarks.servers import answers, redis_server, total, wait_until_quiet
from scripts.benchmarks.sheet import OURS
from tests.support.site import ROOT, Connection, Site, free_port, is_alive, until

REPEATS = 1
WORKERS = 4
MEMORY = f"Real apps on {WORKERS} workers: memory (PSS, MiB)"
RELOAD = f"Real apps on {WORKERS} workers: until a reload has replaced them all (s)"
SLOWEST = f"Real apps on {WORKERS} workers: slowest request in that reload (ms)"
FAULTS = f"Real apps on {WORKERS} workers: faults"
PEER, PRELOADED = "its usual server", f"{OURS} --preload"
LOST, PEER_LOST, DIFFERENCES = "requests lost", "lost by its usual server", "differences"
_PEER_FLAGS = {
    "gunicorn": f"-w {WORKERS} -b 127.0.0.1:{{port}}",
    # Without the longer check, uvicorn kills workers whose import is slow.
    "uvicorn": f"--workers {WORKERS} --port {{port}} --timeout-worker-healthcheck 60",
}


def measure(sheet):
    chosen = os.environ.get("APPS")
    for name, app in APPS.items():
        if not chosen or app.folder in chosen.split(","):
            with _set_up(app) as (site, reported):
                for table, column, value in _compare(site, app, reported):
                    sheet.add(table, name, column, value)


def judge(sheet):
    for name in sheet.rows(MEMORY):
        row = sheet.row(MEMORY, name)
        sheet.target(f"{name}: MiB above its usual server", row[OURS] - row[PEER], "≤", 45)
    for column in LOST, DIFFERENCES:
        count = sum(sheet.total(FAULTS, name, column) for name in sheet.rows(FAULTS))
        sheet.target(f"Real apps: {column}", count, "≤", 0)


def _compare(site, app, reported):
    with _serving(site, app, app.server) as peer:
        expected = app.visit(Visitor(peer.port))
        assert len(expected) >= ROUNDS, expected
        yield MEMORY, PEER, _memory(peer, app)
        yield FAULTS, PEER_LOST, (yield from _reload(peer, PEER))
    reported.clear()
    with _serving(site, app, OURS, app.server) as ours:
        seen = [app.visit(Visitor(ours.port))]
        yield MEMORY, OURS, _memory(ours, app)
        lost = yield from _reload(ours, OURS)
        seen.append(app.visit(Visitor(ours.port)))
        with _clients(ours.port, 4) as (_, failures):
            _replace(_workers(ours), lambda old: [worker.terminate() for worker in old])
        wait_until_quiet(ours)
        seen.append(app.visit(Visitor(ours.port)))
    is_reported = len(reported) == ROUNDS or not app.reports
    yield FAULTS, LOST, lost + len(failures)
    yield FAULTS, DIFFERENCES, sum(each != expected for each in seen) + (not is_reported)
    with _serving(site, app, OURS, app.server, flags=["--preload"]) as preloaded:
        yield MEMORY, PRELOADED, _memory(preloaded, app)
        yield from _reload(preloaded, PRELOADED)


def _reload(program, column):
    """Yields its figures, and returns how many requests were lost."""
    with _clients(program.port, 4) as (durations, failures):
        began = time.monotonic()
        _replace(_workers(program), lambda _: program.signal(signal.SIGHUP))
        until(lambda: answers(program.port), 300)
        seconds = time.monotonic() - began
    wait_until_quiet(program)
    yield RELOAD, column, seconds
    yield SLOWEST, column, 1000 * max(durations)
    return len(failures)


def _workers(program):
    """The master's children that hold the listening socket."""
    return [
        child
        for child in psutil.Process(program.pid).children()
        if any(each.laddr.port == program.port for each in child.net_connections("tcp"))
    ]


def _replace(workers, ask):
    assert len(workers) == WORKERS, workers
    ask(workers)
    until(lambda: not any(map(is_alive, workers)), 300)


def _memory(program, app):
    """After enough visits at once to have reached every worker, since each loads more on use."""
    with ThreadPoolExecutor(2 * WORKERS) as pool:
        list(pool.map(app.visit, [Visitor(program.port) for _ in range(2 * WORKERS)]))
        assert all(pool.map(answers, [program.port] * 20 * WORKERS))
    return total(program, lambda process: process.memory_full_info().pss) / 2**20


@contextmanager
def _serving(site, app, *command, flags=()):
    port = free_port()
    words = _PEER_FLAGS[app.server].format(port=port).split()
    program = site.spawn(*command, app.target, *words, *flags)
    program.port = port
    try:
        until(lambda: answers(port) or program.process.poll() is not None, 300)
        assert program.process.poll() is None, program.log
        wait_until_quiet(program)
        yield program
        program.stop()
    finally:
        program.end()


@contextmanager
def _clients(port, count):
    """Each sends up to ten requests on a connection, and never retries one."""
    durations, failures, ended = [], [], threading.Event()

    def browse():
        while not ended.is_set():
            try:
                with Connection("127.0.0.1", port, timeout=60) as connection:
                    for _ in range(10):
                        began = time.monotonic()
                        if (status := connection.exchange("/")[0]) != 200:
                            failures.append(status)
                        durations.append(time.monotonic() - began)
                        ended.wait(0.02)
                        if connection.sock is None:  # the answer has announced a close
                            break
            except (OSError, HTTPException) as error:
                failures.append(error)

    with ThreadPoolExecutor(count) as pool:
        browsing = [pool.submit(browse) for _ in range(count)]
        try:
            yield durations, failures
        finally:
            ended.set()
    for each in browsing:
        each.result()


@contextmanager
def _set_up(app):
    bin = _virtualenv(app) / "bin"
    with Site() as site, redis_server(site), _collector() as (address, reported):
        shutil.copytree(Path(__file__).with_name("real"), site.path, dirs_exist_ok=True)
        site.env |= app.env | {"MOCK": address, "PATH": f"{bin}{os.pathsep}{site.env['PATH']}"}
        for command in app.setup:
            result = site.execute(*shlex.split(command), timeout=300)
            assert result.returncode == 0, result.stderr
        if app.companion:
            site.spawn(*app.companion.split())
        yield site, reported


def _virtualenv(app):
    home = ROOT / ".venv-apps" / app.folder
    wanted = app.requirements + (ROOT / "pyproject.toml").read_text()
    if not (done := home / "installed").exists() or done.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        packages = [*app.requirements.split(), app.server, "--editable", ROOT]
        subprocess.run([home / "bin/pip", "install", "--quiet", *packages], check=True)
        done.write_text(wanted)
    return home


@contextmanager
def _collector():
    """Stands in for Sentry and for an OpenTelemetry collector, and keeps the markers they get."""
    reported = set()
    decoders = {"gzip": gzip.decompress, None: bytes}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            text = decoders[self.headers["Content-Encoding"]](body)
            reported.update(re.findall(rb"marker-\d+-end", text))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", reported
        server.shutdown()
