"""The two sides of the exec: what the old master gathers, and how the new one takes it up."""

import asyncio
import logging
import os
import signal
import sys
from contextlib import ExitStack
from typing import NoReturn

import msgspec

from rollcluster.common.background import wait_until
from rollcluster.master.parts import Master
from rollcluster.master.processes.adoption import RunningProcesses
from rollcluster.master.processes.children import Janitor
from rollcluster.master.processes.failures import failure_of
from rollcluster.master.processes.release import Release, resolve_directory
from rollcluster.master.restart import changes
from rollcluster.master.restart.fallback import command
from rollcluster.master.restart.preparation import PATIENCE, Successor
from rollcluster.master.restart.state import Conversations, RestartState, write_state
from rollcluster.master.signals import hold_signals

log = logging.getLogger("rollcluster")

_KILL_WAIT = 5
_OWN_PYTHON = resolve_directory(sys.executable)  # now, before a deploy repoints a symlink


async def replace_master(master: Master, successor: Successor) -> None:
    """Become the successor. This returns only if that has failed, and this master serves on."""
    hold_signals()
    try:
        await asyncio.sleep(0.01)  # for a signal that has been caught, but not yet handled
        master.machine.pin_workers()
        await _wait_for_quiet(master)
        if master.fleet:  # last, as cache calls wait from here on
            await master.fleet.pause()
            await _wait_for_quiet(master)
        _execute(master, successor)
    except Exception as error:
        log.exception("the master could not be replaced")
        if master.fleet:
            master.fleet.resume()
        master.restart.take_back(failure_of(error))
        signal.pthread_sigmask(signal.SIG_SETMASK, [])


def adopt(master: Master, state: RestartState) -> None:
    """Take up what the last master left running. Another try must still be possible after it."""
    master.workers.connections.held += state.connections
    master.releases.serving, master.releases.previous = state.serving, state.previous
    if state.processes is None:
        return
    running = msgspec.msgpack.decode(state.processes, type=RunningProcesses)
    templates = master.supervisor.templates
    templates.adopt(running.templates, running.last_age)
    master.releases.current = release = Release.adopt(templates, running.release)
    master.releases.kept = Release.adopt(templates, running.kept) if running.kept else None
    for worker in running.workers:
        master.workers.adopt(worker, release)
    master.machine.adopt(running.plan, [worker.state for worker in running.workers])


def commit(master: Master, state: RestartState) -> None:
    """The steps of taking over that cannot be taken back. None of them can end the master."""
    master.resources.claims.own()
    if state.janitor:
        master.supervisor.children.relieve(Janitor(*state.janitor))
    master.cache.commit()
    master.directory.refresh()
    try:
        changes.update_sockets(state, master.resources)
    except OSError as error:
        log.error("a socket keeps its old settings: %s; stop and start to apply them", error)
    master.supervisor.advance()
    master.workers.connections.place_held()


async def _wait_for_quiet(master: Master) -> None:
    """Return at a moment when no message is halfway between the master and a worker."""

    def is_quiet() -> bool:
        return (
            all(worker.can_be_handed_over for worker in master.workers)
            and all(template.peer.is_between_messages for template in master.supervisor.templates)
            and master.workers.connections.is_idle
        )

    if await wait_until(is_quiet, 2 * PATIENCE):
        return
    for worker in master.workers:
        if not worker.can_be_handed_over:
            worker.kill("it was starting, or did not answer, when the master was replaced")
    await wait_until(is_quiet, _KILL_WAIT)


def _execute(master: Master, successor: Successor) -> NoReturn:
    """Nothing is awaited here, so nothing changes. An exception takes back every step."""
    with ExitStack() as undo:
        master.resources.log_writer.flush()
        cache = undo.enter_context(master.cache.handing_over(successor.verdict.cache_layout))
        state, fds = _gather(master, successor)
        state = msgspec.structs.replace(state, cache=tuple(cache))
        state_file = write_state(state)
        undo.callback(os.close, state_file)
        for fd in state_file, *state.cache, *fds:
            os.set_inheritable(fd, True)
            undo.callback(os.set_inheritable, fd, False)
        here = os.open(".", os.O_PATH)
        undo.callback(os.close, here)
        os.chdir(successor.directory)
        undo.callback(os.fchdir, here)
        if master.shutdown.is_requested:  # it is left for the successor to carry out
            signal.raise_signal(signal.SIGTERM)
        environ = {**os.environ, **master.notifier.variables}
        os.execve(successor.python, command(successor.python, state_file), environ)


def _gather(master: Master, successor: Successor) -> tuple[RestartState, list[int]]:
    """With the descriptors that the state names."""
    children = master.supervisor.children
    state = msgspec.structs.replace(
        successor.state,
        verdict_file=None,
        claims=master.resources.claims.held,
        token=master.access.generated,
        connections=tuple(master.workers.connections.held),
        process_groups=tuple(children.groups),
        janitor=children.janitor,
        serving=master.releases.serving,
        previous=master.releases.previous,
        hooks_have_run=successor.verdict.hooks_have_run,
        scaled=master.machine.scaled,
        registered=master.directory.own.registered,
        rollouts=master.history.describe(),
        rollout_keys=master.history.keys,
        totals=master.statistics.totals,
        traffic=tuple(master.statistics.traffic),
        crashes=tuple(master.statistics.crashes),
        incidents=tuple(master.statistics.incidents.all),
    )
    fds = [connection.fd for connection in state.connections]
    fds += (fd for claim in state.claims.values() for fd in claim.fds)
    if children.janitor:
        fds.append(children.janitor.input)
    if successor.verdict.adopts_workers:
        processes = _running_processes(master)
        unrouted = master.ipc.hand_over(master.service.waiting)
        conversations = Conversations(master.broker.hand_over(), tuple(unrouted))
        fds += *processes.fds(), *conversations.fds()
        state = msgspec.structs.replace(
            state,
            fallback_pythons=(_OWN_PYTHON, successor.python),
            processes=msgspec.msgpack.encode(processes),
            conversations=msgspec.msgpack.encode(conversations),
        )
    return state, fds


def _running_processes(master: Master) -> RunningProcesses:
    assert master.machine.current and master.releases.current  # noqa: PT018
    templates, kept = master.supervisor.templates, master.releases.kept
    return RunningProcesses(
        plan=master.machine.current,
        release=master.releases.current.hand_over(),
        kept=kept.hand_over() if kept else None,
        templates=[template.hand_over() for template in templates],
        workers=[worker.hand_over() for worker in master.workers if worker.can_be_handed_over],
        last_age=templates.last_age,
    )
