"""A writer's connection. Requests go up the queue that all share, and answers come down this.

In a thread an exception may arrive between any two lines, as from a signal handler. So its
connection serves one call at a time, and is closed if that call is interrupted. Nothing is left
half done for the next call. The tasks of an event loop, like the greenlets of a hub, share one.
"""

import asyncio
import itertools
import math
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from io import FileIO
from typing import Any

from rollcluster import errors
from rollcluster.cache import memory
from rollcluster.cache.client.handles import MasterHandles, NotSent, overdue, unreachable
from rollcluster.wire import cache as wire
from rollcluster.wire.channel import SEND_FLAGS, Channel
from rollcluster.wire.peer import Replies, SharedPeer

_FULL_QUEUE_REST = 0.001
# Credit is kept for this many stores. An app with a store for each tenant would otherwise
# reserve the whole cache.
_MOST_CREDITS = 8
_SENT = wire.Answer(0)  # stands for the answer to a write on credit

Adopt = Callable[[wire.Welcome, Sequence[int]], MasterHandles]


def result_of(answer: wire.Answer) -> Any:
    if answer.error:
        name, text = answer.error
        raise getattr(errors, name)(text)
    return answer.result


class _Sender:
    """What all kinds of connection have in common."""

    master: MasterHandles

    def __init__(self, adopt: Adopt) -> None:
        self.id = 0  # until it has joined
        self._adopt = adopt
        self._counts = itertools.count(1)
        self._credit: dict[str, wire.Credit] = {}  # the oldest is first

    def _send_on_credit(self, request: wire.Question) -> bool:
        """Send it with no wait for an answer, if that is possible now."""
        if type(request) is wire.SaveBroadcast:
            size = wire.cost(request.key, request.entry.value)
        elif type(request) is wire.DeleteBroadcast:
            size = 0
        else:
            return False
        credit, reader = self._credit.get(request.store), self.master.reader
        if not credit or size > credit.size or credit.epoch != reader.words[memory.CREDIT_EPOCH]:
            return False
        bucket = reader.bucket(request.store, request.key)
        credit.size -= size
        try:
            self.master.queue.send(wire.packet(self.id, request), SEND_FLAGS)
        except (BlockingIOError, ConnectionError):
            credit.size += size
            return False
        reader.stamps[bucket] = self.id << memory.WRITER_SHIFT | next(self._counts)
        return True

    def _pack(self, ticket: int, request: wire.Question) -> tuple[bytes, FileIO | None]:
        returned = None
        if type(request) is wire.SaveBroadcast or type(request) is wire.DeleteBroadcast:
            stores = {request.store, *list(self._credit)[:-_MOST_CREDITS]} & self._credit.keys()
            returned = {store: self._credit.pop(store).size for store in stores}
        elif type(request) is wire.Lock:
            request.owner = self.master.owner
        packet = wire.packet(self.id, request, ticket, returned)
        if len(packet) <= wire.MAX_PACKET:
            return packet, None
        notice = wire.packet(self.id, wire.InFile(len(packet)), ticket, returned)
        return notice, self.master.put_in_file(packet)

    def _note(self, reply: Any, fds: Sequence[int]) -> None:
        if type(reply) is wire.Welcome:
            self.master = self._adopt(reply, fds)
            self.id = reply.writer
        elif type(reply) is wire.Answer and (credit := reply.credit):
            if earlier := self._credit.get(credit.store):
                credit.size += earlier.size
            self._credit[credit.store] = credit


class Connection(_Sender):
    def __init__(self, sock: socket.socket, join: wire.Join, adopt: Adopt, timeout: float) -> None:
        super().__init__(adopt)
        self.channel = Channel(sock, wire.to_writer)
        try:
            self.channel.send(join)
            greeting = self._read(timeout)
        except (ConnectionError, EOFError):
            raise NotSent from None
        _check_greeting(greeting, timeout)

    def ask(self, request: wire.Question) -> wire.Answer:
        if self._send_on_credit(request):
            return _SENT
        return self._exchange(next(self._counts), request)

    def close(self) -> None:
        self.channel.close()

    def _exchange(self, ticket: int, request: wire.Question) -> wire.Answer:
        packet, file = self._pack(ticket, request)
        self.master.send(packet, file)
        entries: dict[wire.Key, wire.Value | None] = {}
        while type(reply := self._await_reply(ticket, request)) is not wire.Answer:
            if reply.is_first:
                entries.clear()
            entries.update(reply.entries)
            if reply.is_last:
                return wire.Answer(ticket, entries)
        if file:
            self.master.give_back(file)
        return reply

    def _await_reply(self, ticket: int, request: wire.Question) -> Any:
        timeout = self.master.timeout_for(request)
        try:
            while not (reply := self._receive(ticket, timeout)):
                timeout = self.master.time_left()
        except EOFError:
            raise unreachable("it has ended") from None
        return reply

    def _receive(self, ticket: int, timeout: float) -> Any:
        return self._read(timeout)

    def _read(self, timeout: float) -> Any:
        """None after the timeout. `Channel.receive` raises TimeoutError, as the app's alarm may."""
        while not (delivery := self.channel.take()):
            if not self.channel.wait(timeout):
                return None
            self.channel.fill()
        reply, fds = delivery
        self._note(reply, fds)
        return reply


