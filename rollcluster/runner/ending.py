"""A worker exits by unwinding, so Python does the rest. This only sets it a deadline."""

import gc
import logging
import os
import signal
import threading
import time
from typing import NoReturn

from rollcluster.common import native
from rollcluster.common.process import INTERRUPT_SIGNAL, flush_output
from rollcluster.runner.outbox import BufferedChannel

log = logging.getLogger("rollcluster")

LEAST_THREAD_WAIT = 1.0  # even when the grace period is used up
LAST_SEND_WAIT = 2.0  # for the master to read what is still buffered

_MAIN_THREAD = native.get_ident()
_begun = threading.Event()


def has_begun() -> bool:
    return _begun.is_set()


def leave(code: int, deadline: float) -> NoReturn:
    """On the main thread. Python waits for the app's threads until the deadline."""
    _begun.set()
    gc.unfreeze()  # or Python would not finalize the cycles among a template's objects
    signal.signal(INTERRUPT_SIGNAL, raise_exit)
    if _awaited_threads():
        native.Thread(lambda: _stop_waiting_at(deadline))
    raise SystemExit(code)


def abort(channel: BufferedChannel, code: int) -> NoReturn:
    """For when the main thread is stuck, so that it cannot unwind."""
    flush_output()
    flush(channel)
    os._exit(code)


def flush(channel: BufferedChannel) -> None:
    channel.flush(time.monotonic() + LAST_SEND_WAIT)


def raise_exit(*_: object) -> NoReturn:
    raise SystemExit


def interrupt_main_thread(number: int = INTERRUPT_SIGNAL) -> None:
    signal.pthread_kill(_MAIN_THREAD, number)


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
