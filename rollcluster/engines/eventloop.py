"""Chooses the event loop that an ASGI app runs on, and ends what is left on a loop."""

import asyncio
import atexit
import contextvars
import copy
import os
import pkgutil
import sys
import time
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar

from rollcluster.errors import ConfigError
from rollcluster.settings import Settings

T = TypeVar("T")

_LEAST_CANCEL_WAIT = 1.0

_chosen: dict[int, asyncio.AbstractEventLoop] = {}  # by pid
_emptied: list[asyncio.AbstractEventLoop] = []


@atexit.register  # before the app's import, so that it runs after the app's own handlers
def _close_loops() -> None:
    """An open uvloop holds on to the app, so Python would not flush the app's files."""
    while _emptied:
        _emptied.pop().close()


def choose_loop(settings: Settings) -> asyncio.AbstractEventLoop:
    """The loop that the app has already taken, or else a new one, which becomes the current loop.

    uvicorn imports an app inside its loop, so an app may keep what `get_event_loop` gave it then.
    The first choice holds, since `asyncio.run` or a new policy makes Python forget the loop.
    """
    loop = _chosen.get(os.getpid())
    # Only `preload always` forks a process that has a loop, and forks cannot share one.
    if loop is None and settings.preload != "always":
        loop = _current_loop()
    if loop is None or loop.is_closed():
        loop = _new_loop(settings)
    asyncio.set_event_loop(loop)
    _chosen[os.getpid()] = loop
    return loop


def call_in_loop(function: Callable[[], T], settings: Settings) -> T:
    """The context variables that it sets stay set, as after a plain call."""

    async def call() -> T:
        return function()

    loop, context = choose_loop(settings), contextvars.copy_context()
    result = loop.run_until_complete(loop.create_task(call(), context=context))
    for variable, value in context.items():
        variable.set(value)
    return result


def empty_loop(loop: asyncio.AbstractEventLoop, deadline: float) -> None:
    """End its tasks and generators. It stays open, since exit handlers may want it."""
    _emptied.append(loop)
    loop.run_until_complete(cancel_tasks(asyncio.all_tasks(loop), deadline))
    closing = loop.create_task(loop.shutdown_asyncgens())
    loop.run_until_complete(asyncio.wait([closing], timeout=_time_left(deadline)))


async def cancel_tasks(tasks: Collection[asyncio.Task[Any]], deadline: float) -> None:
    for task in tasks:
        task.cancel("the worker is ending")
    if tasks:
        await asyncio.wait(tasks, timeout=_time_left(deadline))


def _new_loop(settings: Settings) -> asyncio.AbstractEventLoop:
    name = settings.loop.lower()
    if name in ("asyncio", "none"):
        return asyncio.new_event_loop()
    factory = {"auto": "uvloop", "uvloop": "uvloop", "zuvloop": "zuvloop"}.get(name)
    try:
        new_loop = pkgutil.resolve_name(f"{factory}:new_event_loop" if factory else settings.loop)
        loop: asyncio.AbstractEventLoop = new_loop()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"cannot make the loop {settings.loop!r}: {error}; "
            "give asyncio, uvloop, or MODULE:FUNCTION that returns a loop"
        ) from None
    return loop


def _time_left(deadline: float) -> float:
    return max(deadline - time.monotonic(), _LEAST_CANCEL_WAIT)


def _current_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        if sys.version_info >= (3, 14):
            return asyncio.get_event_loop()
        # Earlier versions would make a loop when asked, so ask a policy that cannot.
        policy: Any = copy.copy(asyncio.get_event_loop_policy())
        policy.new_event_loop = lambda: None
        loop: asyncio.AbstractEventLoop = policy.get_event_loop()
        return loop
    return None
