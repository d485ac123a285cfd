"""A release's first process. It imports the app, then forks the workers or becomes one.

It starts no thread and keeps no connection but its channel, so that its forks are clean.
"""

import gc
import os
import select
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import msgspec

from rollcluster import engines, hooks, worker
from rollcluster.cache.replica import replica
from rollcluster.config import conf
from rollcluster.config.cpus import usable_cpus
from rollcluster.config.files import Files
from rollcluster.config.load import Layer, load
from rollcluster.errors import ConfigError
from rollcluster.runtime import logs, process
from rollcluster.runtime.application import Application, interface_of, warm_frameworks
from rollcluster.settings import Settings
from rollcluster.tasks import client
from rollcluster.tasks.registry import Tasks
from rollcluster.wire import dial
from rollcluster.wire import messages as wire
from rollcluster.wire.channel import Channel, close_all
from rollcluster.worker import forkcheck, life

# An import mostly builds objects that stay, so collecting as often as usual only slows it.
IMPORT_GC_THRESHOLD = 200_000

current: "Template | None" = None


class Template:
    def __init__(self, fd: int) -> None:
        global current
        current = self
        self.channel = Channel(socket.socket(fileno=fd), wire.to_template)
        try:
            self.order: wire.Import = self.channel.receive()[0]
        except EOFError:  # the master could not start, and has said why
            os._exit(0)
        self._files = Files(self.order.files)
        self._added_variables: dict[str, str] = {}
        self._children: dict[int, int] = {}
        self._gc_threshold = gc.get_threshold()[0]
        gc.set_threshold(IMPORT_GC_THRESHOLD)
        worker.generation = self.order.generation
        dial.locate = lambda: self.order.address
        replica.audience.deaf = True
        logs.send_to(self.channel)

    def configure(self, given: Layer) -> Settings:
        """Read the settings, and put the environment file's variables in place."""
        for name, value in self._added_variables.items():
            if os.environ.get(name) == value:
                del os.environ[name]
        settings, self._added_variables = load(given, os.environ, self._files)
        os.environ.update(self._added_variables)
        conf.publish(settings.conf)
        logs.route(settings)
        return settings

    def run(self, app: Application, settings: Settings, hazard: str | None = None) -> NoReturn:
        """Report the import, and obey the master until it lets go.

        A `hazard` was found before this process was forked, and so may be broken here already.
        """
        try:
            imported = self._prepare(app, settings, hazard)
            self.channel.send(imported)
            if imported.spent:
                os._exit(0)
            assignment, fds = self._fork_workers() if imported.forks else self.channel.receive()
        except (EOFError, ConnectionError):
            process.leave()
        self.channel.close()
        life.live(self.order.cluster, assignment, fds, app, settings)

    def _prepare(self, app: Application, settings: Settings, hazard: str | None) -> wire.Imported:
        try:
            pools = _pools(app, settings)
            warm_frameworks()
            logs.route(settings)
            if app.serves_http:
                known = interface_of(app.app, settings) if app.app is not None else None
                engines.preload(known, self.order.likely_interface, settings)
            replica.disconnect()
            client.disconnect()
        except BaseException as error:
            process.fail(self.channel, error)
        spent = bool(hazard) and settings.preload != "always"
        if settings.preload == "auto":
            hazard = hazard or forkcheck.find_hazard([self.channel.fileno()])
        process.set_title(self.order.cluster, f"template g{self.order.generation}")
        process.handle_signals()
        process.flush_output()
        gc.freeze()  # the collector would otherwise write to, and so copy, every shared page
        if gc.get_threshold()[0] == IMPORT_GC_THRESHOLD:
            gc.set_threshold(self._gc_threshold)
        return wire.Imported(
            settings=msgspec.structs.replace(settings, conf={}),
            files=self._files.texts,
            pools=pools,
            serves_http=app.serves_http,
            has_before_release=bool(hooks.releasing.functions),
            forks=settings.preload == "always" or (settings.preload == "auto" and not hazard),
            spent=spent,
            hazard=hazard if settings.preload == "auto" else None,
        )

    def _fork_workers(self) -> tuple[wire.Assign, Sequence[int]]:
        """Returns only in a new worker."""
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        apps_handler: Any = signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        poller = select.poll()
        for fd in woken, self.channel.fileno():
            poller.register(fd, select.POLLIN)
        while True:
            while self.channel.inbox:
                assignment, fds = self.channel.pop()
                if (pid := forkcheck.fork()) == 0:
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, apps_handler or signal.SIG_DFL)
                    close_all([woken, wake])
                    return assignment, fds
                self._children[pid] = assignment.key
                close_all(fds)
            poller.poll()
            with suppress(BlockingIOError):
                os.read(woken, 4096)
            self._report_exits()
            self.channel.fill()

    def _report_exits(self) -> None:
        for pid, key in list(self._children.items()):
            # Report first and reap second: if we die in between, the master inherits the zombie.
            if status := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                sign = 1 if status.si_code == os.CLD_EXITED else -1
                self.channel.send(wire.ChildExited(key, sign * status.si_status))
                os.waitpid(pid, 0)
                del self._children[pid]


def _pools(app: Application, settings: Settings) -> dict[str, int]:
    """In the order of rolling: services first, so that new handlers find their new tasks."""
    pools = {}
    for name, service in settings.services.items():
        Tasks(name, service)  # imports it
        pools[wire.SERVICE + name] = (service.workers or usable_cpus()) * service.autostart
    if app.serves_http or app.function:
        pools[wire.WEB] = settings.workers or usable_cpus()
    pools |= {wire.SINGLETON + name: 1 for name in hooks.singletons}
    if not pools:
        raise ConfigError(
            "there is nothing to run; give an app, a function, a service or a singleton"
        )
    return pools
