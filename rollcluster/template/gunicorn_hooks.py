"""Runs the hooks of gunicorn's file. The template stands where gunicorn's master does.

The first template runs those that come once in a server's life, and then stays as their *host*.
"""

import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from rollcluster.app.loader import Application
from rollcluster.common.activity import ActivityWriter
from rollcluster.common.process import QUIT_HOOK_SIGNAL
from rollcluster.peers.active import peers
from rollcluster.settings import Settings
from rollcluster.wire import template as wire

_HOSTED = ("on_starting", "when_ready", "on_exit", "child_exit", "nworkers_changed")


class HookListener:
    """Only the address, since a template that held the socket would keep it open in a stop."""

    def __init__(self, address: wire.Address) -> None:
        self.cfg_addr = address
        self.sock = self

    def getsockname(self) -> wire.Address:
        return self.cfg_addr

    def __str__(self) -> str:
        if isinstance(self.cfg_addr, str):
            return f"unix:{self.cfg_addr}"
        host, port = self.cfg_addr[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HookServer:
    """What hooks get as `server`, with the names of gunicorn's Arbiter."""

    def __init__(self, addresses: Sequence[wire.Address]) -> None:
        self.app, self.cfg, self.log = peers.gunicorn, peers.gunicorn.cfg, peers.gunicorn_log
        self.pid = os.getppid()  # the master's, which takes the signals
        self.address = self.cfg.address
        self.timeout = self.cfg.timeout
        self.proc_name = self.cfg.proc_name
        self.num_workers: int = self.cfg.workers
        self.worker_age = 0
        self.LISTENERS = [HookListener(address) for address in addresses]
        self.WORKERS: dict[int, HookWorker] = {}

    def kill_worker(self, pid: int, sig: int) -> None:
        os.kill(pid, sig)

    def halt(self, reason: str | None = None, exit_status: int = 0) -> NoReturn:
        os.kill(self.pid, signal.SIGTERM)
        sys.exit(reason or exit_status)


class HookWorker:
    """What hooks get as `worker`, with the names of gunicorn's Worker."""

    def __init__(self, server: HookServer, age: int, pid: int | str = "[booting]") -> None:
        self.age, self.pid, self.ppid = age, pid, server.pid
        self.app, self.cfg, self.log = server.app, server.cfg, server.log
        self.sockets = server.LISTENERS
        self.timeout = server.timeout / 2
        self.max_requests = self.cfg.max_requests or sys.maxsize
        self.wsgi: Any = None
        self.booted = self.aborted = False
        self.activity: ActivityWriter | None = None
        self._is_alive = True

    def __str__(self) -> str:
        return f"<Worker {self.pid}>"

    @property
    def nr(self) -> int:
        return self.activity.requests + len(self.activity.running()) if self.activity else 0

    @property
    def alive(self) -> bool:
        return self._is_alive

    @alive.setter
    def alive(self, is_alive: bool) -> None:
        """Hooks clear this to have their worker replaced."""
        self._is_alive = is_alive
        if not is_alive and isinstance(self.pid, int):
            os.kill(self.pid, signal.SIGTERM)

    def notify(self) -> None:
        """Hooks call this so that a long start does not time out. Here it has its own limit."""


class GunicornHooks:
    def __init__(self, addresses: Sequence[wire.Address]) -> None:
        self._cfg = peers.gunicorn.cfg
        self._server = HookServer(addresses)
        self._worker: HookWorker | None = None  # the one that is being forked, or this process
        self._serving = 0
        self._cfg.nworkers_changed(self._server, self._server.num_workers, None)

    # In the template

    def share(self, app: Application) -> Application:
        """With preload, gunicorn's master holds the app itself, even one that a factory makes."""
        if app.factory and peers.command == "gunicorn" and not app.in_loop:
            app = Application(app=app.factory())
        self._server.app.callable = app.app
        return app

    def start(self, *, is_first: bool, is_reload: bool) -> wire.HookReport:
        server, before = self._server, dict(os.environ)
        if is_first:
            self._cfg.on_starting(server)
            self._cfg.when_ready(server)
        elif is_reload:
            self._cfg.on_reload(server)
        names = (before.keys() | os.environ.keys()) if is_first else ()
        changed = {name: os.getenv(name) for name in names if before.get(name) != os.getenv(name)}
        settings = self._cfg.settings
        is_host = any(settings[name].get() is not settings[name].default for name in _HOSTED)
        return wire.HookReport(stays=is_first and is_host, variables=changed)

    def obey(self, order: wire.HookOrder) -> None:
        """A hook that fails is logged, as the workers go on without it."""
        server = self._server
        try:
            match order:
                case wire.WorkerBegan(pid, age):
                    server.WORKERS.setdefault(pid, HookWorker(server, age, pid))
                case wire.WorkerEnded(pid, is_host):
                    worker = server.WORKERS.pop(pid, None)
                    if is_host:
                        self._cfg.child_exit(server, worker or HookWorker(server, 0, pid))
                case wire.Census():
                    self._take_census(order)
                case wire.Exit():
                    self._cfg.on_exit(server)
        except Exception:
            server.log.exception("Exception in a server hook")

    def before_fork(self, age: int) -> None:
        self._server.worker_age = age
        self._worker = HookWorker(self._server, age)
        self._cfg.pre_fork(self._server, self._worker)

    def after_fork(self, pid: int | None) -> None:
        worker, self._worker = self._worker, None
        if worker and pid:
            worker.pid = pid
            self._server.WORKERS[pid] = worker

    def _take_census(self, census: wire.Census) -> None:
        server = self._server
        before, server.num_workers = server.num_workers, census.wanted
        if census.was_scaled:
            self._cfg.nworkers_changed(server, census.wanted, before)
        if census.serving != self._serving:
            self._serving = census.serving
            self._log_metric(f"{census.serving} workers", "workers", census.serving, "gauge")
        if getattr(self._cfg, "enable_backlog_metric", False):  # from gunicorn 24
            waiting = census.backlog
            self._log_metric(f"socket backlog: {waiting}", "backlog", waiting, "histogram")

    def _log_metric(self, text: str, name: str, value: int, kind: str) -> None:
        """gunicorn's StatsD logger sends what has these fields."""
        extra = {"metric": f"gunicorn.{name}", "value": value, "mtype": kind}
        self._server.log.debug(text, extra=extra)

    # In a worker

    def enter_worker(self) -> None:
        assert self._worker
        peers.worker, self._worker.pid = self._worker, os.getpid()
        for number in signal.SIGQUIT, QUIT_HOOK_SIGNAL:
            signal.signal(number, self._on_quit)
        self._cfg.post_fork(self._server, self._worker)

    def build(self, app: Application, settings: Settings, activity: ActivityWriter) -> Any:
        """The app to serve. A hook may have loaded it through gunicorn already, or may wrap it."""
        worker = self._worker
        assert worker
        if worker.app.callable is None:
            worker.app.callable = app.build(settings)
        worker.wsgi = worker.app.callable
        worker.activity = activity
        self._cfg.post_worker_init(worker)
        worker.booted = True
        return worker.wsgi

    def on_abort(self) -> None:
        self._cfg.worker_abort(self._worker)

    def leave_worker(self) -> None:
        if self._worker and self._worker.pid == os.getpid():
            try:
                self._cfg.worker_exit(self._server, self._worker)
            except Exception:
                self._server.log.exception("Exception during worker exit")

    def _on_quit(self, *_: object) -> None:
        if self._worker and self._worker.alive:
            self._cfg.worker_int(self._worker)
            self._worker.alive = False
