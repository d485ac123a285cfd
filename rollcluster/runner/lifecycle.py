"""A worker's life. The main thread runs the engine; a second thread takes the master's orders."""

import logging
import math
import os
import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

from rollcluster import hooks
from rollcluster.app import steering
from rollcluster.app.context import context
from rollcluster.app.loader import Application, interface_of
from rollcluster.cache.client import lifecycle as cache
from rollcluster.common import discovery, native, process
from rollcluster.common.activity import ActivityWriter
from rollcluster.engines import engine_for
from rollcluster.engines.base import Engine, EngineSetup, HttpEngine
from rollcluster.logs import handler as logs
from rollcluster.runner import ending, signals
from rollcluster.runner.exclusive import Holdings
from rollcluster.runner.factory import AppBuilder
from rollcluster.runner.function import FunctionEngine
from rollcluster.runner.hangs import Watchdog, describe_waiting
from rollcluster.runner.health import prove_fit
from rollcluster.runner.moving import MovingConnections
from rollcluster.runner.outbox import BufferedChannel
from rollcluster.runner.sources import OwnModules
from rollcluster.runner.tasks import TaskEngine
from rollcluster.settings import Settings
from rollcluster.wire import messages as wire
from rollcluster.wire.base import Message
from rollcluster.wire.channel import close_all

log = logging.getLogger("rollcluster")

TICK = 0.25
QUIET_TICK = 0.5  # when nothing has changed
QUICK_TICK = 0.02
STREAM_NOTICE = 1.0  # for streams and idle clients, when a successor waits for this worker's exit
UNWIND_WAIT = 1.0


@dataclass(frozen=True, kw_only=True)
class WorkerSetup:
    """What a process has once it has imported the app and been given a slot."""

    cluster: str
    app: Application
    settings: Settings
    channel: BufferedChannel
    activity_file: int
    queue: Sequence[int]
    listeners: Sequence[int]
    request_limit: int
    holdings: Holdings
    modules: OwnModules
    on_abort: Callable[[], None]  # runs in a request that has passed `timeout`
    # Takes the app and a count of its requests, and returns the app to serve.
    on_built: Callable[[Any, Callable[[], int]], Any] | None = None


def run_worker(setup: WorkerSetup) -> NoReturn:
    if context.pool == wire.BEFORE_RELEASE:
        signals.give_back()
        hooks.releasing.run()
        ending.leave(0, time.monotonic() + setup.settings.graceful_timeout)
    Lifecycle(setup).run()


