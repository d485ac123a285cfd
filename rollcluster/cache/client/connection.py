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
from rollcluster.errors import CacheError
from rollcluster.wire import cache as wire
from rollcluster.wire.channel import SEND_FLAGS, Channel
from rollcluster.wire.peer import Peer

_FULL_QUEUE_REST = 0.001
# Credit is kept for this many stores. An app with a store for each tenant would otherwise
# reserve the whole cache.
_MOST_CREDITS = 8

Adopt = Callable[[wire.Welcome, Sequence[int]], MasterHandles]
Reply = wire.Answer | wire.ListingPart


def error_in(refusal: tuple[str, str]) -> CacheError:
    name, text = refusal
    kind: type[CacheError] = getattr(errors, name)
    return kind(text)


def result_of(answer: wire.Answer) -> Any:
    if answer.error:
        raise error_in(answer.error)
    return answer.result


class _Sender:
    """What all kinds of connection have in common."""

    master: MasterHandles
    id: int

    def __init__(self) -> None:
        self._counts = itertools.count(1)
        self._credit: dict[str, wire.Credit] = {}  # the oldest is first

    def write_on_credit(self, write: wire.SaveBroadcast | wire.DeleteBroadcast, size: int) -> bool:
        """Send it with no wait for an answer, if that is possible now."""
        credit, reader = self._credit.get(write.store), self.master.reader
        if not credit or size > credit.size or credit.epoch != reader.words[memory.CREDIT_EPOCH]:
            return False
        bucket = reader.bucket(write.store, write.key)
        credit.size -= size
        try:
            self.master.queue.send(wire.packet(self.id, write), SEND_FLAGS)
        except (BlockingIOError, ConnectionError):
            credit.size += size
            return False
        reader.stamps[bucket] = self.id << memory.WRITER_SHIFT | next(self._counts)
        return True

    def _pack(self, ticket: int, request: wire.Request) -> tuple[bytes, FileIO | None]:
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

    def _note_credit(self, reply: Reply) -> None:
        if type(reply) is wire.Answer and (credit := reply.credit):
            if earlier := self._credit.get(credit.store):
                credit.size += earlier.size
            self._credit[credit.store] = credit


class Connection(_Sender):
    def __init__(self, sock: socket.socket, join: wire.Join, adopt: Adopt, timeout: float) -> None:
        super().__init__()
        self.channel = Channel(sock, wire.to_writer)
        try:
            self.channel.send(join)
            if not self._wait_for_message(timeout):
                raise overdue(timeout)
        except (ConnectionError, EOFError):
            raise NotSent from None
        welcome, fds = self.channel.pop()
        if isinstance(welcome, wire.Answer) and welcome.error:
            raise error_in(welcome.error)
        self.id, self.master = welcome.writer, adopt(welcome, fds)

    def ask(self, request: wire.Question) -> wire.Answer:
        return self._exchange(next(self._counts), request)

    def post(self, request: wire.Watch | wire.Unwatch) -> None:
        """Any thread may. These requests end with the master, so they need not reach one."""
        if self.channel.fileno() >= 0:
            with suppress(NotSent):
                self.master.send(wire.packet(self.id, request))

    def close(self) -> None:
        self.channel.close()

    def _exchange(self, ticket: int, request: wire.Question) -> wire.Answer:
        packet, file = self._pack(ticket, request)
        self.master.send(packet, file)
        entries: dict[wire.Key, wire.Value | None] = {}
        while type(reply := self._await_reply(ticket, request)) is not wire.Answer:
            if reply.is_first:
                entries = reply.entries
            else:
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
                if (timeout := self.master.extra_wait) <= 0:
                    raise overdue(self.master.timeout)
        except EOFError:
            raise unreachable("it has ended") from None
        return reply

    def _receive(self, ticket: int, timeout: float) -> Reply | None:
        if not self._wait_for_message(timeout):
            return None
        reply: Reply = self.channel.pop()[0]
        self._note_credit(reply)
        return reply

    def _wait_for_message(self, timeout: float) -> bool:
        """`Channel.receive` would raise TimeoutError, which the app's signal handler may too."""
        while not self.channel.inbox:
            if not self.channel.wait(timeout):
                return False
            self.channel.fill()
        return True


