"""Chooses the event loop that an ASGI app runs on, and ends what is left on a loop."""

import asyncio
import atexit
import pkgutil
import time
from collections.abc import Collection
from typing import Any

from rollcluster.errors import ConfigError
from rollcluster.settings import Settings

_LEAST_CANCEL_WAIT = 1.0

_emptied: list[asyncio.AbstractEventLoop] = []


@atexit.register  # before the app's import, so that it runs after the app's own handlers
def _close_loops() -> None:
    """An open uvloop holds on to the app, so Python would not flush the app's files."""
    while _emptied:
        _emptied.pop().close()


def choose_loop(settings: Settings) -> asyncio.AbstractEventLoop:
    """The loop that the app has already taken, or else a new one, which becomes the current loop.

    uvicorn imports an app inside its loop, so an app may keep what `get_event_loop` gave it then.
    """
    loop = _current_loop()
    # Only `preload always` forks a process that has a loop, and forks cannot share one.
    if loop is None or loop.is_closed() or settings.preload == "always":
        loop = _new_loop(settings)
        asyncio.set_event_loop(loop)
    return loop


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
    """Before Python 3.14, the public way to ask would make one."""
    policy = getattr(asyncio.events, "_event_loop_policy", None)
    return getattr(getattr(policy, "_local", None), "_loop", None)
