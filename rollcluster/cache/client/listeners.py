"""Delivers changes to `on_change` listeners. Each has its own queue and thread."""

import asyncio
import inspect
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from rollcluster.cache.client.codec import MISSING, Id, to_data, to_id
from rollcluster.cache.client.reader import Found
from rollcluster.cache.client.watchers import Watcher
from rollcluster.errors import CacheUnavailable
from rollcluster.settings import MB
from rollcluster.wire import cache as wire

log = logging.getLogger("rollcluster")

MAX_BACKLOG = 64 * MB
_RETRY_AFTER = 0.2


@dataclass(frozen=True, slots=True)
class Change:
    """What a listener hears. `resetCommand` has no id, and means that changes were missed."""

    command: Literal["saveCommand", "deleteCommand", "resetCommand"]
    store: str
    id: Id | None
    data: Any
    pid: int | None  # the writer's; None for an entry that already existed


Callback = Callable[[Change], object]
Job = wire.Changed | Iterable[Change] | threading.Event


class Delivery:
    """When and where a process's listeners run."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self.is_open = threading.Event()
        self.is_open.set()

    def hold(self) -> None:
        self.is_open.clear()

    def open(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self.loop = loop
        self.is_open.set()


class Host(Protocol):
    delivery: Delivery

    def read(self, store: str, key: wire.Key) -> Found: ...
    def keys(self, store: str) -> Iterable[wire.Key]: ...
    def watch(self, watcher: Watcher) -> None: ...
    def unwatch(self, watcher: Watcher) -> None: ...


class Listener(Watcher):
    def __init__(self, host: Host, store: str, callback: Callback, existing: bool) -> None:
        super().__init__(wire.Source(store))
        self._wants_existing = existing
        self._host = host
        self._store = store
        self._callback = callback
        self._owes_reset = False
        self._has_heard = False
        self._is_current = False
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._queue: deque[tuple[Job, int]] = deque()
        self._backlog = 0
        self._thread: threading.Thread | None = None
        self._owes_reset = self._has_heard

    def begin(self, begin: wire.Begin) -> None:
        with self._changed:
            if self._owes_reset:
                self._put([Change("resetCommand", self._store, id=None, data=None, pid=None)], 0)
            if self._wants_existing and not begin.is_empty:
                self._put(self._existing(begin.version), 0)
            self._owes_reset = self._is_current = True
            self._changed.notify_all()

    def hear(self, event: wire.Changed | wire.Published) -> None:
        assert isinstance(event, wire.Changed)
        with self._changed:
            if self._backlog > MAX_BACKLOG:
                self._fall_behind()
            if self._is_current:
                self._put(event, wire.cost(event.key, event.value or 0))

    def wait_until_heard(self) -> None:
        """Return once it has begun, and all that is queued has been delivered."""
        while True:
            done = threading.Event()
            with self._changed:
                self._changed.wait_for(lambda: self._is_current)
                if self._thread is None:
                    return
                self._put(done, 0)
            done.wait()
            if self._is_current:
                return

    def stop(self) -> None:
        """Finish the queue and end the thread. The next change starts another."""
        with self._changed:
            thread, self._thread = self._thread, None
            self._owes_reset = self._has_heard
            self._changed.notify_all()
        if thread and thread is not threading.current_thread():
            thread.join()

    def _fall_behind(self) -> None:
        """Drop the backlog, and begin again once the callback is free."""
        waiters = [(job, size) for job, size in self._queue if isinstance(job, threading.Event)]
        self._queue, self._backlog, self._is_current = deque(waiters), 0, False
        self._owes_reset = True
        self._put(self._watch_again(), 0)

    def _watch_again(self) -> Iterator[Change]:
        self._host.unwatch(self)
        with suppress(CacheUnavailable):  # then it begins when the master is back
            self._host.watch(self)
        yield from ()

    def _existing(self, version: int) -> Iterator[Change]:
        try:
            for key in self._host.keys(self._store):
                found = self._host.read(self._store, key)
                # What has changed since the beginning is further down the queue.
                if found.version > version:
                    continue
                if (data := to_data(found.live_value(), key)) is not MISSING:
                    yield Change("saveCommand", self._store, to_id(key), data, None)
        except CacheUnavailable:
            time.sleep(_RETRY_AFTER)
            with self._changed:
                self._fall_behind()

    def _change(self, event: wire.Changed) -> Change:
        data, id = to_data(event.value, event.key), to_id(event.key)
        if data is MISSING:
            return Change("deleteCommand", self._store, id, None, event.pid)
        return Change("saveCommand", self._store, id, data, event.pid)

    def _put(self, job: Job, size: int) -> None:
        self._has_heard = True
        self._queue.append((job, size))
        self._backlog += size
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._deliver, name="rollcluster-listener", daemon=True
            )
            self._thread.start()
        self._changed.notify_all()

    def _take(self) -> Job | None:
        with self._changed:
            while not self._queue:
                if self._thread is not threading.current_thread():
                    return None
                self._changed.wait()
            job, size = self._queue.popleft()
            self._backlog -= size
            return job

    def _deliver(self) -> None:
        self._host.delivery.is_open.wait()
        own_loop = asyncio.Runner()  # for async callbacks, if the process has no loop
        while job := self._take():
            if isinstance(job, threading.Event):
                job.set()
                continue
            for change in [self._change(job)] if isinstance(job, wire.Changed) else job:
                try:
                    if inspect.isawaitable(result := self._callback(change)):
                        if loop := self._host.delivery.loop:
                            asyncio.run_coroutine_threadsafe(_finish(result), loop).result()
                        else:
                            own_loop.run(_finish(result))
                except BaseException:
                    log.exception("listener %r failed in process %d", self._callback, os.getpid())
        own_loop.close()


async def _finish(result: Awaitable[object]) -> None:
    await result
