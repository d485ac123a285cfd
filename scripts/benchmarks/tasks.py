"""Task services beside ProcessPoolExecutor and ZeroMQ, and `map` beside the ideal."""

import os

from scripts.benchmarks.servers import new_site
from scripts.benchmarks.sheet import OURS

REPEATS = 5
CALLS, MAPS = "Small calls, 2 workers", "map"
LATENCY, RATE = "latency, 1 caller (µs)", "calls/s, 4 callers"
CONTESTANTS = {OURS: "rollcluster", "ProcessPoolExecutor": "executor", "ZeroMQ": "zmq"}
SERVICES = {"two": 2, "cores": os.cpu_count(), "uneven": 4}
PIECES = 400


def measure(sheet):
    with new_site() as site:
        site.deploy(1, "from work import *")
        tables = (
            f"[services.{name}]\nmodule = 'work'\nworkers = {n}\n" for name, n in SERVICES.items()
        )
        site.write("rollcluster.toml", "".join(tables))
        cluster = site.run("wsgi", workers=1)
        for name, function in CONTESTANTS.items():
            latency, rate = cluster.eval(f"on_{function}()")
            sheet.add(CALLS, name, LATENCY, latency)
            sheet.add(CALLS, name, RATE, rate)
        serial = cluster.eval(f"seconds(lambda: [crunch(n) for n in range({PIECES})])")
        for row, task, ideal in (
            ("CPU-bound", "cores.crunch", serial / os.cpu_count()),
            (
                "speeds 1, 4, 3 and 2, unknown at first",
                "uneven.doze",
                cluster.eval(f"{PIECES} * PIECE / sum(SPEEDS)"),
            ),
        ):
            taken = cluster.eval(f"seconds(rollcluster.map, {task!r}, list(range({PIECES})))")
            sheet.add(MAPS, row, "time (s)", taken)
            sheet.add(MAPS, row, "ideal (s)", ideal)


def judge(sheet):
    ours, executor = sheet.row(CALLS, OURS), sheet.row(CALLS, "ProcessPoolExecutor")
    sheet.target("Rate of calls / ProcessPoolExecutor's", ours[RATE] / executor[RATE], "≥", 2)
    sheet.target("Latency / ProcessPoolExecutor's", ours[LATENCY] / executor[LATENCY], "≤", 0.5)
    for name, bound in zip(sheet.rows(MAPS), (1.1, 1.15), strict=True):
        row = sheet.row(MAPS, name)
        sheet.target(f"map, {name} / ideal", row["time (s)"] / row["ideal (s)"], "≤", bound)
