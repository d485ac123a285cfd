"""What this process is, and where its master is. Every fork passes through one hook here."""

import math
import os
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, NoReturn

from rollcluster.errors import NotRunning
from rollcluster.wire.base import Message
from rollcluster.wire.channel import Channel, Decoder
from rollcluster.wire.dial import dial

if TYPE_CHECKING:
    from rollcluster.app.loader import Application
    from rollcluster.settings import Service

_ANSWER_TIMEOUT = 10


class Context:
    def __init__(self) -> None:
        self.generation = 0
        self.release = ""  # unique across stops and starts, as a generation is not
        self.pool: str | None = None
        self.slot = 0
        self.channel: Channel | None = None  # the master's own line to a template or a worker
        # Takes the call of `start()`, if the master runs this script.
        self.on_start: Callable[[Application, dict[str, Any]], NoReturn] | None = None
        # Unless it is None, tasks run in here. If it is empty, the settings file declares them.
        self.inline_services: Mapping[str, Service] | None = None
        self.has_started = False
        self.is_draining = False
        self.is_drain_watched = False  # the app has read `worker.draining`
        self.is_exiting = False
        self._locate: Callable[[], str] | None = None
        self._fork_callbacks: list[Callable[[], None]] = []
        os.register_at_fork(after_in_child=self._forked)

    @property
    def is_outside(self) -> bool:
        """A test, a script or a command. It has a master only if it attaches."""
        return self.generation == 0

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

    def ask(self, question: Message, decoder: Decoder, *, is_patient: bool = False) -> Any:
        """The master's answer, over a connection of its own."""
        with closing(Channel(self.dial(), decoder)) as channel:
            try:
                channel.send(question, deadline=time.monotonic() + _ANSWER_TIMEOUT)
                answer, _ = channel.receive(math.inf if is_patient else _ANSWER_TIMEOUT)
                return answer
            except (OSError, EOFError):
                raise NotRunning("the cluster's master does not answer") from None

    def after_fork(self, callback: Callable[[], None]) -> None:
        """Call it in each child: one that the app forks, or one that becomes a worker."""
        self._fork_callbacks.append(callback)

    def _forked(self) -> None:
        if self.channel:
            self.channel.close()
            self.channel = None
        for callback in self._fork_callbacks:
            callback()


context = Context()
