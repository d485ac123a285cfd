"""The connections to the cache, as the master sees them, with their credit and their processes."""

import functools
import itertools
import socket
from collections import Counter
from collections.abc import Callable

import msgspec

from rollcluster.cache import memory
from rollcluster.errors import CacheError
from rollcluster.settings import MB
from rollcluster.wire import cache as wire
from rollcluster.wire.peer import Peer, PeerState

_ANSWER_BUFFER = 2 * MB


class Writer:
    def __init__(self, id: int, peer: Peer, pid: int, generation: int) -> None:
        self.id = id
        self.peer = peer
        self.pid = pid
        self.generation = generation
        self.credit: Counter[str] = Counter()  # by store

    def answer(self, ticket: int, result: object, credit: wire.Credit | None = None) -> None:
        if ticket:
            self.peer.send(wire.Answer(ticket, result, None, credit))

    def refuse(self, ticket: int, error: CacheError) -> None:
        if ticket:
            self.peer.send(wire.Answer(ticket, error=(type(error).__name__, str(error))))


class WriterState(msgspec.Struct):
    id: int
    peer: PeerState
    pid: int
    generation: int
    credit: dict[str, int]


class WritersState(msgspec.Struct):
    writers: list[WriterState] = []
    lifelines: dict[int, PeerState] = {}
    count: int = 0

    def fds(self) -> list[int]:
        peers = [writer.peer for writer in self.writers] + list(self.lifelines.values())
        return [peer.fd for peer in peers]


class Writers:
    """Whoever goes is noted, and forgotten only once all that it had sent is handled."""

    def __init__(
        self,
        state: WritersState,
        on_gone: Callable[[], None],
        on_flushed: Callable[[Writer], None],
    ) -> None:
        self.by_id: dict[int, Writer] = {}
        self.gone: list[Writer] = []
        self.gone_owners: list[int] = []  # processes, each numbered like its first writer
        self._lifelines: dict[int, Peer] = {}
        self._count = state.count
        self._on_gone = on_gone
        self._on_flushed = on_flushed
        for each in state.writers:
            writer = Writer(
                each.id, Peer.adopt(each.peer, wire.to_writer), each.pid, each.generation
            )
            writer.credit.update(each.credit)
            self._follow(writer)
        for owner, lifeline in state.lifelines.items():
            self._follow_owner(owner, Peer.adopt(lifeline, wire.to_writer))

    def hand_over(self) -> WritersState:
        return WritersState(
            writers=[
                WriterState(
                    each.id, each.peer.hand_over(), each.pid, each.generation, {**each.credit}
                )
                for each in self.by_id.values()
                if not each.peer.closed
            ],
            lifelines={owner: peer.hand_over() for owner, peer in self._lifelines.items()},
            count=self._count,
        )

    def add(self, peer: Peer, pid: int, generation: int) -> Writer:
        for self._count in itertools.count(self._count + 1):  # noqa: B020
            id = self._count % memory.MAX_WRITER + 1
            if id not in self.by_id and id not in self._lifelines:
                break
        peer.channel.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _ANSWER_BUFFER)
        return self._follow(Writer(id, peer, pid, generation))

    def new_lifeline(self, owner: int) -> socket.socket:
        """The end that the process is to keep."""
        ours, theirs = socket.socketpair()
        self._follow_owner(owner, Peer(ours, wire.to_writer))
        return theirs

    def disconnect_all(self) -> None:
        for peer in [*(writer.peer for writer in self.by_id.values()), *self._lifelines.values()]:
            peer.close()

    def _follow(self, writer: Writer) -> Writer:
        def leave() -> None:
            self.gone.append(writer)
            self._on_gone()

        self.by_id[writer.id] = writer
        writer.peer.take_over(
            on_close=leave, on_flushed=functools.partial(self._on_flushed, writer)
        )
        return writer

    def _follow_owner(self, owner: int, lifeline: Peer) -> None:
        def leave() -> None:
            del self._lifelines[owner]
            self.gone_owners.append(owner)
            self._on_gone()

        self._lifelines[owner] = lifeline
        lifeline.take_over(on_close=leave)
