"""The two sides of the exec: what the old master gathers, and how the new one takes it up."""

import asyncio
import logging
import os
import signal
from typing import TYPE_CHECKING, NoReturn

import msgspec

from rollcluster.common.background import wait_until
from rollcluster.master.processes.adoption import RunningProcesses
from rollcluster.master.restart import changes
from rollcluster.master.restart.preparation import PATIENCE, Successor, command
from rollcluster.master.restart.state import RestartState, write_state
from rollcluster.master.rollout import events as e
from rollcluster.master.signals import hold_signals
from rollcluster.wire.messages import SERVICE

if TYPE_CHECKING:
    from rollcluster.master.main import Master

log = logging.getLogger("rollcluster")

_KILL_WAIT = 5


async def hand_over(master: "Master", successor: Successor) -> NoReturn:
    """Become the successor. There is no way back, so a stop is left for it to carry out."""
    hold_signals()
    await asyncio.sleep(0.01)  # for a signal that has been caught, but not yet handled
    await _settle(master)
    # From here on nothing is awaited, so nothing changes.
    if master.shutdown.is_requested:
        signal.raise_signal(signal.SIGTERM)
    processes = _running_processes(master) if successor.verdict.adopts_workers else None
    state = msgspec.structs.replace(
        successor.state,
        verdict_file=None,
        claims=master.resources.claims.held,
        token=master.access.generated,
        connections=tuple(master.workers.connections.held),
        process_groups=tuple(master.children.groups),
        processes=msgspec.msgpack.encode(processes) if processes else None,
        hooks_have_run=successor.verdict.hooks_have_run,
        scaled=master.machine.scaled,
        registered=master.directory.own.registered,
        rollouts=master.history.describe(),
        rollout_keys=master.history.keys,
        totals=master.statistics.totals,
        traffic=tuple(master.statistics.traffic),
        crashes=tuple(master.statistics.crashes),
        incidents=tuple(master.statistics.incidents.all),
        cache=tuple(master.cache.hand_over()),
    )
    state_file = write_state(state)
    fds = [state_file, *state.cache, *(connection.fd for connection in state.connections)]
    fds += (fd for claim in state.claims.values() for fd in claim.fds)
    fds += processes.fds() if processes else ()
    for fd in fds:
        os.set_inheritable(fd, True)
    master.resources.log_writer.finish()
    master.children.let_go()
    os.chdir(successor.directory)
    environ = {**os.environ, **master.notifier.variables}
    os.execve(successor.python, command(successor.python, state_file), environ)


def adopt(master: "Master", state: RestartState) -> None:
    """Take up what the last master left running."""
    try:
        changes.update_sockets(state, master.resources)
    except OSError as error:
        log.error("a socket keeps its old settings: %s; stop and start to apply them", error)
    master.workers.connections.hold(state.connections)
    if state.processes is None:
        return
    running = msgspec.msgpack.decode(state.processes, type=RunningProcesses)
    release = master.releases.adopt(running.plan.generation, running.release)
    for worker in running.workers:
        master.workers.adopt(worker, release)
    states = [worker.state for worker in running.workers]
    # A service's workers have lost their connection to the broker.
    services = frozenset(pool for pool in running.plan.sizes if pool.startswith(SERVICE))
    master.driver.post(e.Adopted(running.plan, states, running.last_key, replaced=services))
    master.workers.connections.place_held()
    master.announcer.took_over(release)


async def _settle(master: "Master") -> None:
    """Return at a moment when no message is halfway between the master and another process."""

    def is_quiet() -> bool:
        release = master.releases.current
        template = release.template if release else None
        return (
            all(worker.can_be_handed_over for worker in master.workers)
            and (template is None or template.peer.is_between_messages)
            and master.workers.connections.is_idle
        )

    master.driver.post(e.WorkersPinned(park_web=False))
    grace = master.releases.settings.graceful_timeout
    await wait_until(lambda: master.broker.is_idle, grace)
    if await wait_until(lambda: is_quiet() and master.broker.is_idle, 2 * PATIENCE):
        return
    for worker in master.workers:
        if not worker.can_be_handed_over:
            worker.kill("it was starting, or did not answer, when the master was replaced")
    await wait_until(is_quiet, _KILL_WAIT)


def _running_processes(master: "Master") -> RunningProcesses:
    assert master.machine.current and master.releases.current  # noqa: PT018
    return RunningProcesses(
        plan=master.machine.current,
        release=master.releases.current.hand_over(),
        workers=[worker.hand_over() for worker in master.workers if worker.can_be_handed_over],
        last_key=master.machine.slots.new_key(),
    )
