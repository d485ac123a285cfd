"""The cluster at one moment. `status`, `/status`, the metrics and the dashboard all read this.

Moments are seconds since the epoch, durations are seconds, and sizes are bytes. Reasons,
tracebacks, paths and revisions come from the app or its clients: show them as text.
"""

import re
from typing import Literal

from msgspec import Struct

from rollcluster.cache.stats import CacheStats
from rollcluster.wire.fleet import Node

State = Literal[
    "starting",  # the first release is not up yet
    "serving",
    "reloading",  # a rollout is running, and there is no problem
    "restarting",  # the master is being replaced, and there is no problem
    "degraded",  # `problems` says why
    "down",  # no web worker serves or, without a web pool, no worker at all
    "stopping",
]
RolloutKind = Literal["start", "reload", "rollback", "restart"]
RolloutState = Literal["queued", "running", "complete", "failed"]
IncidentKind = Literal["errors", "timeouts", "crashes", "overload"]
DiskState = Literal["not deployed", "refused", "rolled back"]
ServiceState = Literal["running", "degraded", "down", "stopped", "elsewhere"]


class Identity(Struct, frozen=True):
    """Which code a release is."""

    directory: str  # with its symlinks resolved
    revision: str | None = None  # ROLLCLUSTER_RELEASE, the REVISION file, or the git commit

    @property
    def name(self) -> str:
        return self.revision or self.directory.rpartition("/")[2]

    def is_named(self, name: str) -> bool:
        """A commit may be shortened, as status shows it."""
        return name in (self.name, re.sub(r"^([0-9a-f]{12})[0-9a-f]{28,}", r"\1", self.name))

    def __str__(self) -> str:
        return f"{self.revision} in {self.directory}" if self.revision else self.directory


class RollbackStatus(Struct, frozen=True, kw_only=True):
    """What `rollback` would do now."""

    release: Identity | None = None
    generation: int | None = None  # as which it last served
    kept_until: float | None = None  # while its template is kept
    refusal: str | None = None  # why it is not possible
    earlier: tuple[Identity, ...] = ()  # those before it that `--to` can name, newest first


class PoolStatus(Struct, frozen=True, kw_only=True):
    wanted: int
    serving: int
    cause: str | None = None  # why it is short
    is_failing: bool = False  # a slot is in a crash loop, so waiting will not help


class RequestStatus(Struct, frozen=True, kw_only=True):
    """A request in flight."""

    method: str
    path: str  # without the query
    age: float
    is_stream: bool = False  # its answer has begun, so its age is no sign of a hang


class WorkerStatus(Struct, frozen=True, kw_only=True):
    pool: str
    id: int
    pid: int | None
    state: str  # booting, ready, serving, parked or draining
    accepting: bool
    generation: int
    uptime: float
    cpu_percent: float
    memory: int
    connections: int
    requests: int  # HTTP requests, so 0 in a service
    errors: int
    task_calls: int = 0
    task_faults: int = 0
    silent: float = 0  # since its last report, if that is overdue: it is blocked or frozen
    threads: int = 0  # 0 for an event loop
    busy_threads: int = 0
    queued: int = 0  # requests that it has read, and that wait for a thread
    in_flight: int = 0
    running: tuple[RequestStatus, ...] = ()  # the oldest of those; streams come last


class TemplateStatus(Struct, frozen=True, kw_only=True):
    generation: int
    pid: int


class IndexStatus(Struct, frozen=True, kw_only=True):
    value: float
    enforced: bool


class ServiceStatus(Struct, frozen=True, kw_only=True):
    state: ServiceState
    workers: int  # how many it should have on this host
    serving: int
    queued: int
    performance: dict[str, IndexStatus]
    resources: dict[str, IndexStatus]


class Totals(Struct, kw_only=True):
    """Counters. They outlast reloads and restarts."""

    requests: int = 0
    errors: int = 0
    task_calls: int = 0
    task_faults: int = 0
    crashes: int = 0
    recycles: int = 0
    reloads_complete: int = 0  # rollbacks and restarts count as reloads
    reloads_failed: int = 0


class Timings(Struct, frozen=True, kw_only=True):
    """A histogram since the master's start, and percentiles of the last ten seconds."""

    bounds: tuple[float, ...] = ()
    counts: tuple[int, ...] = ()  # of each bucket alone; the last takes all above the bounds
    sum: float = 0
    # Estimated within a bucket. None if nothing was counted in that time.
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None


class Cause(Struct, frozen=True, kw_only=True):
    """Faults that are alike: of one path, or with one reason."""

    text: str
    release: Identity | None
    count: int = 1
    # Of the last of them:
    latest: float
    worker: str | None = None
    traceback: str = ""