class HubConnection(Connection):
    """Serves all the greenlets of gevent's hub, where `threading` and `queue` are patched."""

    def __init__(self, sock: socket.socket, join: wire.Join, adopt: Adopt, timeout: float) -> None:
        super().__init__(sock, join, adopt, timeout)
        self._waiting: dict[int, queue.SimpleQueue[Any]] = {}
        threading.Thread(target=self._deliver, name="rollcluster-answers", daemon=True).start()

    @property
    def is_closed(self) -> bool:
        return self.channel.fileno() < 0

    def _exchange(self, ticket: int, request: wire.Question) -> wire.Answer:
        self._waiting[ticket] = queue.SimpleQueue()
        try:
            return super()._exchange(ticket, request)
        finally:
            del self._waiting[ticket]

    def _receive(self, ticket: int, timeout: float) -> Any:
        replies = self._waiting[ticket]
        if self.is_closed and replies.empty():
            raise EOFError
        try:
            reply = replies.get(timeout=None if timeout == math.inf else timeout)
        except queue.Empty:
            # The hub may have been blocked, with the answer there.
            return self._receive(ticket, timeout) if self.channel.wait(0) else None
        if reply is None:
            raise EOFError
        return reply

    def _deliver(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                reply, fds = self.channel.receive()
                self._note(reply, fds)
                if replies := self._waiting.get(reply.ticket):
                    replies.put(reply)
        self.close()
        for replies in self._waiting.values():
            replies.put(None)


class LoopConnection(_Sender, SharedPeer):
    """Serves all the tasks of one event loop."""

    def __init__(self, sock: socket.socket, join: wire.Join, adopt: Adopt, timeout: float) -> None:
        _Sender.__init__(self, adopt)
        SharedPeer.__init__(self, sock, wire.to_writer)
        self._join_timeout = timeout
        self._turn = asyncio.Lock()  # keeps tasks in order while they wait at a full queue
        self.send(join)

    async def ask(self, request: wire.Question) -> wire.Answer:
        if self.id and self._send_on_credit(request):
            return _SENT
        with Replies(self, ticket := next(self._counts)) as replies:
            try:
                if not self.id:
                    _check_greeting(await replies.get(self._join_timeout), self._join_timeout)
                packet, file = self._pack(ticket, request)
                if self._turn.locked() or not self.master.try_send(packet, file):
                    await self._send_in_turn(packet, file)
                timeout = self.master.timeout_for(request)
                while not (answer := await replies.get(timeout)):
                    timeout = self.master.time_left()
            except EOFError:
                raise (unreachable("it has ended") if self.id else NotSent()) from None
        if file:
            self.master.give_back(file)
        assert type(answer) is wire.Answer
        return answer

    def route(self, message: Any, fds: Sequence[int]) -> None:
        if self.id:
            self._note(message, fds)
            if replies := self.calls.get(message.ticket):
                replies.put(message)
            return
        self._note(message, fds)
        for replies in self.calls.values():  # all are waiting for this greeting
            replies.put(message)
        if not self.id:
            self.close()

    def close_from_any_thread(self) -> None:
        if self._loop.is_running():
            self._loop.call_soon_threadsafe(self.close)
        else:
            self.close()

    async def _send_in_turn(self, packet: bytes, file: FileIO | None) -> None:
        deadline = time.monotonic() + self.master.timeout
        async with self._turn:
            while not self.master.try_send(packet, file):
                await asyncio.sleep(min(self.master.time_left(deadline), _FULL_QUEUE_REST))


def _check_greeting(greeting: wire.Welcome | wire.Answer | None, timeout: float) -> None:
    if greeting is None:
        raise overdue(timeout)
    if isinstance(greeting, wire.Answer):
        result_of(greeting)  # a refusal
