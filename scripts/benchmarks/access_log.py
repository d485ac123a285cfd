"""Requests per second with the access log on: a peer's line, with and without us in front."""

import os
from contextlib import ExitStack

from scripts.benchmarks.servers import new_site, started, wrk
from scripts.benchmarks.throughput import BROWSER

REPEATS = 3
RATE = "Requests per second, with the access log on"
FRONT = "with rollcluster in front"
_GUNICORN = "gunicorn {app} -w {workers} -b 127.0.0.1:{{port}} --access-logfile - --keep-alive 75"
_UVICORN = "uvicorn {app} --workers {workers} --port {{port}} --http httptools"
LINES = {
    "Flask": _GUNICORN.replace("{app}", "on_flask:wsgi -k gthread"),
    "Django": _GUNICORN.replace("{app}", "on_django:wsgi -k gthread"),
    "Starlette": _UVICORN.replace("{app}", "on_starlette:asgi"),
    "FastAPI": _UVICORN.replace("{app}", "on_fastapi:asgi"),
}


def measure(sheet):
    for name, line in LINES.items():
        line = line.format(workers=os.cpu_count())
        with new_site() as site, ExitStack() as running:
            programs = {
                column: running.enter_context(started(site, command))
                for column, command in (("the peer", line), (FRONT, f"rollcluster {line}"))
            }
            for _ in range(2):
                for column, program in programs.items():
                    rate, _ = wrk(site, program.port, seconds=1, headers=BROWSER)
                    sheet.add(RATE, name, column, rate)


def judge(sheet):
    for name in LINES:
        rates = sheet.row(RATE, name)
        sheet.target(f"{name}: ours / the peer's", rates[FRONT] / rates["the peer"], "≥", 1)
