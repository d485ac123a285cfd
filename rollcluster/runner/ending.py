"""A worker exits by unwinding, so Python does the rest. This only sets it a deadline."""

import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from rollcluster.app.context import context
from rollcluster.common import native
from rollcluster.common.process import INTERRUPT_SIGNAL, flush_output, report_failure
from rollcluster.errors import AppError
from rollcluster.runner.outbox import BufferedChannel

log = logging.getLogger("rollcluster")

LEAST_THREAD_WAIT = 1.0  # even when the grace period is used up
LAST_SEND_WAIT = 2.0  # for the master to read what is still buffered


def leave(code: int, deadline: float) -> NoReturn:
    """On the main thread. Python waits for the app's threads until the deadline."""
    context.is_exiting = True
    gc.unfreeze()  # or Python would not finalize the cycles among a template's objects
    signal.signal(INTERRUPT_SIGNAL, lambda *_: sys.exit())
    if _awaited_threads():
        native.Thread(lambda: _stop_waiting_at(deadline))
    raise SystemExit(code)


def abort_after(shut_down: Callable[[], None]) -> NoReturn:
    """For when the main thread is stuck, so that it cannot unwind."""
    code = 0
    try:
        shut_down()
    except BaseException as error:
        if context.channel:
            code = report_failure(context.channel, error)
        else:
            code = AppError.exit_code
            log.exception("the shutdown failed")
    flush_output()
    flush_channel()
    os._exit(code)


def flush_channel() -> None:
    if isinstance(context.channel, BufferedChannel):
        context.channel.flush(time.monotonic() + LAST_SEND_WAIT)


def interrupt_main_thread(number: int = INTERRUPT_SIGNAL) -> None:
    signal.pthread_kill(native.main_thread(), number)


def _awaited_threads() -> list[str]:
    main = threading.main_thread()
    return [each.name for each in threading.enumerate() if not each.daemon and each is not main]


def _stop_waiting_at(deadline: float) -> None:
    """As after Ctrl-C, Python then goes on to the exit handlers."""
    native.sleep(max(deadline - time.monotonic(), LEAST_THREAD_WAIT))
    if names := _awaited_threads():
        log.warning(
            "process %d exits with threads still running (%s); make them daemons, "
            "or end them in an on_worker_stop hook",
            os.getpid(),
            ", ".join(names),
        )
        interrupt_main_thread()
