"""Judges whether this host is well, by what serves now and not by what was asked for."""

import time
from collections.abc import Iterator, Sequence

from rollcluster.common.activity import Activity
from rollcluster.control.model import Cause, Crash, HostHealth, Incident, PoolStatus, State
from rollcluster.master.processes.supervisor import Supervisor
from rollcluster.master.processes.worker import WorkerProcess
from rollcluster.master.rollout.slots import Phase, Slot
from rollcluster.wire.messages import WEB

NOTABLE = 5.0  # seconds after which a start, a silence or a full set of threads is a problem
SLOW_QUEUE = 1.0
_ONE_EVENT = 2.0  # crashes or timeouts this close together, as in an OOM kill, are no problem yet


class Health:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._machine = supervisor.machine
        self._releases = supervisor.releases
        self._workers = supervisor.workers
        self._monitor = supervisor.monitor
        self._statistics = supervisor.statistics
        self._shutdown = supervisor.shutdown
        self._load_judged = 0
        self.start_failure: str | None = None  # after a restart that could adopt no worker

    def tick(self) -> None:
        """Counts the seconds of overload."""
        if int(now := time.time()) != self._load_judged:
            self._load_judged = int(now)
            if (current := self._releases.current) and (overload := self._overload()):
                cause = Cause(text=overload, release=current.identity, latest=now)
                self._statistics.incidents.add("overload", cause)

    @property
    def is_ready(self) -> bool:
        """A busy worker still serves, so that a load balancer does not drop a host for its load."""
        if self._shutdown.is_requested:
            return False
        paused = [w for w in self._workers if w.is_web and w.state.serving_since is not None]
        if paused and self._machine.is_pausing:  # requests may wait, but none fails
            return True
        return any(not self._is_frozen(worker) for worker in self._front_line())

    def summary(self, further_problems: Sequence[str] = ()) -> HostHealth:
        problems = () if self._machine.stopping else (*self._problems(), *further_problems)
        current, serving = self._releases.current, self._releases.serving
        return HostHealth(
            state=self._state(problems),
            problems=problems,
            release=current.identity if current else None,
            code=serving.code if serving else None,
            last_change=self._releases.last_change(),
            incidents=tuple(self._statistics.incidents.all),
        )

    def notices(self) -> Iterator[str]:
        if left := self._shutdown.delay_left:
            yield f"it stops in {left:.0f}s, and serves until then with /ready failing"
        ongoing = self._statistics.incidents.ongoing()
        yield from (_in_words(incident) for incident in ongoing if not _is_problem(incident))

    def strength(self) -> dict[str, PoolStatus]:
        machine = self._machine
        plan = machine.current or (machine.rollout.plan if machine.rollout else None)
        if plan is None:
            return {}
        filled = {worker.state.slot for worker in self._serving() if not self._is_stuck(worker)}
        pools = {}
        for pool in plan.sizes:
            slots = [Slot(pool, number) for number in range(machine.size(pool, plan))]
            empty = [slot for slot in slots if slot not in filled]
            pools[pool] = PoolStatus(
                wanted=len(slots),
                serving=len(slots) - len(empty),
                cause=self._why_empty(empty[0]) if empty and not machine.stopping else None,
                is_failing=any(map(self._crash_loop, empty)),
            )
        return pools

    def _state(self, problems: Sequence[str]) -> State:
        machine, release = self._machine, self._releases.current
        if self._shutdown.is_requested:
            return "stopping"
        # To the new master, the rest of a restart is a rollout like any other.
        record = self._supervisor.history[machine.rollout.generation] if machine.rollout else None
        is_restarting = machine.restarting or (record and record.kind == "restart")
        if release is None:
            return "down" if self.start_failure else "restarting" if is_restarting else "starting"
        is_wanted = bool(machine.goal()) and not machine.is_pausing
        if problems and is_wanted and all(map(self._is_stuck, self._front_line())):
            return "down"
        if problems:
            return "degraded"
        if is_restarting:
            return "restarting"
        return "reloading" if machine.rollout or machine.queued else "serving"

    def _problems(self) -> Iterator[str]:
        if self.start_failure and self._releases.current is None:
            yield f"no release has started since the restart: {self.start_failure}"
        loops = [loop for slot in self._machine.goal() if (loop := self._crash_loop(slot))]
        for name, pool in self.strength().items():
            if pool.cause and self._is_overdue(name):
                short = f"{name} has {pool.serving} of {pool.wanted} workers serving"
                yield short if pool.cause in loops else f"{short}: {pool.cause}"
        yield from loops
        for incident in self._statistics.incidents.ongoing():
            if _is_problem(incident) and not (loops and incident.kind == "crashes"):
                yield _in_words(incident)

    def _is_overdue(self, pool: str) -> bool:
        """Whether its empty slots are more than a scale-up or a singleton's turn in progress."""
        by_slot: dict[Slot, list[WorkerProcess]] = {
            slot: [] for slot in self._machine.goal() if slot.pool == pool
        }
        for worker in self._workers:
            by_slot.get(worker.state.slot, []).append(worker)
        for slot, workers in by_slot.items():
            serving = [w for w in workers if w.state.phase in (Phase.SERVING, Phase.PARKED)]
            booting = [w for w in workers if w.state.phase is Phase.BOOTING]
            if serving:
                is_late = all(map(self._is_stuck, serving))
            else:
                has_crashed = slot in self._machine.slots.backoffs
                is_late = has_crashed or any(_age(w.created) > NOTABLE for w in booting)
            if is_late:
                return True
        return False

    def _why_empty(self, slot: Slot) -> str:
        if loop := self._crash_loop(slot):
            return loop
        phases = {w.state.phase: w for w in self._workers if w.state.slot == slot}
        if stuck := phases.get(Phase.SERVING):
            how = "frozen" if self._is_frozen(stuck) else "blocked"
            return f"{slot} has been {how} for {self._monitor.silence(stuck):.0f}s"
        crash = self._last_crash(slot) if slot in self._machine.slots.backoffs else None
        after = f", after a crash: {crash.reason}" if crash else ""
        if booting := phases.get(Phase.BOOTING):
            what = "been starting" if booting.pid else "waited for its template"
            return f"{slot} has {what} for {_age(booting.created):.0f}s{after}"
        return f"{slot} is between two workers{after}"

    def _crash_loop(self, slot: Slot) -> str | None:
        backoff = self._machine.slots.backoffs.get(slot)
        if backoff is None or not backoff.is_crash_loop:
            return None
        wait = backoff.until - time.monotonic()
        retry = f", next try in {wait:.1f}s" if wait > 0 else ""
        cause = f": {crash.reason}" if (crash := self._last_crash(slot)) else ""
        return f"{slot} is in a crash loop ({backoff.failures} in a row{retry}){cause}"

    def _last_crash(self, slot: Slot) -> Crash | None:
        crashes = reversed(self._statistics.crashes)
        return next((crash for crash in crashes if crash.worker == str(slot)), None)

    def _overload(self) -> str | None:
        activities = [worker.activity() for worker in self._serving() if worker.is_web]
        is_full = bool(activities) and all(map(_has_all_threads_held, activities))
        is_queuing = any(activity.queued for activity in activities)
        if is_full and (is_queuing or self._supervisor.resources.backlog()):
            return f"every thread has been busy for over {NOTABLE:g}s, and requests wait"
        slowest = self._statistics.queue_wait.p90
        if slowest and slowest > SLOW_QUEUE:
            return f"one request in ten waits over {SLOW_QUEUE:g}s for a thread"
        return None

    def _serving(self) -> list[WorkerProcess]:
        if self._machine.stopping:
            return []
        return [w for w in self._workers if w.state.phase is Phase.SERVING and not w.is_gone]

    def _front_line(self) -> list[WorkerProcess]:
        """The web workers that serve or, in a cluster that has none, all that do."""
        has_web = any(slot.pool == WEB for slot in self._machine.goal())
        return [worker for worker in self._serving() if worker.is_web or not has_web]

    def _is_stuck(self, worker: WorkerProcess) -> bool:
        """Only web workers must report: a task may hold the GIL for as long as it takes."""
        is_silent = self._monitor.silence(worker) > NOTABLE
        return (is_silent and worker.is_web) or self._is_frozen(worker)

    def _is_frozen(self, worker: WorkerProcess) -> bool:
        is_silent = self._monitor.silence(worker) > 1
        return is_silent and worker.usage is not None and worker.usage.is_frozen


def _has_all_threads_held(activity: Activity) -> bool:
    held = [request for request in activity.running if _age(request.began) > NOTABLE]
    return 0 < activity.threads <= len(held)


def _is_problem(incident: Incident) -> bool:
    is_lasting = incident.latest - incident.start > _ONE_EVENT
    return is_lasting or incident.kind in ("errors", "overload")


def _in_words(incident: Incident) -> str:
    when = _ago(incident.start)
    if _is_problem(incident):
        has_paused = time.time() - incident.latest > NOTABLE
        when = f"since {when}" + (f", the last {_ago(incident.latest)}" if has_paused else "")
    text = f"{incident.summary}, {when}"
    if cause := max(incident.causes, key=lambda cause: cause.count, default=None):
        worker = f"{cause.worker}: " if incident.count == 1 and cause.worker else ""
        text += f" ({'mostly ' if cause.count < incident.count else ''}{worker}{cause.text})"
    return text


def _age(moment: float) -> float:
    return time.monotonic() - moment


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    return f"{seconds:.0f}s ago" if seconds < 120 else f"{seconds / 60:.0f} minutes ago"
