"""Knows who in this process watches which store or topic, and hands each event to them."""

import itertools
import threading

from rollcluster.wire import cache as wire

_tokens = itertools.count(1)


class Watcher:
    """`begin` and `hear` come from one thread at a time, and must not block."""

    def __init__(self, source: wire.Source) -> None:
        self.request = wire.Watch(next(_tokens), source)

    def begin(self, begin: wire.Begin) -> None:
        """It hears all that follows."""

    def note_gap(self) -> None:
        """Something may have been missed. Then it begins again."""

    def hear(self, event: wire.Changed | wire.Published) -> None:
        raise NotImplementedError

    def reset_after_fork(self) -> None:
        """No lock or thread of the parent's can be used."""


class Watchers:
    def __init__(self) -> None:
        self.active: dict[int, Watcher] = {}
        self._begun: dict[tuple[str, bool], dict[int, Watcher]] = {}
        self._lock = threading.RLock()  # a finalizer may remove one at any point

    def add(self, watcher: Watcher) -> None:
        self.active[watcher.request.token] = watcher

    def remove(self, watcher: Watcher) -> None:
        token, source = watcher.request.token, watcher.request.source
        with self._lock:
            self.active.pop(token, None)
            begun = self._begun.get((source.name, source.is_topic), {})
            if begun.pop(token, None) and not begun:
                self._begun.pop((source.name, source.is_topic), None)

    def has_begun(self, watcher: Watcher) -> bool:
        source = watcher.request.source
        return watcher.request.token in self._begun.get((source.name, source.is_topic), {})

    def reset_after_fork(self, keep: bool) -> None:
        self._lock = threading.RLock()
        if not keep:
            self.active, self._begun = {}, {}

    def note_gap(self) -> None:
        for watcher in list(self.active.values()):
            watcher.note_gap()

    def tell(self, event: wire.Begin | wire.Changed | wire.Cleared | wire.Published) -> None:
        if isinstance(event, wire.Cleared):
            for key in event.keys:
                self.tell(wire.Changed(event.store, key, None, event.pid))
            return
        if isinstance(event, wire.Begin):
            with self._lock:
                if watcher := self.active.get(event.token):
                    if self.has_begun(watcher):
                        watcher.note_gap()
                    source = watcher.request.source
                    self._begun.setdefault((source.name, source.is_topic), {})[event.token] = (
                        watcher
                    )
            if watcher:
                watcher.begin(event)
            return
        place = (event.store, False) if isinstance(event, wire.Changed) else (event.topic, True)
        for watcher in list(self._begun.get(place, {}).values()):
            watcher.hear(event)
