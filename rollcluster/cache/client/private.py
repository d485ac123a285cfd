"""Outside a cluster, a process keeps the cache's state itself. This needs nothing of Linux."""

import asyncio
import itertools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from rollcluster.cache.client.private_table import PrivateTable
from rollcluster.cache.client.watchers import Watcher, Watchers, running_future
from rollcluster.cache.locks import Caller, Locks
from rollcluster.cache.state import CacheChange, CacheState, NotYet
from rollcluster.wire import cache as wire


class PrivateLink:
    """It has the methods of a `ClusterLink`."""

    def __init__(self, watchers: Watchers, options: dict[str, wire.Options], max_size: int) -> None:
        self._state = CacheState(PrivateTable(), self, max_size, os.getpid())
        self._watchers = watchers
        self._tickets = itertools.count(1)
        self.reset_locks()
        for store, declared in options.items():
            self.ask(wire.DeclareStore(store, declared))

    def reset_locks(self) -> None:
        self._deciding = threading.RLock()
        self._locks = Locks(self._answer, time.monotonic, self._call_later)
        self._waiting: dict[Caller, Future[Any]] = {}

    def all_entries(self) -> list[tuple[str, wire.Key, wire.Entry]]:
        with self._deciding:
            return [
                (store, key, entry)
                for store in self._state.stores
                for key, entry in self._state.entries(store)
            ]

    def ask(self, request: wire.Question) -> Any:
        if isinstance(request, wire.LockRequest):
            return self._ask_locks(request).result()
        with self._deciding:
            if isinstance(request, wire.Query):
                return self._state.query(request, time.monotonic())
            if isinstance(request, wire.Write):
                return self._decide(request)
            if isinstance(request, wire.ListEntries):
                entries, now = self._state.entries(request.store), time.monotonic()
                return {key: entry.value for key, entry in entries if not entry.has_expired(now)}
            if isinstance(request, wire.PublishMessage):
                self._watchers.tell(wire.Published(request.topic, request.value, os.getpid()))
                return None
            self._state.limit(request.store, request.options.max_size, request.options.evict)
            while self._state.shrink():
                pass
            return None

    async def aask(self, request: wire.Question) -> Any:
        if isinstance(request, wire.Lock):
            return await asyncio.wrap_future(self._ask_locks(request))
        return self.ask(request)

    def unlock(self, unlock: wire.Unlock) -> bool:
        self.ask(unlock)
        return True

    def watch(self, watcher: Watcher) -> None:
        with self._deciding:
            if not watcher.has_begun:
                self._begin(watcher.request)

    def _decide(self, write: wire.Write) -> Any:
        while True:
            with suppress(NotYet):
                self._state.expire(time.monotonic())
                return self._state.decide(write, os.getpid(), time.monotonic())

    def _begin(self, watch: wire.Watch) -> None:
        is_empty = not self._state.count(watch.source.name)
        self._watchers.tell(wire.Begin(watch.token, self._state.table.version, is_empty))

    # Locks

    def _ask_locks(self, request: wire.LockRequest) -> Future[Any]:
        caller, answer = (0, next(self._tickets)), running_future()
        with self._deciding:
            self._waiting[caller] = answer
            self._locks.handle(caller, request)
        return answer

    def _answer(self, caller: Caller, result: object) -> None:
        self._waiting.pop(caller).set_result(result)

    def _call_later(self, seconds: float, callback: Callable[[], None]) -> threading.Timer:
        def call() -> None:
            with self._deciding:
                callback()

        timer = threading.Timer(seconds, call)
        timer.daemon = True
        timer.start()
        return timer

    # What the state tells and asks

    def changed(self, change: CacheChange) -> None:
        if not self._watchers.all:
            return
        if event := self._state.event_of(change):
            self._watchers.tell(event)
            return
        for watcher in self._watchers.active():
            if watcher.request.source == wire.Source(change.store):
                self._begin(watcher.request)

    def admit(self, size: int) -> None:
        pass
