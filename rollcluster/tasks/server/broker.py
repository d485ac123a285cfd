"""The master's side of task services: joins callers and workers to each service's dispatcher."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollcluster.common.background import wait_until
from rollcluster.common.hashring import owner
from rollcluster.config.fields import suggest
from rollcluster.control.model import IndexStatus, ServiceState, ServiceStatus
from rollcluster.settings import Service
from rollcluster.tasks.server.dispatch import Batch, Dispatcher, Executor, Job
from rollcluster.tasks.server.estimates import Index
from rollcluster.tasks.server.running import (
    RunningBatch,
    RunningJob,
    RunningServiceWorker,
    RunningTasks,
)
from rollcluster.wire import tasks as wire
from rollcluster.wire.base import Message
from rollcluster.wire.fleet import Node
from rollcluster.wire.peer import Peer

_RECONSIDER_AFTER = 0.005
_BRIEF = 0.25  # a call that is younger is expected to end soon
_HOST_RETURNS_WITHIN = 10.0  # from its restart

Declared = Mapping[str, tuple[Service, int]]  # with the number of workers that each should have


class TaskCaller:
    """A process's connection, or another host. It makes any number of calls."""

    def __init__(
        self, broker: "Broker", send: Callable[[Message], None], host: str | None = None
    ) -> None:
        self.jobs: dict[int, Job] = {}
        self._broker = broker
        self._send = send
        self._host = host  # where its calls must run

    def new_job(self, work: wire.Submit) -> Job:
        self.jobs[work.id] = Job(work, self._reply, self._host)
        return self.jobs[work.id]

    def hear(self, message: Message, _fds: Sequence[int] = ()) -> None:
        if isinstance(message, wire.Submit):
            self._broker.submit(self.new_job(message))
        elif isinstance(message, wire.Describe):
            self._send(self._broker.codec_of(message.service))
        elif isinstance(message, wire.Cancel) and message.id in self.jobs:
            self._broker.cancel(self.jobs.pop(message.id))

    def hang_up(self) -> None:
        for job in self.jobs.values():
            self._broker.cancel(job)

    def _reply(self, answer: wire.Part | wire.Fault) -> None:
        self._send(answer)
        if (job := self.jobs.get(answer.id)) and job.is_over:
            del self.jobs[answer.id]


