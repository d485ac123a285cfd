"""The record of recent rollouts, for status and for those who wait on one."""

import asyncio
import time
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from rollcluster.control.model import Identity, RolloutKind, RolloutState, RolloutStatus
from rollcluster.wire.messages import Failure

KEPT = 20
KEYS_KEPT = 100


class RolloutRecord:
    """A rollout's status, which changes in place, and a way to wait for its steps."""

    def __init__(self, status: RolloutStatus) -> None:
        self.status = status
        self.generation = status.generation
        self.failure = Failure(status.reason, status.traceback or "") if status.reason else None
        self._advanced = asyncio.Event()

    @property
    def kind(self) -> RolloutKind:
        return self.status.kind

    @property
    def is_running(self) -> bool:
        return self.status.state == "running"

    @property
    def is_over(self) -> bool:
        return self.status.state in ("complete", "failed")

    def set_release(self, release: Identity) -> None:
        self.status.release = release

    def set_host(self, name: str, outcome: str) -> None:
        self.status.hosts = (self.status.hosts or {}) | {name: outcome}
        self._advance("running")

    def skip_host(self, name: str) -> None:
        self.status.skipped += (name,)
        self.set_host(name, "skipped, as it is lost")

    def note(self, step: str) -> None:
        self.status.steps += (step,)
        self._advance("running")

    def finish(self, failure: Failure | None) -> None:
        self.failure = failure
        self.status.seconds = round(time.time() - self.status.requested, 3)
        if failure:
            self.status.reason, self.status.traceback = failure.reason, failure.traceback
        self._advance("failed" if failure else "complete")

    async def wait(self, beyond_step: int | None = None) -> None:
        """Each stage of a rollout has a deadline, so this needs none."""
        while not self.is_over and (beyond_step is None or len(self.status.steps) <= beyond_step):
            await self._advanced.wait()

    def _advance(self, state: RolloutState) -> None:
        self.status.state = state
        self._advanced.set()
        self._advanced.clear()


class History:
    def __init__(
        self, earlier: Iterable[RolloutStatus] = (), keys: Mapping[str, int] | None = None
    ) -> None:
        self.keys = dict(keys or {})  # that callers gave, so that asking twice starts one rollout
        self._records = {status.generation: RolloutRecord(status) for status in earlier}

    def __getitem__(self, generation: int) -> RolloutRecord:
        return self._records[generation]

    def get(self, generation: int) -> RolloutRecord | None:
        return self._records.get(generation)

    def add(self, generation: int, kind: RolloutKind) -> RolloutRecord:
        over = [number for number, record in self._records.items() if record.is_over]
        for number in over[: 1 - KEPT]:
            del self._records[number]
        status = RolloutStatus(
            generation=generation, kind=kind, state="queued", requested=time.time()
        )
        self._records[generation] = RolloutRecord(status)
        return self._records[generation]

    def remember(self, key: str, record: RolloutRecord) -> None:
        self.keys = dict([*self.keys.items(), (key, record.generation)][-KEYS_KEPT:])

    def recall(self, key: str) -> RolloutRecord | None:
        return self.get(self.keys[key]) if key in self.keys else None

    def describe(self) -> tuple[RolloutStatus, ...]:
        return tuple(replace(record.status) for record in self._records.values())
