"""The record of recent rollouts, for status and for those who wait on one."""

import asyncio
import time
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from rollcluster.control.model import Identity, RolloutKind, RolloutStatus
from rollcluster.master.rollout.events import Failure

KEPT = 20
KEYS_KEPT = 100


class RolloutRecord:
    def __init__(self, status: RolloutStatus) -> None:
        self.generation = status.generation
        self.failure = Failure(status.reason, status.traceback or "") if status.reason else None
        self._status = status
        self._changed = asyncio.Event()

    @property
    def kind(self) -> RolloutKind:
        return self._status.kind

    @property
    def is_running(self) -> bool:
        return self._status.state == "running"

    @property
    def is_over(self) -> bool:
        return self._status.state in ("complete", "failed")

    def describe(self) -> RolloutStatus:
        return self._status

    def note(self, step: str) -> None:
        self._become(replace(self._status, state="running", steps=(*self._status.steps, step)))

    def set_progress(self, done: int, total: int) -> None:
        self._become(replace(self._status, done=done, total=total))

    def set_release(self, release: Identity) -> None:
        self._become(replace(self._status, release=release))

    def set_host(self, name: str, outcome: str) -> None:
        hosts = (self._status.hosts or {}) | {name: outcome}
        self._become(replace(self._status, state="running", hosts=hosts))

    def skip_host(self, name: str) -> None:
        self.set_host(name, "skipped, as it is lost")
        self._become(replace(self._status, skipped=(*self._status.skipped, name)))

    def turn_into_reload(self) -> None:
        """While it is queued."""
        self._become(replace(self._status, kind="reload"))

    def finish(self, failure: Failure | None) -> None:
        self.failure = failure
        seconds = round(time.time() - self._status.requested, 3)
        status = replace(self._status, state="complete", seconds=seconds)
        if failure:
            status = replace(
                status, state="failed", reason=failure.reason, traceback=failure.traceback
            )
        self._become(status)

    async def wait(self, beyond_step: int | None = None) -> None:
        """Each stage of a rollout has a deadline, so this needs none."""
        while not self.is_over and (beyond_step is None or len(self._status.steps) <= beyond_step):
            await self._changed.wait()

    def _become(self, status: RolloutStatus) -> None:
        self._status = status
        self._changed.set()
        self._changed = asyncio.Event()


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
        return tuple(record.describe() for record in self._records.values())
