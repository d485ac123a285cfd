"""uvicorn's HTTP protocols, taught to know when their connection is between two requests."""

import asyncio
import copy
import os
import select
import time
from abc import abstractmethod
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import httptools
from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from rollcluster.engines import unsupported
from rollcluster.engines.asgi import ANNOUNCED, ARRIVED, Front
from rollcluster.engines.backlog import StopQueue
from rollcluster.engines.base import HEAD_TIMEOUT, STOP_LINGER, EngineSetup
from rollcluster.engines.http2 import HTTP2_PREFACE
from rollcluster.engines.looping import LoopEngine
from rollcluster.engines.tcp import seconds_since_data
from rollcluster.wire.channel import wait_for
from rollcluster.wire.messages import IdleConnection

if TYPE_CHECKING:
    Mixin = HttpToolsProtocol
else:
    Mixin = object

# What we use of uvicorn's that is not public. Every release from 0.35 has these.
_PRIVATE_NAMES: dict[type, tuple[str, ...]] = {
    HttpToolsProtocol: (
        *("access_log", "app", "cycle", "flow", "headers", "parser", "pipeline", "scheme"),
        *("scope", "transport", "_should_upgrade", "handle_websocket_upgrade"),
        *("on_message_complete", "on_response_complete", "send_400_response"),
    ),
    RequestResponseCycle: (
        *("default_headers", "keep_alive", "response_complete", "response_started", "run_asgi"),
    ),
}
HANDSHAKE_TIMEOUT = 10
_CLOSE = b"connection", b"close"
_FRAMING = (b"host", b"connection", b"content-length", b"transfer-encoding", b"expect")


def check_private_names() -> None:
    for kind, names in _PRIVATE_NAMES.items():
        present = set(dir(kind))
        for base in kind.__mro__:  # fields are among the names that a constructor mentions
            if code := getattr(vars(base).get("__init__"), "__code__", None):
                present.update(code.co_names)
        if missing := [name for name in names if name not in present]:
            raise unsupported("uvicorn", f"its {kind.__name__} has no {', '.join(missing)}")


def extend(theirs: type) -> "type[HttpProtocol]":
    """Our subclass of the protocol that `--http` names."""
    ancestors = [base.__name__ for base in theirs.__mro__]
    ours: type = HttpProtocol
    if "HttpToolsProtocol" in ancestors:
        ours = OnHttptools
    elif "H11Protocol" in ancestors:
        ours = OnH11
    return type(theirs.__name__, (ours, theirs), {})


