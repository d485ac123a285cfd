"""Restarts and rollbacks under traffic."""

import gc
import statistics

from tests.support.site import Site
from tests.support.traffic import Traffic

REPEATS = 1
TIMES = 50  # for each of WSGI and ASGI
RUNS = f"{TIMES} in a row, 2 workers"
LOST, MISCOUNTED, ANSWERED = "requests lost", "cache writes lost or doubled", "requests answered"
EACH, LONGEST, SLOWEST = "median (s)", "longest (s)", "slowest request (ms)"
COUNTING = "def status(path): path == '/count' and cache_sync.incr('count'); return 200"
INTERFACES = "WSGI", "ASGI"


def measure(sheet):
    for interface in INTERFACES:
        with Site() as site:
            site.deploy(1, COUNTING)
            cluster = site.run(interface.lower(), "--keep-previous=600")
            site.deploy(2, COUNTING)
            cluster.reload()
            _repeat(sheet, f"rollback {interface}", cluster, lambda c=cluster: _roll_back(c))
            _repeat(sheet, f"restart {interface}", cluster, cluster.try_restart)


def _roll_back(cluster):
    return cluster.control.post("/rollback?wait=1")


def _repeat(sheet, row, cluster, roll):
    """Every request is a POST that is never retried, and adds one to a counter in the cache."""
    cluster.eval("cache_sync.save('count', 0)")
    gc.disable()  # a pause of ours would count as the server's slowest request
    with Traffic(cluster.port, busy=0, pausing=8, reconnecting=2, limit=1000) as traffic:
        outcomes = [roll() for _ in range(TIMES)]
    gc.enable()
    assert all(outcome["state"] == "complete" for outcome in outcomes), outcomes
    answers = traffic.answers
    for column, value in {
        ANSWERED: len(answers),
        LOST: traffic.failures.total(),
        MISCOUNTED: abs(cluster.eval("cache_sync.get('count')") - len(answers)),
        EACH: statistics.median(outcome["seconds"] for outcome in outcomes),
        LONGEST: max(outcome["seconds"] for outcome in outcomes),
        SLOWEST: 1000 * max(answer.received - answer.sent for answer in answers),
    }.items():
        sheet.add(RUNS, row, column, value)


def judge(sheet):
    for kind in "restart", "rollback":
        for column in LOST, MISCOUNTED:
            total = sum(sheet.total(RUNS, f"{kind} {each}", column) for each in INTERFACES)
            sheet.target(f"{column} in {2 * TIMES} {kind}s", total, "≤", 0)
