"""gevent workers beside gunicorn's: request rates, and thousands of requests that wait."""

import asyncio
import os
import signal
import time
from contextlib import ExitStack, closing, suppress

import uvloop

from scripts.benchmarks.servers import new_site, serving, wrk
from scripts.benchmarks.sheet import OURS
from tests.support.site import free_port

REPEATS = 3
THEIRS = "gunicorn"
RATE = "Requests per second on gevent"
WAITS = "5,000 requests that each wait a second"
SECONDS, LOST = "seconds", "lost in a reload"
APPS = {"raw WSGI": ("on_raw:wsgi", 2), "Flask": ("on_flask:wsgi", 1.5)}  # each with its target
CROWD = 5000
_FLAGS = "-k", "gevent", "--worker-connections", str(CROWD), "--backlog", str(2 * CROWD)


def measure(sheet):
    workers = os.cpu_count()
    with new_site() as site:
        for name, (app, _) in APPS.items():
            with ExitStack() as running:
                ports = {
                    server: running.enter_context(
                        serving(site, server, app, "wsgi", workers, *_FLAGS)
                    ).port
                    for server in (OURS, THEIRS)
                }
                for server, port in 3 * list(ports.items()):
                    sheet.add(RATE, name, server, wrk(site, port, seconds=1)[0])
        site.env["BACKEND"] = str(backend := free_port())
        for server in OURS, THEIRS:
            with serving(site, server, "on_waits:wsgi", "wsgi", workers, *_FLAGS) as program:
                began = time.monotonic()
                assert uvloop.run(_crowd(program, backend, reloads=False)) == CROWD
                sheet.add(WAITS, server, SECONDS, time.monotonic() - began)
                sheet.add(
                    WAITS, server, LOST, CROWD - uvloop.run(_crowd(program, backend, reloads=True))
                )


def judge(sheet):
    for name, (_, bound) in APPS.items():
        rates = sheet.row(RATE, name)
        sheet.target(f"{name}: ours / gunicorn's", rates[OURS] / rates[THEIRS], "≥", bound)
    seconds = sheet.column(WAITS, SECONDS)
    sheet.target("5,000 that wait: time / gunicorn's", seconds[OURS] / seconds[THEIRS], "≤", 1)
    sheet.target("5,000 that wait: lost in a reload", sheet.total(WAITS, OURS, LOST), "≤", 0)


async def _crowd(program, backend, *, reloads):
    """How many were answered. A reload is asked for when the first reaches the backend."""

    async def answer_late(_, writer):
        nonlocal reloads
        if reloads:
            reloads = False
            program.signal(signal.SIGHUP)
        with closing(writer):
            await asyncio.sleep(1)
            writer.write(b".")

    async def ask():
        with suppress(OSError, EOFError):
            async with asyncio.timeout(30):
                reader, writer = await asyncio.open_connection("127.0.0.1", program.port)
                with closing(writer):
                    writer.write(b"GET /wait HTTP/1.1\r\nHost: x\r\n\r\n")
                    return (await reader.readuntil(b"done")).startswith(b"HTTP/1.1 200")
        return False

    async with await asyncio.start_server(answer_late, "127.0.0.1", backend, backlog=CROWD):
        return sum(await asyncio.gather(*(ask() for _ in range(CROWD))))
