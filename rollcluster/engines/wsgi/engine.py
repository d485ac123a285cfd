"""The default WSGI engine, which behaves as gunicorn does but lets no client hold a thread.

At any time a connection has one owner: the `Scheduler` while it is idle or waits for a thread, a
request thread while that reads and answers without waiting, or `Transfers` while the client is
slow. This module runs the request threads, and passes each connection on.
"""

import logging
import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from rollcluster.app import steering
from rollcluster.engines.base import STOP_LINGER, EngineSetup, IdleConnection, MovingEngine
from rollcluster.engines.wsgi.connection import STALL_LIMIT, ConnectionFactory, HttpConnection
from rollcluster.engines.wsgi.cuts import CutLog
from rollcluster.engines.wsgi.front import thread_context
from rollcluster.engines.wsgi.handler import RequestHandler
from rollcluster.engines.wsgi.listeners import Acceptor, StopAcceptor
from rollcluster.engines.wsgi.request import BadRequest, WsgiRequest
from rollcluster.engines.wsgi.response import ResponseRules, WsgiResponse
from rollcluster.engines.wsgi.scheduler import Scheduler
from rollcluster.engines.wsgi.transfers import Transfers
from rollcluster.wire.channel import close_all
from rollcluster.wire.messages import StatusReport

log = logging.getLogger("rollcluster")

BLOCKED_AFTER = 0.1
_LONG_WAIT = 0.05  # after this, it is worth asking whether the client is still there
_STALLED_AFTER = 0.1  # no connection is cut for its descriptor sooner
_IDLE_AFTER = 1.0  # nor an idle one, whose next request may be on its way
_CUT_SHARE = 32  # of the descriptors, freed at a time so that we sort seldom


