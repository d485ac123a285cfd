"""The app's own Prometheus metrics, summed over all workers and right across reloads.

prometheus_client's multiprocess mode names its files by pid, so they pile up with every new worker.
Here a process takes the lowest seat that no living process holds, and carries on its counts.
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
_seat: tuple[int, str] = (0, "")  # the pid that took it, and its name


def setup(directory: str | os.PathLike[str]) -> None:
    """Keep metrics in this directory. Call it at import, before any metric is created."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    os.environ[_VARIABLE] = str(Path(directory).resolve())
    values.ValueClass = values.MultiProcessValue(_own_seat)


def render() -> bytes:
    """All workers' metrics, as the body of a response."""
    if _VARIABLE not in os.environ:
        raise ConfigError("call rollcluster.contrib.prometheus.setup(directory) at import")
    with _turnstile() as directory:
        for lock in directory.glob("seat*.lock"):
            # Closing any descriptor of our own seat's file would release its lock.
            if (os.getpid(), lock.stem) != _seat and (fd := _take(lock)) is not None:
                os.close(fd)
        return generate_latest(MultiProcessCollector(None))


def _own_seat() -> str:
    global _seat
    if _seat[0] != os.getpid():
        with _turnstile() as directory:
            names = (f"seat{number}" for number in itertools.count())
            name = next(name for name in names if _take(directory / f"{name}.lock") is not None)
            _seat = os.getpid(), name
    return _seat[1]


def _take(lock: Path) -> int | None:
    """Take a seat if it is free, and drop its last holder's live gauges. Forks leave it behind."""
    fd = os.open(lock, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        os.close(fd)
        return None
    mark_process_dead(lock.stem)
    return fd


@contextmanager
def _turnstile() -> Iterator[Path]:
    directory = Path(os.environ[_VARIABLE])
    with open(directory / "turnstile", "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield directory
