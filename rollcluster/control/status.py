"""Takes the snapshot, from all the master's parts."""

import asyncio
import os
import re
import time
from typing import TYPE_CHECKING, NamedTuple

from rollcluster.cache.server.server import CacheServer
from rollcluster.control.health import Health, running_requests
from rollcluster.control.snapshot import (
    DiskState,
    Identity,
    Snapshot,
    State,
    TemplateStatus,
    WorkerStatus,
)
from rollcluster.master import versions
from rollcluster.master.directory import Directory
from rollcluster.master.history import History
from rollcluster.master.identity import identify
from rollcluster.master.ipc import address_of
from rollcluster.master.processes.monitor import Monitor
from rollcluster.master.processes.recycling import Recycler
from rollcluster.master.processes.release import Release
from rollcluster.master.processes.releases import Releases
from rollcluster.master.processes.usage import private_memory
from rollcluster.master.processes.worker import WorkerProcess
from rollcluster.master.processes.workers import Workers
from rollcluster.master.resources import Resources
from rollcluster.master.rollout.machine import Machine
from rollcluster.master.rollout.slots import Phase
from rollcluster.master.statistics import Statistics
from rollcluster.tasks.server.broker import Broker
from rollcluster.wire.template import Launch

if TYPE_CHECKING:
    from rollcluster.fleet.member import FleetMember as Fleet

_FIXED_SETTING = re.compile(r"(\w+) cannot change while the cluster runs; restart")


class DiskReading(NamedTuple):
    release: Release | None  # that it was compared with
    ahead: Identity | None
    is_previous: bool
    installed_version: str


