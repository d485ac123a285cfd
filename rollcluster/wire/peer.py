"""The end of a channel that lives on an event loop and never blocks."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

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
        return PeerState(self._fd, self._outbox.contents(), self.channel.unread())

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
        return not (self._outbox or self.channel.inbox or self.channel.is_within_frame)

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
        self._outbox.clear()
        on_close = self.on_close
        # The callbacks lead back to this object, and a quiet master seldom collects cycles.
        self.on_message = self.on_close = self.on_flushed = _nothing
        on_close()

    def _write(self) -> None:
        try:
            while self._outbox:
                if not self._outbox.write():
                    self._write_later()
                    return
        except OSError:
            # Reading goes on, because the last words of a dying process say why it died.
            self.channel.sock.shutdown(socket.SHUT_WR)
        if self._congested:
            self._congested = False
            self._loop.remove_writer(self._fd)
        self.on_flushed()

    def _write_later(self) -> None:
        if not self._congested:
            self._congested = True
            self._loop.add_writer(self._fd, self._write)
