"""The WSGI engine with greenlets in place of request threads.

That engine waits for a client only in `select.poll`, which gevent patches, so the rest of it works
unchanged. Its helper threads stay real, so they work while the hub is blocked.

An app that has patched by itself gets this engine too, with as many greenlets as `threads`.
"""

import math
import os
import ssl
import sys
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any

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

_UNWIND_WAIT = 0.5  # for requests that were cut
_LONGEST_REST = 2.0  # of an idle connection's greenlet, as with gunicorn's default keep-alive


class GeventEngine(WsgiEngine):
    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        self._was_chosen = self.settings.engine.startswith("gevent")
        if self._was_chosen:
            self.capacity = self.settings.worker_connections or sys.maxsize
        self._hub = gevent.get_hub()
        self._arrivals = self._hub.loop.io(self._scheduler.fileno(), 1)
        # Since when, and where, a connection's greenlet waits for its next turn.
        self._resting: dict[HttpConnection, tuple[float, Waiter]] = {}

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
        finally:
            pulse.close()
            self.pulse_due = math.inf
            self._end_resting(math.inf)
            greenlets += self._busy.values()
            gevent.killall(greenlets, block=False)
            gevent.joinall(greenlets, timeout=_UNWIND_WAIT)

    def _pulse(self) -> None:
        self.pulse_due = monotonic() + PULSE
        self._end_resting(monotonic() - _LONGEST_REST)

    def _take(self) -> HttpConnection | None:
        return self._scheduler.take(partial(self._hub.wait, self._arrivals))

    def _dispatch(self) -> None:
        """As under gunicorn, a greenlet serves one connection, so no other sees its locals."""
        places = Semaphore(self.capacity)
        while places.acquire() and (connection := self._take()):
            if connection in self._resting:
                self._wake(connection, has_turn=True)
            else:
                gevent.spawn(self._serve_connection, connection, places)
            gevent.sleep(0)  # it runs until it waits, so a worker that computes takes no more

    def _serve_connection(self, connection: HttpConnection, places: Semaphore) -> None:
        while True:
            try:
                self._take_turn(connection, gevent.getcurrent())
            finally:
                places.release()
            if connection not in self._connections.open:
                return
            waiter = Waiter()
            self._resting[connection] = monotonic(), waiter
            if not waiter.get():
                return

    def _end_resting(self, before: float) -> None:
        """The connections stay, but what the app keeps in their greenlets' locals is freed."""
        for connection in [each for each, (since, _) in self._resting.items() if since < before]:
            self._wake(connection, has_turn=False)

    def _wake(self, connection: HttpConnection, *, has_turn: bool) -> None:
        _, waiter = self._resting.pop(connection)
        self._hub.loop.run_callback(waiter.switch, has_turn)

    def _work_in_turn(self, lead: Semaphore) -> None:
        while True:
            with lead:
                connection = self._take()
            if not connection:
                return
            self._take_turn(connection, gevent.getcurrent())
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