class Incident(Struct, frozen=True, kw_only=True):
    """A run of faults of one kind."""

    kind: IncidentKind
    summary: str = ""  # its size, in words
    start: float
    latest: float  # its last fault so far
    end: float | None = None  # that same moment, once no further fault is expected
    longest_gap: float = 0  # between two of its faults
    count: int = 0  # of 5xx answers, timeouts, crashes, or seconds of overload
    requests: int = 0  # for errors: all that were answered meanwhile
    releases: tuple[Identity, ...] = ()  # that had the faults, the first first
    causes: tuple[Cause, ...] = ()


class Crash(Struct, frozen=True, kw_only=True):
    """A worker ended unasked, or could not be started."""

    time: float
    worker: str  # its slot, such as "web 0"
    pid: int | None
    generation: int
    reason: str
    traceback: str  # empty if it left none, as after SIGKILL
    release: Identity | None = None
    has_served: bool = False


class RolloutStatus(Struct, kw_only=True):
    generation: int
    kind: RolloutKind = "reload"
    state: RolloutState
    release: Identity | None = None  # once it is known
    requested: float
    seconds: float | None = None
    steps: tuple[str, ...] = ()
    done: int = 0
    total: int = 0
    hosts: dict[str, str] | None = None  # each one's outcome, in a rollout of all hosts
    skipped: tuple[str, ...] = ()  # hosts that were lost, and may still serve what they did
    reason: str | None = None
    traceback: str | None = None


class LastChange(Struct, frozen=True, kw_only=True):
    """The last time that other code or settings took over on a host."""

    time: float
    was_rollback: bool
    previous: Identity
    previous_code: str


class HostHealth(Struct, frozen=True, kw_only=True):
    """What a host tells the others of itself."""

    state: State
    problems: tuple[str, ...] = ()
    release: Identity | None = None
    code: str | None = None  # a checksum, which is the same on hosts that run the same
    last_change: LastChange | None = None
    incidents: tuple[Incident, ...] = ()
    leading: RolloutStatus | None = None  # the rollout of all hosts that it is carrying out


class HostStatus(Struct, frozen=True, kw_only=True):
    """Another host of the fleet, or one that went silent without saying goodbye."""

    name: str
    app: str
    generation: int
    state: State | Literal["lost", "unknown"]  # the last, while NATS is out of reach
    health: HostHealth  # as last heard
    lost_at: float | None = None


class HostRollback(Struct, frozen=True, kw_only=True):
    """What a rollback of all hosts would do to one."""

    host: str
    release: Identity | None
    returns_to: Identity | None  # None if it stays as it is, or has no previous release


class FleetStatus(Struct, frozen=True, kw_only=True):
    connected: bool
    problem: str | None  # why shared writes fail
    hosts: tuple[HostStatus, ...] = ()
    rollback: tuple[HostRollback, ...] = ()
    rollouts: tuple[RolloutStatus, ...] = ()  # of all hosts; `generation` is only their number


class ClusterStatus(Struct, frozen=True, kw_only=True):
    time: float
    name: str
    pid: int
    started: float  # the cluster, which a restart does not change
    uptime: float
    directory: str  # as it was given, with its symlinks
    listening: tuple[str, ...]
    admin: str | None
    address: str
    log_index: str | None

    # Whether it is well
    state: State
    ready: bool  # what /ready says
    at_strength: bool  # every pool has all its workers serving; if not, `status` exits with 4
    problems: tuple[str, ...]  # sentences on what is wrong now, the worst first
    notices: tuple[str, ...] = ()  # sentences on what is not wrong, but should be known
    incidents: tuple[Incident, ...] = ()  # those of the last hour, oldest first
    crashes: tuple[Crash, ...] = ()  # the last few, oldest first

    # What it runs
    generation: int | None
    release: Identity | None = None
    on_disk: Identity | None = None  # set if a reload would bring other code than serves
    on_disk_is: DiskState = "not deployed"
    awaiting_restart: tuple[str, ...] = ()  # settings that have changed, but are fixed
    rollback: RollbackStatus = RollbackStatus()
    rollouts: tuple[RolloutStatus, ...]  # oldest first
    version: str = ""  # of the master's rollcluster
    installed_version: str | None = None  # set if a restart would bring another

    # Its processes
    strength: dict[str, PoolStatus]  # by pool
    templates: tuple[TemplateStatus, ...]
    workers: tuple[WorkerStatus, ...]
    services: dict[str, ServiceStatus]

    # Its work
    totals: Totals
    backlog: int = 0  # connections that no worker has accepted; a unix socket counts up to 1
    latency: Timings = Timings()
    queue_wait: Timings = Timings()
    cache: CacheStats

    nodes: tuple[Node, ...]
    fleet: FleetStatus | None


class WorkerStacks(Struct, frozen=True, kw_only=True):
    """What one worker is running. `GET /stacks` gives a list of these."""

    worker: str  # its slot
    pid: int
    generation: int
    state: str
    running: tuple[RequestStatus, ...]
    stacks: str | None  # of all its threads, as faulthandler writes them; None if it is frozen
