"""Reads a stream without trusting any one hub's copy of it.

A leader that is cut off or killed can come back with its uncommitted messages in place of the
acknowledged ones, and be elected again. So what is already stored is put to a vote of the copies,
and only what a leader commits while we watch is taken from it alone.
"""

import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing

from rollcluster.fleet.feed import Feed
from rollcluster.fleet.stream import Stream, Survey

log = logging.getLogger("rollcluster")

_TRUST_LEADER_FOR = 1.0  # less than the silence that it takes the others to replace it


def winner(votes: Sequence[bytes | None]) -> bytes | None:
    """What most copies hold at one sequence, where None is nothing."""
    for vote in votes:
        if 2 * votes.count(vote) > len(votes):
            return vote
    held = [vote for vote in votes if vote]
    if len(held) == 1:  # the other copy was read after a deletion, or lost it
        return held[0]
    raise ConnectionError("the hubs' copies differ and none has a majority; start every hub")


class Reader:
    def __init__(self, stream: Stream) -> None:
        self.disputes: dict[int, bytes | None] = {}  # the winning bodies, by sequence
        self.is_unchecked = False  # whether a copy may differ in a way that we have not seen
        self._stream = stream

    async def follow(self, after: int) -> AsyncGenerator[tuple[int, bytes | None], None]:
        """Each sequence past `after`, in order, with its body if it has one of ours.

        In a lull, the last sequence comes again with no body.
        """
        survey = await self._stream.survey()
        self.is_unchecked = survey.copies > 1
        has_history = survey.copies > 1 and after < survey.last
        if has_history and not survey.followers:
            raise ConnectionError("only one hub is up to date")
        async with self._stream.feeds([survey.leader], after) as (feed,):
            if has_history:
                async with aclosing(self._vote(feed, survey, after)) as history:
                    async for after, data in history:
                        yield after, self._open(after, data)
            else:
                yield after, None
            async for message in self._watch(feed, survey, after):
                yield message

    async def check_copies(self) -> None:
        """Look for disputes in the whole log, if every hub is up to date."""
        survey = await self._stream.survey()
        if survey.is_whole:
            async with self._stream.feeds([survey.leader], 0) as (feed,):
                async for _ in self._vote(feed, survey, 0):
                    pass

    async def _vote(
        self, leader: Feed, survey: Survey, after: int
    ) -> AsyncGenerator[tuple[int, bytes | None], None]:
        is_whole = survey.is_whole and not after
        async with self._stream.feeds(survey.followers, after) as followers:
            feeds = [leader, *followers]
            while after < survey.last:
                feeds = [feed for feed in feeds if await feed.move_past(after)]
                after = min((feed.sequence for feed in feeds), default=survey.last + 1)
                if after > survey.last:
                    break
                votes = [feed.data if feed.sequence == after else None for feed in feeds]
                data = winner(votes)
                if len(votes) == survey.copies > votes.count(data):
                    self.disputes[after] = self._open(after, data)
                yield after, data
        if is_whole and len(feeds) == survey.copies:
            self.is_unchecked = (await self._stream.survey()).leader != survey.leader

    async def _watch(
        self, feed: Feed, survey: Survey, after: int
    ) -> AsyncIterator[tuple[int, bytes | None]]:
        checked = heard = 0.0
        while True:
            has_message, now = await feed.move_past(after), time.monotonic()
            trusted = min(checked, heard) if has_message else checked
            if survey.copies > 1 and now > trusted + _TRUST_LEADER_FOR:
                if (await self._stream.survey()).leader != survey.leader:
                    raise ConnectionError(f"the hub {survey.leader} has lost the lead")
                checked = now
            if has_message:
                after, heard = feed.sequence, now
            yield after, self._open(after, feed.data if has_message else None)

    def _open(self, sequence: int, data: bytes | None) -> bytes | None:
        body = data and self._stream.unseal(data)
        if data and not body:
            log.error("ignored message %d of the cache: its signature is wrong", sequence)
        return body
