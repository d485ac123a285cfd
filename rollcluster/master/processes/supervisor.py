"""Takes requests for rollouts and sizes, and carries out what the rollout machine decides."""

import asyncio
import logging
import time
from collections.abc import Callable

from rollcluster.common.background import spawn
from rollcluster.config.cpus import usable_cpus
from rollcluster.config.fields import suggest
from rollcluster.control.model import RolloutKind
from rollcluster.errors import ConfigError, NotRunning
from rollcluster.master.history import History, RolloutRecord
from rollcluster.master.processes.children import Children
from rollcluster.master.processes.failures import failure_of
from rollcluster.master.processes.loading import Loader
from rollcluster.master.processes.memory import suggest_preload
from rollcluster.master.processes.monitor import Monitor
from rollcluster.master.processes.recycling import Recycler
from rollcluster.master.processes.release import Release
from rollcluster.master.processes.releases import Releases
from rollcluster.master.processes.templates import Templates
from rollcluster.master.processes.workers import Workers
from rollcluster.master.resources import Resources
from rollcluster.master.restart.state import RestartState
from rollcluster.master.rollout.actions import Action, Finish, Load, Plan, Report
from rollcluster.master.rollout.machine import Machine
from rollcluster.master.rollout.slots import Order, Phase, Slot
from rollcluster.master.shutdown import Shutdown
from rollcluster.master.statistics import Statistics
from rollcluster.settings import Service
from rollcluster.wire.messages import SERVICE, WEB, Failure

log = logging.getLogger("rollcluster")

MAX_WORKERS = 512


