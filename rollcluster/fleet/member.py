"""This master as a member of a fleet: puts the parts that speak to NATS together."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace
from nats.aio.client import Client

from rollcluster.cache.server.server import CacheServer
from rollcluster.common.background import keep_running, spawn, wait_until
from rollcluster.control.health import Health
from rollcluster.control.model import FleetStatus, Incident
from rollcluster.fleet.bus import Bus
from rollcluster.fleet.commands import FleetCommands
from rollcluster.fleet.compaction import keep_log_short
from rollcluster.fleet.connection import NatsConnection
from rollcluster.fleet.keys import FleetKeys
from rollcluster.fleet.leases import FleetLease
from rollcluster.fleet.membership import Membership
from rollcluster.fleet.remote_tasks import RemoteTasks
from rollcluster.fleet.shared_cache import SharedCache
from rollcluster.fleet.stream import Stream
from rollcluster.master.directory import Directory
from rollcluster.master.ipc import Handlers
from rollcluster.master.processes.supervisor import Supervisor
from rollcluster.tasks.server.broker import Broker
from rollcluster.wire import hosts as wire
from rollcluster.wire.fleet import Lease
from rollcluster.wire.peer import Peer

LOAD_PATIENCE = 10  # seconds with no progress, after which a host starts without the shared stores
_INCIDENTS_TOLD = _CAUSES_TOLD = 3


class FleetMember:
    def __init__(
        self,
        supervisor: Supervisor,
        health: Health,
        cache: CacheServer,
        broker: Broker,
        directory: Directory,
    ) -> None:
        settings, app = supervisor.resources.settings, supervisor.resources.registration.app
        self._releases = supervisor.releases
        self._health = health
        self._directory = directory
        self._broker = broker
        keys = FleetKeys(settings.secret or "", settings.fleet)
        self._connection = connection = NatsConnection(settings, keys)
        self._bus = bus = Bus(keys)
        self._lending: set[asyncio.Task[None]] = set()
        self._stream = Stream(connection, keys, app)
        self._cache = SharedCache(connection, self._stream, cache, lambda: directory.own)
        self._tasks = RemoteTasks(bus, broker)
        self._membership = Membership(bus, self._heartbeat, self._follow_membership)
        self.commands = FleetCommands(bus, self._membership, self._cache, supervisor)
        self._running: list[asyncio.Task[None]] = []
        self.ipc_handlers: Handlers = {Lease: self._lend}
        directory.watch(self._membership.beat_soon)
        broker.watch(self._membership.beat_soon)
        broker.watch(self._follow_membership)

    async def join(self) -> None:
        """Return once the shared stores are loaded, or it is clear that they cannot be for now."""
        connection, cache, follower = self._connection, self._cache, self._cache.follower
        self._running = [
            keep_running("the connection to NATS", lambda: connection.run(self._session)),
            keep_running("writing to the fleet's log", cache.send_batches),
            keep_running("compaction", lambda: keep_log_short(cache, self._stream, self._bus.id)),
        ]
        await connection.tried.wait()
        if connection.too_old and not connection.is_up:
            raise connection.too_old
        progress = None
        while progress != follower.progress:
            progress = follower.progress
            await wait_until(lambda: not follower.problem or not connection.is_up, LOAD_PATIENCE)
            if not follower.problem:
                return

    async def pause(self) -> None:
        """Before a restart's exec."""
        await self._say_goodbye()
        await self._cache.pause()

    def resume(self) -> None:
        self._membership.rejoin()
        self._cache.is_paused = False

    async def leave(self) -> None:
        await self._say_goodbye()
        self._cache.limits.withdraw()
        await self._cache.pause()
        for task in self._running:
            task.cancel()
        await asyncio.wait(self._running, timeout=2)

    def tick(self) -> None:
        self._membership.tick(self._connection.is_up)
        self._tasks.tick()
        self._cache.tick()
        if not self._connection.is_up:
            self._tasks.follow({})

    async def _say_goodbye(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                self._membership.leave()
                await self._bus.flush()
                await asyncio.gather(*self._lending)  # so that another host takes over at once

    def _lend(self, peer: Peer, lease: Lease, _: int) -> None:
        term = self._releases.settings.cluster_lease
        task = spawn(FleetLease(self._cache, lease.name, self._bus.id, term).lend(peer))
        self._lending.add(task)
        task.add_done_callback(self._lending.discard)

    def describe(self) -> FleetStatus:
        return FleetStatus(
            connected=self._connection.is_up,
            problem=self._cache.problem,
            hosts=self._membership.hosts(),
            rollback=self.commands.rollback_plan(),
            rollouts=self.commands.rollouts(),
        )

    async def _session(self, client: Client) -> None:
        url = client.connected_url
        if url and url.hostname and url.port:
            # The address by which we reach NATS is the best guess at how others reach us.
            probe, _ = await asyncio.get_running_loop().create_datagram_endpoint(
                asyncio.DatagramProtocol, remote_addr=(url.hostname, url.port)
            )
            self._directory.set_host(probe.get_extra_info("sockname")[0])
            probe.close()
        self._tasks.follow({})  # answers that were on their way are lost
        follower = self._cache.follower
        reading = keep_running("reading the fleet's log", follower.run)
        watching = keep_running("watching the fleet's log", follower.watch_stream)
        try:
            await self._bus.run(client, self._opened)
        finally:
            reading.cancel()
            watching.cancel()

    def _opened(self) -> None:
        self._follow_membership()
        self._membership.beat_soon()

    def _heartbeat(self) -> wire.Heartbeat:
        health = self._health.summary()
        if (problem := self._cache.problem) and health.state == "serving":
            health = replace(health, state="degraded", problems=(f"shared writes fail: {problem}",))
        health = replace(
            health,
            incidents=tuple(map(_abridged, health.incidents[-_INCIDENTS_TOLD:])),
            leading=self.commands.leading(),
        )
        return wire.Heartbeat(
            self._directory.own,
            self._tasks.offers(),
            self._bus.epoch,
            health,
            self._broker.is_leaving,
        )

    def _follow_membership(self) -> None:
        others = self._membership.others
        self._directory.set_others(heartbeat.node for heartbeat in others.values())
        self._tasks.follow(others)


def _abridged(incident: Incident) -> Incident:
    """For a heartbeat, which goes to every host each second."""
    causes = sorted(incident.causes, key=lambda cause: -cause.count)[:_CAUSES_TOLD]
    return replace(incident, causes=tuple(replace(cause, traceback="") for cause in causes))
