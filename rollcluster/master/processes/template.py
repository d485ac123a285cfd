"""The master's handle on the process that forks a release's workers."""

import asyncio
import math
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rollcluster import wire as protocol
from rollcluster.master.processes.adoption import RunningTemplate
from rollcluster.master.processes.children import Children, describe_exit
from rollcluster.master.processes.janitor import signal_group
from rollcluster.master.rollout.events import Failure
from rollcluster.wire import template as wire
from rollcluster.wire.base import Message
from rollcluster.wire.messages import Cause, Failed
from rollcluster.wire.peer import Peer

Report = Callable[["TemplateProcess", Message], None]


class ReleaseError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


class TemplateProcess:
    def __init__(self, children: Children, pid: int, sock: socket.socket, report: Report) -> None:
        """`report` gets all that it says but the outcome of its loading."""
        self.pid = pid
        self.exited = children.exit_of(pid)
        self.peer = Peer(sock, wire.from_template, self._hear)
        self._is_dismissed = False
        self._children = children
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._outcome: asyncio.Future[wire.Configured | Failed] = self._loop.create_future()

    @property
    def takes_orders(self) -> bool:
        return not (self._is_dismissed or self.peer.closed)

    @classmethod
    def start(
        cls, children: Children, launch: wire.Launch, environ: Mapping[str, str], report: Report
    ) -> "TemplateProcess":
        command = [launch.python, *launch.python_flags, "-P", "-m", "rollcluster.template.boot"]
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                environ = {**environ, wire.BOOT_VARIABLE: f"{protocol.VERSION}:{theirs.fileno()}"}
                pid = children.start(command, launch.directory, environ, [theirs.fileno()])
                return cls(children, pid, socket.socket(fileno=ours.detach()), report)
        except OSError as error:
            cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
            raise ReleaseError(
                Failure(f"cannot start the release: {cause}", cause="code")
            ) from None

    async def load(self, order: wire.Configure, timeout: float) -> wire.Configured:
        try:
            self.peer.send(order)
            ends: list[asyncio.Future[Any]] = [self._outcome, self.exited]
            limit = timeout if timeout < math.inf else None
            await asyncio.wait(ends, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            while self.peer.read():
                pass
            return self._result(timeout)
        except BaseException:
            self.kill()
            signal_group(self.pid, signal.SIGKILL)
            raise

    def dismiss(self, patience: float) -> None:
        """Reading goes on until it exits, as it may have more to log."""
        if self.takes_orders:
            self._is_dismissed = True
            self.peer.channel.sock.shutdown(socket.SHUT_WR)
            timer = self._loop.call_later(patience, self.kill)
            self.exited.add_done_callback(lambda _: timer.cancel())

    def kill(self) -> None:
        """Its workers live on."""
        self.send_signal(signal.SIGKILL)
        self.peer.close()

    def send_signal(self, number: int) -> None:
        if not self.exited.done():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def hand_over(self) -> RunningTemplate:
        return RunningTemplate(pid=self.pid, channel=self.peer.channel.fileno())

    def _result(self, timeout: float) -> wire.Configured:
        outcome = self._outcome.result() if self._outcome.done() else None
        if isinstance(outcome, wire.Configured):
            return outcome
        if isinstance(outcome, Failed):
            # A template needs nothing that a worker holds, so no worker is stopped for its sake.
            cause: Cause = "loop" if outcome.cause == "loop" else "code"
            raise ReleaseError(Failure(outcome.reason, outcome.traceback, outcome.exit_code, cause))
        if not self.exited.done():
            reason = f"the import took over {timeout:g}s; raise ready_timeout if it is just slow"
        elif (code := self.exited.result()) == protocol.WRONG_VERSION:
            reason = "its rollcluster cannot work with the master's; use `rollcluster restart`"
        else:
            reason = f"the import {describe_exit(code)}; see the standard error output"
        raise ReleaseError(Failure(reason, cause="code"))

    def _hear(self, message: Message, _: Sequence[int]) -> None:
        if not isinstance(message, wire.Configured | Failed):
            self._report(self, message)
        elif not self._outcome.done():
            self._outcome.set_result(message)
