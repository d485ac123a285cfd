"""A worker of a cluster: it takes a slot, and then follows the master's orders."""

import logging
import math
import os
import select
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec

from rollcluster import hooks
from rollcluster.app.context import context
from rollcluster.app.loader import Application, interface_of
from rollcluster.cache.client import lifecycle as cache
from rollcluster.common import discovery, native, process
from rollcluster.common.activity import ActivityWriter
from rollcluster.engines import engine_for
from rollcluster.engines.base import Engine, EngineSetup, HttpEngine
from rollcluster.runner import ending, signals
from rollcluster.runner.exclusive import Holdings
from rollcluster.runner.function import FunctionEngine
from rollcluster.runner.hangs import Watchdog, describe_waiting
from rollcluster.runner.health import prove_fit
from rollcluster.runner.lifecycle import Lifecycle
from rollcluster.runner.moving import MovingConnections
from rollcluster.runner.outbox import BufferedChannel
from rollcluster.runner.sources import own_modules
from rollcluster.runner.tasks import TaskEngine
from rollcluster.settings import Settings
from rollcluster.template.gunicorn_hooks import GunicornHooks
from rollcluster.wire import messages as wire
from rollcluster.wire.base import Message
from rollcluster.wire.channel import close_all

log = logging.getLogger("rollcluster")

TICK = 0.25
QUICK_TICK = 0.02  # in a drain
STREAM_NOTICE = 1.0  # for streams and idle clients, when a successor waits for this worker's exit


