"""Kills workers that miss a deadline."""

import math
import time
from collections.abc import Iterable

from rollcluster.master.processes.release import LEAST_START_LIMIT
from rollcluster.master.processes.worker import WorkerProcess
from rollcluster.wire.messages import BEFORE_RELEASE

SHUTDOWN_ALLOWANCE = 5.0  # for the app's shutdown, after the grace period
REPORT_SLACK = 0.6  # workers report at least twice a second
_INTERRUPT_WAIT = 3.0
_STALL = 2.0
_REQUESTS_NAMED = 3


class Monitor:
    def __init__(self, workers: Iterable[WorkerProcess]) -> None:
        self._workers = workers
        self._last_tick = self._awake_since = time.monotonic()

    def tick(self) -> None:
        now = time.monotonic()
        if now - self._last_tick > _STALL:  # we were frozen, and probably the workers too
            self._awake_since = now
        self._last_tick = now
        for worker in self._workers:
            if worker.failure:
                continue
            if worker.heard == math.inf:
                self._check_start(worker)
            elif self._is_time_to_interrupt(worker):
                worker.interrupt()
            elif fault := self._fault(worker):
                worker.kill(f"worker {worker} {fault}{_requests(worker)}", with_stacks=True)

    def silence(self, worker: WorkerProcess) -> float:
        """For how long its report has been overdue."""
        if worker.is_finishing:
            return 0
        return max(self._since(worker.heard) - REPORT_SLACK, 0)

    def _since(self, moment: float) -> float:
        return time.monotonic() - max(moment, self._awake_since)

    def _check_start(self, worker: WorkerProcess) -> None:
        settings, limit = worker.release.settings, worker.release.start_limit
        waited = self._since(worker.began)
        if worker.pid is None:
            if waited > (limit := min(limit, LEAST_START_LIMIT)):
                worker.kill(f"the template did not fork {worker.state.slot} within {limit:g}s")
                if template := worker.release.template:
                    template.kill()
        elif self._since(worker.grace_ends) > 0:
            worker.kill(f"worker {worker} outstayed its grace period")
        elif worker.state.slot.pool == BEFORE_RELEASE:
            if waited > (limit := settings.release_timeout):
                reason = f"had not finished after {limit:g}s; raise release_timeout"
                worker.kill(f"worker {worker} {reason} if it is just slow", with_stacks=True)
        elif waited > limit and not worker.is_idle_spare:
            is_importing = not (worker.imported.done() or worker.release.preloads)
            what = (
                "the import took over" if is_importing else f"worker {worker} was not ready after"
            )
            worker.kill(
                f"{what} {limit:g}s; raise ready_timeout if it is just slow", with_stacks=True
            )

    def _is_time_to_interrupt(self, worker: WorkerProcess) -> bool:
        """A request that holds the GIL silences its worker, but may yet give way to a signal."""
        is_hung = 0 < worker.release.settings.timeout < self.silence(worker)
        return is_hung and worker.serves_http and worker.interrupted < worker.heard

    def _fault(self, worker: WorkerProcess) -> str | None:
        settings = worker.release.settings
        if self._since(worker.grace_ends) > SHUTDOWN_ALLOWANCE:
            return "outstayed its grace period"
        patience = settings.graceful_timeout + SHUTDOWN_ALLOWANCE
        if worker.state.accepting and self._since(worker.parked) > patience:
            return f"still took work {patience:g}s after it was told not to"
        if not 0 < settings.timeout < self.silence(worker):
            return None
        if worker.usage and worker.usage.is_frozen:
            return f"is hung: it was stopped by a signal for {settings.timeout:g}s (see timeout)"
        # Other pools may hold the GIL for as long as their work takes.
        if worker.is_web and self._since(worker.interrupted) > _INTERRUPT_WAIT:
            return f"is hung: it was blocked for {settings.timeout:g}s (see timeout)"
        return None


def _requests(worker: WorkerProcess) -> str:
    """The newest first, since nothing can begin after the one that blocks an event loop."""
    running, now = worker.activity().running[::-1], time.monotonic()
    named = [f"{r.method} {r.path} ({now - r.began:.0f}s)" for r in running[:_REQUESTS_NAMED]]
    if len(running) > len(named):
        named.append(f"{len(running) - len(named)} more")
    return f", with {', '.join(named)} in flight" if named else ""
