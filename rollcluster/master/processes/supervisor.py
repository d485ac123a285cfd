"""Takes requests for rollouts and sizes, and carries out what the rollout machine decides."""

import logging
import time
from collections.abc import Callable

from rollcluster.common.background import spawn
from rollcluster.config.cpus import usable_cpus
from rollcluster.config.fields import suggest
from rollcluster.control.model import RolloutKind
from rollcluster.errors import ConfigError, NotRunning
from rollcluster.master.history import History, RolloutRecord
from rollcluster.master.processes.driver import Driver
from rollcluster.master.processes.memory import suggest_preload
from rollcluster.master.processes.releases import Releases
from rollcluster.master.processes.workers import Workers
from rollcluster.master.rollout import events as e
from rollcluster.master.rollout.machine import Machine
from rollcluster.master.rollout.slots import Order, Phase, Slot
from rollcluster.master.statistics import Statistics
from rollcluster.settings import Service
from rollcluster.wire.messages import SERVICE, WEB

log = logging.getLogger("rollcluster")

MAX_WORKERS = 512


class Supervisor:
    def __init__(
        self,
        machine: Machine,
        driver: Driver,
        releases: Releases,
        workers: Workers,
        history: History,
        statistics: Statistics,
    ) -> None:
        self._machine = machine
        self._driver = driver
        self._releases = releases
        self._workers = workers
        self._history = history
        self._statistics = statistics
        self._watchers: list[Callable[[RolloutRecord], None]] = []
        self._has_started = False
        driver.watch(self._perform)

    def watch(self, callback: Callable[[RolloutRecord], None]) -> None:
        """Call this when a rollout begins, and when it ends."""
        self._watchers.append(callback)

    def tick(self) -> None:
        if self._machine.rollout or self._machine.slots.backoffs:
            self._driver.post(e.TimePassed())

    # Requests

    def start(self) -> RolloutRecord:
        """After a restart, the record is the one that the last master began."""
        self._has_started = True
        return self._request("start")

    def reload(self) -> RolloutRecord:
        if not self._has_started:
            raise NotRunning("the cluster is starting, and is about to import what is on disk")
        log.info("reload requested")
        if self._machine.is_busy:
            log.info("reload already in progress; another will follow it")
        record = self._request("reload")
        if record.kind == "rollback":  # it had not begun, and what is on disk is newer
            record.turn_into_reload()
        return record

    async def rollback(self, to: str | None = None) -> RolloutRecord:
        self._require_no_rollout()
        previous, earlier = self._releases.previous, self._releases.find_past(to)
        if refusal := await self._releases.refusal_of(earlier):
            raise ConfigError(f"cannot roll back: {refusal}")
        self._require_no_rollout()
        if previous is not self._releases.previous:
            raise ConfigError("another release has just taken over; see `rollcluster status`")
        log.info("rollback requested, to %s", earlier.identity)
        self._releases.returning_to = earlier
        return self._request("rollback")

    def begin_restart(self) -> RolloutRecord:
        self._require_no_rollout()
        record = self._history.add(self._machine.next_generation, "restart")
        self._driver.post(e.RestartBegan())
        self._tell_watchers(record)
        return record

    def abandon_restart(self, record: RolloutRecord, failure: e.Failure) -> None:
        self._conclude(record, failure)
        self._tell_watchers(record)
        self._driver.post(e.RestartAbandoned())

    def reset(self) -> None:
        log.info("reset requested")
        self._driver.post(e.ResetRequested())

    def size(self, pool: str) -> int:
        plan = self._serving_plan()
        if pool not in plan.sizes or Slot(pool, 0).exclusive:
            raise ConfigError(f"there is no pool {pool!r} to scale")
        return self._machine.size(pool, plan)

    def scale(self, pool: str, size: int) -> None:
        least = 1 if pool == WEB else 0
        if not least <= size <= MAX_WORKERS:
            raise ConfigError(
                f"cannot scale to {size}; give a number from {least} to {MAX_WORKERS}"
            )
        log.info("scaling %s from %d to %d workers", pool, self.size(pool), size)
        self._driver.post(e.ScaleRequested(pool, size))

    def services(self) -> dict[str, tuple[Service, int]]:
        """Those of the serving release and of the coming one, with their numbers of workers."""
        machine, found = self._machine, {}
        plans = [machine.rollout.plan if machine.rollout else None, machine.current]
        for release in self._releases:
            plan = next((p for p in plans if p and p.generation == release.generation), None)
            if plan:
                for name, service in release.settings.services.items():
                    found[name] = service, machine.size(SERVICE + name, plan)
        return found

    def switch_service(self, name: str, on: bool) -> None:
        declared = self._releases.settings.services
        if name not in declared:
            remedy = suggest(name, declared) or "declare it, and reload"
            raise ConfigError(f"no service {name!r} is declared; {remedy}")
        self.scale(SERVICE + name, (declared[name].workers or usable_cpus()) if on else 0)

    def signal_processes(self, number: int) -> None:
        """Every template and worker that has its handlers in place."""
        templates = {release.template for release in self._releases.with_templates()}
        for template in filter(None, templates | {self._workers.hooks.lasting}):
            template.send_signal(number)
        for worker in self._workers:
            worker.send_signal(number)

    async def stop(self) -> None:
        self._driver.post(e.StopRequested())
        await self._workers.stop(time.monotonic() + self._releases.settings.graceful_timeout)
        await self._releases.dismiss_all()

    def hurry(self) -> None:
        """Stop, and cut the requests that are running."""
        self._driver.post(e.StopRequested())
        self._workers.hurry()

    def _require_no_rollout(self) -> None:
        self._serving_plan()
        if self._machine.is_busy:
            raise ConfigError(
                "a rollout is in progress; wait for it, or abandon it with `rollcluster reset`"
            )

    def _serving_plan(self) -> e.Plan:
        if self._machine.current is None or self._machine.stopping:
            raise NotRunning("the cluster is starting or stopping; try again when it serves")
        return self._machine.current

    def _request(self, kind: RolloutKind) -> RolloutRecord:
        if self._machine.stopping:
            raise NotRunning("the cluster is stopping")
        generation = self._machine.next_generation
        record = self._history.get(generation) or self._history.add(generation, kind)
        self._driver.post(e.ReloadRequested())
        return record

    # The machine's actions

    def _perform(self, action: e.Action) -> None:
        match action:
            case Order("boot", worker):
                self._workers.boot(worker, self._releases[worker.generation])
            case Order(verb, worker):
                self._workers.order(verb, worker.key)
            case e.Load(generation):
                record, is_new = self._history[generation], not self._releases.is_loading
                self._releases.load(record, self._workers, self._machine.count_overlapping())
                if is_new:
                    self._tell_watchers(record)
            case e.Report(generation, text, done, total):
                self._history[generation].set_progress(done, total)
                self._history[generation].note(text)
            case e.Finish(generation, failure):
                self._finish(self._history[generation], failure)

    def _finish(self, record: RolloutRecord, failure: e.Failure | None) -> None:
        was_running = record.is_running  # one that was only queued has no release
        try:
            if was_running:
                self._workers.dismiss_spares()
            if not failure:
                self._releases.take_over(is_rollback=record.kind == "rollback")
                if record.kind == "start" and self._releases.settings.preload == "auto":
                    spawn(suggest_preload(w.pid for w in self._workers if w.is_web))
            elif was_running:
                self._releases.refuse()
        finally:
            self._conclude(record, failure)
        if was_running:
            self._tell_watchers(record)

    def _conclude(self, record: RolloutRecord, failure: e.Failure | None) -> None:
        record.finish(failure)
        if record.kind == "start" or self._machine.current is None:
            return
        self._statistics.count("reloads_failed" if failure else "reloads_complete")
        if failure is None:
            status = record.describe()
            outcome = f"generation {status.generation} in {status.seconds:.2f}s"
            log.info("%s complete: %s, from %s", record.kind, outcome, status.release)
        elif self._machine.stopping:
            log.info("%s failed: %s", record.kind, failure.reason)
        else:
            serving = {w.state.generation for w in self._workers if w.state.phase is Phase.SERVING}
            still = f"still serving generation {' and '.join(map(str, sorted(serving))) or 'none'}"
            log.error("%s failed: %s; %s%s", record.kind, failure.reason, still, failure.below)

    def _tell_watchers(self, record: RolloutRecord) -> None:
        for callback in self._watchers:
            callback(record)
