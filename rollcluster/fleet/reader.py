"""Reads a stream without trusting any one hub's copy of it.

A leader that is cut off or killed can come back with its uncommitted messages in place of the
acknowledged ones. It hands them out, even while it still claims the lead, and may be elected again.
So a message counts only once most hubs have delivered it.
"""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from rollcluster.fleet.feed import Feed
from rollcluster.fleet.stream import Stream, Survey

log = logging.getLogger("rollcluster")

_MAX_LULLS = 6  # of one feed, while another has a message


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
        self._stream = stream
        self._copies = 1
        self._checked_under: str | None = None  # the leader when all copies were last compared

    async def follow(self, after: int) -> AsyncGenerator[tuple[int, bytes | None], None]:
        """Each sequence past `after`, in order, with its body if it has one of ours.

        In a lull, the last sequence comes again with no body.
        """
        survey = await self._stream.survey()
        self._copies, self._checked_under = survey.copies, None
        async with self._stream.feeds(survey.hubs, survey.majority, after) as feeds:
            if after >= survey.last:
                yield after, None
            while True:
                async for message in self._vote([*feeds.values()], survey, after):
                    yield message
                    after = message[0]
                survey = await self._stream.survey()  # they differ, so bring in the others
                spare, last = set(survey.hubs) - feeds.keys(), max(survey.last, after + 1)
                async with self._stream.feeds(spare, len(spare), after) as umpires:
                    everyone = [*feeds.values(), *umpires.values()]
                    async for message in self._vote(everyone, survey, after, last):
                        yield message
                        after = message[0]

    async def check_copies(self) -> None:
        """Look for disputes in the whole log, if there can be new ones and every hub is back."""
        if self._copies == 1:
            return
        survey = await self._stream.survey()
        if survey.hubs[0] != self._checked_under:
            self._checked_under = None
            async with self._stream.feeds(survey.hubs, survey.copies, 0) as placed:
                feeds = [*placed.values()]
                async for _ in self._vote(feeds, survey, 0, survey.last):
                    pass
            if len(feeds) == survey.copies:
                self._checked_under = survey.hubs[0]

    async def _vote(
        self, feeds: list[Feed], survey: Survey, after: int, last: int | None = None
    ) -> AsyncIterator[tuple[int, bytes | None]]:
        """Up to `last`, or else for as long as all agree. A feed that lags leaves the list."""
        lulls = 0
        while last is None or after < last:
            ahead = [feed for feed in feeds if await feed.move_past(after)]
            if not ahead:
                yield after, None
            elif len(ahead) < survey.majority:
                if (lulls := lulls + 1) > _MAX_LULLS:
                    raise ConnectionError("a hub has fallen behind")
            else:
                feeds[:], after, lulls = ahead, min(feed.sequence for feed in ahead), 0
                votes = [feed.data if feed.sequence == after else None for feed in feeds]
                is_disputed = votes.count(votes[0]) < len(votes)
                if is_disputed and last is None:
                    return
                body = self._open(after, winner(votes) if is_disputed else votes[0])
                if is_disputed and len(votes) == survey.copies:
                    self.disputes[after] = body
                yield after, body

    def _open(self, sequence: int, data: bytes | None) -> bytes | None:
        body = data and self._stream.unseal(data)
        if data and not body:
            log.error("ignored message %d of the cache: its signature is wrong", sequence)
        return body
