"""The task calls that live through a restart, as one master describes them to the next."""

from msgspec import Struct

from rollcluster.wire.peer import PeerState
from rollcluster.wire.tasks import Described, Serve, Submit

Span = tuple[int, int]


class RunningJob(Struct, frozen=True, kw_only=True):
    work: Submit
    caller: int | None  # an index of `callers`; None if nobody waits for it any more
    host: str | None
    unstarted: list[Span]
    unanswered: int


class RunningBatch(Struct, frozen=True):
    job: int  # an index of `jobs`
    span: Span
    began: float


class RunningServiceWorker(Struct, frozen=True, kw_only=True):
    peer: PeerState
    pid: int
    serve: Serve
    is_open: bool
    batch: RunningBatch | None


class RunningTasks(Struct, frozen=True, kw_only=True):
    callers: tuple[PeerState, ...] = ()
    workers: tuple[RunningServiceWorker, ...] = ()
    jobs: tuple[RunningJob, ...] = ()  # those that wait are in their order
    remote_codecs: tuple[tuple[str, Described], ...] = ()

    def fds(self) -> list[int]:
        return [peer.fd for peer in (*self.callers, *(worker.peer for worker in self.workers))]
