"""Reads the status, from all the master's parts."""

import asyncio
import os
import re
import time

from rollcluster.common.activity import Activity
from rollcluster.control.model import (
    ClusterStatus,
    DiskState,
    Identity,
    RequestStatus,
    TemplateStatus,
    WorkerStacks,
    WorkerStatus,
)
from rollcluster.errors import ConfigError
from rollcluster.master import versions
from rollcluster.master.identity import Fingerprint, identify
from rollcluster.master.parts import Master
from rollcluster.master.processes.usage import private_memory
from rollcluster.master.processes.worker import WorkerProcess
from rollcluster.master.rollout.slots import Phase

_FIXED_SETTING = re.compile(r"(\w+) cannot change while the cluster runs; restart")
_REQUESTS_SHOWN = 50


async def read_status(master: Master, *, with_memory: bool = True) -> ClusterStatus:
    """What is slow to read comes first, so that all the rest is of one moment."""
    resources, launch = master.resources, master.resources.launch
    pids = [worker.pid for worker in master.workers] if with_memory else []
    memory = dict(zip(pids, await private_memory(pids), strict=True))
    version_on_disk = await asyncio.to_thread(versions.installed, launch.python)
    rollback = await master.releases.rollback_status()
    ahead, disk_state = await _read_disk(master) or (None, "not deployed")

    installed = version_on_disk if version_on_disk != versions.RUNNING else None
    plan, strength = master.machine.current, master.health.strength()
    fleet = master.fleet.describe() if master.fleet else None
    health = master.health.summary(
        [f"shared writes fail: {fleet.problem}"] if fleet and fleet.problem else []
    )
    return ClusterStatus(
        time=time.time(),
        name=resources.registration.name,
        pid=os.getpid(),
        started=launch.started_ns / 1e9,
        uptime=round(time.time() - launch.started_ns / 1e9, 1),
        directory=launch.directory,
        listening=tuple(resources.urls),
        admin=resources.admin_url,
        address=master.address,
        log_index=resources.log_index,
        state=health.state,
        ready=master.health.is_ready,
        at_strength=plan is not None and all(p.serving >= p.wanted for p in strength.values()),
        problems=health.problems,
        notices=_notices(master, ahead, disk_state, installed),
        incidents=health.incidents,
        crashes=tuple(master.statistics.crashes),
        generation=plan.generation if plan else None,
        release=health.release,
        on_disk=ahead,
        on_disk_is=disk_state,
        awaiting_restart=_awaiting_restart(master),
        rollback=rollback,
        rollouts=master.history.describe(),
        version=versions.RUNNING,
        installed_version=installed,
        strength=strength,
        templates=tuple(
            TemplateStatus(generation=release.generation, pid=release.template.pid)
            for release in master.releases.with_templates()
            if release.template
        ),
        workers=tuple(_worker(master, w, memory.get(w.pid, 0)) for w in master.workers.in_order()),
        services=master.broker.describe(),
        totals=master.statistics.totals,
        backlog=resources.backlog(),
        latency=master.statistics.latency,
        queue_wait=master.statistics.queue_wait,
        cache=master.cache.stats(),
        nodes=master.directory.nodes,
        fleet=fleet,
    )


async def read_stacks(master: Master, wanted: str | None) -> list[WorkerStacks]:
    """Of all workers, or of those with that pid, slot, web slot number or pool."""
    started = [worker for worker in master.workers.in_order() if worker.pid]
    chosen = [worker for worker in started if wanted is None or wanted in _names(worker)]
    if wanted is not None and not chosen:
        known = ", ".join(f"{worker.state.slot} (pid {worker.pid})" for worker in started)
        raise ConfigError(f"there is no worker {wanted!r}; there are: {known or 'none'}")
    return await asyncio.gather(*map(_stacks_of, chosen))


def _names(worker: WorkerProcess) -> list[str]:
    slot = worker.state.slot
    names = [str(worker.pid), str(slot), slot.pool]
    return [*names, str(slot.number)] if worker.is_web else names


