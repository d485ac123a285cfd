"""Requests per second and p99 on each engine, beside the engines alone and uWSGI."""

import os
from contextlib import ExitStack

from scripts.benchmarks.servers import new_site, serving, wrk
from scripts.benchmarks.sheet import OURS

REPEATS = 3
RATE, P99 = "Requests per second", "p99 (ms)"
SYNC = "gunicorn sync"
APPS = {
    "raw ASGI": "on_raw:asgi",
    "Starlette": "on_starlette:asgi",
    "FastAPI": "on_fastapi:asgi",
    "raw WSGI": "on_raw:wsgi",
    "Flask": "on_flask:wsgi",
    "Django": "on_django:wsgi",
}
BROWSER = [
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "Accept-Language: en-US,en;q=0.5",
    "Accept-Encoding: gzip, deflate, br, zstd",
    "Referer: https://example.com/",
    "Cookie: _ga=GA1.1.1234567890.1700000000; sessionid=k3j5h2g8d9s0a1q4w7e6r5t2y8u1i3o0",
    "Sec-Fetch-Dest: document",
    "Sec-Fetch-Mode: navigate",
]
LOADS = {
    "small": {},
    "small, browser": {"headers": BROWSER},
    "reconnecting": {"keep_alive": False},
    "reconnecting, browser": {"keep_alive": False, "headers": BROWSER},
    "10 kB POST": {"path": "/upload", "post": 10_000},
    "1 MB": {"path": "/large"},
}
# Each server's turns of one second under each load. The close races get the most.
TURNS = {
    "asgi": {
        "small": {OURS: 2, "uvicorn": 2, "granian": 2},
        "reconnecting": {OURS: 1, "uvicorn": 1},
    },
    "wsgi": {
        "small": {OURS: 3, "granian": 3, "gunicorn": 3, SYNC: 1, "uWSGI": 1},
        "small, browser": {OURS: 3, "granian": 3, "gunicorn": 1, SYNC: 1, "uWSGI": 1},
        "reconnecting": {OURS: 2, "uWSGI": 2},
        "reconnecting, browser": {OURS: 2, "uWSGI": 2},
        "10 kB POST": {OURS: 1, "gunicorn": 1, SYNC: 1},
        "1 MB": {OURS: 1, "gunicorn": 1, "granian": 1},
    },
}


def measure(sheet):
    for name, app in APPS.items():
        interface = app.partition(":")[2]
        with new_site() as site, ExitStack() as running:
            programs = {
                server: running.enter_context(serving(site, server, app, interface, os.cpu_count()))
                for server in TURNS[interface]["small"]
            }
            for load, turns in TURNS[interface].items():
                for server in _interleaved(turns):
                    rate, p99 = wrk(site, programs[server].port, seconds=1, **LOADS[load])
                    sheet.add(RATE, f"{name}, {load}", server, rate)
                    sheet.add(P99, f"{name}, {load}", server, p99)


def _interleaved(turns):
    rounds = range(max(turns.values()))
    return [server for round in rounds for server, count in turns.items() if round < count]


def judge(sheet):
    for name, app in APPS.items():
        rates = sheet.row(RATE, f"{name}, small")
        if app.endswith("wsgi"):
            _judge_wsgi(sheet, name)
        else:
            sheet.target(f"{name}: on uvicorn / uvicorn", rates[OURS] / rates["uvicorn"], "≥", 0.97)


def _judge_wsgi(sheet, name):
    def target(load, against, rivals, bound):
        rates = sheet.row(RATE, f"{name}, {load}")
        ratio = rates[OURS] / max(rates[rival] for rival in rivals)
        sheet.target(f"{name}, {load}: ours / {against}", ratio, "≥", bound)

    if name != "raw WSGI":
        for load in "small", "small, browser":
            target(load, "best peer", ["granian", "uWSGI", "gunicorn", SYNC], 0.9)
            target(load, "gunicorn", ["gunicorn", SYNC], 2.5)
