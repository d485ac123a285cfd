"""The CPU that a request takes over HTTP/2, and the rate, beside the peers. One worker each."""

import re
from contextlib import ExitStack

from scripts.benchmarks.servers import cpu_seconds, new_site, started
from scripts.benchmarks.sheet import OURS

REPEATS = 3
CPU, RATE = "CPU for a request over HTTP/2 (µs)", "Requests per second over HTTP/2"
_GUNICORN = (
    "gunicorn {app} -b 127.0.0.1:{{port}} --http-protocols h2,h1 --http2-cleartext both "
    "--log-level warning -k "
)
_COMMON = {
    OURS: "rollcluster run {app} -w 1 --port {{port}} --http2",
    "hypercorn": "hypercorn {app} -b 127.0.0.1:{{port}} -k uvloop -c hypercorn.toml",
}
LINES = {
    "asgi": {
        **_COMMON,
        "gunicorn": _GUNICORN + "asgi",
        "uvicorn": "uvicorn {app} --port {{port}} --http zttp --http2 --no-access-log",
    },
    "wsgi": {**_COMMON, "gunicorn": _GUNICORN + "gthread"},
}
APPS = {
    "raw ASGI": "on_raw:asgi",
    "Starlette": "on_starlette:asgi",
    "raw WSGI": "on_raw:wsgi",
    "Flask": "on_flask:wsgi",
}


def measure(sheet):
    for name, app in APPS.items():
        with new_site() as site, ExitStack() as running:
            site.write("hypercorn.toml", "keep_alive_max_requests = 100_000_000")
            programs = {
                server: running.enter_context(started(site, line.format(app=app)))
                for server, line in LINES[app.partition(":")[2]].items()
            }
            for _ in range(2):
                for server, program in programs.items():
                    before = cpu_seconds(program)
                    count = _requests_in_a_second(program)
                    sheet.add(RATE, name, server, count)
                    sheet.add(CPU, name, server, (cpu_seconds(program) - before) / count * 1e6)


def _requests_in_a_second(program):
    """On so many connections that none reaches its limit of streams."""
    url = f"http://127.0.0.1:{program.port}/"
    text = program.site.execute("h2load", "-c16", "-m4", "-D1", url).stdout
    return int(re.search(r"(\d+) 2xx, 0 3xx, 0 4xx, 0 5xx", text)[1])


def judge(sheet):
    for name, app in APPS.items():
        costs, rates = sheet.row(CPU, name), sheet.row(RATE, name)
        least = min(costs["gunicorn"], costs["hypercorn"])
        sheet.target(f"{name}: CPU, ours / gunicorn or hypercorn", costs[OURS] / least, "≤", 0.5)
        if app.endswith("asgi"):
            sheet.target(f"{name}: rate, ours / uvicorn", rates[OURS] / rates["uvicorn"], "≥", 1)
