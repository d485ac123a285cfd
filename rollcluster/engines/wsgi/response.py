"""Writes an app's answer as gunicorn would, and leaves what the socket refuses to `Transfers`."""

import functools
import io
import math
import os
import re
import select
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from email.utils import formatdate
from time import monotonic, time
from types import GeneratorType
from typing import Any

from rollcluster.common.activity import ActivityWriter, RequestSlot
from rollcluster.engines.limits import Refusal
from rollcluster.engines.wsgi.buffers import FileSpan, preserve
from rollcluster.engines.wsgi.connection import MORE_FOLLOWS, NO_WAIT, HttpConnection
from rollcluster.engines.wsgi.request import WsgiRequest
from rollcluster.engines.wsgi.transfers import CONTINUE, Transfers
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

    def __init__(
        self, settings: Settings, transfers: Transfers, activity: ActivityWriter, headers: Headers
    ) -> None:
        """`headers` go in every answer."""
        self.activity = activity
        self.transfers = transfers
        self.uses_sendfile = settings.sendfile
        self.dropped = set(_HOP_BY_HOP)
        self._server = "".join(f"{name}: {value}\r\n" for name, value in headers)
        self._sends_date = settings.date_header
        if settings.server_header:
            self.dropped.add("server")
        if settings.date_header:
            self.dropped.add("date")
        self._second = 0
        self._own_fields = ""

    def own_fields(self) -> str:
        if (second := int(time())) != self._second:
            date = f"Date: {formatdate(second, usegmt=True)}\r\n" if self._sends_date else ""
            self._own_fields, self._second = self._server + date, second
        return self._own_fields


class WsgiResponse:
    def __init__(
        self,
        rules: ResponseRules,
        connection: HttpConnection,
        request: WsgiRequest,
        keep_alive: bool,
        now: float,
    ) -> None:
        self._rules = rules
        self.connection = connection
        self.request = request
        self._head = b""
        self._left: int | None = None  # the bytes of body that the client still expects
        self._is_chunked = False
        self.keep_alive = keep_alive
        self.code = 0
        self.status = ""
        self.headers: Headers = ()
        self.sent = 0  # bytes of body
        self.began = self.progress = now  # progress is infinite while we wait for the client
        self.has_begun = False  # the head has gone, so the status cannot change
        self.is_buffered = False  # the connection must go to `Transfers` afterwards
        self.is_gone = False  # a write has failed
        self.is_cut = False  # the engine has ended it, and the app can write no more
        self.output_ended = False
        self.slot: RequestSlot | None = None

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
        if request.body and not request.is_whole:
            self.keep_alive = False  # the app may never read the rest
        connection = connection or ("keep-alive" if self.keep_alive else "close")
        version = "HTTP/1.0" if request.is_http_10 else "HTTP/1.1"
        head = f"{version} {status}\r\n{rules.own_fields()}Connection: {connection}\r\n{fields}\r\n"
        self._head = head.encode("latin-1")
        self.code, self.status, self.headers = code, status, headers
        return self.write

    def write(self, data: bytes) -> None:
        """The callable that `start_response` returns."""
        self._write(data)
        self._keep_pace()

    def _write(self, data: bytes) -> None:
        if not isinstance(data, bytes):
            raise TypeError(f"the app's body must be bytes, not {type(data).__name__}")
        before, after = b"" if self.has_begun else self._take_head(), b""
        if self._left is not None:
            if len(data) > self._left:
                data = self._cut_to_length(data, before)
            self._left -= len(data)
        elif self._is_chunked and data:
            before, after = before + b"%X\r\n" % len(data), b"\r\n"
        self.sent += len(data)
        is_last = self._left == 0 and not self.keep_alive and not self.request.takes_over
        # With that flag, the end of the connection leaves in the same packet as the answer.
        flags = MORE_FOLLOWS if is_last else NO_WAIT
        if len(data) <= _WORTH_JOINING:
            self._send(before + data + after, flags)
        else:
            self._send(before, MORE_FOLLOWS)
            self._send(data, MORE_FOLLOWS if after else flags)
            self._send(after, NO_WAIT)
        if is_last and not (self.is_buffered or self.output_ended):
            self.output_ended = True
            self.connection.end_output()
        self.progress = monotonic()

    def write_all(self, body: Iterable[bytes]) -> None:
        if type(body) is list:  # whose chunks are all made already
            for data in body:
                self._write(data)
        elif not (isinstance(body, FileWrapper) and self._write_file(body)):
            # Frameworks wrap a finished answer too, so one chunk alone does not make a stream.
            is_stream = type(body) is GeneratorType
            for data in body:
                self._write(data)
                if self._left != 0 and self.slot:
                    self._rules.activity.mark_stream(self.slot)
                if is_stream:
                    self._keep_pace()
                is_stream = True
        if self._is_chunked:
            self._send(_LAST_CHUNK if self.has_begun else self._take_head() + _LAST_CHUNK, NO_WAIT)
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
        self._send(f"{head}\r\n".encode("latin-1"), NO_WAIT)

    def send_continue(self) -> None:
        if not self.has_begun:
            self._send(CONTINUE, NO_WAIT)

    def wait_for_client(self, event: int, timeout: float) -> bool:
        """This time does not count towards a hang."""
        self.progress = math.inf
        try:
            return wait_for(self.connection.fd, event, timeout)
        finally:
            self.progress = monotonic()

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

    def _keep_pace(self) -> None:
        if not self.is_buffered:
            return
        self.progress = math.inf
        try:
            self._rules.transfers.keep_pace(self.connection)
        except OSError:
            self.is_gone = True
            raise
        finally:
            self.progress = monotonic()

    def _take_head(self) -> bytes:
        if not self.code:
            raise RuntimeError("the app has not called start_response")
        self.has_begun = True
        return self._head

    def _cut_to_length(self, data: bytes, unsent_head: bytes) -> bytes:
        # No write could fail, so an endless answer to HEAD would otherwise outlast its client.
        if not (self._left or unsent_head) and self.connection.has_event(select.POLLRDHUP):
            self.is_gone = True
            raise BrokenPipeError("the client has its whole answer, and has hung up")
        return data[: self._left]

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
        if not (size := span.unsent):  # it was emptied just now
            span.close()
            return True
        before = b"" if self.has_begun else self._take_head()
        try:
            self._send(before + b"%X\r\n" % size if self._is_chunked else before, MORE_FOLLOWS)
        except OSError:
            span.close()
            raise
        self.sent += size
        self._buffer(span)
        if self._is_chunked:
            self._send(b"\r\n", NO_WAIT)
        if self._left:
            self._left -= size
        return True

    def _send(self, data: bytes, flags: int) -> None:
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
            self._buffer(data, sent)

    def _buffer(self, data: bytes | FileSpan, offset: int = 0) -> None:
        self.is_buffered = True
        try:
            self._rules.transfers.send(self.connection, self.request, data, offset)
        except OSError:
            self.is_gone = True
            raise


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
