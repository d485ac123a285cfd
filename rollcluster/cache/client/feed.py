"""The thread and connection by which a process hears changes and published messages."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from rollcluster.cache.client.connection import Connection
from rollcluster.cache.client.handles import MasterHandles, NotSent
from rollcluster.cache.client.watchers import Watchers, running_future
from rollcluster.errors import CacheUnavailable
from rollcluster.wire import cache as wire

_RETRY_AFTER = 0.2


class Feed:
    def __init__(
        self,
        watchers: Watchers,
        connect: Callable[[], Connection],
        on_loss: Callable[[MasterHandles], None],
    ) -> None:
        self.attempt = running_future()  # the latest, to connect and to send every watch
        self._watchers = watchers
        self._connect = connect
        self._on_loss = on_loss
        self._connection: Connection | None = None
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._running = threading.Lock()

    def start(self) -> None:
        """Any thread may call it, and again after an exception has interrupted it."""
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="rollcluster-cache", daemon=True)
            thread.start()
            self._thread = self._thread or thread

    def post(self, request: wire.Watch | wire.Unwatch) -> None:
        """If the master has gone there is no need, as a new connection sends every watch."""
        if connection := self._connection:
            with suppress(NotSent):
                connection.master.send(wire.packet(connection.id, request))

    def stop(self) -> None:
        self._stopped.set()
        if connection := self._connection:
            with suppress(OSError):
                connection.channel.sock.shutdown(socket.SHUT_RDWR)
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        if not self._running.acquire(blocking=False):
            return
        self._thread = threading.current_thread()
        while not self._stopped.is_set():
            try:
                self._follow()
            except CacheUnavailable as error:
                self.attempt.set_exception(error)
                self._stopped.wait(_RETRY_AFTER)
                self.attempt = running_future()
            else:
                self.attempt = running_future()
                for watcher in self._watchers.active():  # only now, as one may just have been added
                    watcher.note_gap()
        self.attempt.set_exception(CacheUnavailable("this process has left the cache"))

    def _follow(self) -> None:
        connection = self._connection = self._connect()
        try:
            for watcher in self._watchers.active():
                self.post(watcher.request)
            self.attempt.set_result(None)
            while not self._stopped.is_set():
                event, _ = connection.channel.receive()
                self._watchers.tell(event)
        except EOFError:
            if not self._stopped.is_set():
                self._on_loss(connection.master)
        finally:
            self._connection = None
            connection.close()
