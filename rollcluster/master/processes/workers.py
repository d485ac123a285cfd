"""All the worker processes: starts them, passes orders on, hears their reports, and stops them.

Only an import tells which workers a release wants. So a rollout begins by forking *spares*, which
import the app together, and each slot then takes one of those for as long as there are any.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from rollcluster.common.background import spawn, wait_until
from rollcluster.common.descriptors import open_shared_queue
from rollcluster.common.process import QUIT_HOOK_SIGNAL
from rollcluster.control.model import Crash
from rollcluster.logs.writer import LogWriter
from rollcluster.master.history import RolloutRecord
from rollcluster.master.processes.adoption import RunningWorker
from rollcluster.master.processes.children import Children, describe_exit
from rollcluster.master.processes.driver import Driver
from rollcluster.master.processes.hook_relay import HookRelay
from rollcluster.master.processes.monitor import SHUTDOWN_ALLOWANCE
from rollcluster.master.processes.moving import ConnectionMover
from rollcluster.master.processes.release import Release
from rollcluster.master.processes.template import ReleaseError
from rollcluster.master.processes.worker import WorkerProcess
from rollcluster.master.rollout import events as e
from rollcluster.master.rollout.machine import Machine
from rollcluster.master.rollout.slots import Phase, Slot, Verb, WorkerState
from rollcluster.master.statistics import Histograms, Statistics
from rollcluster.settings import MB
from rollcluster.wire import messages as wire
from rollcluster.wire.base import Message
from rollcluster.wire.template import Imported

log = logging.getLogger("rollcluster")

_SAMPLE_AFTER = 0.9  # every fourth tick
_HURRIED_EXIT = 1.5
_KILL_ALLOWANCE = 5.0


class Workers:
    def __init__(
        self,
        machine: Machine,
        driver: Driver,
        children: Children,
        statistics: Statistics,
        log_writer: LogWriter,
        listeners: Sequence[socket.socket],
    ) -> None:
        self.connections = ConnectionMover(machine, self)
        self.hooks = HookRelay(listeners)
        self._machine = machine
        self._driver = driver
        self._statistics = statistics
        self._log_writer = log_writer
        self._web_files = [*open_shared_queue(), *(sock.fileno() for sock in listeners)]
        self._spares: list[WorkerProcess] = []  # they have imported the app, and have no slot yet
        self._by_key: dict[int, WorkerProcess] = {}
        self._sampled = 0.0
        children.watch(self._reaped)

    def __iter__(self) -> Iterator[WorkerProcess]:
        return iter(list(self._by_key.values()))

    def in_order(self) -> list[WorkerProcess]:
        return sorted(self, key=lambda worker: (worker.state.slot, worker.state.key))

    def tick(self) -> None:
        self.connections.tick()
        if time.monotonic() - self._sampled > _SAMPLE_AFTER:
            self._sampled = time.monotonic()
            self._statistics.sample(self.histograms())
            if (plan := self._machine.current) and wire.WEB in plan.sizes:
                serving = sum(w.is_web and w.state.phase is Phase.SERVING for w in self)
                self.hooks.take_census(plan.generation, self._machine.size(wire.WEB, plan), serving)

    def histograms(self) -> list[Histograms]:
        return [worker.histograms() for worker in self if worker.is_web]

    async def import_ahead(self, release: Release, count: int) -> Imported:
        """Fork that many spares, and wait for their imports. Raises ReleaseError."""
        self.dismiss_spares()
        spares = [
            self._add(self._state_for(wire.IMPORTING, release), release) for _ in range(count)
        ]
        try:
            for spare in spares:
                await spare.fork(self.hooks.next_age())
            imports = [spawn(spare.wait_for_import()) for spare in spares]
            for first_to_end in asyncio.as_completed(imports):
                if isinstance(outcome := await first_to_end, e.Failure):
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

    def boot(self, state: WorkerState, release: Release) -> None:
        spawn(self._start_and_supervise(self._take(state, release)))

    def adopt(self, running: RunningWorker, release: Release) -> None:
        worker = self._add(running.state, release)
        worker.adopt(running)
        spawn(self._supervise(worker))

    def order(self, verb: Verb, key: int) -> None:
        if (worker := self._by_key.get(key)) is None:
            return  # the machine is about to hear of its exit
        match verb:
            case "accept":
                log.info("worker up %s", worker)
                worker.accept()
                self.connections.place_held()
            case "park":
                worker.park()
            case "drain":
                if worker.state.is_awaited and worker.state.accepting:
                    _log_stopping_first(worker)
                worker.drain()
            case "kill":
                worker.kill("it was no longer wanted")

    def recycle(self, worker: WorkerProcess, reason: str, *, is_near_limit: bool = False) -> None:
        state = worker.state
        if not (state.needs_recycling or worker.is_gone or self._machine.stopping):
            self._count_recycle(worker, reason)
            self._driver.post(e.RecycleRequested(state.key, is_near_limit))

    async def run_before_release(self, release: Release, record: RolloutRecord) -> None:
        """Raises ReleaseError."""
        record.note("running before_release")
        worker = self._take(self._state_for(wire.BEFORE_RELEASE, release), release)
        try:
            await self._start(worker)
            failure = await asyncio.shield(worker.ended)
        finally:
            if not worker.is_gone:
                worker.kill("its rollout was abandoned")
        if worker.code != 0 or worker.failure:
            reason = f"before_release failed: {failure.reason}"
            raise ReleaseError(e.Failure(reason, failure.traceback, cause="code"))

    async def stop(self, deadline: float) -> None:
        """Services go last, since the requests that are finishing may call them."""
        await self.stop_some([worker for worker in self if not worker.is_service], deadline)
        await self.stop_some(list(self), deadline)
        await self.hooks.finish(max(deadline - time.monotonic(), 0) + SHUTDOWN_ALLOWANCE)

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
        keys = {worker.state.key for worker in workers}
        await wait_until(lambda: keys.isdisjoint(self._by_key), patience)

    def hurry(self) -> None:
        for worker in self:
            worker.send_signal(QUIT_HOOK_SIGNAL)
            worker.stop(time.monotonic())
            asyncio.get_running_loop().call_later(
                _HURRIED_EXIT, worker.kill, "the stop was hurried"
            )

    def _state_for(self, pool: str, release: Release) -> WorkerState:
        """For a process that the slot table does not know."""
        return WorkerState(self._machine.slots.new_key(), Slot(pool, 0), release.generation)

    def _add(self, state: WorkerState, release: Release) -> WorkerProcess:
        worker = self._by_key[state.key] = WorkerProcess(state, release, self._hear)
        worker.ended.add_done_callback(lambda _: self._forget(worker))
        return worker

    def _take(self, state: WorkerState, release: Release) -> WorkerProcess:
        """A spare of that release, or else a worker that is yet to be forked."""
        for spare in self._spares:
            if spare.release is release and not spare.is_gone:
                self._spares.remove(spare)
                self._by_key[state.key] = self._by_key.pop(spare.state.key)
                spare.state = state
                return spare
        return self._add(state, release)

    async def _dismiss(self, spares: list[WorkerProcess]) -> None:
        for spare in spares:
            spare.dismiss()
        await asyncio.wait([spare.ended for spare in spares])

    async def _start(self, worker: WorkerProcess) -> None:
        if worker.imported is None:
            await worker.fork(self.hooks.next_age())
        if not worker.is_gone:
            worker.assign(self._web_files if worker.is_web else [])

    async def _start_and_supervise(self, worker: WorkerProcess) -> None:
        await self._start(worker)
        await self._supervise(worker)

    async def _supervise(self, worker: WorkerProcess) -> None:
        failure = e.Failure(f"the master lost track of worker {worker}; see its log")
        try:
            failure = await worker.ended
            self._report_exit(worker, failure)
            if worker.state.is_awaited and not worker.state.slot.exclusive:
                self.dismiss_spares()  # they imported the app while it held what they would need
        finally:
            self._driver.post(e.WorkerExited(worker.state.key, failure))

    def _forget(self, worker: WorkerProcess) -> None:
        del self._by_key[worker.state.key]
        if worker.pid:
            self.hooks.worker_ended(worker.pid)
        if worker.is_web:
            self._statistics.count_departed(worker.histograms())

    def _count_recycle(self, worker: WorkerProcess, reason: str) -> None:
        if worker.state.phase is not Phase.DRAINING and not worker.state.is_near_limit:
            log.info("recycling worker %s: %s", worker, reason)
            self._statistics.count("recycles")

    def _report_exit(self, worker: WorkerProcess, failure: e.Failure) -> None:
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
                self.hooks.worker_began(pid, worker.age)
            case wire.StatusReport():
                self._count(worker, message)
            case wire.Ready():
                self._driver.post(e.WorkerHolds(state.key, message.holds))
                spawn(self._admit(worker, message))
            case wire.Holding(holds):
                self._driver.post(e.WorkerHolds(state.key, holds))
            case wire.LimitReached():
                self._count_recycle(worker, f"it has taken {worker.request_limit} requests")
                self._driver.post(e.WorkerReachedLimit(state.key))
            case wire.Withdrawn():
                self._driver.post(e.WorkerWithdrew(state.key))
            case wire.NeedsRecycling(reason):
                self.recycle(worker, reason)
            case wire.Offer():
                self.connections.place(message, fds, worker)

    def _count(self, worker: WorkerProcess, report: wire.StatusReport) -> None:
        done, failed = (
            report.requests - worker.report.requests,
            report.errors - worker.report.errors,
        )
        worker.take_report(report)
        slot = str(worker.state.slot)
        self._statistics.count_failures(slot, worker.release.identity, report.failures)
        if done or failed:
            self._statistics.count("task_calls" if worker.is_service else "requests", done)
            self._statistics.count("task_faults" if worker.is_service else "errors", failed)
            self._driver.post(e.WorkerAnswered(worker.state.key, report.requests, report.errors))

    async def _admit(self, worker: WorkerProcess, ready: wire.Ready) -> None:
        try:
            await worker.release.keep_sources(ready.sources, worker.kept)
            await _measure(worker)
        except ReleaseError as error:
            worker.failure = worker.failure or error.failure
            worker.stop(time.monotonic())
        finally:
            if not worker.failure and not worker.is_gone:
                self._driver.post(e.WorkerReady(worker.state.key))

    def _reaped(self, pid: int, code: int) -> None:
        for worker in self:
            if worker.pid is None:
                worker.read_all()  # its pid may be on the way
            if worker.pid == pid:
                worker.exited(code)


async def _measure(worker: WorkerProcess) -> None:
    """Before it takes any work."""
    limit = worker.release.settings.max_memory
    if limit and worker.usage and (size := await worker.usage.note_starting_memory()) > limit:
        log.warning(
            "worker %s starts with %.1f MB of private memory, over max_memory of %.1f MB, "
            "so it is not recycled; raise it",
            *(worker, size / MB, limit / MB),
        )


def _log_stopping_first(worker: WorkerProcess) -> None:
    if not worker.state.slot.exclusive:
        why = f", as it holds {' and '.join(holds)}" if (holds := worker.state.holds) else ""
        log.info("worker %s stops before its successor starts%s", worker, why)
