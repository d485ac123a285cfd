"""Sends changes and published messages, in the one order, to the processes that watch them.

Nothing here waits for a process. One that falls too far behind is sent nothing more, and is told
what it has missed when it reads again.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable

import msgspec

from rollcluster.cache.server.writers import Writer
from rollcluster.cache.state import CacheChange, CacheState
from rollcluster.wire import cache as wire
from rollcluster.wire.channel import frame

log = logging.getLogger("rollcluster")

MAX_LAG = 2 * wire.MAX_VALUE_SIZE


class Relay:
    def __init__(self, state: CacheState) -> None:
        self.stores: dict[str, Counter[Writer]] = {}  # with each one's count of watches
        self._topics: dict[str, Counter[Writer]] = {}
        self._state = state
        self._unflushed: set[Writer] = set()

    def watch(self, writer: Writer, watch: wire.Watch) -> None:
        if watch.token not in writer.watches:
            writer.watches[watch.token] = watch.source
            self._count(writer, watch.source, 1)
            self._begin(writer, watch.token)

    def unwatch(self, writer: Writer, token: int) -> None:
        if source := writer.watches.pop(token, None):
            self._count(writer, source, -1)

    def adopt(self, writer: Writer) -> None:
        for source in writer.watches.values():
            self._count(writer, source, 1)

    def changed(self, change: CacheChange) -> None:
        event = self._state.event_of(change)
        data = frame(event) if event else None
        for writer in self.stores[change.store]:
            if writer.is_behind:
                writer.missed_stores.add(change.store)
            elif data:
                self._send(writer, data)
            else:
                self._begin_again(writer, lambda source: source == wire.Source(change.store))

    def published(self, event: wire.Published) -> None:
        if event.topic not in self._topics:
            return
        data = frame(event)
        for writer in self._topics[event.topic]:
            if writer.is_behind:
                before = writer.missed_topics.get(event.topic)
                missed = before.missed + 1 if before else 0
                writer.missed_topics[event.topic] = msgspec.structs.replace(event, missed=missed)
            else:
                self._send(writer, data)

    def report_gap_in_topics(self) -> None:
        for writer in {writer for writers in self._topics.values() for writer in writers}:
            self._begin_again(writer, lambda source: source.is_topic)

    def flush(self) -> None:
        while self._unflushed:
            self._unflushed.pop().peer.flush()

    def resume(self, writer: Writer) -> None:
        """Its backlog has been sent."""
        if writer.is_behind:
            stores, writer.missed_stores, writer.is_behind = writer.missed_stores, set(), False
            self._begin_again(writer, lambda source: not source.is_topic and source.name in stores)
            while writer.missed_topics:
                _, last = writer.missed_topics.popitem()
                self._send(writer, frame(last))

    def _count(self, writer: Writer, source: wire.Source, change: int) -> None:
        sources, name = self._topics if source.is_topic else self.stores, source.name
        sources[name] = sources.get(name, Counter()) + Counter({writer: change})  # drops zeros
        if not sources[name]:
            del sources[name]

    def _begin(self, writer: Writer, token: int) -> None:
        is_empty = not self._state.count(writer.watches[token].name)
        self._send(writer, frame(wire.Begin(token, self._state.table.version, is_empty)))

    def _begin_again(self, writer: Writer, has_gap: Callable[[wire.Source], bool]) -> None:
        for token, source in writer.watches.items():
            if has_gap(source):
                self._begin(writer, token)

    def _send(self, writer: Writer, data: bytes) -> None:
        """All that one turn of the loop sends goes out together."""
        if not self._unflushed:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unflushed.add(writer)
        writer.peer.queue(data)
        if writer.peer.unsent > MAX_LAG and not writer.is_behind:
            log.warning("process %d is far behind the cache, and will miss changes", writer.pid)
            writer.is_behind = True
