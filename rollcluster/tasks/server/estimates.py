"""Learns how fast each worker is and how costly each task is, from execution times.

The model is `seconds = unit * resource / performance`, for one piece. Each measurement moves the
task's resource index and the worker's performance index a step towards explaining it.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

_MAX_SURPRISE = 8
_RESOURCE_STEP = 0.2
_PERFORMANCE_STEP = 0.5
_TRUSTED_SECONDS = 0.01  # shorter runs mostly measure the scheduler


@dataclass
class Index:
    given: float | None = None
    enforced: bool = False
    measured: bool = False

    def __post_init__(self) -> None:
        self.value = self.given or 1.0

    def or_new(self, given: float | None, enforced: bool) -> "Index":
        """What was learnt lasts across a reload, unless the setting has changed."""
        return self if (given, enforced) == (self.given, self.enforced) else Index(given, enforced)


class Estimates:
    def __init__(self) -> None:
        self.unit = 0.0  # until the first measurement

    def learn(self, resource: Index, performance: Index, seconds: float, pieces: int) -> None:
        each = max(seconds, 1e-7) / pieces
        if not self.unit:
            self.unit = each * performance.value / resource.value
        surprise = each * performance.value / (self.unit * resource.value)
        if not resource.measured and not resource.enforced and resource.given is None:
            resource.value *= surprise
        else:
            surprise = min(max(surprise, 1 / _MAX_SURPRISE), _MAX_SURPRISE)
            if resource.enforced:
                self.unit *= surprise**_RESOURCE_STEP
            else:
                resource.value *= surprise**_RESOURCE_STEP
            if not performance.enforced:
                trust = min(max(seconds / _TRUSTED_SECONDS, 0.05), 1)
                performance.value /= surprise ** (_PERFORMANCE_STEP * trust)
        resource.measured = True

    def recentre(self, resources: Collection[Index], performances: Collection[Index]) -> None:
        """Only ratios can be learnt, so hold the estimates' average where it began."""
        for indices, power in (resources, 1), (performances, -1):
            if indices and not any(index.enforced for index in indices):
                drift = math.prod((i.value / (i.given or 1)) ** (1 / len(indices)) for i in indices)
                self.unit *= drift**power
                for index in indices:
                    index.value /= drift
