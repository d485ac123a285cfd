"""The processes that live through a restart, as one master describes them to the next.

Only a master of the same `wire.VERSION` reads these, so raise that with any change here.
Numbers that name files are descriptors, and moments are on the monotonic clock.
"""

from msgspec import Struct

from rollcluster.master.identity import ReleaseRecord
from rollcluster.master.processes.sources import KeptFile
from rollcluster.master.rollout.actions import Plan
from rollcluster.master.rollout.slots import WorkerState
from rollcluster.wire.messages import StatusReport
from rollcluster.wire.template import HookReport, Imported


class RunningWorker(Struct, frozen=True, kw_only=True):
    state: WorkerState
    pid: int
    channel: int
    crash_file: int
    activity_file: int
    forked: float
    start_seconds: float
    request_limit: int
    grace_ends: float
    report: StatusReport
    is_finishing: bool


class RunningTemplate(Struct, frozen=True):
    pid: int
    channel: int
    generation: int
    hooks: HookReport | None


class RunningRelease(Struct, frozen=True, kw_only=True):
    record: ReleaseRecord
    id: str
    imported: Imported
    in_loop: bool
    start_seconds: float
    sources: dict[str, KeptFile | None]
    template: int | None  # its pid


class RunningProcesses(Struct, frozen=True, kw_only=True):
    plan: Plan
    release: RunningRelease
    kept: RunningRelease | None  # the previous one, while it has its template
    templates: list[RunningTemplate]
    workers: list[RunningWorker]
    last_age: int

    def fds(self) -> list[int]:
        fds = [fd for w in self.workers for fd in (w.channel, w.crash_file, w.activity_file)]
        return fds + [template.channel for template in self.templates]
