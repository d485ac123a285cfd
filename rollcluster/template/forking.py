"""A template at work: it forks a process whenever the master asks for one."""

import os
import signal
import socket
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress

from rollcluster.common import process
from rollcluster.wire import template as wire
from rollcluster.wire.base import Message
from rollcluster.wire.channel import Channel, close_all
from rollcluster.wire.messages import Failed, to_worker

_ADOPTION_POLL = 0.0002


def fork_on_request(channel: Channel, report: Message) -> tuple[wire.Fork, Sequence[int]]:
    """Send the report, and obey the master until it lets go. Returns only in a new process."""
    # The master's signals reach us too, and the app's handlers are for its workers.
    handlers = {
        number: signal.signal(number, lambda *_: None) for number in process.MASTERS_SIGNALS
    }
    with suppress(EOFError, ConnectionError):
        channel.send(report)
        while True:
            order, fds = channel.receive()
            if _fork_for_the_master(fds[0]):
                for number, handler in handlers.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
                return order, fds
            close_all(fds)
    process.flush_output()
    os._exit(0)  # a preloaded app's exit handlers are for its workers, which may still be draining


def fork() -> int:
    with warnings.catch_warnings():  # of threads, which `preloading` has named already
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _fork_for_the_master(channel_fd: int) -> bool:
    """Fork twice, so that the master adopts the new process. True in that one.

    Apps reload or stop their server by signalling `os.getppid()`.
    """
    process.flush_output()
    if (middle := _try_to_fork(channel_fd)) != 0:
        if middle:
            with suppress(ChildProcessError):  # the app ignores SIGCHLD
                os.waitpid(middle, 0)
        return False
    middle = os.getpid()
    if _try_to_fork(channel_fd) != 0:
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(_ADOPTION_POLL)
    return True


def _try_to_fork(channel_fd: int) -> int | None:
    """A failure is told on the channel that the new process would have had."""
    try:
        return fork()
    except OSError as error:
        with suppress(OSError), socket.socket(fileno=os.dup(channel_fd)) as sock:
            Channel(sock, to_worker).send(Failed(f"cannot fork a worker: {error.strerror}", "", 1))
        return None
