"""Background tasks on an event loop. None of them fails in silence."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

log = logging.getLogger("rollcluster")

T = TypeVar("T")

_RESTART_PAUSE = 1.0
_POLL = 0.005

_running: set[asyncio.Task[Any]] = set()


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that nobody need await. The loop alone would let it be collected halfway."""
    task = asyncio.create_task(coroutine, name=getattr(coroutine, "__qualname__", None))
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def keep_running(name: str, loop: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
    """Like `spawn`, for a loop that must go on. If it raises, it starts again after a pause."""

    async def run() -> None:
        while True:
            try:
                return await loop()
            except Exception:
                log.exception("%s failed, and starts again", name)
            await asyncio.sleep(_RESTART_PAUSE)

    return spawn(run())


async def wait_until(condition: Callable[[], object], timeout: float) -> bool:
    """Say whether it came true in time. If so, it still is when the caller goes on."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(_POLL)
    return True


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("%s failed", task.get_name(), exc_info=error)
