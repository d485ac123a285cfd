"""This process's side of the cache: its links, its stores' options, and who watches what."""

import asyncio
import contextvars
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from rollcluster.app.context import Role, context
from rollcluster.cache.client.cluster import ClusterLink
from rollcluster.cache.client.link import Link
from rollcluster.cache.client.listeners import Callback, Delivery, Listener
from rollcluster.cache.client.private import PrivateLink
from rollcluster.cache.client.reader import Found, HotSet, found_once
from rollcluster.cache.client.watchers import Watcher, Watchers
from rollcluster.errors import CacheUnavailable
from rollcluster.wire import cache as wire

T = TypeVar("T")


class ProcessCache:
    def __init__(self) -> None:
        self.hot = HotSet()
        self.options: dict[str, wire.Options] = {}
        self.listeners: list[Listener] = []
        self.delivery = Delivery()
        self._watchers = Watchers()
        self._inherited: list[Watcher] = []  # subscriptions from before a fork
        self._private = PrivateLink(self._watchers, self.options)
        self._cluster = ClusterLink(self._watchers, self.options, self.hot)
        self._is_listening = context.role is Role.OUTSIDE
        self._executor: ThreadPoolExecutor | None = None
        context.after_fork(self._forked)

    @property
    def link(self) -> Link:
        return self._cluster if context.has_master else self._private

    def declare(self, store: str, options: wire.Options) -> None:
        if self.options.get(store) != options:
            self.options[store] = options
            self.link.declare(store, options)

    async def run_in_thread(self, function: Callable[[Any], T], argument: Any) -> T:
        """For a user's function, which may block. The loop's own executor may be busy."""
        self._executor = self._executor or ThreadPoolExecutor(32, "rollcluster-update")
        return await asyncio.get_running_loop().run_in_executor(
            self._executor, contextvars.copy_context().run, function, argument
        )

    # Watching

    def listen(self, store: str, callback: Callback, existing: bool) -> None:
        listener = Listener(self, store, callback, existing)
        self.listeners.append(listener)
        if self._is_listening:
            with suppress(CacheUnavailable):  # then it begins when the master is back
                self.watch(listener)

    def read(self, store: str, key: wire.Key) -> Found:
        """For a pass over a whole store, which should leave the hot set as it is."""
        found = self.hot.reader and self.hot.reader.read(store, key)
        return found or found_once(*self.link.ask(wire.Get(store, key)))

    def keys(self, store: str) -> Iterable[wire.Key]:
        return self.link.entries(store, with_values=False)

    def is_watching(self, watcher: Watcher) -> bool:
        return watcher.request.token in self._watchers.active

    def watch(self, watcher: Watcher) -> None:
        self._watchers.add(watcher)
        self.link.watch(watcher)

    async def awatch(self, watcher: Watcher) -> None:
        self._watchers.add(watcher)
        await self.link.awatch(watcher)

    def unwatch(self, watcher: Watcher) -> None:
        self._watchers.remove(watcher)
        with suppress(ValueError):
            self._inherited.remove(watcher)
        with suppress(CacheUnavailable):
            self.link.unwatch(watcher)

    # The stages of a process's life

    def stop_listening(self) -> None:
        self._is_listening = False
        for listener in self.listeners:
            self.unwatch(listener)

    def start_listening(self) -> None:
        """Connect, which also declares the stores."""
        self._is_listening = True
        if context.has_master:
            self._cluster.connect()
        inherited, self._inherited = self._inherited, []
        for watcher in *self.listeners, *inherited:
            self.watch(watcher)

    def disconnect(self) -> None:
        """End every thread, connection and mapping. Private entries stay."""
        for listener in self.listeners:  # first, since they may use the link
            listener.stop()
        self._cluster.close()
        for listener in self.listeners:
            listener.stop()
        if self._executor:
            self._executor.shutdown()
            self._executor = None

    def take_private_entries(self) -> list[tuple[str, wire.Key, wire.Entry]]:
        entries = self._private.all_entries()
        self._private = PrivateLink(self._watchers, self.options)
        return entries

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Private stores are empty before and after the body, and its listeners end with it."""
        known = len(self.listeners)
        self.disconnect()
        self.take_private_entries()
        yield
        self.disconnect()
        self.take_private_entries()
        while len(self.listeners) > known:
            self.unwatch(self.listeners.pop())

    def _forked(self) -> None:
        """The child must not speak as its parent. It joins anew if it uses the cache."""
        self._cluster.abandon()
        self._cluster = ClusterLink(self._watchers, self.options, self.hot)
        self._private.reset_locks()
        self._executor = None
        self.delivery = Delivery()
        active = list(self._watchers.active.values())
        for watcher in {*active, *self.listeners}:
            watcher.reset_after_fork()
        if context.has_master:
            self._is_listening = False
            self._inherited += (watcher for watcher in active if watcher not in self.listeners)
        self._watchers.reset_after_fork(keep=not context.has_master)


process_cache = ProcessCache()
