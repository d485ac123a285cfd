"""The running master's first part of a restart: the trial, and clearing what cannot stay."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack

import msgspec

from rollcluster import wire
from rollcluster.common.background import spawn, wait_until
from rollcluster.common.descriptors import memory_file
from rollcluster.errors import NotRunning
from rollcluster.master.history import RolloutRecord
from rollcluster.master.processes.children import describe_exit
from rollcluster.master.processes.failures import ReleaseError, failure_of
from rollcluster.master.processes.janitor import signal_group
from rollcluster.master.processes.release import resolve_directory
from rollcluster.master.processes.supervisor import Supervisor
from rollcluster.master.processes.worker import WorkerProcess
from rollcluster.master.restart.fallback import command, read_whole
from rollcluster.master.restart.state import RestartState, Verdict, write_state
from rollcluster.tasks.server.broker import Broker
from rollcluster.wire.messages import SERVICE, SINGLETON, WEB, Failure

log = logging.getLogger("rollcluster")

PATIENCE = 1.0  # for what need not end, where others wait meanwhile
_BRIEF = 0.25
_TRIAL_ALLOWANCE = 30
_TRIAL_EXIT_WAIT = 5


class Successor(msgspec.Struct, frozen=True):
    """A master that has passed its trial."""

    python: str
    directory: str
    state: RestartState  # as it was tried
    verdict: Verdict


class Restart:
    def __init__(self, supervisor: Supervisor, broker: Broker) -> None:
        self.prepared: asyncio.Future[Successor] = asyncio.get_running_loop().create_future()
        self.before_workers_leave: Callable[[], None] = lambda: None
        self._supervisor = supervisor
        self._releases = supervisor.releases
        self._workers = supervisor.workers
        self._broker = broker
        self._preparing: tuple[asyncio.Task[None], RolloutRecord] | None = None
        supervisor.on_reset = lambda: self.abandon(Failure("it was abandoned by a reset"))

    def request(self) -> RolloutRecord:
        if self._supervisor.shutdown.is_requested:
            raise NotRunning("the cluster is stopping")
        record = self._supervisor.begin_restart()
        log.info("restart requested")
        record.note("trying the new master")
        self._preparing = spawn(self._prepare(record)), record
        return record

    def abandon(self, failure: Failure) -> None:
        """Go back to serving as before, unless it is too late for that."""
        if self._preparing and not self.prepared.done():
            (task, record), self._preparing = self._preparing, None
            task.cancel()
            self._broker.resume()
            self._supervisor.abandon_restart(record, failure)

    def take_back(self, failure: Failure) -> None:
        """The successor was prepared, but could not be executed."""
        self.prepared = asyncio.get_running_loop().create_future()
        self.abandon(failure)

    async def _prepare(self, record: RolloutRecord) -> None:
        try:
            successor = await self._run_trial(record.generation)
            await self._drain(SINGLETON)
            if successor.verdict.adopts_workers:
                await self._broker.finish_outside_calls(self._releases.settings.graceful_timeout)
            else:
                record.note("draining the workers, which cannot work with the new master")
                await self._drain_all()
        except Exception as error:
            self.abandon(failure_of(error))
        else:
            record.note("replacing the master")
            self.prepared.set_result(successor)

    async def _run_trial(self, generation: int) -> Successor:
        resources, children = self._supervisor.resources, self._supervisor.children
        launch, claims = resources.launch, resources.claims.held
        python, directory = resolve_directory(launch.python), os.path.realpath(launch.directory)
        with ExitStack() as files:
            verdict_file = memory_file("rollcluster-verdict")
            files.callback(os.close, verdict_file)
            state = RestartState(
                launch=launch,
                generation=generation,
                wire_version=wire.VERSION,
                fixed=msgspec.structs.asdict(resources.settings.fixed()),
                claims=claims,
                verdict_file=verdict_file,
            )
            state_file = write_state(state)
            files.callback(os.close, state_file)
            fds = [state_file, verdict_file, *(fd for c in claims.values() for fd in c.fds)]
            try:
                pid = children.start(command(python, state_file), directory, os.environ, fds)
            except OSError as error:
                reason = f"cannot start the new master: {error.strerror}: {error.filename}"
                raise ReleaseError(reason) from None
            code = await self._wait_for_trial(pid)
            text = read_whole(verdict_file)
        if not text:
            reason = f"the new master {describe_exit(code)}; see the standard error output"
            raise ReleaseError(reason)
        verdict = msgspec.json.decode(text, type=Verdict)
        if verdict.failure:
            raise ReleaseError(Failure(verdict.failure, verdict.traceback))
        return Successor(python, directory, state, verdict)

    async def _wait_for_trial(self, pid: int) -> int:
        """It has deadlines of its own. This one is for when it is frozen or broken."""
        settings, exited = self._releases.settings, self._supervisor.children.exit_of(pid)
        start_limit = self._releases.current.start_limit if self._releases.current else 0
        limit = 2 * start_limit + settings.release_timeout + settings.graceful_timeout
        try:
            await asyncio.wait([exited], timeout=limit + _TRIAL_ALLOWANCE)
        finally:
            if not exited.done():
                signal_group(pid, signal.SIGTERM)
                loop = asyncio.get_running_loop()
                timer = loop.call_later(_TRIAL_EXIT_WAIT, signal_group, pid, signal.SIGKILL)
                exited.add_done_callback(lambda _: timer.cancel())
        if not exited.done():
            raise ReleaseError(f"the new master had not started after {limit:g}s")
        return exited.result()

    async def _drain_all(self) -> None:
        """New requests wait from here on, so it begins when no request has been running long."""
        grace = self._releases.settings.graceful_timeout
        await wait_until(lambda: all(age < _BRIEF for age in self._ages_of_requests()), grace)
        await self._broker.finish_outside_calls(grace)
        web = self._withhold(WEB)
        await wait_until(self._is_web_idle, grace)
        self.before_workers_leave()
        # What is left are streams, and connections that cannot move.
        await wait_until(lambda: all(worker.is_gone for worker in web), PATIENCE)
        staying = [worker for worker in web if not worker.is_gone]
        await self._workers.stop_some(staying, time.monotonic() + PATIENCE)
        await self._drain(SERVICE)

    async def _drain(self, kind: str) -> None:
        deadline = time.monotonic() + self._releases.settings.graceful_timeout
        await self._workers.wait_until_gone(self._withhold(kind), deadline)

    def _withhold(self, kind: str) -> list[WorkerProcess]:
        """Empty the pools whose names begin with `kind`, and return their workers."""
        machine = self._supervisor.machine
        assert machine.current
        machine.withhold(pool for pool in machine.current.sizes if pool.startswith(kind))
        self._supervisor.advance()
        return [worker for worker in self._workers if worker.state.slot.pool.startswith(kind)]

    def _ages_of_requests(self) -> list[float]:
        """Streams may never end, so they do not count."""
        running = (each for worker in self._workers for each in worker.activity().running)
        return [time.monotonic() - each.began for each in running if not each.is_stream]

    def _is_web_idle(self) -> bool:
        web = [worker for worker in self._workers if worker.is_web]
        is_taking = any(worker.state.accepting or worker.activity().queued for worker in web)
        return not is_taking and not self._ages_of_requests()
