"""The cache beside Redis, timed inside a worker."""

import sys

from scripts.benchmarks.servers import new_site, redis_server, serving, wait_until_quiet, wrk
from scripts.benchmarks.sheet import OURS, peers
from tests.support.site import until

REPEATS = 3
CACHES = OURS, "Redis"
KEY_COUNTS = 1000, 1_000_000
CALLS = "Other calls (µs)"
GET, BESIDE, SAVE = "get", "get beside a busy writer", "save"
ENDPOINT = "Ten reads a request, 4 workers"
SHOPS = [(OURS, OURS), ("uvicorn", "Redis")]
WRITER = """
from caches import *
cache_sync.attach("timed")
open_cache({!r}, {})
print("writing", flush=True)
print(run("save", 1.2))
"""


def measure(sheet):
    with new_site() as site, redis_server(site):
        site.deploy(1, "from caches import *\nfrom cache_calls import time_calls")
        cluster = site.run("wsgi", "--timeout=0", "--name=timed", workers=1)
        timer = cluster.connect()
        timer.connect()
        timer.sock.settimeout(300)
        for call, times in timer.eval("time_calls()").items():
            for name, microseconds in zip(CACHES, times, strict=True):
                sheet.add(CALLS, call, name, microseconds)
        for count in KEY_COUNTS:
            _gets_and_saves(sheet, cluster, timer, count)
        cluster.end()
    with new_site() as site, redis_server(site):
        for server, cache in SHOPS:
            site.env["CACHE"] = cache
            with serving(site, server, "shop:app", "asgi", 4) as program:
                row = server if cache == OURS else f"{server} + Redis"
                sheet.add(ENDPOINT, row, "requests/s", wrk(site, program.port, seconds=2)[0])


def _keys_table(count):
    return f"A 200 B dict, {count:,} keys (µs)"


def _gets_and_saves(sheet, cluster, timer, count):
    """The writer is another process, which saves the same keys as fast as it can."""
    table = _keys_table(count)
    for name in CACHES:
        timer.eval(f"open_cache({name!r}, {count})")
        timer.eval(f"fill({count})")
        wait_until_quiet(cluster)
        sheet.add(table, GET, name, timer.eval("run('get', 0.5)"))
        sheet.add(table, SAVE, name, timer.eval("run('save', 0.5)"))
        writer = cluster.site.spawn(sys.executable, "-c", WRITER.format(name, count))
        until(lambda writer=writer: writer.log)
        sheet.add(table, BESIDE, name, timer.eval("run('get', 1)"))
        writer.wait()
        sheet.add(table, "that writer's save", name, float(writer.log.split()[-1]))
        timer.eval("state['cache'].clear()")


def judge(sheet):
    for table, row, bound in (
        (_keys_table(1000), BESIDE, 10),
        (_keys_table(1000), SAVE, 5),
        (CALLS, "lock and release", 1),
    ):
        times = sheet.row(table, row)
        sheet.target(f"{row}: speed / Redis's", times["Redis"] / times[OURS], "≥", bound)
    rates = sheet.column(ENDPOINT, "requests/s")
    sheet.target("Endpoint / best peer with Redis", rates[OURS] / max(peers(rates)), "≥", 1)
