"""A process's link to its master. It connects at first use, and again when the master changes."""

import asyncio
import os
import socket
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakSet

from rollcluster.app.context import context
from rollcluster.cache.client.connection import (
    Connection,
    HubConnection,
    LoopConnection,
    result_of,
)
from rollcluster.cache.client.feed import Feed
from rollcluster.cache.client.handles import MasterHandles, NotSent, unreachable
from rollcluster.cache.client.watchers import Watcher, Watchers
from rollcluster.common import native
from rollcluster.errors import NotRunning
from rollcluster.wire import cache as wire
from rollcluster.wire.channel import close_all
from rollcluster.wire.peer import of_this_loop

C = TypeVar("C", Connection, HubConnection, LoopConnection)

_FIRST_JOIN_TIMEOUT = 10
_ATTEMPTS = range(5)
_KEEPS_CLOSING = "it keeps closing the connection; see its log"

_sockets: WeakSet[socket.socket] = WeakSet()


def _is_on_hub() -> bool:
    """Whether this is one of gevent's greenlets, of which thousands may wait at once."""
    monkey = sys.modules.get("gevent.monkey")
    return (
        monkey is not None
        and all(map(monkey.is_module_patched, ("socket", "threading", "queue")))
        and threading.get_native_id() == os.getpid()
    )


class ClusterLink:
    def __init__(self, watchers: Watchers, options: dict[str, wire.Options]) -> None:
        self.master: MasterHandles | None = None
        self.feed = Feed(watchers, lambda: self._open(Connection), self._master_ended)
        self._watchers = watchers
        self._options = options
        self._idle: list[Connection] = []
        self._on_hub: HubConnection | None = None
        self._on_loops: dict[asyncio.AbstractEventLoop, LoopConnection] = {}
        self._opening_on_hub: threading.RLock | None = None  # made after gevent has patched it
        self._adopting = native.RLock()

    def connect(self) -> None:
        self._put_back(self._take())

    def ask(self, request: wire.Question) -> Any:
        """Have a request decided, and return its result. That of a listing is a dict."""
        for _ in _ATTEMPTS:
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

    async def aask(self, request: wire.Question) -> Any:
        for _ in _ATTEMPTS:
            connection = of_this_loop(self._on_loops, lambda: self._open(LoopConnection))
            try:
                return result_of(await connection.ask(request))
            except NotSent:
                connection.close()
        raise unreachable(_KEEPS_CLOSING)

    def unlock(self, unlock: wire.Unlock) -> bool:
        """It never waits, so that cleanup can call it. Say whether later requests follow it."""
        return self.master is None or self.master.unlock(unlock)

    def watch(self, watcher: Watcher) -> Future[None] | None:
        """The watcher will hear all that follows. If there is a future, wait for that first."""
        self.feed.start()
        self.feed.post(watcher.request)
        attempt = self.feed.attempt
        return None if attempt.done() and not attempt.exception() else attempt

    def close(self) -> None:
        self.feed.stop()
        for connection in list(self._on_loops.values()):
            connection.close_from_any_thread()
        self._close_idle()
        if self._on_hub:
            self._on_hub.close()
        self._let_go()

    def abandon(self) -> None:
        """Drop the descriptors without a word, as a forked child must."""
        for sock in list(_sockets):
            sock.close()
        self._let_go()

    def _let_go(self) -> None:
        """The memory is unmapped with the last reference to it."""
        if self.master:
            self.master.close()
        self.master = self._on_hub = None
        self._on_loops, self._idle = {}, []

    def _take(self) -> Connection:
        if _is_on_hub():
            self._opening_on_hub = self._opening_on_hub or threading.RLock()
            with self._opening_on_hub:
                if self._on_hub is None or self._on_hub.is_closed:
                    self._on_hub = self._open(HubConnection)
                return self._on_hub
        try:
            return self._idle.pop()
        except IndexError:
            return self._open(Connection)

    def _put_back(self, connection: Connection) -> None:
        if type(connection) is Connection:
            self._idle.append(connection)

    def _close_idle(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _open(self, kind: type[C]) -> C:
        for _ in _ATTEMPTS:
            try:
                _sockets.add(sock := context.dial())
            except (NotRunning, OSError) as error:
                raise unreachable(str(error)) from None
            master = self.master
            known = master.id if master else 0
            join = wire.Join(wire.PROTOCOL, context.generation, dict(self._options), known)
            timeout = max(master.timeout, master.patience) if master else _FIRST_JOIN_TIMEOUT
            try:
                return kind(sock, join, self._adopt, timeout)
            except BaseException as error:
                sock.close()
                if not isinstance(error, NotSent):
                    raise
        raise unreachable(_KEEPS_CLOSING)

    def _adopt(self, welcome: wire.Welcome, fds: Sequence[int]) -> MasterHandles:
        # Threads that join at once must agree on one set of handles: this process's locks belong
        # to the lifeline in it, and end when that closes.
        with self._adopting:
            if (master := self.master) and master.id == welcome.master:
                close_all(fds)
                return master
            master = self.master = MasterHandles(welcome, fds)
        if context.is_outside or self._watchers.active():
            self.feed.start()
        return master

    def _master_ended(self, master: MasterHandles) -> None:
        """A worker reads on, to finish its requests. A script must find the next master."""
        if context.is_outside and self.master is master:
            self.master = None
