"""The limits on a request that uvicorn leaves to us, and the answers that refuse one."""

import math
from collections.abc import Sequence, Sized
from http import HTTPStatus
from typing import NamedTuple

from rollcluster.settings import MB, Settings

_LINE_OVERHEAD = len("  HTTP/1.1")
_FIELD_OVERHEAD = len(": \r\n")


class Refusal(NamedTuple):
    status: HTTPStatus
    reason: str

    @property
    def body(self) -> bytes:
        return f"{self.reason}\n".encode()

    @property
    def headers(self) -> list[tuple[str, str]]:
        headers = [
            ("content-type", "text/plain; charset=utf-8"),
            ("content-length", str(len(self.body))),
            ("connection", "close"),
        ]
        if self.status == HTTPStatus.SERVICE_UNAVAILABLE:
            headers.append(("retry-after", "1"))
        return headers

    def encode(self) -> bytes:
        """The whole answer, for a connection that then closes."""
        fields = "".join(f"{name}: {value}\r\n" for name, value in self.headers)
        head = f"HTTP/1.1 {self.status.value} {self.status.phrase}\r\n{fields}\r\n"
        return head.encode() + self.body


LINE_TOO_LONG = Refusal(HTTPStatus(414), "The request line is too long.")
TOO_MANY_FIELDS = Refusal(HTTPStatus(431), "The request has too many headers.")
FIELD_TOO_LARGE = Refusal(HTTPStatus(431), "A header of the request is too large.")
BODY_TOO_LARGE = Refusal(HTTPStatus(413), "The request's body is too large.")
OVERLOADED = Refusal(HTTPStatus(503), "The server is overloaded. Try again.")
TIMED_OUT = Refusal(HTTPStatus(500), "The request took too long.")


class Limits:
    def __init__(self, settings: Settings) -> None:
        self._line = settings.limit_request_line or math.inf
        self._fields = settings.limit_request_fields or math.inf
        self._field_size = settings.limit_request_field_size or math.inf
        self.checks_head = min(self._line, self._fields, self._field_size) < math.inf
        self.body = settings.max_body or math.inf
        self.unfinished_head = _largest_head(settings)

    def check_head(
        self, method_and_target: int, headers: Sequence[tuple[Sized, Sized]]
    ) -> Refusal | None:
        """The first argument is their length together. Sizes are counted as gunicorn does."""
        if method_and_target + _LINE_OVERHEAD > self._line:
            return LINE_TOO_LONG
        if len(headers) > self._fields:
            return TOO_MANY_FIELDS
        largest = max((len(name) + len(value) for name, value in headers), default=0)
        return FIELD_TOO_LARGE if largest + _FIELD_OVERHEAD > self._field_size else None


def _largest_head(settings: Settings) -> float:
    """What a head may take in memory before it is whole and can be checked."""
    line, field_size = settings.limit_request_line, settings.limit_request_field_size
    if 0 in (line, field_size):
        return math.inf
    return MB + (line or 0) + (settings.limit_request_fields or 100) * (field_size or 0)
