"""The connections to the cache, as the master sees them."""

import socket
from collections.abc import Callable

import msgspec

from rollcluster.cache import memory
from rollcluster.cache.locks import Caller
from rollcluster.errors import CacheError
from rollcluster.settings import MB
from rollcluster.wire import cache as wire
from rollcluster.wire.peer import Peer

_ANSWER_BUFFER = 2 * MB


class Writer(msgspec.Struct, eq=False):
    """A connection. Each process also has a silent one, its lifeline, which owns its locks."""

    id: int
    peer: Peer
    pid: int
    generation: int
    credit: dict[str, int] = {}  # by store
    watches: dict[int, wire.Source] = {}  # by token
    is_behind: bool = False  # then the relay only notes what it misses
    missed_stores: set[str] = set()
    missed_topics: dict[str, wire.Published] = {}  # the last message of each

    def reply(self, ticket: int, outcome: object, credit: wire.Credit | None = None) -> None:
        """`outcome` is a result or a CacheError. Without a ticket, nobody waits for it."""
        if ticket and isinstance(outcome, CacheError):
            self.peer.send(wire.Answer(ticket, error=(type(outcome).__name__, str(outcome))))
        elif ticket:
            self.peer.send(wire.Answer(ticket, outcome, credit=credit))


class Writers:
    """Whoever goes is noted, and forgotten only once all that it had sent is handled."""

    def __init__(
        self,
        by_id: dict[int, Writer],
        last_id: int,
        on_gone: Callable[[], None],
        on_flushed: Callable[[Writer], None],
    ) -> None:
        self.by_id = by_id
        self.last_id = last_id
        self.gone: list[Writer] = []
        self._on_gone = on_gone
        self._on_flushed = on_flushed
        for writer in by_id.values():
            self._follow(writer)

    def add(self, peer: Peer, pid: int, generation: int) -> Writer:
        self.last_id = self.last_id % memory.MAX_WRITER + 1
        while self.last_id in self.by_id:
            self.last_id = self.last_id % memory.MAX_WRITER + 1
        writer = self.by_id[self.last_id] = Writer(self.last_id, peer, pid, generation)
        peer.channel.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _ANSWER_BUFFER)
        self._follow(writer)
        return writer

    def answer(self, caller: Caller, result: object) -> None:
        id, ticket = caller
        if writer := self.by_id.get(id):
            writer.reply(ticket, result)

    def _follow(self, writer: Writer) -> None:
        def leave() -> None:
            self.gone.append(writer)
            self._on_gone()

        writer.peer.take_over(on_close=leave, on_flushed=lambda: self._on_flushed(writer))
