"""Tells the log what this host's limits are, and how much disk the hubs have for it."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from rollcluster.cache.server.stores import Stores
from rollcluster.fleet.connection import NETWORK_ERRORS
from rollcluster.fleet.follower import Follower
from rollcluster.fleet.state import DECLARATION_TERM, DISK_FACTOR
from rollcluster.fleet.stream import Stream
from rollcluster.settings import MB
from rollcluster.wire import fleet_log as wire
from rollcluster.wire.fleet import Node

_MARGIN = 16 * MB  # for the batches of other hosts that are under way
_ASK_AGAIN_AFTER = 5


class HostLimits:
    def __init__(
        self, own: Callable[[], Node], stream: Stream, stores: Stores, follower: Follower
    ) -> None:
        self._own = own
        self._stream = stream
        self._stores = stores
        self._follower = follower
        self._run = secrets.token_hex(4)  # generations begin again with each master
        self._has_left = False
        self._ask_at = 0.0
        stream.wanted_bytes = DISK_FACTOR * stores.state.limits.max_size

    def withdraw(self) -> None:
        self._has_left = True

    def declaration(self) -> wire.HostDeclaration | None:
        """What this host asks for, unless the log knows it already."""
        state, own = self._follower.state, self._own()
        declare = wire.HostDeclaration(own.name, room=None, options={})
        if not self._has_left:
            declare.takeover = f"{self._run} {own.generation}" if own.generation else ""
            room = self._stores.state.limits.max_size
            for name, store in self._stores.state.stores.items():
                options = self._stores.options(name)
                if options.local:
                    room -= 0 if options.evict else store.size
                elif options.evict or options.max_size is not None:
                    declare.options[name] = options
            # A start that may yet fail removes nothing.
            if own.generation or room >= state.limits.size:
                declare.room = room
        known = state.summary.declarations.get(own.name)
        now = time.monotonic() + self._stream.clock_offset
        if known and known.declared == declare and now < known.time + DECLARATION_TERM / 3:
            return None
        return declare

    async def news(self, growth: int) -> list[wire.Record | None]:
        """The records that must go before writes of that many bytes."""
        reserved = await self._reserve(growth) if growth else None
        return [record for record in (reserved, self.declaration()) if record]

    async def _reserve(self, growth: int) -> wire.Reserved | None:
        """Entries are held to a share of what is reserved, so that the hubs never fill up."""
        state, most = self._follower.state, self._stores.state.limits.max_size
        reserved, needed = state.summary.reserved or 0, state.limits.size + growth + _MARGIN
        if (max_bytes := self._stream.max_bytes) > 0:
            return wire.Reserved(max_bytes) if max_bytes != reserved else None
        if reserved >= DISK_FACTOR * min(needed, most) or time.monotonic() < self._ask_at:
            return None
        more = DISK_FACTOR * min(2 * needed, most) - reserved
        with suppress(*NETWORK_ERRORS):
            while more > 0:
                if await self._stream.reserve(reserved + more):
                    return wire.Reserved(reserved + more)
                self._ask_at = time.monotonic() + _ASK_AGAIN_AFTER
                more = more // 2 if more > MB else 0
        self._ask_at = time.monotonic() + _ASK_AGAIN_AFTER
        return None
