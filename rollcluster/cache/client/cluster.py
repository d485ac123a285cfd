"""A process's link to its master. It connects at first use, and again when the master changes."""

import asyncio
import os
import socket
import sys
import threading
from collections.abc import Sequence
from typing import Any, TypeVar
from weakref import WeakSet

from rollcluster.app.context import Role, context
from rollcluster.cache.client.connection import (
    AsyncConnection,
    Connection,
    GreenConnection,
    result_of,
)
from rollcluster.cache.client.feed import Feed
from rollcluster.cache.client.handles import MasterHandles, NotSent, unreachable
from rollcluster.cache.client.link import BlindWrite, Link
from rollcluster.cache.client.reader import HotSet
from rollcluster.cache.client.watchers import Watcher, Watchers
from rollcluster.errors import NotRunning
from rollcluster.settings import Settings
from rollcluster.wire import cache as wire
from rollcluster.wire.channel import close_all

C = TypeVar("C", bound=Connection)

_FIRST_JOIN_TIMEOUT = 10
_ATTEMPTS = 5
_KEEPS_CLOSING = "it keeps closing the connection; see its log"


def _is_on_hub() -> bool:
    """Whether this is one of gevent's greenlets, of which thousands may wait at once."""
    monkey = sys.modules.get("gevent.monkey")
    return (
        monkey is not None
        and all(map(monkey.is_module_patched, ("socket", "threading", "queue")))
        and threading.get_native_id() == os.getpid()
    )


