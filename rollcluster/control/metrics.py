"""The status in Prometheus's format. The master keeps the counters, so they outlast reloads."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, get_args

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from rollcluster.common.process import as_text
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
# The metric's name, its help, and the field of the status.
_PER_SLOT = (
    ("worker_connections", "Open connections", "connections"),
    ("worker_memory_bytes", "Private memory", "memory"),
    ("worker_cpu_percent", "Recent use of one core", "cpu_percent"),
)
_PER_STORE = (
    ("cache_entries", "Entries", "entries"),
    ("cache_bytes", "Size as counted against the limit", "size"),
    ("cache_evicted_total", "Entries evicted", "evicted"),
    ("cache_expired_total", "Entries expired", "expired"),
)


def render(status: ClusterStatus) -> bytes:
    return generate_latest(_StatusCollector(status))


class _StatusCollector(Collector):
    def __init__(self, status: ClusterStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        for part in _health, _release, _load, _workers, _cache:
            yield from part(self._status)


def _health(status: ClusterStatus) -> Iterator[Metric]:
    states = {state: state == status.state for state in get_args(State)}
    yield _labelled("state", "1 for the state that `status` shows", states, "state")
    yield _plain("ready", "1 while /ready answers 200", status.ready)
    yield _plain("at_strength", "1 while every pool is complete", status.at_strength)
    failing = [pool for pool in status.strength.values() if pool.is_failing]
    yield _plain("crash_loops", "Pools with a worker in a crash loop", len(failing))
    ongoing = {incident.kind for incident in status.incidents if incident.end is None}
    kinds = {kind: kind in ongoing for kind in get_args(IncidentKind)}
    yield _labelled("incident", "1 while an incident of that kind goes on", kinds, "kind")
    if fleet := status.fleet:
        yield _plain("fleet_connected", "1 while NATS is in reach", fleet.connected)
        lost = [host for host in fleet.hosts if host.lost_at]
        yield _plain("fleet_hosts_lost", "Hosts that went silent without stopping", len(lost))


def _release(status: ClusterStatus) -> Iterator[Metric]:
    yield _plain("generation", "Number of the release that serves", status.generation or 0)
    if release := status.release:
        identity = {(release.revision or "", release.directory): 1}
        yield _labelled("release_info", "The release serving", identity, "revision", "directory")
    yield _plain("disk_ahead", "1 while a reload would bring other code", bool(status.on_disk))
    yield _labelled("master_info", "The master's rollcluster", {status.version: 1}, "version")
    is_outdated = status.installed_version is not None
    yield _plain("master_outdated", "1 while a restart would bring another version", is_outdated)


def _load(status: ClusterStatus) -> Iterator[Metric]:
    for field, text in _TOTALS.items():
        yield _plain(f"{field}_total", text, getattr(status.totals, field))
    yield _histogram("request_duration_seconds", "Time in the app", status.latency)
    yield _histogram("queue_wait_seconds", "Time spent waiting for a thread", status.queue_wait)
    web = [worker for worker in status.workers if worker.pool == "web"]
    yield _plain("requests_in_flight", "Requests in the app", sum(w.in_flight for w in web))
    yield _plain("requests_queued", "Requests waiting for a thread", sum(w.queued for w in web))
    yield _plain("backlog", "Connections that no worker has accepted yet", status.backlog)
    # A draining worker's threads take no new request, so they are no part of the capacity.
    serving = [worker for worker in web if worker.state == "serving"]
    yield _plain("threads", "Request threads of serving workers", sum(w.threads for w in serving))
    yield _plain("threads_busy", "Those that run a request", sum(w.busy_threads for w in serving))
    queues = {name: service.queued for name, service in status.services.items()}
    yield _labelled("tasks_queued", "Task calls waiting for a worker", queues, "service")


def _workers(status: ClusterStatus) -> Iterator[Metric]:
    wanted = {name: pool.wanted for name, pool in status.strength.items()}
    yield _labelled("workers_wanted", "Workers that each pool should have", wanted, "pool")
    counts = Counter({(pool, "serving"): 0 for pool in status.strength})
    counts.update((worker.pool, worker.state) for worker in status.workers)
    yield _labelled("workers", "Workers", counts, "pool", "state")
    for name, text, field in _PER_SLOT:
        # In a rollout a slot has two workers. Labels by pid would make new series for ever.
        sums: Counter[tuple[str, str]] = Counter()
        for worker in status.workers:
            sums[worker.pool, str(worker.id)] += getattr(worker, field)
        yield _labelled(name, text, sums, "pool", "id")


def _cache(status: ClusterStatus) -> Iterator[Metric]:
    stores = status.cache.stores
    largest = heapq.nlargest(_STORES, stores, key=lambda store: stores[store].size)
    for name, text, field in _PER_STORE:
        values = {store: getattr(stores[store], field) for store in largest}
        yield _labelled(name, text, values, "store")


def _plain(name: str, text: str, value: float) -> Metric:
    return _labelled(name, text, {(): value})


def _labelled(name: str, text: str, values: Mapping[Any, float], *labels: str) -> Metric:
    """A counter if the name ends in _total. A key is one label's value, or a tuple of them."""
    kind = "counter" if name.endswith("_total") else "gauge"
    metric = Metric(_PREFIX + name.removesuffix("_total"), text, kind)
    for key, value in values.items():
        # A directory's name need not be UTF-8, and one such label would fail the whole scrape.
        texts = map(as_text, key if isinstance(key, tuple) else [key])
        metric.add_sample(_PREFIX + name, dict(zip(labels, texts, strict=True)), value)
    return metric


def _histogram(name: str, text: str, timings: Timings) -> Metric:
    bounds = [*map(floatToGoString, timings.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(timings.counts), strict=True))
    return HistogramMetricFamily(_PREFIX + name, text, buckets, timings.sum)
