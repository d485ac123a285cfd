"""What the cache does at each stage of a process's life."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from rollcluster.cache.client.listeners import listeners
from rollcluster.cache.client.process import process_cache
from rollcluster.wire import cache as wire


def enter_template() -> None:
    """Listeners that the import registers hear nothing until `enter_worker`."""
    listeners.are_dormant = True


def enter_worker() -> None:
    """Connect. Listeners collect changes from now on, but do not run before `start_listeners`."""
    listeners.may_run.clear()
    connect()


def start_listeners(loop: asyncio.AbstractEventLoop | None) -> None:
    """Async listeners run on `loop`, if the worker has one."""
    listeners.loop = loop
    listeners.may_run.set()


def wait_for_listeners() -> None:
    """Return once they have heard all that is queued, so that the app's mirrors are whole."""
    for listener in list(listeners.all):
        listener.wait_until_heard()


def connect() -> None:
    listeners.are_dormant = False
    process_cache.connect()


def disconnect() -> None:
    """End every thread, connection and mapping, as before a fork. The next call connects anew."""
    for listener in listeners.all:  # first, since they may use the link
        listener.stop()
    process_cache.disconnect()


def start_afresh() -> None:
    disconnect()
    process_cache.empty_private_stores()


@contextmanager
def adding_private_entries() -> Iterator[None]:
    """The body attaches to a master. What was saved before it then fills the ids that are free."""
    entries = process_cache.private.all_entries()
    process_cache.empty_private_stores()
    yield
    for store, key, entry in entries:
        process_cache.link.ask(wire.Swap(store, key, None, entry))


@contextmanager
def isolated() -> Iterator[None]:
    """Private stores are empty before and after the body, and its listeners end with it."""
    known = len(listeners.all)
    start_afresh()
    yield
    start_afresh()
    while len(listeners.all) > known:
        process_cache.unwatch(listeners.all.pop())
