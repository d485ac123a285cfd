"""Reopens the log files of a template or a worker at SIGUSR1, which the master passes on."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rollcluster.settings import Settings


def reopen_on_signal(settings: Settings) -> None:
    """As under gunicorn, an app that sets a handler of its own takes this over."""
    log_file = settings.log_file if settings.log_file != "-" else None
    captured = os.path.abspath(log_file) if log_file and settings.capture_output else ""

    def reopen_all(*_: object) -> None:
        for handler in file_handlers():
            with suppress(OSError, ValueError):  # the old file stays in use
                reopen(handler.baseFilename, handler.stream.fileno())
        for fd in (1, 2) if captured else ():
            with suppress(OSError):
                reopen(captured, fd)

    if signal.getsignal(signal.SIGUSR1) in (signal.SIG_DFL, signal.SIG_IGN):
        signal.signal(signal.SIGUSR1, reopen_all)


def file_handlers() -> Iterator[Any]:
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.FileHandler) and handler.stream:
                yield handler


def reopen(path: str, fd: int, mode: int = 0o666) -> None:
    """Under the same number, since a write may be under way, and a restart hands it over."""
    fresh = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, mode)
    os.dup2(fresh, fd, inheritable=os.get_inheritable(fd))
    os.close(fresh)
