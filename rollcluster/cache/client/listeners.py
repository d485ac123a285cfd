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
from typing import Any, Literal

from rollcluster.app.context import context
from rollcluster.cache.client.codec import MISSING, Id, to_data, to_id
from rollcluster.cache.client.process import process_cache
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
Job = Callable[[], Iterable[Change] | None]  # it runs on the listener's thread


class Listener(Watcher):
    def __init__(self, store: str, callback: Callback, existing: bool) -> None:
        super().__init__(wire.Source(store))
        self._store = store
        self._callback = callback
        self._wants_existing = existing
        self._has_heard = False
        self._is_current = False
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._queue: deque[tuple[Job, int]] = deque()
        self._backlog = 0
        self._thread: threading.Thread | None = None
        self._owes_reset = self._has_heard

    def watch(self) -> None:
        with suppress(CacheUnavailable):  # then it begins when the master is back
            process_cache.watch(self)

    def begin(self, begin: wire.Begin) -> None:
        with self._changed:
            if self._owes_reset:
                reset = Change("resetCommand", self._store, id=None, data=None, pid=None)
                self._put(lambda: [reset])
            if self._wants_existing and not begin.is_empty:
                self._put(lambda: self._existing(begin.version))
            self._owes_reset = self._is_current = True
            self._changed.notify_all()

    def hear(self, event: wire.Changed) -> None:
        with self._changed:
            if self._backlog > MAX_BACKLOG:
                self._fall_behind()
            if self._is_current:
                self._put(lambda: [_change_of(event)], wire.cost(event.key, event.value or 0))

    def wait_until_heard(self) -> None:
        """Return once it has begun, and all that is queued has been delivered."""
        heard = threading.Event()
        while not heard.is_set():  # the job is dropped if the listener falls behind
            with self._changed:
                self._changed.wait_for(lambda: self._is_current)
                if self._thread is None:
                    return
                self._put(heard.set)
            heard.wait(_RETRY_AFTER)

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
        self._queue.clear()
        self._backlog, self._is_current, self._owes_reset = 0, False, True
        self._put(lambda: process_cache.unwatch(self))
        self._put(self.watch)

    def _existing(self, version: int) -> Iterator[Change]:
        try:
            for key in process_cache.entries(self._store, with_values=False):
                found = process_cache.find(self._store, key)
                # What has changed since the beginning is further down the queue.
                if found.version > version:
                    continue
                if (data := to_data(found.live_value(), key)) is not MISSING:
                    yield Change("saveCommand", self._store, to_id(key), data, None)
        except CacheUnavailable:
            time.sleep(_RETRY_AFTER)
            with self._changed:
                self._fall_behind()

    def _put(self, job: Job, size: int = 0) -> None:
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
        listeners.may_run.wait()
        own_loop = asyncio.Runner()  # for async callbacks, if the process has no loop
        while job := self._take():
            for change in job() or ():
                try:
                    if inspect.isawaitable(result := self._callback(change)):
                        if loop := listeners.loop:
                            asyncio.run_coroutine_threadsafe(_finish(result), loop).result()
                        else:
                            own_loop.run(_finish(result))
                except BaseException:
                    log.exception("listener %r failed in process %d", self._callback, os.getpid())
        own_loop.close()


class Listeners:
    """Those of this process, and when and where they run."""

    def __init__(self) -> None:
        self.all: list[Listener] = []
        self.are_dormant = False
        self._run_at_once()
        context.after_fork(self._run_at_once)

    def add(self, listener: Listener) -> None:
        self.all.append(listener)
        if self.are_dormant:
            process_cache.watchers.add(listener, is_dormant=True)
        else:
            listener.watch()

    def _run_at_once(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self.may_run = threading.Event()
        self.may_run.set()


def _change_of(event: wire.Changed) -> Change:
    data, id = to_data(event.value, event.key), to_id(event.key)
    if data is MISSING:
        return Change("deleteCommand", event.store, id, None, event.pid)
    return Change("saveCommand", event.store, id, data, event.pid)


async def _finish(result: Awaitable[object]) -> None:
    await result


listeners = Listeners()
