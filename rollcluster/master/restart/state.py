"""What one master hands to the next, as JSON in a file in memory.

Every later version must read every earlier format. A new field needs only a default. For any other
change, also to the structs that these hold, raise FORMAT and convert the old one in `read_state`.
"""

from typing import Any

import msgspec
from msgspec import Struct

from rollcluster.common.descriptors import memory_file
from rollcluster.control.model import Crash, Incident, RolloutStatus, Totals
from rollcluster.errors import ConfigError
from rollcluster.master.claims import Claim
from rollcluster.master.identity import ReleaseRecord
from rollcluster.master.ipc import Unrouted
from rollcluster.master.processes.moving import HeldConnection
from rollcluster.master.processes.releases import Previous
from rollcluster.master.statistics import TrafficSample
from rollcluster.tasks.server.running import RunningTasks
from rollcluster.wire.template import Launch

FORMAT = 1


class RestartState(Struct, frozen=True, kw_only=True):
    """The defaults are those of a first start, which inherits nothing."""

    format: int = FORMAT
    launch: Launch
    generation: int = 1  # the one to start
    wire_version: int = 0
    fixed: dict[str, Any] = {}  # the last master's fixed settings
    claims: dict[str, Claim] = {}
    verdict_file: int | None = None  # given only for a trial
    fallback_pythons: tuple[str, ...] = ()

    token: str | None = None
    cache: tuple[int, ...] = ()  # descriptors, in the cache's own format
    connections: tuple[HeldConnection, ...] = ()
    process_groups: tuple[int, ...] = ()
    janitor: tuple[int, int] | None = None  # its pid, and the descriptor of its input
    processes: bytes | None = None  # RunningProcesses, if the verdict asked for them
    conversations: bytes | None = None  # Conversations, likewise
    hooks_have_run: bool = False

    serving: ReleaseRecord | None = None
    previous: Previous | None = None
    scaled: dict[str, tuple[int, int]] = {}
    registered: tuple[tuple[str, str], ...] = ()
    rollouts: tuple[RolloutStatus, ...] = ()
    rollout_keys: dict[str, int] = {}
    totals: Totals = msgspec.field(default_factory=Totals)
    traffic: tuple[TrafficSample, ...] = ()
    crashes: tuple[Crash, ...] = ()
    incidents: tuple[Incident, ...] = ()


class Conversations(Struct, frozen=True):
    """Connections that go on in the next master. Only one of the same `wire.VERSION` reads this."""

    tasks: RunningTasks = RunningTasks()
    unrouted: tuple[Unrouted, ...] = ()

    def fds(self) -> list[int]:
        return [*self.tasks.fds(), *(each.peer.fd for each in self.unrouted)]


class Verdict(Struct, frozen=True, kw_only=True):
    """A trial's answer. Old masters read this from newer ones, so it never changes format."""

    failure: str | None = None
    traceback: str = ""
    adopts_workers: bool = False
    cache_layout: int = 0
    hooks_have_run: bool = False


class _Preamble(Struct):
    format: int


def write_state(state: RestartState) -> int:
    fd = memory_file("rollcluster-restart")
    with open(fd, "wb", closefd=False) as file:
        file.write(msgspec.json.encode(state))
    return fd


def read_state(text: bytes) -> RestartState:
    if (found := msgspec.json.decode(text, type=_Preamble).format) > FORMAT:
        raise ConfigError(
            f"the installed rollcluster is too old to take over (it reads format {FORMAT}, "
            f"not {found}); stop the cluster, and start it again"
        )
    return msgspec.json.decode(text, type=RestartState)


def read_conversations(state: RestartState) -> Conversations:
    data = state.conversations
    return msgspec.msgpack.decode(data, type=Conversations) if data else Conversations()
