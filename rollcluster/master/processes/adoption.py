"""The processes that live through a restart, as one master describes them to the next.

Only a master of the same `wire.VERSION` reads these, so raise that with any change here.
Numbers that name files are descriptors, and moments are on the monotonic clock.
"""

from msgspec import Struct

from rollcluster.control.model import Identity
from rollcluster.master.identity import Fingerprint
from rollcluster.master.processes.sources import KeptFile
from rollcluster.master.rollout.events import Plan
from rollcluster.master.rollout.slots import WorkerState
from rollcluster.wire.messages import StatusReport
from rollcluster.wire.template import Imported, Launch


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


class RunningTemplate(Struct, frozen=True, kw_only=True):
    pid: int
    channel: int


class RunningHooks(Struct, frozen=True, kw_only=True):
    """Where gunicorn's hooks run."""

    last_age: int = 0
    are_in_template: bool = False  # the release's
    template_stays: bool = False
    other_template: RunningTemplate | None = None  # an earlier release's, if that one stays


class RunningRelease(Struct, frozen=True, kw_only=True):
    id: str
    launch: Launch  # with its symlinks resolved
    python_path: str | None
    imported: Imported
    in_loop: bool
    start_seconds: float | None
    sources: dict[str, KeptFile]
    identity: Identity
    fingerprint: Fingerprint
    template: RunningTemplate | None
    hooks: RunningHooks = RunningHooks()


class RunningProcesses(Struct, frozen=True, kw_only=True):
    plan: Plan
    release: RunningRelease
    previous: RunningRelease | None  # while its template is kept
    workers: list[RunningWorker]
    last_key: int  # the template may still report on workers that have gone

    def fds(self) -> list[int]:
        fds = [fd for w in self.workers for fd in (w.channel, w.crash_file, w.activity_file)]
        templates = [release.template for release in (self.release, self.previous) if release]
        templates.append(self.release.hooks.other_template)
        return fds + [template.channel for template in templates if template]
