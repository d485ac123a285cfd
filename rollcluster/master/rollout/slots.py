"""Keeps each slot filled with a worker of the generation that it should have. No I/O, no clock.

    BOOTING -> READY -> SERVING -> DRAINING
                          ^  |        ^
                          |  v        |
                         PARKED ------+

A worker leaves SERVING only in the step in which its successor enters it, unless its slot is gone,
it has reached its limit of requests, or it must stop first. Crashes, recycling, scaling, rollouts
and rollbacks are all just differences between the workers and the goal.

A worker stops first if it holds a lock or a port that its successor would need. Among several
workers, that is one that holds more than another. Of a sole worker we learn it by trying: its
successor fails beside it, or comes up with less.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal, NamedTuple

from rollcluster.master.rollout.canary import Tally
from rollcluster.wire.messages import SINGLETON, WEB, Cause

STABLE_AFTER = 5.0  # a worker that dies younger counts towards a crash loop
FREE_RESTARTS = 2
FIRST_DELAY = 0.25
MAX_DELAY = 10.0


class Slot(NamedTuple):
    pool: str
    number: int

    @property
    def exclusive(self) -> bool:
        """Whether a predecessor must be gone before its successor starts."""
        return self.pool.startswith(SINGLETON)

    def __str__(self) -> str:
        return self.pool if self.exclusive else f"{self.pool} {self.number}"


class Phase(StrEnum):
    BOOTING = auto()
    READY = auto()
    SERVING = auto()
    PARKED = auto()
    DRAINING = auto()


@dataclass(eq=False)
class WorkerState:
    """What the slot table knows of one worker."""

    slot: Slot
    generation: int
    phase: Phase = Phase.BOOTING
    accepting: bool = False  # stays true until the worker confirms otherwise
    needs_recycling: bool = False
    is_near_limit: bool = False  # of requests, so its successor cannot wait for a turn
    holds: tuple[str, ...] = ()  # exclusive locks and ports
    must_hold: int | None = None  # as many as the predecessor beside which it began
    is_awaited: bool = False  # its slot stays empty until it has exited
    serving_since: float | None = None
    answered: Tally = field(default_factory=Tally)

    def note_ready(self) -> None:
        if self.phase is Phase.BOOTING:
            self.phase = Phase.READY

    def note_withdrawn(self) -> None:
        if self.phase is not Phase.SERVING:  # or else it has been told to accept again
            self.accepting = False


Verb = Literal["boot", "accept", "park", "drain", "kill"]


class Order(NamedTuple):
    verb: Verb
    worker: WorkerState


@dataclass
class Backoff:
    generation: int
    failures: int = 0
    until: float = 0

    @property
    def is_crash_loop(self) -> bool:
        return self.failures > FREE_RESTARTS


Goal = Mapping[Slot, int]


@dataclass(frozen=True)
class Course:
    """How to move towards the goal."""

    ahead: Goal = field(default_factory=dict)  # successors to start before their turn
    parking: int | None = None  # this generation's workers are kept, idle, for a rollback
    stop_first: bool = False  # the setting


class SlotTable:
    def __init__(self) -> None:
        self.workers: list[WorkerState] = []
        self.backoffs: dict[Slot, Backoff] = {}
        self._contested: dict[Slot, int] = {}  # the generation that cannot start beside another

    def empty(self, pools: Container[str]) -> Iterator[Order]:
        for worker in self.workers:
            if worker.slot.pool in pools and worker.phase is not Phase.DRAINING:
                yield _kill(worker) if worker.phase is Phase.BOOTING else _drain(worker)

    def vacate(self, slot: Slot, generation: int) -> Iterator[Order]:
        """Stop a slot's worker, since that generation cannot even be imported beside it."""
        self._contested[slot] = generation
        if serving := self.serving(slot):
            yield _drain(serving, is_awaited=True)

    def reached_limit(self, worker: WorkerState, course: Course) -> Iterator[Order]:
        if worker in self.workers and worker.phase in (Phase.SERVING, Phase.PARKED):
            is_sole_holder = bool(worker.holds) and self._is_sole(worker.slot)
            is_awaited = is_sole_holder or self.stops_first(worker.slot, worker.generation, course)
            yield _drain(worker, is_awaited=is_awaited)

    def exited(self, worker: WorkerState, cause: Cause, now: float) -> bool:
        """Forget a worker, and say whether that was a crash."""
        if worker not in self.workers:
            return False
        self.workers.remove(worker)
        if worker.phase is Phase.DRAINING:
            return False
        if self.may_have_met_predecessor(worker, cause):
            self._contested[worker.slot] = worker.generation
            return False
        backoff = self.backoffs.get(worker.slot)
        if backoff is None or backoff.generation != worker.generation:
            backoff = self.backoffs[worker.slot] = Backoff(worker.generation)
        backoff.failures += 1
        backoff.until = now + _delay_after(backoff.failures)
        return True

    def may_have_met_predecessor(self, worker: WorkerState, cause: Cause) -> bool:
        """Whether a worker that failed deserves another try, with its slot to itself."""
        return (
            worker.phase is Phase.BOOTING
            and worker.must_hold is not None
            and self.may_conflict(worker.slot, worker.must_hold, cause)
        )

    def may_conflict(self, slot: Slot, holds: int, cause: Cause) -> bool:
        return self._is_sole(slot) and (cause == "address" or (cause == "unknown" and holds > 0))

    def stops_first(self, slot: Slot, generation: int, course: Course) -> bool:
        """Whether a worker of that generation must wait for the slot's present one to exit."""
        if slot.exclusive or (course.stop_first and slot.pool == WEB):
            return True
        if self._contested.get(slot) == generation:
            return True
        serving = self.serving(slot)
        return serving is not None and any(
            len(other.holds) < len(serving.holds) for other in self._siblings(slot)
        )

    def serving(self, slot: Slot) -> WorkerState | None:
        return _first(self.of(slot), Phase.SERVING)

    def of(self, slot: Slot) -> list[WorkerState]:
        return [worker for worker in self.workers if worker.slot == slot]

    def is_filled(self, slot: Slot, generation: int) -> bool:
        accepting = [worker for worker in self.of(slot) if worker.accepting]
        return [(w.phase, w.generation) for w in accepting] == [(Phase.SERVING, generation)]

    def is_crowded(self, goal: Goal) -> bool:
        """Long streams keep old workers alive. Past this many, further replacements wait."""
        draining = [worker for worker in self.workers if worker.phase is Phase.DRAINING]
        return len(draining) > 2 * len(goal)

    def reconcile(self, goal: Goal, course: Course, now: float) -> list[Order]:
        slots: defaultdict[Slot, list[WorkerState]] = defaultdict(list)
        for worker in self.workers:
            slots[worker.slot].append(worker)
        orders: list[Order] = []
        for slot, workers in slots.items():
            orders += self._promote(workers, goal.get(slot), course.parking, now)
            orders += _dismiss(workers, goal.get(slot), course.ahead.get(slot), course.parking)
        replacing = any(self._is_replacing(workers) for workers in slots.values())
        for slot, generation in goal.items():
            workers = slots[slot]
            serving = _first(workers, Phase.SERVING)
            if self._backs_off(slot, generation, serving, now) or _is_coming(workers, generation):
                continue
            if serving is None:
                if not any(worker.is_awaited or slot.exclusive for worker in workers):
                    orders.append(self._boot(slot, generation))
            elif not replacing and (
                serving.generation != generation
                or (serving.needs_recycling and not self.is_crowded(goal))
            ):
                replacing = True
                if self.stops_first(slot, generation, course):
                    orders.append(_drain(serving, is_awaited=True))
                else:
                    orders.append(self._boot(slot, generation))
            elif serving.is_near_limit and not self.stops_first(slot, generation, course):
                orders.append(self._boot(slot, generation))
        for slot, generation in course.ahead.items():
            workers = slots[slot]
            is_blocked = any(worker.is_awaited for worker in workers)
            if not (is_blocked or _is_coming(workers, generation)) and not self.stops_first(
                slot, generation, course
            ):
                orders.append(self._boot(slot, generation))
        return orders

    def _promote(
        self, workers: list[WorkerState], wanted: int | None, parking: int | None, now: float
    ) -> Iterator[Order]:
        """Put a slot's successor in the place of its serving worker."""
        serving = _first(workers, Phase.SERVING)
        for worker in workers:
            is_back = worker.phase is Phase.PARKED and (not serving or serving.generation != wanted)
            if worker.generation != wanted or not (worker.phase is Phase.READY or is_back):
                continue
            due = max(worker.must_hold or 0, len(serving.holds) if serving else 0)
            if len(worker.holds) < due:  # it has lost an election that nobody would then win
                self._contested[worker.slot] = worker.generation
                yield _drain(worker, is_awaited=True)
                continue
            worker.phase, worker.accepting, worker.serving_since = Phase.SERVING, True, now
            worker.must_hold = None
            yield Order("accept", worker)
            if serving and serving.generation == parking != wanted:
                serving.phase = Phase.PARKED
                yield Order("park", serving)
            elif serving:
                yield _drain(serving)
            serving = worker

    @staticmethod
    def _is_replacing(workers: list[WorkerState]) -> bool:
        coming = [w for w in workers if w.accepting or w.phase is Phase.BOOTING]
        is_empty = not any(worker.phase is Phase.SERVING for worker in workers)
        # One that stopped first leaves a gap, and a second gap must wait until that is filled.
        return len(coming) > 1 or (is_empty and any(worker.is_awaited for worker in workers))

    def _siblings(self, slot: Slot) -> list[WorkerState]:
        """Those that serve in its pool's other slots."""
        others = [w for w in self.workers if w.slot.pool == slot.pool and w.slot != slot]
        return [worker for worker in others if worker.phase is Phase.SERVING]

    def _is_sole(self, slot: Slot) -> bool:
        return not self._siblings(slot)

    def _backs_off(
        self, slot: Slot, generation: int, serving: WorkerState | None, now: float
    ) -> bool:
        backoff = self.backoffs.get(slot)
        if backoff is None:
            return False
        if backoff.generation != generation or _has_proved_stable(serving, generation, now):
            del self.backoffs[slot]
            return False
        return now < backoff.until

    def _boot(self, slot: Slot, generation: int) -> Order:
        worker = WorkerState(slot, generation)
        if predecessor := self.serving(slot):
            worker.must_hold = len(predecessor.holds)
        self.workers.append(worker)
        return Order("boot", worker)


