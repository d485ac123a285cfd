"""Fleet-wide leases, as for the singleton. Each is a key of a shared store.

No two clocks are compared. A contender takes a lease only after it has watched one claim stand for
the lease's whole term, and the holder counts a shorter term from before it sent that claim.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from rollcluster.common.background import spawn
from rollcluster.errors import CacheError
from rollcluster.fleet.shared_cache import OWN_STORE, SharedCache
from rollcluster.wire.fleet import Leased
from rollcluster.wire.hosts import LeaseClaim
from rollcluster.wire.peer import Peer

SAFE_SHARE = 0.85
_CONTEND_EVERY = 0.2


class FleetLease:
    def __init__(self, cache: SharedCache, name: str, host: str, term: float) -> None:
        self.until = 0.0
        self.rival: LeaseClaim | None = None
        self._cache = cache
        self._name = name
        self._claim = LeaseClaim(host, secrets.token_hex(8), term)
        self._last_seen: object = None  # the lease's version and holder
        self._unchanged_since = 0.0

    @property
    def rest(self) -> float:
        """How long to wait before the next `take`."""
        is_fresh = self.until - time.monotonic() > 0.7 * self._claim.term
        return self._claim.term / 8 if is_fresh else _CONTEND_EVERY

    async def take(self) -> bool:
        """Take or renew it if that is possible now, and say whether we hold it."""
        version, now = self._look(), time.monotonic()
        if (version, self.rival) != self._last_seen:
            self._last_seen, self._unchanged_since = (version, self.rival), now
        if not self.rival or now > self._unchanged_since + self.rival.term:
            with suppress(CacheError):
                if await self._cache.put_own(self._name, self._claim, version):
                    self.until = now + SAFE_SHARE * self._claim.term
            self._look()
        return time.monotonic() < self.until

    @asynccontextmanager
    async def kept(self) -> AsyncIterator[None]:
        """Renew it during the body, and then release it."""

        async def renew() -> None:
            while time.monotonic() < self.until:
                await asyncio.sleep(self.rest)
                await self.take()

        renewing = spawn(renew())
        try:
            yield
        finally:
            renewing.cancel()
        await self._release()

    async def lend(self, peer: Peer) -> None:
        """Hold the lease for a process, whenever possible, until that process has gone."""
        gone = asyncio.Event()
        peer.take_over(on_close=gone.set)
        while not peer.closed:
            if await self.take():
                peer.send(Leased(self.until))
            with suppress(TimeoutError):
                await asyncio.wait_for(gone.wait(), self.rest)
        await self._release()

    async def _release(self) -> None:
        """If this fails, the lease runs out instead."""
        self.until = 0
        with suppress(CacheError):
            while (version := self._look()) and not self.rival:  # a renewal may be under way
                await self._cache.put_own(self._name, None, version)

    def _look(self) -> int:
        """Note who else holds it, and return the version of its entry."""
        claim = self._cache.get_own(self._name, LeaseClaim)
        self.rival = claim if claim and claim.token != self._claim.token else None
        return self._cache.follower.state.version(OWN_STORE, self._name)
