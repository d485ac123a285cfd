"""What a worker's life needs from whatever does its work."""

import asyncio
import math
import socket
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, NamedTuple

from rollcluster import hooks
from rollcluster.app.steering import ControlRoutes
from rollcluster.common import native
from rollcluster.common.activity import ActivityWriter
from rollcluster.common.descriptors import open_socket
from rollcluster.engines.forwarding import Proxies
from rollcluster.engines.proxy_protocol import ProxyRules
from rollcluster.engines.tls import prepared
from rollcluster.settings import Settings
from rollcluster.wire.channel import close_all
from rollcluster.wire.messages import IdleConnection, StatusReport

# In a stop, a connection that was in use this recently may have a request on its way.
STOP_LINGER = 0.5
# How long a client may take over a request's head, however short keep_alive is.
HEAD_TIMEOUT = 75.0
PULSE = 0.25  # how often an event loop shows that it runs


Remedy = Literal["report", "replace", "interrupt"]  # each includes those before it


class Stall(NamedTuple):
    """Work that has made no progress for `timeout`."""

    key: object  # the same for as long as it is the same work
    method: bytes  # empty if no request was running
    target: bytes
    frame: FrameType | None
    remedy: Remedy


class LoopBlocked(BaseException):
    """Raised in what has blocked an event loop. `SystemExit` would end the loop as well."""


class Engine(ABC):
    """The main thread runs `start`, `serve`, `signal_app`, `finish` and `end_leftovers`, in turn.

    Another thread calls the rest. If the main thread is stuck in `serve`, it goes on for that too.
    """

    loop: asyncio.AbstractEventLoop | None = None

    def start(self) -> None:
        """Run the app's startup."""
        hooks.starting.run()

    @abstractmethod
    def serve(self) -> None:
        """Work until `stop`."""

    def signal_app(self, send_signal: Callable[[], None]) -> None:
        """Have the app's own SIGTERM handler run, where it expects to."""
        send_signal()

    def finish(self) -> None:
        """Run the app's shutdown."""
        hooks.stopping.run()

    def end_leftovers(self, deadline: float) -> None:  # noqa: B027
        """Cancel the app's background tasks, and wait for them."""

    @abstractmethod
    def accept(self) -> None:
        """Take new work."""

    def call_for_app(self, function: Callable[[], None]) -> None:
        """Call it where it can wait for the app's threads, which under gevent are greenlets."""
        function()

    def waiting_frames(self) -> list[tuple[str, FrameType]]:
        """The requests that wait in greenlets, which no thread's stack shows, with their frames."""
        return []

    def withdraw(self) -> None:  # noqa: B027
        """Take no new work, and release each connection as soon as it is idle."""

    def wind_down(self, stop_queue: Sequence[int]) -> None:
        """Like `withdraw`, but with no successor: finish what is queued, and close connections.

        It owns the descriptors, which are those of the workers' `StopQueue`, or none.
        """
        close_all(stop_queue)
        self.withdraw()

    def announce_drain(self) -> None:
        """Run the `on_drain` hooks, and end what would not end by itself. May take its time."""
        hooks.draining.run()

    @abstractmethod
    def stop(self) -> bool:
        """Make `serve` return, cutting what still runs. False if its thread is out of reach."""

    @abstractmethod
    def running(self) -> set[object]:
        """A token for each piece of work in progress."""

    @abstractmethod
    def tick(self) -> StatusReport:
        """Called a few times a second, for housekeeping."""

    def stalls(self, since: float) -> list[Stall]:
        """What has made no progress since then. It is called on any thread, and never waits."""
        return []

    def interrupt(self, stall: Stall) -> None:
        """Raise in what has stalled. This runs in a signal handler."""
        raise LoopBlocked("the event loop was blocked for too long (see timeout)")

    def answer_open_requests(self) -> None:  # noqa: B027
        """From another thread, when an interrupt has not helped: send each a 5xx, if possible."""


@dataclass(frozen=True)
class EngineSetup:
    """What a worker gives its HTTP engine."""

    app: Any
    settings: Settings
    listeners: Sequence[int]  # the engine owns them from here on
    activity: ActivityWriter
    on_release: Callable[[IdleConnection], None]  # takes a connection for another worker
    queue: Sequence[int] = ()  # from `open_shared_queue`, and the engine's from here on


class RequestLimit:
    """How many more requests a worker may start in its life."""

    def __init__(
        self, count: float = math.inf, on_reached: Callable[[], None] | None = None
    ) -> None:
        self.is_set = count < math.inf
        self.is_reached = False
        self._left = count
        self._on_reached = on_reached

    def count_request(self) -> None:
        self._left -= 1

    def check(self, owed: int, withdraw: Callable[[], None]) -> None:
        """Withdraw if it is time. `owed` connections cannot move, so each may yet bring one."""
        if self._left <= owed and not self.is_reached:
            self.is_reached = True
            withdraw()
            if self._on_reached:
                self._on_reached()


class HttpEngine(Engine):
    @classmethod
    def check(cls, settings: Settings) -> None:
        """Raise ConfigError if this engine cannot serve with these settings."""

    def __init__(self, setup: EngineSetup) -> None:
        self.app = setup.app
        self.settings = settings = setup.settings
        self.listeners = [open_socket(fd) for fd in setup.listeners]
        self.activity = setup.activity
        self.on_release = setup.on_release
        self.tls = prepared()
        self.proxies = Proxies(settings)
        self.proxy_rules = None if settings.proxy_protocol == "off" else ProxyRules(settings)
        self.control = ControlRoutes(settings)
        self.limit = RequestLimit()
        # The seconds that WebSockets stay open in a drain, for a handler that polls for it.
        self.last_word = min(1.0, settings.graceful_timeout / 2)
        self.pulse_due = math.inf  # an event loop moves this on for as long as it runs

    def limit_requests(self, count: int, on_reached: Callable[[], None]) -> None:
        """Start no more than that many from now on. At the last, withdraw for good and say so."""
        self.limit = RequestLimit(count, on_reached)

    @abstractmethod
    def shed(self, count: int) -> None:
        """Give up that many connections, now or as they become idle. 0 ends an earlier order."""

    @abstractmethod
    def adopt(self, connection: IdleConnection, *, pinned: bool = False) -> None:
        """Serve a plain connection. A pinned one is not released again, but closed when it must."""

    def stalls(self, since: float) -> list[Stall]:
        if (due := self.pulse_due) >= since:
            return []
        # No request can have begun after the one that blocks the loop, so name the newest.
        running = self.activity.running()
        method, path = (running[-1].method, running[-1].path) if running else ("", "")
        frame = sys._current_frames().get(native.main_thread())
        return [Stall(due, method.encode(), path.encode(), frame, "interrupt")]

    def close_idle(self) -> None:
        """Close the idle connections that could not be released, without waiting for their end."""

    def connect_privately(self) -> socket.socket:
        """A plain TCP connection that only this worker serves, even before it accepts."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ours = socket.create_connection(listener.getsockname(), timeout=None)
            theirs, peer = listener.accept()
            while peer != ours.getsockname():  # another program has connected first
                theirs.close()
                theirs, peer = listener.accept()
        theirs.setblocking(False)
        self.adopt(IdleConnection(theirs.detach(), time.monotonic() + HEAD_TIMEOUT), pinned=True)
        return ours

    def sweep_listeners(self) -> list[socket.socket]:
        """Close the listeners, and return the connections that were waiting there."""
        waiting = []
        while self.listeners:
            with self.listeners.pop() as listener, suppress(OSError):
                for _ in range(self.settings.backlog + 1):
                    waiting.append(listener.accept()[0])
        return waiting
