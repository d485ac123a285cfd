"""Passes requests to other workers while this one's threads are all busy."""

import select
import sys

from rollcluster.common import native
from rollcluster.engines.wsgi.scheduler import Scheduler

_LOOK_EVERY = 0.004
_BLOCKED_AFTER = 0.002  # behind a quicker request, a move would cost more than it saves
_LONGEST_WAIT = 0.01
_SWITCH_INTERVAL = 0.0005


def relay(scheduler: Scheduler) -> None:
    """The body of a thread, which sleeps for as long as the worker is idle."""
    while scheduler.wait_until_active():
        native.sleep(_LOOK_EVERY)
        if scheduler.busy_for() > _BLOCKED_AFTER:
            _relay_while_blocked(scheduler)
        else:
            scheduler.pass_on(is_blocked=False)


def _relay_while_blocked(scheduler: Scheduler) -> None:
    arrivals = native.poll()
    arrivals.register(scheduler, select.POLLIN)
    # A request that computes would otherwise keep the GIL for 5 ms after each of our system calls.
    usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(min(usual_interval, _SWITCH_INTERVAL))
    try:
        while scheduler.busy_for() > _BLOCKED_AFTER:
            has_arrivals = arrivals.poll(0 if scheduler.queued else _LONGEST_WAIT * 1000)
            if scheduler.busy_for() <= _BLOCKED_AFTER:
                return
            if has_arrivals:
                scheduler.collect()
            # What stays behind is not ours to take, or cannot move, and must not make us spin.
            if (has_arrivals or scheduler.queued) and not scheduler.pass_on(is_blocked=True):
                native.sleep(_LOOK_EVERY)
    finally:
        sys.setswitchinterval(usual_interval)
