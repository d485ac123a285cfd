"""Reloads of a very wide cluster and of a very large cache, each beside a smaller one."""

import socket
import time

from scripts.benchmarks.servers import total, wait_until_quiet
from tests.support.site import Site
from tests.support.traffic import Traffic, post, read_answer

REPEATS = 3
TABLE = "A reload under traffic"
TIME, MEMORY, LOST = "time (s)", "PSS (MiB)", "lost"
# Workers, open connections and cache entries; then the factor between the two sizes.
PAIRS = {
    "width": ((8, 1250, 0), (64, 10_000, 0), 8),
    "cache": ((4, 0, 100_000), (4, 0, 1_000_000), 10),
}


def _row(interface, size):
    return "{}: {} workers, {:,} connections, {:,} entries".format(interface, *size)


def measure(sheet):
    for interface in "ASGI", "WSGI":
        for small, large, _ in PAIRS.values():
            for size in small, large:
                for column, value in _reload(interface.lower(), *size).items():
                    sheet.add(TABLE, _row(interface, size), column, value)


def _reload(interface, workers, connections, entries):
    with Site() as site:
        cluster = site.run(interface, workers=workers)
        cluster.eval(
            f"sum(cache_sync.save(f'key:{{n}}', 'text') is None for n in range({entries}))"
        )
        idle = [socket.create_connection(("127.0.0.1", cluster.port)) for _ in range(connections)]
        assert _failures(idle, 1) == 0
        wait_until_quiet(cluster)
        site.deploy(22)
        with Traffic(cluster.port, limit=600) as traffic:
            began = time.monotonic()
            cluster.reload()
            seconds = time.monotonic() - began
        lost = traffic.failures.total() + _failures(idle, 22)
        lost += entries - cluster.eval("len(cache_sync.store())")
        wait_until_quiet(cluster)
        memory = total(cluster, lambda process: process.memory_full_info().pss) / 2**20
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
    lost = sum(sheet.total(TABLE, row, LOST) for row in sheet.rows(TABLE))
    sheet.target("Lost at any size", lost, "≤", 0)
    for interface in "ASGI", "WSGI":
        for name, (small, large, factor) in PAIRS.items():
            before, after = (sheet.row(TABLE, _row(interface, size)) for size in (small, large))
            for cost, column in ("reload time", TIME), ("memory", MEMORY):
                label = f"{interface}: {cost} at {factor} times the {name}, as a multiple"
                sheet.target(label, after[column] / before[column], "≤", factor)
