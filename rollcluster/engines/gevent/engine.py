"""The WSGI engine with greenlets in place of request threads.

That engine waits for a client only in `select.poll`, which gevent patches, so the rest of it works
unchanged. Its helper threads stay real, so they work while the hub is blocked.

An app that has patched by itself gets this engine too, with as many greenlets as `threads`.
"""

import math
import os
import ssl
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any, NamedTuple

import gevent
import gevent.socket
from gevent.hub import Waiter
from gevent.lock import Semaphore

from rollcluster.common import native
from rollcluster.engines.base import PULSE, EngineSetup, HttpEngine, Stall
from rollcluster.engines.wsgi.connection import HttpConnection
from rollcluster.engines.wsgi.context import thread_context
from rollcluster.engines.wsgi.engine import WsgiEngine
from rollcluster.engines.wsgi.response import WsgiResponse
from rollcluster.engines.wsgi.scheduler import Turn

_UNWIND_WAIT = 0.5  # for requests that were cut
_LONGEST_REST = 2.0  # of an idle connection's greenlet, as with gunicorn's default keep-alive


class _Resting(NamedTuple):
    since: float
    waiter: Waiter


class GeventEngine(WsgiEngine):
    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        self._was_chosen = self.settings.engine.startswith("gevent")
        if self._was_chosen:
            self.capacity = self.settings.worker_connections or sys.maxsize
        self._hub = gevent.get_hub()
        self._arrivals = self._hub.loop.io(self._scheduler.fileno(), 1)
        self._resting: OrderedDict[HttpConnection, _Resting] = OrderedDict()  # the oldest first

    def call_for_app(self, function: Callable[[], None]) -> None:
        done, errors = native.Lock(), []
        done.acquire()

        def call() -> None:
            try:
                function()
            except BaseException as error:
                errors.append(error)
            done.release()

        self._hub.loop.run_callback_threadsafe(gevent.spawn, call)
        done.acquire()
        if errors:
            raise errors[0]

    def announce_drain(self) -> None:
        self.call_for_app(super().announce_drain)

    def stop(self) -> bool:
        super().stop()
        return self.pulse_due > monotonic() - PULSE

    def stalls(self, since: float) -> list[Stall]:
        """A greenlet that waits holds up nothing, unless there are only as many as `threads`."""
        if not (blocked := HttpEngine.stalls(self, since)):
            return [] if self._was_chosen else super().stalls(since)
        for response, greenlet in list(self._busy.items()):
            if greenlet.gr_frame is None:  # which means that it is the one that runs
                request = response.request
                return [
                    Stall(response, request.method, request.target, blocked[0].frame, "interrupt")
                ]
        return [blocked[0]._replace(method=b"", target=b"")]

    def interrupt(self, stall: Stall) -> None:
        if not isinstance(stall.key, WsgiResponse):
            HttpEngine.interrupt(self, stall)
        elif (greenlet := self._busy[stall.key]) is gevent.getcurrent():
            super().interrupt(stall)
        else:
            self._hub.loop.run_callback_threadsafe(self._interrupt_waiting, stall.key, greenlet)

    def waiting_frames(self) -> list[tuple[str, FrameType]]:
        return [
            (response.request.describe(), frame)
            for response, greenlet in list(self._busy.items())
            if (frame := greenlet.gr_frame)
        ]

    def _interrupt_waiting(self, response: WsgiResponse, greenlet: Any) -> None:
        if response in self._busy:
            greenlet.throw(self._timeout_error())

    def _run_requests(self) -> None:
        pulse = self._hub.loop.timer(0, PULSE)
        pulse.start(self._pulse)
        if self._was_chosen:
            greenlets = [gevent.spawn(self._dispatch)]
        else:
            lead = Semaphore()
            greenlets = [gevent.spawn(self._work_in_turn, lead) for _ in range(self.capacity)]
            for greenlet in greenlets:
                greenlet.gr_context = thread_context() if self.capacity > 1 else copy_context()
        for greenlet in greenlets:
            greenlet.link_exception(lambda failed: self._hub.parent.throw(failed.exception))
        try:
            self._stopped.wait()
            self._hub.loop.run_callback(self._end_resting, math.inf)
            greenlets += self._busy.values()
            gevent.killall(greenlets, block=False)
            gevent.joinall(greenlets, timeout=_UNWIND_WAIT)
        finally:
            pulse.close()
            self.pulse_due = math.inf

    def _pulse(self) -> None:
        self.pulse_due = monotonic() + PULSE
        self._end_resting(monotonic() - _LONGEST_REST)

    def _take(self) -> Turn | None:
        return self._scheduler.take(partial(self._hub.wait, self._arrivals))

    def _dispatch(self) -> None:
        """As under gunicorn, a greenlet serves one connection, so no other sees its locals."""
        places = Semaphore(self.capacity)
        while places.acquire() and (turn := self._take()):
            if resting := self._resting.pop(turn.connection, None):
                self._hub.loop.run_callback(resting.waiter.switch, turn)
            else:
                gevent.spawn(self._serve_connection, turn, places)
            gevent.sleep(0)  # it runs until it waits, so a worker that computes takes no more

    def _serve_connection(self, turn: Turn | None, places: Semaphore) -> None:
        greenlet, waiter = gevent.getcurrent(), Waiter()
        while turn:
            connection = turn.connection
            try:
                self._take_turn(turn, greenlet)
            finally:
                places.release()
            if connection not in self._connections.open:
                return
            waiter.clear()
            self._resting[connection] = _Resting(monotonic(), waiter)
            turn = waiter.get()

    def _end_resting(self, before: float) -> None:
        """On the hub. The connections stay, but what the app keeps in their locals is freed."""
        while self._resting:
            connection, resting = next(iter(self._resting.items()))
            if resting.since >= before:
                return
            del self._resting[connection]
            resting.waiter.switch(None)

    def _work_in_turn(self, lead: Semaphore) -> None:
        while True:
            with lead:
                turn = self._take()
            if not turn:
                return
            self._take_turn(turn, gevent.getcurrent())
            gevent.sleep(0)

    def _frame_of(self, thread: Any) -> FrameType | None:
        frame: FrameType | None = thread.gr_frame
        return frame or super()._frame_of(native.main_thread())

    def _answer(self, response: WsgiResponse) -> None:
        environ, sock = response.request.environ, response.connection.sock
        if not response.request.takes_over or isinstance(sock, ssl.SSLSocket):  # which is gevent's
            super()._answer(response)
            return
        with gevent.socket.socket(fileno=os.dup(sock.fileno())) as cooperative:
            environ["gunicorn.socket"] = cooperative
            super()._answer(response)


# mypy: disable-error-code="import-untyped"
