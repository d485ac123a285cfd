"""Turns a client's bytes into a request, with gunicorn's environ and its body."""

import io
from collections import deque
from contextlib import suppress
from http import HTTPStatus
from typing import BinaryIO
from urllib.parse import unquote_to_bytes, urlsplit
from wsgiref.types import WSGIEnvironment

import gunicorn_h1c as h1c

from rollcluster.common.activity import printable
from rollcluster.engines.forwarding import Proxies
from rollcluster.engines.limits import Refusal
from rollcluster.engines.wsgi.buffers import PART_OVERHEAD, Spool
from rollcluster.settings import MB, Settings

MAX_FIELDS = 256  # the parser has room for no more
MAX_REPLAY = 32 * 1024  # of a request that has been read, and can still move to another worker
_LONGEST_LINE = MB  # what a limit of 0 means, since the parser needs a number
_STATUS_OF = {
    h1c.LimitRequestLine: HTTPStatus.REQUEST_URI_TOO_LONG,
    h1c.LimitRequestHeaders: HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
    h1c.UnsupportedTransferCoding: HTTPStatus.NOT_IMPLEMENTED,
}
_UNDERSCORED = ""  # the key of any field with an underscore in its name
_MAX_SPARE_PARSERS = 16
_MAX_KEYS, _LONGEST_KEY = 1000, 100

_keys: dict[bytes, str] = {}  # the environ's key for each field's name


