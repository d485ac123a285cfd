"""`call` and `map`, and their async twins."""

import asyncio
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable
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
from rollcluster.wire.peer import Replies, SharedPeer, of_this_loop

Progress = Callable[[int, int], object]
Key = str | int | None

_LONGEST_WAIT = 1e8
_MOST_CONNECTIONS = 128  # for blocking calls, of which gevent can have thousands at once
_MASTER_LOST = wire.Fault(0, "WorkerLost", "the cluster's master has gone; see its log")

_ids = itertools.count(1)
_codecs: dict[str, Codec] = {}
_idle: list[Channel] = []
_turns = threading.Semaphore(_MOST_CONNECTIONS)
_on_loops: dict[asyncio.AbstractEventLoop, SharedPeer] = {}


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
    while _on_loops:
        _on_loops.popitem()[1].channel.close()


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
        key: Key = None,
        progress: Progress | None = None,
    ) -> None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        routing = None if key is None else str(key)
        self._work = wire.Submit(next(_ids), name, None, 0, 0, deadline, key=routing)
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
        if context.inline_services is not None:
            return await asyncio.to_thread(self._run_inline, asyncio.get_running_loop())
        if self._encode(_codecs.get(self._service) or await asyncio.to_thread(self._ask_for_codec)):
            peer = of_this_loop(_on_loops, lambda: SharedPeer(context.dial(), wire.to_caller))
            with Replies(peer, self._work.id) as replies:
                peer.send(self._work)
                try:
                    while not self._take(await replies.get(self._time_left())):
                        pass
                except BaseException as error:
                    peer.send(wire.Cancel(self._work.id))
                    if type(error) is EOFError and peer.closed:
                        _raise_for(_MASTER_LOST)
                    raise
        return self._results()

    def _run_inline(self, loop: asyncio.AbstractEventLoop | None) -> list[Any]:
        tasks = inline.tasks_for(self._work.task)
        if self._encode(tasks.codec):
            self._take(tasks.run(self._work, lambda result: inline.finish(result, loop)))
        return self._results()

    def _time_left(self) -> float:
        return min(self._work.deadline - time.monotonic(), _LONGEST_WAIT)

    def _converse(self, question: Message, take: Callable[[Any], bool]) -> Any:
        turns = _turns
        if not turns.acquire(timeout=self._time_left()):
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
            while not take(answer := channel.receive(self._time_left())[0]):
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

    def _take(self, answer: wire.Part | wire.Fault | None) -> bool:
        """Say whether that was the last. None stands for a timeout."""
        answer = answer or timed_out(self._work)
        if isinstance(answer, wire.Fault):
            _raise_for(answer)
        self._parts.append(answer)
        self._done += answer.stop - answer.start
        total = self._work.stop - self._work.start
        if self._progress:
            self._progress(self._done, total)
        return self._done == total

    def _results(self) -> list[Any]:
        self._parts.sort(key=lambda part: part.start)
        try:
            return [self._codec.decode(data) for part in self._parts for data in part.results]
        except Exception as error:
            raise errors.BadPayload(
                f"cannot decode a result of {self._work.task}: {error}; check the service's decoder"
            ) from error


context.after_fork(disconnect)
