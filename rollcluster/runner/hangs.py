"""Finds requests that pass `timeout`, and sees to it that they are reported, ended and answered."""

import logging
import math
import os
import signal
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from itertools import dropwhile
from types import FrameType

from rollcluster.common import native
from rollcluster.common.activity import ActivityWriter, printable
from rollcluster.common.process import TIMEOUT_SIGNAL
from rollcluster.engines.base import Engine, Stall

log = logging.getLogger("rollcluster")

_LOOK_EVERY = 0.25
_UNWIND_WAIT = 1.0  # for an interrupted request to answer by itself
_FREEZE = 1.0  # we look several times in this, unless something stops us
_MOST_NAMED = 5
_SCAFFOLDING = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ")


class Watchdog:
    """Has a thread of its own, so that it works while an event loop is blocked.

    A stall that blocks the worker is interrupted by a signal. The master sends the same one to a
    silent worker, in case the stall holds the GIL. One thread of several is only reported.
    """

    def __init__(
        self,
        engine: Engine,
        activity: ActivityWriter,
        timeout: float,
        on_hang: Callable[[str], None],
        on_abort: Callable[[], None],
    ) -> None:
        """For the main thread. `on_hang` asks for a successor, and `on_abort` runs in the stall."""
        self._engine = engine
        self._activity = activity
        self._timeout = timeout
        self._on_hang = on_hang
        self._on_abort = on_abort
        self._reported: dict[object, Stall] = {}
        self._interrupted: object = None
        self._looked = self._cpu_seconds = 0.0
        self._thawed = -math.inf
        self._thread: native.Thread | None = None
        self._stopped = native.Event()
        signal.signal(TIMEOUT_SIGNAL, self._interrupt)

    def start(self) -> None:
        if self._timeout:
            self._looked, self._cpu_seconds = time.monotonic(), time.process_time()
            self._thread = native.Thread(self._watch)

    def stop(self) -> None:
        if thread := self._thread:
            self._thread = None
            self._stopped.set()
            thread.join()
        self._reported.clear()

    def _watch(self) -> None:
        blocker, deadline = None, math.inf
        while not self._stopped.wait(_LOOK_EVERY):
            stalls = self._stalls()
            if self._was_frozen_lately():
                continue
            self._report(stalls)
            key = next((stall.key for stall in stalls if stall.remedy == "interrupt"), None)
            if key != blocker:
                blocker, deadline = key, time.monotonic() + _UNWIND_WAIT
                if key:
                    signal.pthread_kill(native.main_thread(), TIMEOUT_SIGNAL)
            elif key and time.monotonic() > deadline:  # it is in C code, or has caught the error
                deadline = math.inf
                self._engine.answer_open_requests()

    def _interrupt(self, *_: object) -> None:
        stalls = self._stalls() if self._thread else []
        for stall in stalls:
            if stall.remedy == "interrupt" and stall.key != self._interrupted:
                self._interrupted = stall.key
                self._report(stalls)
                try:
                    self._on_abort()
                except Exception:
                    log.exception("the worker_abort hook failed")
                self._engine.interrupt(stall)

    def _stalls(self) -> list[Stall]:
        return self._engine.stalls(time.monotonic() - self._timeout)

    def _was_frozen_lately(self) -> bool:
        """After a freeze, such as `docker pause`, each request has its whole timeout again."""
        now, cpu_seconds = time.monotonic(), time.process_time()
        idle = (now - self._looked) - (cpu_seconds - self._cpu_seconds)
        self._looked, self._cpu_seconds = now, cpu_seconds
        if idle > _FREEZE:
            self._thawed = now
        return now - self._thawed <= self._timeout

    def _report(self, stalls: list[Stall]) -> None:
        new = [stall for stall in stalls if self._reported.setdefault(stall.key, stall) is stall]
        self._reported = {stall.key: stall for stall in stalls}
        is_hung = any(stall.remedy != "report" for stall in stalls)
        for stall in new:
            if stall.method:
                self._activity.count_timeout(stall.method, stall.target)
            stack = _format_stack(stall.frame) if stall.frame else ""
            if is_hung:
                log.error("worker %d is hung: %s\n%s", os.getpid(), self._describe([stall]), stack)
            else:
                log.warning("%s, and runs on\n%s", self._describe([stall]), stack)
        if new and is_hung:
            self._on_hang(self._describe(stalls))

    def _describe(self, stalls: list[Stall]) -> str:
        names = [
            f"{printable(stall.method)} {printable(stall.target.partition(b'?')[0][:200])}"
            for stall in stalls[:_MOST_NAMED]
            if stall.method
        ]
        if not names:
            return f"it made no progress for {self._timeout:g}s"
        return f"a request made no progress for {self._timeout:g}s ({', '.join(names)})"


def _format_stack(frame: FrameType) -> str:
    """From the app's first frame on, unless the stall is in our own code."""
    stack = traceback.extract_stack(frame)
    apps = list(dropwhile(lambda each: each.filename.startswith(_SCAFFOLDING), stack))
    return "".join(traceback.format_list(apps or stack)).rstrip()


def describe_waiting(engine: Engine) -> str:
    """In the form of faulthandler's dump. Requests that wait in one place share an entry."""
    requests = defaultdict(list)
    for request, frame in engine.waiting_frames():
        stack = tuple((each.f_code, line) for each, line in traceback.walk_stack(frame))
        requests[stack].append(request)
    entries = []
    for stack, names in requests.items():
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        heading = f"Greenlet of {', '.join(names[:_MOST_NAMED])}{more} (most recent call first):"
        lines = (
            f'  File "{code.co_filename}", line {line} in {code.co_name}' for code, line in stack
        )
        entries.append("\n".join([heading, *lines]))
    return "\n\n".join(entries)
