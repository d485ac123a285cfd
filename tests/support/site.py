"""A directory with an app in it, and the real processes that a test starts there."""

import http.client
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import psutil

from rollcluster.cli.client import Client
from rollcluster.errors import NotRunning

ROOT = Path(__file__).parents[2]
COMMAND = str(Path(sys.executable).with_name("rollcluster"))
# Each process of a test run has a block of its own, since their pids lie close together.
_FIRST_PORT = 10_000 + os.getpid() % 44 * 500
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 500))
RELEASE = """\
import asyncio, os, signal, sys, threading, time
import rollcluster
from rollcluster import cache_sync, worker
from notes import meet, note, noted, wait_for_note
VERSION = {version!r}
def status(path): return 200
def in_factory(): pass
"""


def until(condition, timeout=30):
    """Wait for a true result, and return it."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout}s"
        time.sleep(0.02)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def free_port():
    """Below the kernel's own range, so that no other socket is given it meanwhile."""
    while True:
        # It does not listen, as a process that another thread is starting may hold it for a moment.
        with suppress(OSError), socket.socket() as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(("127.0.0.1", port := next(_PORTS)))
            return port


class Site:
    def __init__(self):
        # Short, since a socket's path has room for about a hundred characters.
        self.base = Path(tempfile.mkdtemp(prefix="rc-"))
        self.path = self.base / "site"
        self.path.mkdir()
        (self.base / "notes").mkdir()
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("ROLLCLUSTER_") and name not in ("PORT", "WEB_CONCURRENCY")
        }
        self.env = inherited | {
            "ROLLCLUSTER_RUNTIME_DIR": str(self.base / "run"),
            "NOTES": str(self.base / "notes"),
        }
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self.started = []

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        return file

    def deploy(self, version=1, code="", into="."):
        """Put a release of the probe app on disk."""
        directory = self.path / into
        if not (directory / "probe.py").exists():
            shutil.copytree(ROOT / "tests/apps", directory, dirs_exist_ok=True)
        text = RELEASE.format(version=version) + textwrap.dedent(code)
        (directory / "release.py").write_text(text)

    def note(self, name):
        (self.base / "notes" / name).touch()

    def notes(self, name):
        file = self.base / "notes" / name
        return file.read_text().splitlines() if file.exists() else []

    def environ(self, cwd=".", env=None):
        return self.env | {"PWD": os.path.normpath(self.path / cwd)} | (env or {})

    def execute(self, *command, cwd=".", env=None, timeout=90):
        return subprocess.run(
            [*map(str, command)],
            cwd=self.path / cwd,
            env=self.environ(cwd, env),
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def cli(self, *words, **options):
        return self.execute(COMMAND, *words, **options)

    def spawn(self, *command, kind=None, cwd=".", env=None, stdin=subprocess.DEVNULL, **options):
        output = self.base / f"output-{len(self.started)}"
        with output.open("ab") as file:
            process = subprocess.Popen(
                [*map(str, command)],
                cwd=self.path / cwd,
                env=self.environ(cwd, env),
                stdin=stdin,
                stdout=file,
                stderr=file,
                start_new_session=True,
                **options,
            )
        self.started.append((kind or Program)(self, process, output))
        return self.started[-1]

    def launch(self, *command, wait=True, **options):
        cluster = self.spawn(*command, kind=Cluster, **options)
        return cluster.wait_until_serving() if wait else cluster

    def run(self, app, *flags, workers=2, bind="127.0.0.1:0", **options):
        """Start `rollcluster run`. An app of "wsgi" or "asgi" is the probe, from its factory."""
        if app in ("wsgi", "asgi"):
            app = f"probe:create_{app}()"
            if not any(self.path.rglob("probe.py")):
                self.deploy()
        flags += ("-w", workers) if workers else ()
        flags += ("-b", bind) if bind else ()
        return self.launch(COMMAND, "run", *[app] * bool(app), *flags, **options)

    def script(self, text, **options):
        self.write("main.py", text)
        return self.launch(sys.executable, "main.py", **options)

    def leftovers(self):
        """Living processes that descend from what this site started, known by their environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("NOTES") == self.env["NOTES"] and is_alive(process):
                    found.append(process)
        return found

    def close(self):
        for program in reversed(self.started):
            program.end()
        deadline = time.monotonic() + 5
        while (left := self.leftovers()) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.base)
        assert not left, f"processes were left behind: {left}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Program:
    def __init__(self, site, process, output):
        self.site = site
        self.process = process
        self.pid = process.pid
        self.output = output

    @property
    def log(self):
        return self.output.read_text(errors="replace")

    def wait_for_log(self, text, count=1, timeout=30):
        until(lambda: self.log.count(text) >= count, timeout)

    def assert_logged(self, text, times):
        self.wait_for_log(text, times)  # a thread writes the log, so it may lag
        assert self.log.count(text) == times

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self, timeout=30):
        return self.process.wait(timeout)

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait(60)

    def family(self):
        process = psutil.Process(self.pid)
        return [process, *process.children(recursive=True)]

    def end(self):
        for number, patience in (signal.SIGTERM, 3), (signal.SIGINT, 5), (signal.SIGKILL, 5):
            self.signal(number)
            self.signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self.wait(patience)
                return


class Listening(Program):
    port = None

    def connect(self):
        return Connection("127.0.0.1", self.port, timeout=60)

    def get(self, path="/", body=None, headers=None):
        with self.connect() as connection:
            return connection.get(path, body, headers)

    def request(self, path="/", body=None, headers=None):
        with self.connect() as connection:
            return connection.exchange(path, body, headers)


class Cluster(Listening):
    control = None

    def wait_until_serving(self, state="serving"):
        def is_serving():
            assert self.process.poll() is None, self.log[-1500:]
            with suppress(NotRunning, ValueError, OSError):
                self.control = self.control or self._find_control()
                return self.control and self.status()["state"] == state

        until(is_serving, 90)
        urls = [url for url in self.status()["listening"] if url.startswith("http")]
        self.port = int(urls[-1].rpartition(":")[2]) if urls else None
        return self

    def _find_control(self):
        others = {each.pid for each in self.site.started if each is not self}
        for file in (self.site.base / "run").glob("*.json"):
            record = json.loads(file.read_text())
            if record["pid"] not in others:
                return Client(Namespace(name=None, control_socket=record["socket"]))
        return None

    def status(self):
        return self.control.get("/status")

    def workers(self, pool="web", state="serving"):
        workers = self.status()["workers"]
        return [w for w in workers if w["pool"] == pool and state in (w["state"], None)]

    def pids(self, pool="web", state="serving"):
        return [worker["pid"] for worker in self.workers(pool, state)]

    def begin_reload(self):
        return self.control.post("/reload")["generation"]

    def outcome(self, generation):
        while True:  # a master that is being replaced answers early
            outcome = self.control.get(f"/rollouts/{generation}?after=1000000", timeout=100)
            if outcome["seconds"] is not None:
                return outcome

    def try_reload(self):
        return self.outcome(self.begin_reload())

    def try_restart(self):
        return self.outcome(self.control.post("/restart")["generation"])

    def reload(self):
        outcome = self.try_reload()
        assert outcome["state"] == "complete", outcome
        return outcome

    def eval(self, expression):
        with self.connect() as connection:
            return connection.eval(expression)

    def each_worker(self):
        """One open connection to each serving worker. The others are paused while it is made."""
        pids, connections = self.pids(), []
        for wanted in pids:
            others = [psutil.Process(pid) for pid in pids if pid != wanted]
            try:
                for other in others:
                    other.suspend()
                    until(lambda other=other: other.status() == psutil.STATUS_STOPPED)
                connections.append(WorkerConnection("127.0.0.1", self.port, timeout=60))
                connections[-1].pid = connections[-1].get()["pid"]
                # If it were paused while still busy, it would pass the next request on.
                asked = psutil.Process(wanted)
                until(lambda asked=asked: asked.status() == psutil.STATUS_SLEEPING)
            finally:
                for other in others:
                    other.resume()
        assert [connection.pid for connection in connections] == pids
        return connections


class RemoteError(Exception):
    """An expression raised in the probe app. The text begins with the exception's class."""


class Requests:
    """For a connection that never reconnects, so that a close cannot go unnoticed."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def exchange(self, path="/", body=None, headers=None):
        self.request("GET" if body is None else "POST", path, body, headers or {})
        self.auto_open = 0
        response = self.getresponse()
        return response.status, response.read().decode()

    def get(self, path="/", body=None, headers=None):
        status, text = self.exchange(path, body, headers)
        assert status == 200, (status, text)
        return json.loads(text)

    def eval(self, expression):
        return result_of(self.get("/eval", expression.encode()))


def result_of(answer):
    if "error" in answer:
        raise RemoteError(f"{answer['error']}: {answer['message']}")
    return answer["result"]


class Connection(Requests, http.client.HTTPConnection):
    pass


class WorkerConnection(Connection):
    """A WSGI worker that is slow for a moment passes a connection on. `eval` finds it again."""

    pid = None

    def eval(self, expression):
        def ask():
            answer = self.get(f"/eval?pid={self.pid}", expression.encode())
            if not answer:
                self.close()
                self.connect()
            return answer

        return result_of(until(ask))


class TlsConnection(Requests, http.client.HTTPSConnection):
    pass


class UnixConnection(Requests, http.client.HTTPConnection):
    def __init__(self, path):
        super().__init__("localhost")
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(30)
        self.sock.connect(str(path))
