"""Decides which executor does which pieces of which job. No I/O, no clock.

Jobs wait here and not at the executors, so one that times out or is cancelled never starts. A free
executor takes the next job unless faster ones are expected to finish it first. An executor is a
local worker, or another host with all its workers, which splits what it gets again.
"""

import bisect
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from rollcluster.settings import MB
from rollcluster.tasks.faults import timed_out, unknown_task
from rollcluster.tasks.server.estimates import Estimates, Index
from rollcluster.wire.tasks import BUDGET, Fault, Part, Spec, Submit

MAX_QUEUED = 10_000
MAX_QUEUED_SIZE = 512 * MB
MAX_ATTEMPTS = 3
WORTH_WAITING = 0.002
REMEASURE_AFTER = 5.0
_MAX_BATCH_SIZE = 4 * MB
_LOOK_AHEAD = 64


class Job:
    def __init__(
        self, work: Submit, reply: Callable[[Part | Fault], None], host: str | None = None
    ) -> None:
        self.work = work
        self.service, _, self.task = work.task.partition(".")
        self.reply = reply
        self.host = host  # where it must run: "" for here, None for anywhere
        self.size = sum(map(len, work.pieces or ()))
        self.spans = [range(work.start, work.stop)]  # free for any executor; the last goes first
        self.shares: dict[Executor, range] = {}
        self.is_split = work.stop - work.start == 1
        self.unanswered = work.stop - work.start
        self.losses: dict[int, int] = {}  # by the piece that a lost batch began with
        self.is_over = False

    @property
    def unassigned(self) -> int:
        return sum(map(len, self.spans))

    def end(self, fault: Fault | None = None) -> None:
        was_over, self.is_over = self.is_over, True
        if fault and not was_over:
            self.reply(replace(fault, id=self.work.id))


@dataclass(eq=False, slots=True)
class Executor:
    name: str
    performance: Index  # of each of its workers
    tasks: Mapping[str, Spec]
    start: Callable[["Batch"], None]
    host: str = ""
    number: int = 0
    width: int = 1  # its number of workers
    is_open: bool = False
    batches: list["Batch"] = field(default_factory=list)
    last_started: float = 0

    @property
    def weight(self) -> float:
        return self.performance.value * self.width

    @property
    def room(self) -> int:
        """Its workers that are free. A batch takes one for each piece."""
        return self.width - sum(len(batch.span) for batch in self.batches)

    def rank(self) -> tuple[str, int]:
        return self.host, self.number

    def is_due_for_measuring(self, now: float) -> bool:
        """One that once looked slow would otherwise never get the chance to look better."""
        return now - self.last_started > REMEASURE_AFTER and not self.performance.enforced

    def suits(self, job: Job) -> bool:
        return self.is_open and job.task in self.tasks and job.host in (None, self.host)


@dataclass(eq=False, slots=True)
class Batch:
    """The pieces of a job that one executor has been given."""

    job: Job
    executor: Executor
    span: range
    began: float

    def work(self, id: int) -> Submit:
        whole, span = self.job.work, self.span
        pieces = whole.pieces and whole.pieces[span.start - whole.start : span.stop - whole.start]
        return Submit(id, whole.task, pieces, span.start, span.stop, whole.deadline, whole.as_json)


