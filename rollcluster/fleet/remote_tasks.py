"""Lends this host's services to the others, and makes theirs executors of our dispatchers."""

import itertools
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec

from rollcluster.fleet.bus import Bus
from rollcluster.tasks.faults import timed_out
from rollcluster.tasks.server.broker import Broker, TaskCaller
from rollcluster.tasks.server.dispatch import Batch, Executor
from rollcluster.tasks.server.estimates import Index
from rollcluster.wire import hosts as wire
from rollcluster.wire.fleet import Node
from rollcluster.wire.tasks import Cancel, Described, Fault, Part, Submit


class RemoteService(NamedTuple):
    host: str
    epoch: int
    name: str


@dataclass
class RemoteRun:
    """Work that another host is doing for us."""

    host: str
    batch: Batch
    left: int  # pieces
    parts: list[Part] = field(default_factory=list)


class RemoteTasks:
    def __init__(self, bus: Bus, broker: Broker) -> None:
        self._bus = bus
        self._broker = broker
        self._ids = itertools.count(1)
        self._executors: dict[RemoteService, Executor] = {}
        self._runs: dict[int, RemoteRun] = {}
        self._guests: dict[str, TaskCaller] = {}  # by host
        bus.handle(self._hear_guest, Submit, Cancel)
        bus.handle(self._hear_answer, Part, Fault)

    def offers(self) -> dict[str, wire.ServiceOffer]:
        offers = {}
        for name, (service, _) in self._broker.declared().items():
            own = [e for e in self._broker.dispatchers[name].executors if e.is_open and not e.host]
            offers[name] = wire.ServiceOffer(
                workers=0 if self._broker.is_leaving else len(own),
                performance=statistics.fmean([e.performance.given or 1 for e in own] or [1]),
                enforced=service.enforce_performance,
                tasks={task: spec for executor in own for task, spec in executor.tasks.items()},
                encoder=service.encoder,
                decoder=service.decoder,
            )
        return offers

    def follow(self, hosts: Mapping[str, wire.Heartbeat]) -> None:
        broker = self._broker
        if any(heartbeat.is_restarting for heartbeat in hosts.values()):
            broker.expect_a_restart()
        offers = {
            RemoteService(id, heartbeat.epoch, name): offer
            for id, heartbeat in hosts.items()
            for name, offer in heartbeat.offers.items()
        }
        codecs = {key.name: Described(each.encoder, each.decoder) for key, each in offers.items()}
        broker.set_remote_codecs(codecs)
        for key in self._executors.keys() - offers.keys():
            executor = self._executors.pop(key)
            self._runs = {
                id: run for id, run in self._runs.items() if run.batch.executor is not executor
            }
            broker.dispatchers[key.name].lose(executor)
        for key, offer in offers.items():
            if offer.workers or key in self._executors:
                self._update_executor(key, hosts[key.host].node, offer)
        for host in self._guests.keys() - hosts.keys():
            self._guests.pop(host).hang_up()
        for dispatcher in list(broker.dispatchers.values()):
            broker.pump(dispatcher)

    def tick(self) -> None:
        for id, remote in list(self._runs.items()):
            job = remote.batch.job
            # The second case frees an executor whose answer NATS has lost.
            if job.is_over or time.monotonic() > job.work.deadline:
                self._bus.send(remote.host, Cancel(id))
                self._hear_answer(remote.host, msgspec.structs.replace(timed_out(job.work), id=id))

    def _update_executor(self, key: RemoteService, node: Node, offer: wire.ServiceOffer) -> None:
        id, _, service = key
        dispatcher = self._broker.dispatchers[service]

        def start(batch: Batch) -> None:
            work = batch.work(next(self._ids))
            work.deadline -= time.monotonic()  # hosts share no clock
            self._runs[work.id] = RemoteRun(id, batch, left=len(batch.span))
            self._bus.send(id, work)

        if key not in self._executors:
            self._executors[key] = Executor(
                f"host {node.name}", Index(), offer.tasks, start, node.label
            )
            dispatcher.add(self._executors[key])
        executor = self._executors[key]
        if not offer.workers or self._broker.is_leaving:
            dispatcher.close(executor)
            return
        executor.width, executor.tasks, executor.is_open = offer.workers, offer.tasks, True
        executor.performance = executor.performance.or_new(offer.performance, offer.enforced)
        dispatcher.learn_tasks(offer.tasks)

    def _hear_answer(self, _: str, answer: Part | Fault) -> None:
        if (remote := self._runs.get(answer.id)) is None:
            return
        batch, dispatcher = remote.batch, self._broker.dispatchers[remote.batch.job.service]
        if isinstance(answer, Part):
            remote.parts.append(answer)
            remote.left -= answer.stop - answer.start
            if remote.left:
                return
        del self._runs[answer.id]
        if isinstance(answer, Fault):
            dispatcher.fail(batch, answer)
        else:
            dispatcher.finish(batch, remote.parts, time.monotonic() - batch.began)
        self._broker.pump(dispatcher)

    def _hear_guest(self, host: str, message: Submit | Cancel) -> None:
        if host not in self._guests:
            self._guests[host] = TaskCaller(self._broker, partial(self._bus.send, host), host="")
        if isinstance(message, Submit):
            message.deadline += time.monotonic()
        self._guests[host].hear(message)