async def _stacks_of(worker: WorkerProcess) -> WorkerStacks:
    return WorkerStacks(
        worker=str(worker.state.slot),
        pid=worker.pid or 0,
        generation=worker.state.generation,
        state=worker.state.phase,
        running=_running_requests(worker.activity()),
        stacks=await worker.dump_stacks(),
    )


def _running_requests(activity: Activity) -> tuple[RequestStatus, ...]:
    """The oldest, with streams last, so that those never hide a request that hangs."""
    return tuple(
        RequestStatus(
            method=each.method,
            path=each.path,
            age=round(max(time.monotonic() - each.began, 0), 3),
            is_stream=each.is_stream,
        )
        for each in sorted(activity.running, key=lambda each: each.is_stream)[:_REQUESTS_SHOWN]
    )


async def _read_disk(master: Master) -> tuple[Identity, DiskState] | None:
    """What a reload would bring, and why that does not serve. None if it is what serves."""
    current, previous = master.releases.current, master.releases.previous
    on_disk = await asyncio.to_thread(identify, master.resources.launch.directory)

    async def is_on_disk(release: Fingerprint) -> bool:
        return on_disk == release.identity and await asyncio.to_thread(release.is_intact)

    if current is None or await is_on_disk(current.fingerprint):
        return None
    was_undone = previous and previous.by_rollback and await is_on_disk(previous.record.fingerprint)
    if master.machine.is_busy or current is not master.releases.current:
        return None  # during a rollout the disk is meant to be ahead
    last = master.history.describe()[-1]
    # Files that change in place may have been mended since, under the same name.
    if last.state == "failed" and last.release == on_disk != current.fingerprint.identity:
        return on_disk, "refused"
    return on_disk, "rolled back" if was_undone else "not deployed"


def _awaiting_restart(master: Master) -> tuple[str, ...]:
    current = master.releases.current
    if not (current and current.imported):
        return ()
    if current.settings.fixed() != master.resources.settings.fixed():
        return ()  # it was loaded before the last restart
    found = map(_FIXED_SETTING.match, current.imported.warnings)
    return tuple(match[1] for match in found if match)


def _notices(
    master: Master, ahead: Identity | None, disk_state: DiskState, installed: str | None
) -> tuple[str, ...]:
    notices = list(master.health.notices())
    if ahead and (current := master.releases.current):
        if disk_state != "not deployed":
            notices.append(
                f"the disk still has {ahead}, which was {disk_state}; "
                "replace it before the next reload or start"
            )
        else:
            is_same = ahead == current.fingerprint.identity
            what = f"files in {ahead.directory} have changed" if is_same else f"it has {ahead}"
            notices.append(f"the disk is ahead of what serves: {what}; a reload takes that up")
    if waiting := _awaiting_restart(master):
        notices.append(f"the change of {', '.join(waiting)} waits for `rollcluster restart`")
    if master.supervisor.recycler.waiting:
        notices.append("recycling waits for a reload, so that old code meets no new files")
    if installed:
        notices.append(
            f"the master runs rollcluster {versions.RUNNING}, but {installed} is installed; "
            "`rollcluster restart` takes that up"
        )
    return tuple(notices)


def _worker(master: Master, worker: WorkerProcess, memory: int) -> WorkerStatus:
    state, report, activity = worker.state, worker.report, worker.activity()
    counts = report.requests, report.errors
    requests, errors = (0, 0) if worker.is_service else counts
    task_calls, task_faults = counts if worker.is_service else (0, 0)
    return WorkerStatus(
        pool=state.slot.pool,
        id=state.slot.number,
        pid=worker.pid,
        state=str(Phase.DRAINING if master.machine.stopping else state.phase),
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
        silent=round(master.supervisor.monitor.silence(worker), 1),
        threads=activity.threads,
        busy_threads=activity.busy_threads,
        queued=activity.queued,
        in_flight=len(activity.running),
        running=_running_requests(activity),
    )
