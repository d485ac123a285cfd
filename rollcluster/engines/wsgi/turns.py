"""What a request thread does in a connection's turn: it reads, answers, and passes it on.

At any time a connection has one owner: the `Scheduler` while it is idle or waits for a thread, a
request thread while that reads and answers, or `Transfers` while the client is slow.
"""

import select
import threading
from time import monotonic
from typing import TYPE_CHECKING, Any

from rollcluster.app.steering import MAX_WAITING
from rollcluster.common import native
from rollcluster.common.descriptors import connection_budget
from rollcluster.engines.base import EngineSetup, HttpEngine
from rollcluster.engines.wsgi.connection import STALL_LIMIT, HttpConnection
from rollcluster.engines.wsgi.cuts import CutLog
from rollcluster.engines.wsgi.factory import ConnectionFactory
from rollcluster.engines.wsgi.handler import RequestHandler
from rollcluster.engines.wsgi.request import BadRequest
from rollcluster.engines.wsgi.response import ResponseRules, WsgiResponse
from rollcluster.engines.wsgi.scheduler import Scheduler
from rollcluster.engines.wsgi.shared import SharedQueue
from rollcluster.engines.wsgi.transfers import Transfers

if TYPE_CHECKING:
    from rollcluster.engines.http2.wsgi import Gateway

OVERLOAD_WAIT = 0.25  # a client that has left after waiting this long is the sign of overload
_LONG_WAIT = 0.05  # after this, it is worth asking the kernel for the true time