class BadRequest(Exception):
    """The engine answers it, and the app never sees it."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.refusal = Refusal(status, reason)


class RequestRules:
    """What all of a worker's requests share. The default limits are gunicorn's."""

    def __init__(self, settings: Settings, proxies: Proxies) -> None:
        self.proxies = proxies
        self.line = _limit(settings.limit_request_line, 4094, _LONGEST_LINE)
        self.fields = min(_limit(settings.limit_request_fields, 100, MAX_FIELDS), MAX_FIELDS)
        self.field_size = _limit(settings.limit_request_field_size, 8190, _LONGEST_LINE)
        self.max_body = settings.max_body
        self.streams_uploads = settings.stream_uploads
        # To make one for each request would cost a small app 3%.
        self.spare_parsers: deque[tuple[h1c.H1CProtocol, list[bytes]]] = deque(
            maxlen=_MAX_SPARE_PARSERS
        )

    def take_parser(self) -> tuple[h1c.H1CProtocol, list[bytes]]:
        """A parser, and the list to which it appends the body."""
        try:
            return self.spare_parsers.pop()
        except IndexError:
            chunks: list[bytes] = []
        parser = h1c.H1CProtocol(
            on_body=chunks.append,
            limit_request_line=self.line,
            limit_request_fields=self.fields,
            limit_request_field_size=self.field_size,
            limit_remaining=0,  # no limit to what may follow a request
        )
        return parser, chunks


class WsgiRequest:
    """Is fed from its first byte until it is whole."""

    def __init__(self, rules: RequestRules, environ: WSGIEnvironment) -> None:
        self._rules = rules
        self._parser, self._chunks = rules.take_parser()
        self._spool: Spool | None = None  # the start of a large body
        self._input: BinaryIO | None = None
        self._body_size = 0
        self.environ = environ
        self.replay: bytes | None = b""  # all that it was fed, for as long as it can move
        self.head_memory = self.body_memory = 0
        self.is_whole = False
        self.is_ready = False  # the app can be called
        self.is_counted = False  # towards max_requests
        # The rest is known once its head has arrived.
        self.method = self.target = b""
        self.prefix: str | None = None  # a proxy's SCRIPT_NAME
        self.is_http_10 = self.keep_alive = False
        self.takes_over = False  # the app may use the socket itself
        self.owes_continue = False  # the client waits for `100 Continue`

    @property
    def disk(self) -> int:
        return self._spool.end if self._spool else 0

    def describe(self) -> str:
        """Without the query, which may hold secrets."""
        return f"{self.method.decode()} {printable(self.target.partition(b'?')[0][:200])}"

    def feed(self, data: bytes) -> None:
        """May raise `BadRequest`."""
        parser, in_head, known = self._parser, not self.method, len(self._chunks)
        if self.replay is not None:
            self.replay = self.replay + data if len(self.replay) + len(data) <= MAX_REPLAY else None
        try:
            parser.feed(data)
            if not parser.method:
                self._check_unfinished_head()
        except ValueError as error:  # the parser does not export its own class
            status = _STATUS_OF.get(type(error), HTTPStatus.BAD_REQUEST)
            raise BadRequest(status, str(error)) from None
        finally:
            if in_head and parser.method:  # a fault in the head comes before one in the body
                self._read_head()
        size = 0
        if len(self._chunks) > known:
            size = sum(map(len, self._chunks[known:]))
            self._body_size += size
            self.body_memory += size + PART_OVERHEAD
            self._check_size(self._body_size)
        if in_head:
            self.head_memory += len(data) - size
        self.is_whole = parser.is_complete
        if self._rules.streams_uploads:
            self.is_ready = bool(self.method)
        else:
            self.is_ready = self.is_whole and not self.owes_continue

    def note_continue_sent(self) -> None:
        self.owes_continue, self.is_ready = False, self.is_whole
        self.replay = None  # another worker would send it again

    def spill(self) -> None:
        """Move the body to disk. May be tried again after an `OSError`."""
        if self._chunks and not self._rules.streams_uploads:  # which holds one read at most
            self._spool = self._spool or Spool()
            self._spool.append(b"".join(self._chunks))
            self._chunks.clear()
        self.body_memory = 0

    def take_body(self) -> bytes:
        """What has arrived since the last call."""
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data

    def open_body(self) -> None:
        """Set `wsgi.input`, once it is whole."""
        if self._spool and self.disk:  # it is empty if the first `spill` has failed
            self.read_body_from(self._spool.reader())
        else:
            self.environ["wsgi.input"] = io.BytesIO(self.take_body())

    def read_body_from(self, file: BinaryIO) -> None:
        self._input = self.environ["wsgi.input"] = file

    def close(self) -> bytes:
        """Free all that it holds, and return the bytes that followed it."""
        following: bytes = self._parser.remaining() if self.is_whole else b""
        if self._input:
            self._input.close()
        if self._spool:
            self._spool.close()
        self._chunks.clear()
        if self.is_whole and self.replay:  # a larger request leaves the parser's buffer large
            self._parser.reset()
            self._rules.spare_parsers.append((self._parser, self._chunks))
        # The environ leads back here, and a cycle would wait for the garbage collector.
        del self.environ, self._parser, self._chunks
        return following

    def _check_size(self, size: int) -> None:
        if 0 < self._rules.max_body < size:
            reason = f"the body is larger than {self._rules.max_body} bytes (see max_body)"
            raise BadRequest(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)

    def _check_unfinished_head(self) -> None:
        """H1CProtocol judges only whole lines, and a TLS hello, for one, may never end its line."""
        if self.replay:
            rules = self._rules
            with suppress(h1c.IncompleteError):
                h1c.parse_request(self.replay, 0, rules.line, rules.fields, rules.field_size)

    def _read_head(self) -> None:
        parser, environ = self._parser, self.environ
        self.method, self.target = parser.method, parser.path
        for name, value in parser.headers:
            try:
                key = _keys[name]
            except KeyError:
                key = _key_for(name)
            if key in environ:
                environ[key] += "," + value.decode("latin-1")
            else:
                environ[key] = value.decode("latin-1")
        if _UNDERSCORED in environ:
            self._read_underscored()

        environ["REQUEST_METHOD"] = self.method.decode()
        environ["RAW_URI"] = target = self.target.decode("latin-1")
        environ["PATH_INFO"], environ["QUERY_STRING"] = _split(target)
        if parser.http_version == (1, 0):
            self.is_http_10, environ["SERVER_PROTOCOL"] = True, "HTTP/1.0"
        wants_upgrade = parser.should_upgrade and _asks_for_upgrade(environ)
        self.takes_over = wants_upgrade or self.method == b"CONNECT"
        self.keep_alive = parser.should_keep_alive and not self.takes_over
        if "HTTP_EXPECT" in environ:
            if set(environ["HTTP_EXPECT"].lower().split(",")) != {"100-continue"}:
                raise BadRequest(HTTPStatus.EXPECTATION_FAILED, "only 100-continue can be expected")
            self.owes_continue = not self.is_http_10
        if "CONTENT_LENGTH" in environ:
            self._check_size(parser.content_length)

    def _read_underscored(self) -> None:
        environ = self.environ
        del environ[_UNDERSCORED]
        try:
            for key, text in self._rules.proxies.underscored(self._parser.headers, environ):
                environ[key] = f"{environ[key]},{text}" if key in environ else text
                if key == "HTTP_SCRIPT_NAME":
                    self.prefix = text
        except ValueError as error:
            raise BadRequest(HTTPStatus.BAD_REQUEST, str(error)) from None


def _limit(setting: int | None, default: int, most: int) -> int:
    return default if setting is None else setting or most


def _key_for(name: bytes) -> str:
    if b"_" in name:  # or X_Forwarded_For could pass for a proxy's X-Forwarded-For
        return _UNDERSCORED
    key = name.decode().upper().replace("-", "_")
    if key not in ("CONTENT_TYPE", "CONTENT_LENGTH"):
        key = f"HTTP_{key}"
    if len(_keys) < _MAX_KEYS and len(key) < _LONGEST_KEY:
        _keys[name] = key
    return key


def _asks_for_upgrade(environ: WSGIEnvironment) -> bool:
    is_meant = "upgrade" in environ.get("HTTP_CONNECTION", "").lower()
    return is_meant and environ["HTTP_UPGRADE"] not in ("", "h2c")  # no WSGI app takes up h2c


def _split(target: str) -> tuple[str, str]:
    """The unquoted path, and the query. A target may also be a whole URL."""
    if not target.isascii():
        raise BadRequest(HTTPStatus.BAD_REQUEST, "the target has bytes that must be escaped")
    if target[0] == "/":  # urlsplit would take //a/b to name a host
        path, _, query = target.partition("#")[0].partition("?")
    else:
        try:
            parts = urlsplit(target)
        except ValueError:
            raise BadRequest(HTTPStatus.BAD_REQUEST, "the target is not a URL") from None
        path, query = parts.path, parts.query
    return unquote_to_bytes(path).decode("latin-1") if "%" in path else path, query
