"""Groups faults into incidents: runs of errors, timeouts, crashes or overload. No I/O, no clock.

An incident ends only after a quiet time, which grows with the gaps that it has had, so it does not
flap. If it returns soon after its end, it is the same incident, with the same start.

Any site answers some 5xx, so errors are judged by a cumulative sum (CUSUM). A high allowance
decides that there is an incident, and a low one where it began and whether it goes on.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from rollcluster.control.model import Cause, Identity, Incident, IncidentKind

SHOWN_FOR = 3600  # after its end
KEPT = 100
CAUSES_KEPT = 10
OTHER_CAUSES = "others"

FAILING_SHARE = 0.05
_EXCESS_ERRORS = 2.5  # over that share, so that it takes three even on a quiet site
_USUAL_SHARE = 0.02
_EXPECTED_ERRORS = 10  # have to stay away before errors count as over

_QUIET = {"errors": 30, "timeouts": 60, "crashes": 60, "overload": 15}
_QUIET_AFTER_ROLLOUT = 5
_LONGEST_QUIET = 120
_STRAY_SHARE = 0.05  # a release with fewer of its faults is not blamed


@dataclass
class _Stretch:
    """The traffic from one moment on."""

    start: float
    requests: int = 0
    errors: int = 0
    causes: tuple[Cause, ...] = ()

    def extend(self, requests: int, errors: int, causes: Iterable[Cause]) -> None:
        self.requests += requests
        self.errors += errors
        self.causes = _merged(self.causes, causes)

    @property
    def is_unusual(self) -> bool:
        return self.errors > _USUAL_SHARE * self.requests


class Incidents:
    def __init__(self, now: float, earlier: Iterable[Incident] = ()) -> None:
        self.all = list(earlier)  # in the order of their beginning
        self._serving: Identity | None = None
        self._took_over = 0.0
        self._last_error = now
        self._excess = 0.0
        self._streak = _Stretch(now)  # since errors were last at their usual share
        self._lull = _Stretch(now)  # since errors were last added to an incident

    def ongoing(self) -> list[Incident]:
        return [incident for incident in self.all if incident.end is None]

    def release_took_over(self, release: Identity, now: float) -> None:
        self._serving, self._took_over = release, now

    def add(self, kind: IncidentKind, cause: Cause) -> None:
        """A timeout, a crash, or a second of overload."""
        self._record(kind, cause.latest, cause.latest, cause.count, [cause])

    def add_traffic(self, now: float, requests: int, errors: int, causes: Sequence[Cause]) -> None:
        """What has been answered since the last call. Call this about once a second."""
        self._streak.extend(requests, errors, causes)
        self._lull.extend(requests, errors, causes)
        self._excess = max(self._excess + errors - FAILING_SHARE * requests, 0)
        if errors:
            self._last_error = now
        goes_on = self._lull.is_unusual and any(each.kind == "errors" for each in self.ongoing())
        if errors and (goes_on or self._excess >= _EXCESS_ERRORS):
            new = self._lull if self._recent("errors", now) else self._streak
            self._record("errors", new.start, now, new.errors, new.causes, new.requests)
            self._excess, self._streak, self._lull = 0, _Stretch(now), _Stretch(now)
        elif not self._streak.is_unusual or now - self._last_error > _LONGEST_QUIET:
            self._excess, self._streak = 0, _Stretch(now)
        self._end_the_quiet_ones(now)

    def _recent(self, kind: IncidentKind, now: float) -> Incident | None:
        last = next((each for each in reversed(self.all) if each.kind == kind), None)
        return last if last and (last.end is None or now - last.end < _LONGEST_QUIET) else None

    def _record(
        self,
        kind: IncidentKind,
        start: float,
        now: float,
        count: int,
        causes: Iterable[Cause],
        requests: int = 0,
    ) -> None:
        if (before := self._recent(kind, now)) is None:
            self.all.append(before := Incident(kind=kind, start=start, latest=now))
        causes = _merged(before.causes, causes)
        after = replace(
            before,
            latest=now,
            end=None,
            longest_gap=max(before.longest_gap, now - before.latest),
            count=before.count + count,
            requests=before.requests + requests,
            causes=causes,
            releases=_blamed(causes) or ((self._serving,) if self._serving else ()),
        )
        self.all[self.all.index(before)] = replace(after, summary=_summary(after))

    def _end_the_quiet_ones(self, now: float) -> None:
        judged = [
            replace(each, end=each.latest) if self._is_over(each, now) else each
            for each in self.all
        ]
        self.all = [each for each in judged if each.end is None or now - each.end < SHOWN_FOR]
        del self.all[:-KEPT]

    def _is_over(self, incident: Incident, now: float) -> bool:
        quiet = now - incident.latest
        if incident.end is not None or quiet >= _LONGEST_QUIET:
            return True
        if incident.kind == "errors":  # with no requests, nothing shows that it has mended
            expected = self._lull.requests * incident.count / max(incident.requests, 1)
            if expected < _EXPECTED_ERRORS:
                return False
        is_replaced = self._took_over > incident.latest or self._serving not in incident.releases
        least = _QUIET_AFTER_ROLLOUT if is_replaced else _QUIET[incident.kind]
        return quiet >= max(least, 2 * incident.longest_gap)


def _merged(known: Iterable[Cause], further: Iterable[Cause]) -> tuple[Cause, ...]:
    """Paths come from clients, so there can be any number of them."""
    causes = {(cause.text, cause.release): cause for cause in known}
    for cause in further:
        of_release = sum(release == cause.release for _, release in causes)
        if (cause.text, cause.release) not in causes and of_release >= CAUSES_KEPT:
            cause = replace(cause, text=OTHER_CAUSES)
        key = cause.text, cause.release
        causes[key] = (
            replace(cause, count=cause.count + causes[key].count) if key in causes else cause
        )
    return tuple(causes.values())


def _blamed(causes: Iterable[Cause]) -> tuple[Identity, ...]:
    counts = Counter[Identity]()
    for cause in causes:
        if cause.release:
            counts[cause.release] += cause.count
    least = _STRAY_SHARE * counts.total()
    return tuple(release for release, count in counts.items() if count >= least)


def _summary(incident: Incident) -> str:
    count = incident.count
    match incident.kind:
        case "errors":
            requests = max(incident.requests, count)
            return f"{count:,} of {requests:,} requests ({count / requests:.0%}) failed with 5xx"
        case "timeouts":
            return "1 request timed out" if count == 1 else f"{count:,} requests timed out"
        case "crashes":
            return "1 worker crashed" if count == 1 else f"{count:,} workers crashed"
        case "overload":
            return f"it was overloaded for {count:,}s"
