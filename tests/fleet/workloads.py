"""What the fleet's tests have their hosts run, and the checks that go with it."""

import itertools
from collections import Counter
from contextlib import suppress

from tests.support.site import RemoteError, until

JOBS = "[services.jobs]\nmodule = 'jobs'\nworkers = {}\n"
ITEMS = "sorted(cache_sync.items())"
SINGLETON = """
    @rollcluster.singleton
    def job():
        while not worker.draining:
            note("ticks", f"{os.environ['ROLLCLUSTER_NODE']} {os.getpid()} {VERSION}")
            time.sleep(0.02)
"""
WRITER = """
    def write():
        host = os.environ["ROLLCLUSTER_NODE"]
        for number in range(10**6):
            if noted("enough"):
                return note("finished")
            try:
                cache_sync.save(f"{host} {number}", number)
                note("acknowledged", f"{host} {number}")
                note("counted", cache_sync.incr("count"))
                cache_sync.save("filler", "x" * 5000)
            except rollcluster.CacheUnavailable:
                note("unsure")
            time.sleep(0.08)

    rollcluster.on_worker_start(lambda: threading.Thread(target=write, daemon=True).start())
"""


def succeeds(host, expression):
    with suppress(RemoteError):
        host.eval(expression)
        return True
    return False


def singleton_runs(site):
    """Each run of the singleton: its host, pid and version."""
    return [run.split() for run, _ in itertools.groupby(site.notes("ticks"))]


def wait_until_all_write(site, names):
    seen = len(site.notes("acknowledged"))

    def all_have_written():
        fresh = Counter(line[0] for line in site.notes("acknowledged")[seen:])
        return all(fresh[name] > 5 for name in names)

    until(all_have_written, timeout=90)


def stop_writing(site, writers):
    site.note("enough")
    until(lambda: len(site.notes("finished")) >= writers)


def assert_nothing_acknowledged_is_lost(site, hosts):
    last = hosts[-1]
    until(lambda: all(host.eval(ITEMS) == last.eval(ITEMS) for host in hosts), timeout=60)
    assert set(last.eval("cache_sync.keys()")) >= set(site.notes("acknowledged"))
    counted = list(map(int, site.notes("counted")))
    assert len(counted) == len(set(counted))
    # One more may be that of a host which was killed before it could note it.
    at_most = len(counted) + len(site.notes("unsure")) + 1
    assert max(counted) <= last.eval("cache_sync.get('count')") <= at_most
