"""Writes an app's answer as gunicorn would, and leaves what the socket refuses to `Transfers`."""

import functools
import io
import math
import os
import re
import select
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from email.utils import formatdate
from time import monotonic, time
from types import GeneratorType
from typing import Any

from rollcluster.engines.limits import Refusal
from rollcluster.engines.wsgi.buffers import MemorySpan, Span, preserve
from rollcluster.engines.wsgi.connection import MORE_FOLLOWS, NO_WAIT, HttpConnection
from rollcluster.engines.wsgi.transfers import CONTINUE, Transfers
from rollcluster.engines.wsgi.websockets import LentSocket
from rollcluster.settings import Settings
from rollcluster.wire.channel import wait_for

_STATUS = re.compile(r"[0-9]{3}(?: [ \t\x21-\x7e\x80-\xff]*)?")
_NAME = re.compile(r"[!#$%&'*+\-.^_`|~0-9A-Za-z]+")
_VALUE = re.compile(r"[ \t\x21-\x7e\x80-\xff]*")
_HOP_BY_HOP = {
    "connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailers",
    "transfer-encoding", "upgrade",
}  # fmt: skip
_WORTH_JOINING = 32 * 1024  # up to this, a copy costs less than a second system call
_SMALL_FILE = 256 * 1024  # up to this, it is simply read
_LAST_CHUNK = b"0\r\n\r\n"

Headers = Iterable[tuple[str, str]]


class FileWrapper:
    """`wsgi.file_wrapper`. Middleware reads and replaces these attributes by gunicorn's names."""

    def __init__(self, filelike: Any, blksize: int = 8192) -> None:
        self.filelike = filelike
        self.blksize = blksize
        if hasattr(filelike, "close"):
            self.close = filelike.close

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        data: bytes = self.filelike.read(self.blksize)
        if not data:
            raise StopIteration
        return data

    def region(self) -> tuple[int, int, int] | None:
        """The descriptor, offset and end of what is left to read, if a file on disk holds that."""
        file = self.filelike
        try:
            fd, offset = file.fileno(), file.tell()
            file.seek(0, os.SEEK_END)
            end = file.tell()
            file.seek(offset)
            facts = os.fstat(fd)
        except (AttributeError, OSError, ValueError):
            return None
        is_plain = stat.S_ISREG(facts.st_mode) and offset < end == facts.st_size
        return (fd, offset, end) if is_plain else None


class ResponseRules:
    """What all of a worker's responses share."""

    def __init__(self, settings: Settings, transfers: Transfers, headers: Headers) -> None:
        """`headers` go in every answer."""
        self.transfers = transfers
        self.uses_sendfile = settings.sendfile
        self.sends_date = settings.date_header
        self.fields = "".join(f"{name}: {value}\r\n" for name, value in headers)
        self.dropped = set(_HOP_BY_HOP)
        if settings.server_header:
            self.dropped.add("server")
        if settings.date_header:
            self.dropped.add("date")