class Lifecycle:
    engine: Engine
    _watchdog: Watchdog

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._channel = channel = setup.channel
        self._activity = ActivityWriter(setup.activity_file)
        self._settings = setup.settings
        self._wake_event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._moving = MovingConnections(channel, self._wake)
        self._interface: wire.Interface | None = None
        self._holds: tuple[str, ...] = ()
        self._orphaned = False
        self._terminated = False
        self._asked_for_successor = False
        self._stopping = False
        self._deadline = math.inf  # the end of the grace period
        self._streams_end = math.inf
        self._announcer: native.Thread | None = None
        self._running_at_drain: set[object] = set()
        self._failure: BaseException | None = None  # on the second thread
        self._is_cut = False
        self._has_served = False
        self._serving = native.Lock()  # held until the main thread is back from the engine
        self._leaving = native.Lock()

    def run(self) -> NoReturn:
        context.after_fork(self._disown)
        cache.enter_worker()
        self.engine = self._make_engine()
        self.engine.start()
        context.has_started = True
        logs.route(self._settings)
        signals.take_over(self._terminate)
        signal.signal(process.INTERRUPT_SIGNAL, self._cut)
        cache.start_listeners(self.engine.loop)
        self._watchdog = Watchdog(
            self.engine,
            self._activity,
            self._settings.timeout,
            self._ask_for_successor,
            self._setup.on_abort,
        )
        self._serving.acquire()
        attendant = native.Thread(self._attend)
        try:
            self.engine.serve()
        except SystemExit:
            if not self._is_cut:
                raise
        finally:
            self._has_served = True
            self._serving.release()
            self._watchdog.stop()
        self._shut_down()
        attendant.join()  # a thread that holds on to the app would keep Python from finalizing it
        ending.leave(0, self._deadline)

    def _make_engine(self) -> Engine:
        cluster, app, pool = self._setup.cluster, self._setup.app, context.pool or ""
        if pool.startswith(wire.SINGLETON):
            lock = os.path.join(discovery.make_home(), f"{cluster}.{pool}.lock")
            return FunctionEngine(
                hooks.singletons[pool.removeprefix(wire.SINGLETON)],
                lock,
                pool if self._settings.cluster else None,
            )
        if pool.startswith(wire.SERVICE):
            return TaskEngine(pool.removeprefix(wire.SERVICE), self._settings)
        if app.function:
            return FunctionEngine(app.function)
        builder = AppBuilder(app, self._settings)
        built, activity = builder.build(), self._activity
        if on_built := self._setup.on_built:
            built = on_built(built, lambda: activity.requests + len(activity.running()))
        self._interface = interface_of(built, self._settings)
        setup = EngineSetup(
            app=built,
            settings=self._settings,
            listeners=self._setup.listeners,
            activity=self._activity,
            on_release=self._moving.collect,
            loop=builder.loop,
            queue=self._setup.queue,
        )
        return engine_for(self._interface, self._settings)(setup)

    def _attend(self) -> None:
        try:
            self._get_ready()
            self._follow_orders()
        except BaseException as error:
            self._failure = error
            self._deadline = time.monotonic()
        if not self.engine.stop():
            self._is_cut = True
            ending.interrupt_main_thread()
            if not self._serving.acquire(timeout=UNWIND_WAIT):
                self._shut_down_here()

    def _get_ready(self) -> None:
        self.engine.call_for_app(cache.wait_for_listeners)
        if isinstance(self.engine, HttpEngine):
            prove_fit(self.engine)
            if limit := self._setup.request_limit:
                self.engine.limit_requests(limit, lambda: self._tell(wire.LimitReached()))
        self._watchdog.start()
        self._holds = self._setup.holdings.at_startup()
        self._tell(wire.Ready(self._interface, self._holds, self._setup.modules.loaded()))

    def _follow_orders(self) -> None:
        poller = native.poll()
        for fd in self._channel.fileno(), self._wake_event:
            poller.register(fd, select.POLLIN)
        next_tick, last = 0.0, wire.StatusReport()
        while True:
            poller.poll(max(next_tick - time.monotonic(), 0) * 1000)
            with suppress(BlockingIOError):
                os.eventfd_read(self._wake_event)
            try:
                if not self._orphaned:
                    self._read_orders()
                    self._moving.offer()
            except (EOFError, ConnectionError):
                poller.unregister(self._channel)
                self._orphaned = True
                log.warning("the master is gone, so worker %d stops", os.getpid())
                self._obey(wire.Stop(self._settings.graceful_timeout), ())
            if isinstance(self.engine, HttpEngine):
                if self._orphaned:
                    self._moving.give_up(self.engine)
                self._moving.take_back_overdue(self.engine)
            if self._terminated:
                self._ask_for_successor("it was sent a signal to end")
            now = time.monotonic()
            if self._announcer:
                next_tick = min(next_tick, now + QUICK_TICK)
            if now >= next_tick:
                status = self._tick(now)
                if self._announcer and self._is_done(status, now):
                    return
                next_tick, last = now + (QUIET_TICK if status == last else TICK), status

    def _read_orders(self) -> None:
        while self._channel.fill():
            while self._channel.inbox:
                self._obey(*self._channel.pop())

    def _obey(self, order: Message, fds: Sequence[int]) -> None:
        engine = self.engine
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
                self._moving.adopt(order, fds, engine)
            case wire.Taken() if isinstance(engine, HttpEngine):
                self._moving.finish_offer(order, engine)

    def _begin_drain(self, grace: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + grace)
        if not self._announcer:
            context.is_draining = True
            self._running_at_drain = self.engine.running()
            self._announcer = native.Thread(self.engine.announce_drain)

    def _tick(self, now: float) -> wire.StatusReport:
        status = self.engine.tick()
        self._activity.publish()
        if now > self._deadline and self._may_linger(now):
            status = msgspec.structs.replace(status, lingering=True)
        self._tell(msgspec.structs.replace(status, failures=self._activity.take_failures()))
        if self._holds and (holds := self._setup.holdings.still_held()) != self._holds:
            self._holds = holds
            self._tell(wire.Holding(holds))
        return status

    def _may_linger(self, now: float) -> bool:
        """After the grace period, stay only for /reload's caller or clients that cannot move."""
        if self._stopping or self._streams_end < math.inf:
            return False
        if steering.waiting:
            self._deadline = now + TICK  # time to send its answer
            return True
        return (
            isinstance(self.engine, HttpEngine)
            and self.engine.tls is not None
            and now < self._deadline + self._settings.keep_alive
            and not self._running_at_drain & self.engine.running()
        )

    def _is_done(self, status: wire.StatusReport, now: float) -> bool:
        if now > self._deadline and not status.lingering:
            return True
        if self._moving or (self._announcer and self._announcer.is_alive()):
            return False
        if now > self._streams_end and isinstance(self.engine, HttpEngine):
            self.engine.close_idle()
            running = self._activity.running()
            if all(each.is_stream for each in running) and status.connections <= len(running):
                return True
        return not status.connections and not self.engine.running()

    def _ask_for_successor(self, reason: str) -> None:
        if not self._asked_for_successor:
            self._asked_for_successor = True
            self._tell(wire.NeedsRecycling(reason))

    def _tell(self, report: Message) -> None:
        with suppress(OSError):  # reading tells us soon enough that the master is gone
            self._channel.send(report)

    def _terminate(self) -> None:
        self._terminated = True
        self._wake()

    def _wake(self) -> None:
        os.eventfd_write(self._wake_event, 1)

    def _cut(self, *_: object) -> None:
        """End the work that has the main thread at the end of the grace period."""
        if self._is_cut and not self._has_served:
            raise SystemExit

    def _shut_down(self) -> None:
        self._leaving.acquire()  # for good: both threads may get here
        if self._failure:
            raise self._failure
        self._activity.publish()
        self._tell(wire.Finishing())
        self.engine.signal_app(signals.run_apps_sigterm_handler)
        self.engine.finish()
        self.engine.end_leftovers(self._deadline)

    def _shut_down_here(self) -> NoReturn:
        """The main thread is stuck past its deadline."""
        try:
            self._shut_down()
        except BaseException as error:
            ending.abort(self._channel, process.report_failure(self._channel, error))
        ending.abort(self._channel, 0)

    def _disown(self) -> None:
        """In a child that the app forks: keep nothing that would outlast this worker."""
        self._channel.close()
        if isinstance(engine := getattr(self, "engine", None), HttpEngine):
            close_all(listener.detach() for listener in engine.listeners if listener.fileno() >= 0)
