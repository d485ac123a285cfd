"""The engine of a service's worker: runs one piece of work at a time, on the main thread."""

import asyncio
import math
import socket
import sys
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from rollcluster import hooks, worker
from rollcluster.app.context import context
from rollcluster.common import native
from rollcluster.common.descriptors import borrowed_socket
from rollcluster.engines.base import Engine, Stall
from rollcluster.engines.eventloop import empty_loop
from rollcluster.runner.outbox import BufferedChannel
from rollcluster.settings import Settings
from rollcluster.tasks.definitions import Tasks
from rollcluster.tasks.faults import timed_out
from rollcluster.wire import tasks as wire
from rollcluster.wire.base import Message
from rollcluster.wire.messages import StatusReport


class TaskEngine(Engine):
    def __init__(self, name: str, settings: Settings) -> None:
        service = settings.services[name]
        self._tasks = Tasks(name, service)
        self._timeout = settings.timeout
        self._async = asyncio.Runner()  # one loop for life, so that tasks can keep connections
        self._work: wire.Submit | None = None
        self._unconfirmed: list[object] = []  # each Open, until the master has echoed its Close
        self._is_open = False
        self._stopped = native.Event()
        self._requests = self._errors = 0
        self._channel = BufferedChannel(context.dial(), wire.to_executor)
        given = next(iter(service.performance[worker.id :]), None)
        self._channel.send(
            wire.Serve(name, worker.id, self._tasks.specs, given, service.enforce_performance)
        )

    def start(self) -> None:
        hooks.starting.run(self._async.run)

    def finish(self) -> None:
        hooks.stopping.run(asyncio.run if self._work else self._async.run)

    def end_leftovers(self, deadline: float) -> None:
        if not self._work:
            empty_loop(self._async.get_loop(), deadline)

    def serve(self) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                order, _ = self._channel.receive()
                if isinstance(order, wire.Submit):
                    self._channel.send(self._run(order))
                else:
                    self._unconfirmed.pop()
        self._unconfirmed.clear()
        self._stopped.wait()

    def accept(self) -> None:
        self._is_open = True
        self._unconfirmed.append(self)
        self._tell(wire.Open())

    def withdraw(self) -> None:
        if self._is_open:
            self._is_open = False
            self._tell(wire.Close())

    def stop(self) -> bool:
        self._stopped.set()
        # Not through the channel's own socket, which may be gevent's and bound to the main thread.
        with suppress(OSError), borrowed_socket(self._channel.fileno()) as sock:
            sock.shutdown(socket.SHUT_RD)
        return self._work is None

    def running(self) -> set[object]:
        is_hung = self.stalls(time.monotonic() - (self._timeout or math.inf))
        return set() if is_hung else set(self._unconfirmed)

    def stalls(self, since: float) -> list[Stall]:
        """A long task is no fault. One that its caller gave up on long ago is."""
        if not (work := self._work) or work.deadline >= since:
            return []
        frame = sys._current_frames().get(native.main_thread())
        return [Stall(work.deadline, b"", b"", frame, "replace")]

    def tick(self) -> StatusReport:
        return StatusReport(self._requests, self._errors)

    def _run(self, work: wire.Submit) -> Message:
        self._work, began = work, time.monotonic()
        outcome = self._tasks.run(work, self._wait, is_batch=True)
        self._work = None
        if isinstance(outcome, wire.Part):
            self._requests += len(outcome.results)
            return wire.Ran(outcome, time.monotonic() - began)
        self._requests += 1
        self._errors += 1
        return timed_out(work) if time.monotonic() >= work.deadline else outcome

    def _wait(self, result: Awaitable[Any]) -> Any:
        left = (self._work.deadline if self._work else math.inf) - time.monotonic()
        waiting = asyncio.wait_for(result, left if left < math.inf else None)
        return self._async.get_loop().run_until_complete(waiting)

    def _tell(self, message: Message) -> None:
        with suppress(OSError):
            self._channel.send(message)
