"""The log's records, and the rule by which every host accepts the same ones. No I/O.

A conditional record names the first sequence that its writer had not seen. It is accepted unless
its key was written, or its store cleared, from there on. A host that reads the log after deletions
decides alike, as long as a rejected record is deleted before the accepted one that it follows.
"""

import os

import msgspec

from rollcluster.wire import cache as wire

Place = tuple[str, wire.Key | None]  # None stands for the whole store


class Record(msgspec.Struct, array_like=True):
    """The stored form of a change. To alter it, raise FORMAT_VERSION in `stream`."""

    store: str
    key: wire.Key | None  # None clears the store
    value: wire.Value | None  # None deletes
    expires: float | None  # on the wall clock
    pid: int
    unseen: int | None = None
    id: bytes = msgspec.field(default_factory=lambda: os.urandom(12))

    @property
    def place(self) -> Place:
        return self.store, self.key


decode = msgspec.msgpack.Decoder(Record).decode


class Heads(dict[Place, int]):
    """The sequence of each place's last accepted record."""

    def __init__(self) -> None:
        self._rejected: dict[Place, list[int]] = {}

    def accept(self, sequence: int, record: Record) -> list[int] | None:
        """None if the record is rejected, or else what it supersedes, in the order to delete."""
        changed = max(self.get(record.place, 0), self.get((record.store, None), 0))
        if record.unseen is not None and record.unseen <= changed:
            self._rejected.setdefault(record.place, []).append(sequence)
            return None
        superseded = self.forget(record.place)
        self[record.place] = sequence
        return superseded

    def forget_rejected(self, place: Place, sequence: int) -> bool:
        """Say whether that record was rejected. If so it may be deleted at any time."""
        if is_rejected := sequence in self._rejected.get(place, ()):
            self._rejected[place].remove(sequence)
        return is_rejected

    def forget(self, place: Place) -> list[int]:
        return self._rejected.pop(place, []) + ([self.pop(place)] if place in self else [])
