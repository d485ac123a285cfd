"""Turns the state into messages, and a log back into the state. No I/O.

A snapshot is written into the log while other writes go on, and all before the moment that it
describes is then purged. So a log starts with messages that only make sense after a snapshot which
comes later.
"""

import copy
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator

from rollcluster.fleet.state import SharedState
from rollcluster.wire import fleet_log as wire
from rollcluster.wire.cache import Key, Value

Values = defaultdict[str, dict[Key, Value | None]]  # by store


def snapshot_messages(
    state: SharedState, value_of: Callable[[str, Key], Value | None], part_size: int
) -> Iterator[wire.SnapshotPart | wire.SnapshotEnd]:
    """The state as it is when the first is asked for. It may move on between them."""
    id, summary = secrets.token_hex(8), copy.deepcopy(state.summary)
    part, size = wire.SnapshotPart(id, 0, {}), 0
    for store, items in [(store, list(items.values())) for store, items in state.stores.items()]:
        for item in items:
            if size and size + item.size > part_size:
                yield part
                part, size = wire.SnapshotPart(id, part.index + 1, {}), 0
            is_current = state.version(store, item.key) == item.version
            value = value_of(store, item.key) if is_current else None
            part.stores.setdefault(store, []).append((item, value))
            size += item.size
    yield part
    yield wire.SnapshotEnd(id, summary)


class LogLoader:
    """Takes a log's messages in order, from its first."""

    def __init__(self, first: int) -> None:
        self.values: Values = defaultdict(dict)
        self.state = SharedState(self._note, wire.Summary()) if first <= 1 else None
        self._first = first
        self._early: list[wire.LogEntry] = []

    def apply(self, logged: wire.LogEntry) -> None:
        message = logged.message
        if not self.state and isinstance(message, wire.OldRecord):  # it needs no snapshot
            self.state = SharedState(self._note, wire.Summary())
        if self.state:
            self.state.apply(logged)
            return
        self._early.append(logged)
        if isinstance(message, wire.SnapshotEnd) and message.summary.sequence >= self._first - 1:
            self._restore(message)

    def _restore(self, end: wire.SnapshotEnd) -> None:
        state = self.state = SharedState(self._note, end.summary)
        early, self._early = self._early, []
        parts = {
            part.index: part  # one that was sent again may stand twice
            for part in (logged.message for logged in early)
            if isinstance(part, wire.SnapshotPart) and part.snapshot == end.snapshot
        }
        for part in parts.values():
            for store, entries in part.stores.items():
                for item, value in entries:
                    state.add(store, item)
                    self.values[store][item.key] = value
        for logged in early:
            if logged.sequence > state.summary.sequence:
                state.apply(logged)

    def _note(self, record: wire.Put | wire.Publication, _: bool) -> None:
        if isinstance(record, wire.Publication):
            return
        if record.key is None:
            self.values.pop(record.store, None)
        elif record.value is None:
            self.values[record.store].pop(record.key, None)
        else:
            self.values[record.store][record.key] = record.value
