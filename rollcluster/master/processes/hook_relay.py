"""Tells the templates that run gunicorn's hooks what gunicorn's master would know by itself."""

import asyncio
import os
import socket
from collections.abc import Sequence

from rollcluster.common.listen_queue import waiting_at
from rollcluster.master.processes.adoption import RunningHooks
from rollcluster.master.processes.template import TemplateProcess
from rollcluster.wire import template as wire


class HookRelay:
    """The oldest of those templates is the *host*, where the server's hooks run."""

    def __init__(self, listeners: Sequence[socket.socket] = ()) -> None:
        self.addresses = [_address_of(listener) for listener in listeners]
        self.last_age = 0  # gunicorn numbers its workers
        self.lasting: TemplateProcess | None = None  # the first, if it stays for its hooks
        self._listeners = listeners
        self._templates: list[TemplateProcess] = []
        self._last_size: tuple[int, int] | None = None

    def add(self, template: TemplateProcess, report: wire.HookReport) -> None:
        self._templates.append(template)
        if report.stays:
            self.lasting = template
        # Every later template gets these, even after a restart.
        for name, value in report.variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def next_age(self) -> int:
        self.last_age += 1
        return self.last_age

    def worker_began(self, pid: int, age: int) -> None:
        for template in self._living():
            template.peer.send(wire.WorkerBegan(pid, age))

    def worker_ended(self, pid: int) -> None:
        for index, template in enumerate(self._living()):
            template.peer.send(wire.WorkerEnded(pid, is_host=index == 0))

    def take_census(self, generation: int, wanted: int, serving: int) -> None:
        last_generation, last_wanted = self._last_size or (0, 0)
        was_scaled = generation == last_generation and wanted != last_wanted
        self._last_size = generation, wanted
        for host in self._living()[:1]:
            backlog = sum(waiting_at(each) for each in self._listeners if each.fileno() >= 0)
            host.peer.send(wire.Census(wanted, serving, backlog, was_scaled))

    async def finish(self, patience: float) -> None:
        """The last worker has exited."""
        for host in self._living()[:1]:
            host.peer.send(wire.Exit())
            host.dismiss(patience)
            await asyncio.wait([host.exited], timeout=patience)

    def hand_over(self, current: TemplateProcess | None) -> RunningHooks:
        """`current` is the serving release's template, which is handed over with that."""
        lasting = self.lasting if self.lasting in self._living() else None
        return RunningHooks(
            last_age=self.last_age,
            are_in_template=current in self._living(),
            template_stays=lasting is not None and lasting is current,
            other_template=lasting.hand_over() if lasting and lasting is not current else None,
        )

    def adopt(
        self, running: RunningHooks, current: TemplateProcess | None, other: TemplateProcess | None
    ) -> None:
        self.last_age = running.last_age
        self.lasting = current if running.template_stays else other
        self._templates = [t for t in (other, current if running.are_in_template else None) if t]

    def _living(self) -> list[TemplateProcess]:
        self._templates = [each for each in self._templates if each.takes_orders]
        return self._templates


def _address_of(listener: socket.socket) -> wire.Address:
    name = listener.getsockname()
    return tuple(name[:2]) if isinstance(name, tuple) else os.fsdecode(name)
