"""Answers the connections that the cluster's processes dial. The first message says what for."""

import asyncio
import functools
import logging
import operator
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from rollcluster.common.control_socket import credentials
from rollcluster.wire.base import Message
from rollcluster.wire.channel import frame
from rollcluster.wire.peer import Peer, PeerState

log = logging.getLogger("rollcluster")

Handler = Callable[[Peer, Any, int], None]  # with the first message and the caller's pid
Handlers = Mapping[type[Message], Handler]

_RETRY_AFTER = 0.5


def address_of(listener: socket.socket) -> str:
    return os.fsdecode(listener.getsockname()[1:])


class Unrouted(msgspec.Struct, frozen=True):
    """A connection whose first message has yet to be handled."""

    peer: PeerState
    pid: int


class IpcServer:
    def __init__(
        self, listener: socket.socket, handlers: Handlers, inherited: Sequence[Unrouted] = ()
    ) -> None:
        self.connections = 0  # so far
        self._unrouted: dict[Peer, int] = {}  # with each one's pid
        self._listener = listener
        self._handlers = handlers
        self._decoder = msgspec.msgpack.Decoder(functools.reduce(operator.or_, handlers))
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._listen()
        for each in inherited:
            self._await_first_message(Peer.adopt(each.peer, self._decoder), each.pid)

    def hand_over(self, unanswered: Mapping[Peer, Message]) -> list[Unrouted]:
        """The next master hears the `unanswered` messages again, as if they had just come."""
        return [Unrouted(peer.hand_over(), pid) for peer, pid in self._unrouted.items()] + [
            Unrouted(msgspec.structs.replace(peer.hand_over(), unread=frame(message)), 0)
            for peer, message in unanswered.items()
            if not peer.closed
        ]

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            log.error("the master cannot accept a connection: %s", error.strerror)
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(_RETRY_AFTER, self._listen)
            return
        pid, uid = credentials(sock)
        if uid != os.geteuid():
            sock.close()
            return
        self.connections += 1
        peer = Peer(sock, self._decoder)
        self._await_first_message(peer, pid)
        peer.read()

    def _await_first_message(self, peer: Peer, pid: int) -> None:
        def forget() -> None:
            self._unrouted.pop(peer, None)

        def route(message: Message, _: Sequence[int]) -> None:
            forget()
            try:
                self._handlers[type(message)](peer, message, pid)
            except OSError as error:
                log.error("the master cannot answer process %d: %s", pid, error.strerror)
                peer.close()  # or it would wait for the answer

        self._unrouted[peer] = pid
        peer.take_over(on_message=route, on_close=forget)
