"""Commands that act on every host: those that are given `--all`."""

import asyncio
import itertools
import logging
import time
from contextlib import suppress
from copy import copy

from rollcluster.common.background import spawn
from rollcluster.control.model import HostRollback, RolloutStatus
from rollcluster.control.rollback import staying
from rollcluster.errors import CacheError, ConfigError, NotRunning, RollclusterError
from rollcluster.fleet.bus import Bus
from rollcluster.fleet.leases import FleetLease
from rollcluster.fleet.membership import Membership
from rollcluster.fleet.shared_cache import SharedCache
from rollcluster.master.history import History, RolloutRecord
from rollcluster.master.processes.supervisor import Supervisor
from rollcluster.wire import hosts as wire
from rollcluster.wire.messages import Failure

log = logging.getLogger("rollcluster")

_PAST = {"reload": "reloaded", "rollback": "rolled back"}
_PRESENT = {"reload": "reloading", "rollback": "rolling back"}
_ANSWERS_KEPT = 100
_RESET_WAIT = 5
_TOO_OLD = (
    "it runs rollcluster 0.2.0, and might go back too far; "
    "if the deploy reached it, run `rollcluster rollback` there"
)


class FleetCommands:
    def __init__(
        self, bus: Bus, membership: Membership, cache: SharedCache, supervisor: Supervisor
    ) -> None:
        self.history = History()
        self._bus = bus
        self._membership = membership
        self._cache = cache
        self._supervisor = supervisor
        self._app = supervisor.resources.registration.app
        self._ids = itertools.count(1)
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Queue[wire.Done]] = {}
        self._answers: dict[tuple[str, int], wire.Done | None] = {}  # None until it is done
        self._abandoned: RolloutStatus | None = None  # by a reset, while this host led it
        bus.handle(self._obey, wire.Roll, wire.Reset, wire.SwitchService)
        bus.handle(self._hear, wire.Done)

    def leading(self) -> RolloutStatus | None:
        return next((each for each in self.history.describe() if each.state == "running"), None)

    def rollouts(self) -> tuple[RolloutStatus, ...]:
        """Those that this host has led, the fleet's last, and the one that is running."""
        running = [beat.health.leading for beat in self._hosts().values()]
        last = self._cache.get_own("rollout", wire.LastRollout)
        known = [*running, last.status if last else None, *self.history.describe()]
        latest = {rollout.requested: rollout for rollout in known if rollout}
        return tuple(latest[requested] for requested in sorted(latest))

    def rollback_plan(self) -> tuple[HostRollback, ...]:
        hosts = {beat.node.name: beat.health for beat in self._hosts().values()}
        stay = staying(hosts)
        return tuple(
            HostRollback(
                host=name,
                release=host.release,
                returns_to=host.last_change.previous
                if host.last_change and name not in stay
                else None,
            )
            for name, host in hosts.items()
        )

    async def roll_all(self, kind: wire.RollKind, to: str | None) -> RolloutRecord:
        term = self._supervisor.releases.settings.cluster_lease
        lease = FleetLease(self._cache, "reload", self._bus.id, term)
        while not await lease.take():
            if lease.rival is None:
                raise NotRunning(f"cannot begin a {kind} of all hosts; check NATS, and try again")
            if lease.rival.host in self._membership.everyone():
                raise ConfigError("a rollout of all hosts is already running; wait for it")
            await asyncio.sleep(lease.rest)  # its holder has died, so it will run out
        hosts, record = self._hosts(), self.history.add(next(self._numbers), kind)
        for beat in hosts.values():
            record.set_host(beat.node.name, "waiting")
        for name in self._lost_hosts():
            record.skip_host(name)
        spawn(self._roll(kind, to, hosts, record, lease))
        return record

    async def reset_all(self) -> dict[str, str]:
        async def reset(id: str, name: str) -> None:
            done = await self._ask(id, wire.Reset(next(self._ids)))
            outcomes[name] = done.error or "reset"

        names = {id: beat.node.name for id, beat in self._hosts().items()}
        outcomes = dict.fromkeys(names.values(), "did not answer")
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(reset, names, names.values())), _RESET_WAIT)
        return outcomes | dict.fromkeys(self._lost_hosts(), "is out of reach")

    async def switch_service(self, name: str, on: bool) -> dict[str, str]:
        outcomes = {}
        for id, beat in self._membership.everyone().items():
            if name in beat.offers:
                done = await self._ask(id, wire.SwitchService(next(self._ids), name, on))
                outcomes[beat.node.label] = done.error or "done"
        if not outcomes:
            raise ConfigError(
                f"no host declares a service {name!r}; see `rollcluster service list`"
            )
        return outcomes

    def _hosts(self) -> dict[str, wire.Heartbeat]:
        """Those of this app by their ids, in the order of their names."""
        hosts = self._membership.everyone()
        in_order = sorted(hosts, key=lambda id: hosts[id].node.name)
        return {id: hosts[id] for id in in_order if hosts[id].node.app == self._app}

    def _lost_hosts(self) -> list[str]:
        lost = (beat.node for beat, _ in self._membership.lost())
        return sorted(node.name for node in lost if node.app == self._app)

    async def _roll(
        self,
        kind: wire.RollKind,
        to: str | None,
        hosts: dict[str, wire.Heartbeat],
        record: RolloutRecord,
        lease: FleetLease,
    ) -> None:
        """A reload stops at the first failure. A rollback saves as many hosts as it can."""
        failure, has_stopped = None, False
        healths = {id: beat.health for id, beat in hosts.items()}
        stay = staying(healths, to) if kind == "rollback" else set()
        async with lease.kept():
            for number, (id, beat) in enumerate(hosts.items()):
                name = beat.node.name
                if not has_stopped and (reason := self._reason_to_stop(record, lease)):
                    failure, has_stopped = Failure(reason), True
                if has_stopped:
                    outcome = f"not {_PAST[kind]}"
                elif id in stay:
                    outcome = "serves the earlier release already"
                else:
                    record.status.done, record.status.total = number, len(hosts)
                    record.set_host(name, _PRESENT[kind])
                    record.note(f"waiting for {name}")
                    self._membership.beat_soon()
                    done = await self._roll_host(id, beat, wire.Roll(next(self._ids), kind, to))
                    outcome = "reloaded" if kind == "reload" else f"rolled back to {done.release}"
                    if done.error:
                        outcome, has_stopped = f"failed: {done.error}", kind == "reload"
                        failure = failure or Failure(f"{name}: {done.error}", done.traceback)
                record.set_host(name, outcome)
                record.note(f"{name}: {outcome}")
            finished = RolloutRecord(copy(record.status))
            finished.finish(failure)
            with suppress(CacheError):
                await self._cache.put_own("rollout", wire.LastRollout(finished.status, {}))
        record.finish(failure)

    async def _roll_host(self, id: str, beat: wire.Heartbeat, order: wire.Roll) -> wire.Done:
        # A host of 0.2.0 ignores `to`, and does not tell its code, which `staying` goes by.
        if order.kind == "rollback" and beat.health.release and not beat.health.code:
            return wire.Done(order.id, _TOO_OLD)
        return await self._ask(id, order)

    def _reason_to_stop(self, record: RolloutRecord, lease: FleetLease) -> str | None:
        if self._abandoned and self._abandoned.generation == record.generation:
            return "it was abandoned by a reset"
        if time.monotonic() > lease.until:
            return "the fleet's lease was lost; check NATS, and try again"
        return None

    async def _ask(self, host: str, order: wire.Command) -> wire.Done:
        """Wait for as long as the host is there, since each stage of its work has a deadline."""
        if host == self._bus.id:
            return await self._carry_out(order)
        answers = self._waiting[order.id] = asyncio.Queue()
        try:
            while host in self._membership.others:
                self._bus.send(host, order)  # again and again, as it or its answer may be lost
                with suppress(TimeoutError):
                    return await asyncio.wait_for(answers.get(), 1)
        finally:
            del self._waiting[order.id]
        return wire.Done(order.id, "contact was lost, so its state is unknown; see its status")

    def _hear(self, _: str, done: wire.Done) -> None:
        if answers := self._waiting.get(done.id):
            answers.put_nowait(done)

    def _obey(self, host: str, order: wire.Command) -> None:
        async def obey() -> None:
            done = self._answers[host, order.id] = await self._carry_out(order)
            self._bus.send(host, done)

        if (host, order.id) not in self._answers:
            self._answers[host, order.id] = None
            if len(self._answers) > _ANSWERS_KEPT:
                del self._answers[next(iter(self._answers))]
            spawn(obey())
        elif done := self._answers[host, order.id]:
            self._bus.send(host, done)

    async def _carry_out(self, order: wire.Command) -> wire.Done:
        supervisor = self._supervisor
        try:
            if isinstance(order, wire.SwitchService):
                supervisor.switch_service(order.name, order.on)
                return wire.Done(order.id)
            if isinstance(order, wire.Reset):
                self._abandoned = self.leading()
                supervisor.reset()
                return wire.Done(order.id)
            record = (
                supervisor.reload()
                if order.kind == "reload"
                else await supervisor.rollback(order.to)
            )
        except RollclusterError as error:
            return wire.Done(order.id, str(error))
        except Exception:
            log.exception("a command for all hosts failed")
            return wire.Done(order.id, "its master failed; see its log")
        await record.wait()
        self._membership.beat_soon()  # a rollback that follows at once goes by the heartbeats
        await asyncio.sleep(0)
        if failure := record.failure:
            return wire.Done(order.id, failure.reason, failure.traceback)
        return wire.Done(order.id, generation=record.generation, release=record.status.release)
