"""What supervision costs, and how evenly it spreads connections."""

import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from scripts.benchmarks.servers import cpu_seconds, new_site, serving, wrk
from scripts.benchmarks.sheet import OURS
from tests.support.site import COMMAND

REPEATS = 3
COUNTING, CLUSTER = "Requests per second, 1 worker", "A cluster of 4 workers"
IDLE, START, STATUS = "idle (% of a core)", "python -c pass (ms)", "rollcluster status (ms)"
FRAMEWORKS = {"Starlette": "asgi", "Flask": "wsgi"}


def measure(sheet):
    with new_site() as site:
        for name, interface in FRAMEWORKS.items():
            with (
                serving(site, OURS, f"on_{name.lower()}:{interface}", interface, 1) as normal,
                serving(site, OURS, f"unwrapped:{interface}", interface, 1) as bare,
            ):
                turns = [("with counting", normal), ("without", bare)]
                for column, program in [*turns, *reversed(turns)] * 3:
                    sheet.add(COUNTING, name, column, wrk(site, program.port, seconds=1)[0])
        for interface in "ASGI", "WSGI":
            cluster = site.run(interface.lower(), workers=4)
            time.sleep(1)
            before = cpu_seconds(cluster)
            time.sleep(5)
            sheet.add(CLUSTER, interface, IDLE, (cpu_seconds(cluster) - before) / 5 * 100)
            sheet.add(CLUSTER, interface, START, _milliseconds(site, sys.executable, "-c", "pass"))
            sheet.add(CLUSTER, interface, STATUS, _milliseconds(site, COMMAND, "status"))
            for count in 64, 100:
                sheet.add(CLUSTER, interface, f"most of {count}", _fullest_worker(cluster, count))
            cluster.end()


def _milliseconds(site, *command):
    def once():
        began = time.monotonic()
        site.execute(*command, timeout=None).check_returncode()
        return 1000 * (time.monotonic() - began)

    return statistics.median(once() for _ in range(15))


def _fullest_worker(cluster, count):
    connections = [cluster.connect() for _ in range(count)]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda connection: connection.get(), connections))
    time.sleep(2)
    homes = Counter(connection.get()["pid"] for connection in connections)
    for connection in connections:
        connection.close()
    return max(homes.values())


def judge(sheet):
    for name in FRAMEWORKS:
        rates = sheet.row(COUNTING, name)
        ratio = rates["with counting"] / rates["without"]
        sheet.target(f"{name}: rate with counting and the route check / without", ratio, "≥", 0.97)
    for interface in sheet.rows(CLUSTER):
        row = sheet.row(CLUSTER, interface)
        sheet.target(f"{interface}: idle use of a core (%)", row[IDLE], "≤", 0.5)
        sheet.target(f"{interface}: status / bare Python start", row[STATUS] / row[START], "≤", 4)
        for count, bound in (64, 18), (100, 29):
            name = f"{interface}: most of {count} connections on one worker after 2 s"
            sheet.target(name, row[f"most of {count}"], "≤", bound)
