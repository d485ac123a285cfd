"""Requests per second, for small answers on kept connections and on new ones."""

import os
from contextlib import ExitStack

from scripts.benchmarks.servers import new_site, serving, wrk
from scripts.benchmarks.sheet import OURS, peers

REPEATS = 3
RATE = "Requests per second"
SYNC = "gunicorn sync"
APPS = {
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
SERVERS = {
    "asgi": [OURS, "uvicorn", "granian"],
    "wsgi": [OURS, "gunicorn", SYNC, "granian", "uWSGI"],
}


def measure(sheet):
    for name, app in APPS.items():
        interface = app.partition(":")[2]
        with new_site() as site, ExitStack() as running:
            ports = {
                server: running.enter_context(
                    serving(site, server, app, interface, os.cpu_count())
                ).port
                for server in SERVERS[interface]
            }
            loads = {name: True} | ({f"{name}, reconnecting": False} if name == "Flask" else {})
            for row, keep_alive in loads.items():
                for server, port in 2 * list(ports.items()):
                    rate, _ = wrk(site, port, seconds=1, headers=BROWSER, keep_alive=keep_alive)
                    sheet.add(RATE, row, server, rate)


def judge(sheet):
    for name in "Starlette", "FastAPI", "Flask", "Django":
        rates = sheet.row(RATE, name)
        sheet.target(f"{name} / best peer", rates[OURS] / max(peers(rates)), "≥", 0.9)
        if SYNC in rates:
            gunicorns = max(rates["gunicorn"], rates[SYNC])
            sheet.target(f"{name} / gunicorn", rates[OURS] / gunicorns, "≥", 2.5)