class Broker:
    def __init__(
        self, declared: Callable[[], Declared], nodes: Callable[[], Sequence[Node]]
    ) -> None:
        self.declared = declared
        self.dispatchers: defaultdict[str, Dispatcher] = defaultdict(Dispatcher)
        self.remote_codecs: dict[str, wire.Described] = {}
        self.is_leaving = False  # for a restart: no call is to go between hosts
        self._callers: dict[Peer, TaskCaller] = {}
        self._workers: dict[Executor, tuple[Peer, wire.Serve, int]] = {}
        self._patient_until = 0.0
        self._nodes = nodes  # this host's own first
        self._watchers: list[Callable[[], None]] = []
        self._reconsidering: set[Dispatcher] = set()
        self._loop = asyncio.get_running_loop()

    @property
    def handlers(self) -> dict[type[Message], Callable[[Peer, Any, int], Any]]:
        """For the first message of a connection."""
        return {
            wire.Describe: self._attend_caller,
            wire.Submit: self._attend_caller,
            wire.Serve: self._attend_worker,
        }

    def watch(self, callback: Callable[[], None]) -> None:
        """Call this whenever a service worker here comes or goes, or `is_leaving` changes."""
        self._watchers.append(callback)

    def set_remote_codecs(self, codecs: Mapping[str, wire.Described]) -> None:
        """The services that other hosts declare."""
        self.remote_codecs = (self.remote_codecs if self._is_patient else {}) | dict(codecs)

    def expect_a_restart(self) -> None:
        """Of this host or another. For a while, calls for a host that is missing wait for it."""
        self._patient_until = time.monotonic() + _HOST_RETURNS_WITHIN

    @property
    def _is_patient(self) -> bool:
        return self.is_leaving or time.monotonic() < self._patient_until

    def submit(self, job: Job) -> None:
        if refusal := self._refusal(job.service, job.host):
            job.end(refusal)
            return
        if job.work.key is not None:
            job.host = self._host_for(job.work.key, job.service)
        dispatcher = self.dispatchers[job.service]
        dispatcher.submit(job)
        self.pump(dispatcher)

    def cancel(self, job: Job) -> None:
        if not job.is_over:
            self.dispatchers[job.service].end(job)

    def pump(self, dispatcher: Dispatcher) -> None:
        if dispatcher.pump(time.monotonic()) and dispatcher not in self._reconsidering:
            self._reconsidering.add(dispatcher)  # the faster executor may turn out late
            self._loop.call_later(_RECONSIDER_AFTER, self._reconsider, dispatcher)

    def _reconsider(self, dispatcher: Dispatcher) -> None:
        self._reconsidering.remove(dispatcher)
        self.pump(dispatcher)

    def tick(self) -> None:
        for name, dispatcher in self.dispatchers.items():
            dispatcher.sweep(time.monotonic())
            for host in {job.host for job in dispatcher.queue}:
                if refusal := self._refusal(name, host):
                    for job in [job for job in dispatcher.queue if job.host == host]:
                        dispatcher.end(job, refusal)

    async def finish_outside_calls(self, timeout: float) -> None:
        """Those of the control API and between hosts, which cannot go on in another master."""

        def only_brief_ones_run() -> bool:
            _, running = self._outside_work()
            return all(time.monotonic() - batch.began < _BRIEF for batch in running)

        await wait_until(only_brief_ones_run, timeout)  # meanwhile no other call is held up
        self.is_leaving = True
        self._tell_watchers()
        if len(self._nodes()) > 2 and self.declared():
            await asyncio.sleep(_BRIEF)  # for calls that other hosts have sent already
        await wait_until(lambda: not any(self._outside_work()), timeout)

    def resume(self) -> None:
        self.is_leaving = False
        self._tell_watchers()

    def hand_over(self) -> RunningTasks:
        """This changes nothing."""
        callers = list(self._callers.values())
        owners = {job: index for index, each in enumerate(callers) for job in each.jobs.values()}
        waiting = [job for dispatcher in self.dispatchers.values() for job in dispatcher.queue]
        running = [batch.job for executor in self._workers for batch in executor.batches]
        jobs = {job: index for index, job in enumerate(dict.fromkeys([*waiting, *running]))}
        workers = []
        for executor, (peer, serve, pid) in self._workers.items():
            batches = (RunningBatch(jobs[b.job], _ends(b.span), b.began) for b in executor.batches)
            workers.append(
                RunningServiceWorker(
                    peer=peer.hand_over(),
                    pid=pid,
                    serve=serve,
                    is_open=executor.is_open,
                    batch=next(batches, None),
                )
            )
        return RunningTasks(
            callers=tuple(peer.hand_over() for peer in self._callers),
            workers=tuple(workers),
            jobs=tuple(
                RunningJob(
                    work=job.work,
                    caller=owners.get(job),
                    host=job.host,
                    unstarted=[_ends(span) for span in (*job.spans, *job.shares.values())],
                    unanswered=job.unanswered,
                )
                for job in jobs
            ),
            remote_codecs=tuple(self.remote_codecs.items()),
        )

    def adopt(self, running: RunningTasks) -> None:
        if running.remote_codecs:
            self.remote_codecs = dict(running.remote_codecs)
            self.expect_a_restart()
        callers = [self._add_caller(Peer.adopt(each, wire.from_caller)) for each in running.callers]
        jobs = []
        for each in running.jobs:
            if each.caller is None:
                job = Job(each.work, lambda _: None)
                job.end()
            else:
                job = callers[each.caller].new_job(each.work)
                job.host, job.unanswered, job.is_split = each.host, each.unanswered, True
                job.spans = [range(*span) for span in each.unstarted]
                if job.spans:
                    self.dispatchers[job.service].enqueue(job)
            jobs.append(job)
        for worker in running.workers:
            peer = Peer.adopt(worker.peer, wire.from_executor)
            executor = self._attend_worker(peer, worker.serve, worker.pid)
            executor.is_open = worker.is_open
            dispatcher = self.dispatchers[worker.serve.service]
            if worker.is_open or worker.batch:
                dispatcher.add(executor)
            if batch := worker.batch:
                span = range(*batch.span)
                executor.batches.append(Batch(jobs[batch.job], executor, span, batch.began))
            self._loop.call_soon(self.pump, dispatcher)

    def _outside_work(self) -> tuple[list[Job], list[Batch]]:
        """What waits, and what runs."""
        own = {job for caller in self._callers.values() for job in caller.jobs.values()}
        dispatchers = self.dispatchers.values()
        batches = [batch for each in dispatchers for e in each.executors for batch in e.batches]
        return (
            [job for each in dispatchers for job in each.queue if job not in own],
            [b for b in batches if not b.job.is_over and (b.executor.host or b.job not in own)],
        )

    def _attend_caller(self, peer: Peer, first: Message, _pid: int) -> None:
        self._add_caller(peer).hear(first)

    def _add_caller(self, peer: Peer) -> TaskCaller:
        caller = self._callers[peer] = TaskCaller(self, peer.send)
        peer.take_over(wire.from_caller, caller.hear, lambda: self._callers.pop(peer).hang_up())
        return caller

    def _attend_worker(self, peer: Peer, serve: wire.Serve, pid: int) -> Executor:
        def start(batch: Batch) -> None:
            peer.send(batch.work(0))

        def hear(message: Message, _: Sequence[int]) -> None:
            if isinstance(message, wire.Ran):
                dispatcher.finish(executor.batches[0], [message.part], message.seconds)
            elif isinstance(message, wire.Fault):
                dispatcher.fail(executor.batches[0], message)
            elif isinstance(message, wire.Open):
                if executor not in dispatcher.executors:
                    dispatcher.add(executor)
                executor.is_open = True
                self._tell_watchers()
            else:
                dispatcher.close(executor)
                peer.send(message)
            self.pump(dispatcher)

        def hang_up() -> None:
            del self._workers[executor]
            if executor in dispatcher.executors:
                dispatcher.lose(executor)
                self.pump(dispatcher)
                self._tell_watchers()

        dispatcher = self.dispatchers[serve.service]
        learnt = {each.number: each.performance for each in dispatcher.executors if not each.host}
        predecessors = learnt.get(serve.number, Index())
        performance = predecessors.or_new(serve.performance, serve.enforce_performance)
        executor = Executor(
            f"worker {serve.number} ({pid})", performance, serve.tasks, start, number=serve.number
        )
        self._workers[executor] = peer, serve, pid
        peer.take_over(wire.from_executor, hear, hang_up)
        return executor

    def describe(self) -> dict[str, ServiceStatus]:
        described = {}
        declared = self.declared()
        for name in sorted({*declared, *self.remote_codecs}):
            dispatcher = self.dispatchers[name]
            executors = sorted((e for e in dispatcher.executors if e.is_open), key=Executor.rank)
            tasks = {task for executor in executors for task in executor.tasks}
            _, size = declared.get(name, (None, None))
            serving = len({executor.number for executor in executors if not executor.host})
            described[name] = ServiceStatus(
                state=_state(size, serving),
                workers=size or 0,
                serving=serving,
                queued=len(dispatcher.queue),
                performance={e.host or str(e.number): _described(e.performance) for e in executors},
                resources={task: _described(dispatcher.resources[task]) for task in sorted(tasks)},
            )
        return described

    def _tell_watchers(self) -> None:
        for callback in self._watchers:
            callback()

    def codec_of(self, name: str) -> wire.Described | wire.Fault:
        service, _ = self.declared().get(name, (None, 0))
        if service:
            return wire.Described(service.encoder, service.decoder)
        return self.remote_codecs.get(name) or self._unknown(name)

    def _refusal(self, name: str, host: str | None) -> wire.Fault | None:
        """Why work for that service and host cannot wait for an executor, if it cannot."""
        service, size = self.declared().get(name, (None, 0))
        if size and not host:
            return None
        executors = self.dispatchers[name].executors if name in self.dispatchers else []
        if any(executor.is_open and host in (None, executor.host) for executor in executors):
            return None
        if self._is_patient and name in self.remote_codecs and host != "":
            return None
        if not service and name not in self.remote_codecs:
            return self._unknown(name)
        where = f" on {host}" if host else ""
        text = f"service {name!r} is not running{where}; run `rollcluster service start {name}`"
        return wire.Fault(0, "ServiceStopped", text)

    def _unknown(self, name: str) -> wire.Fault:
        known = [*self.declared(), *self.remote_codecs]
        remedy = suggest(name, known) or "declare it under [services], and call SERVICE.TASK"
        return wire.Fault(0, "UnknownTask", f"there is no service {name!r}; {remedy}")

    def _host_for(self, key: str, name: str) -> str | None:
        own, *everyone = self._nodes()
        serving = {node.name: node for node in everyone if name in node.services}
        if not serving:
            return None
        chosen = serving[owner(frozenset((n.name, n.weight) for n in serving.values()), key)]
        return "" if chosen.label == own.label else chosen.label


def _ends(span: range) -> tuple[int, int]:
    return span.start, span.stop


def _state(wanted: int | None, serving: int) -> ServiceState:
    if wanted is None:
        return "elsewhere"
    if wanted == 0:
        return "stopped"
    if serving == 0:
        return "down"
    return "degraded" if serving < wanted else "running"


def _described(index: Index) -> IndexStatus:
    return IndexStatus(value=float(f"{index.value:.3g}"), enforced=index.enforced)
