"""Puts the master together, runs it until it is stopped, and cleans up."""

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, NoReturn

import uvloop

from rollcluster.cache.locks import LockKeeper
from rollcluster.cache.relay import Relay
from rollcluster.config.files import Files
from rollcluster.config.load import load
from rollcluster.errors import ConfigError, RollclusterError
from rollcluster.fleet.directory import Directory
from rollcluster.master import listeners
from rollcluster.master.autoreload import reload_on_change
from rollcluster.master.journal import Entry
from rollcluster.master.logbook import Logbook
from rollcluster.master.presence import Presence, write_pid_file
from rollcluster.master.supervisor import Supervisor
from rollcluster.master.switchboard import Switchboard
from rollcluster.master.systemd import Notifier
from rollcluster.tasks.broker import Broker
from rollcluster.wire import cache, fleet, tasks
from rollcluster.wire.messages import WEB, Launch, Steer
from rollcluster.worker import process

if TYPE_CHECKING:
    from rollcluster.fleet.member import Member

log = logging.getLogger("rollcluster")

TICK = 0.25
OPEN_FILES = 65536


def run(launch: Launch, first_template: tuple[int, socket.socket] | None = None) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, process.MASTERS_SIGNALS)  # until we have handlers
    try:
        with ExitStack() as cleanup:
            code = uvloop.run(Master(launch, cleanup).run(first_template))
    except RollclusterError as error:
        if first_template:
            os.kill(first_template[0], signal.SIGKILL)
            os.waitpid(first_template[0], 0)
        print(f"rollcluster: {error}", file=sys.stderr)
        code = error.exit_code
    sys.exit(code)


