"""What the app can learn about the fleet. These are local reads of what the master publishes."""

import functools
import socket

import msgspec

from rollcluster import cache_sync
from rollcluster.app.context import context
from rollcluster.common.hashring import C, Ring
from rollcluster.errors import ConfigError
from rollcluster.wire import fleet as wire

_store = cache_sync.store(wire.DIRECTORY_STORE, local=True)


def nodes() -> list[wire.Node]:
    """Every app on every host of the fleet. Without a fleet, just this one."""
    return list(_listing().nodes)


def locate(name: str) -> list[str]:
    """The addresses of an app, of the hosts that run a service, or of what was registered."""
    found: list[str] = []
    for node in _listing().nodes:
        if node.app == name:
            found += node.addresses
        if name in node.services:
            found.append(f"task://{node.name}/{name}")
        found += (address for registered, address in node.registered if registered == name)
    return list(dict.fromkeys(found))


def register(name: str, address: str) -> None:
    """Let `locate(name)` find this address on every host, while this host's master runs."""
    _tell_master(wire.Register(name, address, present=True))


def unregister(name: str, address: str | None = None) -> None:
    """Remove one address that this host registered, or all of that name."""
    _tell_master(wire.Register(name, address, present=False))


class _HostRing(Ring):
    """The `Ring` of this app's hosts, by their weights. It also notices changes while idle."""

    def on_change(self, callback: C) -> C:
        if not self._callbacks:
            _store.on_change(lambda _: self.nodes(), existing=True)
        return super().on_change(callback)


ring: Ring = _HostRing(lambda: _listing().weights())


def _listing() -> wire.Listing:
    return _decoded(_store.get(wire.DIRECTORY_KEY))


@functools.lru_cache(1)
def _decoded(text: str | None) -> wire.Listing:
    if text is None:  # outside a cluster
        host = socket.gethostname()
        alone = wire.Node(
            host, app="", weight=1, generation=0, addresses=(), services=(), registered=()
        )
        return wire.Listing("", (alone,))
    return msgspec.json.decode(text, type=wire.Listing)


def _tell_master(message: wire.Register) -> None:
    for text in message.name, "all" if message.address is None else message.address:
        if not isinstance(text, str) or not 0 < len(text) <= wire.MAX_REGISTRATION_SIZE:
            limit = wire.MAX_REGISTRATION_SIZE
            raise ConfigError(f"cannot register {text!r}; give text of 1 to {limit} characters")
    if error := context.ask(message, wire.to_process).error:
        raise ConfigError(error)
