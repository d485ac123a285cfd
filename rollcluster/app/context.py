"""What this process is, and where its master is. Every fork passes through one hook here."""

import os
import socket
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NoReturn

from rollcluster.errors import NotRunning
from rollcluster.wire.dial import dial

if TYPE_CHECKING:
    from rollcluster.app.loader import Application
    from rollcluster.settings import Service
    from rollcluster.wire.channel import Channel

    OnStart = Callable[[Application, dict[str, Any]], NoReturn]


class Role(Enum):
    OUTSIDE = auto()  # a test, a script or a command; it has a master only if it attaches
    IMPORTING = auto()  # a template, or a worker that has no slot yet
    WORKER = auto()
    CHILD = auto()  # the app forked it from a template or a worker


class Context:
    """Others read the fields. Only the methods change them."""

    def __init__(self) -> None:
        self.role = Role.OUTSIDE
        self.generation = 0
        self.release = ""  # unique across stops and starts, as a generation is not
        self.pool: str | None = None
        self.slot = 0
        self.channel: Channel | None = None  # the master's own line to a template or a worker
        self.on_start: OnStart | None = None  # set if the master runs this script
        self.inline_services: Mapping[str, Service] | None = None  # if set, tasks run in here
        self.has_started = False
        self.is_draining = False
        self.is_drain_watched = False
        self._locate: Callable[[], str] | None = None
        self._fork_callbacks: list[Callable[[], None]] = []
        os.register_at_fork(after_in_child=self._forked)

    @property
    def has_master(self) -> bool:
        return self._locate is not None

    def attach(self, locate: Callable[[], str] | None) -> None:
        """`locate` finds the master's address, anew for each connection. None detaches."""
        self._locate = locate

    def dial(self) -> socket.socket:
        """A new connection to the master."""
        if self._locate is None:
            raise NotRunning(
                "this process is not part of a cluster; start the app with rollcluster"
            )
        return dial(self._locate())

    def begin_import(self, generation: int, release: str, channel: "Channel") -> None:
        self.role, self.channel = Role.IMPORTING, channel
        self.generation, self.release = generation, release

    def expect_start(self, on_start: "OnStart") -> None:
        self.on_start = on_start

    def run_tasks_inline(self, services: "Mapping[str, Service] | None") -> None:
        """With no services given, the settings file declares them. None ends this."""
        self.inline_services = services

    def become_worker(self, pool: str, slot: int, channel: "Channel | None") -> None:
        self.role, self.pool, self.slot, self.channel = Role.WORKER, pool, slot, channel

    def mark_started(self) -> None:
        self.has_started = True

    def mark_draining(self) -> None:
        self.is_draining = True

    def watch_draining(self) -> bool:
        """The app's own look at `is_draining`, which shows that it can end by itself."""
        self.is_drain_watched = True
        return self.is_draining

    def after_fork(self, callback: Callable[[], None]) -> None:
        """Call this in each child. The role is CHILD then, even in one that becomes a worker."""
        self._fork_callbacks.append(callback)

    def _forked(self) -> None:
        if self.role is not Role.OUTSIDE:
            self.role = Role.CHILD
        self.channel = None
        for callback in self._fork_callbacks:
            callback()


context = Context()
