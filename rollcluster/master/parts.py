"""Builds the master's parts, and hands each what it needs."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from rollcluster.cache.server.server import CacheServer
from rollcluster.common.background import spawn
from rollcluster.control.access import Access
from rollcluster.control.health import Health
from rollcluster.control.service import ControlService
from rollcluster.errors import ConfigError
from rollcluster.master.announcer import Announcer
from rollcluster.master.directory import Directory
from rollcluster.master.history import History, RolloutRecord
from rollcluster.master.ipc import IpcServer, address_of
from rollcluster.master.processes.children import Children
from rollcluster.master.processes.driver import Driver
from rollcluster.master.processes.monitor import Monitor
from rollcluster.master.processes.recycling import Recycler
from rollcluster.master.processes.release import Release, ReleaseSetup
from rollcluster.master.processes.releases import Releases
from rollcluster.master.processes.supervisor import Supervisor
from rollcluster.master.processes.workers import Workers
from rollcluster.master.resources import Resources
from rollcluster.master.restart.preparation import Restart
from rollcluster.master.restart.state import RestartState, read_conversations
from rollcluster.master.rollout.events import Plan
from rollcluster.master.rollout.machine import Machine
from rollcluster.master.shutdown import Shutdown
from rollcluster.master.statistics import Statistics
from rollcluster.master.systemd import Notifier
from rollcluster.settings import Settings
from rollcluster.tasks.server.broker import Broker
from rollcluster.wire.template import Imported

if TYPE_CHECKING:
    from rollcluster.fleet.member import FleetMember as Fleet

log = logging.getLogger("rollcluster")

TICK = 0.25


class Master:
    """The parts, each built from those above it. They all run on one event loop."""

    def __init__(
        self,
        resources: Resources,
        state: RestartState,
        settings: Settings,
        listeners: Sequence[socket.socket],
        ipc_listener: socket.socket,
    ) -> None:
        name, app = resources.registration.name, resources.registration.app
        self.resources = resources
        self.address = address_of(ipc_listener)
        self.notifier = Notifier()
        self.access = Access(state.token)
        self.history = History(state.rollouts, state.rollout_keys)
        self.statistics = Statistics(state.totals, state.traffic, state.crashes, state.incidents)
        self.cache = CacheServer(settings, state.cache, state.fixed.get("cache_file"))
        self._hooks_have_run_for = state.generation if state.hooks_have_run else None

        # Processes
        self.machine = machine = Machine(state.generation, state.scaled)
        self.driver = driver = Driver(machine)
        self.children = Children(name, settings.graceful_timeout, state.process_groups)
        self.workers = workers = Workers(
            machine, driver, self.children, self.statistics, resources.log_writer, listeners
        )
        setup = ReleaseSetup(
            launch=state.launch,
            cluster=name,
            address=self.address,
            fixed=resources.settings.fixed(),
            children=self.children,
            driver=driver,
            log_writer=resources.log_writer,
            hooks=workers.hooks,
        )
        self.releases = releases = Releases(setup, settings, self.run_hooks, self.make_plan)
        self.supervisor = supervisor = Supervisor(
            machine, driver, releases, workers, self.history, self.statistics
        )
        self.monitor = Monitor(workers)
        self.recycler = Recycler(workers)
        self.shutdown = Shutdown(releases)

        # What the app's processes use
        node = settings.node or socket.gethostname()
        self.directory = Directory(
            node, app, resources.urls, machine, releases, supervisor, self.cache, state.registered
        )
        self.broker = Broker(supervisor.services, self.directory.own_first)
        conversations = read_conversations(state)
        self.broker.adopt(conversations.tasks)
        self.announcer = Announcer(
            resources,
            releases,
            workers,
            self.cache,
            self.directory,
            self.statistics,
            self.notifier,
            self.shutdown,
        )

        # What operators use
        self.restart = Restart(
            resources, supervisor, driver, releases, workers, self.children, self.broker
        )
        self.health = Health(
            machine, releases, workers, self.monitor, self.statistics, self.shutdown, listeners
        )
        self.service = ControlService(
            supervisor, releases, workers, self.restart, self.shutdown, self.health, self.access
        )
        self.fleet = self._build_fleet() if settings.cluster else None

        handlers = {
            **self.cache.handlers,
            **self.broker.handlers,
            **self.directory.handlers,
            **self.service.handlers,
            **(self.fleet.ipc_handlers if self.fleet else {}),
        }
        self.ipc = IpcServer(ipc_listener, handlers, conversations.unrouted)
        ticks = [
            self.children.tick,
            self.monitor.tick,
            self.recycler.tick,
            self.health.tick,
            workers.tick,
            releases.tick,
            supervisor.tick,
            self.cache.tick,
            self.broker.tick,
            self.directory.refresh,
            self.announcer.tick,
            self.notifier.tick,
        ]
        spawn(repeat(ticks))

    def make_plan(self, generation: int, imported: Imported) -> Plan:
        return Plan(generation, imported.pools, imported.settings.pause, imported.settings.canary)

    async def run_hooks(self, release: Release, record: RolloutRecord) -> None:
        if record.generation != self._hooks_have_run_for:
            await self.workers.run_before_release(release, record)

    def _build_fleet(self) -> "Fleet":
        try:
            from rollcluster.fleet.member import FleetMember as Fleet
        except ModuleNotFoundError:
            raise ConfigError("cluster needs nats-py; install rollcluster's `nats` extra") from None
        resources = self.resources
        app = resources.registration.app
        return Fleet(resources.settings, app, self.cache, self.broker, self.directory, self.service)


async def repeat(ticks: Sequence[Callable[[], None]]) -> None:
    while True:
        await asyncio.sleep(TICK)
        for tick in ticks:
            try:
                tick()
            except Exception:
                log.exception("%s failed", tick.__qualname__)
