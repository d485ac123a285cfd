"""Passes requests to other workers while this one's threads are all busy."""

import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rollcluster.common import native
from rollcluster.engines.wsgi.scheduler import Scheduler

_LOOK_EVERY = 0.004
_BLOCKED_AFTER = 0.002  # behind a quicker request, a move would cost more than it saves
_LONGEST_WAIT = 0.01
_SWITCH_INTERVAL = 0.0005


def relay(scheduler: Scheduler) -> None:
    """The body of a thread, which sleeps for as long as the worker is idle."""
    while scheduler.wait_until_busy():
        native.sleep(_LOOK_EVERY)
        if scheduler.busy_for() > _BLOCKED_AFTER:
            _relay_while_blocked(scheduler)
        else:
            scheduler.pass_on(is_blocked=False)


def _relay_while_blocked(scheduler: Scheduler) -> None:
    arrivals = native.poll()
    arrivals.register(scheduler, select.POLLIN)
    while scheduler.busy_for() > _BLOCKED_AFTER:
        has_arrivals = arrivals.poll(0 if scheduler.queued else _LONGEST_WAIT * 1000)
        if (has_arrivals or scheduler.queued) and scheduler.busy_for() > _BLOCKED_AFTER:
            with _prompt_gil():
                if has_arrivals:
                    scheduler.collect()
                has_passed = scheduler.pass_on(is_blocked=True)
            if not has_passed:  # what is there is not ours to take, or cannot move
                native.sleep(_LOOK_EVERY)


@contextmanager
def _prompt_gil() -> Iterator[None]:
    """A request that computes would otherwise keep it for 5 ms after each of our system calls."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_INTERVAL))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
