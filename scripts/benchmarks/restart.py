"""A restart with a million entries, a cache file and a long task running."""

import gc
from concurrent.futures import ThreadPoolExecutor

from tests.support.site import Site, until
from tests.support.traffic import Traffic

REPEATS = 3
ENTRIES = 1_000_000
TABLE, ROW = f"A restart with {ENTRIES:,} entries and a task running", "WSGI, 2 workers"
FAILED, SLOWEST = "calls failed, lost or doubled", "slowest request with a cache write (s)"
COUNTING = "def status(path): path == '/count' and cache_sync.incr('count'); return 200"
WORK = """
import rollcluster
from notes import note, wait_for_note

@rollcluster.task
def long(_):
    note("running")
    wait_for_note("go")
    return "done"
"""


def measure(sheet):
    with Site() as site, ThreadPoolExecutor() as pool:
        site.deploy(1, COUNTING)
        site.write("work.py", WORK)
        site.write("rollcluster.toml", "[services.jobs]\nmodule = 'work'\nworkers = 1")
        cluster = site.run("wsgi", "--cache-file=cache", "--threads=4")
        for start in range(0, ENTRIES, 100_000):
            keys = f"range({start}, {start + 100_000})"
            cluster.eval(f"[cache_sync.save(f'session:{{n}}', n, ttl=3600) for n in {keys}] and 0")
        task = pool.submit(cluster.eval, "rollcluster.call('jobs.long')")
        until(lambda: site.notes("running"))
        gc.disable()  # a pause of ours would count as the server's slowest request
        with Traffic(cluster.port, busy=0, pausing=8, reconnecting=2) as traffic:
            outcome = cluster.try_restart()
            site.note("go")
            traffic.wait_for(1000)
        gc.enable()
        assert outcome["state"] == "complete", outcome
        assert cluster.status()["cache"]["entries"] == ENTRIES + 1
        miscounted = abs(cluster.eval("cache_sync.get('count')") - len(traffic.answers))
        is_task_wrong = task.result() != "done" or len(site.notes("running")) != 1
        sheet.add(TABLE, ROW, FAILED, traffic.failures.total() + miscounted + is_task_wrong)
        sheet.add(TABLE, ROW, SLOWEST, max(each.received - each.sent for each in traffic.answers))
        sheet.add(TABLE, ROW, "the whole restart (s)", outcome["seconds"])


def judge(sheet):
    sheet.target(FAILED, sheet.total(TABLE, ROW, FAILED), "≤", 0)
    sheet.target(SLOWEST, sheet.row(TABLE, ROW)[SLOWEST], "≤", 1)
