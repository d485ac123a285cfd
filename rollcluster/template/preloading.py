"""What `--preload` needs: a warning of what forks cannot safely share, and fresh random seeds."""

import fcntl
import os
import socket
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rollcluster.common.descriptors import borrowed_socket, open_fds

_MOST_NAMED = 5
_LARGEST_CHOSEN_SEED = 2**32  # torch draws 53 bits or more when nobody chooses


def warnings(own_fd: int) -> list[str]:
    """One line, if the import has left anything of that kind."""
    found = list(dict.fromkeys([*_threads(), *_children(), *_descriptors(own_fd)]))
    if not found:
        return []
    if len(found) > _MOST_NAMED:
        found[_MOST_NAMED:] = [f"{len(found) - _MOST_NAMED} more"]
    return [
        f"the preloaded import left {', '.join(found)}; workers get none of its threads and share "
        "the rest, so make these in an on_worker_start hook, or remove --preload"
    ]


def reseed() -> None:
    """Python reseeds only `random` in a fork. A generator that was given a seed keeps it."""
    numpy = sys.modules.get("numpy.random")
    if numpy and numpy.get_bit_generator().seed_seq is not None:  # `seed` clears it
        numpy.seed()
    torchs = getattr(sys.modules.get("torch"), "default_generator", None)
    if torchs and torchs.initial_seed() > _LARGEST_CHOSEN_SEED:
        torchs.seed()


def _threads() -> Iterator[str]:
    """Not those of C libraries, since the common ones, like numpy's, start anew after a fork."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            yield f"a thread ({thread.name})"


def _children() -> Iterator[str]:
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        yield "a child process"


def _descriptors(own_fd: int) -> Iterator[str]:
    for fd in open_fds():
        with suppress(OSError):  # another thread has just closed it
            if fd != own_fd and (what := _describe(fd)):
                yield what


def _describe(fd: int) -> str | None:
    mode, target = os.fstat(fd).st_mode, os.readlink(f"/proc/self/fd/{fd}")
    if stat.S_ISSOCK(mode):
        with borrowed_socket(fd) as sock:  # datagrams, as to StatsD or syslog, do not interleave
            is_stream = sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_DGRAM
        return "a socket" if is_stream else None
    if target == "anon_inode:[eventpoll]":
        return "an event loop"
    if not stat.S_ISREG(mode) or target.startswith("/sys/"):
        return None
    if "\nlock:" in Path(f"/proc/self/fdinfo/{fd}").read_text():
        return f"a locked file ({target})"
    is_log = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
    return None if is_log else f"an open file ({target})"
