"""The engine for apps that expect gevent-websocket's `wsgi.websocket` in their environ."""

import dataclasses
import logging
from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from wsgiref.types import StartResponse, WSGIEnvironment

from geventwebsocket.handler import WebSocketHandler

from rollcluster.engines.base import EngineSetup
from rollcluster.engines.gevent.engine import GeventEngine


class GeventWebSocketEngine(GeventEngine):
    def __init__(self, setup: EngineSetup) -> None:
        # What their handler uses of its server.
        server = SimpleNamespace(
            application=setup.app, clients={}, logger=logging.getLogger("geventwebsocket.handler")
        )
        super().__init__(dataclasses.replace(setup, app=partial(_upgrade, server)))


def _upgrade(
    server: SimpleNamespace, environ: WSGIEnvironment, start_response: StartResponse
) -> Iterable[bytes]:
    """Have their handler shake hands and call the app, as it does inside gevent's own server."""
    if environ.get("HTTP_UPGRADE", "").lower() != "websocket":
        return server.application(environ, start_response)  # type: ignore[no-any-return]
    client = environ["REMOTE_ADDR"], environ.get("REMOTE_PORT") or id(environ)
    handler = WebSocketHandler(environ["gunicorn.socket"], client, server)
    handler.application, handler.environ = server.application, environ
    handler.request_version = environ["SERVER_PROTOCOL"]
    handler.start_response = lambda *head: start_response(*head)(b"")
    with handler.rfile:
        if refusal := handler.upgrade_websocket():
            return [line.encode() for line in refusal]
        if not hasattr(handler, "websocket"):
            return server.application(environ, start_response)  # type: ignore[no-any-return]
        handler.run_websocket()
    return []


# mypy: disable-error-code="import-untyped"
