"""The cache beside Redis and the in-process stores, in a running cluster of 4 workers."""

import os
import signal
import time

import psutil

from scripts.benchmarks.servers import (
    answers,
    new_site,
    redis_server,
    serving,
    wait_until_quiet,
    wrk,
)
from scripts.benchmarks.sheet import OURS, peers
from tests.support.site import until

REPEATS = 3
CACHES = [OURS, "Redis", "LMDB", "diskcache", "UltraDict", "Manager", "(plain dict)"]
WORKLOADS = [
    ("small string", 1000),
    ("small string", 1_000_000),
    ("200 B dict", 1000),
    ("200 B dict", 1_000_000),
    ("10 kB list", 1000),
    ("1 MB bytes", 100),
]
ENDPOINT, JOIN = "Ten reads a request, 4 workers", "A worker joins, small entries"
SHOPS = [(OURS, OURS), (f"{OURS} granian", OURS), ("uvicorn", "Redis"), ("granian", "Redis")]
READY, MGET, PER_ENTRY = "killed to answering (ms)", "Redis MGET (ms)", "bytes per entry"


def measure(sheet):
    with new_site() as site, redis_server(site):
        site.deploy(1, "from caches import *")
        flags = "--cache-max-size=2GB", "--timeout=0"
        cluster = site.run("wsgi", *flags, workers=4)
        _operations(sheet, cluster)
        cluster.end()
        cluster = site.run("wsgi", *flags, workers=1)
        _joining(sheet, cluster)
        cluster.end()
        for server, cache in SHOPS:
            site.env["CACHE"] = cache
            with serving(site, server, "shop:app", "asgi", 4) as program:
                row = server if cache == OURS else f"{server} + Redis"
                sheet.add(ENDPOINT, row, "requests/s", wrk(site, program.port, seconds=3)[0])


def _operations(sheet, cluster):
    for kind, count in WORKLOADS:
        for name in CACHES:
            workers = cluster.each_worker()
            timer, row = workers[0], f"{kind}, {count:,} keys"
            timer.sock.settimeout(300)
            timer.eval(f"open_cache({name!r}, {kind!r}, {count})")
            wait_until_quiet(cluster)
            for operation in ["get", "save"] + ["incr"] * (kind == "small string"):
                began, ended, calls = timer.eval(f"run({operation!r})")
                if operation == "save" and name == OURS:
                    timer.eval("cache_sync.save('last', 1)")
                    ended = max(worker.eval("catch_up()") for worker in workers)
                if calls:
                    sheet.add(f"{operation} (µs)", row, name, (ended - began) / calls * 1e6)
            timer.eval("state.pop('cache').close()")
            for worker in workers:
                worker.close()


def _joining(sheet, cluster):
    sizes = {}
    for count in 0, 100_000, 1_000_000:
        row = f"{count:,} entries"
        for name in (OURS, "Redis") if count else ():
            cluster.eval(f"open_cache({name!r}, 'small string', {count})")
        if count:
            sheet.add(JOIN, row, MGET, 1000 * cluster.eval(f"redis_handover({count})"))
        cluster.reload()  # a worker with a small heap, which the kernel can free at once
        wait_until_quiet(cluster)
        (old,) = cluster.pids()
        began = time.monotonic()
        os.kill(old, signal.SIGKILL)
        while not answers(cluster.port):
            assert time.monotonic() < began + 30
        sheet.add(JOIN, row, READY, 1000 * (time.monotonic() - began))
        sizes[count] = psutil.Process(until(cluster.pids)[0]).memory_full_info().uss
        if count:
            sheet.add(JOIN, row, PER_ENTRY, (sizes[count] - sizes[0]) / count)


def judge(sheet):
    for count in "1,000", "1,000,000":
        text, record = f"small string, {count} keys", f"200 B dict, {count} keys"
        for name, table, row, against, bound in (
            ("get of a small string", "get (µs)", text, "the fastest peer", 2),
            ("get of a 200 B dict", "get (µs)", record, "Redis", 25),
            ("save of a 200 B dict", "save (µs)", record, "Redis", 5),
            ("incr", "incr (µs)", text, "Redis", 1),
        ):
            times = sheet.row(table, row)
            ratio = times.get(against, min(peers(times))) / times[OURS]
            sheet.target(f"{name}, {count} keys: speed / {against}'s", ratio, "≥", bound)
    rates = sheet.column(ENDPOINT, "requests/s")
    for server in OURS, f"{OURS} granian":
        ratio = rates[server] / max(peers(rates))
        sheet.target(f"Endpoint on {server} / best peer with Redis", ratio, "≥", 2)
    small, large = sheet.row(JOIN, "100,000 entries"), sheet.row(JOIN, "1,000,000 entries")
    sheet.target("Joining 100,000 entries / Redis MGET", small[READY] / small[MGET], "≤", 1)
    sheet.target(
        "Joining ten times as many: time, as a multiple", large[READY] / small[READY], "≤", 10
    )
    growth = 10 * large[PER_ENTRY] / small[PER_ENTRY]
    sheet.target("Joining ten times as many: memory, as a multiple", growth, "≤", 10)
