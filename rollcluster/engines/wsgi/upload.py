"""`wsgi.input` under `stream_uploads`: a body that the app reads as it arrives."""

import io
import select
from http import HTTPStatus
from typing import Any

from rollcluster.engines.wsgi.request import BadRequest
from rollcluster.engines.wsgi.response import WsgiResponse

_BUFFER = 64 * 1024


def open_upload(response: WsgiResponse, patience: float) -> io.BufferedReader:
    return io.BufferedReader(_Upload(response, patience), _BUFFER)


class _Upload(io.RawIOBase):
    """If the body cannot be had whole, the engine answers, and the app gets a `ConnectionError`."""

    def __init__(self, response: WsgiResponse, patience: float) -> None:
        self._request = response.request
        self._response = response
        self._patience = patience
        self._unread = memoryview(self._request.take_body())
        self._failure = ""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (self._unread or self._request.is_whole or self._failure):
            try:
                self._request.feed(self._receive())
                self._unread = memoryview(self._request.take_body())
            except BadRequest as error:
                self._failure = str(error)
                self._response.cut_short(error.refusal)
        if self._failure:
            raise ConnectionAbortedError(self._failure)
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def _receive(self) -> bytes:
        try:
            self._response.send_continue()
            while (data := self._response.connection.receive()) is None:
                if not self._response.wait_for_client(select.POLLIN, self._patience):
                    reason = f"the client sent nothing for {self._patience:g}s (see timeout)"
                    raise BadRequest(HTTPStatus.REQUEST_TIMEOUT, reason)
        except OSError:
            raise BadRequest(HTTPStatus.BAD_REQUEST, "the request's body was cut short") from None
        return data
