"""The fixed settings that differ between two masters: which can change, and applying them."""

import itertools
import os
import socket

import msgspec

from rollcluster import wire
from rollcluster.common.addresses import split_address
from rollcluster.common.listening import set_permissions
from rollcluster.common.process import group_id, owner_ids
from rollcluster.errors import ConfigError
from rollcluster.master.resources import Resources, read_settings
from rollcluster.master.restart.state import RestartState
from rollcluster.settings import FixedSettings, Settings

_OWNERS = {"user", "group"}
_STOP_AND_START = "which the master has given up; stop the cluster, and start it again as root"


def changed(state: RestartState, settings: Settings) -> set[str]:
    """As JSON has them, so that a tuple equals a list."""
    now = msgspec.json.decode(msgspec.json.encode(settings.fixed()))
    return {name for name, value in state.fixed.items() if now.get(name, value) != value}


def last_settings(state: RestartState) -> Settings:
    """With the last master's fixed ones, for when the files that were tried have failed."""
    try:
        settings = read_settings(state.launch)
    except ConfigError:
        settings = Settings()  # each release reads the others for itself
    fixed = msgspec.convert(state.fixed, FixedSettings)
    return msgspec.structs.replace(settings, **msgspec.structs.asdict(fixed))


def can_adopt_workers(state: RestartState, settings: Settings) -> bool:
    """Not those of another protocol or user, or whose singleton would ignore a new fleet."""
    is_same_wire = state.wire_version == wire.VERSION
    return is_same_wire and not changed(state, settings) & {*_OWNERS, "cluster"}


def refuse_what_needs_root(state: RestartState, settings: Settings) -> None:
    if os.geteuid() == 0:
        return
    for name in sorted(changed(state, settings)):
        value = getattr(settings, name)
        if name in _OWNERS:
            owner = owner_ids(settings.user, settings.group)
            needs_root = value is None or owner != (os.geteuid(), os.getegid())
        elif name in ("socket_group", "control_group") and value:
            needs_root = group_id(value) not in (os.getegid(), *os.getgroups())
        else:
            needs_root = False
        if needs_root:
            raise ConfigError(f"changing {name} needs root, {_STOP_AND_START}")


def refuse_moving_a_port(state: RestartState, settings: Settings) -> None:
    """The kernel will not bind a port to all addresses while we hold it on one, or the reverse."""
    old = {*state.fixed.get("bind", ()), state.fixed.get("admin")}
    new = {*settings.bind, settings.admin}
    for (gone, was), (come, now) in itertools.product(_tcp(old - new), _tcp(new - old)):
        if was == now != 0 and (gone == come or {gone, come} & {"0.0.0.0", "::"}):
            raise ConfigError(
                f"port {now} cannot move from {gone} to {come} while the cluster holds it; "
                "stop the cluster, and start it again"
            )


def update_sockets(state: RestartState, resources: Resources) -> None:
    """Those that were handed over still have the last master's settings. Raises OSError."""
    settings, names = resources.settings, changed(state, resources.settings)
    for listener, address in zip(resources.listeners, resources.bound, strict=False):
        if "backlog" in names:
            listener.listen(settings.backlog)
        if address.startswith("unix:") and names & {*_OWNERS, "socket_mode", "socket_group"}:
            set_permissions(listener, settings)
        if listener.family != socket.AF_UNIX and "reuse_port" in names:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, settings.reuse_port)
    if resources.control_socket and "control_group" in names:
        path, group = resources.control_socket.getsockname(), settings.control_group
        os.chown(path, -1, group_id(group) if group else os.getegid())
        os.chmod(path, 0o660 if group else 0o600)


def _tcp(addresses: set[str | None]) -> list[tuple[str, int]]:
    return [
        split_address(address.removeprefix("tcp://"))
        for address in addresses
        if address and not address.startswith(("unix:", "fd://"))
    ]
