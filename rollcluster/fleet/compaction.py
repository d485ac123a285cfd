"""Keeps the log short: one host writes a snapshot, and purges what came before it.

A lease only saves work here. Two hosts that compact at once do no harm.
"""

import asyncio
from contextlib import suppress

from rollcluster.errors import CacheError
from rollcluster.fleet.connection import NETWORK_ERRORS
from rollcluster.fleet.leases import FleetLease
from rollcluster.fleet.shared_cache import BATCH_SIZE, SharedCache
from rollcluster.fleet.snapshots import snapshot_messages
from rollcluster.fleet.stream import Stream
from rollcluster.wire.fleet_log import Purged

_TERM = 3
_GRACE = 0.25  # for hosts that are a little behind, which would have to load everything again


async def keep_log_short(cache: SharedCache, stream: Stream, host: str) -> None:
    lease = FleetLease(cache, "compaction", host, _TERM)
    while True:
        await asyncio.sleep(0.02)
        await cache.follower.changed()
        if cache.follower.state.needs_compaction and await lease.take():
            async with lease.kept():
                with suppress(*NETWORK_ERRORS, CacheError):
                    await _compact(cache, stream)


async def _compact(cache: SharedCache, stream: Stream) -> None:
    follower = cache.follower
    while follower.is_within_message:
        await asyncio.sleep(0)
    state = follower.state
    last, written = state.summary.sequence, state.summary.written
    for message in snapshot_messages(state, follower.value, min(BATCH_SIZE, stream.max_size // 4)):
        is_stored = False
        while not is_stored:  # to begin again would leave a longer log
            with suppress(*NETWORK_ERRORS):
                await stream.append(message)
                is_stored = True
            if not is_stored:
                await asyncio.sleep(0.1)
            while follower.problem:
                await follower.changed()
            if follower.state is not state:
                return
    await asyncio.sleep(_GRACE)
    await follower.check_stream()  # in another stream, `last` would mean another message
    if follower.state is state and not follower.problem:
        await stream.purge(last)
        await cache.commit(Purged(written))
