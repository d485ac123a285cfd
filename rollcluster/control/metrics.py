"""The status in Prometheus's format. The master keeps the counters, so they outlast reloads."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_COUNTERS = {
    "requests": "Requests answered",
    "errors": "Requests answered with 5xx",
    "crashes": "Workers that ended unasked",
    "recycles": "Workers replaced for wear",
    "reloads_complete": "Reloads that completed",
    "reloads_failed": "Reloads that failed",
}
_PER_SLOT = {
    "connections": ("connections", "Open connections"),
    "memory": ("memory_bytes", "Private memory"),
    "cpu_percent": ("cpu_percent", "Recent use of one core"),
}
_PER_STORE = {
    "entries": (GaugeMetricFamily, "entries", "Entries"),
    "size": (GaugeMetricFamily, "bytes", "Size as counted against the limit"),
    "evicted": (CounterMetricFamily, "evicted", "Entries evicted"),
    "expired": (CounterMetricFamily, "expired", "Entries expired"),
}


def render(status: dict[str, Any]) -> bytes:
    return generate_latest(_Status(status))


class _Status(Collector):
    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"rollcluster_{name}", text, status["totals"][name])
        yield GaugeMetricFamily(
            "rollcluster_generation", "Release serving", status["generation"] or 0
        )
        yield GaugeMetricFamily("rollcluster_crash_loops", "Slots in one", len(status["problems"]))

        states = GaugeMetricFamily("rollcluster_workers", "Workers", labels=["pool", "state"])
        counts = Counter({(pool, "serving"): 0 for pool in status["pools"]})
        counts.update((worker["pool"], str(worker["state"])) for worker in status["workers"])
        for labels, count in counts.items():
            states.add_metric(labels, count)
        yield states

        for key, (name, text) in _PER_SLOT.items():
            gauge = GaugeMetricFamily(f"rollcluster_worker_{name}", text, labels=["pool", "id"])
            sums: Counter[tuple[str, str]] = Counter()
            for worker in status["workers"]:
                sums[worker["pool"], str(worker["id"])] += worker[key]
            for labels, value in sums.items():
                gauge.add_metric(labels, value)
            yield gauge

        for key, (kind, name, text) in _PER_STORE.items():
            family: Any = kind(f"rollcluster_cache_{name}", text, labels=["store"])
            for store, stats in status["cache"]["stores"].items():
                family.add_metric([store], stats[key])
            yield family
