"""What a request thread does in a connection's turn: it reads, answers, and passes it on.

At any time a connection has one owner: the `Scheduler` while it is idle or waits for a thread, a
request thread while that reads and answers, or `Transfers` while the client is slow.
"""

import math
import select
import threading
from time import monotonic
from typing import TYPE_CHECKING, Any

from rollcluster.app import steering
from rollcluster.common import native
from rollcluster.engines.base import EngineSetup, HttpEngine
from rollcluster.engines.wsgi.closer import Closer
from rollcluster.engines.wsgi.connection import STALL_LIMIT, HttpConnection
from rollcluster.engines.wsgi.cuts import CutLog
from rollcluster.engines.wsgi.factory import ConnectionFactory
from rollcluster.engines.wsgi.handler import RequestHandler
from rollcluster.engines.wsgi.request import BadRequest, WsgiRequest
from rollcluster.engines.wsgi.response import ResponseRules, WsgiResponse
from rollcluster.engines.wsgi.scheduler import Scheduler, Turn
from rollcluster.engines.wsgi.shared import SharedQueue
from rollcluster.engines.wsgi.transfers import Transfers
from rollcluster.engines.wsgi.upload import open_upload
from rollcluster.engines.wsgi.websockets import LentSocket

if TYPE_CHECKING:
    from rollcluster.engines.http2.wsgi import Gateway

OVERLOAD_WAIT = 0.25  # a client that has left after waiting this long is the sign of overload
_LONG_WAIT = 0.05  # after this, it is worth asking whether the client is still there


class TurnTaker(HttpEngine):
    """The part of the WSGI engine that runs for each request."""

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        settings = self.settings
        self._keep_alive = settings.keep_alive
        self._max_wait = settings.max_queue_wait or math.inf
        self._max_in_flight = settings.limit_concurrency or math.inf
        self._cuts = CutLog()
        self._handler = RequestHandler(self)
        self._connections = ConnectionFactory(self, self._handler.constant_environ)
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
        self._closer = Closer(self._scheduler, self._transfers, self._cuts)
        self._rules = ResponseRules(
            settings, self._transfers, self.activity, self._handler.reporter.headers
        )
        self._gateway: Gateway | None = None
        if settings.http2:
            from rollcluster.engines.http2 import wsgi as http2

            self._gateway = http2.Gateway(settings, self._serve_inner)
        self._busy: dict[WsgiResponse, Any] = {}  # each with the thread that runs the app for it
        self._websockets: dict[WsgiResponse, LentSocket] = {}
        self._counting = native.Lock()  # for max_requests
        self._leaving = False  # it takes no new work
        self._closing = False  # and no successor will take its connections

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
                self._scheduler.keep_idle(connection)  # which moves it, as we have withdrawn
            elif is_ready and connection.preface and self._gateway:
                self._gateway.take(connection, connection.preface)
                self._connections.open.discard(connection)
            elif is_ready and not connection.reader.owes_continue:
                self._serve_request(connection, arrival, thread)
            elif connection.reader.has_begun:
                self._transfers.finish(connection)
            else:
                self._await_first_byte(connection)

    def _read_within_limit(self, connection: HttpConnection) -> bool | None:
        """Like `connection.read`, but None if max_requests leaves it to another worker."""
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

    def _serve_request(self, connection: HttpConnection, arrival: float, thread: object) -> None:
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

    def _free_descriptors(self) -> bool:
        return self._closer.free_descriptors()
