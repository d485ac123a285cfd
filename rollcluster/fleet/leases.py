"""Fleet-wide leases, for the singleton and for `reload --all`.

No two clocks are compared. A contender takes a lease only after it has watched one message stand
for the lease's whole term, and the holder counts a shorter term from before it sent that message.
"""

import asyncio
import secrets
import time
from contextlib import suppress

import msgspec

from rollcluster.errors import CacheUnavailable
from rollcluster.fleet.connection import NETWORK_ERRORS
from rollcluster.fleet.stream import REQUEST_TIMEOUT, Conflict, Stream
from rollcluster.wire.channel import encode
from rollcluster.wire.fleet import Leased
from rollcluster.wire.peer import Peer

SAFE_SHARE = 0.85
_CONTEND_EVERY = 0.3


class Claim(msgspec.Struct, array_like=True):
    host: str  # a bus id; empty once released
    token: str
    term: float


class Lease:
    def __init__(self, stream: Stream, topic: str, host: str, term: float) -> None:
        self.until = 0.0
        self.rival: Claim | None = None
        self._stream = stream
        self._topic = topic
        self._claim = Claim(host, secrets.token_hex(8), term)
        self._watched = 0, 0.0  # a rival's message, and since when

    @property
    def rest(self) -> float:
        """How long to wait before the next `take`."""
        is_fresh = self.until - time.monotonic() > 0.7 * self._claim.term
        return self._claim.term / 8 if is_fresh else _CONTEND_EVERY

    async def take(self) -> bool:
        """Take or renew it if that is possible now, and say whether we hold it."""
        with suppress(*NETWORK_ERRORS, CacheUnavailable, Conflict):
            sequence, claim = await self._read()
            self.rival = claim if claim and claim.host and claim != self._claim else None
            if self._watched[0] != sequence:
                self._watched = sequence, time.monotonic()
            if not self.rival or time.monotonic() > self._watched[1] + self.rival.term:
                sent = time.monotonic()
                await self._write(self._claim, sequence)
                self.until, self.rival = sent + SAFE_SHARE * self._claim.term, None
        return time.monotonic() < self.until

    async def keep(self) -> None:
        """Renew it, and return when it is lost."""
        while await self.take():
            await asyncio.sleep(self.rest)

    async def release(self) -> None:
        self.until = 0
        with suppress(*NETWORK_ERRORS, CacheUnavailable, Conflict):  # then it runs out instead
            sequence, claim = await self._read()
            if claim == self._claim:
                await self._write(Claim("", "", 0), sequence)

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

    async def _read(self) -> tuple[int, Claim | None]:
        sequence, body = await self._stream.read(self._topic)
        if sequence and body is None:  # a forgery may hide a real claim, so wait out a term
            return sequence, Claim("unknown", "", self._claim.term)
        return sequence, msgspec.msgpack.decode(body, type=Claim) if body else None

    async def _write(self, claim: Claim, after: int) -> None:
        deadline = time.monotonic() + REQUEST_TIMEOUT
        await self._stream.write(self._topic, encode(claim), deadline, after, link=after)