class Master:
    supervisor: Supervisor
    relay: Relay

    def __init__(self, launch: Launch, cleanup: ExitStack) -> None:
        """Claim everything that can be refused, and that may need root, before any app runs."""
        self.launch = launch
        self.settings = settings = load(launch.given, os.environ, Files())[0]
        self._cleanup = cleanup
        self._notifier = Notifier()
        self._stop_requested = asyncio.Event()
        _raise_open_files_limit()
        self.logbook = Logbook(settings)
        cleanup.callback(self.logbook.finish)
        self._listening = cleanup.enter_context(ExitStack())
        bound = listeners.open_listeners(settings, self._listening) if launch.serves_http else []
        self._listeners = [listener.fileno() for listener in bound]
        self.urls = [listeners.url(listener, bool(settings.certfile)) for listener in bound]
        self._admin = listeners.listen(settings.admin, cleanup) if settings.admin else None
        self.admin_url = self._admin and listeners.url(self._admin)
        self.log_index = settings.log_index and os.path.abspath(settings.log_index)
        self._control_sockets = []
        if settings.control_socket:
            mode, group = "660" if settings.control_group else "600", settings.control_group
            address = f"unix:{settings.control_socket}"
            self._control_sockets.append(listeners.listen(address, cleanup, mode=mode, group=group))
        if settings.pid:
            write_pid_file(settings.pid, cleanup)
        process.drop_privileges(settings.user, settings.group)
        self.logbook.open_index(settings)
        self._presence = Presence(settings.name, settings.node, launch.directory, cleanup)
        self._control_sockets.append(listeners.listen(f"unix:{self._presence.socket}", cleanup))
        self.name = self.logbook.cluster = self._presence.name
        self.app = self._presence.app
        process.set_title(self.name, "master")

    async def run(self, first_template: tuple[int, socket.socket] | None) -> int:
        switchboard = Switchboard()
        self.address = switchboard.address
        self.relay = Relay(self.settings.cache_max_size, self.settings.cache_timeout)
        self._handle_signals()
        self.supervisor = Supervisor(
            self.launch, self.settings, self.name, self.address, self._listeners
        )
        self.supervisor.on_rollout = self._rollout_changed
        self.broker = Broker(self.supervisor.services)
        self.directory = Directory(self)
        self.broker.nodes = lambda: (self.directory.own, *self.directory.nodes)
        self.fleet = await self._join_fleet()
        first = self.supervisor.start(first_template)
        await asyncio.sleep(0)  # the app's import begins now, and runs beside this one:
        from rollcluster.control.server import ControlServer

        control, locks = ControlServer(self), LockKeeper()
        switchboard.open(
            {
                cache.Join: lambda peer, _, pid: self.relay.join(peer, pid),
                cache.Lock: lambda peer, lock, _: locks.request(peer, lock.name),
                tasks.Describe: lambda peer, first, _: self.broker.attend_caller(peer, first),
                tasks.Submit: lambda peer, first, _: self.broker.attend_caller(peer, first),
                fleet.Register: lambda peer, change, _: self.directory.register(peer, change),
                fleet.Lease: lambda peer, lease, _: self.need_fleet().lend(peer, lease.name),
                tasks.Serve: self.broker.attend_worker,
                Steer: lambda peer, steer, _: control.steer(peer, steer),
            }
        )
        async with control.serving(self._control_sockets, self._admin):
            self._presence.publish(self.address)
            chores = [asyncio.create_task(self._tick(control.tick))]
            if self.settings.reload:
                watch = reload_on_change(
                    self.launch.directory,
                    self.settings,
                    self.supervisor.reload,
                    self._stop_requested,
                )
                chores.append(asyncio.create_task(watch))
            await self._stop_requested.wait()
            self._notifier.stopping()
            self._listening.close()
            await self.supervisor.stop()
            if self.fleet:
                await self.fleet.leave()
            for chore in chores:
                chore.cancel()
        self.supervisor.children.kill_all()
        return self._exit_code(first)

    def stop(self) -> None:
        if not self._stop_requested.is_set():
            if self.supervisor.machine.current:
                log.info("master stopping")
            self._stop_requested.set()

    def need_fleet(self) -> "Member":
        if self.fleet is None:
            raise ConfigError("this cluster is not in a fleet; leave out --all, or use --cluster")
        return self.fleet

    async def _join_fleet(self) -> "Member | None":
        if not self.settings.cluster:
            return None
        try:
            from rollcluster.fleet.member import Member
        except ModuleNotFoundError:
            raise ConfigError("cluster needs nats-py; install rollcluster's `nats` extra") from None
        member = Member(self)
        await member.join()
        return member

    async def _tick(self, tick_control: Callable[[], None]) -> None:
        ticks = [self.supervisor.tick, self.relay.expire, self.broker.tick, self.directory.refresh]
        ticks += [self._notifier.tick, tick_control, *([self.fleet.tick] if self.fleet else [])]
        while True:
            await asyncio.sleep(TICK)
            for tick in ticks:
                try:
                    tick()
                except Exception:
                    log.exception("a chore of the master failed")

    def _rollout_changed(self, entry: Entry) -> None:
        current = self.supervisor.machine.current
        if self.supervisor.machine.stopping:
            return
        if not entry.is_over:
            if current:
                self._notifier.reloading()
        elif current is None:
            self.stop()
        else:
            settings = self.supervisor.settings
            self.directory.refresh()
            self.logbook.set_level(settings)
            self.logbook.generation = current.generation
            self.relay.ledger.max_size = settings.cache_max_size
            self.relay.timeout = settings.cache_timeout
            failed = f"; reload failed: {entry.failure.reason}" if entry.failure else ""
            self._notifier.ready(f"generation {current.generation} is serving{failed}")
            if entry.generation == 1:
                self._announce()

    def _announce(self) -> None:
        log.info("serving on %s" if self.urls else "running%s", ", ".join(self.urls))
        if self.admin_url:
            log.info("dashboard on %s; `rollcluster token` prints its password", self.admin_url)

    def _exit_code(self, first: Entry) -> int:
        failure = first.failure
        if failure is None or not failure.exit_code:
            return 0
        if self.settings.log_file or self.settings.log_format == "json":
            log.error("cannot start: %s", f"{failure.reason}\n{failure.traceback}".strip())
        if self.settings.log_file or self.settings.log_format == "text":
            text = f"{failure.traceback}\nrollcluster: {failure.reason}".strip()
            self.logbook.finish()
            print(text, file=sys.stderr)
        return failure.exit_code

    def _handle_signals(self) -> None:
        def interrupt() -> None:
            self.supervisor.hurry() if self._stop_requested.is_set() else self.stop()

        def scale_by(change: int) -> None:
            self.supervisor.scale(WEB, self.supervisor.size(WEB) + change)

        handlers: dict[signal.Signals, Callable[[], object]] = {
            signal.SIGTERM: self.stop,
            signal.SIGINT: interrupt,
            signal.SIGHUP: lambda: self.supervisor.reload(),
            signal.SIGUSR2: lambda: self.supervisor.reload(),
            signal.SIGUSR1: self.logbook.reopen,
            signal.SIGTTIN: lambda: scale_by(+1),
            signal.SIGTTOU: lambda: scale_by(-1),
        }
        for number, handler in handlers.items():
            asyncio.get_running_loop().add_signal_handler(number, _obey, number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _obey(number: signal.Signals, handler: Callable[[], object]) -> None:
    try:
        handler()
    except RollclusterError as error:
        log.warning("%s ignored: %s", number.name, error)


def _raise_open_files_limit() -> None:
    """The usual 1024 is soon reached when idle connections stay for 75 s. Workers inherit this."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
