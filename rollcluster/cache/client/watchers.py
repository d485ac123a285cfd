"""Knows who in this process watches which store or topic, and hands each event to them."""

import itertools
import threading
from concurrent.futures import Future
from typing import Any

from rollcluster.wire import cache as wire

_tokens = itertools.count(1)


class Watcher:
    """`begin` and `hear` come from one thread at a time, and must not block."""

    def __init__(self, source: wire.Source) -> None:
        self.request = wire.Watch(next(_tokens), source)
        self.is_dormant = False  # then it hears nothing until it is watched again
        self.has_begun = False

    def begin(self, begin: wire.Begin) -> None:
        """It hears all that follows."""

    def note_gap(self) -> None:
        """Something may have been missed. Then it begins again."""

    def hear(self, event: Any) -> None:
        raise NotImplementedError

    def reset_after_fork(self) -> None:
        """No lock or thread of the parent's can be used."""


class Watchers:
    def __init__(self) -> None:
        self.all: dict[int, Watcher] = {}  # by token
        self._begun: dict[wire.Source, dict[int, Watcher]] = {}
        self._lock = threading.RLock()  # a finalizer may remove one at any point

    def active(self) -> list[Watcher]:
        return [watcher for watcher in list(self.all.values()) if not watcher.is_dormant]

    def add(self, watcher: Watcher, is_dormant: bool = False) -> None:
        watcher.is_dormant = is_dormant
        self.all[watcher.request.token] = watcher

    def remove(self, watcher: Watcher) -> None:
        token, source = watcher.request.token, watcher.request.source
        with self._lock:
            self.all.pop(token, None)
            watcher.has_begun = watcher.is_dormant = False
            begun = self._begun.get(source, {})
            if begun.pop(token, None) and not begun:
                self._begun.pop(source, None)

    def reset_after_fork(self, make_dormant: bool) -> None:
        self._lock = threading.RLock()
        for watcher in list(self.all.values()):
            watcher.reset_after_fork()
            if make_dormant:
                self.remove(watcher)
                self.add(watcher, is_dormant=True)

    def tell(self, event: wire.Begin | wire.Changed | wire.Cleared | wire.Published) -> None:
        if isinstance(event, wire.Published):
            self._pass_on(event, wire.Source(event.topic, is_topic=True))
        elif isinstance(event, wire.Changed):
            self._pass_on(event, wire.Source(event.store))
        elif isinstance(event, wire.Cleared):
            for key in event.keys:
                self.tell(wire.Changed(event.store, key, None, event.pid))
        else:
            self._begin(event)

    def _pass_on(self, event: wire.Changed | wire.Published, source: wire.Source) -> None:
        for watcher in list(self._begun.get(source, {}).values()):
            watcher.hear(event)

    def _begin(self, begin: wire.Begin) -> None:
        with self._lock:
            if (watcher := self.all.get(begin.token)) is None:
                return
            if watcher.has_begun:
                watcher.note_gap()
            watcher.has_begun = True
            self._begun.setdefault(watcher.request.source, {})[begin.token] = watcher
        watcher.begin(begin)


def running_future() -> Future[Any]:
    """One that a waiter's cancellation leaves alone."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()
    return future