class SupervisedWorker(Lifecycle):
    def __init__(self, channel_fd: int, cluster: str, gunicorn: GunicornHooks | None) -> None:
        """Call this straight after the fork."""
        super().__init__()
        self.channel = BufferedChannel(native.Socket(fileno=channel_fd), wire.to_worker)
        self.preloaded: dict[str, str] = {}  # the app's modules that the template has in memory
        self._cluster = cluster
        self._gunicorn = gunicorn
        self._holdings = Holdings()
        self._wake_event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._moving = MovingConnections(self.channel, self._wake)
        self._interface: wire.Interface | None = None
        self._orphaned = False
        self._terminated = False
        self._asked_for_successor = False
        self._stopping = False
        self._streams_end = math.inf
        self._running_at_drain: set[object] = set()
        context.channel = self.channel
        self.channel.send(wire.Started(os.getpid()))  # the master may signal from now on
        process.set_title(cluster, f"importing g{context.generation}")

    def run(self, app: Application, settings: Settings) -> NoReturn:
        """Wait for a slot, and do its work."""
        try:
            slot, fds = self.channel.receive()
        except EOFError:
            slot = None
        if not isinstance(slot, wire.Assign):  # it is not needed after all
            ending.leave(0, time.monotonic())
        context.pool, context.slot = slot.pool, slot.index
        role = "worker" if slot.pool == wire.WEB else slot.pool
        process.set_title(self._cluster, f"{role} {slot.index} g{context.generation}")
        if slot.pool == wire.BEFORE_RELEASE:
            signals.give_back()
            hooks.releasing.run()
            ending.leave(0, time.monotonic() + settings.graceful_timeout)

        activity_file, queue, listeners = fds[0], fds[1:4], fds[4:]
        self._settings = settings
        self._request_limit = slot.request_limit
        self._activity = ActivityWriter(activity_file)
        self._holdings.ignore(listeners)
        cache.enter_worker()
        engine = self._make_engine(slot.pool, app, listeners, queue)
        on_abort = self._gunicorn.on_abort if self._gunicorn else lambda: None
        self._watchdog = Watchdog(
            engine, self._activity, settings.timeout, self._ask_for_successor, on_abort
        )
        self._live(engine)

    def _make_engine(
        self, pool: str, app: Application, listeners: Sequence[int], queue: Sequence[int]
    ) -> Engine:
        if pool.startswith(wire.SINGLETON):
            singleton = hooks.singletons[pool.removeprefix(wire.SINGLETON)]
            lock = os.path.join(discovery.make_home(), f"{self._cluster}.{pool}.lock")
            return FunctionEngine(singleton, lock, lease=pool if self._settings.cluster else None)
        if pool.startswith(wire.SERVICE):
            return TaskEngine(pool.removeprefix(wire.SERVICE), self._settings)
        if app.function:
            return FunctionEngine(app.function)
        return self._make_http_engine(app, listeners, queue)

    def _make_http_engine(
        self, app: Application, listeners: Sequence[int], queue: Sequence[int]
    ) -> HttpEngine:
        if self._gunicorn:
            built = self._gunicorn.build(app, self._settings, self._activity)
        else:
            built = app.build(self._settings)
        self._interface = interface_of(built, self._settings)
        setup = EngineSetup(
            app=built,
            settings=self._settings,
            listeners=listeners,
            activity=self._activity,
            on_release=self._moving.collect,
            queue=queue,
        )
        engine = self._moving.engine = engine_for(self._interface, self._settings)(setup)
        context.after_fork(partial(_close_listeners, engine))
        return engine

    def _take_signals(self) -> None:
        signals.take_over(self._terminate)

    def _direct(self) -> None:
        self._get_ready()
        self._follow_orders()

    def _on_served(self) -> None:
        self._watchdog.stop()

    def _finish(self) -> None:
        self._activity.publish()
        self._tell(wire.Finishing())
        super()._finish()

    def _get_ready(self) -> None:
        self._engine.call_for_app(cache.wait_for_listeners)
        if isinstance(self._engine, HttpEngine):
            prove_fit(self._engine)
            if limit := self._request_limit:
                self._engine.limit_requests(limit, lambda: self._tell(wire.LimitReached()))
        self._watchdog.start()
        sources = dict(own_modules().items() - self.preloaded.items())
        self._tell(wire.Ready(self._interface, self._holdings.at_startup(), sources))

    def _follow_orders(self) -> None:
        poller = native.poll()
        for fd in self.channel.fileno(), self._wake_event:
            poller.register(fd, select.POLLIN)
        next_tick = 0.0
        while True:
            poller.poll(max(next_tick - time.monotonic(), 0) * 1000)
            with suppress(BlockingIOError):
                os.eventfd_read(self._wake_event)
            try:
                if not self._orphaned:
                    self._read_orders()
                    self._moving.offer()
            except (EOFError, ConnectionError):
                poller.unregister(self.channel)
                self._orphaned = True
                self._moving.give_up()
                log.warning("the master is gone, so worker %d stops", os.getpid())
                self._obey(wire.Stop(self._settings.graceful_timeout), ())
            self._moving.take_back_overdue()
            if self._terminated:
                self._ask_for_successor("it was sent a signal to end")
            now = time.monotonic()
            if self._announcer:
                next_tick = min(next_tick, now + QUICK_TICK)
            if now >= next_tick:
                status = self._report_status(now)
                if self._announcer and self._is_done(status, now):
                    return
                next_tick = now + TICK

    def _read_orders(self) -> None:
        while self.channel.fill():
            while order := self.channel.take():
                self._obey(*order)

    def _obey(self, order: Message, fds: Sequence[int]) -> None:
        engine = self._engine
        match order:
            case wire.Accept():
                engine.accept()
            case wire.Park():
                engine.withdraw()
                self._tell(wire.Withdrawn())
            case wire.Drain(is_awaited):
                self._obey(wire.Park(), ())
                if is_awaited:
                    self._streams_end = time.monotonic() + STREAM_NOTICE
                if not self._announcer:
                    self._running_at_drain = engine.running()
                self._begin_drain(self._settings.graceful_timeout)
            case wire.Stop(grace):
                self._stopping = True
                engine.wind_down(fds)
                self._begin_drain(grace)
            case wire.DescribeWaiting():
                self._tell(wire.Waiting(describe_waiting(engine)))
            case wire.Shed(count) if isinstance(engine, HttpEngine):
                engine.shed(count)
            case wire.Offer() if isinstance(engine, HttpEngine):
                self._moving.adopt(order, fds)
            case wire.Taken():
                self._moving.finish_offer(order)

    def _report_status(self, now: float) -> wire.StatusReport:
        status = self._tick()
        if now > self._deadline and self._may_linger(now):
            status = msgspec.structs.replace(status, lingering=True)
        self._tell(msgspec.structs.replace(status, failures=self._activity.take_failures()))
        if self._holdings.has_let_go():
            self._tell(wire.Holding(self._holdings.names()))
        return status

    def _may_linger(self, now: float) -> bool:
        """After the grace period, stay only for /reload's caller or clients that cannot move."""
        engine = self._engine
        if self._stopping or self._streams_end < math.inf or not isinstance(engine, HttpEngine):
            return False
        if engine.control.waiting:
            self._deadline = now + TICK  # time to send its answer
            return True
        return (
            engine.tls is not None
            and now < self._deadline + self._settings.keep_alive
            and not self._running_at_drain & engine.running()
        )

    def _is_done(self, status: wire.StatusReport, now: float) -> bool:
        if now > self._deadline and not status.lingering:
            return True
        if self._moving or not self._is_announced():
            return False
        if now > self._streams_end and isinstance(self._engine, HttpEngine):
            self._engine.close_idle()
            running = self._activity.running()
            if all(each.is_stream for each in running) and status.connections <= len(running):
                return True
        return self._has_drained(status)

    def _ask_for_successor(self, reason: str) -> None:
        if not self._asked_for_successor:
            self._asked_for_successor = True
            self._tell(wire.NeedsRecycling(reason))

    def _tell(self, report: Message) -> None:
        with suppress(OSError):  # reading tells us soon enough that the master is gone
            self.channel.send(report)

    def _terminate(self) -> None:
        self._terminated = True
        self._wake()

    def _wake(self) -> None:
        os.eventfd_write(self._wake_event, 1)


def _close_listeners(engine: HttpEngine) -> None:
    """In a child that the app forks, which may outlast this worker."""
    close_all(listener.detach() for listener in engine.listeners if listener.fileno() >= 0)
