"""What the rollout machine is given to carry out, and what it asks for in return."""

from collections.abc import Mapping
from dataclasses import dataclass

from rollcluster.master.rollout.slots import Order
from rollcluster.wire.messages import Failure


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
