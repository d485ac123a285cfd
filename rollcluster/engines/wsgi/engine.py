"""The default WSGI engine, which behaves as gunicorn does but lets no client stop the site.

This module starts its threads and follows the worker's orders. `turns` serves the requests.
"""

import math
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any

from rollcluster.common import descriptors, native
from rollcluster.engines.backlog import StopQueue
from rollcluster.engines.base import STOP_LINGER, EngineSetup, Remedy, Stall
from rollcluster.engines.limits import TIMED_OUT
from rollcluster.engines.wsgi.connection import HttpConnection
from rollcluster.engines.wsgi.context import thread_context
from rollcluster.engines.wsgi.relay import relay
from rollcluster.engines.wsgi.turns import TurnTaker
from rollcluster.wire.channel import close_all
from rollcluster.wire.messages import IdleConnection, StatusReport

BLOCKED_AFTER = 0.1
_CLOSE_EVERY = 0.05
_EXIT_WAIT = 0.2  # for threads whose requests were cut


class WsgiEngine(TurnTaker):
    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        settings = self.settings
        try:  # worker_tmp_dir is often a small tmpfs, so it is the last resort
            tempfile.gettempdir()
        except FileNotFoundError:  # a read-only root
            tempfile.tempdir = settings.worker_tmp_dir
        self.capacity = settings.threads  # the requests that it runs at once
        self._backlog: StopQueue | None = None
        self._stopped = native.Event()

    def serve(self) -> None:
        helpers = [
            native.Thread(self._transfers.run),
            native.Thread(partial(relay, self._scheduler)),
        ]
        if self._gateway:
            helpers.append(native.Thread(self._gateway.run))
        try:
            self._run_requests()
        finally:
            self._scheduler.stop()
            self._transfers.stop("the worker has failed")
            if self._gateway:
                self._gateway.stop()
            for helper in helpers:
                helper.join()

    def accept(self) -> None:
        with self._counting:
            if not self.limit.is_reached:
                self._leaving = False
                self._scheduler.shed(0)
                self._scheduler.listen([*self.listeners, self._shared])

    def withdraw(self) -> None:
        if not (self._closing or self._leaving):
            self._leaving = True
            self._scheduler.listen([])
            with suppress(OSError):  # the workers that follow us may not draw on that queue
                while not descriptors.are_spent():
                    _, connection = self._shared.take()
                    self.on_release(connection)
            self._scheduler.shed(math.inf)

    def wind_down(self, stop_queue: Sequence[int]) -> None:
        if self._closing:
            close_all(stop_queue)
            return
        self._closing = self._leaving = True
        self._scheduler.shed(0)
        self._scheduler.listen([])
        self._backlog = StopQueue(stop_queue)
        self._backlog.fill(self.sweep_listeners())
        # Past max_requests too, since no successor will come.
        self._scheduler.listen([self._backlog, self._shared])

    def shed(self, count: int) -> None:
        if not self._leaving:
            self._scheduler.shed(count)

    def adopt(self, connection: IdleConnection, *, pinned: bool = False) -> None:
        with suppress(OSError):  # the client has left
            adopted = self._connections.adopt(connection, pinned=pinned)
            if connection.received:
                self._scheduler.enqueue(adopted, waited=adopted.quiet_for())
            else:
                self._scheduler.keep_idle(adopted)

    def announce_drain(self) -> None:
        close_at = monotonic() + self.last_word
        super().announce_drain()
        while any(each.websocket for each in list(self._busy)) and not self._stopped.is_set():
            time.sleep(_CLOSE_EVERY)
            if monotonic() > close_at:
                self._close_websockets()

    def stop(self) -> bool:
        reason = "the grace period is over (see graceful_timeout)"
        for connection in self._scheduler.stop():
            self._cuts.note(f"cut a connection: {reason}", connection)
        self._transfers.stop(reason)
        self.answer_open_requests()
        self._cuts.flush(at_once=True)
        self._stopped.set()
        return native.main_thread() not in list(self._busy.values())

    def close_idle(self) -> None:
        before = monotonic() - STOP_LINGER
        self._close_idle(lambda each: each.active < before)

    def running(self) -> set[object]:
        return {response for response in list(self._busy) if not response.is_cut}

    def stalls(self, since: float) -> list[Stall]:
        stalled = [
            (response, thread)
            for response, thread in list(self._busy.items())
            if response.progress < since and not response.request.takes_over  # a quiet WebSocket
        ]
        remedy: Remedy = "report"
        if len(stalled) >= self.capacity:
            remedy = "interrupt" if self.capacity == 1 else "replace"
        return [
            Stall(each, each.request.method, each.request.target, self._frame_of(thread), remedy)
            for each, thread in stalled
        ]

    def interrupt(self, stall: Stall) -> None:
        raise self._timeout_error()

    def answer_open_requests(self) -> None:
        """A proxy would take a bare close for a stale connection, and replay the request."""
        for response in list(self._busy):
            if not response.is_cut:
                if not (response.has_begun or response.request.takes_over):
                    self.activity.count_error(response.request.method, response.request.target)
                response.cut_short(TIMED_OUT)

    def tick(self) -> StatusReport:
        now = monotonic()
        self._scheduler.tick()
        self._cuts.flush()
        if self._closing:
            self.close_idle()
        else:
            self._close_idle(lambda each: each.idle_deadline < now)
        while descriptors.are_spent() and self._transfers.free_descriptors():
            pass
        if self._backlog:
            self._backlog.fill()
        # Asked before and after, so that no connection is missed on its way in or out.
        has_backlog = self._has_backlog()
        connections = self._connections.open.copy()
        sessions = self._gateway.count if self._gateway else 0
        has_backlog |= self._has_backlog()
        connections -= {response.connection for response in list(self._busy) if response.is_cut}
        self.activity.set_queue(threads=self.capacity, queued=self._scheduler.queued)
        return StatusReport(
            self.activity.requests,
            self.activity.errors,
            connections=max(len(connections) + sessions, int(has_backlog)),
            movable=sum(each.movable and each not in self._transfers for each in connections),
            blocked=self._scheduler.busy_for() > BLOCKED_AFTER,
        )

    def _close_idle(self, is_due: Callable[[HttpConnection], bool]) -> None:
        for connection in self._scheduler.take_idle(is_due):
            if connection.is_in_handshake:
                self._cuts.note("cut a connection: its TLS handshake stalled", connection)
            connection.end_output()
            connection.close()

    def _close_websockets(self) -> None:
        for response in list(self._busy):
            sock = response.websocket
            if sock and sock.close_for_restart(has_switched=response.code == 101):
                response.websocket = None

    def _timeout_error(self) -> BaseException:
        """As under gunicorn. Frameworks let it through, and error trackers report it."""
        return SystemExit(
            f"the request made no progress for {self.settings.timeout:g}s (see timeout)"
        )

    def _has_backlog(self) -> bool:
        if not self._backlog:
            return False
        return not (self._backlog.is_finished() and self._shared.is_empty())

    def _run_requests(self) -> None:
        """Until `stop`. Of several threads, none is the main one, so that it can always return."""
        if self.capacity == 1:
            self._work()
            return
        threads = [
            threading.Thread(
                target=thread_context().run, args=[self._work], name=f"request-{n}", daemon=True
            )
            for n in range(self.capacity)
        ]
        for thread in threads:
            thread.start()
        self._stopped.wait()
        deadline = monotonic() + _EXIT_WAIT
        for thread in threads:
            thread.join(max(deadline - monotonic(), 0))

    def _frame_of(self, thread: Any) -> FrameType | None:
        return sys._current_frames().get(thread)

    def _work(self) -> None:
        thread = native.get_ident()
        while connection := self._scheduler.take():
            self._take_turn(connection, thread)