class StatusReader:
    def __init__(
        self,
        *,
        resources: Resources,
        machine: Machine,
        releases: Releases,
        workers: Workers,
        monitor: Monitor,
        recycler: Recycler,
        history: History,
        statistics: Statistics,
        health: Health,
        cache: CacheServer,
        broker: Broker,
        directory: Directory,
        fleet: "Fleet | None",
    ) -> None:
        self._resources = resources
        self._machine = machine
        self._releases = releases
        self._workers = workers
        self._monitor = monitor
        self._recycler = recycler
        self._history = history
        self._statistics = statistics
        self._health = health
        self._cache = cache
        self._broker = broker
        self._directory = directory
        self._fleet = fleet

    async def snapshot(self, *, with_memory: bool = True) -> Snapshot:
        """What is slow to read comes first, so that all the rest is of one moment."""
        resources, launch = self._resources, self._resources.launch
        pids = [worker.pid for worker in self._workers] if with_memory else []
        previous = self._releases.previous.release if self._releases.previous else None
        sizes, disk, rollback = await asyncio.gather(
            private_memory(pids),
            asyncio.to_thread(_read_disk, launch, self._releases.current, previous),
            self._releases.rollback_status(),
        )
        memory = dict(zip(pids, sizes, strict=True))
        plan, strength = self._machine.current, self._health.strength()
        fleet = self._fleet.describe() if self._fleet else None
        health = self._health.summary(
            [f"shared writes fail: {fleet.problem}"] if fleet and fleet.problem else []
        )
        # During a rollout the disk is meant to be ahead.
        is_settled = disk.release is self._releases.current and not self._machine.is_busy
        ahead = disk.ahead if is_settled else None
        disk_state = self._disk_state(disk)
        installed = disk.installed_version if disk.installed_version != versions.RUNNING else None
        latency, queue_wait = self._statistics.timings(self._workers.histograms())
        return Snapshot(
            time=time.time(),
            name=resources.registration.name,
            pid=os.getpid(),
            started=launch.started_ns / 1e9,
            uptime=round(time.time() - launch.started_ns / 1e9, 1),
            directory=launch.directory,
            listening=tuple(resources.urls),
            admin=resources.admin_url,
            address=address_of(resources.ipc_listener),
            log_index=resources.log_index,
            state=self._with_restart(health.state),
            ready=self._health.is_ready,
            at_strength=plan is not None and all(p.serving >= p.wanted for p in strength.values()),
            problems=health.problems,
            notices=self._notices(ahead, disk_state, installed),
            incidents=health.incidents,
            crashes=tuple(self._statistics.crashes),
            generation=plan.generation if plan else None,
            release=health.release,
            on_disk=ahead,
            on_disk_is=disk_state,
            awaiting_restart=self._awaiting_restart(),
            rollback=rollback,
            rollouts=self._history.describe(),
            version=versions.RUNNING,
            installed_version=installed,
            strength=strength,
            templates=tuple(
                TemplateStatus(generation=release.generation, pid=release.template.pid)
                for release in self._releases.with_templates()
                if release.template
            ),
            workers=tuple(self._worker(w, memory.get(w.pid, 0)) for w in self._workers.in_order()),
            services=self._broker.describe(),
            totals=self._statistics.totals,
            backlog=self._health.backlog(),
            latency=latency,
            queue_wait=queue_wait,
            cache=self._cache.stats(),
            nodes=self._directory.nodes,
            fleet=fleet,
        )

    def _with_restart(self, state: State) -> State:
        """To the new master, the rest of a restart is a rollout like any other."""
        rollout = self._machine.rollout
        is_restart = rollout is not None and self._history[rollout.generation].kind == "restart"
        return "restarting" if is_restart and state in ("starting", "reloading") else state

    def _disk_state(self, disk: DiskReading) -> DiskState:
        rollouts = self._history.describe()
        if rollouts and rollouts[-1].state == "failed" and rollouts[-1].release == disk.ahead:
            # Files that change in place may have been mended since, under the same name.
            current = self._releases.current
            if current and current.fingerprint.identity != disk.ahead:
                return "refused"
        completed = [rollout.kind for rollout in rollouts if rollout.state == "complete"]
        is_rolled_back = disk.is_previous and completed[-1:] == ["rollback"]
        return "rolled back" if is_rolled_back else "not deployed"

    def _awaiting_restart(self) -> tuple[str, ...]:
        current = self._releases.current
        if not (current and current.imported):
            return ()
        if current.settings.fixed() != self._resources.settings.fixed():
            return ()  # it was loaded before the last restart
        found = map(_FIXED_SETTING.match, current.imported.warnings)
        return tuple(match[1] for match in found if match)

    def _notices(
        self, ahead: Identity | None, disk_state: DiskState, installed: str | None
    ) -> tuple[str, ...]:
        notices = list(self._health.notices())
        if ahead and (current := self._releases.current):
            if disk_state != "not deployed":
                notices.append(
                    f"the disk still has {ahead}, which was {disk_state}; "
                    "replace it before the next reload or start"
                )
            else:
                is_same = ahead == current.fingerprint.identity
                what = f"files in {ahead.directory} have changed" if is_same else f"it has {ahead}"
                notices.append(f"the disk is ahead of what serves: {what}; a reload takes that up")
        if waiting := self._awaiting_restart():
            notices.append(f"the change of {', '.join(waiting)} waits for `rollcluster restart`")
        if self._recycler.waiting:
            notices.append("recycling waits for a reload, so that old code meets no new files")
        if installed:
            notices.append(
                f"the master runs rollcluster {versions.RUNNING}, but {installed} is installed; "
                "`rollcluster restart` takes that up"
            )
        return tuple(notices)

    def _worker(self, worker: WorkerProcess, memory: int) -> WorkerStatus:
        state, report, activity = worker.state, worker.report, worker.activity()
        counts = report.requests, report.errors
        requests, errors = (0, 0) if worker.is_service else counts
        task_calls, task_faults = counts if worker.is_service else (0, 0)
        return WorkerStatus(
            pool=state.slot.pool,
            id=state.slot.number,
            pid=worker.pid,
            state=str(Phase.DRAINING if self._machine.stopping else state.phase),
            accepting=state.accepting,
            generation=state.generation,
            uptime=round(max(time.monotonic() - worker.forked, 0), 1),
            cpu_percent=round(worker.usage.cpu_percent, 1) if worker.usage else 0,
            memory=memory,
            connections=report.connections,
            requests=requests,
            errors=errors,
            task_calls=task_calls,
            task_faults=task_faults,
            silent=round(self._monitor.silence(worker), 1),
            threads=activity.threads,
            busy_threads=activity.busy_threads,
            queued=activity.queued,
            in_flight=len(activity.running),
            running=running_requests(activity),
        )


def _read_disk(launch: Launch, current: Release | None, previous: Release | None) -> DiskReading:
    def is_on_disk(release: Release) -> bool:
        return on_disk == release.fingerprint.identity and release.fingerprint.is_intact()

    on_disk = identify(launch.directory)
    ahead = on_disk if current and not is_on_disk(current) else None
    is_previous = bool(ahead and previous and is_on_disk(previous))
    return DiskReading(current, ahead, is_previous, versions.installed(launch.python))
