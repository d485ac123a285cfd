"""Sends changes and published messages, in the one order, to the processes that watch them.

Nothing here waits for a process. One that falls too far behind is paused, and is told what it has
missed when it reads again.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Mapping

import msgspec

from rollcluster.cache.server.writers import Writer
from rollcluster.wire import cache as wire
from rollcluster.wire.channel import frame

log = logging.getLogger("rollcluster")

MAX_LAG = 2 * wire.MAX_VALUE_SIZE


class Subscriber(msgspec.Struct):
    """What a writer watches, and what it has missed."""

    watches: dict[int, wire.Watch] = {}
    is_paused: bool = False
    missed_stores: set[str] = set()
    missed_topics: dict[str, wire.Published] = {}  # the last message of each


class Relay:
    def __init__(self, begin: Callable[[wire.Watch], wire.Begin]) -> None:
        self.stores: dict[str, Counter[Writer]] = {}  # with each one's count of watches
        self._topics: dict[str, Counter[Writer]] = {}
        self._subscribers: dict[Writer, Subscriber] = {}
        self._begin = begin
        self._unflushed: set[Writer] = set()

    def hand_over(self) -> dict[int, Subscriber]:
        return {writer.id: subscriber for writer, subscriber in self._subscribers.items()}

    def adopt(self, subscribers: dict[int, Subscriber], writers: Mapping[int, Writer]) -> None:
        for id, subscriber in subscribers.items():
            self._subscribers[writers[id]] = subscriber
            for watch in subscriber.watches.values():
                self._count(writers[id], watch, 1)

    def watch(self, writer: Writer, watch: wire.Watch) -> None:
        watches = self._subscribers.setdefault(writer, Subscriber()).watches
        if watch.token not in watches:
            watches[watch.token] = watch
            self._count(writer, watch, 1)
            self._send(writer, frame(self._begin(watch)))

    def unwatch(self, writer: Writer, token: int) -> None:
        subscriber = self._subscribers.get(writer)
        if subscriber and (watch := subscriber.watches.pop(token, None)):
            self._count(writer, watch, -1)

    def leave(self, writer: Writer) -> None:
        for watch in self._subscribers.pop(writer, Subscriber()).watches.values():
            self._count(writer, watch, -1)

    def changed(self, event: wire.Changed | wire.Cleared) -> None:
        data = frame(event)
        for writer in self.stores[event.store]:
            if (subscriber := self._subscribers[writer]).is_paused:
                subscriber.missed_stores.add(event.store)
            else:
                self._send(writer, data)

    def published(self, event: wire.Published) -> None:
        if event.topic not in self._topics:
            return
        data = frame(event)
        for writer in self._topics[event.topic]:
            if (subscriber := self._subscribers[writer]).is_paused:
                before = subscriber.missed_topics.get(event.topic)
                last = msgspec.structs.replace(event, missed=before.missed + 1 if before else 0)
                subscriber.missed_topics[event.topic] = last
            else:
                self._send(writer, data)

    def report_gap(self, has_gap: Callable[[wire.Source], bool]) -> None:
        for writer in self._subscribers:
            self._begin_again(writer, has_gap)

    def flush(self) -> None:
        while self._unflushed:
            self._unflushed.pop().peer.flush()

    def resume(self, writer: Writer) -> None:
        """Its backlog has been sent."""
        subscriber = self._subscribers.get(writer)
        if subscriber and subscriber.is_paused:
            subscriber.is_paused = False
            stores, subscriber.missed_stores = subscriber.missed_stores, set()
            self._begin_again(writer, lambda source: not source.is_topic and source.name in stores)
            while subscriber.missed_topics:
                self._send(writer, frame(subscriber.missed_topics.popitem()[1]))

    def _count(self, writer: Writer, watch: wire.Watch, change: int) -> None:
        sources, name = self._topics if watch.source.is_topic else self.stores, watch.source.name
        sources[name] = sources.get(name, Counter()) + Counter({writer: change})  # drops zeros
        if not sources[name]:
            del sources[name]

    def _begin_again(self, writer: Writer, has_gap: Callable[[wire.Source], bool]) -> None:
        for watch in self._subscribers[writer].watches.values():
            if has_gap(watch.source):
                self._send(writer, frame(self._begin(watch)))

    def _send(self, writer: Writer, data: bytes) -> None:
        """All that one turn of the loop sends goes out together."""
        if not self._unflushed:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unflushed.add(writer)
        writer.peer.queue(data)
        if writer.peer.unsent > MAX_LAG and not self._subscribers[writer].is_paused:
            log.warning("process %d is far behind the cache, and will miss changes", writer.pid)
            self._subscribers[writer].is_paused = True
