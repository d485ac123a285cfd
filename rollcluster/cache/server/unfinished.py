"""Requests that take more than one turn of the loop. A restart hands them over, to begin again."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import msgspec

from rollcluster.cache.server.writers import Writer
from rollcluster.cache.state import NotYet
from rollcluster.common.background import spawn, wait_until
from rollcluster.errors import CacheError, CacheUnavailable
from rollcluster.settings import MB
from rollcluster.wire import cache as wire

_MOST_UNSENT = 8 * MB
_REST = 0.001


class Asked(msgspec.Struct, frozen=True, eq=False):
    writer: int
    ticket: int
    request: wire.Question


class Unfinished:
    def __init__(self, held: list[Asked]) -> None:
        self._held = held
        self._running: dict[Asked, asyncio.Task[None]] = {}
        # However many there are, each turn of the loop gives them one step of each kind.
        self._listing = asyncio.Lock()
        self._writing = asyncio.Lock()

    def all(self) -> list[Asked]:
        return [*self._running, *self._held]

    def hold(self, writer: Writer, ticket: int, request: wire.Question) -> None:
        self._held.append(Asked(writer.id, ticket, request))

    def take_held(self) -> list[Asked]:
        held, self._held = self._held, []
        return held

    def send_parts(
        self,
        writer: Writer,
        request: wire.ListEntries,
        parts: Iterator[wire.ListingPart],
        timeout: float,
    ) -> None:
        async def send_the_rest() -> None:
            is_over = False
            while not is_over and not writer.peer.closed:
                if not await wait_until(lambda: writer.peer.unsent < _MOST_UNSENT, timeout):
                    raise CacheUnavailable("this process stopped reading a listing halfway")
                async with self._listing:
                    await asyncio.sleep(0)
                    writer.peer.send(part := next(parts))
                    is_over = part.is_last

        writer.peer.send(first := next(parts))
        if not first.is_last:
            self._start(writer, Asked(writer.id, first.ticket, request), send_the_rest)

    def retry(
        self,
        writer: Writer,
        ticket: int,
        request: wire.Write,
        attempt: Callable[[], None],
        timeout: float,
    ) -> None:
        """Until it raises NotYet no more, or its caller is about to give up."""
        deadline = time.monotonic() + 0.9 * timeout

        async def keep_trying() -> None:
            async with self._writing:
                while not writer.peer.closed:
                    if time.monotonic() > deadline:
                        raise CacheUnavailable(
                            "the master could not make room for a write in time; "
                            "check the disk of the cache_file, or raise cache_timeout"
                        )
                    await asyncio.sleep(0)
                    try:
                        attempt()
                    except NotYet:
                        await asyncio.sleep(_REST)
                    else:
                        break

        self._start(writer, Asked(writer.id, ticket, request), keep_trying)

    def cancel(self) -> None:
        for task in self._running.values():
            task.cancel()

    def _start(
        self, writer: Writer, asked: Asked, work: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        async def run() -> None:
            try:
                await work()
            except CacheError as error:
                writer.refuse(asked.ticket, error)
            finally:
                del self._running[asked]

        self._running[asked] = spawn(run())
