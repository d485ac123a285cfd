"""Calls the app's factory where it expects to be called: inside the event loop, or outside.

uvicorn calls a factory inside the loop and gunicorn outside, and only the result shows whether the
app is ASGI. So we go by how it was named, and try the other way if it fails for that very reason.
"""

import logging
from functools import partial
from typing import Any

from rollcluster.app.loader import Application
from rollcluster.engines.eventloop import call_in_loop
from rollcluster.settings import Settings

log = logging.getLogger("rollcluster")

# In the words of asyncio, uvloop, Django and asgiref, which have no common class for these.
_WANTS_LOOP = ("no running event loop",)
_WANTS_NO_LOOP = (
    "cannot be called from a running event loop",
    "event loop is already running",
    "while another loop is running",
    "cannot call this from an async context",
    "in the same thread as an async event loop",
)


def build_app(app: Application, settings: Settings) -> Any:
    if app.factory is None or settings.interface == "wsgi":
        return app.build()
    build_in_loop = partial(call_in_loop, app.build, settings)
    is_in_loop = app.in_loop or settings.interface == "asgi"
    try:
        return build_in_loop() if is_in_loop else app.build()
    except Exception as error:
        if not any(sign in str(error) for sign in (_WANTS_NO_LOOP if is_in_loop else _WANTS_LOOP)):
            raise
        log.info("calling the app's factory again, since it raised: %s", error)
    return app.build() if is_in_loop else build_in_loop()
