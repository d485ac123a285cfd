"""Starts rollcluster and its peers, each with its best fair settings, and loads them with wrk."""

import re
import shutil
import socket
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.site import Connection, Site, free_port, until

_BIN = Path(sys.executable).parent
_GUNICORN = "gunicorn {app} -w {workers} -b 127.0.0.1:{port} --keep-alive 75 --log-level warning"
_ROLLCLUSTER = "rollcluster run {app} -w {workers} --port {port}"
COMMANDS = {
    "rollcluster": _ROLLCLUSTER,
    "gunicorn": f"{_GUNICORN} -k gthread",
    "gunicorn sync": _GUNICORN,
    "uvicorn": (
        "uvicorn {app} --workers {workers} --port {port} --timeout-keep-alive 75 "
        "--no-access-log --log-level warning --timeout-worker-healthcheck 30"
    ),
    "granian": (
        "granian {app} --interface {interface} --workers {workers} --port {port} --http 1 "
        "--blocking-threads 1 --respawn-interval 0 --respawn-failed-workers --log-level warning"
    ),
    "uWSGI": (
        "uwsgi --module {app} --processes {workers} --http-socket 127.0.0.1:{port} --master "
        "--listen 1024 --disable-logging --die-on-term --need-app --single-interpreter "
        f"--virtualenv {_BIN.parent} --ignore-write-errors --disable-write-exception"
    ),
}


def new_site():
    site = Site()
    shutil.copytree(Path(__file__).with_name("apps"), site.path, dirs_exist_ok=True)
    return site


def serving(site, server, app, interface, workers, *flags):
    command = COMMANDS[server].format(app=app, interface=interface, workers=workers, port="{port}")
    return started(site, command, *flags)


@contextmanager
def started(site, command, *flags):
    port = free_port()
    name, *words = command.format(port=port).split()
    program = site.spawn(_BIN / name, *words, *flags)
    program.port = port
    try:
        until(lambda: answers(port) or program.process.poll() is not None, 120)
        assert program.process.poll() is None, program.log
        program.first_answer = time.time()
        wait_until_quiet(program)
        yield program
    finally:
        program.end()


@contextmanager
def redis_server(site):
    path = site.base / "redis.sock"
    program = site.spawn("redis-server", "--port", 0, "--unixsocket", path, "--save", "")
    site.env["REDIS"] = str(path)
    until(path.exists)
    yield
    program.end()


def answers(port):
    with suppress(OSError), Connection("127.0.0.1", port, timeout=60) as connection:
        return connection.exchange("/")[0] == 200
    return False


def is_listening(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def total(program, measure):
    result = 0
    for process in program.family():
        with suppress(psutil.NoSuchProcess):
            result += measure(process)
    return result


def cpu_seconds(program):
    def of_threads(process):
        stats = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        with suppress(OSError):
            return sum(int(stat.read_text().split()[0]) for stat in stats) / 1e9
        return 0

    return total(program, of_threads)


def wait_until_quiet(program):
    """Until all workers have finished importing."""
    while True:
        before = cpu_seconds(program)
        time.sleep(0.15)
        if abs(cpu_seconds(program) - before) < 0.03:
            return


def wrk(site, port, path="/", *, seconds=2, keep_alive=True, connections=32, headers=()):
    """Good answers per second, and the 99th percentile in milliseconds."""
    headers = headers if keep_alive else [*headers, "Connection: close"]
    flags = [word for header in headers for word in ("-H", header)]
    url = f"http://127.0.0.1:{port}{path}"
    text = site.execute("wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--latency", *flags, url)
    assert "Non-2xx" not in text.stdout, text.stdout
    amount, unit = re.search(r"99% +([\d.]+)(\w+)", text.stdout).groups()
    rate = float(re.search(r"Requests/sec: +([\d.]+)", text.stdout)[1])
    return rate, float(amount) * {"us": 0.001, "ms": 1, "s": 1000}[unit]
