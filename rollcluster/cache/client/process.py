"""This process's side of the cache: its link, its stores' options, and who watches what."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from rollcluster.app.context import context
from rollcluster.cache.client.cluster import ClusterLink
from rollcluster.cache.client.codec import is_valid_key
from rollcluster.cache.client.private import PrivateLink
from rollcluster.cache.client.reader import Found
from rollcluster.cache.client.watchers import Watcher, Watchers
from rollcluster.errors import CacheUnavailable
from rollcluster.settings import Settings
from rollcluster.wire import cache as wire

T = TypeVar("T")

_DEFAULTS = Settings()


class ProcessCache:
    _executor: ThreadPoolExecutor | None

    def __init__(self) -> None:
        self.options: dict[str, wire.Options] = {}
        self.watchers = Watchers()
        self.private = PrivateLink(self.watchers, self.options, _DEFAULTS.cache_max_size)
        self._start_afresh()
        context.after_fork(self._forked)

    @property
    def link(self) -> ClusterLink | PrivateLink:
        """The way to whatever orders the changes: a master, or the process itself."""
        return self._cluster if context.has_master else self.private

    @property
    def timeout(self) -> float:
        master = self._cluster.master
        return master.timeout if master else _DEFAULTS.cache_timeout

    def find(self, store: str, key: wire.Key) -> Found:
        master = self._cluster.master
        if master and (found := master.reader.find(store, key)):
            return found
        if not is_valid_key(key):
            return Found(None)
        return Found(*self.link.ask(wire.Get(store, key)))

    async def afind(self, store: str, key: wire.Key) -> Found:
        master = self._cluster.master
        if master and (found := master.reader.find(store, key)):
            return found
        if not is_valid_key(key):
            return Found(None)
        return Found(*await self.link.aask(wire.Get(store, key)))

    def entries(self, store: str, with_values: bool) -> dict[wire.Key, wire.Value]:
        listed = self.link.ask(wire.ListEntries(store, with_values))
        return {key: value for key, value in listed.items() if value is not None}

    def declare(self, store: str, options: wire.Options) -> None:
        if self.options.get(store) != options:
            self.options[store] = options
            if self._cluster.master or not context.has_master:  # or else it goes with the `Join`
                self.link.ask(wire.DeclareStore(store, options))

    def watch(self, watcher: Watcher) -> None:
        """Once this returns, the watcher will hear all that follows."""
        self.watchers.add(watcher)
        if connecting := self.link.watch(watcher):
            connecting.result()

    async def awatch(self, watcher: Watcher) -> None:
        self.watchers.add(watcher)
        if connecting := self.link.watch(watcher):
            await asyncio.wrap_future(connecting)

    def unwatch(self, watcher: Watcher) -> None:
        self.watchers.remove(watcher)
        with suppress(CacheUnavailable):
            self._cluster.feed.post(wire.Unwatch(watcher.request.token))

    async def run_in_thread(self, function: Callable[[Any], T], argument: Any) -> T:
        """For a user's function, which may block. The loop's own executor may be busy."""
        self._executor = self._executor or ThreadPoolExecutor(32, "rollcluster-update")
        return await asyncio.get_running_loop().run_in_executor(
            self._executor, contextvars.copy_context().run, function, argument
        )

    def connect(self) -> None:
        """Declare the stores, and wake the watchers that are dormant."""
        if context.has_master:
            self._cluster.connect()
        for watcher in list(self.watchers.all.values()):
            self.watch(watcher)

    def disconnect(self) -> None:
        """End every thread, connection and mapping. Private entries stay."""
        cluster, executor = self._cluster, self._executor
        self._start_afresh()
        cluster.close()
        if executor:
            executor.shutdown()

    def empty_private_stores(self) -> None:
        self.private = PrivateLink(self.watchers, self.options, _DEFAULTS.cache_max_size)

    def _start_afresh(self) -> None:
        self._cluster = ClusterLink(self.watchers, self.options)
        self._executor = None

    def _forked(self) -> None:
        """The child must not speak as its parent. It joins anew if it uses the cache."""
        self._cluster.abandon()
        self._start_afresh()
        self.private.reset_locks()
        self.watchers.reset_after_fork(make_dormant=context.has_master)


process_cache = ProcessCache()
