"""The master's handle on the process that forks a release's workers."""

import asyncio
import math
import os
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from rollcluster.logs.writer import LogWriter
from rollcluster.master.processes.adoption import RunningTemplate
from rollcluster.master.processes.children import describe_exit
from rollcluster.master.processes.failures import ReleaseError
from rollcluster.master.processes.janitor import signal_group
from rollcluster.wire import WRONG_VERSION
from rollcluster.wire.messages import Failure, Logged
from rollcluster.wire.peer import Peer
from rollcluster.wire.template import Configure, Configured, from_template


class TemplateProcess:
    def __init__(
        self, running: RunningTemplate, exited: asyncio.Future[int], log_writer: LogWriter
    ) -> None:
        self.pid, self.hooks = running.pid, running.hooks
        self.exited = exited
        self.peer = Peer(socket.socket(fileno=running.channel), from_template, self._hear)
        self.is_dismissed = False
        self._running = running
        self._log_writer = log_writer
        self._loop = asyncio.get_running_loop()
        self._outcome: asyncio.Future[Configured | Failure] = self._loop.create_future()

    @property
    def takes_orders(self) -> bool:
        return not (self.is_dismissed or self.peer.closed)

    async def load(self, order: Configure, timeout: float) -> Configured:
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
            self.is_dismissed = True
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
        return replace(self._running, hooks=self.hooks)

    def _result(self, timeout: float) -> Configured:
        outcome = self._outcome.result() if self._outcome.done() else None
        if isinstance(outcome, Configured):
            return outcome
        if outcome:
            # A template needs nothing that a worker holds, so no worker is stopped for its sake.
            raise ReleaseError(
                replace(outcome, cause="loop" if outcome.cause == "loop" else "code")
            )
        if not self.exited.done():
            reason = f"the import took over {timeout:g}s; raise ready_timeout if it is just slow"
        elif (code := self.exited.result()) == WRONG_VERSION:
            reason = "its rollcluster cannot work with the master's; use `rollcluster restart`"
        else:
            reason = f"the import {describe_exit(code)}; see the standard error output"
        raise ReleaseError(reason)

    def _hear(self, message: Configured | Failure | Logged, _: Sequence[int]) -> None:
        if isinstance(message, Logged):
            self._log_writer.put(message, self.pid, "template", self._running.generation)
        elif not self._outcome.done():
            self._outcome.set_result(message)
