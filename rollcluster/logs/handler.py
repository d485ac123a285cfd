"""Sends this process's log records to the master, which is the only writer."""

import io
import logging
import re
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from rollcluster.app.context import context
from rollcluster.common.process import as_text
from rollcluster.logs.line import AS_WRITTEN, INDEX_ONLY
from rollcluster.peers.active import peers
from rollcluster.settings import Settings
from rollcluster.wire.messages import Logged

MAX_TEXT = 256 * 1024

_LEVEL_NAME = re.compile(r"\b(DEBUG|INFO|WARNING|ERROR|CRITICAL)\b")
_LEVEL_WITHIN = 80  # characters, which leaves room for a time and a logger's name
_TRACEBACK = "Traceback (most recent call last):"
_PEERS_LOGGERS = ("gunicorn.error", "gunicorn.access", "uvicorn", "uvicorn.error", "uvicorn.access")


class LogHandler(logging.Handler):
    """Puts records in the cluster's log. Outside a cluster they go to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            send(record.levelno, record.name, self.format(record), created=record.created)
        except Exception:
            self.handleError(record)


class IndexHandler(logging.Handler):
    """Lets `rollcluster logs` find what a peer's own handler writes."""

    def emit(self, record: logging.LogRecord) -> None:
        if context.channel:
            send(record.levelno, record.name, self.format(record), {INDEX_ONLY: True})


class ErrorStream(io.TextIOBase):
    """`wsgi.errors`. Flask logs here at every level, so for the index it is read from the text."""

    def __init__(self) -> None:
        self._unfinished = threading.local()

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        self._unfinished.text = joined = getattr(self._unfinished, "text", "") + text
        if "\n" in text or len(joined) > MAX_TEXT:
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._unfinished.text = getattr(self._unfinished, "text", "").rstrip(), ""
        if text:
            send(_level_of(text), "wsgi.errors", text, {AS_WRITTEN: True})


def route(settings: Settings) -> None:
    """Take the records that the app has not claimed. Call again after it has set up logging."""
    ours = logging.getLogger("rollcluster")
    # dictConfig disables the loggers that it does not name.
    were_all_disabled, ours.disabled = ours.disabled, False
    if not ours.handlers:
        _claim(ours, settings)
    if peers.writes_log:
        return
    logging.lastResort = LogHandler(logging.WARNING)
    for name in _PEERS_LOGGERS if were_all_disabled else ():
        logging.getLogger(name).disabled = False
    for logger in map(logging.getLogger, ("gunicorn.error", "uvicorn")):
        # The app may have taken our handler away, so that the records reach its own.
        if not (logger.hasHandlers() if logger.level else logger.handlers):
            _claim(logger, settings)


def _claim(logger: logging.Logger, settings: Settings) -> None:
    logger.addHandler(handler := LogHandler())
    logger.setLevel(settings.log_level.upper())
    logger.propagate = False
    if settings.log_level != "debug":
        handler.addFilter(_is_not_chatter)


def _is_not_chatter(record: logging.LogRecord) -> bool:
    """uvicorn tells of each WebSocket, with its URL, where the app's own lines are wanted."""
    return record.levelno > logging.INFO or "/websockets/" not in record.pathname


def _level_of(text: str) -> int:
    if named := _LEVEL_NAME.search(text, 0, _LEVEL_WITHIN):
        return logging.getLevelNamesMapping()[named[1]]
    return logging.ERROR if _TRACEBACK in text else logging.INFO


def send(
    level: int, logger: str, text: str, fields: dict[str, Any] | None = None, created: float = 0
) -> None:
    text = as_text(text[:MAX_TEXT])
    if channel := context.channel:
        with suppress(OSError):
            channel.send(Logged(created or time.time(), level, logger, text, fields))
            return
    print(text, file=sys.stderr, flush=True)
