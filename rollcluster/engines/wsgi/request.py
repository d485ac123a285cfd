"""Turns a connection's bytes into requests, each with gunicorn's environ and its body."""

import io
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
_DROPPED = ""  # the key of a field that must not reach the app
_MAX_KEYS = 1000
_FEW_CHUNKS = 16


class BadRequest(Exception):
    """The engine answers it, and the app never sees it."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status

    @classmethod
    def from_parser(cls, error: ValueError) -> "BadRequest":
        """H1CProtocol raises a `ParseError` that is not exported."""
        return cls(_STATUS_OF.get(type(error), HTTPStatus.BAD_REQUEST), str(error))

    def answer(self) -> bytes:
        return Refusal(self.status, str(self)).encode()


class RequestRules:
    """What all of a worker's readers share. The default limits are gunicorn's."""

    def __init__(self, settings: Settings, proxies: Proxies) -> None:
        self.proxies = proxies
        self.line = _limit(settings.limit_request_line, 4094, _LONGEST_LINE)
        self.fields = min(_limit(settings.limit_request_fields, 100, MAX_FIELDS), MAX_FIELDS)
        self.field_size = _limit(settings.limit_request_field_size, 8190, _LONGEST_LINE)
        self.max_body = settings.max_body
        self.streams_uploads = settings.stream_uploads
        self.keys: dict[bytes, str] = {}

    def check_size(self, size: int) -> None:
        if 0 < self.max_body < size:
            reason = f"the body is larger than {self.max_body} bytes (see max_body)"
            raise BadRequest(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)

    def key_for(self, name: bytes) -> str:
        """The environ's key for a field, which `keys` then remembers."""
        key = name.decode().upper().replace("-", "_")
        if b"_" in name:  # or X_Forwarded_For could pass for a proxy's X-Forwarded-For
            key = _DROPPED
        elif key not in ("CONTENT_TYPE", "CONTENT_LENGTH"):
            key = f"HTTP_{key}"
        if len(name) < 100:
            if len(self.keys) >= _MAX_KEYS:
                self.keys.clear()
            self.keys[name] = key
        return key


class WsgiRequest:
    def __init__(
        self, parser: h1c.H1CProtocol, environ: WSGIEnvironment, prefix: str | None
    ) -> None:
        self._file: BinaryIO | None = None
        self.body: BodyReader | None = None  # if it was taken before all of that had arrived
        self.environ = environ
        self.prefix = prefix  # a proxy's SCRIPT_NAME
        self.method: bytes = parser.method
        self.target: bytes = parser.path
        self.is_http_10: bool = parser.http_version == (1, 0)
        # The app may use the socket itself.
        self.takes_over: bool = self.method == b"CONNECT" or (
            parser.should_upgrade and _asks_for_upgrade(environ)
        )
        self.keep_alive: bool = parser.should_keep_alive and not self.takes_over

        target = self.target.decode("latin-1")
        path, _, query = target.partition("?")
        if target[0] != "/" or "#" in target or not target.isascii():
            path, query = _split_unusual(target)
        environ["REQUEST_METHOD"] = self.method.decode()
        environ["RAW_URI"] = target
        environ["PATH_INFO"] = unquote_to_bytes(path).decode("latin-1") if "%" in path else path
        environ["QUERY_STRING"] = query
        if self.is_http_10:
            environ["SERVER_PROTOCOL"] = "HTTP/1.0"

    @property
    def is_whole(self) -> bool:
        return not self.body or self.body.is_complete

    def describe(self) -> str:
        """Without the query, which may hold secrets."""
        return f"{self.method.decode()} {printable(self.target.partition(b'?')[0][:200])}"

    def read_body_from(self, file: BinaryIO) -> None:
        self._file = self.environ["wsgi.input"] = file

    def close(self) -> None:
        if self._file:
            self._file.close()
        del self.environ  # it leads back here, and a cycle would wait for the garbage collector


