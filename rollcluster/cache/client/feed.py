"""The thread and connection by which a process hears changes and published messages."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from rollcluster.cache.client.connection import Connection
from rollcluster.cache.client.watchers import Watchers
from rollcluster.errors import CacheUnavailable
from rollcluster.wire import cache as wire

_RETRY_AFTER = 0.2


class Feed:
    def __init__(
        self, watchers: Watchers, connect: Callable[[], Connection], on_loss: Callable[[], None]
    ) -> None:
        self.attempt: Future[None] = Future()  # the latest, to connect
        self._watchers = watchers
        self._connect = connect
        self._on_loss = on_loss
        self._connection: Connection | None = None
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._running = threading.Lock()

    def start(self) -> None:
        """It may be called again, as after an exception has interrupted it."""
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="rollcluster-cache", daemon=True)
            thread.start()
            self._thread = self._thread or thread

    def post(self, request: wire.Watch | wire.Unwatch) -> None:
        """With no connection there is no need, as a new one watches all that is active."""
        if connection := self._connection:
            connection.post(request)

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
            attempt = self.attempt
            try:
                self._follow(attempt)
            except CacheUnavailable as error:
                attempt.set_exception(error)
                self._stopped.wait(_RETRY_AFTER)
            except EOFError:
                self._on_loss()
            self.attempt = Future()
            if not attempt.exception():  # only now, as a watch may just have gone by the old one
                self._watchers.note_gap()
        self.attempt.set_exception(CacheUnavailable("this process has left the cache"))

    def _follow(self, attempt: Future[None]) -> None:
        attempt.set_running_or_notify_cancel()  # so that a waiter's cancellation leaves it alone
        connection = self._connection = self._connect()
        try:
            for watcher in list(self._watchers.active.values()):
                connection.post(watcher.request)
            attempt.set_result(None)
            while not self._stopped.is_set():
                self._watchers.tell(connection.channel.receive()[0])
        finally:
            self._connection = None
            connection.close()
