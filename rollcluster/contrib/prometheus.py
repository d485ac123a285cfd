"""The app's own Prometheus metrics, summed over all workers and right across reloads.

prometheus_client's multiprocess mode names its files by pid, so they pile up with every new worker.
Here a process takes the lowest writer id that no living process holds, and carries on its counts.
"""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest, values
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

from rollcluster.errors import ConfigError

__all__ = ["CONTENT_TYPE_LATEST", "render", "setup"]

_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
# Names in the directory, which outlasts upgrades.
_ID_PREFIX = "seat"
_DIRECTORY_LOCK = "turnstile"
_writer_ids: dict[int, str] = {}  # by pid, since a forked child needs one of its own


def setup(directory: str | os.PathLike[str]) -> None:
    """Keep metrics in this directory. Call it at import, before any metric is created."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    os.environ[_VARIABLE] = str(Path(directory).resolve())
    values.ValueClass = values.MultiProcessValue(_own_writer_id)


def render() -> bytes:
    """All workers' metrics, as the body of a response."""
    if _VARIABLE not in os.environ:
        raise ConfigError("call rollcluster.contrib.prometheus.setup(directory) at import")
    with _locked_directory() as directory:
        for lock in directory.glob(f"{_ID_PREFIX}*.lock"):
            # Closing any descriptor of our own id's file would release its lock.
            if lock.stem != _writer_ids.get(os.getpid()) and (fd := _take(lock)) is not None:
                os.close(fd)
        return generate_latest(MultiProcessCollector(None))


def _own_writer_id() -> str:
    if (pid := os.getpid()) not in _writer_ids:
        with _locked_directory() as directory:
            names = (f"{_ID_PREFIX}{number}" for number in itertools.count())
            name = next(name for name in names if _take(directory / f"{name}.lock") is not None)
            _writer_ids[pid] = name
    return _writer_ids[pid]


def _take(lock: Path) -> int | None:
    """Take an id if it is free, and drop its last holder's live gauges. Forks leave it behind."""
    fd = os.open(lock, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        os.close(fd)
        return None
    mark_process_dead(lock.stem)
    return fd


@contextmanager
def _locked_directory() -> Iterator[Path]:
    directory = Path(os.environ[_VARIABLE])
    with open(directory / _DIRECTORY_LOCK, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield directory
