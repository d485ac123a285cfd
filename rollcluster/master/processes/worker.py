"""The master's handle on one worker process, from its fork to its exit."""

import asyncio
import math
import os
import random
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from rollcluster.common.activity import Activity, read_activity, read_timings
from rollcluster.common.background import spawn
from rollcluster.common.descriptors import memory_file
from rollcluster.common.process import DUMP_SIGNAL, STACK_SIGNAL, TIMEOUT_SIGNAL
from rollcluster.master.processes.adoption import RunningWorker
from rollcluster.master.processes.children import describe_exit
from rollcluster.master.processes.failures import failure_of
from rollcluster.master.processes.release import Release
from rollcluster.master.processes.usage import Usage
from rollcluster.master.rollout.slots import Verb, WorkerState
from rollcluster.master.statistics import Histograms
from rollcluster.wire import messages as wire
from rollcluster.wire.base import Message
from rollcluster.wire.messages import Failure
from rollcluster.wire.peer import Peer
from rollcluster.wire.template import Imported, KeptModules, from_worker

_EXIT_WAIT = 1.0
_GIVE_UP_AFTER = 3.0  # from a kill; a process in uninterruptible sleep takes longer
_DUMP_WAIT = 1.0
_DUMP_POLL = 0.02
_MAX_STACKS = 256 * 1024


