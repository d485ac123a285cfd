"""What the master and a template say to each other."""

from typing import Any, Literal

import msgspec

from rollcluster.settings import FixedSettings, Settings
from rollcluster.wire.base import Message
from rollcluster.wire.messages import Failure, Interface, Logged, WorkerReport

BOOT_VARIABLE = "_ROLLCLUSTER_BOOT"  # "WIRE_VERSION:FD"; the template removes it at once


Address = str | tuple[str, int]


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    """How the cluster was started, so that each release can start the same way.

    Paths are absolute but keep their symlinks, which a deploy may repoint.
    """

    kind: Literal["app", "factory", "script", "module"]
    target: str
    arguments: tuple[str, ...] = ()
    python: str
    python_flags: tuple[str, ...] = ()
    directory: str
    serves_http: bool
    given: dict[str, Any]
    started_ns: int

    @property
    def is_program(self) -> bool:
        """Whether it calls `start()`, and so has settings that only running it can tell."""
        return self.kind in ("script", "module")


class KeptModule(msgspec.Struct, frozen=True, array_like=True):
    name: str
    packed: bytes  # its source, by zlib


KeptModules = dict[str, KeptModule]  # by path; those that the disk no longer has as they were


class Configure(Message):
    launch: Launch
    generation: int
    release: str
    cluster: str
    address: str
    files: dict[str, str | None]
    likely_interface: Interface | None
    fixed: FixedSettings  # the master's, which hold whatever the release's files say
    preload: bool | None  # if not as the settings say
    in_loop: bool  # import the app inside an event loop
    kept: KeptModules
    source_directories: list[str]  # where earlier releases had modules
    addresses: list[Address]  # of the listeners
    is_restored: bool  # this release has had a template before


class Imported(Message):
    settings: Settings
    files: dict[str, str | None]
    pools: dict[str, int]
    serves_http: bool
    has_before_release: bool
    warnings: list[str]  # for the log and the rollout's steps
    notes: list[str]  # for the log
    sources: dict[str, str]  # the paths of the app's own modules, with their names
    revision: str | None  # ROLLCLUSTER_RELEASE, which an env file may set


class HookReport(msgspec.Struct, frozen=True):
    """Of a template that runs gunicorn's hooks."""

    stays: bool  # for as long as the cluster runs, since what its hooks began must last
    variables: dict[str, str | None]  # what they have changed in the environment


class Configured(Message):
    """The template can fork."""

    imported: Imported | None  # if it preloads; otherwise each fork imports the app
    hooks: HookReport | None


class Fork(Message):
    """Make a new worker. Carries its channel and its crash file."""

    generation: int  # not the template's own, in a rollback
    age: int
    in_loop: bool
    kept: KeptModules


# For gunicorn's hooks


class WorkerBegan(Message):
    pid: int
    age: int


class WorkerEnded(Message):
    pid: int
    is_host: bool  # of the templates that hear this, the one that runs the hook


class Census(Message):
    wanted: int
    serving: int
    backlog: int
    was_scaled: bool


class Exit(Message):
    pass


HookOrder = WorkerBegan | WorkerEnded | Census | Exit

to_template = msgspec.msgpack.Decoder(Configure | Fork | HookOrder)
from_template = msgspec.msgpack.Decoder(Configured | Failure | Logged)
from_worker = msgspec.msgpack.Decoder(WorkerReport | Imported)
