"""What can be asked of a cluster, be it by a command, the app, or another host."""

import asyncio
from typing import Any

import msgspec

from rollcluster.common.background import spawn
from rollcluster.control.access import Access
from rollcluster.control.health import Health, running_requests
from rollcluster.control.model import HostHealth, WorkerStacks
from rollcluster.errors import ConfigError, NotRunning
from rollcluster.master.history import RolloutRecord
from rollcluster.master.ipc import Handlers
from rollcluster.master.processes.monitor import SHUTDOWN_ALLOWANCE
from rollcluster.master.processes.releases import Releases
from rollcluster.master.processes.supervisor import Supervisor
from rollcluster.master.processes.worker import WorkerProcess
from rollcluster.master.processes.workers import Workers
from rollcluster.master.restart.preparation import Restart
from rollcluster.master.rollout.events import Failure
from rollcluster.master.shutdown import Shutdown
from rollcluster.settings import Service, Settings
from rollcluster.wire.messages import WEB, Steer, Steered
from rollcluster.wire.peer import Peer


class ControlService:
    def __init__(
        self,
        supervisor: Supervisor,
        releases: Releases,
        workers: Workers,
        restart: Restart,
        shutdown: Shutdown,
        health: Health,
        access: Access,
    ) -> None:
        self._supervisor = supervisor
        self._releases = releases
        self._workers = workers
        self._restart = restart
        self._shutdown = shutdown
        self._health = health
        self._access = access

    @property
    def handlers(self) -> Handlers:
        return {Steer: self._hear_steer}

    @property
    def settings(self) -> Settings:
        """Those of the release that serves."""
        return self._releases.settings

    def reload(self) -> RolloutRecord:
        return self._supervisor.reload()

    async def rollback(self, to: str | None) -> RolloutRecord:
        """Raises ConfigError with the reason if it is not possible."""
        return await self._supervisor.rollback(to)

    def restart(self) -> RolloutRecord:
        if self._shutdown.is_requested:
            raise NotRunning("the cluster is stopping")
        return self._restart.request()

    def reset(self) -> None:
        self._supervisor.reset()
        self._restart.abandon(Failure("it was abandoned by a reset"))

    def scale(self, workers: int) -> None:
        self._supervisor.scale(WEB, workers)

    def services(self) -> dict[str, tuple[Service, int]]:
        return self._supervisor.services()

    def switch_service(self, name: str, on: bool) -> None:
        self._supervisor.switch_service(name, on)

    def stop(self) -> float:
        """Returns the seconds that it may take."""
        self._shutdown.request()
        return self._shutdown.delay_left + self.settings.graceful_timeout + 2 * SHUTDOWN_ALLOWANCE

    def health(self) -> HostHealth:
        return self._health.summary()

    def token(self) -> str:
        return self._access.token(self.settings)

    def is_token(self, offered: str | None) -> bool:
        return self._access.is_token(offered, self.settings)

    async def stacks(self, wanted: str | None) -> list[WorkerStacks]:
        """Of all workers, or of those with that pid, slot, web slot number or pool."""
        started = [worker for worker in self._workers.in_order() if worker.pid]
        chosen = [worker for worker in started if wanted is None or wanted in _names(worker)]
        if wanted is not None and not chosen:
            known = ", ".join(f"{worker.state.slot} (pid {worker.pid})" for worker in started)
            raise ConfigError(f"there is no worker {wanted!r}; there are: {known or 'none'}")
        return await asyncio.gather(*map(_stacks_of, chosen))

    def _hear_steer(self, peer: Peer, steer: Steer, _pid: int) -> None:
        async def answer() -> None:
            steered = Steered(500, {"error": "the master failed; see its log"})
            try:
                steered = await self._steer(steer)
            except NotRunning as error:
                steered = Steered(503, {"error": str(error)})
            finally:
                peer.send(steered)

        spawn(answer())

    async def _steer(self, steer: Steer) -> Steered:
        caller = steer.caller
        if caller and (refusal := await self._access.refusal(caller, self.settings)):
            return Steered(403, {"error": refusal})
        if steer.action == "reset":
            self.reset()
            return Steered(200, {"state": "reset"})
        record = self.reload()
        if steer.wait:
            await record.wait()
        body: dict[str, Any] = msgspec.to_builtins(record.describe())
        if not (caller and self.is_token(caller.token)):  # a traceback can hold secrets
            body = {key: body[key] for key in ("generation", "state")}
        return Steered(status_of(record), body)


def status_of(record: RolloutRecord) -> int:
    if not record.is_over:
        return 202
    return 500 if record.failure else 200


def _names(worker: WorkerProcess) -> list[str]:
    slot = worker.state.slot
    names = [str(worker.pid), str(slot), slot.pool]
    return [*names, str(slot.number)] if worker.is_web else names


async def _stacks_of(worker: WorkerProcess) -> WorkerStacks:
    return WorkerStacks(
        worker=str(worker.state.slot),
        pid=worker.pid or 0,
        generation=worker.state.generation,
        state=worker.state.phase,
        running=running_requests(worker.activity()),
        stacks=await worker.dump_stacks(),
    )
