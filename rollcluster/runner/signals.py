"""Lets a template or a worker outlive the master's signals, and keeps the app's own handlers.

The app's SIGTERM handler often exits, which would cut the running requests. So ours takes its
place, and the worker sends itself the signal when its last request is done.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from rollcluster.common.process import MASTERS_SIGNALS

log = logging.getLogger("rollcluster")

Handler = Callable[[int, FrameType | None], object]

_TERMINATION = (signal.SIGINT, signal.SIGTERM)


class _Ours:
    """Our handler of a signal. Unlike SIG_IGN, a handler does not pass to subprocesses."""

    def __init__(self, action: Callable[[], None], displaced: Handler | None) -> None:
        self.action = action
        self.displaced = displaced

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.action()
        # A later handler of the app's has called the one that it found, and so means the chain.
        if self.displaced and signal.getsignal(number) is not self:
            self.displaced(number, frame)


def take_over(on_terminate: Callable[[], None] = lambda: None) -> None:
    """Take SIGTERM and SIGINT, and those of the master's other signals that the app has not.

    It may be called again and again, such as before and after the import.
    """
    take_termination(on_terminate)
    for number in MASTERS_SIGNALS:
        if number not in _TERMINATION and not _apps_handler(number):
            signal.signal(number, _Ours(lambda: None, None))
        signal.siginterrupt(number, False)


def take_termination(on_terminate: Callable[[], None]) -> None:
    for number in _TERMINATION:
        signal.signal(number, _Ours(on_terminate, _apps_handler(number)))


def give_back() -> None:
    """For a process that its parent expects to be able to terminate."""
    for number in MASTERS_SIGNALS:
        if isinstance(handler := signal.getsignal(number), _Ours):
            signal.signal(number, handler.displaced or signal.SIG_DFL)


def give_back_in_children() -> None:
    """The signals are blocked across each fork, or our handler could swallow an early one."""
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, MASTERS_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        give_back()
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)


def has_app_taken_sigterm() -> bool:
    """Whether it has set a handler since the last `take_over`."""
    handler = signal.getsignal(signal.SIGTERM)
    return callable(handler) and not isinstance(handler, _Ours)


def run_apps_sigterm_handler() -> None:
    """The worker goes on with its shutdown, even if the handler exits."""
    if not (handler := _apps_handler(signal.SIGTERM)):
        return
    try:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
            signal.raise_signal(signal.SIGTERM)  # an event loop hears only of a real signal
        else:
            handler(signal.SIGTERM, None)
    except (SystemExit, KeyboardInterrupt):
        pass
    except Exception:
        log.exception("the app's SIGTERM handler failed")


def _apps_handler(number: int) -> Handler | None:
    handler = signal.getsignal(number)
    if isinstance(handler, _Ours):
        return handler.displaced
    return handler if callable(handler) and handler is not signal.default_int_handler else None
