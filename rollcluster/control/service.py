"""What can be asked of a cluster, be it by a command, the app, or another host."""

from typing import Any

import msgspec

from rollcluster.common.background import spawn
from rollcluster.control.access import Access
from rollcluster.control.health import Health
from rollcluster.control.model import HostHealth
from rollcluster.errors import NotRunning
from rollcluster.master.history import RolloutRecord
from rollcluster.master.ipc import Handlers
from rollcluster.master.processes.releases import Releases
from rollcluster.master.processes.supervisor import Supervisor
from rollcluster.master.processes.workers import Workers
from rollcluster.master.restart.preparation import Restart
from rollcluster.master.rollout.events import Failure
from rollcluster.master.shutdown import Shutdown
from rollcluster.settings import Settings
from rollcluster.wire.messages import Steer, Steered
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
        self.waiting: dict[Peer, Steer] = {}  # a restart passes these to the next master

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

    def switch_service(self, name: str, on: bool) -> None:
        self._supervisor.switch_service(name, on)

    def health(self) -> HostHealth:
        return self._health.summary()

    def _hear_steer(self, peer: Peer, steer: Steer, _pid: int) -> None:
        async def answer() -> None:
            steered = Steered(500, {"error": "the master failed; see its log"})
            try:
                steered = await self._steer(steer)
            except NotRunning as error:
                steered = Steered(503, {"error": str(error)})
            finally:
                del self.waiting[peer]
                peer.send(steered)

        self.waiting[peer] = steer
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
        body: dict[str, Any] = msgspec.to_builtins(record.status)
        if not (caller and self._access.is_token(caller.token, self.settings)):
            # A traceback can hold secrets.
            body = {key: body[key] for key in ("generation", "state")}
        return Steered(status_of(record), body)


def status_of(record: RolloutRecord) -> int:
    if not record.is_over:
        return 202
    return 500 if record.failure else 200
