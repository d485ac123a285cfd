"""Sends changes and published messages, in the one order, to the processes that watch them.

Nothing here waits for a process. One that falls too far behind is paused, and is told what it has
missed when it reads again.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

import msgspec

from rollcluster.cache.server.writers import Writer
from rollcluster.wire import cache as wire
from rollcluster.wire.channel import frame

log = logging.getLogger("rollcluster")

MAX_LAG = 2 * wire.MAX_VALUE_SIZE
_DELAY = 0.001  # gathers a stream of changes into batches
_JOIN_UP_TO = 128 * 1024
Event = wire.Changed | wire.Cleared | wire.Published


class Following(msgspec.Struct):
    """What a writer watches, and what it has missed."""

    writer: int
    watches: list[wire.Watch]
    is_paused: bool
    missed_stores: set[str]
    missed_topics: dict[str, wire.Published]


class _Subscriber:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.watches: dict[int, wire.Watch] = {}
        self.batch: list[bytes] = []
        self.batch_size = 0
        self.is_paused = False
        self.missed_stores: set[str] = set()
        self.missed_topics: dict[str, wire.Published] = {}  # the last message of each

    def send(self, data: bytes) -> None:
        self.batch.append(data)
        self.batch_size += len(data)
        if self.batch_size + self.writer.peer.unsent > MAX_LAG and not self.is_paused:
            log.warning(
                "process %d is far behind the cache, and will miss changes", self.writer.pid
            )
            self.is_paused = True

    def miss(self, event: Event) -> None:
        if not isinstance(event, wire.Published):
            self.missed_stores.add(event.store)
        else:
            before = self.missed_topics.get(event.topic)
            missed = before.missed + 1 if before else 0
            self.missed_topics[event.topic] = wire.Published(
                event.topic, event.value, event.pid, missed
            )

    def flush(self) -> None:
        # Large frames stay as they are, since all subscribers share them.
        frames = [b"".join(self.batch)] if self.batch_size < _JOIN_UP_TO else self.batch
        self.batch, self.batch_size = [], 0
        for data in frames:
            self.writer.peer.queue(data)
        self.writer.peer.flush()


class Relay:
    def __init__(self, begin: Callable[[wire.Watch], wire.Begin]) -> None:
        self.stores: dict[str, dict[_Subscriber, int]] = {}  # with each one's count of watches
        self._topics: dict[str, dict[_Subscriber, int]] = {}
        self._subscribers: dict[Writer, _Subscriber] = {}
        self._begin = begin
        self._loop = asyncio.get_running_loop()
        self._is_flush_due = False
        self._busy_until = 0.0

    def hand_over(self) -> list[Following]:
        """Call this after `flush`."""
        return [
            Following(
                writer.id,
                [*each.watches.values()],
                each.is_paused,
                each.missed_stores,
                each.missed_topics,
            )
            for writer, each in self._subscribers.items()
        ]

    def adopt(self, followings: list[Following], writers: Mapping[int, Writer]) -> None:
        for each in followings:
            writer = writers[each.writer]
            subscriber = self._subscribers[writer] = _Subscriber(writer)
            subscriber.is_paused = each.is_paused
            subscriber.missed_stores = each.missed_stores
            subscriber.missed_topics = each.missed_topics
            for watch in each.watches:
                self._add(subscriber, watch)

    def watch(self, writer: Writer, watch: wire.Watch) -> None:
        subscriber = self._subscribers.setdefault(writer, _Subscriber(writer))
        if watch.token not in subscriber.watches:
            self._add(subscriber, watch)
            self._send(subscriber, frame(self._begin(watch)))

    def unwatch(self, writer: Writer, token: int) -> None:
        subscriber = self._subscribers.get(writer)
        if subscriber and (watch := subscriber.watches.pop(token, None)):
            sources, name = self._sources(watch), watch.source.name
            sources[name][subscriber] -= 1
            if not sources[name][subscriber]:
                del sources[name][subscriber]
            if not sources[name]:
                del sources[name]

    def leave(self, writer: Writer) -> None:
        if writer in self._subscribers:
            for token in list(self._subscribers[writer].watches):
                self.unwatch(writer, token)
            del self._subscribers[writer]

    def changed(self, event: wire.Changed | wire.Cleared) -> None:
        self._relay(event, self.stores[event.store])

    def published(self, event: wire.Published) -> None:
        """It goes out at once, since someone is likely to be waiting for it."""
        if subscribers := self._topics.get(event.topic):
            self._relay(event, subscribers)
            for subscriber in subscribers:
                if subscriber.batch:
                    subscriber.flush()

    def report_gap_in_topics(self) -> None:
        for subscriber in self._subscribers.values():
            self._begin_again(subscriber, lambda source: source.is_topic)

    def report_gap_in_store(self, store: str) -> None:
        for subscriber in self.stores[store]:
            self._begin_again(subscriber, wire.Source(store).__eq__)

    def flush(self) -> None:
        self._is_flush_due = False
        for subscriber in self._subscribers.values():
            if subscriber.batch:
                subscriber.flush()
                self._busy_until = time.monotonic() + _DELAY

    def flush_if_quiet(self) -> None:
        if self._is_flush_due and time.monotonic() > self._busy_until:
            self.flush()

    def resume(self, writer: Writer) -> None:
        """Its backlog has been sent."""
        subscriber = self._subscribers.get(writer)
        if not subscriber or not subscriber.is_paused or subscriber.batch or writer.peer.unsent:
            return
        subscriber.is_paused = False
        stores = {wire.Source(store) for store in subscriber.missed_stores}
        subscriber.missed_stores.clear()
        self._begin_again(subscriber, stores.__contains__)
        while subscriber.missed_topics:
            self._send(subscriber, frame(subscriber.missed_topics.popitem()[1]))

    def _add(self, subscriber: _Subscriber, watch: wire.Watch) -> None:
        subscriber.watches[watch.token] = watch
        counts = self._sources(watch).setdefault(watch.source.name, {})
        counts[subscriber] = counts.get(subscriber, 0) + 1

    def _begin_again(self, subscriber: _Subscriber, has_gap: Callable[[wire.Source], bool]) -> None:
        for watch in subscriber.watches.values():
            if has_gap(watch.source):
                self._send(subscriber, frame(self._begin(watch)))

    def _relay(self, event: Event, to: dict[_Subscriber, int]) -> None:
        data = frame(event)
        for subscriber in to:
            if subscriber.is_paused:
                subscriber.miss(event)
            else:
                self._send(subscriber, data)

    def _send(self, subscriber: _Subscriber, data: bytes) -> None:
        subscriber.send(data)
        if not self._is_flush_due:
            self._is_flush_due = True
            is_busy = time.monotonic() < self._busy_until
            self._loop.call_later(_DELAY if is_busy else 0, self.flush)

    def _sources(self, watch: wire.Watch) -> dict[str, dict[_Subscriber, int]]:
        return self._topics if watch.source.is_topic else self.stores
