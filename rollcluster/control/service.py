"""Answers the app's processes when they ask for a reload or a reset, for themselves or a caller."""

import msgspec

from rollcluster.common.background import spawn
from rollcluster.control.access import Access
from rollcluster.errors import NotRunning
from rollcluster.master.history import RolloutRecord
from rollcluster.master.ipc import Handlers
from rollcluster.master.processes.supervisor import Supervisor
from rollcluster.wire.messages import Steer, Steered
from rollcluster.wire.peer import Peer


class ControlService:
    def __init__(self, supervisor: Supervisor, access: Access) -> None:
        self._supervisor = supervisor
        self._access = access
        self.waiting: dict[Peer, Steer] = {}  # a restart passes these to the next master

    @property
    def handlers(self) -> Handlers:
        return {Steer: self._hear_steer}

    def end_waits(self) -> None:
        """A restart is about to end their workers, so they are told that the rollout is queued."""
        for peer, steer in self.waiting.items():
            if steer.generation:
                peer.send(Steered(202, {"generation": steer.generation, "state": "queued"}))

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
        supervisor, caller = self._supervisor, steer.caller
        if caller and (refusal := await self._access.refusal(caller)):
            return Steered(403, {"error": refusal})
        if steer.action == "reset":
            supervisor.reset()
            return Steered(200, {"state": "reset"})
        # One that the last master has passed on waits for the rollout that it asked for there.
        record = supervisor.history.get(steer.generation) or supervisor.reload()
        steer.generation = record.generation
        if steer.wait:
            await record.wait()
        if caller and self._access.is_token(caller.token):
            return Steered(status_of(record), msgspec.to_builtins(record.status))
        # The rest is not for everyone, since a traceback can hold secrets.
        outcome = {"generation": record.generation, "state": record.status.state}
        return Steered(status_of(record), outcome)


def status_of(record: RolloutRecord) -> int:
    if not record.is_over:
        return 202
    return 500 if record.failure else 200
