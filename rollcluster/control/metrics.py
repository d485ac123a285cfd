"""The status in Prometheus's format. The master keeps the counters, so they outlast reloads."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from rollcluster.control.model import ClusterStatus, IncidentKind, State, Timings

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PREFIX = "rollcluster_"
_STORES = 100  # an app may have one for each customer, and each is four series
_TOTALS = {
    "requests": "HTTP requests answered",
    "errors": "HTTP requests answered with 5xx",
    "task_calls": "Task calls that workers ran",
    "task_faults": "Task calls that raised",
    "crashes": "Workers that ended unasked",
    "recycles": "Workers replaced for their age, memory or requests",
    "reloads_complete": "Reloads, rollbacks and restarts that completed",
    "reloads_failed": "Reloads, rollbacks and restarts that failed",
}
# By the field of the status: the metric's name, and its help.
_PER_SLOT = {
    "connections": ("worker_connections", "Open connections"),
    "memory": ("worker_memory_bytes", "Private memory"),
    "cpu_percent": ("worker_cpu_percent", "Recent use of one core"),
}
_PER_STORE = {
    "entries": (GaugeMetricFamily, "cache_entries", "Entries"),
    "size": (GaugeMetricFamily, "cache_bytes", "Size as counted against the limit"),
    "evicted": (CounterMetricFamily, "cache_evicted", "Entries evicted"),
    "expired": (CounterMetricFamily, "cache_expired", "Entries expired"),
}


def render(status: ClusterStatus) -> bytes:
    return generate_latest(_StatusCollector(status))


class _StatusCollector(Collector):
    def __init__(self, status: ClusterStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        for part in _totals, _health, _release, _load, _workers, _cache, _fleet:
            yield from part(self._status)


def _totals(status: ClusterStatus) -> Iterator[Metric]:
    for field, text in _TOTALS.items():
        yield CounterMetricFamily(_PREFIX + field, text, getattr(status.totals, field))


def _health(status: ClusterStatus) -> Iterator[Metric]:
    states = {(state,): _flag(state == status.state) for state in get_args(State)}
    yield _gauges("state", "1 for the state that `status` shows", ["state"], states)
    yield _gauge("ready", "1 while /ready answers 200", _flag(status.ready))
    yield _gauge("at_strength", "1 while every pool is complete", _flag(status.at_strength))
    failing = [pool for pool in status.strength.values() if pool.is_failing]
    yield _gauge("crash_loops", "Pools with a worker in a crash loop", len(failing))
    ongoing = {incident.kind for incident in status.incidents if incident.end is None}
    kinds = {(kind,): _flag(kind in ongoing) for kind in get_args(IncidentKind)}
    yield _gauges("incident", "1 while an incident of that kind goes on", ["kind"], kinds)


def _release(status: ClusterStatus) -> Iterator[Metric]:
    yield _gauge("generation", "Number of the release that serves", status.generation or 0)
    if release := status.release:
        identity = {(release.revision or "", release.directory): 1}
        yield _gauges("release_info", "The release serving", ["revision", "directory"], identity)
    is_ahead = _flag(status.on_disk is not None)
    yield _gauge("disk_ahead", "1 while a reload would bring other code", is_ahead)
    yield _gauges("master_info", "The master's rollcluster", ["version"], {(status.version,): 1})
    is_outdated = _flag(status.installed_version is not None)
    yield _gauge("master_outdated", "1 while a restart would bring another version", is_outdated)


def _load(status: ClusterStatus) -> Iterator[Metric]:
    yield _histogram("request_duration_seconds", "Time in the app", status.latency)
    yield _histogram("queue_wait_seconds", "Time spent waiting for a thread", status.queue_wait)
    web = [worker for worker in status.workers if worker.pool == "web"]
    yield _gauge("requests_in_flight", "Requests in the app", sum(w.in_flight for w in web))
    yield _gauge("requests_queued", "Requests waiting for a thread", sum(w.queued for w in web))
    yield _gauge("backlog", "Connections that no worker has accepted yet", status.backlog)
    # A draining worker's threads take no new request, so they are no part of the capacity.
    serving = [worker for worker in web if worker.state == "serving"]
    yield _gauge("threads", "Request threads of serving workers", sum(w.threads for w in serving))
    yield _gauge("threads_busy", "Those that run a request", sum(w.busy_threads for w in serving))
    queues = {(name,): service.queued for name, service in status.services.items()}
    yield _gauges("tasks_queued", "Task calls waiting for a worker", ["service"], queues)


def _workers(status: ClusterStatus) -> Iterator[Metric]:
    wanted = {(name,): pool.wanted for name, pool in status.strength.items()}
    yield _gauges("workers_wanted", "Workers that each pool should have", ["pool"], wanted)
    counts = Counter({(pool, "serving"): 0 for pool in status.strength})
    counts.update((worker.pool, str(worker.state)) for worker in status.workers)
    yield _gauges("workers", "Workers", ["pool", "state"], counts)
    for field, (name, text) in _PER_SLOT.items():
        # In a rollout a slot has two workers. Labels by pid would make new series for ever.
        sums: Counter[tuple[str, str]] = Counter()
        for worker in status.workers:
            sums[worker.pool, str(worker.id)] += getattr(worker, field)
        yield _gauges(name, text, ["pool", "id"], sums)


def _cache(status: ClusterStatus) -> Iterator[Metric]:
    largest = heapq.nlargest(_STORES, status.cache.stores.items(), key=lambda each: each[1].size)
    for field, (kind, name, text) in _PER_STORE.items():
        family = kind(_PREFIX + name, text, labels=["store"])
        assert isinstance(family, GaugeMetricFamily | CounterMetricFamily)
        for store, stats in largest:
            family.add_metric([store], getattr(stats, field))
        yield family


def _fleet(status: ClusterStatus) -> Iterator[Metric]:
    if fleet := status.fleet:
        yield _gauge("fleet_connected", "1 while NATS is in reach", _flag(fleet.connected))
        lost = [host for host in fleet.hosts if host.lost_at]
        yield _gauge("fleet_hosts_lost", "Hosts that went silent without stopping", len(lost))


def _flag(is_true: bool) -> int:
    return 1 if is_true else 0


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, text, value)


def _gauges(name: str, text: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    """`values` has a tuple of label values for each key."""
    family = GaugeMetricFamily(_PREFIX + name, text, labels=labels)
    for label_values, value in values.items():
        family.add_metric(_encodable(label_values), value)
    return family


def _histogram(name: str, text: str, timings: Timings) -> Metric:
    bounds = [*map(floatToGoString, timings.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(timings.counts or [0]), strict=True))
    return HistogramMetricFamily(_PREFIX + name, text, buckets, timings.sum)


def _encodable(texts: Iterable[str]) -> list[str]:
    """A directory's name need not be UTF-8, and one such label would fail the whole scrape."""
    return [text.encode(errors="backslashreplace").decode() for text in texts]
