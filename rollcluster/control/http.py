"""HTTP/1.1 for the control API. A framework would add 6 MB to a master."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

import httptools
import msgspec

from rollcluster.errors import PayloadTooLarge
from rollcluster.wire.tasks import MAX_PAYLOAD

_READ_SIZE = 64 * 1024
_CLIENT_TIMEOUT = 30
_LINGER = 1
# We take no upgrade, and the parser would skip the body of a request that offers one.
_UPGRADE = re.compile(rb"^upgrade:.*\n", re.IGNORECASE | re.MULTILINE)


class Response(NamedTuple):
    body: bytes
    status: int = 200
    media_type: str = "text/plain; charset=utf-8"
    headers: Mapping[str, str] = {}

    @classmethod
    def json(cls, content: object, status: int = 200) -> "Response":
        return cls(msgspec.json.encode(content), status, "application/json")

    def head(self, keeps_alive: bool = False) -> bytes:
        lines = [
            f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}",
            f"content-type: {self.media_type}",
            f"content-length: {len(self.body)}",
            f"connection: {'keep-alive' if keeps_alive else 'close'}",
            "cache-control: no-store",
            "x-content-type-options: nosniff",
            *(f"{name}: {value}" for name, value in self.headers.items()),
        ]
        return "\r\n".join([*lines, "", ""]).encode()


class Request:
    """Its body is read only when asked for, so a caller who is refused can make us hold none."""

    def __init__(
        self, head: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.headers: dict[str, str] = {}
        self._reader, self._writer = reader, writer
        self._target, self._body, self._is_whole = b"", bytearray(), False
        self._wants_more = False
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(_UPGRADE.sub(b"", head))
        url = httptools.parse_url(self._target)
        self.method = self._parser.get_method().decode()
        self.path = unquote(url.path or b"/")
        self.query_string = (url.query or b"").decode("latin-1")
        self.query = dict(parse_qsl(self.query_string, keep_blank_values=True))

    async def body(self) -> bytes:
        if self.headers.get("expect", "").lower() == "100-continue":
            self._writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        received = 0
        while not self._is_whole:
            if not (data := await asyncio.wait_for(self._reader.read(_READ_SIZE), _CLIENT_TIMEOUT)):
                raise EOFError
            self._parser.feed_data(data)
            received += len(data)  # with the chunks' framing, which could be endless
            if len(self._body) > MAX_PAYLOAD or received > 2 * MAX_PAYLOAD:
                raise PayloadTooLarge(f"the body is over {MAX_PAYLOAD} bytes; send less")
        return bytes(self._body)

    @property
    def keeps_alive(self) -> bool:
        """Only if exactly this request has been read."""
        return self._wants_more and self._is_whole

    # The parser's callbacks

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.setdefault(name.decode("latin-1").lower(), value.decode("latin-1"))

    def on_headers_complete(self) -> None:
        self._wants_more = not self._is_whole and self._parser.should_keep_alive()

    def on_message_begin(self) -> None:
        self._wants_more = False

    def on_body(self, part: bytes) -> None:
        if not self._is_whole:
            self._body += part

    def on_message_complete(self) -> None:
        self._is_whole = True


Handler = Callable[[Request], Awaitable[Response]]
_BAD_REQUEST = (httptools.HttpParserError, httptools.HttpParserUpgrade, asyncio.LimitOverrunError)
CLIENT_FAULTS = (EOFError, TimeoutError, ConnectionError, *_BAD_REQUEST)


async def converse(
    handle: Handler, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """The reader's limit bounds the head."""
    with closing(writer), suppress(*CLIENT_FAULTS, OSError):
        try:
            while await _answer_one(handle, reader, writer):
                pass
        except _BAD_REQUEST:
            await _send(writer, Response(b"", 400).head())
        if writer.is_closing():
            return
        writer.write_eof()
        async with asyncio.timeout(_LINGER):  # to close on unread bytes would reset the connection
            while await reader.read(_READ_SIZE):
                pass


async def _answer_one(
    handle: Handler, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> bool:
    """Says whether another request may follow."""
    head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _CLIENT_TIMEOUT)
    request = Request(head, reader, writer)
    response = await handle(request)
    body = b"" if request.method == "HEAD" else response.body
    await _send(writer, response.head(request.keeps_alive) + body)
    return request.keeps_alive


async def _send(writer: asyncio.StreamWriter, data: bytes) -> None:
    if writer.is_closing():
        raise EOFError
    writer.write(data)
    await asyncio.wait_for(writer.drain(), _CLIENT_TIMEOUT)
