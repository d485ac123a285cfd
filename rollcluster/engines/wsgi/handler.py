"""Answers one request: applies a proxy's headers, runs the app, and counts and logs the outcome."""

import math
import os
from collections.abc import Callable
from http import HTTPStatus
from time import monotonic
from urllib.parse import unquote
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from rollcluster.engines.base import HttpEngine
from rollcluster.engines.forwarding import SOCKET_PEER
from rollcluster.engines.limits import OVERLOADED, Refusal
from rollcluster.engines.reporting import WsgiReporter
from rollcluster.engines.wsgi.connection import STALL_LIMIT
from rollcluster.engines.wsgi.response import FileWrapper, WsgiResponse
from rollcluster.engines.wsgi.upload import open_upload
from rollcluster.engines.wsgi.websockets import LentSocket
from rollcluster.wire.messages import Origin

_SCHEMES_DISAGREE = Refusal(HTTPStatus(400), "The request's headers disagree about its scheme.")
_OUTSIDE_PREFIX = Refusal(HTTPStatus(500), "The request's path does not begin with SCRIPT_NAME.")
_APP_FAILED = Refusal(HTTPStatus(500), "Internal Server Error")


class RequestHandler:
    def __init__(self, engine: HttpEngine) -> None:
        settings = engine.settings
        self.reporter = WsgiReporter(settings)
        self._app = self.reporter.wrap(engine.app)
        self._activity = engine.activity
        self._proxies = engine.proxies
        self._prefix = os.environ.get("SCRIPT_NAME") or None
        self._control = engine.control
        self._patience = settings.timeout or STALL_LIMIT
        self.constant_environ: WSGIEnvironment = {
            **self.reporter.environ,
            "SCRIPT_NAME": settings.root_path,
            "SERVER_PROTOCOL": "HTTP/1.1",
            "wsgi.file_wrapper": FileWrapper,
            "wsgi.input_terminated": True,
            "wsgi.multiprocess": True,
            "wsgi.multithread": settings.threads > 1 or settings.engine.startswith("gevent"),
            "wsgi.run_once": False,
            "wsgi.url_scheme": "http",
            "wsgi.version": (1, 0),
        }

    def answer(self, response: WsgiResponse) -> None:
        request, environ, activity = response.request, response.request.environ, self._activity
        slot = activity.begin(request.method, request.target, response.began)
        if request.takes_over:
            activity.mark_stream(slot)
            if environ.get("HTTP_UPGRADE", "").lower() == "websocket":
                response.websocket = LentSocket(environ["gunicorn.socket"])
                environ["gunicorn.socket"] = response.websocket
        if not request.is_whole:
            request.read_body_from(open_upload(response, self._patience))
        environ["wsgi.early_hints"] = response.send_early_hints
        app = self._admit(environ, request.prefix)
        if app is not self._app:  # a refusal, after which gunicorn closes
            response.abandon()
        if not environ["SERVER_PORT"]:
            _name_unix_server(environ)
        has_raised = not self._run(app, response, lambda: activity.mark_stream(slot))
        response.progress = math.inf
        seconds = monotonic() - response.began
        activity.end(slot, seconds)
        if (has_raised or response.code >= 500) and not response.is_cut:
            activity.count_error(request.method, request.target)
        self._report(response, seconds)

    def answer_control(self, response: WsgiResponse) -> None:
        self._run(self._steer, response)

    def refuse(self, response: WsgiResponse) -> None:
        self._admit(response.request.environ)  # for the client's address
        self._run(_refusing(OVERLOADED), response)
        self._activity.count_refusal()
        self._report(response, 0)

    def _admit(self, environ: WSGIEnvironment, prefix: str | None = None) -> WSGIApplication:
        """Apply what proxies say to an environ, and return the app that answers it.

        `prefix` is a trusted proxy's SCRIPT_NAME, which the path still begins with.
        """
        is_forwarded = not environ.keys().isdisjoint(self._proxies.environ_keys)
        if is_forwarded and not self._proxies.apply(environ):
            return _refusing(_SCHEMES_DISAGREE)
        if prefix is None:
            prefix = self._prefix
        if prefix is not None:
            unquoted = unquote(prefix, "latin-1")
            if not environ["PATH_INFO"].startswith(unquoted):
                return _refusing(_OUTSIDE_PREFIX)
            environ["SCRIPT_NAME"] = prefix
            environ["PATH_INFO"] = environ["PATH_INFO"].removeprefix(unquoted)
        return self._app

    def _steer(self, environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        headers = {
            name.removeprefix("HTTP_").replace("_", "-").lower(): value
            for name, value in environ.items()
            if name.startswith("HTTP_")
        }
        origin = None
        if (port := environ.get("REMOTE_PORT")) and SOCKET_PEER not in environ:
            origin = Origin(environ["REMOTE_ADDR"], int(port), int(environ["SERVER_PORT"]))
        action = self._control.actions[environ["PATH_INFO"]]
        status, response_headers, body = self._control.answer(
            action, environ["REQUEST_METHOD"], environ["QUERY_STRING"], headers, origin
        )
        start_response(f"{status.value} {status.phrase}", response_headers)
        return [body]

    def _run(
        self,
        app: WSGIApplication,
        response: WsgiResponse,
        on_stream: Callable[[], None] = lambda: None,
    ) -> bool:
        """False if the app is at fault for an exception."""
        try:
            body = app(response.request.environ, response.start)
            try:
                response.write_all(body, on_stream)
            finally:
                if hasattr(body, "close"):
                    body.close()
        except BaseException as error:
            return self._recover(error, response)
        return True

    def _recover(self, error: BaseException, response: WsgiResponse) -> bool:
        request = response.request
        response.abandon()
        if response.is_gone and (isinstance(error, OSError) or not isinstance(error, Exception)):
            return True
        # That is how a library tells gunicorn that it has answered on the socket itself.
        has_answered = isinstance(error, StopIteration)
        if has_answered and request.takes_over:
            return True
        self.reporter.report_exception(request.method, request.target, error)
        if not (response.has_begun or response.is_gone or has_answered):
            self._run(_refusing(_APP_FAILED), response)
        return False

    def _report(self, response: WsgiResponse, seconds: float) -> None:
        if self.reporter.is_on:
            request = response.request
            status = response.status or ("101" if request.takes_over else "500")
            self.reporter.report(request.environ, status, response.headers, response.sent, seconds)


def _refusing(refusal: Refusal) -> WSGIApplication:
    """An app that gives one of the engine's own answers."""

    def refuse(_: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        start_response(f"{refusal.status.value} {refusal.status.phrase}", refusal.headers)
        return [refusal.body]

    return refuse


def _name_unix_server(environ: WSGIEnvironment) -> None:
    """A unix socket has no name that a URL could use, so gunicorn takes the Host header's."""
    if host := environ.get("HTTP_HOST"):
        name, colon, port = host.rpartition(":")
        if not colon or host.endswith("]"):
            name, port = host, "443" if environ["wsgi.url_scheme"] == "https" else "80"
        environ["SERVER_NAME"], environ["SERVER_PORT"] = name, port
