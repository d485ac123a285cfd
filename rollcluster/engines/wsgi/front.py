"""What stands between any engine and a WSGI app: control routes, proxies and its threads' state."""

import contextvars
import enum
import os
import sys
from http import HTTPStatus
from urllib.parse import unquote
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from rollcluster.app import steering
from rollcluster.engines.base import HttpEngine
from rollcluster.engines.forwarding import SOCKET_PEER
from rollcluster.engines.limits import Refusal
from rollcluster.wire.messages import Origin

_SCHEMES_DISAGREE = Refusal(HTTPStatus(400), "The request's headers disagree about its scheme.")
_OUTSIDE_PREFIX = Refusal(HTTPStatus(500), "The request's path does not begin with SCRIPT_NAME.")
_IMMUTABLE = (str, bytes, int, float, frozenset, enum.Enum, type(None))


class WsgiFront:
    def __init__(self, engine: HttpEngine, app: WSGIApplication) -> None:
        self.app = app
        self._proxies = engine.proxies
        self._prefix = os.environ.get("SCRIPT_NAME") or None
        self.routes = steering.routes(engine.settings)
        self.constant: WSGIEnvironment = {
            "SCRIPT_NAME": engine.settings.root_path,
            "wsgi.input_terminated": True,
            "wsgi.multiprocess": True,
            "wsgi.multithread": engine.settings.threads > 1
            or engine.settings.engine.startswith("gevent"),
            "wsgi.run_once": False,
            "wsgi.version": (1, 0),
        }

    def admit(self, environ: WSGIEnvironment, prefix: str | None = None) -> WSGIApplication:
        """Apply what proxies say to an environ, and return the app that answers it.

        `prefix` is a trusted proxy's SCRIPT_NAME, which the path still begins with.
        """
        if environ["PATH_INFO"] in self.routes:
            return self._steer
        is_forwarded = not environ.keys().isdisjoint(self._proxies.environ_keys)
        if is_forwarded and not self._proxies.apply(environ):
            return refusing(_SCHEMES_DISAGREE)
        if prefix is None:
            prefix = self._prefix
        if prefix is not None:
            unquoted = unquote(prefix, "latin-1")
            if not environ["PATH_INFO"].startswith(unquoted):
                return refusing(_OUTSIDE_PREFIX)
            environ["SCRIPT_NAME"] = prefix
            environ["PATH_INFO"] = environ["PATH_INFO"].removeprefix(unquoted)
        return self.app

    def _steer(self, environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        headers = {
            name.removeprefix("HTTP_").replace("_", "-").lower(): value
            for name, value in environ.items()
            if name.startswith("HTTP_")
        }
        origin = None
        if (port := environ.get("REMOTE_PORT")) and SOCKET_PEER not in environ:
            origin = Origin(environ["REMOTE_ADDR"], int(port), int(environ["SERVER_PORT"]))
        action = self.routes[environ["PATH_INFO"]]
        status, response_headers, body = steering.answer(
            action, environ["REQUEST_METHOD"], environ["QUERY_STRING"], headers, origin
        )
        start_response(f"{status.value} {status.phrase}", response_headers)
        return [body]


def refusing(refusal: Refusal) -> WSGIApplication:
    """An app that gives one of the engine's own answers."""

    def refuse(_: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        start_response(f"{refusal.status.value} {refusal.status.phrase}", refusal.headers)
        return [refusal.body]

    return refuse


def thread_context() -> contextvars.Context:
    """A context for one of several request threads, with what they can safely share of ours.

    gunicorn's threads share no context, so an object in it, like a Flask app context that the
    import has pushed, must not reach two requests at once.
    """
    context = contextvars.Context()
    decimal = sys.modules.get("decimal")
    for variable, value in contextvars.copy_context().items():
        if decimal and isinstance(value, decimal.Context):
            context.run(variable.set, value.copy())
        elif _is_immutable(value):
            context.run(variable.set, value)
    return context


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)
