"""The master process from start to exit.

`start` executes this module, to become the master without the app's memory.
"""

import asyncio
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import msgspec
import uvloop

from rollcluster.common import process
from rollcluster.common.background import keep_running, spawn
from rollcluster.control.server import ControlServer
from rollcluster.errors import ConfigError, RollclusterError
from rollcluster.master.announcer import Announcer
from rollcluster.master.autoreload import reload_on_change
from rollcluster.master.claims import Claims
from rollcluster.master.history import RolloutRecord
from rollcluster.master.parts import Master, repeat
from rollcluster.master.resources import Resources, read_settings
from rollcluster.master.restart import changes, succession
from rollcluster.master.restart.fallback import Fallback, read_whole
from rollcluster.master.restart.preparation import Successor
from rollcluster.master.restart.state import RestartState
from rollcluster.master.signals import handle_signals, hold_signals
from rollcluster.settings import Settings
from rollcluster.wire.messages import Failure
from rollcluster.wire.template import Launch

log = logging.getLogger("rollcluster")

_LONGEST_PAUSE = 10


def run(launch: Launch, settings: Settings | None = None) -> NoReturn:
    take_over(RestartState(launch=launch), settings)


def take_over(
    state: RestartState, settings: Settings | None, fallback: Fallback | None = None
) -> NoReturn:
    hold_signals()
    try:
        settings = settings or read_settings(state.launch)
        with ExitStack() as cleanup:
            failure = uvloop.run(_serve(state, settings, fallback, cleanup))
    except RollclusterError as error:
        print(f"rollcluster: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    sys.exit(failure.exit_code if failure else 0)


async def _serve(
    state: RestartState, settings: Settings, fallback: Fallback | None, cleanup: ExitStack
) -> Failure | None:
    """Run until stopped or replaced. Returns the failure of the start, if nothing ever served."""
    # Only the main thread may take signals, or it could not hold them back for a restart.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(initializer=hold_signals))
    master = _build(state, settings, fallback, cleanup)
    try:
        first = await _start(master, state, fallback)
        while True:
            async with ControlServer(master):
                if (successor := await _wait_for_the_end(master)) is None:
                    await _stop(master)
                    break
            await succession.replace_master(master, successor)
        if master.fleet:
            await master.fleet.leave()
    finally:
        master.supervisor.children.kill_all()
        master.cache.close()
    failure = first.failure if first and not fallback and not master.releases.current else None
    if failure and failure.exit_code:
        _report(failure, master.resources)
    return failure


def _build(
    state: RestartState, settings: Settings, fallback: Fallback | None, cleanup: ExitStack
) -> Master:
    """The loop does not turn meanwhile, so a failure leaves every message for the next try."""
    try:
        resources = Resources(state.launch, settings, Claims(state.claims), cleanup)
        process.set_title(resources.registration.name, "master")
        master = Master(resources, state)
        succession.adopt(master, state)
    except Exception as error:
        if fallback is None:
            raise
        with suppress(Exception):
            cleanup.close()
        fallback.try_again(error)
    if fallback:
        fallback.dismiss()
    succession.commit(master, state)
    return master


async def _start(
    master: Master, state: RestartState, fallback: Fallback | None
) -> RolloutRecord | None:
    resources, supervisor, shutdown = master.resources, master.supervisor, master.shutdown
    announcer = Announcer(master)
    resources.registration.publish(master.address)
    handle_signals(supervisor)
    spawn(repeat([announcer.tick, resources.registration.tick]))
    if master.fleet:
        spawn(repeat([master.fleet.tick]))
        try:
            await master.fleet.join()
        except ConfigError as error:
            if fallback is None:
                raise
            log.error("%s", error)  # after a restart, to exit would be to take the site down
    if shutdown.is_requested:
        return None
    if fallback and not fallback.reason:
        master.history[state.generation].note("the new master has taken over")
    first = supervisor.start()
    if fallback and fallback.reason:
        reason = f"the new master failed, so the last one's settings hold: {fallback.reason}"
        master.machine.loaded(first.generation, Failure(reason))
        supervisor.advance()
    if fallback:
        spawn(_see_restart_through(master, state, first))
    if resources.settings.reload:
        watched = state.launch.directory, resources.settings
        keep_running(
            "watching the files",
            lambda: reload_on_change(*watched, supervisor.reload, shutdown.requested),
        )
    return first


async def _see_restart_through(master: Master, state: RestartState, record: RolloutRecord) -> None:
    """Whatever becomes of the app's reload, every address must end up served."""
    await record.wait()
    if record.failure and "bind" in changes.changed(state, master.resources.settings):
        for worker in master.workers:
            if worker.is_web:
                master.workers.recycle(worker, "the addresses have changed")
    pause = 0.25
    while record.failure and not master.releases.current:  # to exit would be to lose the cache
        failure, master.health.start_failure = record.failure, record.failure.reason
        log.error("nothing serves: %s; trying again%s", failure.reason, failure.below)
        await asyncio.sleep(pause)
        if master.shutdown.is_requested or master.releases.current:
            return
        record, pause = master.supervisor.reload(), min(2 * pause, _LONGEST_PAUSE)
        await record.wait()


async def _wait_for_the_end(master: Master) -> Successor | None:
    stop, prepared = spawn(master.shutdown.requested.wait()), master.restart.prepared
    ends: list[asyncio.Future[Any]] = [stop, prepared]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    stop.cancel()
    return prepared.result() if prepared.done() else None


async def _stop(master: Master) -> None:
    master.notifier.stopping()
    master.restart.abandon(Failure("the cluster is stopping"))
    await master.shutdown.wait_out_delay()
    resources, connections = master.resources, master.workers.connections
    if not master.releases.settings.certfile:  # the master speaks no TLS
        connections.turn_away_backlog(resources.own_listeners(), resources.settings.backlog + 1)
    resources.stop_listening()
    await master.supervisor.stop()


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
