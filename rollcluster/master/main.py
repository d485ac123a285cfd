"""The master process from start to exit. It builds the parts, and hands each what it needs.

`start` executes this module, to become the master without the app's memory.
"""

import asyncio
import logging
import socket
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
import uvloop

from rollcluster.cache.server.server import CacheServer
from rollcluster.common import process
from rollcluster.common.background import keep_running, spawn
from rollcluster.control.access import Access
from rollcluster.control.health import Health
from rollcluster.control.service import ControlService
from rollcluster.errors import ConfigError, RollclusterError
from rollcluster.master.announcer import Announcer
from rollcluster.master.autoreload import reload_on_change
from rollcluster.master.claims import Claims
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
from rollcluster.master.resources import Resources, read_settings
from rollcluster.master.restart import succession
from rollcluster.master.restart.preparation import Restart
from rollcluster.master.restart.state import RestartState, read_whole
from rollcluster.master.rollout.events import Failure, Plan
from rollcluster.master.rollout.machine import Machine
from rollcluster.master.shutdown import Shutdown
from rollcluster.master.signals import handle_signals, hold_signals
from rollcluster.master.statistics import Statistics
from rollcluster.master.systemd import Notifier
from rollcluster.settings import Settings
from rollcluster.tasks.server.broker import Broker
from rollcluster.wire.template import Imported, Launch

if TYPE_CHECKING:
    from rollcluster.control.server import ControlServer
    from rollcluster.fleet.member import FleetMember as Fleet

log = logging.getLogger("rollcluster")

TICK = 0.25


def run(launch: Launch) -> NoReturn:
    take_over(RestartState(launch=launch))


def take_over(state: RestartState) -> NoReturn:
    hold_signals()
    try:
        with ExitStack() as cleanup:
            settings = read_settings(state.launch)
            resources = Resources(state.launch, settings, Claims(state.claims), cleanup)
            process.set_title(resources.registration.name, "master")
            failure = uvloop.run(_serve(resources, state))
            if failure and failure.exit_code:
                _report(failure, resources)
    except RollclusterError as error:
        print(f"rollcluster: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    sys.exit(failure.exit_code if failure else 0)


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
        self.cache = CacheServer(settings, state.cache)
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
            on_fork_report=workers.hear_of_fork,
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
        self.ipc = IpcServer(ipc_listener, handlers)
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
        spawn(_repeat(ticks))

    def make_plan(self, generation: int, imported: Imported) -> Plan:
        return Plan(generation, imported.pools, imported.settings.pause, imported.settings.canary)

    async def run_hooks(self, release: Release, record: RolloutRecord) -> None:
        if record.generation != self._hooks_have_run_for:
            await self.workers.run_before_release(release, record)

    def build_control(self) -> "ControlServer":
        from rollcluster.control.api import ControlApi
        from rollcluster.control.server import ControlServer
        from rollcluster.control.status import StatusReader

        status = StatusReader(
            resources=self.resources,
            machine=self.machine,
            releases=self.releases,
            workers=self.workers,
            monitor=self.monitor,
            recycler=self.recycler,
            history=self.history,
            statistics=self.statistics,
            health=self.health,
            cache=self.cache,
            broker=self.broker,
            directory=self.directory,
            fleet=self.fleet,
        )
        api = ControlApi(
            service=self.service,
            status=status,
            health=self.health,
            history=self.history,
            statistics=self.statistics,
            broker=self.broker,
            directory=self.directory,
            registration=self.resources.registration,
            fleet=self.fleet,
        )
        return ControlServer(api, self.resources)

    def _build_fleet(self) -> "Fleet":
        try:
            from rollcluster.fleet.member import FleetMember as Fleet
        except ModuleNotFoundError:
            raise ConfigError("cluster needs nats-py; install rollcluster's `nats` extra") from None
        resources = self.resources
        app = resources.registration.app
        return Fleet(resources.settings, app, self.cache, self.broker, self.directory, self.service)


async def import_control() -> None:
    """Its libraries load slowly, so that happens beside the app's import and the workers' needs."""
    await asyncio.to_thread(import_module, "rollcluster.control.server")


async def _serve(resources: Resources, state: RestartState) -> Failure | None:
    """Run until stopped or replaced. Returns the failure of the start, if nothing ever served."""
    # Only the main thread may take signals, or it could not hold them back for a restart.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(initializer=hold_signals))
    settings = resources.settings
    master = Master(resources, state, settings, resources.listeners, resources.ipc_listener)
    try:
        first = await _start(master, state)
        await import_control()
        async with master.build_control():
            await _wait_for_the_end(master)
            is_restart = master.restart.prepared.done()
            if not is_restart:
                await _stop(master)
        if master.fleet:
            await master.fleet.leave(restarting=is_restart)
        if is_restart:
            await succession.hand_over(master, master.restart.prepared.result())
    finally:
        master.children.kill_all()
        master.cache.close()
    return first.failure if first and not master.releases.current else None


async def _start(master: Master, state: RestartState) -> RolloutRecord | None:
    resources, supervisor, shutdown = master.resources, master.supervisor, master.shutdown
    supervisor.watch(master.announcer.follow)
    resources.registration.publish(master.address)
    succession.adopt(master, state)
    handle_signals(supervisor, shutdown, resources.log_writer)
    spawn(_repeat([resources.registration.tick]))
    if master.fleet:
        spawn(_repeat([master.fleet.tick]))
        try:
            await master.fleet.join()
        except ConfigError as error:
            if state.generation == 1:
                raise
            log.error("%s", error)  # after a restart, to exit would be to take the site down
    if shutdown.is_requested:
        return None
    first = supervisor.start()
    if master.history.get(first.generation + 1):  # it was asked for during the restart
        supervisor.reload()
    if resources.settings.reload:
        watched = state.launch.directory, resources.settings
        keep_running(
            "watching the files",
            lambda: reload_on_change(*watched, supervisor.reload, shutdown.requested),
        )
    return first


async def _wait_for_the_end(master: Master) -> None:
    stop = asyncio.ensure_future(master.shutdown.requested.wait())
    ends: list[asyncio.Future[Any]] = [stop, master.restart.prepared]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    stop.cancel()


async def _stop(master: Master) -> None:
    master.notifier.stopping()
    master.restart.abandon(Failure("the cluster is stopping"))
    await master.shutdown.wait_out_delay()
    master.resources.stop_listening()
    await master.supervisor.stop()


async def _repeat(ticks: Sequence[Callable[[], None]]) -> None:
    while True:
        await asyncio.sleep(TICK)
        for tick in ticks:
            try:
                tick()
            except Exception:
                log.exception("%s failed", tick.__qualname__)


def _report(failure: Failure, resources: Resources) -> None:
    """Tell the log, if that is read elsewhere, and the terminal, unless that expects JSON."""
    settings = resources.settings
    if settings.log_file or settings.log_format == "json":
        log.error("cannot start: %s", f"{failure.reason}\n{failure.traceback}".strip())
    if settings.log_file or settings.log_format == "text":
        resources.log_writer.finish()
        print(f"{failure.traceback}\nrollcluster: {failure.reason}".strip(), file=sys.stderr)


if __name__ == "__main__":
    with open(int(sys.argv[1]), "rb") as file:
        described = msgspec.msgpack.decode(read_whole(file.fileno()), type=Launch)
    run(described)
