"""Queues in WSGI servers: quick requests among slow ones, and twice as many as can be served."""

import asyncio
import random
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import uvloop

from scripts.benchmarks.servers import is_listening, new_site, serving
from scripts.benchmarks.sheet import OURS
from tests.support.site import ROOT, free_port, until

REPEATS = 3
APP, WORKERS, SYNC = "mixed:wsgi", 4, "gunicorn sync"
SERVERS = [OURS, SYNC, "gunicorn", "granian"]
P90, P99 = "p90 of the quick requests (ms)", "p99 of the quick requests (ms)"
USEFUL = "Share of capacity that is useful, at twice the capacity"
CAPACITY = WORKERS / (0.95 * 0.002 + 0.05 * 0.2)
# The share of capacity, how a slow request spends its time, and whether nginx is in front.
MIXES = {
    f"{share:.0%} of capacity{words}": (share, kind, is_proxied)
    for words, kind, is_proxied in [
        ("", "wait", False),
        (", behind nginx", "wait", True),
        (", slow ones on the CPU", "burn", False),
    ]
    for share in (0.25, 0.5)
}
SECONDS = {"wait": 10, "burn": 6}
PATIENCES = [0.1, 0.5, 2, 5]
_WORK = 20  # milliseconds for each request under overload


def measure(sheet):
    measure_mixes(sheet, MIXES)
    measure_overload(sheet, PATIENCES)


def measure_mixes(sheet, mixes):
    with new_site() as site, ExitStack() as running:
        direct = {name: _start(running, site, name) for name in SERVERS}
        proxied = {name: running.enter_context(_nginx(site, port)) for name, port in direct.items()}
        for mix in mixes:
            share, kind, is_proxied = MIXES[mix]
            ports = proxied if is_proxied else direct
            load = partial(_quick_ones, rate=share * CAPACITY, kind=kind, seconds=SECONDS[kind])
            # Servers whose requests only wait leave the cores free, so they can run together.
            for group in [SERVERS] if kind == "wait" else [[name] for name in SERVERS]:
                results = uvloop.run(_together(load, [ports[name] for name in group]))
                for name, times in zip(group, results, strict=True):
                    for table, rank in (P90, 0.9), (P99, 0.99):
                        sheet.add(table, mix, name, sorted(times)[int(len(times) * rank)] * 1000)


def measure_overload(sheet, patiences):
    capacity, names = WORKERS * 1000 / _WORK, [OURS, SYNC]
    for patience in patiences:
        with new_site() as site, ExitStack() as running:
            load = partial(_useful_per_second, rate=2 * capacity, patience=patience)
            rates = uvloop.run(_together(load, [_start(running, site, name) for name in names]))
        for name, useful in zip(names, rates, strict=True):
            sheet.add(USEFUL, f"clients leave after {patience:g} s", name, useful / capacity)


def judge(sheet):
    for table in P90, P99:
        for mix in sheet.rows(table):
            row, name = sheet.row(table, mix), f"{table[:3]}, {mix}"
            sheet.target(f"{name}: beside sync (ms)", row[OURS], "≤", 1.25 * row[SYNC] + 5)
            keeping = min(row["gunicorn"], row["granian"])
            sheet.target(f"{name}: / best that keeps connections", row[OURS] / keeping, "≤", 0.5)
    for name, useful in sheet.column(USEFUL, OURS).items():
        sheet.target(f"Useful share when {name}", useful, "≥", 0.8)


def _start(running, site, server):
    return running.enter_context(serving(site, server, APP, "wsgi", WORKERS)).port


async def _together(load, ports):
    tasks = []
    for port in ports:
        tasks.append(asyncio.create_task(load(port)))
        await asyncio.sleep(0.1)  # or the same arrivals would meet in this loop
    return await asyncio.gather(*tasks)


@contextmanager
def _nginx(site, upstream):
    """The example's configuration, on other addresses."""
    port = free_port()
    example = (ROOT / "examples/deploy/nginx.conf").read_text()
    example = example.replace("unix:/run/shop.sock", f"127.0.0.1:{upstream}")
    example = example.replace("listen 80;", f"listen 127.0.0.1:{port};")
    text = f"daemon off; pid {port}.pid; events {{}} http {{ access_log off; {example} }}"
    program = site.spawn(
        "nginx", "-e", "stderr", "-p", site.path, "-c", site.write(f"{port}.conf", text)
    )
    try:
        until(lambda: is_listening(port))
        yield port
    finally:
        program.end()


async def _quick_ones(port, rate, kind, seconds):
    """Arrivals are random, and the same for each server. Connections are pooled, as by a proxy."""
    pool, times, draw = [], [], random.Random(1)

    async def ask(is_slow):
        began = time.monotonic()
        reader, writer = pool.pop() if pool else await asyncio.open_connection("127.0.0.1", port)
        path = f"/{kind}/200" if is_slow else "/wait/2"
        writer.write(f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        answer = await reader.readuntil(b"done")
        if not is_slow:
            times.append(time.monotonic() - began)
        writer.close() if b"close" in answer.lower() else pool.append((reader, writer))

    due = time.monotonic()
    async with asyncio.TaskGroup() as clients:
        for _ in range(int(rate * seconds)):
            due += draw.expovariate(rate)
            await asyncio.sleep(due - time.monotonic())
            clients.create_task(ask(draw.random() < 0.05))
    for _, writer in pool:
        writer.close()
    return times


async def _useful_per_second(port, rate, patience):
    """Clients come at a steady rate. Only the time after the queue has built up counts."""
    began, received = time.monotonic(), []
    start, end = 2 * patience + 1, 2 * patience + 5

    async def ask():
        with suppress(OSError):
            async with asyncio.timeout(patience):
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                with closing(writer):
                    writer.write(
                        b"GET /wait/%d HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n" % _WORK
                    )
                    if (await reader.read()).endswith(b"done"):
                        received.append(time.monotonic() - began)

    async with asyncio.TaskGroup() as clients:
        for number in range(int(rate * end)):
            await asyncio.sleep(began + number / rate - time.monotonic())
            clients.create_task(ask())
    return sum(start <= when < end for when in received) / (end - start)
