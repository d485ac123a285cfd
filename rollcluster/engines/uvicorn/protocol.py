"""uvicorn's HTTP protocol, taught to know when its connection is between two requests."""

import asyncio
import os
import time
from typing import TYPE_CHECKING, Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from rollcluster.engines import unsupported
from rollcluster.engines.asgi import ARRIVED
from rollcluster.engines.base import HEAD_TIMEOUT, IdleConnection
from rollcluster.engines.tcp import seconds_since_data
from rollcluster.engines.uvicorn.transport import JoiningTransport

if TYPE_CHECKING:
    from rollcluster.engines.uvicorn.engine import UvicornEngine

# What we use of uvicorn's that is not public. Every release from 0.35 has these.
_PRIVATE_NAMES: dict[type, tuple[str, ...]] = {
    HttpToolsProtocol: (
        *("cycle", "flow", "pipeline", "scheme", "scope", "transport"),
        *(
            "on_headers_complete",
            "on_message_complete",
            "on_response_complete",
            "send_400_response",
        ),
    ),
    RequestResponseCycle: (
        *("default_headers", "keep_alive", "response_complete", "response_started", "run_asgi"),
    ),
}
_CLOSE = b"connection", b"close"

_receive = HttpToolsProtocol.data_received
_complete_message = HttpToolsProtocol.on_message_complete


def check_private_names() -> None:
    for kind, names in _PRIVATE_NAMES.items():
        present = set(dir(kind))
        for base in kind.__mro__:  # fields are among the names that a constructor mentions
            if code := getattr(vars(base).get("__init__"), "__code__", None):
                present.update(code.co_names)
        if missing := [name for name in names if name not in present]:
            raise unsupported("uvicorn", f"its {kind.__name__} has no {', '.join(missing)}")


class HttpProtocol(HttpToolsProtocol):
    def __init__(
        self, engine: "UvicornEngine", adopted: IdleConnection | None = None, pinned: bool = False
    ) -> None:
        super().__init__(engine.config, engine.state, engine.lifespan.state, engine.loop)
        self._engine = engine
        self._pinned = pinned
        self._keep_alive = engine.settings.keep_alive or HEAD_TIMEOUT
        # The loop may call us in the context of an earlier request, which a new one would inherit.
        self._in_own_context = engine.context.copy().run
        self._received: object = None  # the scope of the last request that arrived whole
        self._head_size = 0
        self._is_retired = not engine.settings.keep_alive
        self._read_elsewhere = adopted.received if adopted else b""
        self.idle_deadline = (
            adopted.idle_deadline if adopted else time.monotonic() + self._keep_alive
        )
        engine.expect(self)

    @property
    def is_answered(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    @property
    def is_idle(self) -> bool:
        # uvicorn's own state looks idle during a head, and during the body of an answered request.
        return (
            self.scope is self._received
            and self.is_answered
            and not self.transport.is_closing()
            and not self.transport.get_write_buffer_size()
        )

    @property
    def is_pipelining(self) -> bool:
        return self.scope is self._received and bool(self.pipeline)

    @property
    def is_movable(self) -> bool:
        return not self._pinned and self.scheme == "http"

    @property
    def last_used(self) -> float:
        return self.idle_deadline - self._keep_alive

    def fileno(self) -> int:
        return int(self.transport.get_extra_info("socket").fileno())

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        joining: Any = JoiningTransport(transport, self._engine.held_heads)
        super().connection_made(joining)
        if self._read_elsewhere:
            self.data_received(self._read_elsewhere)
        self._engine.welcome(self)

    def data_received(self, data: bytes | memoryview) -> None:
        self._in_own_context(_receive, self, data)
        if self.scope is not self._received or self._is_retired:
            self._look_closer(len(data))

    def on_message_complete(self) -> None:
        self._received, self._head_size = self.scope, 0
        _complete_message(self)

    def on_response_complete(self) -> None:
        # Unlike uvicorn's, this sets no timer for each request; the engine sweeps once a second.
        self.idle_deadline = time.monotonic() + self._keep_alive
        if self.transport.is_closing():
            return
        self.flow.resume_reading()
        if self.pipeline:
            cycle, app = self.pipeline.pop()
            self._engine.start_request(cycle.run_asgi(app))
        if self._engine.quota:
            self._engine.see_off(self)
            if not self.transport.is_closing() and self.transport.get_write_buffer_size():
                # Before 0.23, uvloop writes only at the end of the loop's turn.
                self.loop.call_soon(self._engine.see_off, self)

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
        return IdleConnection(fd, self.idle_deadline)

    def _look_closer(self, size: int) -> None:
        if self._is_retired:
            self.close_after_answer()
        if self.scope and "method" not in self.scope:  # the parser keeps all of an unfinished head
            self._head_size += size
            if self._head_size > self._engine.limits.unfinished_head:
                self.send_400_response("The request's head is too large.")


class TimedHttpProtocol(HttpProtocol):
    """Asks the kernel how long each request has lain in the socket, for max_queue_wait."""

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        scope: Any = self.scope
        waited = seconds_since_data(self.transport.get_extra_info("socket"))
        scope[ARRIVED] = time.monotonic() - waited
