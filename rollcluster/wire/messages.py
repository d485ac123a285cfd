"""What the master and workers say to each other. Orders are verbs; reports are facts."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from rollcluster.common.activity import FailedRequest
from rollcluster.wire.base import Message

WEB = "web"
BEFORE_RELEASE = "before_release"
IMPORTING = "importing"  # the pool of a process that has no slot yet
SINGLETON = "singleton:"
SERVICE = "service:"

Interface = Literal["asgi", "wsgi"]
# Of a failure: the code or the settings; an address in use; the lack of an event loop.
Cause = Literal["code", "address", "loop", "unknown"]


# Master and worker


class Started(Message):
    pid: int


class Assign(Message):
    """Take this slot, once the import has ended.

    Carries the activity file, and for a web worker the shared queue and the listeners.
    """

    pool: str
    index: int
    request_limit: int = 0


class Ready(Message):
    interface: Interface | None
    holds: tuple[str, ...]  # the exclusive locks and ports that it has, in words
    sources: dict[str, str]  # the paths of the app's own modules that it read, with their names


class Holding(Message):
    """It has let go of some of what it held at first."""

    holds: tuple[str, ...]


class Failure(Message):
    """Why a process, or a whole rollout, has failed."""

    reason: str
    traceback: str = ""
    exit_code: int = 3
    cause: Cause = "unknown"

    @property
    def below(self) -> str:
        """The traceback, for the end of a log message."""
        return f"\n{self.traceback}" if self.traceback else ""


class Accept(Message):
    pass


class Park(Message):
    """Stop accepting and let all connections move, but stay fit to accept again."""


class Drain(Message):
    """Park, tell the app, and exit once its requests are answered."""

    is_awaited: bool = False  # its successor waits for its exit, so it does not wait for streams


class Stop(Message):
    """Like Drain, but nobody is left to take the connections."""

    grace: float


class Withdrawn(Message):
    """No new request will start here."""


class Finishing(Message):
    """It runs the app's shutdown, and reports no more."""


class StatusReport(Message):
    requests: int = 0
    errors: int = 0
    connections: int = 0
    movable: int = 0
    waiting: int = 0  # connections with a request that no thread is free for
    blocked: bool = False
    lingering: bool = False  # past the grace period, with good reason
    failures: tuple[FailedRequest, ...] = ()  # since the last report


class NeedsRecycling(Message):
    """Asks for a successor."""

    reason: str


class LimitReached(Message):
    """It has begun its last request, and takes no more."""


class Logged(Message):
    time: float
    level: int
    logger: str
    text: str
    fields: dict[str, Any] | None = None


class DescribeWaiting(Message):
    """Asks for the stacks that a dump of the threads would not show: those of greenlets."""


class Waiting(Message):
    stacks: str


class Shed(Message):
    count: int


class IdleConnection(NamedTuple):
    """A client's connection between two requests, which any worker can take up."""

    fd: int  # its number in the process that holds it
    idle_deadline: float  # on the monotonic clock, which all processes share
    received: bytes = b""  # the start of its next request, if that has been read already
    # The two ends, if a proxy has announced other ones than the socket's own.
    peer: tuple[str, int] | None = None
    server: tuple[str, int] | None = None


class Offer(Message):
    """Connections, whose descriptors come along in the same order. Goes both ways."""

    connections: list[IdleConnection]

    def received_with(self, fds: Sequence[int]) -> list[IdleConnection]:
        """Under the receiver's numbers. Those for which it had no descriptor are left out."""
        return [each._replace(fd=fd) for each, fd in zip(self.connections, fds, strict=False)]


class Taken(Message):
    """Answers an Offer, for each of its connections."""

    taken: list[bool]


# Any process and the master, on a connection of its own


class Origin(msgspec.Struct, frozen=True):
    """A TCP connection to us."""

    host: str
    port: int
    own_port: int


class Caller(msgspec.Struct, frozen=True):
    """Who asked for a reload over HTTP."""

    token: str | None
    origin: Origin | None
    direct: bool  # a loopback Host, and no header of a proxy or a cross-site request


def is_on(flag: str | None) -> bool:
    """Reads a flag of a control request's query, such as `wait` in `?wait=1`."""
    return flag is not None and flag.lower() not in ("0", "false", "no")


class Steer(Message):
    action: Literal["reload", "reset"]
    wait: bool = False
    caller: Caller | None = None
    generation: int = 0  # the master notes here which rollout it waits for, to tell the next one


class Steered(Message):
    status: int
    body: dict[str, Any]


to_worker = msgspec.msgpack.Decoder(
    Assign | Accept | Park | Drain | Stop | Shed | DescribeWaiting | Offer | Taken
)
WorkerReport = (
    Started
    | Ready
    | Holding
    | Failure
    | Withdrawn
    | Finishing
    | StatusReport
    | NeedsRecycling
    | LimitReached
    | Logged
    | Waiting
    | Offer
    | Taken
)
to_steerer = msgspec.msgpack.Decoder(Steered)
