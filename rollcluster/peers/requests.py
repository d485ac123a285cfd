"""Tells gunicorn's logger and request hooks of a request, with objects like gunicorn's own."""

import io
import logging
import os
from collections.abc import Iterable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from gunicorn.config import Config
from gunicorn.glogging import Logger
from gunicorn.http import wsgi

from rollcluster.peers.active import peers
from rollcluster.settings import Settings

_REQUEST = "rollcluster.request"
_FAILED = "rollcluster.failed"
_UNPREFIXED = ("CONTENT_TYPE", "CONTENT_LENGTH")
# All that gunicorn logs of a request if the app raises before it returns a body.
_KEPT_AFTER_ERROR = (
    *("REQUEST_METHOD", "QUERY_STRING", "RAW_URI", "SERVER_PROTOCOL"),
    *("REMOTE_ADDR", "REMOTE_PORT"),
)


class HookRequest:
    def __init__(self, environ: WSGIEnvironment) -> None:
        self.method = environ["REQUEST_METHOD"]
        self.uri = environ["RAW_URI"]
        self.path = self.uri.partition("?")[0]
        self.query = environ["QUERY_STRING"]
        self.fragment = ""
        major, _, minor = environ["SERVER_PROTOCOL"].removeprefix("HTTP/").partition(".")
        self.version = int(major), int(minor or 0)
        self.scheme = environ["wsgi.url_scheme"]
        host, port = environ["REMOTE_ADDR"], environ.get("REMOTE_PORT")
        self.remote_addr = self.peer_addr = (host, int(port)) if port else host
        self.body = environ.get("wsgi.input")
        self.trailers: list[tuple[str, str]] = []
        self.headers = [
            (key.removeprefix("HTTP_").replace("_", "-"), value)
            for key, value in environ.items()
            if key.startswith("HTTP_") or key in _UNPREFIXED
        ]


class HookResponse:
    def __init__(self, status: str | int, headers: Iterable[tuple[str, str]], sent: int) -> None:
        self.status = status
        self.status_code = int(str(status)[:3])
        self.headers = list(headers)
        self.headers_sent = True
        self.sent = sent

    @property
    def response_length(self) -> int | None:
        lengths = [value for name, value in self.headers if name.lower() == "content-length"]
        return int(lengths[0]) if lengths else None


class GunicornErrorStream(io.TextIOBase):
    """`wsgi.errors`. gunicorn looks for the log's streams at each request, as they may change."""

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        wsgi.WSGIErrorsWrapper(peers.gunicorn.cfg).write(text)
        return len(text)


class AccessOnlyLogger(Logger):  # type: ignore[misc]
    """For `run` with none of gunicorn's options, where the loggers are set up already."""

    def __init__(self, settings: Settings) -> None:
        self.error_log = logging.getLogger("gunicorn.error")
        self.access_log = logging.getLogger("gunicorn.access")
        self.cfg = Config()
        self.cfg.set("accesslog", "-" if settings.logs_access else None)
        if settings.access_log_format:
            self.cfg.set("access_log_format", settings.access_log_format)


class GunicornReports:
    def __init__(self, settings: Settings) -> None:
        self.server, self.software = wsgi.SERVER, wsgi.SERVER_SOFTWARE  # people set these
        self.errors = GunicornErrorStream()
        self.log = peers.gunicorn_log or AccessOnlyLogger(settings)
        self._cfg = cfg = peers.gunicorn.cfg if peers.gunicorn else self.log.cfg
        is_verbose = logging.getLogger("gunicorn.error").isEnabledFor(logging.DEBUG)
        self._before = _hook(cfg, "pre_request") or (cfg.pre_request if is_verbose else None)
        self._after = _hook(cfg, "post_request")
        if peers.has_uvicorn_worker:  # it calls neither
            self._before = self._after = None
        # With no file, only gunicorn's default hook is left, which logs.
        self._worker = peers.worker or SimpleNamespace(log=self.log, cfg=cfg, pid=os.getpid())
        logs = cfg.accesslog or cfg.logconfig or cfg.logconfig_dict or cfg.logconfig_json
        is_custom = type(self.log).access is not Logger.access
        self.are_wanted = bool(logs or cfg.syslog or is_custom or self._before or self._after)

    def wrap(self, app: WSGIApplication) -> WSGIApplication:
        def call(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            try:
                self.begin(environ)
                return app(environ, start_response)
            except BaseException:
                environ[_FAILED] = True
                raise

        return call

    def begin(self, environ: WSGIEnvironment) -> None:
        """The app gets the headers as `pre_request` leaves them."""
        environ[_REQUEST] = request = HookRequest(environ)
        if not self._before:
            return
        headers = list(request.headers)
        self._before(self._worker, request)
        if request.headers != headers:
            for name, _ in headers:
                environ.pop(_key(name), None)  # under ASGI, every key has the prefix
            for name, value in request.headers:
                key = _key(name)
                environ[key] = f"{environ[key]},{value}" if key in environ else value

    def end(
        self,
        environ: WSGIEnvironment,
        status: str | int,
        headers: Iterable[tuple[str, str]],
        sent: int,
        seconds: float,
        logged: WSGIEnvironment | None,
    ) -> None:
        """Write the access line from `logged`, if that is given, and call `post_request`."""
        request = environ.pop(_REQUEST, None) or HookRequest(environ)
        response = HookResponse(status, headers, sent)
        if environ.pop(_FAILED, False) and peers.writes_log:
            response = HookResponse(status, (), 0)
            logged = {key: environ[key] for key in _KEPT_AFTER_ERROR if key in environ}
        try:
            if logged:
                self.log.access(response, request, logged, timedelta(seconds=seconds))
        except Exception:
            self.log.exception("Exception in the access logger")
        try:
            if self._after:
                self._after(self._worker, request, environ, response)
        except Exception:
            self.log.exception("Exception in post_request hook")


def _hook(cfg: Any, name: str) -> Any:
    setting = cfg.settings[name]
    return None if setting.get() is setting.default else setting.get()


def _key(name: str) -> str:
    key = name.upper().replace("-", "_")
    return key if key in _UNPREFIXED else f"HTTP_{key}"
