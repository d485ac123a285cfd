"""Keeps the shared log short, and the hubs' copies of it alike."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from rollcluster.errors import CacheError
from rollcluster.fleet.connection import NETWORK_ERRORS
from rollcluster.fleet.records import Place, Record, decode
from rollcluster.fleet.shared_cache import KEEP_DELETIONS, KEEP_HISTORY, SLICE, SharedCache

log = logging.getLogger("rollcluster")

_DELETE_AT_ONCE = 32
_MEND_EVERY = 1.0
_REWRITE_TIMEOUT = 5.0


async def delete_history(cache: SharedCache) -> None:
    while True:
        groups, cache.superseded = cache.superseded, []
        identity = cache.identity
        await asyncio.sleep(KEEP_HISTORY)
        while groups and identity == cache.identity:
            batch, groups[-_DELETE_AT_ONCE:] = groups[-_DELETE_AT_ONCE:], []
            await asyncio.gather(*map(cache.stream.delete, batch))


async def forget_absent_keys(cache: SharedCache, is_our_turn: Callable[[], bool]) -> None:
    """Forget the keys that have been deleted, expired or evicted for a whole period."""
    absent: dict[Place, int] = {}
    while True:
        await asyncio.sleep(KEEP_DELETIONS)
        before, absent = absent, {}
        for count, place in enumerate(list(cache.heads)):
            if not count % SLICE:
                await asyncio.sleep(0)
            head, shelf = cache.heads.get(place), cache.ledger.shelf(place[0])
            if cache.problem or shelf.local or place[1] is None or place[1] in shelf.entries:
                continue
            if head and before.get(place) != head:
                absent[place] = head
            # The last message stays: by it a host knows that it has loaded everything.
            elif head and head < cache.applied:
                remains = cache.heads.forget(place)
                if is_our_turn():
                    await cache.stream.delete(remains)


async def mend_copies(cache: SharedCache, is_our_turn: Callable[[], bool]) -> None:
    """Remove what the hubs' copies disagree on, so that any two of them are enough again."""
    reader = cache.reader
    while True:
        await asyncio.sleep(_MEND_EVERY)
        with suppress(*NETWORK_ERRORS, CacheError):
            while reader.disputes and not cache.problem:
                sequence, body = next(iter(reader.disputes.items()))
                if sequence > cache.applied:
                    break
                await _withdraw(cache, sequence, decode(body) if body else None)
                reader.disputes.pop(sequence, None)
            if not cache.problem and is_our_turn():
                await reader.check_copies()


async def _withdraw(cache: SharedCache, sequence: int, record: Record | None) -> None:
    """A deletion reaches every copy, whatever it holds there. What counts is first written anew."""
    if record is None or cache.heads.forget_rejected(record.place, sequence):
        cache.superseded.append([sequence])
    # Written anew, a clear would take later entries too, so it is left to the vote.
    elif cache.heads.get(record.place) == sequence and record.key is not None:
        anew = Record(*record.place, record.value, record.expires, record.pid, sequence + 1)
        async with asyncio.timeout(_REWRITE_TIMEOUT):
            if await cache.commit(anew):
                log.warning("a hub had lost message %d of the cache; it is written anew", sequence)