class WorkerProcess:
    """Moments are on the monotonic clock. Those that have not come are infinite."""

    def __init__(
        self,
        state: WorkerState,
        release: Release,
        on_message: Callable[["WorkerProcess", Message, Sequence[int]], None],
    ) -> None:
        self.state = state
        self.release = release
        self.pid: int | None = None
        self.age = 0  # its number, for gunicorn's hooks
        self.failure: Failure | None = None
        self.code: int | None = None
        self.report = wire.StatusReport()
        self.usage: Usage | None = None
        self.created = time.monotonic()
        self.forked = math.inf
        self.began = math.inf  # of its import, and then of its startup
        self.start_seconds = 0.0  # its import and its startup together
        self.kept: KeptModules = {}  # what it imports from memory
        self.request_limit = 0
        self.heard = math.inf  # its last report since it became ready
        self.parked = math.inf
        self.interrupted = -math.inf
        self.grace_ends = math.inf
        self.is_finishing = False
        self.is_gone = False
        self._loop = asyncio.get_running_loop()
        self.imported: asyncio.Future[Imported | Failure] = self._loop.create_future()
        self.ended: asyncio.Future[Failure] = self._loop.create_future()  # its result says why
        self._on_message = on_message
        self._peer: Peer | None = None
        self._files = ExitStack()
        self._crash_file: int | None = None
        self._activity_file: int | None = None
        self._last_histograms = Histograms()
        self._forking: asyncio.Task[None] | None = None
        self._offers: deque[asyncio.Future[list[bool]]] = deque()
        self._dumping = asyncio.Lock()
        self._waiting: asyncio.Future[str] | None = None  # for the stacks of its greenlets

    def __str__(self) -> str:
        return f"{self.pid or '-'} ({self.state.slot}, generation {self.state.generation})"

    @property
    def is_web(self) -> bool:
        return self.state.slot.pool == wire.WEB

    @property
    def serves_http(self) -> bool:
        return self.is_web and self.release.launch.serves_http

    @property
    def is_idle_spare(self) -> bool:
        """Whether it has imported the app, and waits for a slot."""
        return self.imported.done() and self.state.slot.pool == wire.IMPORTING

    @property
    def is_service(self) -> bool:
        return self.state.slot.pool.startswith(wire.SERVICE)

    # Its life

    def fork(self, age: int) -> None:
        """It can be given orders at once. If this fails, it ends, and `ended` says why."""
        self.age = age
        try:
            self._crash_file = self._own(memory_file("rollcluster-stacks"))
            ours, theirs = socket.socketpair()
        except OSError as error:
            self.failure = failure_of(error)
            self.exited(None)
        else:
            self._connect(ours)
            self._forking = spawn(self._ask_for_fork([theirs.fileno(), self._crash_file]))
            self._forking.add_done_callback(lambda _: theirs.close())

    def assign(self, fds: Sequence[int]) -> None:
        """Tell it the slot that its state has. It reads this once its import has ended."""
        if self.is_gone:
            return
        settings = self.release.settings
        if self.serves_http and settings.max_requests:
            jitter = random.randint(0, settings.max_requests_jitter)
            self.request_limit = settings.max_requests + jitter
        if self.imported.done():
            self.began = time.monotonic()
        try:
            self._activity_file = self._own(memory_file("rollcluster-activity"))
            order = wire.Assign(*self.state.slot, self.request_limit)
            self.send(order, [self._activity_file, *fds])
        except OSError as error:
            self.failure = self.failure or failure_of(error)
            self.kill(self.failure.reason)

    def adopt(self, running: RunningWorker) -> None:
        """In place of `fork`, for one that the last master started."""
        self.pid, self.forked, self.report = running.pid, running.forked, running.report
        self.grace_ends, self.is_finishing = running.grace_ends, running.is_finishing
        self.start_seconds, self.request_limit = running.start_seconds, running.request_limit
        self.heard = time.monotonic()
        self.usage = Usage(running.pid)
        self._crash_file = self._own(running.crash_file)
        self._activity_file = self._own(running.activity_file)
        self._connect(socket.socket(fileno=running.channel))

    def exited(self, code: int | None) -> None:
        """Hear its last words, and release what it held."""
        if self.is_gone:
            return
        self.is_gone, self.code = True, code
        with self._files:
            self.read_all()
            stacks, self._last_histograms = self._read_stacks(), self.histograms()
            self._crash_file = self._activity_file = None
        while self._offers:
            self._offers.popleft().set_result([])
        who = "the import" if self.state.slot.pool == wire.IMPORTING else f"worker {self}"
        failure = self.failure or Failure(f"{who} {describe_exit(code)}")
        self.ended.set_result(replace(failure, traceback=failure.traceback or stacks))
        if not self.imported.done():
            self.imported.set_result(self.ended.result())

    def kill(self, reason: str, *, with_stacks: bool = False) -> None:
        self.failure = self.failure or Failure(reason)
        if self._forking:
            self._forking.cancel()
        if with_stacks:
            self.send_signal(STACK_SIGNAL)
            self._loop.call_later(_EXIT_WAIT, self.send_signal, signal.SIGKILL)
        else:
            self.send_signal(signal.SIGKILL)
        self._loop.call_later(_GIVE_UP_AFTER if self.pid else _EXIT_WAIT, self._give_up)

    def interrupt(self) -> None:
        self.interrupted = time.monotonic()
        self.send_signal(TIMEOUT_SIGNAL)

    @property
    def can_be_handed_over(self) -> bool:
        is_at_work = self.heard < math.inf and not (self.failure or self.is_gone or self._offers)
        peer = self._peer
        return is_at_work and peer is not None and not peer.closed and peer.is_between_messages

    def hand_over(self) -> RunningWorker:
        assert self.pid and self._peer and self._crash_file and self._activity_file  # noqa: PT018
        return RunningWorker(
            state=self.state,
            pid=self.pid,
            channel=self._peer.channel.fileno(),
            crash_file=self._crash_file,
            activity_file=self._activity_file,
            forked=self.forked,
            start_seconds=self.start_seconds,
            request_limit=self.request_limit,
            grace_ends=self.grace_ends,
            report=self.report,
            is_finishing=self.is_finishing,
        )

    # Orders

    def obey(self, verb: Verb) -> None:
        match verb:
            case "accept":
                self.parked = math.inf
                self.send(wire.Accept())
            case "park":
                self.parked = time.monotonic()
                self.send(wire.Park())
            case "drain":
                self.grace_ends = time.monotonic() + self.release.settings.graceful_timeout
                self.send(wire.Drain(self.state.is_awaited))
            case "kill":
                self.kill("it was not wanted any more")

    def stop(self, deadline: float, fds: Sequence[int] = ()) -> None:
        if self.heard == math.inf and not self.is_idle_spare:
            self.kill("the cluster is stopping")
            return
        self.grace_ends = min(self.grace_ends, deadline)
        order = wire.Stop(max(self.grace_ends - time.monotonic(), 0))
        try:
            self.send(order, fds)
        except OSError:
            self.send(order)

    def dismiss(self) -> None:
        """For a spare. It may finish its import, which a kill could leave half done."""
        self.grace_ends = time.monotonic() + self.release.settings.graceful_timeout
        self.send(wire.Stop(0))

    def offer(self, connections: list[wire.IdleConnection]) -> asyncio.Future[list[bool]]:
        """The answer comes at the latest with its end. Until then it may still take them."""
        answer: asyncio.Future[list[bool]] = self._loop.create_future()
        try:
            self.send(wire.Offer(connections), [each.fd for each in connections])
        except OSError:
            answer.set_result([])
        else:
            self._offers.append(answer)
        return answer

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        if self._peer:
            self._peer.send(message, fds)

    def send_signal(self, number: int) -> None:
        if self.pid and not self.is_gone:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    # What it is doing

    def read_all(self) -> None:
        while self._peer and self._peer.read():
            pass

    def activity(self) -> Activity:
        return Activity() if self._activity_file is None else read_activity(self._activity_file)

    def histograms(self) -> Histograms:
        if self._activity_file is None:
            return self._last_histograms
        return Histograms(*read_timings(self._activity_file))

    async def dump_stacks(self) -> str | None:
        """A signal handler in C writes them, so it works even if the interpreter is stuck."""
        async with self._dumping:
            self._erase_stacks()
            self.send_signal(DUMP_SIGNAL)
            stacks, deadline = "", time.monotonic() + _DUMP_WAIT
            while time.monotonic() < deadline:
                await asyncio.sleep(_DUMP_POLL)
                before, stacks = stacks, self._read_stacks()
                if stacks and stacks == before:
                    break
            self._erase_stacks()  # or they would pass for those of a later crash
            may_have_greenlets = self.is_web and self.release.interface == "wsgi"
            if stacks and may_have_greenlets and self.heard < math.inf:
                self._waiting = self._loop.create_future()
                self.send(wire.DescribeWaiting())
                with suppress(TimeoutError):
                    stacks += "\n\n" + await asyncio.wait_for(self._waiting, _DUMP_WAIT)
            return stacks.strip() or None

    async def _ask_for_fork(self, fds: list[int]) -> None:
        """If no process gets the other end of its channel, `_hang_up` follows."""
        try:
            self.kept = await self.release.fork(self.age, fds)
            self.forked = self.began = time.monotonic()
        except Exception as error:
            self.failure = self.failure or failure_of(error)

    def _own(self, fd: int) -> int:
        self._files.callback(os.close, fd)
        return fd

    def _connect(self, sock: socket.socket) -> None:
        self._peer = Peer(sock, from_worker, self._hear, self._hang_up)
        self._files.callback(self._peer.close)

    def _read_stacks(self) -> str:
        if self._crash_file is None:
            return ""
        return os.pread(self._crash_file, _MAX_STACKS, 0).decode(errors="replace").strip()

    def _erase_stacks(self) -> None:
        if self._crash_file is not None and not self.failure and not self.is_gone:
            os.ftruncate(self._crash_file, 0)
            os.lseek(self._crash_file, 0, os.SEEK_SET)  # the worker shares this position

    def _hear(self, message: Message, fds: Sequence[int]) -> None:
        match message:
            case wire.Started(pid):
                self.pid, self.usage = pid, Usage(pid)
                if self.failure:
                    self.send_signal(signal.SIGKILL)
            case wire.Ready() if self.failure or self.is_gone:
                return
            case Imported():
                self.start_seconds, self.began = time.monotonic() - self.began, time.monotonic()
                self.imported.set_result(message)
            case wire.Ready(interface):
                self.heard = time.monotonic()
                self.start_seconds += self.heard - self.began
                self.release.note_start(self.start_seconds, interface)
            case Failure():
                self.failure = self.failure or message
                self._loop.call_later(_GIVE_UP_AFTER, self._give_up)
            case wire.StatusReport():
                self.report, self.heard = message, time.monotonic()
                if message.lingering:
                    self.grace_ends = self.heard
            case wire.Finishing():
                self.is_finishing = True
            case wire.Waiting(stacks):
                if self._waiting and not self._waiting.done():
                    self._waiting.set_result(stacks)
            case wire.Taken(taken):
                self._offers.popleft().set_result(taken)
        self._on_message(self, message, fds)

    def _hang_up(self) -> None:
        """Its exit should follow. If not, it has lost its channel."""
        if self.pid is None:  # the fork has failed
            self._loop.call_soon(self.exited, None)
        elif not (self.is_finishing or self.grace_ends < math.inf):  # those have their deadline
            self._loop.call_later(_GIVE_UP_AFTER, self._give_up)

    def _give_up(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.exited(None)
