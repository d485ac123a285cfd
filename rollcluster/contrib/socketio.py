"""A python-socketio manager, so that an emit reaches the clients of every worker."""

import logging
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any

from socketio.async_pubsub_manager import AsyncPubSubManager
from socketio.pubsub_manager import PubSubManager

from rollcluster import cache_sync
from rollcluster.app.context import context
from rollcluster.contrib.stores import require

require("python-socketio", "5.11")

log = logging.getLogger("rollcluster")


class Manager:
    """Give it as `client_manager` to a `Server`, an `AsyncServer` or Flask-SocketIO.

    The servers that share a `channel` share their rooms. One that is `write_only` only emits.
    """

    def __init__(self, channel: str = "socketio", write_only: bool = False) -> None:
        self._channel = channel
        self._write_only = write_only
        self._server: Any = None
        self._manager: Any = None
        self._making = threading.Lock()
        context.after_fork(self._forget)

    def set_server(self, server: Any) -> None:
        self._server = server
        self._forget()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._manager or self._make(), name)

    def _make(self) -> Any:
        """Not before its first use: it draws an id, which no two workers may share."""
        with self._making:
            if self._manager is None:
                is_async = self._server and self._server.is_asyncio_based()
                kind = _AsyncManager if is_async else _SyncManager
                manager = kind(self._channel, self._write_only)
                if self._server:
                    manager.set_server(self._server)
                self._manager = manager
        return self._manager

    def _forget(self) -> None:
        self._manager = None
        self._making = threading.Lock()


class _SyncManager(PubSubManager):  # type: ignore[misc]
    name = "rollcluster"

    def initialize(self) -> None:
        # Here and not in the listening thread, or the first client could miss a message.
        if not self.write_only:
            self._subscription = cache_sync.subscribe(self.channel)
        super().initialize()

    def _publish(self, data: dict[str, Any]) -> None:
        cache_sync.publish(self.channel, _packed(self, data))

    def _listen(self) -> Iterator[Any]:
        yield from map(_data_of, self._subscription)
        # It is closed only as the process exits, and a return would be logged as an error.
        threading.Event().wait()


class _AsyncManager(AsyncPubSubManager):  # type: ignore[misc]
    name = "rollcluster"

    def initialize(self) -> None:
        if not self.write_only:
            self._subscription = cache_sync.subscribe(self.channel)
        super().initialize()

    async def _publish(self, data: dict[str, Any]) -> None:
        await cache_sync.apublish(self.channel, _packed(self, data))

    async def _listen(self) -> AsyncIterator[Any]:
        async for message in self._subscription:
            yield _data_of(message)


def _packed(manager: Any, data: dict[str, Any]) -> Any:
    """Versions that have no `json` count on a pickle to keep tuples and bytes as they are."""
    return manager.json.dumps(data) if hasattr(manager, "json") else data


def _data_of(message: cache_sync.TopicMessage) -> Any:
    if message.missed:
        log.warning("this worker fell behind, and missed %d Socket.IO messages", message.missed)
    return message.data
