"""The end of a channel that lives on an event loop and never blocks."""

import asyncio
import logging
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar

import msgspec

from rollcluster.wire.base import Message
from rollcluster.wire.channel import Channel, Decoder, SendQueue, close_all, frame

log = logging.getLogger("rollcluster")


def _nothing(*_: object) -> None:
    pass


def _duplicates(fds: Sequence[int]) -> list[int]:
    copies: list[int] = []
    try:
        for fd in fds:
            copies.append(os.dup(fd))
    except OSError:
        close_all(copies)
        raise
    return copies


class PeerState(msgspec.Struct, frozen=True):
    """All that another program needs to carry on a conversation, at whatever point it is."""

    fd: int
    unsent: bytes
    unread: bytes


class Peer:
    def __init__(
        self,
        sock: socket.socket,
        decoder: Decoder,
        on_message: Callable[[Any, Sequence[int]], None] = _nothing,
        on_close: Callable[[], None] = _nothing,
    ) -> None:
        self.channel = Channel(sock, decoder)
        self.on_message = on_message
        self.on_close = on_close
        self.on_flushed: Callable[[], None] = _nothing
        self.closed = False
        self._outbox = SendQueue(sock, closes_fds=True)
        self._congested = False
        self._fd = sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._fd, self.read)

    @classmethod
    def adopt(cls, state: PeerState, decoder: Decoder) -> "Peer":
        """Carry on from `hand_over`. Nothing is sent or handled before the loop's next turn."""
        peer = cls(socket.socket(fileno=state.fd), decoder)
        peer.channel.unread += state.unread
        peer._loop.call_soon(peer._handle_unread)
        if state.unsent:
            peer.queue(state.unsent)
            peer._loop.call_soon(peer.flush)
        return peer

    def hand_over(self) -> PeerState:
        """This changes nothing. Descriptors that are on their way do not go along."""
        return PeerState(self._fd, self._outbox.contents(), bytes(self.channel.unread))

    def take_over(
        self,
        decoder: Decoder | None = None,
        on_message: Callable[[Any, Sequence[int]], None] | None = None,
        on_close: Callable[[], None] | None = None,
        on_flushed: Callable[[], None] | None = None,
    ) -> None:
        """Carry on the conversation with these. What is not given stays as it is."""
        self.channel.decoder = decoder or self.channel.decoder
        self.on_message = on_message or self.on_message
        self.on_close = on_close or self.on_close
        self.on_flushed = on_flushed or self.on_flushed

    @property
    def unsent(self) -> int:
        return self._outbox.size

    @property
    def is_between_messages(self) -> bool:
        """Whether another program could carry on with just the socket."""
        return not (self._outbox or self.channel.unread)

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Send as soon as the socket allows. The caller keeps its descriptors.

        With descriptors, it raises OSError if this process can open no more, and sends nothing.
        """
        if not self.closed:
            self._outbox.append(frame(message, bool(fds)), _duplicates(fds))
            self.flush()

    def queue(self, data: bytes) -> None:
        """Frames to go out with the next `flush`."""
        self._outbox.append(data)

    def flush(self) -> None:
        if not self._congested and not self.closed:
            self._write()

    def read(self) -> bool:
        """Handle what has arrived, and say whether there may be more."""
        try:
            if self.closed or not self.channel.fill():
                return False
        except EOFError:
            self.close()
            return False
        self._handle_unread()
        return True

    def _handle_unread(self) -> None:
        try:
            while delivery := self.channel.take():
                message, fds = delivery
                try:
                    self.on_message(message, fds)
                except Exception:  # the messages behind it must not wait for more to arrive
                    log.exception("handling %s failed", type(message).__name__)
        except msgspec.DecodeError as error:
            log.error("a process speaks another version of rollcluster's protocol: %s", error)
            self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        with suppress(RuntimeError):  # the loop may have closed first
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
        self.channel.close()
        self._outbox.clear()
        on_close = self.on_close
        # The callbacks lead back to this object, and a quiet master seldom collects cycles.
        self.on_message = self.on_close = self.on_flushed = _nothing
        on_close()

    def _write(self) -> None:
        try:
            while self._outbox:
                if not self._outbox.write():
                    if not self._congested:
                        self._congested = True
                        self._loop.add_writer(self._fd, self._write)
                    return
        except OSError:
            # Reading goes on, because the last words of a dying process say why it died.
            self.channel.sock.shutdown(socket.SHUT_WR)
        if self._congested:
            self._congested = False
            self._loop.remove_writer(self._fd)
        self.on_flushed()


class SharedPeer(Peer):
    """A connection on which all the tasks of an event loop make calls, each with its own id."""

    def __init__(self, sock: socket.socket, decoder: Decoder) -> None:
        super().__init__(sock, decoder, self.route, self._wake_all)
        self.calls: dict[int, Replies] = {}

    def route(self, message: Any, fds: Sequence[int]) -> None:
        if replies := self.calls.get(message.id):
            replies.put(message)

    def _wake_all(self) -> None:
        if not self._loop.is_closed():
            for replies in self.calls.values():
                replies.wake()


class Replies:
    """Collects those of one call, during a `with` block."""

    def __init__(self, peer: SharedPeer, id: int) -> None:
        self._peer = peer
        self._id = id
        self._queue: deque[Any] = deque()
        self._woken: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        self._peer.calls[self._id] = self
        return self

    def __exit__(self, *_: object) -> None:
        del self._peer.calls[self._id]

    def put(self, reply: object) -> None:
        self._queue.append(reply)
        self.wake()

    def wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    async def get(self, timeout: float) -> Any:
        """The next, or None after the timeout. Raises EOFError if none can come."""
        if not self._queue and not self._peer.closed:
            loop = asyncio.get_running_loop()
            self._woken = loop.create_future()
            timer = loop.call_later(timeout, self.wake)
            try:
                await self._woken
            finally:
                timer.cancel()
        while not self._queue and self._peer.read():  # the loop may have been blocked
            pass
        if not self._queue and self._peer.closed:
            raise EOFError
        return self._queue.popleft() if self._queue else None


P = TypeVar("P", bound=SharedPeer)


def of_this_loop(peers: dict[asyncio.AbstractEventLoop, P], connect: Callable[[], P]) -> P:
    """The running loop's open connection. Those of loops that have closed are let go."""
    loop = asyncio.get_running_loop()
    if (peer := peers.get(loop)) is None or peer.closed:
        for other in list(peers):
            if other.is_closed() and (stale := peers.pop(other, None)):
                stale.close()
        peer = peers[loop] = connect()
    return peer
