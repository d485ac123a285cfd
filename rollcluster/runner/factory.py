"""Calls the app's factory where it expects to be called: inside the event loop, or outside.

uvicorn calls a factory inside the loop and gunicorn outside, and only the result shows whether the
app is ASGI. So we go by how it was named, and try the other way if it fails for that very reason.
"""

import asyncio
import contextvars
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from rollcluster.app.loader import Application
from rollcluster.engines.eventloop import choose_loop
from rollcluster.settings import Settings

log = logging.getLogger("rollcluster")

T = TypeVar("T")

# In the words of asyncio, uvloop, Django and asgiref, which have no common class for these.
_WANTS_LOOP = ("no running event loop",)
_WANTS_NO_LOOP = (
    "cannot be called from a running event loop",
    "event loop is already running",
    "while another loop is running",
    "cannot call this from an async context",
    "in the same thread as an async event loop",
)


def build_app(app: Application, settings: Settings) -> tuple[Any, asyncio.AbstractEventLoop | None]:
    """The app to serve, and the loop that its factory ran in, if any."""
    if app.factory is None or settings.interface == "wsgi":
        return app.build(), None
    loop = choose_loop(settings) if app.in_loop or settings.interface == "asgi" else None
    try:
        return call_in(loop, app.build), loop
    except Exception as error:
        if not any(sign in str(error) for sign in (_WANTS_NO_LOOP if loop else _WANTS_LOOP)):
            raise
        log.info("calling the app's factory again, since it raised: %s", error)
    if loop:
        return app.build(), loop
    loop = choose_loop(settings)
    return call_in(loop, app.build), loop


def call_in(loop: asyncio.AbstractEventLoop | None, function: Callable[[], T]) -> T:
    """The context variables that it sets stay set, as after a plain call."""
    if loop is None:
        return function()

    async def call() -> T:
        return function()

    context = contextvars.copy_context()
    result = loop.run_until_complete(loop.create_task(call(), context=context))
    for variable, value in context.items():
        variable.set(value)
    return result