class GreenConnection(Connection):
    """Serves all the greenlets of gevent's hub, where `threading` and `queue` are patched."""

    def __init__(self, sock: socket.socket, join: wire.Join, adopt: Adopt, timeout: float) -> None:
        super().__init__(sock, join, adopt, timeout)
        self.is_closed = False
        self._waiting: dict[int, queue.SimpleQueue[Reply | None]] = {}
        threading.Thread(target=self._deliver, name="rollcluster-answers", daemon=True).start()

    def ask(self, request: wire.Question) -> wire.Answer:
        ticket = next(self._counts)
        self._waiting[ticket] = queue.SimpleQueue()
        try:
            return self._exchange(ticket, request)
        finally:
            del self._waiting[ticket]

    def _receive(self, ticket: int, timeout: float) -> Reply | None:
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
                reply = self.channel.receive()[0]
                self._note_credit(reply)
                if replies := self._waiting.get(reply.ticket):
                    replies.put(reply)
        self.is_closed = True
        self.close()
        for replies in self._waiting.values():
            replies.put(None)


class AsyncConnection(_Sender):
    """Serves all the tasks of one event loop."""

    def __init__(self, sock: socket.socket, join: wire.Join, adopt: Adopt) -> None:
        super().__init__()
        self.is_joined = False
        self._loop = asyncio.get_running_loop()
        self._adopt = adopt
        self._refusal: Exception | None = None
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._turn = asyncio.Lock()  # keeps tasks in order while they wait at a full queue
        self.peer = Peer(sock, wire.to_writer, self._receive, self._lose)
        self.peer.send(join)

    async def wait_until_joined(self, timeout: float) -> None:
        await self._answer_to(next(self._counts), timeout)

    async def ask(self, request: wire.Question) -> wire.Answer:
        ticket = next(self._counts)
        packet, file = self._pack(ticket, request)
        if self._turn.locked() or not self.master.try_send(packet, file):
            await self._send_in_turn(packet, file)
        answer: wire.Answer = await self._answer_to(ticket, self.master.timeout_for(request))
        if file:
            self.master.give_back(file)
        return answer

    def close(self) -> None:
        if self._loop.is_running():
            self._loop.call_soon_threadsafe(self.peer.close)
        else:
            self.peer.close()

    async def _send_in_turn(self, packet: bytes, file: FileIO | None) -> None:
        began = time.monotonic()
        async with self._turn:
            while not self.master.try_send(packet, file):
                await asyncio.sleep(min(self.master.time_to_send(began), _FULL_QUEUE_REST))

    async def _answer_to(self, ticket: int, timeout: float) -> Any:
        if self.peer.closed:
            raise self._loss()
        future = self._waiting[ticket] = self._loop.create_future()
        timer = self._loop.call_later(timeout, self._give_up, future, timeout)
        try:
            return await future
        finally:
            timer.cancel()
            del self._waiting[ticket]

    def _give_up(self, future: asyncio.Future[Any], timeout: float) -> None:
        while not future.done() and self.peer.read():  # the loop may have been blocked
            pass
        if future.done():
            return
        if self.is_joined and (extra_wait := self.master.extra_wait) > 0:
            self._loop.call_later(extra_wait, self._give_up, future, timeout)
        else:
            future.set_exception(overdue(timeout))

    def _receive(self, message: wire.Welcome | wire.Answer, fds: Sequence[int]) -> None:
        if isinstance(message, wire.Welcome):
            self.id, self.master = message.writer, self._adopt(message, fds)
            self.is_joined = True
            for future in self._waiting.values():
                if not future.done():
                    future.set_result(None)
        elif not self.is_joined:
            self._refusal = error_in(message.error) if message.error else None
            self.peer.close()
        else:
            self._note_credit(message)
            if (waiting := self._waiting.get(message.ticket)) and not waiting.done():
                waiting.set_result(message)

    def _lose(self) -> None:
        for future in self._waiting.values():
            if not future.done() and not self._loop.is_closed():
                future.set_exception(self._loss())

    def _loss(self) -> Exception:
        return unreachable("it has ended") if self.is_joined else self._refusal or NotSent()
