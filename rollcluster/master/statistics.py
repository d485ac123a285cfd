"""What the master counts: totals, the last minutes of traffic, timings, crashes and incidents."""

import functools
import itertools
import re
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from rollcluster.common.activity import BOUNDS, FailedRequest, Histogram
from rollcluster.control.model import Cause, Crash, Identity, Incident, Timings, Totals
from rollcluster.master.incidents import OTHER_CAUSES, Incidents

TRAFFIC_SECONDS = 900
PERCENTILE_SECONDS = 10
CRASHES_KEPT = 20

# What differs between two crashes of one cause: the worker's name, and its requests' ages.
_PARTICULARS = re.compile(r"^worker \S+ \(.*?generation \d+\) (was )?| \(\d+s\)")


class TrafficSample(NamedTuple):
    """The totals at one moment, and the latency of the seconds before it."""

    time: float
    requests: int
    errors: int
    p50: float | None = None
    p99: float | None = None


class Histograms(NamedTuple):
    latency: Histogram = Histogram()
    queue_wait: Histogram = Histogram()

    def plus(self, other: "Histograms") -> "Histograms":
        return Histograms(self.latency.plus(other.latency), self.queue_wait.plus(other.queue_wait))


class Statistics:
    def __init__(
        self,
        totals: Totals,
        traffic: Iterable[TrafficSample] = (),
        crashes: Iterable[Crash] = (),
        incidents: Iterable[Incident] = (),
    ) -> None:
        self.traffic = deque(traffic, maxlen=TRAFFIC_SECONDS)
        self.crashes = deque(crashes, maxlen=CRASHES_KEPT)
        self.incidents = Incidents(time.time(), incidents)
        self.latency = self.queue_wait = _timings(Histogram(), Histogram())
        self.totals = totals
        self._of_departed = Histograms()
        self._recent = deque([Histograms()], maxlen=PERCENTILE_SECONDS + 1)
        self._sampled = self._now()
        self._failed: list[Cause] = []  # since then
        self._generation = 0  # that serves

    def count_crash(self, crash: Crash) -> None:
        self.totals.crashes += 1
        self.crashes.append(crash)
        # A fork that failed cost no request, nor did a release that was refused.
        if crash.pid and (crash.has_served or crash.generation == self._generation):
            cause = Cause(
                text=_PARTICULARS.sub("", crash.reason),
                release=crash.release,
                latest=crash.time,
                worker=crash.worker,
                traceback=crash.traceback,
            )
            self.incidents.add("crashes", cause)

    def count_failures(
        self, worker: str, release: Identity, failures: Iterable[FailedRequest]
    ) -> None:
        for method, path, timed_out, times in failures:
            text = f"{method} {path}" if path else OTHER_CAUSES
            cause = Cause(
                text=text, release=release, count=times, latest=time.time(), worker=worker
            )
            if timed_out:
                self.incidents.add("timeouts", cause)
            else:
                self._failed.append(cause)

    def count_departed(self, histograms: Histograms) -> None:
        self._of_departed = self._of_departed.plus(histograms)

    def note_serving(self, generation: int, release: Identity) -> None:
        self._generation = generation
        self.incidents.release_took_over(release, time.time())

    def sample(self, of_living: Iterable[Histograms]) -> None:
        """Call once a second."""
        overall = functools.reduce(Histograms.plus, of_living, self._of_departed)
        self._recent.append(overall)
        self.latency = _timings(overall.latency, self._recent[0].latency)
        self.queue_wait = _timings(overall.queue_wait, self._recent[0].queue_wait)
        before, now = self._sampled, self._now()
        self.traffic.append(now)
        requests, errors = now.requests - before.requests, now.errors - before.errors
        self.incidents.add_traffic(now.time, requests, errors, self._failed)
        self._sampled, self._failed = now, []

    def _now(self) -> TrafficSample:
        totals, latency = self.totals, self.latency
        return TrafficSample(time.time(), totals.requests, totals.errors, latency.p50, latency.p99)


def _timings(now: Histogram, earlier: Histogram) -> Timings:
    recent = [max(a - b, 0) for a, b in zip(now.counts, earlier.counts, strict=True)]
    return Timings(
        bounds=BOUNDS,
        counts=now.counts,
        sum=now.seconds,
        p50=percentile(recent, 0.5),
        p90=percentile(recent, 0.9),
        p99=percentile(recent, 0.99),
    )


def percentile(counts: list[int], fraction: float) -> float | None:
    """As Prometheus estimates it: linear within a bucket, and never above the last bound."""
    if not any(counts):
        return None
    rank = fraction * sum(counts)
    buckets = zip(itertools.pairwise((0, *BOUNDS)), counts, strict=False)
    for (low, high), count in buckets:
        if rank <= count:
            return round(low + (high - low) * rank / count, 6)
        rank -= count
    return BOUNDS[-1]
