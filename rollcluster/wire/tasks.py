"""The messages of task services. A call is a job of one piece; a map has many."""

from typing import Literal

import msgspec

from rollcluster.settings import MB
from rollcluster.wire.base import Message

MAX_PAYLOAD = 32 * MB
MAX_JOB_SIZE = 256 * MB
MAX_PIECES = 1_000_000
BUDGET = 0.05  # seconds for one batch of a map; short, so that calls get a turn and progress shows

FaultKind = Literal[
    "UnknownTask",
    "ServiceStopped",
    "TaskTimeout",
    "TaskFailed",
    "WorkerLost",
    "QueueFull",
    "PayloadTooLarge",
]


class Spec(msgspec.Struct, frozen=True):
    """What `@task` was told."""

    retry: bool = False
    segment: bool = False
    resource: float | None = None
    enforce_resource: bool = False


# Caller and master


class Describe(Message):
    service: str


class Described(Message):
    encoder: str | None
    decoder: str | None


class Submit(Message):
    """Pieces `start` to `stop`. Without `pieces`, those numbers are themselves the payloads."""

    id: int
    task: str
    pieces: list[bytes] | None
    start: int
    stop: int
    deadline: float
    as_json: bool = False  # whatever the service's own encoding
    key: str | None = None


class Cancel(Message):
    id: int


class Part(Message):
    """One result for each piece, or one in all from a task that takes segments."""

    id: int
    start: int
    stop: int
    results: list[bytes]


class Fault(Message):
    id: int
    kind: FaultKind
    message: str
    type: str = ""
    traceback: str = ""


# Service worker and master


class Serve(Message):
    service: str
    number: int
    tasks: dict[str, Spec]
    performance: float | None
    enforce_performance: bool


class Open(Message):
    pass


class Close(Message):
    """Asks for no more work. The master echoes it, after the last that it has sent."""


class Ran(Message):
    part: Part
    seconds: float


from_caller = msgspec.msgpack.Decoder(Describe | Submit | Cancel)
to_caller = msgspec.msgpack.Decoder(Described | Part | Fault)
from_executor = msgspec.msgpack.Decoder(Open | Close | Ran | Fault)
to_executor = msgspec.msgpack.Decoder(Submit | Close)
