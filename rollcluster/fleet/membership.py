"""Who is in the fleet. Each host says so once a second, and none is special."""

import asyncio
import logging
import time
from collections.abc import Callable

from rollcluster.control.model import HostStatus
from rollcluster.fleet.bus import EVERYONE, Bus
from rollcluster.wire import hosts as wire

log = logging.getLogger("rollcluster")

BEAT_EVERY = 1.0
DROP_AFTER = 3.5
_SHOW_LOST_FOR = 3600
_LOST_KEPT = 100


class Membership:
    def __init__(
        self, bus: Bus, describe: Callable[[], wire.Heartbeat], on_change: Callable[[], None]
    ) -> None:
        self.others: dict[str, wire.Heartbeat] = {}  # by bus id, oldest first
        self._bus = bus
        self._describe = describe
        self._on_change = on_change
        self._heard: dict[str, float] = {}
        self._lost: dict[str, tuple[wire.Heartbeat, float]] = {}  # with no goodbye, by label
        self._beaten = time.monotonic()  # 0 while a beat is due
        self._has_left = False
        self._is_connected = False
        self._last_deaf = time.monotonic()
        bus.handle(self._hear, wire.Heartbeat)
        bus.handle(self._hear_goodbye, wire.Goodbye)

    def everyone(self) -> dict[str, wire.Heartbeat]:
        return {self._bus.id: self._describe()} | self.others

    def lost(self) -> list[tuple[wire.Heartbeat, float]]:
        """Each one's last heartbeat, and its time."""
        return [(beat, at) for beat, at in self._lost.values() if time.time() < at + _SHOW_LOST_FOR]

    def hosts(self) -> tuple[HostStatus, ...]:
        """A silence says nothing of a host unless we could have heard it."""
        could_hear = time.monotonic() - self._last_deaf > DROP_AFTER
        hosts = {}
        for beat, at in [*self.lost(), *((beat, None) for beat in self.others.values())]:
            is_known = could_hear or (self._is_connected and at is None)
            hosts[beat.node.label] = HostStatus(
                name=beat.node.name,
                app=beat.node.app,
                generation=beat.node.generation,
                state="unknown" if not is_known else "lost" if at else beat.health.state,
                health=beat.health,
                lost_at=at if is_known else None,
            )
        return tuple(hosts[label] for label in sorted(hosts))

    def beat_soon(self) -> None:
        if self._beaten:
            self._beaten = 0
            asyncio.get_running_loop().call_soon(self._beat)

    def tick(self, is_connected: bool) -> None:
        now, self._is_connected = time.monotonic(), is_connected
        if not is_connected:
            self._last_deaf = now
        if now - self._beaten > BEAT_EVERY - 0.1:
            self._beat()
        for id in [id for id, heard in self._heard.items() if now - heard > DROP_AFTER]:
            beat = self.others[id]
            self._drop(id, "went silent")
            if all(other.node.label != beat.node.label for other in self.others.values()):
                self._lost[beat.node.label] = beat, time.time() - DROP_AFTER
        while len(self._lost) > _LOST_KEPT:
            del self._lost[next(iter(self._lost))]

    def leave(self) -> None:
        self._has_left = True
        self._bus.send(EVERYONE, wire.Goodbye())

    def rejoin(self) -> None:
        self._has_left = False

    def _beat(self) -> None:
        self._beaten = time.monotonic()
        if not self._has_left:
            self._bus.send(EVERYONE, self._describe())

    def _hear(self, id: str, heartbeat: wire.Heartbeat) -> None:
        before, node = self.others.get(id), heartbeat.node
        self.others[id], self._heard[id] = heartbeat, time.monotonic()
        if before is None:
            log.info("node joined: %s of %s", node.name, node.app)
            if node.label == self._describe().node.label:
                log.error("another host of this app is named %s too; give each a --node", node.name)
            self._is_connected = True
            self._lost.pop(node.label, None)
            self.beat_soon()  # so that a newcomer need not wait to learn of us
        if heartbeat != before:
            self._on_change()

    def _hear_goodbye(self, id: str, _: wire.Goodbye) -> None:
        # A moment later: its last answers come by another subscription, and may be behind.
        asyncio.get_running_loop().call_later(0.05, self._drop, id, "stopped")

    def _drop(self, id: str, reason: str) -> None:
        if heartbeat := self.others.pop(id, None):
            del self._heard[id]
            log.info("node left: %s of %s %s", heartbeat.node.name, heartbeat.node.app, reason)
            self._bus.forget(id)
            self._on_change()
