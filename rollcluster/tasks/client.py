"""`call` and `map`, and their async twins."""

import asyncio
import itertools
import math
import operator
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from rollcluster import errors
from rollcluster.app.context import context
from rollcluster.tasks import inline
from rollcluster.tasks.definitions import Codec, codec_named
from rollcluster.tasks.faults import timed_out, too_large
from rollcluster.wire import tasks as wire
from rollcluster.wire.base import Message
from rollcluster.wire.channel import Channel
from rollcluster.wire.peer import Peer

Progress = Callable[[int, int], object]
Key = str | int | None

_START = operator.attrgetter("start")
_LONGEST_TIMER = 1e8
_MOST_CONNECTIONS = 128  # for blocking calls, of which gevent can have thousands at once
_MASTER_LOST = wire.Fault(0, "WorkerLost", "the cluster's master has gone; see its log")

_ids = itertools.count(1)
_codecs: dict[str, Codec] = {}
_idle: list[Channel] = []
_turns = threading.Semaphore(_MOST_CONNECTIONS)
_loop_connections: dict[asyncio.AbstractEventLoop, "_LoopConnection"] = {}


def call(name: str, payload: Any = None, *, timeout: float | None = 30, key: Key = None) -> Any:
    """Run the task `SERVICE.TASK` on the worker expected to finish first, and return its result.

    `timeout` includes the wait in the queue. In a fleet, `key` picks the host by the hash ring.
    Raises a subclass of TaskError.
    """
    return _Job(name, [payload], timeout, key).run()[0]


async def acall(
    name: str, payload: Any = None, *, timeout: float | None = 30, key: Key = None
) -> Any:
    """The async twin of `call`. If this is cancelled, a task that has not started never will."""
    return (await _Job(name, [payload], timeout, key).arun())[0]


