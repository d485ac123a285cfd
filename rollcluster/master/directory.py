"""The master's list of nodes, which it publishes to its own processes through the cache."""

import json
import re
import socket
from collections.abc import Callable, Iterable

import msgspec

from rollcluster.cache.server.server import CacheServer
from rollcluster.common.addresses import bracketed
from rollcluster.common.hashring import Ring
from rollcluster.master.ipc import Handlers
from rollcluster.master.processes.supervisor import Supervisor
from rollcluster.wire import fleet as wire
from rollcluster.wire.peer import Peer

_WILDCARD = re.compile(r"//(0\.0\.0\.0|\[::\]):")


class Directory:
    def __init__(
        self, supervisor: Supervisor, cache: CacheServer, registered: Iterable[tuple[str, str]]
    ) -> None:
        self.nodes: tuple[wire.Node, ...] = ()
        self.ring = Ring(lambda: self._listing().weights())
        self._name = supervisor.resources.settings.node or socket.gethostname()
        self._supervisor = supervisor
        self._cache = cache
        self._registered = dict.fromkeys(registered)
        self._others: list[wire.Node] = []
        self._host = socket.gethostname()
        self._watchers: list[Callable[[], None]] = []
        self.own = self._describe()

    @property
    def handlers(self) -> Handlers:
        return {wire.Register: self._register}

    def own_first(self) -> tuple[wire.Node, ...]:
        return self.own, *self.nodes

    def watch(self, callback: Callable[[], None]) -> None:
        """Call this whenever `own` changes."""
        self._watchers.append(callback)

    def set_others(self, nodes: Iterable[wire.Node]) -> None:
        self._others = list(nodes)
        self.refresh()

    def set_host(self, address: str) -> None:
        """What stands in for a wildcard in our addresses, unless `advertise` is set."""
        self._host = address

    def refresh(self) -> None:
        before, self.own = self.own, self._describe()
        latest = {node.label: node for node in [*self._others, self.own]}
        nodes = tuple(latest[key] for key in sorted(latest))
        if nodes != self.nodes:
            self.nodes = nodes
            text = json.dumps(msgspec.to_builtins(self._listing()))
            self._cache.put(wire.DIRECTORY_STORE, wire.DIRECTORY_KEY, text)
        if self.own != before:
            for callback in self._watchers:
                callback()

    def _register(self, peer: Peer, change: wire.Register, _pid: int) -> None:
        error, entry = None, (change.name, change.address or "")
        if not change.present:
            for name, address in list(self._registered):
                if name == change.name and change.address in (None, address):
                    del self._registered[name, address]
        elif len(self._registered) < wire.MAX_REGISTRATIONS or entry in self._registered:
            self._registered[entry] = None
        else:
            error = f"this host has {wire.MAX_REGISTRATIONS} registrations; unregister some"
        self.refresh()
        peer.send(wire.Registered(error))

    def _listing(self) -> wire.Listing:
        return wire.Listing(self.own.app, self.nodes)

    def _describe(self) -> wire.Node:
        supervisor, resources = self._supervisor, self._supervisor.resources
        release, settings = supervisor.releases.current, supervisor.releases.settings
        addresses, services = [], []
        if supervisor.machine.current and not supervisor.machine.stopping:
            host = bracketed(settings.advertise or self._host)
            addresses = [_WILDCARD.sub(lambda _: f"//{host}:", url) for url in resources.urls]
            services = [name for name, (_, size) in supervisor.services().items() if size]
        return wire.Node(
            name=self._name,
            app=resources.registration.app,
            weight=settings.weight,
            generation=release.generation if release else 0,
            addresses=tuple(addresses),
            services=tuple(services),
            registered=tuple(self._registered),
        )
