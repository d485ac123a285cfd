"""Publishing and subscribing. A message is relayed in order with the changes, and is not stored."""

import asyncio
import functools
import queue
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

from rollcluster.cache.client.codec import MISSING, to_data, to_key, to_value
from rollcluster.cache.client.process import process_cache
from rollcluster.cache.client.watchers import Watcher
from rollcluster.errors import CacheValueError
from rollcluster.settings import MB
from rollcluster.wire import cache as wire

MAX_BACKLOG = 8 * MB


@dataclass(frozen=True, slots=True)
class TopicMessage:
    """What a subscriber gets."""

    topic: str
    data: Any
    pid: int  # the publisher's
    missed: int  # how many messages were lost just before this one; at least 1 if that is unknown


class Inbox(Watcher):
    """Past its size it drops the oldest messages, so there is always a next one to say so."""

    def __init__(self, topic: str) -> None:
        super().__init__(wire.Source(topic, is_topic=True))
        self.is_closed = False
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        self.waiters: set[Callable[[], object]] = set()
        self._lock = threading.RLock()
        self._queue: deque[tuple[wire.Published, int]] = deque()  # with the gap before each
        self._backlog = 0
        self._dropped = 0  # before the first in the queue
        self._gap = 0  # before the next to come

    def note_gap(self) -> None:
        self._gap = 1

    def hear(self, event: wire.Published) -> None:
        with self._lock:
            self._queue.append((event, event.missed + self._gap))
            self._gap = 0
            self._backlog += wire.cost(0, event.value)
            while self._backlog > MAX_BACKLOG and len(self._queue) > 1:
                self._pop()
        self._wake()

    def take(self, wake: Callable[[], object]) -> TopicMessage | None:
        """The next message, or else have `wake` called when it is worth another look."""
        while True:
            with self._lock:
                if not self._queue:
                    self.waiters.add(wake)
                    return None
                event = self._pop()
                missed, self._dropped = self._dropped - 1, 0
            if (data := to_data(event.value, event.topic)) is not MISSING:
                return TopicMessage(event.topic, data, event.pid, missed)
            with self._lock:
                self._dropped += missed + 1

    def close(self) -> None:
        self.is_closed = True
        self._wake()

    def _pop(self) -> wire.Published:
        event, gap = self._queue.popleft()
        self._backlog -= wire.cost(0, event.value)
        self._dropped += gap + 1
        return event

    def _wake(self) -> None:
        for wake in list(self.waiters):
            self.waiters.discard(wake)
            with suppress(RuntimeError):  # its loop has closed
                wake()


class Subscription:
    """The messages of one topic, from the time of subscribing. Use it with `for` or `async for`.

    It ends with `close`, with its `with` block, or when nothing refers to it.
    """

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox

    def get(self, timeout: float | None = None) -> TopicMessage | None:
        """The next message. None if `timeout` seconds pass first, or the subscription is closed."""
        inbox = self._inbox
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()  # by this name, which gevent patches
        wake = functools.partial(woken.put, None)
        if inbox.is_dormant:  # in a forked child
            process_cache.watch(inbox)
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            while not (message := inbox.take(wake)) and not inbox.is_closed:
                woken.get(timeout=deadline and max(deadline - time.monotonic(), 0))
            return message or inbox.take(wake)  # one may have come just before the close
        except queue.Empty:
            return None
        finally:
            inbox.waiters.discard(wake)

    async def aget(self, timeout: float | None = None) -> TopicMessage | None:
        """Like `get`, but it waits on the event loop."""
        inbox, woken = self._inbox, asyncio.Event()
        wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        if inbox.is_dormant:
            await process_cache.awatch(inbox)
        try:
            async with asyncio.timeout(timeout):
                while not (message := inbox.take(wake)) and not inbox.is_closed:
                    await woken.wait()
                    woken.clear()
            return message or inbox.take(wake)
        except TimeoutError:
            return None
        finally:
            inbox.waiters.discard(wake)

    def close(self) -> None:
        """Stop collecting messages. Loops over it end after those that have already come."""
        if not self._inbox.is_closed:
            self._inbox.close()
            process_cache.unwatch(self._inbox)

    def __iter__(self) -> Iterator[TopicMessage]:
        return iter(self.get, None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TopicMessage:
        if message := await self.aget():
            return message
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


def publish(topic: str, data: Any) -> None:
    """Send a copy of `data` to the topic's subscribers in every worker, this one too."""
    process_cache.link.ask(wire.PublishMessage(_checked(topic), to_value(data)))


async def apublish(topic: str, data: Any) -> None:
    """Like `publish`, but it waits on the event loop."""
    await process_cache.link.aask(wire.PublishMessage(_checked(topic), to_value(data)))


def subscribe(topic: str) -> Subscription:
    """Collect every message that is published to the topic from now on."""
    inbox = Inbox(_checked(topic))
    subscription = Subscription(inbox)
    process_cache.watch(inbox)
    return subscription


@asynccontextmanager
async def asubscribe(topic: str) -> AsyncIterator[Subscription]:
    """Like `subscribe`, for `async with`."""
    inbox = Inbox(_checked(topic))
    with Subscription(inbox) as subscription:
        await process_cache.awatch(inbox)
        yield subscription


def _checked(topic: str) -> str:
    if not isinstance(topic, str):
        raise CacheValueError(f"a topic must be a str, not {type(topic).__name__}")
    return str(to_key(topic))
