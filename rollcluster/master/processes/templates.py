"""All the templates: starts them, ends them, and tells those that run gunicorn's hooks what
gunicorn's master would know by itself. The oldest of those is the *host* of the server's hooks.
"""

import asyncio
import os
import socket
from collections.abc import Iterator

from rollcluster.master.processes.adoption import RunningTemplate
from rollcluster.master.processes.children import Children
from rollcluster.master.processes.failures import ReleaseError
from rollcluster.master.processes.template import TemplateProcess
from rollcluster.master.resources import Resources
from rollcluster.wire import VERSION
from rollcluster.wire import template as wire

_EXIT_WAIT = 1.0


class Templates:
    def __init__(self, resources: Resources, children: Children) -> None:
        self.resources = resources
        self.addresses = [_address_of(listener) for listener in resources.listeners]
        self.source_directories = {"."}  # where releases had modules, from the app's directory
        self.last_age = 0  # gunicorn numbers its workers
        self._children = children
        self._loaded: list[TemplateProcess] = []
        self._last_size = (0, 0)  # a generation, and how many web workers it wanted

    def __iter__(self) -> Iterator[TemplateProcess]:
        """Those that take orders, oldest first."""
        self._loaded = [each for each in self._loaded if each.takes_orders]
        return iter(self._loaded)

    async def start(
        self, order: wire.Configure, python_path: str | None, timeout: float
    ) -> tuple[TemplateProcess, wire.Imported | None]:
        """With the outcome of its import, if it preloads. Raises ReleaseError."""
        launch = order.launch
        command = [launch.python, *launch.python_flags, "-P", "-m", "rollcluster.template.boot"]
        environ = {**os.environ, "PWD": launch.directory}
        if python_path:
            environ["PYTHONPATH"] = python_path
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                environ[wire.BOOT_VARIABLE] = f"{VERSION}:{theirs.fileno()}"
                pid = self._children.start(command, launch.directory, environ, [theirs.fileno()])
                template = self._attach(RunningTemplate(pid, ours.detach(), order.generation, None))
        except OSError as error:
            cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
            raise ReleaseError(f"cannot start the release: {cause}") from None
        configured = await template.load(order, timeout)
        self._loaded.append(template)
        if configured.hooks:
            template.hooks = configured.hooks
            _change_environment(configured.hooks.variables)
        return template, configured.imported

    def adopt(self, running: list[RunningTemplate], last_age: int) -> None:
        self._loaded, self.last_age = list(map(self._attach, running)), last_age

    def next_age(self) -> int:
        self.last_age += 1
        return self.last_age

    def worker_began(self, pid: int, age: int) -> None:
        for template in self._with_hooks():
            template.peer.send(wire.WorkerBegan(pid, age))

    def worker_ended(self, pid: int) -> None:
        for index, template in enumerate(self._with_hooks()):
            template.peer.send(wire.WorkerEnded(pid, is_host=index == 0))

    def take_census(self, generation: int, wanted: int, serving: int) -> None:
        last_generation, last_wanted = self._last_size
        was_scaled = generation == last_generation and wanted != last_wanted
        self._last_size = generation, wanted
        for host in self._with_hooks()[:1]:
            host.peer.send(wire.Census(wanted, serving, self.resources.backlog(), was_scaled))

    async def stop(self, patience: float) -> None:
        """The last worker has exited. `patience` is for `on_exit`."""
        for host in self._with_hooks()[:1]:
            host.peer.send(wire.Exit())
            host.dismiss(patience)
            await asyncio.wait([host.exited], timeout=patience)
        if others := list(self):
            for template in others:
                template.dismiss(_EXIT_WAIT)
            await asyncio.wait([template.exited for template in others], timeout=_EXIT_WAIT)

    def _attach(self, running: RunningTemplate) -> TemplateProcess:
        exited = self._children.exit_of(running.pid)
        return TemplateProcess(running, exited, self.resources.log_writer)

    def _with_hooks(self) -> list[TemplateProcess]:
        return [template for template in self if template.hooks]


def _change_environment(variables: dict[str, str | None]) -> None:
    """Our own, so that every later template gets these, even after a restart."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _address_of(listener: socket.socket) -> wire.Address:
    name = listener.getsockname()
    return tuple(name[:2]) if isinstance(name, tuple) else os.fsdecode(name)
