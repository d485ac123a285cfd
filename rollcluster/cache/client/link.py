"""How a store reaches whatever orders its changes: a master, or the process itself."""

from abc import ABC, abstractmethod
from typing import Any

from rollcluster.cache.client.watchers import Watcher
from rollcluster.wire import cache as wire

BlindWrite = wire.SaveBroadcast | wire.DeleteBroadcast


class Link(ABC):
    @property
    @abstractmethod
    def timeout(self) -> float: ...

    @abstractmethod
    def ask(self, request: wire.Question) -> Any:
        """Have a request decided, and return its result. That of a listing is a dict."""

    @abstractmethod
    async def aask(self, request: wire.Question) -> Any: ...

    @abstractmethod
    def unlock(self, unlock: wire.Unlock) -> bool:
        """It never waits, so that cleanup can call it. Say whether later requests follow it."""

    @abstractmethod
    def declare(self, store: str, options: wire.Options) -> None: ...

    @abstractmethod
    def watch(self, watcher: Watcher) -> None:
        """Once this returns, the watcher will hear all that follows."""

    @abstractmethod
    def unwatch(self, watcher: Watcher) -> None: ...

    def write(self, write: BlindWrite, size: int) -> None:
        """`size` is the room that it takes."""
        self.ask(write)

    async def awrite(self, write: BlindWrite, size: int) -> None:
        self.write(write, size)

    async def awatch(self, watcher: Watcher) -> None:
        self.watch(watcher)

    def entries(self, store: str, with_values: bool) -> dict[wire.Key, wire.Value]:
        listed = self.ask(wire.ListEntries(store, with_values))
        return {key: value for key, value in listed.items() if value is not None}
