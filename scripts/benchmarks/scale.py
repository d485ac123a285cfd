"""What grows with the number of workers and of cache entries, each beside a smaller cluster."""

import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

from scripts.benchmarks.servers import cpu_seconds, total, wait_until_quiet
from tests.support.site import Site, until
from tests.support.traffic import Traffic, post, read_answer

REPEATS = 3
WIDE = "A reload under traffic"
TIME, MEMORY, LOST = "time (s)", "PSS (MiB)", "lost"
NARROW_SIZE, WIDE_SIZE, FACTOR = (8, 1250), (64, 10_000), 8  # workers and open connections

WORKERS = 2, 16
COSTS = "The cache, by the number of workers"
STALLS, WAIT = "A million entries and a cache file", "another process's slowest call (ms)"
SAVE_CPU = "CPU of a save (µs)"
HELD = 128 * 2**20
VALUE_SIZES = 100, 10_000
APP = """
    def fill(count, size):
        for number in range(count):
            cache_sync.save(f"key:{number}", "x" * size)
        return len(cache_sync.store())

    def read_all(count):
        return all(cache_sync.get(f"key:{number}") for number in range(count))

    def save_for_a_while(count):
        for number in range(count):
            cache_sync.save(f"key:{number % 1000}", "a short piece of text")
        return len(cache_sync.store())
"""
BIG = """
    big = cache_sync.store("big", max_size="400MB", evict=True)

    def fill(ends=None):
        for number in range(10**6):
            big.save(f"session:{number}", number, ends - time.monotonic() if ends else 3600)

    def listen():
        heard = threading.Event()
        big.on_change(lambda change: heard.set(), existing=True)
        heard.wait()

    def expire():
        fill(ends := time.monotonic() + 25)
        time.sleep(ends + 1 - time.monotonic())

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
    _stalls(sheet)
    for workers in WORKERS:
        _costs(sheet, workers)
    for interface in "ASGI", "WSGI":
        for size in NARROW_SIZE, WIDE_SIZE:
            for column, value in _reload(interface.lower(), *size).items():
                sheet.add(WIDE, _wide_row(interface, size), column, value)


def _wide_row(interface, size):
    return "{}: {} workers, {:,} connections".format(interface, *size)


def _growth_column(value_size):
    return f"growth / 128 MB of {value_size:,} B values"


def _stalls(sheet):
    """How long each thing holds the master, as a process that counts all the while sees it."""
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
            "a listener's first load": lambda: (run("listen()"), cluster.reload()),
            "evicting for 30 MB, and for a lower limit": lambda: run(
                "cache_sync.store('big', max_size='140MB', evict=True).save(0, b'x' * 30_000_000)"
            ),
            "clear, and the compaction after it": lambda: (run("big.clear()"), cluster.reload()),
            "all expire at once, and len": lambda: run("expire(), len(big)"),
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


def _costs(sheet, workers):
    row = f"{workers} workers"
    for size in VALUE_SIZES:
        with Site() as site:
            site.deploy(1, APP)
            cluster = site.run("wsgi", "--timeout=0", "--keep-alive=300", workers=workers)
            connections = cluster.each_worker()
            if size == VALUE_SIZES[0]:
                sheet.add(COSTS, row, SAVE_CPU, _cpu_of_a_save(cluster, connections[0]))
            before, count = _memory(cluster), HELD // (size + 10 + 128)
            assert connections[0].eval(f"fill({count}, {size})") == count
            with ThreadPoolExecutor(2) as pool:
                assert all(pool.map(methodcaller("eval", f"read_all({count})"), connections))
            sheet.add(COSTS, row, _growth_column(size), (_memory(cluster) - before) / HELD)


def _cpu_of_a_save(cluster, connection, count=100_000):
    wait_until_quiet(cluster)
    before = cpu_seconds(cluster)
    connection.eval(f"save_for_a_while({count})")
    return (cpu_seconds(cluster) - before) / count * 1e6


def _memory(cluster):
    return total(cluster, lambda process: process.memory_full_info().pss)


def _reload(interface, workers, connections):
    with Site() as site:
        cluster = site.run(interface, workers=workers)
        idle = [socket.create_connection(("127.0.0.1", cluster.port)) for _ in range(connections)]
        assert _failures(idle, 1) == 0
        site.deploy(22)
        wait_until_quiet(cluster)
        with Traffic(cluster.port, limit=600) as traffic:
            began = time.monotonic()
            cluster.reload()
            seconds = time.monotonic() - began
        lost = traffic.failures.total() + _failures(idle, 22)
        wait_until_quiet(cluster)
        memory = _memory(cluster) / 2**20
        for sock in idle:
            sock.close()
        return {TIME: seconds, MEMORY: memory, LOST: lost}


def _failures(sockets, version):
    def fails(sock):
        try:
            sock.sendall(post("/", ""))
            with sock.makefile("rb") as stream:
                return read_answer(stream)["version"] != version
        except (OSError, EOFError):
            return True

    return sum(map(fails, sockets))


def judge(sheet):
    waits = sheet.column(STALLS, WAIT)
    sheet.target("The slowest cache call in a restart (ms)", waits.pop("restart"), "≤", 1000)
    sheet.target("The slowest beside any other work (ms)", max(waits.values()), "≤", 100)
    for workers in WORKERS:
        for size in VALUE_SIZES:
            growth = sheet.row(COSTS, f"{workers} workers")[_growth_column(size)]
            sheet.target(f"{workers} workers: {_growth_column(size)}", growth, "≤", 2.5)
    few, many = sheet.column(COSTS, SAVE_CPU).values()
    sheet.target("CPU of a save, 16 workers / 2", many / few, "≤", 1.3)
    lost = sum(sheet.total(WIDE, row, LOST) for row in sheet.rows(WIDE))
    sheet.target("Lost at any width", lost, "≤", 0)
    for interface in "ASGI", "WSGI":
        narrow, wide = (sheet.row(WIDE, _wide_row(interface, s)) for s in (NARROW_SIZE, WIDE_SIZE))
        for cost, column in ("reload time", TIME), ("memory", MEMORY):
            label = f"{interface}: {cost} at {FACTOR} times the width, as a multiple"
            sheet.target(label, wide[column] / narrow[column], "≤", FACTOR)