class BodyReader:
    """Parses the rest of a request that the app has been given already."""

    def __init__(
        self, rules: RequestRules, parser: h1c.H1CProtocol, chunks: list[bytes], owes_continue: bool
    ) -> None:
        self._rules = rules
        self._parser = parser
        self._chunks = chunks  # which the parser appends to
        self._taken = 0
        self.owes_continue = owes_continue
        self.is_complete = False

    @property
    def unparsed(self) -> bytes:
        """What followed the body."""
        return bytes(self._parser.remaining()).lstrip(b"\r\n")

    def feed(self, data: bytes) -> None:
        try:
            self._parser.feed(data)
        except ValueError as error:
            raise BadRequest.from_parser(error) from None
        self._rules.check_size(self._taken + sum(map(len, self._chunks)))
        self.is_complete = self._parser.is_complete

    def take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._taken += len(data)
        return data


class RequestReader:
    """Is fed until a request is ready for the app, which must be taken before it is fed again.

    That is when it is whole, or under `stream_uploads` when its head is.
    """

    def __init__(self, rules: RequestRules, base: WSGIEnvironment, from_proxy: bool) -> None:
        self._rules = rules
        self._base = base
        self._from_proxy = from_proxy
        self._chunks: list[bytes] = []  # the body, but for the start that is in the spool
        self._spool: Spool | None = None
        self._parser = self._new_parser()
        self._body_size = 0
        self._fed: bytes | None = b""  # all of the request so far, unless that is too much
        self.request: WsgiRequest | None = None  # from when its head is whole
        self.is_complete = False
        self.owes_continue = False  # the client waits for `100 Continue`
        self.unparsed = b""  # what followed the request that was taken last
        self.head_memory = 0  # of an incomplete request
        self.body_memory = 0

    @property
    def has_begun(self) -> bool:
        return bool(self.head_memory or self.request or self.unparsed)

    @property
    def replay(self) -> bytes | None:
        """The bytes that another worker must parse to go on from here. None if it cannot."""
        if self._fed is None or len(self._fed) + len(self.unparsed) > MAX_REPLAY:
            return None
        return self._fed + self.unparsed

    @property
    def disk(self) -> int:
        return self._spool.end if self._spool else 0

    def for_same_client(self, changes: WSGIEnvironment) -> "RequestReader":
        """A new reader, with these changes to the environ."""
        return RequestReader(self._rules, self._base | changes, self._from_proxy)

    def feed(self, data: bytes) -> bool:
        """Parse more, and say whether the request is complete. May raise `BadRequest`."""
        parser, chunks = self._parser, self._chunks
        in_head = self.request is None
        if in_head and not self.head_memory:
            data = data.lstrip(b"\r\n")  # some clients end a body with a line break
        if self._fed is not None:
            self._fed = self._fed + data if len(self._fed) + len(data) <= MAX_REPLAY else None
        known = len(chunks)
        try:
            parser.feed(data)
            if in_head and not parser.method:
                self._check_unfinished_head()
        except ValueError as error:
            if in_head and parser.method:  # a fault of the head's comes before the body's
                self.request = self._read_head()
            raise BadRequest.from_parser(error) from None
        if in_head and parser.method:
            self.request = self._read_head()
        size = self._count_body(known) if len(chunks) > known else 0
        if parser.is_complete or (self.request and self._rules.streams_uploads):
            self.is_complete = True
        elif in_head:
            self.head_memory += len(data) - size
        return self.is_complete

    def preload(self, replay: bytes) -> None:
        self.unparsed = replay

    def feed_unparsed(self) -> bool:
        data, self.unparsed = self.unparsed, b""
        return self.feed(data)

    def note_continue_sent(self) -> None:
        self.owes_continue = False
        self._fed = None  # another reader would have it sent again

    def spill(self) -> None:
        """Move the body to disk. May be tried again after an `OSError`."""
        if self._rules.streams_uploads:  # it holds one read at most
            return
        chunks = self._chunks
        if len(chunks) > _FEW_CHUNKS:
            chunks[:] = [b"".join(chunks)]
        while chunks:
            self._spool = self._spool or Spool()
            self._spool.append(chunks[0])
            del chunks[0]
        self.body_memory = 0

    def take(self) -> WsgiRequest:
        request, parser = self.request, self._parser
        assert request
        if not parser.is_complete:
            return self._take_unfinished(request)
        if self._spool:
            request.read_body_from(self._spool.reader())
            self._spool = None
        else:
            request.environ["wsgi.input"] = io.BytesIO(b"".join(self._chunks))
        self._chunks.clear()
        self._body_size = self.body_memory = 0
        tail = parser.remaining()
        if tail or self.head_memory:
            self.unparsed = tail.lstrip(b"\r\n")
            self.head_memory = 0
            self._parser = self._new_parser()  # its buffer has grown, and would never shrink
        else:
            parser.reset()
        self.request = None
        self.is_complete = False
        self._fed = b""
        return request

    def discard(self) -> None:
        """Give back what the body takes. Nothing more may be fed."""
        if self._spool:
            self._spool.close()
            self._spool = None
        self._chunks.clear()
        self.body_memory = 0

    def _take_unfinished(self, request: WsgiRequest) -> WsgiRequest:
        request.body = BodyReader(
            self._rules, self._parser, self._chunks, _expects_continue(request)
        )
        self._chunks = []
        self._parser = self._new_parser()
        self._body_size = self.body_memory = self.head_memory = 0
        self.request, self.is_complete, self._fed = None, False, b""
        return request

    def _new_parser(self) -> h1c.H1CProtocol:
        rules = self._rules
        return h1c.H1CProtocol(
            on_body=self._chunks.append,
            limit_request_line=rules.line,
            limit_request_fields=rules.fields,
            limit_request_field_size=rules.field_size,
            limit_remaining=0,  # no limit to what may follow a request
        )

    def _check_unfinished_head(self) -> None:
        """H1CProtocol judges only whole lines, and a TLS hello, for one, may never end its line."""
        if self._fed:
            rules = self._rules
            with suppress(h1c.IncompleteError):
                h1c.parse_request(self._fed, 0, rules.line, rules.fields, rules.field_size)

    def _read_head(self) -> WsgiRequest:
        parser, keys, environ = self._parser, self._rules.keys, self._base.copy()
        for name, value in parser.headers:
            try:
                key = keys[name]
            except KeyError:
                key = self._rules.key_for(name)
            if key in environ:
                environ[key] += "," + value.decode("latin-1")
            else:
                environ[key] = value.decode("latin-1")
        prefix = self._read_proxy_fields(environ) if _DROPPED in environ else None
        request = WsgiRequest(parser, environ, prefix)
        if "HTTP_EXPECT" in environ:
            if set(environ["HTTP_EXPECT"].lower().split(",")) != {"100-continue"}:
                raise BadRequest(HTTPStatus.EXPECTATION_FAILED, "only 100-continue can be expected")
            self.owes_continue = _expects_continue(request) and not self._rules.streams_uploads
        if "CONTENT_LENGTH" in environ:
            self._rules.check_size(parser.content_length)
        return request

    def _read_proxy_fields(self, environ: WSGIEnvironment) -> str | None:
        del environ[_DROPPED]
        prefix = None
        try:
            for key, text in self._rules.proxies.underscored(
                self._parser.headers, self._from_proxy
            ):
                environ[key] = f"{environ[key]},{text}" if key in environ else text
                if key == "HTTP_SCRIPT_NAME":
                    prefix = text
        except ValueError as error:
            raise BadRequest(HTTPStatus.BAD_REQUEST, str(error)) from None
        return prefix

    def _count_body(self, known: int) -> int:
        size = sum(map(len, self._chunks[known:]))
        self._body_size += size
        self.body_memory += size + PART_OVERHEAD
        self._rules.check_size(self._body_size)
        return size


def _limit(setting: int | None, default: int, most: int) -> int:
    return default if setting is None else setting or most


def _expects_continue(request: WsgiRequest) -> bool:
    return "HTTP_EXPECT" in request.environ and not request.is_http_10


def _asks_for_upgrade(environ: WSGIEnvironment) -> bool:
    is_meant = "upgrade" in environ.get("HTTP_CONNECTION", "").lower()
    return is_meant and environ["HTTP_UPGRADE"] not in ("", "h2c")  # no WSGI app takes up h2c


def _split_unusual(target: str) -> tuple[str, str]:
    """The path and query of a target such as a whole URL."""
    if not target.isascii():
        raise BadRequest(HTTPStatus.BAD_REQUEST, "the target has bytes that must be escaped")
    if target.startswith("/"):  # urlsplit would take //a/b to name a host
        path, _, query = target.partition("#")[0].partition("?")
        return path, query
    try:
        parts = urlsplit(target)
    except ValueError:
        raise BadRequest(HTTPStatus.BAD_REQUEST, "the target is not a URL") from None
    return parts.path, parts.query