class Dispatcher:
    """One service's queue and executors. Call `pump` after any change."""

    def __init__(self) -> None:
        self.executors: list[Executor] = []
        self.queue: OrderedDict[Job, None] = OrderedDict()
        self.estimates = Estimates()
        self.resources: dict[str, Index] = {}
        self._queued_size = 0

    def add(self, executor: Executor) -> None:
        self.executors.append(executor)
        self.learn_tasks(executor.tasks)

    def learn_tasks(self, tasks: Mapping[str, Spec]) -> None:
        for name, spec in tasks.items():
            known = self.resources.get(name, Index())
            self.resources[name] = known.or_new(spec.resource, spec.enforce_resource)

    def submit(self, job: Job) -> None:
        if len(self.queue) >= MAX_QUEUED or self._queued_size + job.size > MAX_QUEUED_SIZE:
            text = f"{len(self.queue)} calls wait for {job.work.task}; call less, or add workers"
            self.end(job, Fault(0, "QueueFull", text))
        elif not self._refuse_if_unknown(job):
            self.enqueue(job)

    def enqueue(self, job: Job) -> None:
        if job not in self.queue:
            self.queue[job] = None
            self._queued_size += job.size

    def end(self, job: Job, fault: Fault | None = None) -> None:
        self._dequeue(job)
        job.end(fault)

    def finish(self, batch: Batch, parts: Sequence[Part], seconds: float) -> None:
        """A batch has ended well, with the first of its pieces done or all of them."""
        job, executor, done = batch.job, batch.executor, 0
        for part in parts:
            done += part.stop - part.start
            if not job.is_over:
                job.unanswered -= part.stop - part.start
                job.is_over, part.id = not job.unanswered, job.work.id
                job.reply(part)
        executor.batches.remove(batch)
        rounds = math.ceil(done / executor.width)
        self.estimates.learn(self.resources[job.task], executor.performance, seconds, rounds)
        if (rest := batch.span[done:]) and not job.is_over:
            if executor.is_open and executor.performance.enforced:  # so its share stays exact
                job.shares[executor] = range(rest.start, job.shares.get(executor, rest).stop)
            else:
                job.spans.append(rest)
            self.enqueue(job)

    def fail(self, batch: Batch, fault: Fault) -> None:
        job, executor = batch.job, batch.executor
        executor.batches.remove(batch)
        job.losses[batch.span.start] = losses = job.losses.get(batch.span.start, 0) + 1
        spec = executor.tasks.get(job.task, Spec())
        may_rerun = fault.kind == "WorkerLost" and spec.retry
        never_began = fault.kind == "ServiceStopped" and len(batch.span) == 1
        if (may_rerun or never_began) and losses < MAX_ATTEMPTS and not job.is_over:
            job.spans.append(batch.span)
            self.enqueue(job)
        else:
            self.end(job, fault)

    def close(self, executor: Executor) -> None:
        executor.is_open = False
        for job in self.queue:
            if share := job.shares.pop(executor, None):
                job.spans.append(share)

    def lose(self, executor: Executor) -> None:
        self.close(executor)
        self.executors.remove(executor)
        for batch in list(executor.batches):
            text = (
                f"{executor.name} went away during {batch.job.work.task}; see the log, "
                "and mark the task retry=True if it is safe to run twice"
            )
            self.fail(batch, Fault(0, "WorkerLost", text))

    def sweep(self, now: float) -> None:
        for job in list(self.queue):
            if now >= job.work.deadline:
                self.end(job, timed_out(job.work))
            else:
                self._refuse_if_unknown(job)
        performances = {id(e.performance): e.performance for e in self.executors}
        self.estimates.recentre(self.resources.values(), performances.values())

    def pump(self, now: float) -> bool:
        """Start what should start, and say whether a free executor was held back."""
        held_back = False
        passed: list[Executor] = []
        while self.queue and (executor := self._best_free_executor(now, passed)):
            job = self._next_job(executor, now)
            if job and (executor in job.shares or not self._faster_will_do(executor, job, now)):
                self._start(executor, job, now)
            else:
                passed.append(executor)
                held_back = held_back or job is not None
        return held_back

    def _best_free_executor(self, now: float, passed: Sequence[Executor]) -> Executor | None:
        best = None
        for executor in self.executors:
            if executor.is_open and executor.room > 0 and executor not in passed:
                if executor.is_due_for_measuring(now):
                    return executor
                if best is None or executor.performance.value > best.performance.value:
                    best = executor
        return best

    def _next_job(self, executor: Executor, now: float) -> Job | None:
        expired, found = [], None
        for job in self.queue:
            if now >= job.work.deadline:
                expired.append(job)
            elif executor.suits(job):
                if not job.is_split:
                    self._split(job)
                if job.spans or executor in job.shares:
                    found = job
                    break
        for job in expired:
            self.end(job, timed_out(job.work))
        return found

    def _split(self, job: Job) -> None:
        """Enforced indices fix each executor's share. Estimates are followed batch by batch."""
        job.is_split = True
        executors = sorted((e for e in self.executors if e.suits(job)), key=Executor.rank)
        if all(executor.performance.enforced for executor in executors):
            whole = job.spans.pop()
            weights = list(itertools.accumulate(executor.weight for executor in executors))
            cuts = [0, *(round(len(whole) * weight / weights[-1]) for weight in weights[:-1])]
            shares = (whole[start:stop] for start, stop in itertools.pairwise([*cuts, len(whole)]))
            job.shares = {e: share for e, share in zip(executors, shares, strict=True) if share}

    def _faster_will_do(self, executor: Executor, job: Job, now: float) -> bool:
        """Whether faster executors would finish all that waits before this one finished a piece."""
        speed, cost = executor.performance.value, self._cost(job)
        if cost / speed < WORTH_WAITING or not self.resources[job.task].measured:
            return False
        if executor.is_due_for_measuring(now):
            return False
        faster = (e for e in self.executors if e.performance.value > speed and e.suits(job))
        if not (waits := {other: self._wait_for(other, now) for other in faster}):
            return False
        ahead = itertools.islice(self.queue, _LOOK_AHEAD)
        backlog = sum(self._cost(other) * other.unassigned for other in ahead)
        backlog += sum(wait * other.weight for other, wait in waits.items())
        first_done = min(wait + cost / other.performance.value for other, wait in waits.items())
        all_done = backlog / sum(other.weight for other in waits)
        return max(first_done, all_done) + WORTH_WAITING < cost / speed

    def _start(self, executor: Executor, job: Job, now: float) -> None:
        is_share = executor in job.shares
        source = job.shares.pop(executor) if is_share else job.spans.pop()
        count = 1 if len(source) == 1 else self._batch_length(executor, job, source, is_share)
        if rest := source[count:]:
            if is_share:
                job.shares[executor] = rest
            else:
                job.spans.append(rest)
        if job.spans or job.shares:
            self.queue.move_to_end(job)  # so that a long map does not starve calls
        else:
            self._dequeue(job)
        batch = Batch(job, executor, source[:count], now)
        executor.start(batch)
        executor.batches.append(batch)
        executor.last_started = now

    def _batch_length(self, executor: Executor, job: Job, source: range, is_share: bool) -> int:
        pieces = job.work.pieces
        takes_segments = executor.tasks[job.task].segment and pieces is None
        count: float = len(source)
        if not is_share:
            # Batches shrink towards the end, so that all executors finish together.
            fraction = executor.weight / sum(e.weight for e in self.executors if e.suits(job))
            left = len(source) + job.unassigned
            least = (job.work.stop - job.work.start) / 32 if takes_segments else 0
            count = max(left, least) * fraction / 4
        if not takes_segments and not (is_share and executor.host):
            measured = self.resources[job.task].measured
            count = min(count, BUDGET * executor.weight / self._cost(job) if measured else 0)
        count = max(math.ceil(count), executor.room)
        if pieces is None:
            return count
        first = source.start - job.work.start
        sizes = list(itertools.accumulate(map(len, pieces[first : first + count])))
        return max(1, bisect.bisect(sizes, _MAX_BATCH_SIZE))

    def _cost(self, job: Job) -> float:
        resource = self.resources.get(job.task)
        return self.estimates.unit * resource.value if resource else 0

    def _wait_for(self, executor: Executor, now: float) -> float:
        """Until it has room. A batch that is overdue is expected to take as much longer again."""

        def wait(batch: Batch) -> float:
            rounds = math.ceil(len(batch.span) / executor.width)
            seconds = self._cost(batch.job) * rounds / executor.performance.value
            return abs(batch.began + seconds - now)

        return 0 if executor.room > 0 else min(map(wait, executor.batches))

    def _refuse_if_unknown(self, job: Job) -> bool:
        if self.executors and not any(job.task in each.tasks for each in self.executors):
            self.end(job, unknown_task(job.work, self.executors[-1].tasks))
        return job.is_over

    def _dequeue(self, job: Job) -> None:
        if job in self.queue:
            del self.queue[job]
            self._queued_size -= job.size
