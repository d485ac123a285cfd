"""What the masters of a fleet say to each other."""

from typing import Literal

import msgspec

from rollcluster.control.model import HostHealth, Identity, RolloutStatus
from rollcluster.wire.base import Message
from rollcluster.wire.fleet import Node
from rollcluster.wire.tasks import Cancel, Fault, Part, Spec, Submit


class ServiceOffer(msgspec.Struct, frozen=True):
    """A service as another host sees it."""

    workers: int
    performance: float
    enforced: bool
    tasks: dict[str, Spec]
    encoder: str | None
    decoder: str | None


class LeaseClaim(msgspec.Struct, array_like=True):
    """A lease's entry in the log."""

    host: str  # a bus id
    token: str
    term: float


class Heartbeat(Message):
    node: Node
    offers: dict[str, ServiceOffer]
    epoch: int  # counts its connections, since what was in flight on an old one may be lost
    health: HostHealth
    is_restarting: bool = False  # calls for its services should wait for its return


class Goodbye(Message):
    pass


RollKind = Literal["reload", "rollback"]


class Roll(Message):
    id: int
    kind: RollKind
    to: str | None = None  # for a rollback: a release's name


class Reset(Message):
    id: int


class SwitchService(Message):
    id: int
    name: str
    on: bool


Command = Roll | Reset | SwitchService


class Done(Message):
    id: int
    error: str | None = None
    traceback: str = ""
    generation: int = 0  # that a rollout has brought; only hosts of 0.2.0 read it
    release: Identity | None = None


class LastRollout(msgspec.Struct):
    """The outcome of the last rollout of all hosts, as the log keeps it."""

    status: RolloutStatus | None
    spared: dict[str, int]  # always empty, but part of the stored format


between_hosts = msgspec.msgpack.Decoder(
    Heartbeat | Goodbye | Roll | Reset | SwitchService | Done | Submit | Cancel | Part | Fault
)
