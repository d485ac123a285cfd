"""The rollout machine. It is told what has happened, and `step` says what to do. No I/O, no clock.

A rollout only moves the goal, one slot at a time, and the slot table follows it. Taking the goal
back is all that a failed rollout needs. Late and repeated news names a worker or a generation that
is of no further interest, and so changes nothing.

    LOADING -> REPLACING -> COMMITTING -> done
       |           |
       +-----------+-> ROLLING_BACK -> failed
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from rollcluster.master.rollout.actions import Action, Finish, Load, Plan, Report
from rollcluster.master.rollout.canary import Tally, verdict
from rollcluster.master.rollout.slots import Course, Order, Phase, Slot, SlotTable, WorkerState
from rollcluster.wire.messages import WEB, Failure

FIRST_WEB_SLOT = Slot(WEB, 0)
EXIT_PATIENCE = 5.0  # for a predecessor to free its memory; one with a stream takes longer


class Stage(Enum):
    LOADING = auto()
    REPLACING = auto()
    COMMITTING = auto()
    ROLLING_BACK = auto()


@dataclass
class Rollout:
    generation: int
    stage: Stage = Stage.LOADING
    plan: Plan | None = None
    is_load_due: bool = True
    vacated: Slot | None = None  # its worker has stopped before the import
    reached: list[Slot] = field(default_factory=list)
    finished: int = 0  # how many of `reached` are filled
    rest_until: float = 0
    exit_due: float = 0
    is_watching_canary: bool = False
    old_before: Tally = field(default_factory=Tally)
    old_at_canary: dict[WorkerState, Tally] = field(default_factory=dict)
    failure: Failure | None = None


class Machine:
    def __init__(
        self, first_generation: int = 1, scaled: Mapping[str, tuple[int, int]] | None = None
    ) -> None:
        self.slots = SlotTable()
        self.current: Plan | None = None
        self.rollout: Rollout | None = None
        self.queued: int | None = None
        self.stopping = False
        self.restarting = False
        # By pool: the configured size, and the size that overrides it until a release changes it.
        self.scaled = dict(scaled or {})
        self._withheld: set[str] = set()
        self._is_pinned = False
        self._first_generation = first_generation
        self._generations = first_generation - 1
        self._actions: list[Action] = []

    @property
    def next_generation(self) -> int:
        """The rollout that would cover a reload requested now."""
        return self.queued or self._generations + 1

    @property
    def is_busy(self) -> bool:
        return self.rollout is not None or self.queued is not None or self.restarting

    @property
    def is_pausing(self) -> bool:
        """Whether a restart may be keeping the web workers from accepting."""
        return WEB in self._withheld

    # What has happened

    def request_reload(self) -> None:
        if not self.stopping:
            self.queued = self._generations = self.next_generation

    def reset(self) -> None:
        self.slots.backoffs.clear()
        if self.current:
            self._abandon(Failure("it was abandoned by a reset"))

    def stop(self) -> None:
        self.stopping = True
        self._abandon(Failure("the cluster is stopping", exit_code=0))
        if self.rollout:
            self._finish(self.rollout)

    def scale(self, pool: str, size: int) -> None:
        if self.current and pool in self.current.sizes:
            self.scaled[pool] = self.current.sizes[pool], size

    def begin_restart(self) -> None:
        """It takes the next generation's number. No rollout starts until it is abandoned."""
        self.restarting = True
        self._generations += 1

    def withhold(self, pools: Iterable[str]) -> None:
        """For a restart: these are to have no workers."""
        self._withheld.update(pools)
        self._actions += self.slots.empty(self._withheld)

    def pin_workers(self) -> None:
        """For a restart: none is to start or leave, as the next master takes them as they are."""
        self._is_pinned = True

    def abandon_restart(self) -> None:
        self.restarting, self._is_pinned, self._withheld = False, False, set()

    def adopt(self, plan: Plan, workers: Iterable[WorkerState]) -> None:
        """The master that this one replaces has left it a release, with workers."""
        self.current, self.slots.workers = plan, list(workers)

    def loaded(self, generation: int, outcome: Plan | Failure) -> None:
        """The answer to `Load`."""
        rollout = self.rollout
        if not rollout or rollout.generation != generation:
            return
        if rollout.stage is not Stage.LOADING or rollout.is_load_due:
            return
        if isinstance(outcome, Plan):
            rollout.plan, rollout.stage = outcome, Stage.REPLACING
            rollout.old_before = Tally.total(self._answers_of(self.current).values())
        elif rollout.vacated is None and self._may_conflict(outcome):
            self._vacate(rollout)
        else:
            self._fail(outcome)

    def reached_limit(self, worker: WorkerState) -> None:
        self._actions += self.slots.reached_limit(worker, self._course())

    def exited(self, worker: WorkerState, failure: Failure, now: float) -> None:
        has_crashed = self.slots.exited(worker, failure.cause, now)
        if has_crashed and self.rollout and worker.generation == self.rollout.generation:
            self._fail(failure)

    # What follows from it

    def step(self, now: float) -> list[Action]:
        while not self.stopping and not self._is_pinned:
            orders = self.slots.reconcile(self.goal(), self._course(), now)
            self._actions += orders
            self._report_boots(orders)
            if not self._advance(now):
                break
        actions, self._actions = self._actions, []
        return actions

    def goal(self) -> dict[Slot, int]:
        goal = {}
        if self.current:
            slots = [s for s in self._slots_of(self.current) if s.pool not in self._withheld]
            goal = dict.fromkeys(slots, self.current.generation)
        rollout = self.rollout
        if rollout and rollout.vacated and rollout.stage in (Stage.LOADING, Stage.REPLACING):
            goal.pop(rollout.vacated, None)
        if rollout and rollout.stage is Stage.REPLACING:
            wanted = set(self._slots_of(rollout.plan))
            goal |= {slot: rollout.generation for slot in rollout.reached if slot in wanted}
        return goal

    def count_overlapping(self) -> int:
        """How many slots can have their successor's import done while their worker serves."""
        generation, course = self.next_generation, self._course()
        return sum(
            slot.exclusive or not self.slots.stops_first(slot, generation, course)
            for slot in self.goal()
        )

    def size(self, pool: str, plan: Plan) -> int:
        configured, scaled = self.scaled.get(pool, (None, 0))
        return scaled if configured == plan.sizes[pool] else plan.sizes[pool]

    def _slots_of(self, plan: Plan | None) -> list[Slot]:
        if plan is None:
            return []
        return [
            Slot(pool, number) for pool in plan.sizes for number in range(self.size(pool, plan))
        ]

    def _course(self) -> Course:
        rollout, current = self.rollout, self.current
        stop_first = current is not None and current.stop_first
        if not (current and rollout and rollout.plan and rollout.stage is Stage.REPLACING):
            return Course(stop_first=stop_first)
        plan, ahead = rollout.plan, []
        if plan.together and rollout.reached and not _is_at_canary(rollout, plan):
            pool = rollout.reached[-1].pool
            ahead = [s for s in self._slots_of(plan) if s.pool == pool and s not in rollout.reached]
        return Course(
            ahead=dict.fromkeys(ahead, plan.generation),
            parking=current.generation if plan.together else None,
            stop_first=stop_first or plan.stop_first,
        )

    def _may_conflict(self, failure: Failure) -> bool:
        serving = self.slots.serving(FIRST_WEB_SLOT)
        return serving is not None and self.slots.may_conflict(
            FIRST_WEB_SLOT, len(serving.holds), failure.cause
        )

    def _vacate(self, rollout: Rollout) -> None:
        rollout.vacated, rollout.is_load_due = FIRST_WEB_SLOT, True
        self._actions += self.slots.vacate(FIRST_WEB_SLOT, rollout.generation)
        self._report(rollout, f"stopping {FIRST_WEB_SLOT} before its successor starts")

    def _abandon(self, failure: Failure) -> None:
        self._fail(failure)
        if self.queued:
            self._actions.append(Finish(self.queued, failure))
            self.queued = None

    def _fail(self, failure: Failure) -> None:
        rollout = self.rollout
        if rollout and rollout.stage in (Stage.LOADING, Stage.REPLACING):
            rollout.stage, rollout.failure = Stage.ROLLING_BACK, failure
            if rollout.finished and self.current:
                self._report(rollout, f"rolling back to generation {self.current.generation}")

    def _advance(self, now: float) -> bool:
        """Take the next step that is due, and say whether there was one."""
        rollout = self.rollout
        if rollout is None:
            if self.queued is None or self.restarting:
                return False
            # A restart's rollout cannot wait, or it would absorb the reload that is to follow it.
            if self.queued != self._first_generation and self.slots.is_crowded(self.goal()):
                return False
            self.rollout, self.queued = Rollout(self.queued), None
            if self.current and self.current.stop_first:
                self._vacate(self.rollout)
            return True
        if rollout.stage is Stage.LOADING:
            return self._load(rollout)
        if rollout.stage is Stage.REPLACING and rollout.plan:
            return self._replace(rollout, rollout.plan, now)
        if any(map(self._holds_up, self.slots.workers)) or self._is_refilling(rollout):
            return False
        self._finish(rollout)
        return True

    def _load(self, rollout: Rollout) -> bool:
        leaving = self.slots.of(rollout.vacated) if rollout.vacated else []
        if not rollout.is_load_due or any(worker.is_awaited for worker in leaving):
            return False
        rollout.is_load_due = False
        self._actions.append(Load(rollout.generation))
        return True

    def _is_refilling(self, rollout: Rollout) -> bool:
        """Whether the old release is still on its way back into a slot that it had left."""
        left = {rollout.vacated, *rollout.reached} if rollout.failure else set()
        return any(
            not self.slots.serving(slot) and slot not in self.slots.backoffs
            for slot in self.goal().keys() & left
        )

    def _holds_up(self, worker: WorkerState) -> bool:
        """Whether a commit or a rollback still waits for this worker to stop accepting."""
        if not worker.accepting or (self.current and worker.generation == self.current.generation):
            return False
        # If the old release cannot come back, the new worker is better than none.
        return worker.phase is not Phase.SERVING or worker.slot not in self.slots.backoffs

    def _replace(self, rollout: Rollout, plan: Plan, now: float) -> bool:
        slots = self._slots_of(plan)
        if rollout.is_watching_canary and (reason := self._judge(rollout)):
            self._fail(Failure(reason))
            return True
        pending = [slot for slot in rollout.reached[rollout.finished :] if slot in slots]
        if not all(self.slots.is_filled(slot, plan.generation) for slot in pending):
            return False
        remaining = [slot for slot in slots if slot not in rollout.reached]
        if rollout.finished < len(rollout.reached):
            rollout.finished = len(rollout.reached)
            if self.current:
                self._rest_after(rollout, plan, bool(remaining), now)
            return True
        if now < rollout.rest_until or (remaining and self._waits_for_memory(rollout, now)):
            return False
        rollout.is_watching_canary = False
        if remaining:
            # At first start nothing serves yet, so there is no reason to go one by one.
            rollout.reached += [self._next_slot(remaining, plan)] if self.current else remaining
        else:
            self.current, rollout.stage = plan, Stage.COMMITTING
            self.scaled = {
                pool: (configured, size)
                for pool, (configured, size) in self.scaled.items()
                if plan.sizes.get(pool) == configured
            }
        return True

    def _next_slot(self, remaining: list[Slot], plan: Plan) -> Slot:
        """Pool by pool. A holder comes last, so that its successor is alone to take what it had."""
        course = self._course()
        return min(
            (slot for slot in remaining if slot.pool == remaining[0].pool),
            key=lambda slot: self.slots.stops_first(slot, plan.generation, course),
        )

    def _waits_for_memory(self, rollout: Rollout, now: float) -> bool:
        last = self.slots.of(rollout.reached[-1]) if now < rollout.exit_due else []
        return any(worker.phase is Phase.DRAINING for worker in last)

    def _rest_after(self, rollout: Rollout, plan: Plan, more: bool, now: float) -> None:
        slot = rollout.reached[-1]
        self._report(rollout, f"{slot} runs generation {plan.generation}")
        rollout.rest_until = now + plan.pause if more else now
        rollout.exit_due = now if plan.together else now + EXIT_PATIENCE
        if _is_at_canary(rollout, plan):
            rollout.is_watching_canary = True
            rollout.rest_until = max(rollout.rest_until, now + plan.canary)
            rollout.old_at_canary = self._answers_of(self.current)
            self._report(rollout, f"watching the canary for {plan.canary:g}s")

    def _judge(self, rollout: Rollout) -> str | None:
        meanwhile = Tally.total(
            answered.since(rollout.old_at_canary.get(worker, Tally()))
            for worker, answered in self._answers_of(self.current).items()
        )
        new = Tally.total(self._answers_of(rollout.plan).values())
        return verdict(new, meanwhile, rollout.old_before)

    def _answers_of(self, plan: Plan | None) -> dict[WorkerState, Tally]:
        """Those of each of its web workers."""
        return {
            worker: worker.answered
            for worker in self.slots.workers
            if plan and worker.slot.pool == WEB and worker.generation == plan.generation
        }

    def _report_boots(self, orders: list[Order]) -> None:
        if (rollout := self.rollout) and self.current:
            new = [w for verb, w in orders if verb == "boot" and w.generation == rollout.generation]
            if new:
                self._report(rollout, f"starting {', '.join(str(w.slot) for w in new)}")

    def _report(self, rollout: Rollout, text: str) -> None:
        total = len(self._slots_of(rollout.plan))
        self._actions.append(Report(rollout.generation, text, rollout.finished, total))

    def _finish(self, rollout: Rollout) -> None:
        self.rollout = None
        self._actions.append(Finish(rollout.generation, rollout.failure))


def _is_at_canary(rollout: Rollout, plan: Plan) -> bool:
    """Whether the last slot that it has reached is its first web slot, and that is watched."""
    web = [slot for slot in rollout.reached if slot.pool == WEB]
    return bool(plan.canary and web) and web == rollout.reached[-1:]