class TurnTaker(HttpEngine):
    """The part of the WSGI engine that runs for each request."""

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        settings = self.settings
        self._cuts = CutLog()
        self._handler = RequestHandler(self)
        self._connections = ConnectionFactory(self, self._handler.constant_environ)
        self._shared = SharedQueue(setup.queue)
        self._scheduler: Scheduler = Scheduler(
            self, self._connections, self._shared, lambda: self._transfers.free_descriptors()
        )
        self._transfers = Transfers(self._scheduler, self._cuts, settings.timeout)
        self._rules = ResponseRules(settings, self._transfers, self._handler.reporter.headers)
        self._gateway: Gateway | None = None
        if settings.http2:
            from rollcluster.engines.http2 import wsgi as http2

            self._gateway = http2.Gateway(settings, self._serve_inner, lambda: self._leaving)
        self._busy: dict[WsgiResponse, Any] = {}  # each with the thread that runs the app for it
        self._counting = native.Lock()  # for max_requests
        self._leaving = False  # it takes no new work
        self._closing = False  # and no successor will take its connections

    def _take_turn(self, connection: HttpConnection, thread: object) -> None:
        try:
            is_ready = (
                self._read_within_limit(connection) if self.limit.is_set else connection.read()
            )
        except BadRequest as error:
            self._transfers.refuse(connection, error)
        except OSError as error:
            is_new = not connection.active
            if is_new and self.tls and monotonic() - connection.arrival > OVERLOAD_WAIT:
                self._scheduler.note_overload()  # it left before its handshake
            self._scheduler.repeat_turn()
            self._cuts.note_failure(connection, error)
            connection.close()
        else:
            if is_ready is None:
                self._scheduler.keep_idle(connection)  # which moves it, as we have withdrawn
            elif connection.is_http2 and self._gateway:
                self._gateway.take(connection, connection.unparsed)
                self._connections.open.discard(connection)
            elif is_ready:
                self._serve_request(connection, thread)
            elif connection.incoming:
                self._transfers.finish(connection)
            else:
                self._await_first_byte(connection)

    def _read_within_limit(self, connection: HttpConnection) -> bool | None:
        """Like `connection.read`, but None if max_requests leaves it to another worker."""
        with self._counting:
            if self.limit.is_reached and not self._closing and connection.can_move_now:
                return None
            is_ready = connection.read()
            if (request := connection.incoming) and not request.is_counted:
                request.is_counted = True
                self.limit.count_request()
            self.limit.check(len(self._connections.open) if self.tls else 0, self.withdraw)
            return is_ready

    def _serve_request(self, connection: HttpConnection, thread: object) -> None:
        settings, response = self.settings, WsgiResponse(self._rules, connection)
        wait = response.began - connection.arrival
        if wait > _LONG_WAIT and connection.is_tcp:  # its end may have come while it was queued
            wait = min(wait, connection.quiet_for())
        if not (connection.is_tcp or connection.active) and connection.has_event():
            # Nothing tells how long it was in a unix socket's queue, but it was too long.
            self._scheduler.note_overload()
        has_no_home = self._closing or (self._leaving and not connection.movable)
        if has_no_home or connection.is_over_budget or not settings.keep_alive:
            response.keep_alive = False
        if response.request.environ["PATH_INFO"] in self.control.actions:
            self._start_control(response)
            return
        self.activity.record_wait(wait)
        if wait > OVERLOAD_WAIT and self._is_abandoned(response):
            self._scheduler.repeat_turn()
            response.keep_alive = False
            self._refuse(response, "its client seems to have left while it waited")
        elif 0 < settings.limit_concurrency < self._scheduler.in_flight:
            response.keep_alive = False
            self._refuse(response, "too many requests are in flight; see limit_concurrency")
        elif 0 < settings.max_queue_wait < wait:
            self._refuse(response, "it waited too long; see max_queue_wait")
        else:
            self._busy[response] = thread
            try:
                self._answer(response)
            finally:
                del self._busy[response]
        self._pass_on(response)

    def _is_abandoned(self, response: WsgiResponse) -> bool:
        """Whether to skip a request whose client has closed, or perhaps only half closed."""
        if not response.connection.has_event(select.POLLRDHUP):
            return False
        self._scheduler.note_overload()
        # Any other method may have been sent for its effect. It runs unless the queue is so long
        # that the kernel's would have overflowed.
        longest = min(self.settings.backlog, connection_budget() // 2)
        return response.request.method in (b"GET", b"HEAD") or self._scheduler.queued >= longest

    def _answer(self, response: WsgiResponse) -> None:
        """The gevent engine extends this."""
        self._handler.answer(response)

    def _refuse(self, response: WsgiResponse, why: str) -> None:
        self._cuts.note(f"refused a request with 503: {why}", response.connection)
        self._handler.refuse(response)

    def _start_control(self, response: WsgiResponse) -> None:
        def answer() -> None:
            self._handler.answer_control(response)
            self._pass_on(response)

        if len(self.control.waiting) < MAX_WAITING:
            # It may wait for a whole rollout, and must not keep a request thread meanwhile.
            threading.Thread(target=answer, daemon=True).start()
        else:
            answer()

    def _pass_on(self, response: WsgiResponse) -> None:
        connection, request = response.connection, response.request
        connection.end_request()
        if response.is_buffered or not request.is_whole:
            self._transfers.finish(connection, is_last=not response.keep_alive)
        elif response.is_gone or connection.sock.fileno() < 0:  # the app may have closed it
            connection.close()
        elif response.keep_alive and connection.unparsed:
            self._scheduler.enqueue(connection)
        elif response.keep_alive:
            self._scheduler.rest(connection)
        elif (request.keep_alive or connection.unparsed) and not request.takes_over:
            self._transfers.finish(connection, is_last=True)  # the client may send more
        else:
            connection.end_output()
            connection.close()

    def _serve_inner(self, outer: HttpConnection, fd: int) -> None:
        inner = self._connections.make_inner(outer, fd)
        inner.rest(STALL_LIMIT)
        self._scheduler.keep_idle(inner)

    def _await_first_byte(self, connection: HttpConnection) -> None:
        now, keep_alive = monotonic(), self.settings.keep_alive
        connection.active = connection.active or now
        if connection.is_tls:  # a handshake or a record is under way, so it is not idle
            connection.idle_deadline = now + max(keep_alive, STALL_LIMIT)
        elif not connection.idle_deadline:
            connection.idle_deadline = now + (keep_alive or STALL_LIMIT)
        self._scheduler.keep_idle(connection)