class Supervisor:
    """It builds the parts that look after processes, and others reach them through it."""

    def __init__(
        self, resources: Resources, state: RestartState, history: History, statistics: Statistics
    ) -> None:
        name, grace = resources.registration.name, resources.settings.graceful_timeout
        self.resources = resources
        self.history = history
        self.statistics = statistics
        self.machine = Machine(state.generation, state.scaled)
        self.children = Children(name, grace, state.process_groups)
        self.templates = Templates(resources, self.children)
        self.workers = Workers(self.machine, self.advance, self.templates, statistics)
        self.children.on_exit = self.workers.reaped
        self.releases = Releases(self.templates)
        hooks_have_run_for = state.generation if state.hooks_have_run else None
        self.loader = Loader(self.releases, self.workers, hooks_have_run_for)
        self.monitor = Monitor(self.workers)
        self.recycler = Recycler(self.workers)
        self.shutdown = Shutdown(self.releases)
        # It is called when a rollout begins, and when it ends.
        self.on_rollout: Callable[[RolloutRecord], None] = lambda record: None
        self.on_reset: Callable[[], None] = lambda: None
        self._loading: asyncio.Task[None] | None = None
        self._has_started = False
        self._is_advancing = False

    def ticks(self) -> list[Callable[[], None]]:
        parts = self.children, self.monitor, self.recycler, self.workers, self.releases
        return [*(part.tick for part in parts), self.advance]

    def advance(self) -> None:
        """Carry out what follows from all that the machine has been told."""
        if self._is_advancing:
            return  # an action has led here, and the rest of its batch must come first
        self._is_advancing = True
        try:
            while actions := self.machine.step(time.monotonic()):
                for action in actions:
                    self._try_to_perform(action)
        finally:
            self._is_advancing = False

    # Requests

    def start(self) -> RolloutRecord:
        """After a restart, the record is the one that the last master began."""
        self._has_started = True
        first = self._request("start")
        if self.history.get(first.generation + 1):  # it was asked for during the restart
            self.reload()
        return first

    def reload(self) -> RolloutRecord:
        if not self._has_started:
            raise NotRunning("the cluster is starting, and is about to import what is on disk")
        log.info("reload requested")
        if self.machine.is_busy:
            log.info("reload already in progress; another will follow it")
        record = self._request("reload")
        if record.kind == "rollback":  # it had not begun, and what is on disk is newer
            record.status.kind = "reload"
        return record

    async def rollback(self, to: str | None = None) -> RolloutRecord:
        self._require_no_rollout()
        previous, earlier = self.releases.previous, self.releases.find_past(to)
        if refusal := await self.releases.refusal_of(earlier):
            raise ConfigError(f"cannot roll back: {refusal}")
        self._require_no_rollout()
        if previous is not self.releases.previous:
            raise ConfigError("another release has just taken over; see `rollcluster status`")
        log.info("rollback requested, to %s", earlier.identity)
        self.releases.returning_to = earlier
        return self._request("rollback")

    def begin_restart(self) -> RolloutRecord:
        self._require_no_rollout()
        record = self.history.add(self.machine.next_generation, "restart")
        self.machine.begin_restart()
        self.on_rollout(record)
        return record

    def abandon_restart(self, record: RolloutRecord, failure: Failure) -> None:
        self._conclude(record, failure)
        self.on_rollout(record)
        self.machine.abandon_restart()
        self.advance()

    def reset(self) -> None:
        log.info("reset requested")
        self.machine.reset()
        self.advance()
        self.on_reset()

    def size(self, pool: str) -> int:
        plan = self._serving_plan()
        if pool not in plan.sizes or Slot(pool, 0).exclusive:
            raise ConfigError(f"there is no pool {pool!r} to scale")
        return self.machine.size(pool, plan)

    def scale(self, pool: str, size: int) -> None:
        least = 1 if pool == WEB else 0
        if not least <= size <= MAX_WORKERS:
            raise ConfigError(
                f"cannot scale to {size}; give a number from {least} to {MAX_WORKERS}"
            )
        log.info("scaling %s from %d to %d workers", pool, self.size(pool), size)
        self.machine.scale(pool, size)
        self.advance()

    def services(self) -> dict[str, tuple[Service, int]]:
        """Those of the serving release and of the coming one, with their numbers of workers."""
        machine, found = self.machine, {}
        plans = [machine.rollout.plan if machine.rollout else None, machine.current]
        for release in self.releases:
            plan = next((p for p in plans if p and p.generation == release.generation), None)
            if plan:
                for name, service in release.settings.services.items():
                    found[name] = service, machine.size(SERVICE + name, plan)
        return found

    def switch_service(self, name: str, on: bool) -> None:
        declared = self.releases.settings.services
        if name not in declared:
            remedy = suggest(name, declared) or "declare it, and reload"
            raise ConfigError(f"no service {name!r} is declared; {remedy}")
        self.scale(SERVICE + name, (declared[name].workers or usable_cpus()) if on else 0)

    def signal_processes(self, number: int) -> None:
        """Every template and worker that has its handlers in place."""
        for template in self.templates:
            template.send_signal(number)
        for worker in self.workers:
            worker.send_signal(number)

    async def stop(self) -> None:
        self.machine.stop()
        self.advance()
        await self.workers.stop(time.monotonic() + self.releases.settings.graceful_timeout)

    def hurry(self) -> None:
        """Stop, and cut the requests that are running."""
        self.machine.stop()
        self.advance()
        self.workers.hurry()

    def _require_no_rollout(self) -> None:
        self._serving_plan()
        if self.machine.is_busy:
            raise ConfigError(
                "a rollout is in progress; wait for it, or abandon it with `rollcluster reset`"
            )

    def _serving_plan(self) -> Plan:
        if self.machine.current is None or self.machine.stopping:
            raise NotRunning("the cluster is starting or stopping; try again when it serves")
        return self.machine.current

    def _request(self, kind: RolloutKind) -> RolloutRecord:
        if self.machine.stopping:
            raise NotRunning("the cluster is stopping")
        generation = self.machine.next_generation
        record = self.history.get(generation) or self.history.add(generation, kind)
        self.machine.request_reload()
        self.advance()
        return record

    # The machine's actions

    def _try_to_perform(self, action: Action) -> None:
        try:
            self._perform(action)
        except Exception as error:
            log.exception("the master failed to carry out %s", action)
            # The machine would wait for ever for what these two were to start.
            if isinstance(action, Load):
                self.machine.loaded(action.generation, failure_of(error))
            elif isinstance(action, Order) and action.verb == "boot":
                self.machine.exited(action.worker, failure_of(error), time.monotonic())

    def _perform(self, action: Action) -> None:
        match action:
            case Order("boot", worker):
                self.workers.boot(worker, self.releases[worker.generation])
            case Order(verb, worker):
                self.workers.order(verb, worker)
            case Load(generation):
                record, is_new = self.history[generation], not self.releases.coming
                self._loading = spawn(self._load(self.releases.begin(record), record))
                if is_new:
                    self.on_rollout(record)
            case Report(generation, text, done, total):
                record = self.history[generation]
                record.status.done, record.status.total = done, total
                record.note(text)
            case Finish(generation, failure):
                self._finish(self.history[generation], failure)

    async def _load(self, release: Release, record: RolloutRecord) -> None:
        outcome: Plan | Failure
        try:
            outcome = await self.loader.load(release, record, self.machine.count_overlapping())
        except Exception as error:
            outcome = failure_of(error)
        self.machine.loaded(record.generation, outcome)
        self.advance()

    def _finish(self, record: RolloutRecord, failure: Failure | None) -> None:
        was_running = record.is_running  # one that was only queued has no release
        try:
            if was_running:
                self.workers.dismiss_spares()
            if not failure:
                self.releases.take_over(is_rollback=record.kind == "rollback")
                self.children.set_grace(self.releases.settings.graceful_timeout)
                if record.kind == "start" and self.releases.settings.preload == "auto":
                    spawn(suggest_preload(w.pid for w in self.workers if w.is_web))
            elif was_running:
                self.releases.refuse()
                if self._loading:
                    self._loading.cancel()
        finally:
            self._conclude(record, failure)
        if was_running:
            self.on_rollout(record)

    def _conclude(self, record: RolloutRecord, failure: Failure | None) -> None:
        record.finish(failure)
        if record.kind == "start" or self.machine.current is None:
            return
        if failure is None:
            self.statistics.totals.reloads_complete += 1
            status = record.status
            outcome = f"generation {status.generation} in {status.seconds:.2f}s"
            log.info("%s complete: %s, from %s", record.kind, outcome, status.release)
            return
        self.statistics.totals.reloads_failed += 1
        if self.machine.stopping:
            log.info("%s failed: %s", record.kind, failure.reason)
        else:
            serving = {w.state.generation for w in self.workers if w.state.phase is Phase.SERVING}
            still = f"still serving generation {' and '.join(map(str, sorted(serving))) or 'none'}"
            log.error("%s failed: %s; %s%s", record.kind, failure.reason, still, failure.below)