def _dismiss(
    workers: list[WorkerState], wanted: int | None, ahead: int | None, parking: int | None
) -> Iterator[Order]:
    """End those of a slot's workers for which there is no further use."""
    for worker in workers:
        is_parked_in_vain = worker.generation != parking or wanted in (None, parking)
        if worker.phase is Phase.BOOTING and worker.generation not in (wanted, ahead):
            yield _kill(worker)
        elif (
            (worker.phase is Phase.READY and worker.generation != ahead)
            or (worker.phase is Phase.PARKED and (is_parked_in_vain or worker.needs_recycling))
            or (worker.phase is Phase.SERVING and wanted is None)
        ):
            yield _drain(worker)


def _is_coming(workers: list[WorkerState], generation: int) -> bool:
    phases = Phase.BOOTING, Phase.READY
    return any(worker.phase in phases and worker.generation == generation for worker in workers)


def _delay_after(failures: int) -> float:
    if failures <= FREE_RESTARTS:
        return 0
    doublings = min(failures - FREE_RESTARTS - 1, 16)
    return min(FIRST_DELAY * 2.0**doublings, MAX_DELAY)


def _has_proved_stable(worker: WorkerState | None, generation: int, now: float) -> bool:
    if worker is None or worker.serving_since is None or worker.needs_recycling:
        return False
    return worker.generation == generation and now - worker.serving_since > STABLE_AFTER


def _first(workers: list[WorkerState], phase: Phase) -> WorkerState | None:
    return next((worker for worker in workers if worker.phase is phase), None)


def _kill(worker: WorkerState) -> Order:
    worker.phase = Phase.DRAINING
    return Order("kill", worker)


def _drain(worker: WorkerState, *, is_awaited: bool = False) -> Order:
    worker.phase, worker.is_awaited = Phase.DRAINING, is_awaited
    return Order("drain", worker)