class ClusterLink(Link):
    def __init__(self, watchers: Watchers, options: dict[str, wire.Options], hot: HotSet) -> None:
        self._watchers = watchers
        self._options = options
        self._hot = hot
        self._master: MasterHandles | None = None
        self._masters: dict[int, MasterHandles] = {}  # by id, for an atomic `setdefault`
        self._idle: list[Connection] = []
        self._on_hub: GreenConnection | None = None
        self._opening_on_hub: threading.Lock | None = None  # made after gevent has patched it
        self._on_loops: dict[asyncio.AbstractEventLoop, AsyncConnection] = {}
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._feed: Feed | None = None
        self._starting_feed = threading.RLock()

    @property
    def timeout(self) -> float:
        return self._master.timeout if self._master else Settings().cache_timeout

    # Blocking calls

    def write(self, write: BlindWrite, size: int) -> None:
        connection = self._take()
        is_sent = connection.write_on_credit(write, size)
        self._put_back(connection)
        if not is_sent:
            self.ask(write)

    def ask(self, request: wire.Question) -> Any:
        for _ in range(_ATTEMPTS):
            connection = self._take()
            try:
                answer = connection.ask(request)
            except NotSent:
                connection.close()
                self._close_idle()
                continue
            except BaseException:
                if connection is not self._on_hub:
                    connection.close()
                raise
            self._put_back(connection)
            return result_of(answer)
        raise unreachable(_KEEPS_CLOSING)

    def unlock(self, unlock: wire.Unlock) -> bool:
        return self._master is None or self._master.unlock(unlock)

    def declare(self, store: str, options: wire.Options) -> None:
        if self._master:  # or it goes with the first connection
            self.ask(wire.DeclareStore(store, options))

    def connect(self) -> None:
        self._put_back(self._take())

    def _take(self) -> Connection:
        if _is_on_hub():
            return self._connection_on_hub()
        try:
            return self._idle.pop()
        except IndexError:
            return self._open(Connection)

    def _put_back(self, connection: Connection) -> None:
        if type(connection) is Connection:
            self._idle.append(connection)

    def _connection_on_hub(self) -> GreenConnection:
        if self._on_hub is None or self._on_hub.channel.fileno() < 0:
            self._opening_on_hub = self._opening_on_hub or threading.Lock()
            with self._opening_on_hub:
                if self._on_hub is None or self._on_hub.channel.fileno() < 0:
                    self._on_hub = self._open(GreenConnection)
        return self._on_hub

    def _open(self, kind: type[C]) -> C:
        for _ in range(_ATTEMPTS):
            sock = self._dial()
            try:
                return kind(sock, self._join(), self._adopt, self._join_timeout())
            except BaseException as error:
                sock.close()
                if not isinstance(error, NotSent):
                    raise
        raise unreachable(_KEEPS_CLOSING)

    # Calls on an event loop

    async def awrite(self, write: BlindWrite, size: int) -> None:
        connection = self._on_loops.get(asyncio.get_running_loop())
        if not (connection and connection.is_joined and connection.write_on_credit(write, size)):
            await self.aask(write)

    async def aask(self, request: wire.Question) -> Any:
        loop = asyncio.get_running_loop()
        for _ in range(_ATTEMPTS):
            connection = self._on_loops.get(loop)
            if connection is None or connection.peer.closed:
                connection = self._open_on(loop)
            try:
                if not connection.is_joined:
                    await connection.wait_until_joined(self._join_timeout())
                return result_of(await connection.ask(request))
            except NotSent:
                connection.peer.close()
        raise unreachable(_KEEPS_CLOSING)

    def _open_on(self, loop: asyncio.AbstractEventLoop) -> AsyncConnection:
        for other in list(self._on_loops):
            if other.is_closed() and (stale := self._on_loops.pop(other, None)):
                stale.close()
        self._on_loops[loop] = AsyncConnection(self._dial(), self._join(), self._adopt)
        return self._on_loops[loop]

    # Watching

    def watch(self, watcher: Watcher) -> None:
        feed = self._start_feed()
        feed.attempt.result()
        feed.post(watcher.request)

    async def awatch(self, watcher: Watcher) -> None:
        feed = self._start_feed()
        await asyncio.wrap_future(feed.attempt)
        feed.post(watcher.request)

    def unwatch(self, watcher: Watcher) -> None:
        if self._feed:
            self._feed.post(wire.Unwatch(watcher.request.token))

    def _start_feed(self) -> Feed:
        with self._starting_feed:
            self._feed = self._feed or Feed(
                self._watchers, lambda: self._open(Connection), self._master_ended
            )
            self._feed.start()
            return self._feed

    def _master_ended(self) -> None:
        """A worker reads on, to finish its requests. A script must find the next master."""
        if context.role is Role.OUTSIDE:
            self._master = None
            self._hot.start_afresh(None)

    # Joining and leaving

    def _dial(self) -> socket.socket:
        try:
            sock = context.dial()
        except (NotRunning, OSError) as error:
            raise unreachable(str(error)) from None
        self._sockets.add(sock)
        return sock

    def _join(self) -> wire.Join:
        known = self._master.id if self._master else 0
        return wire.Join(wire.PROTOCOL, context.generation, dict(self._options), known)

    def _join_timeout(self) -> float:
        if self._master is None:
            return _FIRST_JOIN_TIMEOUT
        return max(self._master.timeout, self._master.patience)

    def _adopt(self, welcome: wire.Welcome, fds: Sequence[int]) -> MasterHandles:
        if (master := self._master) and master.id == welcome.master:
            close_all(fds)
            return master
        handles = MasterHandles(welcome, fds)
        # Threads that join at once must agree on one set of handles: this process's locks belong
        # to the lifeline in it, and end when that closes.
        master = self._master = self._masters.setdefault(handles.id, handles)
        self._masters = {master.id: master} if len(self._masters) > 1 else self._masters
        if master is not handles:
            handles.close()
        self._hot.start_afresh(master.reader)
        if self._watchers.active or context.role is Role.OUTSIDE:
            self._start_feed()
        return master

    def _close_idle(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def close(self) -> None:
        if self._feed:
            self._feed.stop()
        for connection in list(self._on_loops.values()):
            connection.close()
        if self._on_hub:
            self._on_hub.close()
        self._close_idle()
        self._let_go()

    def abandon(self) -> None:
        """Drop the descriptors without a word, as a forked child must."""
        for sock in list(self._sockets):
            sock.close()
        self._let_go()

    def _let_go(self) -> None:
        if self._master:
            self._master.close()
        self._master = self._feed = self._on_hub = None
        self._masters = {}
        self._idle = []
        self._on_loops = {}
        self._hot.start_afresh(None)
