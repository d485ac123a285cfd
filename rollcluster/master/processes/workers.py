"""All the worker processes: starts them, passes orders on, hears their reports, and stops them.

Only an import tells which workers a release wants. So a rollout begins by forking *spares*, which
import the app together, and each slot then takes one of those for as long as there are any.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress

from rollcluster.common.background import spawn
from rollcluster.common.descriptors import open_shared_queue
from rollcluster.common.process import QUIT_HOOK_SIGNAL
from rollcluster.control.model import Crash
from rollcluster.master.processes.adoption import RunningWorker
from rollcluster.master.processes.children import describe_exit
from rollcluster.master.processes.failures import ReleaseError
from rollcluster.master.processes.monitor import SHUTDOWN_ALLOWANCE
from rollcluster.master.processes.moving import ConnectionMover
from rollcluster.master.processes.release import Release
from rollcluster.master.processes.templates import Templates
from rollcluster.master.processes.worker import WorkerProcess
from rollcluster.master.rollout.canary import Tally
from rollcluster.master.rollout.machine import Machine
from rollcluster.master.rollout.slots import Phase, Slot, Verb, WorkerState
from rollcluster.master.statistics import Histograms, Statistics
from rollcluster.settings import MB
from rollcluster.wire import messages as wire
from rollcluster.wire.base import Message
from rollcluster.wire.messages import Failure
from rollcluster.wire.template import Imported

log = logging.getLogger("rollcluster")

_SAMPLE_AFTER = 0.9  # every fourth tick
_HURRIED_EXIT = 1.5
_KILL_ALLOWANCE = 5.0


class Workers:
    def __init__(
        self,
        machine: Machine,
        advance: Callable[[], None],
        templates: Templates,
        statistics: Statistics,
    ) -> None:
        """`advance` carries out what follows from the news that the machine has been given."""
        self.connections = ConnectionMover(machine, self)
        self._machine = machine
        self._advance = advance
        self._templates = templates
        self._statistics = statistics
        self._log_writer = templates.resources.log_writer
        listeners = [sock.fileno() for sock in templates.resources.listeners]
        self._web_files = [*open_shared_queue(), *listeners]
        self._all: list[WorkerProcess] = []
        self._spares: list[WorkerProcess] = []  # they have imported the app, and have no slot yet
        self._sampled = 0.0

    def __iter__(self) -> Iterator[WorkerProcess]:
        return iter(self._all.copy())

    def in_order(self) -> list[WorkerProcess]:
        return sorted(self, key=lambda worker: worker.state.slot)

    def tick(self) -> None:
        self.connections.tick()
        if time.monotonic() - self._sampled > _SAMPLE_AFTER:
            self._sampled = time.monotonic()
            self._statistics.sample(self.histograms())
            if (plan := self._machine.current) and wire.WEB in plan.sizes:
                serving = sum(w.is_web and w.state.phase is Phase.SERVING for w in self)
                wanted = self._machine.size(wire.WEB, plan)
                self._templates.take_census(plan.generation, wanted, serving)

    def histograms(self) -> list[Histograms]:
        return [worker.histograms() for worker in self if worker.is_web]

    async def import_ahead(self, release: Release, count: int) -> Imported:
        """Fork that many spares, and wait for their imports. Raises ReleaseError."""
        self.dismiss_spares()
        spares = [self._fork(_without_slot(wire.IMPORTING, release), release) for _ in range(count)]
        try:
            for first_to_end in asyncio.as_completed([spare.imported for spare in spares]):
                if isinstance(outcome := await first_to_end, Failure):
                    await self._dismiss(spares)
                    raise ReleaseError(outcome)
                imported = outcome
        except asyncio.CancelledError:
            for spare in spares:
                spare.kill("its rollout was abandoned")
            raise
        self._spares += spares
        return imported

    async def trim_spares(self, most: int) -> None:
        """One that leaves may have won an election, so a later import must be left to win it."""
        if len(self._spares) > most:
            keep = max(most - 1, 0)
            self._spares, surplus = self._spares[:keep], self._spares[keep:]
            await self._dismiss(surplus)

    def dismiss_spares(self) -> None:
        while self._spares:
            self._spares.pop().dismiss()

    def boot(self, state: WorkerState, release: Release) -> WorkerProcess:
        """Give the slot to a spare of that release, or else to a new process."""
        worker = next((w for w in self._spares if w.release is release and not w.is_gone), None)
        if worker:
            self._spares.remove(worker)
            worker.state = state
        else:
            worker = self._fork(state, release)
        worker.assign(self._web_files if worker.is_web else [])
        return worker

    def adopt(self, running: RunningWorker, release: Release) -> None:
        self._add(running.state, release).adopt(running)

    def order(self, verb: Verb, state: WorkerState) -> None:
        worker = next(worker for worker in self._all if worker.state is state)
        worker.obey(verb)
        if verb == "accept":
            log.info("worker up %s", worker)
            self.connections.place_held()
        elif verb == "drain" and state.is_awaited and state.accepting and not state.slot.exclusive:
            why = f", as it holds {' and '.join(state.holds)}" if state.holds else ""
            log.info("worker %s stops before its successor starts%s", worker, why)

    def recycle(self, worker: WorkerProcess, reason: str, *, is_near_limit: bool = False) -> None:
        state = worker.state
        if not (state.needs_recycling or worker.is_gone or self._machine.stopping):
            self._count_recycle(worker, reason)
            state.is_near_limit |= is_near_limit
            state.needs_recycling = not is_near_limit
            self._advance()

    async def run_before_release(self, release: Release) -> None:
        """Raises ReleaseError."""
        worker = self.boot(_without_slot(wire.BEFORE_RELEASE, release), release)
        try:
            failure = await asyncio.shield(worker.ended)
        finally:
            if not worker.is_gone:
                worker.kill("its rollout was abandoned")
        if worker.code != 0 or worker.failure:
            reason = f"before_release failed: {failure.reason}"
            raise ReleaseError(Failure(reason, failure.traceback, cause="code"))

    async def stop(self, deadline: float) -> None:
        """Services go last, since the requests that are finishing may call them."""
        await self.stop_some([worker for worker in self if not worker.is_service], deadline)
        await self.stop_some(list(self), deadline)
        self.connections.place_held()
        await self._templates.stop(max(deadline - time.monotonic(), 0) + SHUTDOWN_ALLOWANCE)

    async def stop_some(self, workers: list[WorkerProcess], deadline: float) -> None:
        # Web workers pool the connections that wait, in a queue whose end they know by its EOF.
        with ExitStack() as copies:
            queue: list[int] = []
            with suppress(OSError):
                ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                queue = [copies.enter_context(end).fileno() for end in ends]
            for worker in workers:
                worker.stop(deadline, queue if worker.is_web else ())
        await self.wait_until_gone(workers, deadline)

    async def wait_until_gone(self, workers: list[WorkerProcess], deadline: float) -> None:
        """The monitor kills those that overstay. This holds even if it does not."""
        patience = max(deadline - time.monotonic(), 0) + SHUTDOWN_ALLOWANCE + _KILL_ALLOWANCE
        if workers:
            await asyncio.wait([worker.ended for worker in workers], timeout=patience)

    def hurry(self) -> None:
        for worker in self:
            worker.send_signal(QUIT_HOOK_SIGNAL)
            worker.stop(time.monotonic())
            asyncio.get_running_loop().call_later(
                _HURRIED_EXIT, worker.kill, "the stop was hurried"
            )

    def reaped(self, pid: int, code: int) -> None:
        for worker in self:
            if worker.pid is None:
                worker.read_all()  # its pid may be on the way
            if worker.pid == pid:
                worker.exited(code)

    def _add(self, state: WorkerState, release: Release) -> WorkerProcess:
        worker = WorkerProcess(state, release, self._hear)
        self._all.append(worker)
        worker.ended.add_done_callback(lambda ended: self._forget(worker, ended.result()))
        return worker

    def _fork(self, state: WorkerState, release: Release) -> WorkerProcess:
        worker = self._add(state, release)
        worker.fork(self._templates.next_age())
        return worker

    async def _dismiss(self, spares: list[WorkerProcess]) -> None:
        for spare in spares:
            spare.dismiss()
        await asyncio.wait([spare.ended for spare in spares])

    def _forget(self, worker: WorkerProcess, failure: Failure) -> None:
        state = worker.state
        self._all.remove(worker)
        try:
            if worker.pid:
                self._templates.worker_ended(worker.pid)
            if worker.is_web:
                self._statistics.count_departed(worker.histograms())
            if state in self._machine.slots.workers:
                self._report_exit(worker, failure)
            if state.is_awaited and not state.slot.exclusive:
                self.dismiss_spares()  # they imported the app while it held what they would need
        finally:
            self._machine.exited(state, failure, time.monotonic())
            self._advance()

    def _count_recycle(self, worker: WorkerProcess, reason: str) -> None:
        if worker.state.phase is not Phase.DRAINING and not worker.state.is_near_limit:
            log.info("recycling worker %s: %s", worker, reason)
            self._statistics.totals.recycles += 1

    def _report_exit(self, worker: WorkerProcess, failure: Failure) -> None:
        state, rollout = worker.state, self._machine.rollout
        has_served = state.serving_since is not None
        if self._machine.slots.may_have_met_predecessor(state, failure.cause):
            log.info("worker %s cannot start beside its predecessor: %s", worker, failure.reason)
        elif state.phase is not Phase.DRAINING and not self._machine.stopping:
            crash = Crash(
                time=time.time(),
                worker=str(state.slot),
                pid=worker.pid,
                generation=state.generation,
                reason=failure.reason,
                traceback=failure.traceback,
                release=worker.release.identity,
                has_served=has_served,
            )
            self._statistics.count_crash(crash)
            is_new = rollout is not None and rollout.generation == state.generation
            if has_served or not is_new:  # else the rollout's failure tells of it
                cause = worker.failure.reason if worker.failure else describe_exit(worker.code)
                log.error("worker down %s: %s%s", worker, cause, failure.below)
        elif has_served and worker.failure and failure.traceback:
            log.warning("worker down %s: %s%s", worker, failure.reason, failure.below)
        elif has_served:
            log.info("worker down %s", worker)

    def _hear(self, worker: WorkerProcess, message: Message, fds: Sequence[int]) -> None:
        state = worker.state
        match message:
            case wire.Logged():
                self._log_writer.put(message, worker.pid, str(state.slot), state.generation)
            case wire.Started(pid):
                self._templates.worker_began(pid, worker.age)
            case wire.StatusReport():
                self._count(worker, message)
            case wire.Ready():
                state.holds = message.holds
                spawn(self._admit(worker, message))
            case wire.Holding(holds):
                state.holds = holds
            case wire.LimitReached():
                self._count_recycle(worker, f"it has taken {worker.request_limit} requests")
                self._machine.reached_limit(state)
                self._advance()
            case wire.Withdrawn():
                state.note_withdrawn()
                self._advance()
            case wire.NeedsRecycling(reason):
                self.recycle(worker, reason)
            case wire.Offer():
                self.connections.place(message, fds, worker)

    def _count(self, worker: WorkerProcess, report: wire.StatusReport) -> None:
        state, totals = worker.state, self._statistics.totals
        before, state.answered = state.answered, Tally(report.requests, report.errors)
        done, failed = state.answered.since(before)
        if worker.is_service:
            totals.task_calls += done
            totals.task_faults += failed
        else:
            totals.requests += done
            totals.errors += failed
        self._statistics.count_failures(str(state.slot), worker.release.identity, report.failures)

    async def _admit(self, worker: WorkerProcess, ready: wire.Ready) -> None:
        try:
            await worker.release.keep_sources(ready.sources, worker.kept)
            await _measure(worker)
        except ReleaseError as error:
            worker.failure = worker.failure or error.failure
            worker.stop(time.monotonic())
        finally:
            if not worker.failure and not worker.is_gone:
                worker.state.note_ready()
                self._advance()


def _without_slot(pool: str, release: Release) -> WorkerState:
    """For a process that the slot table does not know."""
    return WorkerState(Slot(pool, 0), release.generation)


async def _measure(worker: WorkerProcess) -> None:
    """Before it takes any work."""
    limit = worker.release.settings.max_memory
    if limit and worker.usage and (size := await worker.usage.note_starting_memory()) > limit:
        log.warning(
            "worker %s starts with %.1f MB of private memory, over max_memory of %.1f MB, "
            "so it is not recycled; raise it",
            *(worker, size / MB, limit / MB),
        )
