"""Requests per second and p99 on each engine, beside the engines alone and uWSGI."""

import os
from contextlib import ExitStack

from scripts.benchmarks.servers import new_site, serving, wrk
from scripts.benchmarks.sheet import OURS, peers

REPEATS = 3
RATE, P99, OTHER_LOADS = "Requests per second", "p99 (ms)", "The same ratios under other loads"
GRANIAN = f"{OURS} granian"
APPS = {
    "raw ASGI": "on_raw:asgi",
    "Starlette": "on_starlette:asgi",
    "FastAPI": "on_fastapi:asgi",
    "raw WSGI": "on_raw:wsgi",
    "Flask": "on_flask:wsgi",
    "Django": "on_django:wsgi",
}
SERVERS = {
    "asgi": [OURS, "uvicorn", GRANIAN, "granian"],
    "wsgi": [OURS, "gunicorn", GRANIAN, "granian", "gunicorn sync", "uWSGI"],
}
LOADS = {
    "small": ("/", True),
    "small, reconnecting": ("/", False),
    "1 MB": ("/large", True),
    "1 MB, reconnecting": ("/large", False),
}


def measure(sheet):
    for name, app in APPS.items():
        with new_site() as site, ExitStack() as running:
            interface = app[-4:]
            programs = {
                server: running.enter_context(serving(site, server, app, interface, os.cpu_count()))
                for server in SERVERS[interface]
            }
            for load, (path, keep_alive) in LOADS.items():
                seconds, turns = (3, 3) if load == "small" else (1, 1)
                for server, program in turns * list(programs.items()):
                    port = program.port
                    rate, p99 = wrk(site, port, path, seconds=seconds, keep_alive=keep_alive)
                    sheet.add(RATE, f"{name}, {load}", server, rate)
                    sheet.add(P99, f"{name}, {load}", server, p99)


def judge(sheet):
    for name, app in APPS.items():
        engine = SERVERS[app[-4:]][1]
        for load in LOADS:
            rates = sheet.row(RATE, f"{name}, {load}")
            best = max(rates[OURS], rates[GRANIAN])
            ratios = {
                "default engine / that engine alone": rates[OURS] / rates[engine],
                "on granian / granian alone": rates[GRANIAN] / rates["granian"],
                "best engine / best peer": best / max(peers(rates)),
            }
            for column, ratio in ratios.items():
                if load == "small":
                    sheet.target(f"{name}: {column}", ratio, "≥", 0.97)
                else:
                    sheet.add(OTHER_LOADS, f"{name}, {load}", column, ratio)
            if (name, load) == ("Flask", "small"):
                gunicorn = max(rates["gunicorn"], rates["gunicorn sync"])
                sheet.target("Flask: best engine / gunicorn", best / gunicorn, "≥", 2.5)