class WsgiEngine(MovingEngine):
    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        settings = self.settings
        self._keep_alive = settings.keep_alive
        self._max_wait = settings.max_queue_wait or math.inf
        self._max_connections = settings.limit_concurrency or math.inf
        self._cuts = CutLog()
        self._handler = RequestHandler(self)
        self._connections = ConnectionFactory(self, self._handler.constant_environ)
        self._sources = [Acceptor(sock, self._connections) for sock in self.listeners]
        self.listeners = [source.sock for source in self._sources]
        self._scheduler = Scheduler(
            self.on_release, self._free_descriptors, times_unix_queue=bool(settings.max_queue_wait)
        )
        self._transfers = Transfers(
            self._cuts,
            patience=settings.timeout,
            on_idle=self._rest,
            on_request=self._scheduler.enqueue,
            free_descriptors=self._free_descriptors,
        )
        self._rules = ResponseRules(settings, self._transfers)
        self._busy: dict[int, tuple[WsgiRequest, WsgiResponse]] = {}  # by thread
        self._backlog_ends: Sequence[int] = ()
        self._backlog: StopAcceptor | None = None
        self._counting = threading.Lock()
        self._leaving = False
        self._closing = False
        self._next_idle_sweep = self._next_descriptor_search = 0.0

    def serve(self) -> None:
        threading.Thread(target=self._transfers.run, name="transfers", daemon=True).start()
        if self.settings.threads == 1:
            self._work()
            return
        for number in range(1, self.settings.threads):
            run, name = thread_context().run, f"request-{number}"
            threading.Thread(target=run, args=[self._work], name=name, daemon=True).start()
        thread_context().run(self._work)

    def accept(self) -> None:
        with self._counting:
            if not self.limit.is_reached:
                self._leaving = False
                self._scheduler.shed(0)
                self._scheduler.listen(self._sources)

    def withdraw(self) -> None:
        if not self._closing:
            self._leaving = True
            self._scheduler.listen([])
            self._scheduler.shed(math.inf)

    def share_backlog(self, fds: Sequence[int]) -> None:
        if self._closing:
            close_all(fds)
        else:
            self._backlog_ends = fds

    def wind_down(self) -> None:
        if self._closing:
            return
        self._closing = self._leaving = True
        self._scheduler.shed(0)
        self._scheduler.listen([])
        self._backlog = StopAcceptor(self._backlog_ends, self._connections)
        self._backlog.fill(self.sweep_listeners())
        self._scheduler.listen([self._backlog])  # past max_requests too, as no successor will come

    def shed(self, count: int) -> None:
        if not self._leaving:
            self._scheduler.shed(count)

    def adopt(self, connection: IdleConnection, *, pinned: bool = False) -> None:
        with suppress(OSError):  # the client has left
            adopted = self._connections.take_over(connection.fd, plain=True, pinned=pinned)
            active = min(connection.idle_deadline - self._keep_alive, monotonic())
            adopted.rest(active, connection.idle_deadline)
            if connection.received:
                adopted.reader.preload(connection.received)
                self._scheduler.enqueue(adopted, waited=adopted.quiet_for())
            else:
                self._scheduler.park(adopted)

    def stop(self) -> bool:
        self._scheduler.stop()
        reason = "the grace period is over (see graceful_timeout)"
        self._transfers.stop(reason)
        for connection in self._scheduler.waiting():
            self._cuts.note(f"cut a connection: {reason}", connection, connection.reader.request)
        self._cuts.summarize(at_once=True)
        return threading.main_thread().ident not in self._busy

    def running(self) -> set[object]:
        return {response for _, response in list(self._busy.values())}

    def stuck(self) -> list[int]:
        since = monotonic() - (self.settings.timeout or math.inf)
        return [
            thread
            for thread, (request, response) in list(self._busy.items())
            if response.progress < since and not request.takes_over  # a WebSocket may be quiet
        ]

    def tick(self) -> StatusReport:
        now = monotonic()
        if self._closing or now > self._next_idle_sweep:
            self._next_idle_sweep = now + min(self._keep_alive or 1, 1)
            self._close_idle(now)
            self._cuts.summarize()
            self._scheduler.read_descriptor_limit()
        while self._scheduler.is_out_of_descriptors() and self._free_descriptors():
            pass
        if self._backlog:
            self._backlog.fill()
        # Asked first, so that a connection is not missed on its way from there to us.
        has_backlog = self._backlog and not self._backlog.is_finished()
        waiting = self._scheduler.waiting()
        self.activity.set_queue(threads=self.settings.threads, queued=len(waiting))
        began = [response.began for _, response in list(self._busy.values())]
        blocked = len(began) >= self.settings.threads and max(began) < now - BLOCKED_AFTER
        connections = list(self._connections.open)
        return StatusReport(
            self.activity.requests,
            self.activity.errors,
            connections=max(len(connections), 1) if has_backlog else len(connections),
            movable=sum(each.movable and each not in self._transfers for each in connections),
            waiting=sum(each.can_move_now for each in waiting) if blocked else 0,
            blocked=blocked,
        )

    def _work(self) -> None:
        thread = threading.get_ident()
        is_complete: bool | None
        while turn := self._scheduler.take():
            arrival, _, connection = turn
            try:
                if not self.limit.is_set:
                    is_complete = connection.read()
                elif (is_complete := self._read_within_limit(connection)) is None:
                    self._scheduler.park(connection)  # which releases it
                    continue
            except BadRequest as error:
                self._transfers.refuse(connection, error)
            except OSError as error:
                self._cuts.note_failure(connection, error)
                connection.close()
            else:
                if is_complete and not connection.reader.owes_continue:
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
            is_complete = connection.read()
            if connection.reader.has_begun and not connection.is_counted:
                connection.is_counted = True
                self.limit.count_request()
            self.limit.check(len(self._connections.open) if self.tls else 0, self.withdraw)
            return is_complete

    def _attend(self, connection: HttpConnection, arrival: float, thread: int) -> None:
        request, now = connection.reader.take(), monotonic()
        connection.is_counted = False
        wait = now - arrival
        if wait > _LONG_WAIT:
            if request.method in (b"GET", b"HEAD") and connection.has_event():
                request.close()
                connection.close()
                return
            if connection.is_tcp:  # its end may have come while it was queued
                wait = min(wait, connection.quiet_for())
        is_over_limit = len(self._connections.open) > self._max_connections
        keep_alive = (
            request.keep_alive
            and self._keep_alive > 0
            and not is_over_limit
            and connection.fd < self._scheduler.first_spare_fd
            and (not self._leaving or (connection.movable and not self._closing))
        )
        response = WsgiResponse(self._rules, connection, request, keep_alive, now)
        if request.environ["PATH_INFO"] in self._handler.control_routes:
            self._start_control(connection, request, response)
            return
        self.activity.record_wait(wait)
        if is_over_limit:
            self._refuse(connection, request, response, "too many connections", "limit_concurrency")
        elif wait > self._max_wait:
            self._refuse(connection, request, response, "it waited too long", "max_queue_wait")
        else:
            self._busy[thread] = request, response
            self._handler.answer(request, response)
            del self._busy[thread]
        self._pass_on(connection, request, response)

    def _refuse(
        self,
        connection: HttpConnection,
        request: WsgiRequest,
        response: WsgiResponse,
        why: str,
        see: str,
    ) -> None:
        self._cuts.note(f"refused a request with 503: {why}; see {see}", connection, request)
        self._handler.refuse(request, response)

    def _start_control(
        self, connection: HttpConnection, request: WsgiRequest, response: WsgiResponse
    ) -> None:
        def answer() -> None:
            self._handler.answer_control(request, response)
            self._pass_on(connection, request, response)

        if len(steering.waiting) < steering.MAX_WAITING:
            # It may wait for a whole rollout, and must not keep a request thread meanwhile.
            threading.Thread(target=answer, daemon=True).start()
        else:
            answer()

    def _pass_on(
        self, connection: HttpConnection, request: WsgiRequest, response: WsgiResponse
    ) -> None:
        request.close()
        if response.is_buffered:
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
        self._scheduler.park(connection)

    def _await_first_byte(self, connection: HttpConnection) -> None:
        now = monotonic()
        if connection.is_tls:  # a handshake or a record is under way, so it is not idle
            deadline = now + max(self._keep_alive, STALL_LIMIT)
        else:
            deadline = connection.idle_deadline or now + (self._keep_alive or STALL_LIMIT)
        connection.rest(connection.active or now, deadline)
        self._scheduler.park(connection)

    def _close_idle(self, now: float) -> None:
        for connection in self._scheduler.idle():
            active = connection.active
            deadline = active + STOP_LINGER if self._closing else connection.idle_deadline
            if now > deadline and self._scheduler.withdraw_idle(connection, active):
                if connection.is_in_handshake:
                    self._cuts.note("cut a connection: its TLS handshake stalled", connection, None)
                connection.end_output()
                connection.close()

    def _free_descriptors(self) -> bool:
        """Cut the connections that have stalled longest, and say whether there were any."""
        now = monotonic()
        if now < self._next_descriptor_search:
            return False
        stalled = [each for each in self._transfers.stalled() if now > each[0] + _STALLED_AFTER]
        idle = [(each.active, each) for each in self._scheduler.idle()]
        stalled += [each for each in idle if now > each[0] + _IDLE_AFTER]
        stalled.sort(key=lambda each: each[0])
        reason = "descriptors ran short (see ulimit -n), and it had stalled longest"
        has_freed = False
        for since, connection in stalled[: self._scheduler.first_spare_fd // _CUT_SHARE + 1]:
            if self._scheduler.withdraw_idle(connection, since):
                self._cuts.note(f"cut a connection: {reason}", connection, None)
                connection.close()
                has_freed = True
            elif self._transfers.cut(connection, reason):
                has_freed = True
        if not has_freed:
            self._next_descriptor_search = now + _STALLED_AFTER / 2
        return has_freed
