"""Finds new homes for connections: those of a draining worker, and a crowded worker's excess."""

import asyncio
import itertools
import math
import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from rollcluster.common.background import spawn
from rollcluster.master.processes.worker import WorkerProcess
from rollcluster.master.rollout.machine import Machine, Stage
from rollcluster.master.rollout.slots import Phase
from rollcluster.wire import messages as wire
from rollcluster.wire.channel import MAX_FDS, close_all

SILENT_AFTER = 1.0
TOLERANCE = 1.1
PERSISTENCE = 0.45  # an imbalance must outlast two reports, or short connections cause thrashing
_LARGEST_READ = 1024 * 1024
_UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


class HeldConnection(NamedTuple):
    """An `IdleConnection` that waits in the master, through a restart too."""

    fd: int
    idle_left: float  # in seconds, which do not pass while it is held
    received: bytes = b""
    peer: tuple[str, int] | None = None
    server: tuple[str, int] | None = None

    def as_idle(self, now: float) -> wire.IdleConnection:
        deadline = now + self.idle_left
        return wire.IdleConnection(self.fd, deadline, self.received, self.peer, self.server)

    def turn_away(self) -> None:
        """Close it, with an answer if a request waits. Unread bytes would make that a reset."""
        with socket.socket(fileno=self.fd) as sock, suppress(OSError):
            sock.setblocking(False)
            unread = b""
            with suppress(BlockingIOError):
                unread = sock.recv(_LARGEST_READ)
            if self.received or unread:
                sock.send(_UNAVAILABLE)


class ConnectionMover:
    def __init__(self, machine: Machine, workers: Iterable[WorkerProcess]) -> None:
        self.held: list[HeldConnection] = []  # while there is no worker to take them
        self._machine = machine
        self._workers = workers
        self._moving: set[asyncio.Task[None]] = set()
        self._uneven_since = math.inf
        self._shedding: list[WorkerProcess] = []

    @property
    def is_idle(self) -> bool:
        return not self._moving

    def place(self, offer: wire.Offer, fds: Sequence[int], sender: WorkerProcess | None) -> None:
        """Pass a batch on, and tell the sender what was taken. Some descriptors may be missing."""
        task = spawn(self._offer_around(offer, fds, sender))
        self._moving.add(task)
        task.add_done_callback(self._moving.discard)

    def place_held(self) -> None:
        while self.held and self._machine.stopping:
            self.held.pop().turn_away()
        while self.held and self._homes():
            batch, self.held = self.held[:MAX_FDS], self.held[MAX_FDS:]
            now = time.monotonic()
            idle = [each.as_idle(now) for each in batch]
            self.place(wire.Offer(idle), [each.fd for each in batch], None)

    def turn_away_backlog(self, listeners: Iterable[socket.socket], most: int) -> None:
        """Before a stop closes them, unless a worker is there to answer what waits."""
        if any(w.is_web and w.heard < math.inf and not w.is_finishing for w in self._workers):
            return
        for listener in listeners:
            with suppress(OSError):
                for _ in range(most):
                    sock, _ = listener.accept()
                    HeldConnection(sock.detach(), idle_left=0).turn_away()

    def tick(self) -> None:
        self.place_held()
        while self._shedding:  # an unused quota would move connections long after the need
            self._shedding.pop().send(wire.Shed(0))
        if not self._machine.rollout and not self._machine.restarting:
            self._balance(self._homes(), time.monotonic())

    def _must_hold(self, sender: WorkerProcess | None) -> bool:
        """A sender may have withdrawn by itself, and not have said so yet."""
        if sender is None:
            return True
        return not self._machine.stopping and all(home is sender for home in self._homes())

    def _hold(self, connections: Iterable[wire.IdleConnection]) -> None:
        now = time.monotonic()
        self.held += [
            HeldConnection(each.fd, each.idle_deadline - now, each.received, each.peer, each.server)
            for each in connections
        ]

    def _homes(self) -> list[WorkerProcess]:
        if self._machine.stopping:
            return []
        return [
            worker
            for worker in self._workers
            if worker.is_web and worker.state.phase is Phase.SERVING and not worker.is_gone
        ]

    def _heading(self) -> int | None:
        """The generation that all slots are about to have."""
        rollout, current = self._machine.rollout, self._machine.current
        if rollout and rollout.stage is Stage.REPLACING:
            return rollout.generation
        return current.generation if current else None

    async def _offer_around(
        self, offer: wire.Offer, fds: Sequence[int], sender: WorkerProcess | None
    ) -> None:
        left, tried = {each.fd: each for each in offer.received_with(fds)}, {sender}
        try:
            while left and (untried := [home for home in self._homes() if home not in tried]):
                # A draining worker's clients must not fall back to the old code.
                ahead = [home for home in untried if home.state.generation == self._heading()]
                shares = _share_out(left.values(), ahead or untried)
                tried.update(shares)
                answers = [(share, home.offer(share)) for home, share in shares.items()]
                for share, answer in answers:
                    for taken in itertools.compress(share, await answer):
                        del left[taken.fd]
                        os.close(taken.fd)
            if self._must_hold(sender):
                self._hold(left.values())
                left.clear()
        finally:
            close_all(left)
            if sender:
                missing = [False] * (len(offer.connections) - len(fds))
                sender.send(wire.Taken([fd not in left for fd in fds] + missing))

    def _balance(self, serving: list[WorkerProcess], now: float) -> None:
        free = [worker for worker in serving if not _is_busy(worker)]
        if not free:
            return
        share = math.ceil(sum(worker.report.movable for worker in free) / len(free))
        crowded = [w for w in free if w.report.movable > max(share + 1, share * TOLERANCE)]
        if not crowded:
            self._uneven_since = math.inf
        elif now - self._uneven_since > PERSISTENCE:
            self._uneven_since = math.inf
            for worker in free:
                if worker.report.movable > share:
                    self._shed(worker, worker.report.movable - share)
        else:
            self._uneven_since = min(self._uneven_since, now)

    def _shed(self, worker: WorkerProcess, count: int) -> None:
        worker.send(wire.Shed(count))
        self._shedding.append(worker)
        worker.report.movable -= count


def _is_busy(worker: WorkerProcess) -> bool:
    return worker.report.blocked or time.monotonic() - worker.heard > SILENT_AFTER


def _share_out(
    connections: Iterable[wire.IdleConnection], homes: list[WorkerProcess]
) -> dict[WorkerProcess, list[wire.IdleConnection]]:
    shares = defaultdict(list)
    free = [home for home in homes if not _is_busy(home)] or homes
    for connection in connections:
        lightest = min(free, key=lambda home: home.report.movable)
        shares[lightest].append(connection)
        lightest.report.movable += 1  # until its next report
    return shares
