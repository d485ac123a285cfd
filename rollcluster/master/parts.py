"""Builds the master's parts, and hands each what it needs."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from rollcluster.cache.server.server import CacheServer
from rollcluster.common.background import spawn
from rollcluster.control.access import Access
from rollcluster.control.health import Health
from rollcluster.control.service import ControlService
from rollcluster.errors import ConfigError
from rollcluster.master.directory import Directory
from rollcluster.master.history import History
from rollcluster.master.ipc import IpcServer, address_of
from rollcluster.master.processes.supervisor import Supervisor
from rollcluster.master.resources import Resources
from rollcluster.master.restart.preparation import Restart
from rollcluster.master.restart.state import RestartState, read_conversations
from rollcluster.master.statistics import Statistics
from rollcluster.master.systemd import Notifier
from rollcluster.tasks.server.broker import Broker

if TYPE_CHECKING:
    from rollcluster.fleet.member import FleetMember as Fleet

log = logging.getLogger("rollcluster")

TICK = 0.25


class Master:
    """The parts, each built from those above it. They all run on one event loop."""

    def __init__(self, resources: Resources, state: RestartState) -> None:
        settings = resources.settings
        self.resources = resources
        self.address = address_of(resources.ipc_listener)
        self.notifier = Notifier()
        self.history = History(state.rollouts, state.rollout_keys)
        self.statistics = Statistics(state.totals, state.traffic, state.crashes, state.incidents)
        self.cache = CacheServer(settings, state.cache, state.fixed.get("cache_file"))

        # Processes
        self.supervisor = supervisor = Supervisor(resources, state, self.history, self.statistics)
        self.machine = supervisor.machine
        self.workers = supervisor.workers
        self.releases = supervisor.releases
        self.shutdown = supervisor.shutdown

        # What the app's processes use
        self.directory = Directory(supervisor, self.cache, state.registered)
        self.broker = Broker(supervisor.services, self.directory.own_first)
        conversations = read_conversations(state)
        self.broker.adopt(conversations.tasks)

        # What operators use
        self.access = Access(self.releases, state.token)
        self.health = Health(supervisor)
        self.service = ControlService(supervisor, self.access)
        self.restart = Restart(supervisor, self.broker)
        self.restart.before_workers_leave = self.service.end_waits
        self.fleet = self._build_fleet() if settings.cluster else None

        handlers = {
            **self.cache.handlers,
            **self.broker.handlers,
            **self.directory.handlers,
            **self.service.handlers,
            **(self.fleet.ipc_handlers if self.fleet else {}),
        }
        self.ipc = IpcServer(resources.ipc_listener, handlers, conversations.unrouted)
        parts = self.health, self.cache, self.broker, self.notifier
        spawn(repeat([*supervisor.ticks(), *(part.tick for part in parts), self.directory.refresh]))

    def _build_fleet(self) -> "Fleet":
        try:
            from rollcluster.fleet.member import FleetMember as Fleet
        except ModuleNotFoundError:
            raise ConfigError("cluster needs nats-py; install rollcluster's `nats` extra") from None
        return Fleet(self.supervisor, self.health, self.cache, self.broker, self.directory)


async def repeat(ticks: Sequence[Callable[[], None]]) -> None:
    while True:
        await asyncio.sleep(TICK)
        for tick in ticks:
            try:
                tick()
            except Exception:
                log.exception("%s failed", tick.__qualname__)