class HttpProtocol(Mixin):
    """Works on any parser. A connection moves only if we can ask what its parser has read."""

    can_move = False
    is_http2 = False  # if so, a session has taken the connection over

    def __init__(
        self, engine: "ProtocolHost", adopted: IdleConnection | None = None, pinned: bool = False
    ) -> None:
        super().__init__(engine.config, engine.state, engine.lifespan.state, engine.loop)
        self.access_log = self.access_log and engine.front.reporter.is_uvicorns
        self.engine = engine
        self._pinned = pinned
        self._keep_alive = engine.settings.keep_alive or HEAD_TIMEOUT
        # The loop may call us in the context of an earlier request, which a new one would inherit.
        self._in_own_context = engine.context.copy().run
        self._is_retired = not engine.settings.keep_alive
        self._is_timed = bool(engine.settings.max_queue_wait)
        self.arrived = 0.0
        self._tls: dict[str, Any] | None = None
        self._adopted = adopted or IdleConnection(-1, time.monotonic() + self._keep_alive)
        # Its first bytes, for as long as they could be HTTP/2's.
        self._start: bytes | None = b"" if engine.settings.http2 else None
        self.idle_deadline = self._adopted.idle_deadline
        engine.expect(self)

    @property
    def is_answered(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    @property
    def is_between_requests(self) -> bool:
        """The last request has arrived whole, and nothing of the next."""
        return self.cycle is None or not self.cycle.more_body

    @property
    def is_idle(self) -> bool:
        return (
            self.is_between_requests
            and self.is_answered
            and not self.transport.is_closing()
            and not self.transport.get_write_buffer_size()
        )

    @property
    def is_pipelining(self) -> bool:
        return False

    @property
    def is_movable(self) -> bool:
        return self.can_move and not self._pinned and self.scheme == "http"

    def is_quiet(self, seconds: float) -> bool:
        has_rested = time.monotonic() > self.idle_deadline - self._keep_alive + seconds
        return has_rested and not wait_for(self.fileno(), select.POLLIN, 0)

    def fileno(self) -> int:
        return int(self.transport.get_extra_info("socket").fileno())

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.engine.tls and (session := transport.get_extra_info("ssl_object")):
            self._tls = self.engine.tls.describe(session)
        if self._tls or self._is_timed or self._adopted.peer:
            self.config = copy.copy(self.config)  # a WebSocket takes its app from there
            self.app = self.config.loaded_app = self._serve_with_facts
        self.engine.welcome(self)
        if self._adopted.received:
            self.data_received(self._adopted.received)

    def data_received(self, data: bytes | memoryview) -> None:
        engine = self.engine
        if self._start is not None and not (data := self._tell_version(self._start + data)):
            return
        may_refuse = engine.limit.is_set or engine.quota
        if may_refuse and self.is_between_requests and not engine.admit(self, data):
            return
        if self._is_timed:
            self.note_arrival()
        self._in_own_context(self._parse, data)
        if self._is_retired:
            self.close_after_answer()

    def note_arrival(self) -> None:
        if self._is_timed:  # only the kernel knows how long a request has lain in the socket
            waited = seconds_since_data(self.transport.get_extra_info("socket"))
            self.arrived = time.monotonic() - waited

    def on_response_complete(self) -> None:
        self.idle_deadline = time.monotonic() + self._keep_alive
        if self.transport.is_closing():
            return
        self._go_on()
        if self.engine.quota:
            self.engine.see_off(self)
            if not self.transport.is_closing() and self.transport.get_write_buffer_size():
                # Before 0.23, uvloop writes only at the end of the loop's turn.
                self.loop.call_soon(self.engine.see_off, self)

    def close_after_answer(self) -> None:
        """The answer to the newest request, or else to the next, says `Connection: close`."""
        self._is_retired = True
        cycle = self.cycle
        if cycle and not cycle.response_started and _CLOSE not in cycle.default_headers:
            cycle.default_headers = [*cycle.default_headers, _CLOSE]
            cycle.keep_alive = False

    def release(self) -> IdleConnection:
        fd = os.dup(self.fileno())
        self.transport.abort()  # closes one descriptor; the client notices nothing
        deadline, start = self.idle_deadline, self._start or b""
        return self._adopted._replace(fd=fd, idle_deadline=deadline, received=start)

    def _tell_version(self, start: bytes) -> bytes:
        """The connection's first bytes, once they are known to be HTTP/1's."""
        self._start = start if start != HTTP2_PREFACE and HTTP2_PREFACE.startswith(start) else None
        if start.startswith(HTTP2_PREFACE):
            self.connections.discard(self)
            self.is_http2 = True
            self.engine.begin_http2(self, start)
            return b""
        return b"" if self._start else start

    def _parse(self, data: bytes | memoryview) -> None:
        super().data_received(data)

    def _go_on(self) -> None:
        """Read on, and start a pipelined request."""
        self._in_own_context(super().on_response_complete)

    async def _serve_with_facts(self, scope: Any, receive: Any, send: Any) -> None:
        if self._tls:
            scope["extensions"] = {**(scope.get("extensions") or {}), "tls": self._tls}
        if self._is_timed and scope["type"] == "http":
            scope.setdefault(ARRIVED, self.arrived)
        if self._adopted.peer:
            scope.update(
                {"client": self._adopted.peer, "server": self._adopted.server, ANNOUNCED: True}
            )
        await self.engine.config.loaded_app(scope, receive, send)


class OnH11(HttpProtocol):
    can_move = True
    conn: Any

    @property
    def is_between_requests(self) -> bool:
        import h11

        return self.conn.their_state in (h11.IDLE, h11.DONE) and not self.conn.trailing_data[0]


class OnHttptools(HttpProtocol):
    can_move = True
    _received: object = None  # the scope of the last request that arrived whole
    _head_size = 0

    @property
    def is_between_requests(self) -> bool:
        # uvicorn's own state looks idle during a head, and during the body of an answered request.
        return self.scope is self._received

    @property
    def is_pipelining(self) -> bool:
        return self.scope is self._received and bool(self.pipeline)

    def on_message_complete(self) -> None:
        self._received, self._head_size = self.scope, 0
        super().on_message_complete()

    def _should_upgrade(self) -> bool:
        """So that uvicorn starts no request for any upgrade, and `_parse` can choose."""
        return True

    def _parse(self, data: bytes | memoryview) -> None:
        size = len(data)
        while data and not self.transport.is_closing():
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserError:
                self._refuse("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as upgrade:
                if super()._should_upgrade():
                    self.handle_websocket_upgrade()
                    return
                self._decline_upgrade()
                data = memoryview(data)[upgrade.args[0] :]
        if self.scope and "method" not in self.scope:  # the parser keeps all of an unfinished head
            self._head_size += size
            if self._head_size > self.engine.front.limits.unfinished_head:
                self._refuse("The request's head is too large.")

    def _decline_upgrade(self) -> None:
        """httptools skips the body of any request that offers one, so parse it again without."""
        method, headers = self.parser.get_method(), self.headers
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
        lines += [name + b": " + value for name, value in headers if name in _FRAMING]
        self.parser = httptools.HttpRequestParser(self)
        if hasattr(self.parser, "set_dangerous_leniencies"):  # as uvicorn sets its own
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        try:
            self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # the latter is CONNECT
            self._refuse("Invalid HTTP request received.")
        self.headers[:] = headers  # the app's task has not begun yet

    def _refuse(self, reason: str) -> None:
        self.logger.warning(reason)
        self.send_400_response(reason)

    def _go_on(self) -> None:
        # Unlike uvicorn's, this sets no timer for each request; the engine sweeps once a second.
        self.flow.resume_reading()
        if self.pipeline:
            cycle, app = self.pipeline.pop()
            self.engine.start_request(cycle.run_asgi(app))


class ProtocolHost(LoopEngine):
    """The part of the engine that protocols call: it counts their requests, and lets them go."""

    config: Config
    _can_move: bool

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        self.front = Front(self, lambda: len(self.tasks))
        self.state = ServerState()
        self.tasks = self.state.tasks
        self.quota: float = 0  # connections still to release
        self.sessions: set[Any] = set()  # of HTTP/2
        self._arriving: dict[HttpProtocol, float] = {}  # accepted, but not yet in `state`
        self._paused: set[HttpProtocol] = set()
        self.is_leaving = False
        self._stop_queue: StopQueue | None = None

    @abstractmethod
    def begin_http2(self, first: HttpProtocol, received: bytes) -> None: ...

    @abstractmethod
    def _withdraw(self) -> None: ...

    def expect(self, protocol: HttpProtocol) -> None:
        self._arriving[protocol] = time.monotonic() + HANDSHAKE_TIMEOUT

    def welcome(self, protocol: HttpProtocol) -> None:
        self._arriving.pop(protocol, None)
        if self.is_leaving:
            self.loop.call_soon(self.see_off, protocol)

    def admit(self, protocol: HttpProtocol, start: bytes | memoryview) -> bool:
        """Count a request towards max_requests, or pass it on if this worker takes no more."""
        if (
            (self.limit.is_reached or self.is_leaving)
            and protocol.is_movable
            and protocol.is_idle
            and not self._stop_queue
        ):
            self.on_release(protocol.release()._replace(received=bytes(start)))
            return False
        self.count_request()
        return True

    def count_request(self) -> None:
        self.limit.count_request()
        self.limit.check(
            0 if self._can_move else len(self.state.connections), self._withdraw_others
        )

    def _withdraw_others(self) -> None:
        """The connection whose request is being admitted still looks idle, and must stay."""
        self.loop.call_soon(self._withdraw)

    def start_request(self, request: Coroutine[Any, Any, None]) -> None:
        task = self.loop.create_task(request, context=self.context.copy())
        task.add_done_callback(self.tasks.discard)
        self.tasks.add(task)

    def see_off(self, protocol: HttpProtocol) -> None:
        """Release a connection if it can move, or else close it in good order."""
        if protocol.is_http2:
            return
        if protocol.is_movable and not self._stop_queue:
            if not self.quota:
                return
            if protocol.is_idle:
                with suppress(OSError):  # out of descriptors: the next tick tries again
                    self.on_release(protocol.release())
                    self.quota -= 1
            elif self.is_leaving and protocol.is_pipelining:
                self._pause(protocol)
        elif self.is_leaving:
            self._resume(protocol)
            protocol.close_after_answer()
            if self._stop_queue and protocol.is_idle and protocol.is_quiet(STOP_LINGER):
                protocol.transport.close()

    def _pause(self, protocol: HttpProtocol) -> None:
        """Read no more from a client that pipelines, or it might never be idle."""
        protocol.transport.pause_reading()  # behind the back of uvicorn, which would resume
        self._paused.add(protocol)

    def _resume(self, protocol: HttpProtocol) -> None:
        if protocol in self._paused:
            self._paused.remove(protocol)
            if not protocol.transport.is_closing():
                protocol.transport.resume_reading()
