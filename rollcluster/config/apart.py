"""Runs a function in a child, so that the master never holds gunicorn's file or a peer's parser."""

import os
import pickle
import signal
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, NoReturn, TypeVar

from rollcluster.common import process
from rollcluster.errors import ConfigError, RollclusterError

T = TypeVar("T")


def apart(function: Callable[[], T], environ: Mapping[str, str]) -> T:
    """What it prints is dropped, since a template will run the same code and print it again."""
    process.flush_output()
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        with open(writing, "wb") as pipe:
            _answer(function, dict(environ), pipe)
    os.close(writing)
    try:
        with open(reading, "rb") as pipe:
            outcome: T | RollclusterError = pickle.load(pipe)
    except EOFError:
        raise ConfigError("gunicorn's file ended the process that read it; correct it") from None
    finally:
        with suppress(OSError):  # the file may have started a helper, as it will in the template
            os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    if isinstance(outcome, RollclusterError):
        raise outcome
    return outcome


def _answer(function: Callable[[], object], environ: dict[str, str], pipe: IO[bytes]) -> NoReturn:
    try:
        os.setsid()
        with open(os.devnull, "r+b") as nothing:
            for fd in 0, 1, 2:
                os.dup2(nothing.fileno(), fd)
        os.environ.clear()
        os.environ.update(environ)
        try:
            outcome = pickle.dumps(function())
        except RollclusterError as error:
            outcome = pickle.dumps(error)
        except Exception:
            outcome = pickle.dumps(
                ConfigError(f"cannot read the settings\n{traceback.format_exc()}")
            )
        pipe.write(outcome)
        pipe.flush()
    finally:
        os._exit(0)
