"""Runs the app for one request, and counts and logs the outcome."""

import math
from http import HTTPStatus
from time import monotonic
from wsgiref.types import WSGIApplication, WSGIEnvironment

from rollcluster.engines.base import HttpEngine
from rollcluster.engines.limits import OVERLOADED, Refusal
from rollcluster.engines.reporting import WsgiReporter
from rollcluster.engines.wsgi.front import WsgiFront, refusing
from rollcluster.engines.wsgi.request import WsgiRequest
from rollcluster.engines.wsgi.response import FileWrapper, WsgiResponse

_APP_FAILED = Refusal(HTTPStatus(500), "Internal Server Error")


class RequestHandler:
    def __init__(self, engine: HttpEngine) -> None:
        self.reporter = WsgiReporter(engine.settings)
        self._front = WsgiFront(engine, self.reporter.wrap(engine.app))
        self._activity = engine.activity
        self.control_routes = self._front.routes
        self.constant_environ: WSGIEnvironment = {
            **self._front.constant,
            **self.reporter.environ,
            "SERVER_PROTOCOL": "HTTP/1.1",
            "wsgi.file_wrapper": FileWrapper,
            "wsgi.url_scheme": "http",
        }

    def answer(self, request: WsgiRequest, response: WsgiResponse) -> None:
        environ, activity = request.environ, self._activity
        slot = response.slot = activity.begin(request.method, request.target, response.began)
        if request.takes_over:
            activity.mark_stream(slot)
        environ["wsgi.early_hints"] = response.send_early_hints
        app = self._front.admit(environ, request.prefix)
        if app is not self._front.app:  # a refusal, after which gunicorn closes
            response.abandon()
        if not environ["SERVER_PORT"]:
            _name_unix_server(environ)
        has_raised = not self._run(app, request, response)
        response.progress = math.inf
        seconds = monotonic() - response.began
        activity.end(slot, seconds)
        if (has_raised or response.code >= 500) and not response.is_cut:
            activity.count_error(request.method, request.target)
        if self.reporter.is_on:
            self._report(request, response, seconds)

    def answer_control(self, request: WsgiRequest, response: WsgiResponse) -> None:
        self._run(self._front.admit(request.environ), request, response)

    def refuse(self, request: WsgiRequest, response: WsgiResponse) -> None:
        self._front.admit(request.environ)  # for the client's address
        self._run(refusing(OVERLOADED), request, response)
        self._activity.count_refusal()
        if self.reporter.is_on:
            self._report(request, response, 0)

    def _run(self, app: WSGIApplication, request: WsgiRequest, response: WsgiResponse) -> bool:
        """False if the app is at fault for an exception."""
        try:
            body = app(request.environ, response.start)
            try:
                response.write_all(body)
            finally:
                if hasattr(body, "close"):
                    body.close()
        except BaseException as error:
            return self._recover(error, request, response)
        return True

    def _recover(self, error: BaseException, request: WsgiRequest, response: WsgiResponse) -> bool:
        response.abandon()
        if response.is_gone and (isinstance(error, OSError) or not isinstance(error, Exception)):
            return True
        # That is how a library tells gunicorn that it has answered on the socket itself.
        has_answered = isinstance(error, StopIteration)
        if has_answered and request.takes_over:
            return True
        self.reporter.report_exception(request.method, request.target, error)
        if not (response.has_begun or response.is_gone or has_answered):
            self._run(refusing(_APP_FAILED), request, response)
        return False

    def _report(self, request: WsgiRequest, response: WsgiResponse, seconds: float) -> None:
        status = response.status or ("101" if request.takes_over else "500")
        self.reporter.report(request.environ, status, response.headers, response.sent, seconds)


def _name_unix_server(environ: WSGIEnvironment) -> None:
    """A unix socket has no name that a URL could use, so gunicorn takes the Host header's."""
    if host := environ.get("HTTP_HOST"):
        name, colon, port = host.rpartition(":")
        if not colon or host.endswith("]"):
            name, port = host, "443" if environ["wsgi.url_scheme"] == "https" else "80"
        environ["SERVER_NAME"], environ["SERVER_PORT"] = name, port
