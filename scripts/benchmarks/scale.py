"""How long work on a large cache holds up a process that counts all the while."""

import sys
import time

from tests.support.site import Site, until

REPEATS = 3
STALLS, WAIT = "A million entries and a cache file", "another process's slowest call (ms)"
BIG = """
    big = cache_sync.store("big", max_size="400MB", evict=True)

    def fill():
        for number in range(10**6):
            big.save(f"session:{number}", number, ttl=3600)

    def visit_tenants():
        for tenant in range(10_000):
            cache_sync.store(f"tenant-{tenant}", max_size="1MB", evict=True).save("seen", 1)
"""
PROBE = """
    import time
    from rollcluster import cache_sync

    cache_sync.attach("big")
    while True:
        began = time.monotonic()
        cache_sync.incr("probe")
        if (took := time.monotonic() - began) > 0.002:
            print(took, flush=True)
        time.sleep(0.002)
"""


def measure(sheet):
    with Site() as site:
        site.deploy(1, BIG)
        cluster = site.run("wsgi", "--name=big", "--timeout=0", "--cache-file=cache", workers=1)
        probe = site.spawn(sys.executable, site.write("count.py", PROBE))
        until(lambda: cluster.eval("cache_sync.get('probe')"))

        def run(code):
            with cluster.connect() as worker:
                worker.connect()
                worker.sock.settimeout(300)
                worker.eval(f"len([{code}])")

        for row, act in {
            "filling": lambda: run("fill()"),
            "restart": cluster.try_restart,
            "keys, items and len": lambda: run("big.keys(), big.items(), len(big)"),
            "evicting half of them": lambda: run(
                "cache_sync.store('big', max_size='70MB', evict=True), time.sleep(4)"
            ),
            "clear, and the compaction after it": lambda: (run("big.clear()"), cluster.reload()),
            "10,000 stores, status and a reload": lambda: (
                run("visit_tenants()"),
                cluster.status(),
                cluster.reload(),
            ),
        }.items():
            seen = len(probe.log)
            act()
            time.sleep(1)
            waits = map(float, probe.log[seen:].split())
            sheet.add(STALLS, row, WAIT, 1000 * max(waits, default=0.002))


def judge(sheet):
    waits = sheet.column(STALLS, WAIT)
    sheet.target("The slowest cache call in a restart (ms)", waits.pop("restart"), "≤", 1000)
    sheet.target("The slowest beside any other work (ms)", max(waits.values()), "≤", 100)
