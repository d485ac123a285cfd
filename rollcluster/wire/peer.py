"""The end of a channel that lives on an event loop and never blocks."""

import asyncio
import itertools
import logging
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from rollcluster.wire.base import Message
from rollcluster.wire.channel import SEND_FLAGS, Channel, Decoder, close_all, frame, rights

log = logging.getLogger("rollcluster")

_FRAMES_PER_WRITE = 256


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
        self.unsent = 0
        self._outbox: deque[tuple[bytes | memoryview, Sequence[int]]] = deque()
        self._congested = False
        self._fd = sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._fd, self.read)

    @classmethod
    def adopt(
        cls,
        state: PeerState,
        decoder: Decoder,
        on_message: Callable[[Any, Sequence[int]], None] = _nothing,
        on_close: Callable[[], None] = _nothing,
    ) -> "Peer":
        """Carry on from `hand_over`. Nothing is sent or handled before the loop's next turn."""
        peer = cls(socket.socket(fileno=state.fd), decoder, on_message, on_close)
        peer.channel.feed(state.unread)
        if state.unsent:
            peer.queue(state.unsent)
            peer._loop.call_soon(peer.flush)
        if peer.channel.inbox:
            peer._loop.call_soon(peer._handle_inbox)
        return peer

    def hand_over(self) -> PeerState:
        """This changes nothing. Descriptors that are on their way do not go along."""
        unsent = b"".join(data for data, _ in self._outbox)
        return PeerState(self._fd, unsent, self.channel.unread())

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
    def is_between_messages(self) -> bool:
        """Whether another program could carry on with just the socket."""
        return not (self._outbox or self.channel.inbox or self.channel.is_within_frame)

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Send as soon as the socket allows. The caller keeps its descriptors.

        With descriptors, it raises OSError if this process can open no more, and sends nothing.
        """
        if self.closed:
            return
        data = frame(message, bool(fds))
        if not fds and not self._outbox:
            try:
                if not (data := data[self.channel.sock.send(data, SEND_FLAGS) :]):
                    return
            except OSError:
                pass  # `_write` deals with it
        self.queue(data, _duplicates(fds))
        self.flush()

    def queue(self, data: bytes, fds: Sequence[int] = ()) -> None:
        self._outbox.append((data, fds))
        self.unsent += len(data)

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
        return self._handle_inbox()

    def _handle_inbox(self) -> bool:
        while self.channel.inbox:
            try:
                delivery = self.channel.pop()
            except msgspec.DecodeError as error:
                log.error("a process speaks another version of rollcluster's protocol: %s", error)
                self.close()
                return False
            try:
                self.on_message(*delivery)
            except Exception:  # the messages behind it must not wait for more to arrive
                log.exception("handling %s failed", type(delivery[0]).__name__)
        return True

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        with suppress(RuntimeError):  # the loop may have closed first
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
        self.channel.close()
        self._drop_outbox()
        on_close = self.on_close
        # The callbacks lead back to this object, and a quiet master seldom collects cycles.
        self.on_message = self.on_close = self.on_flushed = _nothing
        on_close()

    def _write(self) -> None:
        try:
            while self._outbox:
                self._write_some()
        except BlockingIOError:
            if not self._congested:
                self._congested = True
                self._loop.add_writer(self._fd, self._write)
            return
        except OSError:
            # Reading goes on, because the last words of a dying process say why it died.
            self._drop_outbox()
            self.channel.sock.shutdown(socket.SHUT_WR)
        if self._congested:
            self._congested = False
            self._loop.remove_writer(self._fd)
        self.on_flushed()

    def _write_some(self) -> None:
        outbox = self._outbox
        first, fds = outbox[0]
        frames = [first]
        if len(outbox) > 1:
            rest = itertools.islice(outbox, 1, _FRAMES_PER_WRITE)
            frames += (data for data, _ in itertools.takewhile(lambda item: not item[1], rest))
        sent = self.channel.sock.sendmsg(frames, rights(fds), SEND_FLAGS)
        close_all(fds)
        self.unsent -= sent
        for data in frames:
            if sent < len(data):
                outbox[0] = memoryview(data)[sent:], ()
                return
            sent -= len(data)
            outbox.popleft()

    def _drop_outbox(self) -> None:
        while self._outbox:
            close_all(self._outbox.pop()[1])
        self.unsent = 0
