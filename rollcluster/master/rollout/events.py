"""What the rollout machine hears (facts) and what it asks for (orders)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollcluster.master.rollout.slots import Order, WorkerState
from rollcluster.wire.messages import Cause


@dataclass(frozen=True)
class Plan:
    """What a release wants to run. `sizes` is in the order of rolling."""

    generation: int
    sizes: Mapping[str, int]
    pause: float = 0
    canary: float = 0
    stop_first: bool = False
    together: bool = True  # memory holds a second set of workers, so successors start at once


@dataclass(frozen=True)
class Failure:
    reason: str
    traceback: str = ""
    exit_code: int = 3
    cause: Cause = "unknown"

    @property
    def below(self) -> str:
        """The traceback, for the end of a log message."""
        return f"\n{self.traceback}" if self.traceback else ""


@dataclass(frozen=True)
class ReloadRequested:
    pass


@dataclass(frozen=True)
class ResetRequested:
    pass


@dataclass(frozen=True)
class StopRequested:
    pass


@dataclass(frozen=True)
class ScaleRequested:
    pool: str
    size: int


@dataclass(frozen=True)
class RestartBegan:
    """It takes the next generation's number. No rollout starts until it is abandoned."""


@dataclass(frozen=True)
class PoolsWithheld:
    """For a restart: these are to have no workers."""

    pools: frozenset[str]


@dataclass(frozen=True)
class WorkersPinned:
    """For a restart: no worker is to start or leave, as the next master takes them as they are."""


@dataclass(frozen=True)
class RestartAbandoned:
    pass


@dataclass(frozen=True)
class Adopted:
    """The master that this one replaces has left it a release, with workers."""

    plan: Plan
    workers: Sequence[WorkerState]
    last_key: int


@dataclass(frozen=True)
class Loaded:
    plan: Plan


@dataclass(frozen=True)
class LoadFailed:
    generation: int
    failure: Failure


@dataclass(frozen=True)
class WorkerHolds:
    key: int
    holds: tuple[str, ...]


@dataclass(frozen=True)
class WorkerReady:
    key: int


@dataclass(frozen=True)
class WorkerWithdrew:
    key: int


@dataclass(frozen=True)
class RecycleRequested:
    key: int
    is_near_limit: bool = False


@dataclass(frozen=True)
class WorkerReachedLimit:
    key: int


@dataclass(frozen=True)
class WorkerAnswered:
    """Its totals so far."""

    key: int
    requests: int
    errors: int


@dataclass(frozen=True)
class WorkerExited:
    key: int
    failure: Failure


@dataclass(frozen=True)
class TimePassed:
    pass


Event = (
    ReloadRequested
    | ResetRequested
    | StopRequested
    | ScaleRequested
    | RestartBegan
    | PoolsWithheld
    | WorkersPinned
    | RestartAbandoned
    | Adopted
    | Loaded
    | LoadFailed
    | WorkerHolds
    | WorkerReachedLimit
    | WorkerReady
    | WorkerWithdrew
    | RecycleRequested
    | WorkerAnswered
    | WorkerExited
    | TimePassed
)


@dataclass(frozen=True)
class Load:
    """It comes a second time if the first import failed beside a worker that has now stopped."""

    generation: int


@dataclass(frozen=True)
class Report:
    """Tell whoever follows the rollout how far it is."""

    generation: int
    text: str
    done: int
    total: int


@dataclass(frozen=True)
class Finish:
    generation: int
    failure: Failure | None


Action = Order | Load | Report | Finish
