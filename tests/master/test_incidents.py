"""Faults become incidents that have their true start and end, and do not flap."""

import random

import pytest

from rollcluster.control.model import Cause, Crash, Identity, Totals
from rollcluster.master.incidents import CAUSES_KEPT, SHOWN_FOR, Incidents
from rollcluster.master.statistics import Statistics

V1, V2 = Identity("/releases/1"), Identity("/releases/2")


class Timeline:
    def __init__(self, seed=0):
        self.now, self.random = 0, random.Random(seed)
        self.incidents = Incidents(0)
        self.changes = []  # the moments at which an incident began or ceased to be ongoing
        self.deploy(V1)

    def deploy(self, release):
        self.release = release
        self.incidents.release_took_over(release, self.now)

    def serve(self, seconds, rate=0, share=0):
        for _ in range(seconds):
            self.now += 1
            errors = sum(self.random.random() < share for _ in range(rate))
            causes = [self.cause("GET /", errors)] if errors else []
            self.incidents.add_traffic(self.now, rate, errors, causes)
            if bool(self.incidents.ongoing()) != len(self.changes) % 2:
                self.changes.append(self.now)
        return self.incidents.all

    def cause(self, text, count=1):
        return Cause(text=text, release=self.release, count=count, latest=self.now)


@pytest.mark.parametrize(("rate", "usual"), [(5, 0), (20, 0.001), (1000, 0.01)])
@pytest.mark.parametrize("seed", range(5))
def test_a_tenth_that_fails_is_one_incident_through_a_reload(rate, usual, seed):
    site = Timeline(seed)
    assert site.serve(100, rate, usual) == []
    site.deploy(V2)
    site.serve(45, rate, 0.1)
    site.deploy(V2)
    site.serve(45, rate, 0.1)
    site.deploy(V1)
    (incident,) = site.serve(200, rate, usual)
    slack = 2 + 100 / rate
    assert len(site.changes) == 2
    assert abs(incident.start - 100) <= slack
    assert abs(incident.end - 190) <= slack
    assert incident.count / incident.requests == pytest.approx(0.1, abs=0.04)
    assert incident.releases == (V2,)


def test_errors_end_soon_after_a_rollback_but_not_for_want_of_requests():
    site = Timeline()
    site.deploy(V2)
    site.serve(400, 100, 1)
    (incident,) = site.serve(100)
    assert (incident.start, incident.end) == (0, None)
    assert incident.summary == "40,000 of 40,000 requests (100%) failed with 5xx"
    site.serve(1, 100, 1)
    site.deploy(V1)
    assert site.serve(120, 100)[0].end == 501
    assert site.serve(SHOWN_FOR - 122)
    assert site.serve(2) == []


def test_three_failures_are_an_incident_on_a_quiet_site_unless_they_are_far_apart():
    for gap, expected in (14, [14]), (200, []):
        site = Timeline()
        for _ in range(3):
            site.serve(gap)
            site.serve(1, 1, 1)
        assert [incident.start for incident in site.incidents.all] == expected


def test_trouble_that_keeps_returning_stays_one_incident():
    site = Timeline()
    for _ in range(10):
        site.incidents.add("overload", site.cause("slow"))
        (incident,) = site.serve(40)
    assert (incident.start, incident.count, len(site.changes)) == (0, 10, 3)
    site.serve(200)
    site.incidents.add("overload", site.cause("slow"))
    assert [incident.end for incident in site.incidents.all] == [360, None]


def test_any_number_of_paths_takes_bounded_room():
    site = Timeline()
    for number in range(1000):
        site.incidents.add("timeouts", site.cause(f"GET /{number}"))
    (incident,) = site.incidents.all
    assert len(incident.causes) == CAUSES_KEPT + 1
    assert sum(cause.count for cause in incident.causes) == incident.count == 1000


def test_crashes_are_all_counted_and_grouped_by_cause():
    statistics = Statistics(Totals())
    statistics.note_serving(1, V1)
    for pid in range(1, 40):
        how = "was killed by SIGKILL" if pid > 8 else "exited with code 1"
        reason = f"worker {pid} (web {pid % 4}, generation 1) {how}"
        generation = 2 if pid == 39 else 1  # of a release that is refused
        statistics.count_crash(
            Crash(time=pid, worker="", pid=pid, generation=generation, reason=reason, traceback="")
        )
    (incident,) = statistics.incidents.all
    assert (incident.summary, incident.releases) == ("38 workers crashed", (V1,))
    causes = {cause.text: cause.count for cause in incident.causes}
    assert causes == {"exited with code 1": 8, "killed by SIGKILL": 30}
