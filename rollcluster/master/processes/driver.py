"""Runs the rollout machine: gives it each event in order, and hands on the actions that result."""

import logging
import time
from collections import deque
from collections.abc import Callable

from rollcluster.master.rollout import events as e
from rollcluster.master.rollout.machine import Machine
from rollcluster.master.rollout.slots import Order

log = logging.getLogger("rollcluster")


class Driver:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._performers: list[Callable[[e.Action], None]] = []
        self._events: deque[e.Event] = deque()

    def watch(self, perform: Callable[[e.Action], None]) -> None:
        self._performers.append(perform)

    def post(self, event: e.Event) -> None:
        """Never raises. A failure is logged, and the events behind it are still handled."""
        self._events.append(event)
        if len(self._events) > 1:
            return  # an action caused it; the outer call gets to it in order
        while self._events:
            try:
                for action in self._machine.step(self._events[0], time.monotonic()):
                    self._perform(action)
            except Exception:
                log.exception("the master failed to handle %s", self._events[0])
            finally:
                self._events.popleft()

    def _perform(self, action: e.Action) -> None:
        try:
            for perform in self._performers:
                perform(action)
        except Exception as error:
            log.exception("the master failed to carry out %s", action)
            # The machine would wait for ever for what these two were to start.
            if isinstance(action, e.Load):
                self.post(e.LoadFailed(action.generation, failure_of(error)))
            elif isinstance(action, Order) and action.verb == "boot":
                self.post(e.WorkerExited(action.worker.key, failure_of(error)))


def failure_of(error: Exception) -> e.Failure:
    """For a fault of the master's own, as opposed to the app's."""
    if isinstance(error, OSError):
        return e.Failure(
            f"the master lacks a resource: {error.strerror}", exit_code=1, cause="code"
        )
    return e.Failure(f"the master failed: {error!r}; see its log", exit_code=1, cause="code")
