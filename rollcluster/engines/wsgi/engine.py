"""The default WSGI engine, which behaves as gunicorn does but lets no client stop the site.

At any time a connection has one owner: the `Scheduler` while it is idle or waits for a thread, a
request thread while that reads and answers, or `Transfers` while the client is slow. This module
runs the request threads, and passes each connection on.
"""

import math
import select
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any

from rollcluster.app import steering
from rollcluster.common import native
from rollcluster.engines.base import (
    LAST_WORD,
    STOP_LINGER,
    EngineSetup,
    HttpEngine,
    IdleConnection,
    Remedy,
    Stall,
)
from rollcluster.engines.limits import TIMED_OUT
from rollcluster.engines.wsgi.connection import STALL_LIMIT, HttpConnection
from rollcluster.engines.wsgi.context import thread_context
from rollcluster.engines.wsgi.cuts import CutLog
from rollcluster.engines.wsgi.factory import ConnectionFactory
from rollcluster.engines.wsgi.handler import RequestHandler
from rollcluster.engines.wsgi.listeners import Acceptor, StopAcceptor
from rollcluster.engines.wsgi.relay import relay
from rollcluster.engines.wsgi.request import BadRequest, WsgiRequest
from rollcluster.engines.wsgi.response import ResponseRules, WsgiResponse
from rollcluster.engines.wsgi.scheduler import Scheduler, Turn
from rollcluster.engines.wsgi.shared import SharedQueue
from rollcluster.engines.wsgi.transfers import Transfers
from rollcluster.engines.wsgi.upload import open_upload
from rollcluster.engines.wsgi.websockets import LentSocket
from rollcluster.wire.channel import close_all
from rollcluster.wire.messages import StatusReport

if TYPE_CHECKING:
    from rollcluster.engines.http2.wsgi import Gateway

BLOCKED_AFTER = 0.1
OVERLOAD_WAIT = 0.25  # a client that has left after waiting this long is the sign of overload
_LONG_WAIT = 0.05  # after this, it is worth asking whether the client is still there
_STALLED_AFTER = 0.1  # no connection is cut for its descriptor sooner
_IDLE_AFTER = 1.0  # nor an idle one, whose next request may be on its way
_CUT_SHARE = 32  # of the descriptors, freed at a time so that we sort seldom
_CLOSE_EVERY = 0.05
_EXIT_WAIT = 0.2  # for threads whose requests were cut