def map(
    name: str,
    items: Iterable[Any],
    *,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> list[Any]:
    """Run a task on each item, across all the service's workers, and return the results in order.

    For a task that takes segments, give a range and get one result for each segment. `progress` is
    called with the numbers of items done and in all. The first fault ends the whole.
    """
    return _Job(name, items, timeout, None, progress).run()


async def amap(
    name: str,
    items: Iterable[Any],
    *,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> list[Any]:
    """The async twin of `map`."""
    return await _Job(name, items, timeout, None, progress).arun()


def disconnect() -> None:
    """Drop the connections, which a fork must not share."""
    global _turns
    _turns = threading.Semaphore(_MOST_CONNECTIONS)
    _close_idle()
    while _loop_connections:
        _loop_connections.popitem()[1].peer.channel.close()


def _close_idle() -> None:
    with suppress(IndexError):
        while True:
            _idle.pop().close()


def _raise_for(fault: wire.Fault) -> NoReturn:
    if fault.kind == "TaskFailed":
        raise errors.TaskFailed(fault.message, fault.type, fault.traceback)
    raise getattr(errors, fault.kind)(fault.message)


class _Job:
    def __init__(
        self,
        name: str,
        items: Iterable[Any],
        timeout: float | None,
        key: Key,
        progress: Progress | None = None,
    ) -> None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        routing = None if key is None else str(key)
        self._work = wire.Submit(next(_ids), name, None, 0, 0, deadline, False, routing)
        self._items = items
        self._service = name.partition(".")[0]
        self._progress = progress
        self._parts: list[wire.Part] = []
        self._done = 0

    def run(self) -> list[Any]:
        if context.inline_services is not None:
            return self._run_inline(None)
        if self._encode(_codecs.get(self._service) or self._ask_for_codec()):
            self._converse(self._work, self._take)
        return self._results()

    async def arun(self) -> list[Any]:
        loop, work = asyncio.get_running_loop(), self._work
        if context.inline_services is not None:
            return await asyncio.to_thread(self._run_inline, loop)
        if self._encode(_codecs.get(self._service) or await asyncio.to_thread(self._ask_for_codec)):
            connection = _loop_connections.get(loop) or _LoopConnection(loop)
            finished: asyncio.Future[None] = loop.create_future()

            def take(answer: wire.Part | wire.Fault) -> None:
                try:
                    if not finished.done() and self._take(answer):
                        finished.set_result(None)
                except Exception as error:
                    finished.set_exception(error)

            connection.takers[work.id] = take
            left = min(work.deadline - time.monotonic(), _LONGEST_TIMER)
            timer = loop.call_later(left, lambda: take(timed_out(work)))
            connection.peer.send(work)
            try:
                await finished
            except BaseException:
                connection.peer.send(wire.Cancel(work.id))
                raise
            finally:
                timer.cancel()
                del connection.takers[work.id]
        return self._results()

    def _run_inline(self, loop: asyncio.AbstractEventLoop | None) -> list[Any]:
        tasks = inline.tasks_for(self._work.task)
        if self._encode(tasks.codec):
            for answer in inline.run(tasks, self._work, loop):
                self._take(answer)
        return self._results()

    def _converse(self, question: Message, take: Callable[[Any], bool]) -> Any:
        turns = _turns
        if not turns.acquire(timeout=min(self._work.deadline - time.monotonic(), _LONGEST_TIMER)):
            _raise_for(timed_out(self._work))
        try:
            return self._converse_now(question, take)
        finally:
            turns.release()

    def _converse_now(self, question: Message, take: Callable[[Any], bool]) -> Any:
        """Ask on a connection of our own, and return the answer that `take` says is the last."""
        try:
            channel = _idle.pop()
        except IndexError:
            channel = Channel(context.dial(), wire.to_caller)
        try:
            try:
                channel.send(question, deadline=self._work.deadline)
            except BrokenPipeError:  # the master has restarted, and never saw the question
                channel.close()
                channel = Channel(context.dial(), wire.to_caller)
                channel.send(question, deadline=self._work.deadline)
            while not take(answer := channel.receive(self._work.deadline - time.monotonic())[0]):
                pass
        except BaseException as error:
            channel.close()  # which cancels what has not started
            if type(error) is TimeoutError:
                _raise_for(timed_out(self._work))
            if isinstance(error, EOFError | ConnectionError):
                _close_idle()
                _raise_for(_MASTER_LOST)
            raise
        _idle.append(channel)
        return answer

    def _ask_for_codec(self) -> Codec:
        answer = self._converse(wire.Describe(self._service), lambda _: True)
        if isinstance(answer, wire.Fault):
            _raise_for(answer)
        return _codecs.setdefault(self._service, codec_named(answer.encoder, answer.decoder))

    def _encode(self, codec: Codec) -> bool:
        """Fill in the work, and say whether there is any."""
        work, items, self._codec = self._work, self._items, codec
        if isinstance(items, range) and items.step == 1:
            work.start, work.stop = items.start, items.start + len(items)
            return bool(items)
        work.pieces, total = [], 0
        for item in items:
            try:
                piece = codec.encode(item)
            except Exception as error:
                raise errors.BadPayload(
                    f"cannot encode a payload of {work.task}: {error}; "
                    "pass plain data, or give the service an encoder"
                ) from error
            work.pieces.append(piece)
            total += len(piece)
            if len(piece) > wire.MAX_PAYLOAD:
                _raise_for(too_large(work, "a payload", len(piece)))
            if total > wire.MAX_JOB_SIZE or len(work.pieces) > wire.MAX_PIECES:
                limits = f"{wire.MAX_PIECES} items and {wire.MAX_JOB_SIZE} bytes"
                raise errors.PayloadTooLarge(f"a map takes up to {limits}; map them in batches")
        work.stop = len(work.pieces)
        return bool(work.pieces)

    def _take(self, answer: wire.Part | wire.Fault) -> bool:
        """Say whether that was the last."""
        if isinstance(answer, wire.Fault):
            _raise_for(answer)
        self._parts.append(answer)
        self._done += answer.stop - answer.start
        total = self._work.stop - self._work.start
        if self._progress:
            self._progress(self._done, total)
        return self._done == total

    def _results(self) -> list[Any]:
        self._parts.sort(key=_START)
        try:
            return [self._codec.decode(data) for part in self._parts for data in part.results]
        except Exception as error:
            raise errors.BadPayload(
                f"cannot decode a result of {self._work.task}: {error}; check the service's decoder"
            ) from error


class _LoopConnection:
    """The one connection that all calls of an event loop share."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        for closed in [other for other in list(_loop_connections) if other.is_closed()]:
            if connection := _loop_connections.pop(closed, None):
                connection.peer.channel.close()
        self.takers: dict[int, Callable[[wire.Part | wire.Fault], None]] = {}
        self.peer: Peer = Peer(context.dial(), wire.to_caller, self._hear, lambda: self._lose(loop))
        _loop_connections[loop] = self

    def _hear(self, answer: wire.Part | wire.Fault, _: Sequence[int]) -> None:
        if take := self.takers.get(answer.id):
            take(answer)

    def _lose(self, loop: asyncio.AbstractEventLoop) -> None:
        del _loop_connections[loop]
        for take in list(self.takers.values()):
            take(_MASTER_LOST)


context.after_fork(disconnect)
