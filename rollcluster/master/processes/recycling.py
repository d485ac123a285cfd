"""Finds the workers that are near `max_requests`, or past `max_age` or `max_memory`."""

import asyncio
import logging
import random
import time
from collections import deque
from weakref import WeakKeyDictionary

from rollcluster.common.background import spawn
from rollcluster.master.processes.release import Release
from rollcluster.master.processes.usage import private_memory
from rollcluster.master.processes.worker import WorkerProcess
from rollcluster.master.processes.workers import Workers
from rollcluster.master.rollout.slots import Phase
from rollcluster.settings import MB

log = logging.getLogger("rollcluster")

SAMPLE_EVERY = 1.0
_RATE_TICKS = 12  # three seconds
_HEAD_START = 1.5  # times a worker's own start, since its successor starts beside traffic


class Recycler:
    def __init__(self, workers: Workers) -> None:
        self.waiting = 0  # workers whose recycling waits, because their files were overwritten
        self._workers = workers
        self._stretches: WeakKeyDictionary[WorkerProcess, float] = WeakKeyDictionary()
        self._counts: WeakKeyDictionary[WorkerProcess, deque[tuple[float, int]]]
        self._counts = WeakKeyDictionary()
        self._sampled = 0.0
        self._round: asyncio.Task[None] | None = None

    def tick(self) -> None:
        for worker in self._candidates():
            if worker.request_limit and not worker.state.is_near_limit:
                self._watch_limit(worker)
        if self._round is None or self._round.done():
            self._round = spawn(self._look_at_all())

    def _watch_limit(self, worker: WorkerProcess) -> None:
        """It stops by itself at its limit. Its successor should be ready by then."""
        counts = self._counts.setdefault(worker, deque(maxlen=_RATE_TICKS))
        now, answered = time.monotonic(), worker.report.requests
        counts.append((now, answered))
        then, answered_then = counts[0]
        rate = (answered - answered_then) / max(now - then, SAMPLE_EVERY)
        if answered + rate * worker.start_seconds * _HEAD_START >= worker.request_limit:
            reason = f"it has answered {answered} of its {worker.request_limit} requests"
            self._workers.recycle(worker, reason, is_near_limit=True)

    async def _look_at_all(self) -> None:
        if time.monotonic() - self._sampled >= SAMPLE_EVERY:
            self._sampled = time.monotonic()
            for worker in self._workers:
                if worker.usage:
                    worker.usage.sample_cpu()
            await self._recycle_large()
        elif self.waiting:
            return  # the disk need not be read at every tick
        await self._recycle_old()

    def _candidates(self) -> list[WorkerProcess]:
        return [
            worker
            for worker in self._workers
            if worker.state.phase is Phase.SERVING and not worker.state.needs_recycling
        ]

    async def _recycle_large(self) -> None:
        """This never waits, since the kernel would end a worker that grows on."""
        limited = [worker for worker in self._candidates() if _has_memory_limit(worker)]
        if not limited:
            return
        sizes = await private_memory(worker.pid for worker in limited)
        for worker, size in zip(limited, sizes, strict=True):
            if size > (limit := worker.release.settings.max_memory):
                excess = f"{size / MB:.1f} MB of private memory"
                self._workers.recycle(
                    worker, f"it has {excess}, over max_memory of {limit / MB:.1f} MB"
                )

    async def _recycle_old(self) -> None:
        """A successor would read the new templates and lazy modules with the old code."""
        due = {worker: reason for worker in self._candidates() if (reason := self._reason(worker))}
        intact: dict[Release, bool] = {}
        for release in {worker.release for worker in due}:
            intact[release] = await asyncio.to_thread(release.fingerprint.is_intact)
        waiting = [worker for worker in due if not intact[worker.release]]
        if waiting and not self.waiting:
            log.warning("recycling waits for a reload, as the release's files have been changed")
        self.waiting = len(waiting)
        for worker, reason in due.items():
            if intact[worker.release]:
                self._workers.recycle(worker, reason)

    def _reason(self, worker: WorkerProcess) -> str | None:
        settings, age = worker.release.settings, time.monotonic() - worker.forked
        # Workers that began together should not all be due together.
        stretch = self._stretches.setdefault(worker, random.uniform(1, 1.1))
        if worker.is_service and 0 < settings.max_requests * stretch <= worker.report.requests:
            return f"it has answered {worker.report.requests} calls"
        if 0 < settings.max_age * stretch <= age:
            return f"it is {age:.0f}s old"
        return None


def _has_memory_limit(worker: WorkerProcess) -> bool:
    """One that starts above the limit would be recycled for ever."""
    starting = worker.usage.starting_memory if worker.usage else None
    return starting is not None and starting <= worker.release.settings.max_memory
