"""A template at work: it forks a process whenever the master asks for one."""

import mmap
import os
import signal
import warnings
from collections.abc import Sequence
from contextlib import suppress

from rollcluster.common import native, process
from rollcluster.errors import AppError
from rollcluster.template.gunicorn_hooks import GunicornHooks
from rollcluster.wire import template as wire
from rollcluster.wire.channel import Channel, close_all
from rollcluster.wire.messages import to_worker

_ADOPTION_POLL = 0.0002


def fork_on_request(
    channel: Channel, report: wire.Configured, hooks: GunicornHooks | None
) -> tuple[wire.Fork, Sequence[int]]:
    """Send the report, and obey the master until it lets go. Returns only in a new process."""
    # The master's signals reach us too, and the app's handlers are for its workers.
    held = set(process.MASTERS_SIGNALS) - {signal.SIGUSR1}  # that one reopens the logs
    handlers = {number: signal.signal(number, lambda *_: None) for number in held}
    with suppress(EOFError, ConnectionError):
        channel.send(report)
        while True:
            order, fds = channel.receive()
            if not isinstance(order, wire.Fork):
                assert hooks
                hooks.obey(order)
            elif _fork_worker(order, fds[0], hooks):
                for number, handler in handlers.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
                return order, fds
            close_all(fds)
    process.flush_output()
    os._exit(0)  # a preloaded app's exit handlers are for its workers, which may still be draining


def _fork_worker(order: wire.Fork, channel_fd: int, hooks: GunicornHooks | None) -> bool:
    """True in the new process. A failure is told on the channel that it would have had."""
    pid = None
    try:
        if hooks:
            hooks.before_fork(order.age)
        pid = _fork_for_the_master()
    except Exception as error:
        with native.Socket(fileno=os.dup(channel_fd)) as sock:
            process.report_failure(Channel(sock, to_worker), error)
    if hooks and pid != 0:
        hooks.after_fork(pid)
    return pid == 0


def _fork_for_the_master() -> int:
    """Fork twice, so that the master adopts the new process. Returns as `os.fork` does.

    Apps reload or stop their server by signalling `os.getppid()`.
    """
    process.flush_output()
    try:
        with mmap.mmap(-1, 8) as shared:  # for the new pid, or a negative errno
            if middle := _fork():
                with suppress(ChildProcessError):  # the app ignores SIGCHLD
                    native.waitpid(middle, 0)
                if (pid := int.from_bytes(shared, signed=True)) > 0:
                    return pid
                raise OSError(-pid, os.strerror(-pid))
            middle = os.getpid()
            try:
                outcome = _fork()
            except OSError as error:
                outcome = -(error.errno or 1)
            if outcome:
                shared[:] = outcome.to_bytes(8, signed=True)
                os._exit(0)
    except OSError as error:
        raise AppError(f"cannot fork a worker: {error.strerror}") from None
    while os.getppid() == middle:
        native.sleep(_ADOPTION_POLL)
    return 0


def _fork() -> int:
    with warnings.catch_warnings():  # of threads, which `preloading` has named already
        warnings.simplefilter("ignore", DeprecationWarning)
        return native.fork()
