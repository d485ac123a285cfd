"""Who hears of each request: the access log, and gunicorn's logger and request hooks."""

import logging
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote
from wsgiref.types import WSGIApplication, WSGIEnvironment

from rollcluster.logs.access import log_access
from rollcluster.logs.handler import ErrorStream
from rollcluster.peers.active import peers
from rollcluster.settings import Settings

if TYPE_CHECKING:
    from rollcluster.peers.requests import GunicornReports

log = logging.getLogger("rollcluster")
uvicorn_access = logging.getLogger("uvicorn.access")

UVICORNS_LINE = '%s - "%s %s HTTP/%s" %d'  # filters rely on the order of its arguments


def added_headers(settings: Settings) -> list[tuple[str, str]]:
    pairs = (header.partition(":") for header in settings.header)
    return [(name, value.strip()) for name, _, value in pairs]


def _gunicorn_reports(settings: Settings) -> "GunicornReports":
    from rollcluster.peers.requests import GunicornReports  # most workers need not load gunicorn

    return GunicornReports(settings)


class WsgiReporter:
    def __init__(self, settings: Settings) -> None:
        self.environ: WSGIEnvironment = {"wsgi.errors": ErrorStream()}  # for every request
        self._logs_as_uvicorn = peers.command == "uvicorn" and peers.writes_log
        self._gunicorn: GunicornReports | None = None
        server, software = "gunicorn", "gunicorn (rollcluster)"  # libraries look for the first word
        if peers.gunicorn or (settings.logs_access and not self._logs_as_uvicorn):
            reports = _gunicorn_reports(settings)
            self._gunicorn = reports if reports.are_wanted else None
            server = reports.server
            if peers.command == "gunicorn":
                software, self.environ["wsgi.errors"] = reports.software, reports.errors
        self.environ["SERVER_SOFTWARE"] = software
        self.headers = added_headers(settings)  # for every answer
        if settings.server_header and "server" not in [name.lower() for name, _ in self.headers]:
            self.headers.insert(0, ("Server", server))
        self.is_on = bool(self._gunicorn or self._logs_as_uvicorn)  # if not, skip `report`

    def wrap(self, app: WSGIApplication) -> WSGIApplication:
        """The app, after gunicorn's `pre_request`."""
        return self._gunicorn.wrap(app) if self._gunicorn else app

    def report(
        self,
        environ: WSGIEnvironment,
        status: str,
        headers: Iterable[tuple[str, str]],
        sent: int,
        seconds: float,
    ) -> None:
        """After the answer, whose status line, headers and bytes of body these are."""
        if self._logs_as_uvicorn:
            port = environ.get("REMOTE_PORT")
            client = f"{environ['REMOTE_ADDR']}:{port}" if port else ""
            method, version = environ["REQUEST_METHOD"], environ["SERVER_PROTOCOL"][len("HTTP/") :]
            line = client, method, environ["RAW_URI"], version, int(status[:3])
            uvicorn_access.info(UVICORNS_LINE, *line)
        if self._gunicorn:
            self._gunicorn.end(environ, status, headers, sent, seconds, logged=environ)

    def report_exception(self, method: bytes, target: bytes, error: BaseException) -> None:
        asked = f"{method.decode()} {target.decode('latin-1')}"
        if peers.gunicorn_log and peers.writes_log:
            peers.gunicorn_log.exception("Error handling request %s", asked, exc_info=error)
        else:  # without the query, which may hold a secret
            asked = asked.partition("?")[0][:200]
            log.error("the app raised an exception for %s", asked, exc_info=error)


class AsgiReporter:
    """Under uvicorn's command or worker class, its protocol writes the access log by itself."""

    def __init__(self, settings: Settings) -> None:
        self.is_uvicorns = peers.writes_log and (
            peers.command == "uvicorn" or peers.has_uvicorn_worker
        )
        self.logs_own_line = settings.logs_access and not peers.writes_log
        self.gunicorn: GunicornReports | None = None
        if (peers.gunicorn or settings.access_log_format) and not self.is_uvicorns:
            reports = _gunicorn_reports(settings)
            self.gunicorn = reports if reports.are_wanted else None
        self.is_on = bool(self.logs_own_line or self.gunicorn)


class AsgiExchange:
    """One request, for a reporter that is on. The engine fills in the answer's facts."""

    def __init__(self, reporter: AsgiReporter, scope: Mapping[str, Any]) -> None:
        self.headers: Iterable[tuple[bytes, bytes]] = ()
        self.sent = 0
        self._reporter = reporter
        self._fields = dict(scope["headers"])
        self._scheme = scope["scheme"]
        host, port = scope["client"] or ("", 0)
        client, target = f"{host}:{port}" if host else "", target_of(scope).decode("latin-1")
        self._line = client, scope["method"], target, scope["http_version"]
        self._seconds = 0.0
        self._environ: WSGIEnvironment = {}  # for gunicorn's hooks
        self._logged: WSGIEnvironment | None = None  # for its logger, unless a filter drops it

    def begin(self) -> None:
        if gunicorn := self._reporter.gunicorn:
            self._environ = self._as_environ(*self._line)
            gunicorn.begin(self._environ)

    def end(self, status: int, seconds: float) -> None:
        self._seconds = seconds
        if self._reporter.logs_own_line:  # by way of the app's filters, and then `take_line`
            uvicorn_access.info(UVICORNS_LINE, *self._line, status, extra={"_exchange": self})
        else:
            self._logged = self._environ
        if gunicorn := self._reporter.gunicorn:
            headers = [
                (key.decode("latin-1"), value.decode("latin-1")) for key, value in self.headers
            ]
            gunicorn.end(self._environ, status, headers, self.sent, seconds, self._logged)

    def take_line(self, client: str, method: str, target: str, version: str, status: int) -> None:
        """The access handler calls this within `end`, with what the app's filters have left."""
        if self._reporter.gunicorn:
            self._logged = self._as_environ(client, method, target, version)
            return
        log_access(
            client.rpartition(":")[0] or client,
            method,
            target,
            status,
            seconds=self._seconds,
            size=self.sent,
            referrer=self._fields.get(b"referer", b"").decode("latin-1"),
            user_agent=self._fields.get(b"user-agent", b"").decode("latin-1"),
        )

    def _as_environ(self, client: str, method: str, target: str, version: str) -> WSGIEnvironment:
        host, _, port = client.rpartition(":")
        path, _, query = target.partition("?")
        environ = {
            "REQUEST_METHOD": method,
            "RAW_URI": target,
            "PATH_INFO": unquote(path),
            "QUERY_STRING": query,
            "SERVER_PROTOCOL": f"HTTP/{version}",
            "REMOTE_ADDR": host or "-",
            "REMOTE_PORT": port if port.isdecimal() else "",
            "wsgi.url_scheme": self._scheme,
        }
        for name, value in self._fields.items():
            key = name.decode("latin-1").upper().replace("-", "_")
            environ[f"HTTP_{key}"] = value.decode("latin-1")
        return environ


def target_of(scope: Mapping[str, Any]) -> bytes:
    path: bytes = scope["raw_path"]
    query: bytes = scope["query_string"]
    return path + b"?" + query if query else path
