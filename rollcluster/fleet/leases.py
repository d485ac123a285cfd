"""Fleet-wide leases, for the singleton and for `reload --all`. Each is a key of a shared store.

No two clocks are compared. A contender takes a lease only after it has watched one claim stand for
the lease's whole term, and the holder counts a shorter term from before it sent that claim.
"""

import asyncio
import os
import secrets
import time
from contextlib import suppress

import msgspec

from rollcluster.errors import CacheError
from rollcluster.fleet.shared_cache import SharedCache
from rollcluster.wire.cache import Entry, Swap
from rollcluster.wire.channel import encode
from rollcluster.wire.fleet import Leased
from rollcluster.wire.peer import Peer

STORE = "rollcluster.leases"
SAFE_SHARE = 0.85
_CONTEND_EVERY = 0.2


class Claim(msgspec.Struct, array_like=True):
    host: str  # a bus id
    token: str
    term: float
    renewals: int = 0  # so that no two claims look alike


class Lease:
    def __init__(self, cache: SharedCache, name: str, host: str, term: float) -> None:
        self.until = 0.0
        self.rival: Claim | None = None
        self._cache = cache
        self._name = name
        self._claim = Claim(host, secrets.token_hex(8), term)
        self._watched: tuple[Entry | None, float] = None, 0.0  # and since when

    @property
    def rest(self) -> float:
        """How long to wait before the next `take`."""
        is_fresh = self.until - time.monotonic() > 0.7 * self._claim.term
        return self._claim.term / 8 if is_fresh else _CONTEND_EVERY

    async def take(self) -> bool:
        """Take or renew it if that is possible now, and say whether we hold it."""
        entry, now = self._look(), time.monotonic()
        if entry != self._watched[0]:
            self._watched = entry, now
        if not self.rival or now > self._watched[1] + self.rival.term:
            self._claim.renewals += 1
            if await self._swap(entry, encode(self._claim)):
                self.until = now + SAFE_SHARE * self._claim.term
            self._look()
        return time.monotonic() < self.until

    async def keep(self) -> None:
        """Renew it, and return when it is lost."""
        while await self.take():
            await asyncio.sleep(self.rest)

    async def release(self) -> None:
        """If this fails, the lease runs out instead."""
        self.until = 0
        if (entry := self._look()) and not self.rival:
            await self._swap(entry, None)

    async def lend(self, peer: Peer) -> None:
        """Hold the lease for a process, whenever possible, until that process has gone."""
        gone = asyncio.Event()
        peer.on_close = gone.set
        while not peer.closed:
            if await self.take():
                peer.send(Leased(self.until))
            with suppress(TimeoutError):
                await asyncio.wait_for(gone.wait(), self.rest)
        await self.release()

    def _look(self) -> Entry | None:
        entry = self._cache.ledger.shelf(STORE).entries.get(self._name)
        claim = msgspec.msgpack.decode(entry, type=Claim) if isinstance(entry, bytes) else None
        self.rival = claim if claim and claim.token != self._claim.token else None
        return entry

    async def _swap(self, expected: Entry | None, entry: Entry | None) -> bool:
        with suppress(CacheError):
            swap = Swap(0, 0, STORE, self._name, expected, entry)
            return bool(await self._cache.perform(swap, os.getpid()))
        return False