class WsgiEngine(HttpEngine):
    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        settings = self.settings
        try:
            tempfile.gettempdir()
        except FileNotFoundError:  # a read-only root. Else we leave it: it is often a small tmpfs.
            tempfile.tempdir = settings.worker_tmp_dir
        self.capacity = settings.threads  # the requests that it runs at once
        self._keep_alive = settings.keep_alive
        self._max_wait = settings.max_queue_wait or math.inf
        self._max_in_flight = settings.limit_concurrency or math.inf
        self._cuts = CutLog()
        self._handler = RequestHandler(self)
        self._connections = ConnectionFactory(self, self._handler.constant_environ)
        self._acceptors = [Acceptor(sock, self._connections) for sock in self.listeners]
        self._shared = SharedQueue(setup.queue)
        self._scheduler = Scheduler(
            self._connections,
            self._shared,
            self.on_release,
            self._free_descriptors,
            times_unix_queue=bool(settings.max_queue_wait),
        )
        self._transfers = Transfers(
            self._cuts,
            patience=settings.timeout,
            on_idle=self._rest,
            on_request=self._scheduler.enqueue,
            free_descriptors=self._free_descriptors,
            is_starved=self._scheduler.is_starved,
        )
        self._rules = ResponseRules(
            settings, self._transfers, self.activity, self._handler.reporter.headers
        )
        self._gateway: Gateway | None = None
        if settings.http2:
            from rollcluster.engines.http2 import wsgi as http2

            self._gateway = http2.Gateway(settings, self._serve_inner)
        self._busy: dict[WsgiResponse, Any] = {}  # each with the thread that runs the app for it
        self._websockets: dict[WsgiResponse, LentSocket] = {}
        self._backlog: StopAcceptor | None = None
        self._counting = native.Lock()
        self._stopped = native.Event()
        self._leaving = False
        self._closing = False
        self._next_idle_sweep = self._next_descriptor_search = 0.0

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
                self._scheduler.listen([*self._acceptors, self._shared])

    def withdraw(self) -> None:
        if not (self._closing or self._leaving):
            self._leaving = True
            self._scheduler.listen([])
            self._scheduler.release_shared()
            self._scheduler.shed(math.inf)

    def wind_down(self, stop_queue: Sequence[int]) -> None:
        if self._closing:
            close_all(stop_queue)
            return
        self._closing = self._leaving = True
        self._scheduler.shed(0)
        self._scheduler.listen([])
        self._backlog = StopAcceptor(stop_queue, self._connections)
        self._backlog.fill(self.sweep_listeners())
        # Past max_requests too, since no successor will come.
        self._scheduler.listen([self._backlog, self._shared])

    def limit_requests(self, count: int, on_reached: Callable[[], None]) -> None:
        super().limit_requests(count, on_reached)
        self._connections.are_rationed = bool(self.tls)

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
        last_word = monotonic() + min(LAST_WORD, self.settings.graceful_timeout / 2)
        super().announce_drain()
        while self._websockets and not self._stopped.is_set():
            time.sleep(_CLOSE_EVERY)
            for response, sock in list(self._websockets.items()):
                if monotonic() > last_word and sock.close_for_restart(
                    has_switched=response.code == 101
                ):
                    self._websockets.pop(response, None)

    def stop(self) -> bool:
        self._scheduler.stop()
        reason = "the grace period is over (see graceful_timeout)"
        self._transfers.stop(reason)
        for connection in self._scheduler.waiting():
            self._cuts.note(f"cut a connection: {reason}", connection, connection.reader.request)
        self.answer_open_requests()
        self._cuts.flush(at_once=True)
        self._stopped.set()
        return native.main_thread() not in list(self._busy.values())

    def close_idle(self) -> None:
        self._close_idle(monotonic(), is_hurried=True)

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
        """Or a proxy would take the close for a stale connection, and try the next worker."""
        for response in list(self._busy):
            if not response.is_cut:
                if not (response.has_begun or response.request.takes_over):
                    self.activity.count_error(response.request.method, response.request.target)
                response.cut_short(TIMED_OUT)

    def tick(self) -> StatusReport:
        now = monotonic()
        self._scheduler.tick()
        self._cuts.flush()
        if self._closing or now > self._next_idle_sweep:
            self._next_idle_sweep = now + min(self._keep_alive or 1, 1)
            self._close_idle(now, is_hurried=self._closing)
        while self._scheduler.descriptors.is_spent() and self._free_descriptors():
            pass
        if self._backlog:
            self._backlog.fill()
        # Asked before and after, so that no connection is missed on its way in or out.
        has_backlog = self._has_backlog()
        connections = self._connections.open.copy()
        sessions = 0
        if self._gateway:
            self._gateway.is_leaving, sessions = self._leaving, self._gateway.count
        has_backlog |= self._has_backlog()
        connections -= {response.connection for response in list(self._busy) if response.is_cut}
        self.activity.set_queue(threads=self.capacity, queued=self._scheduler.queued)
        return StatusReport(
            self.activity.requests,
            self.activity.errors,
            connections=max(len(connections) + sessions, has_backlog),
            movable=sum(each.movable and each not in self._transfers for each in connections),
            blocked=self._scheduler.busy_for() > BLOCKED_AFTER,
        )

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
        while turn := self._scheduler.take():
            self._take_turn(turn, thread)

    def _take_turn(self, turn: Turn, thread: object) -> None:
        arrival, connection = turn.arrival, turn.connection
        is_new = not connection.active
        try:
            is_ready = (
                self._read_within_limit(connection) if self.limit.is_set else connection.read()
            )
        except BadRequest as error:
            self._transfers.refuse(connection, error)
        except OSError as error:
            if is_new and connection.is_tls and monotonic() - arrival > OVERLOAD_WAIT:
                self._scheduler.note_overload()  # it left before its handshake
            self._scheduler.repeat_turn()
            self._cuts.note_failure(connection, error)
            connection.close()
        else:
            if is_ready is None:
                self._scheduler.keep_idle(connection)  # which releases it
            elif is_ready and connection.preface and self._gateway:
                self._gateway.take(connection, connection.preface)
                self._connections.open.discard(connection)
            elif is_ready and not connection.reader.owes_continue:
                self._attend(connection, arrival, thread)
            elif connection.reader.has_begun:
                self._transfers.finish(connection)
            else:
                self._await_first_byte(connection)

    def _read_within_limit(self, connection: HttpConnection) -> bool | None:
        """Like `read`, but None if its request must go to another worker."""
        with self._counting:
            is_excess = self.limit.is_reached and not (connection.is_counted or self._closing)
            if is_excess and connection.can_move_now:
                return None
            is_ready = connection.read()
            if connection.reader.has_begun and not connection.is_counted:
                connection.is_counted = True
                self.limit.count_request()
            self.limit.check(len(self._connections.open) if self.tls else 0, self.withdraw)
            return is_ready

    def _attend(self, connection: HttpConnection, arrival: float, thread: object) -> None:
        request, now = connection.reader.take(), monotonic()
        connection.is_counted = False
        wait = now - arrival
        is_abandoned = False
        if wait > _LONG_WAIT:
            if connection.is_tcp:  # its end may have come while it was queued
                wait = min(wait, connection.quiet_for())
            is_abandoned = self._is_abandoned(connection, request, wait)
        elif not (connection.is_tcp or connection.active) and connection.has_event():
            # Nothing tells how long it was in a unix socket's queue, but it was too long.
            self._scheduler.note_overload()
        is_over_limit = (
            len(self._connections.open) - self._scheduler.idle_count > self._max_in_flight
        )
        keep_alive = (
            request.keep_alive
            and self._keep_alive > 0
            and not (is_over_limit or is_abandoned)
            and connection.fd < self._scheduler.descriptors.first_spare
            and (not self._leaving or (connection.movable and not self._closing))
        )
        response = WsgiResponse(self._rules, connection, request, keep_alive, now)
        if request.environ["PATH_INFO"] in self._handler.control_routes:
            self._start_control(response)
            return
        self.activity.record_wait(wait)
        if is_abandoned:
            self._scheduler.repeat_turn()
            self._refuse(response, "its client seems to have left while it waited")
        elif is_over_limit:
            self._refuse(response, "too many requests are in flight; see limit_concurrency")
        elif wait > self._max_wait:
            self._refuse(response, "it waited too long; see max_queue_wait")
        else:
            self._busy[response] = thread
            try:
                self._answer(response)
            finally:
                del self._busy[response]
        self._pass_on(response)

    def _is_abandoned(self, connection: HttpConnection, request: WsgiRequest, wait: float) -> bool:
        """Whether to skip a request whose client has closed, or perhaps only half closed."""
        if wait <= OVERLOAD_WAIT or not connection.has_event(select.POLLRDHUP):
            return False
        self._scheduler.note_overload()
        # Any other method may have been sent for its effect. It runs unless the queue is so long
        # that the kernel's would have overflowed.
        longest = min(self.settings.backlog, self._scheduler.descriptors.first_spare // 2)
        return request.method in (b"GET", b"HEAD") or self._scheduler.queued >= longest

    def _answer(self, response: WsgiResponse) -> None:
        request = response.request
        if request.body:
            patience = self.settings.timeout or STALL_LIMIT
            request.read_body_from(open_upload(request.body, response, patience))
        if request.takes_over and request.environ.get("HTTP_UPGRADE", "").lower() == "websocket":
            lent = LentSocket(request.environ["gunicorn.socket"])
            request.environ["gunicorn.socket"] = self._websockets[response] = lent
        self._handler.answer(request, response)
        if self._websockets:
            self._websockets.pop(response, None)

    def _refuse(self, response: WsgiResponse, why: str) -> None:
        self._cuts.note(f"refused a request with 503: {why}", response.connection, response.request)
        self._handler.refuse(response.request, response)

    def _start_control(self, response: WsgiResponse) -> None:
        def answer() -> None:
            self._handler.answer_control(response.request, response)
            self._pass_on(response)

        if len(steering.waiting) < steering.MAX_WAITING:
            # It may wait for a whole rollout, and must not keep a request thread meanwhile.
            threading.Thread(target=answer, daemon=True).start()
        else:
            answer()

    def _pass_on(self, response: WsgiResponse) -> None:
        connection, request = response.connection, response.request
        request.close()
        if request.body and request.is_whole:
            connection.reader.preload(request.body.unparsed)
        if response.is_buffered or not request.is_whole:
            self._transfers.finish(connection, is_last=not response.keep_alive)
        elif response.is_gone or connection.sock.fileno() < 0:  # the app may have closed it
            connection.close()
        elif response.keep_alive:
            if connection.reader.unparsed:
                self._scheduler.enqueue(connection)
            else:
                self._rest(connection)
        elif (request.keep_alive or connection.reader.unparsed) and not request.takes_over:
            self._transfers.finish(connection, is_last=True)  # the client may send more
        else:
            if not response.output_ended:
                connection.end_output()
            connection.close()

    def _rest(self, connection: HttpConnection) -> None:
        now = monotonic()
        connection.rest(now, now + self._keep_alive)
        self._scheduler.keep_idle(connection)

    def _serve_inner(self, outer: HttpConnection, fd: int) -> None:
        inner, now = self._connections.make_inner(outer, fd), monotonic()
        inner.rest(now, now + STALL_LIMIT)
        self._scheduler.keep_idle(inner)

    def _await_first_byte(self, connection: HttpConnection) -> None:
        now = monotonic()
        if connection.is_tls:  # a handshake or a record is under way, so it is not idle
            deadline = now + max(self._keep_alive, STALL_LIMIT)
        else:
            deadline = connection.idle_deadline or now + (self._keep_alive or STALL_LIMIT)
        connection.rest(connection.active or now, deadline)
        self._scheduler.keep_idle(connection)

    def _close_idle(self, now: float, *, is_hurried: bool) -> None:
        for connection in self._scheduler.idle():
            active = connection.active
            deadline = active + STOP_LINGER if is_hurried else connection.idle_deadline
            if now > deadline and self._scheduler.remove_idle(connection, active):
                if connection.is_in_handshake:
                    self._cuts.note("cut a connection: its TLS handshake stalled", connection, None)
                connection.end_output()
                connection.close()

    def _free_descriptors(self) -> bool:
        """Cut the connections that have stalled longest, and say whether there were any."""
        now = monotonic()
        if now < self._next_descriptor_search:
            return False
        stalled = self._transfers.stalled(before=now - _STALLED_AFTER)
        for connection in self._scheduler.idle():
            if (active := connection.active) < now - _IDLE_AFTER:
                stalled[connection] = active
        count = self._scheduler.descriptors.first_spare // _CUT_SHARE + 1
        reason = "descriptors ran short (see ulimit -n), and it had stalled longest"
        has_freed = False
        for connection in sorted(stalled, key=lambda each: stalled[each])[:count]:
            if self._scheduler.remove_idle(connection, stalled[connection]):
                self._cuts.note(f"cut a connection: {reason}", connection, None)
                connection.close()
                has_freed = True
            elif self._transfers.cut(connection, reason):
                has_freed = True
        if not has_freed:
            self._next_descriptor_search = now + _STALLED_AFTER / 2
        return has_freed