class WsgiResponse:
    def __init__(self, rules: ResponseRules, connection: HttpConnection) -> None:
        self._rules = rules
        self.connection = connection
        self.request = connection.take_request()
        self._head = b""
        self._left: int | None = None  # the bytes of body that the client still expects
        self._is_chunked = False
        self.keep_alive = self.request.keep_alive
        self.code = 0
        self.status = ""
        self.headers: Headers = ()
        self.sent = 0  # bytes of body
        self.began = self.progress = monotonic()  # progress is infinite while we wait
        self.has_begun = False  # the head has gone, so the status cannot change
        self.is_buffered = False  # the connection must go to `Transfers` afterwards
        self.is_gone = False  # a write has failed
        self.is_cut = False  # the engine has ended it, and the app can write no more
        self.websocket: LentSocket | None = None

    def start(self, status: str, headers: Headers, exc_info: Any = None) -> Callable[[bytes], None]:
        """The app's `start_response`."""
        if self.is_cut:
            raise BrokenPipeError("the server has ended this request")
        if exc_info:
            if self.has_begun:
                raise exc_info[1].with_traceback(exc_info[2])
        elif self.code:
            raise AssertionError("start_response was called twice, without exc_info")
        code, request, rules = _code_of(status), self.request, self._rules
        fields, length, connection = "", None, ""
        for name, value in headers:
            if type(value) is not str or not value.isprintable():
                value = _checked_value(name, value)
            lowered = _checked_name(name)
            if lowered == "content-length":
                if code >= 200 and code != 204:
                    length = _length(value, length)
                    fields += f"{name}: {length}\r\n"
            elif lowered not in rules.dropped:
                fields += f"{name}: {value.strip(' ')}\r\n"
            elif (lowered, value.strip().lower()) == ("connection", "upgrade"):
                connection = "upgrade"
            elif (lowered, value.strip().lower()) == ("upgrade", "websocket"):
                fields += f"{name}: {value.strip()}\r\n"

        if code < 200 or code in (204, 304) or request.method == b"HEAD":
            length = 0
        self._left = length
        self._is_chunked = length is None and not request.is_http_10
        if self._is_chunked:
            fields = "Transfer-Encoding: chunked\r\n" + fields
        elif length is None:
            self.keep_alive = False  # only a close can tell where the body ends
        if not request.is_whole:
            self.keep_alive = False  # the app may never read the rest
        connection = connection or ("keep-alive" if self.keep_alive else "close")
        version = "HTTP/1.0" if request.is_http_10 else "HTTP/1.1"
        date = _date_field(int(time())) if rules.sends_date else ""
        head = f"{version} {status}\r\n{rules.fields}{date}Connection: {connection}\r\n{fields}\r\n"
        self._head = head.encode("latin-1")
        self.code, self.status, self.headers = code, status, headers
        return self.write

    def write(self, data: bytes) -> None:
        """The callable that `start_response` returns."""
        self._write(data)
        self._keep_pace()

    def write_all(self, body: Iterable[bytes], on_stream: Callable[[], None]) -> None:
        """`on_stream` is called whenever more is to follow, which the app has yet to make."""
        if type(body) is list:  # whose chunks are all made already
            for data in body:
                self._write(data)
        elif not (isinstance(body, FileWrapper) and self._write_file(body)):
            # Frameworks wrap a finished answer too, so one chunk alone does not make a stream.
            is_stream = type(body) is GeneratorType
            for data in body:
                self._write(data)
                if self._left != 0:
                    on_stream()
                if is_stream:
                    self._keep_pace()
                is_stream = True
        if self._is_chunked:
            self._send(self._take_head() + _LAST_CHUNK)
        elif not self.has_begun:
            self._write(b"")
        if self._left:
            self.keep_alive = False  # or the client would wait for the rest

    def send_early_hints(self, headers: Iterable[tuple[str | bytes, str | bytes]]) -> None:
        """The app's `wsgi.early_hints`."""
        if self.has_begun or self.request.is_http_10:
            return
        head = "HTTP/1.1 103 Early Hints\r\n"
        for field in headers:
            name, value = (x.decode("latin-1") if isinstance(x, bytes) else x for x in field)
            _checked_name(name)
            head += f"{name}: {_checked_value(name, value)}\r\n"
        self._send(f"{head}\r\n".encode("latin-1"))

    def send_continue(self) -> None:
        if self.request.owes_continue and not self.has_begun:
            self.request.note_continue_sent()
            self._send(CONTINUE)

    def wait_for_client(self, event: int, timeout: float) -> bool:
        with self._at_clients_pace():
            return wait_for(self.connection.fd, event, timeout)

    def cut_short(self, refusal: Refusal) -> None:
        """End it, with this answer unless the app's has begun. Any thread may call this."""
        may_answer = not (self.has_begun or self.is_gone or self.request.takes_over)
        self.is_cut = self.is_gone = True
        self.keep_alive = False
        if may_answer:
            self.code = refusal.status.value
            self.status = f"{self.code} {refusal.status.phrase}"
            with suppress(OSError):
                self.connection.send(refusal.encode())
        self.connection.end_output()

    def abandon(self) -> None:
        """Forget an answer that has not begun, and make this request the connection's last."""
        self.keep_alive = False
        if not (self.has_begun or self.is_cut):
            self.code, self.status = 0, ""

    def _write(self, data: bytes) -> None:
        if not isinstance(data, bytes):
            raise TypeError(f"the app's body must be bytes, not {type(data).__name__}")
        if self._left is not None and len(data) > self._left:
            # No write could fail, so an endless answer to HEAD would outlast its client.
            if self.has_begun and not self._left and self.connection.has_event(select.POLLRDHUP):
                self.is_gone = True
                raise BrokenPipeError("the client has its whole answer, and has hung up")
            data = data[: self._left]
        before, after = self._frame(len(data))
        is_last = self._left == 0 and not self.keep_alive and not self.request.takes_over
        # With that flag, the end of the connection leaves in the same packet as the answer.
        flags = MORE_FOLLOWS if is_last else NO_WAIT
        if len(data) <= _WORTH_JOINING:
            self._send(before + data + after, flags)
        else:
            self._send(before, MORE_FOLLOWS)
            self._send(data, MORE_FOLLOWS if after else flags)
            self._send(after)
        if is_last and not self.is_buffered:
            self.connection.end_output()
        self.progress = monotonic()

    def _write_file(self, wrapper: FileWrapper) -> bool:
        if self._left == 0:
            return True
        if type(wrapper.filelike) is io.BytesIO:
            self._write(wrapper.filelike.read())
            return True
        if not (self.code and self._rules.uses_sendfile and (region := wrapper.region())):
            return False
        fd, offset, end = region
        if self._left is not None:
            end = min(end, offset + self._left)
        if end - offset <= _SMALL_FILE:
            self._write(os.pread(fd, end - offset, offset))
            return True
        try:
            span = preserve(fd, offset, end)
        except OSError:  # there is no room for a copy, so it goes as a stream
            return False
        before, after = self._frame(span.unsent)
        self._buffer(MemorySpan(before), span, MemorySpan(after))
        return True

    def _frame(self, size: int) -> tuple[bytes, bytes]:
        """Count that much more of the body, and return what goes before and after it."""
        head = self._take_head()
        self.sent += size
        if self._left is not None:
            self._left -= size
        elif self._is_chunked and size:
            return head + b"%X\r\n" % size, b"\r\n"
        return head, b""

    def _take_head(self) -> bytes:
        """Empty if it has gone already."""
        if not self.code:
            raise RuntimeError("the app has not called start_response")
        head, self._head, self.has_begun = self._head, b"", True
        return head

    def _send(self, data: bytes, flags: int = NO_WAIT) -> None:
        if self.is_cut:
            raise BrokenPipeError("the server has ended this request")
        sent = 0
        if data and not self.is_buffered:
            try:
                sent = self.connection.send(data, flags)
            except OSError:
                self.is_gone = True
                raise
        if sent < len(data):
            self._buffer(MemorySpan(data, sent))

    def _buffer(self, *parts: Span) -> None:
        self.is_buffered = True
        with self._at_clients_pace():
            self._rules.transfers.send(self.connection, *parts)

    def _keep_pace(self) -> None:
        if self.is_buffered:
            with self._at_clients_pace():
                self._rules.transfers.keep_pace(self.connection)

    @contextmanager
    def _at_clients_pace(self) -> Iterator[None]:
        """Neither the time nor a failure counts against the app."""
        self.progress = math.inf
        try:
            yield
        except OSError:
            self.is_gone = True
            raise
        finally:
            self.progress = monotonic()


@functools.lru_cache(1)
def _date_field(second: int) -> str:
    return f"Date: {formatdate(second, usegmt=True)}\r\n"


@functools.lru_cache(256)
def _code_of(status: str) -> int:
    if not isinstance(status, str) or not _STATUS.fullmatch(status) or status[0] == "0":
        raise ValueError(f"the app's status {status!r} is not like '200 OK'")
    return int(status[:3])


@functools.lru_cache(256)
def _checked_name(name: str) -> str:
    """The name in lower case."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"the app's header name {name!r} is not valid")
    return name.lower()


def _checked_value(name: str, value: object) -> str:
    # The error leaves out the value, which may be a secret.
    if not isinstance(value, str):
        raise TypeError(f"the app's header {name!r} must be a str, not {type(value).__name__}")
    if not _VALUE.fullmatch(value):
        raise ValueError(f"the app's header {name!r} has a line break or another bad character")
    return value.strip(" \t")


def _length(value: str, earlier: int | None) -> int:
    length = int(value)
    if length < 0 or earlier not in (None, length):
        raise ValueError("the app's Content-Length is negative, or is given twice and differs")
    return length
