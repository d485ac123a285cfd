"""A deploy under traffic, and a killed worker, on a heavy app."""

import gc
import signal
import sys
import time

from scripts.benchmarks.servers import answers, new_site, serving, total, wait_until_quiet
from scripts.benchmarks.sheet import OURS, peers
from tests.support.site import until
from tests.support.traffic import Traffic

REPEATS = 5
TABLE = "Heavy app, 4 workers"
SWITCH, SLOWEST, LOST = "only new code after (s)", "slowest request (ms)", "lost"
MEMORY, FIRST, RETURN = "PSS (MiB)", "first answer (s)", "killed worker back (ms)"
IMPORT, COMMAND = "Cold import of the app (s)", "python -c 'import heavy'"
SERVERS = [
    (OURS, "asgi"),
    ("uvicorn", "asgi"),
    ("granian", "asgi"),
    (OURS, "wsgi"),
    ("gunicorn", "wsgi"),
    ("granian", "wsgi"),
]


def measure(sheet):
    with new_site() as site:
        site.write("version.py", "VERSION = 1")
        _import_seconds(site)  # fills the bytecode cache
        sheet.add(IMPORT, COMMAND, "idle machine", _import_seconds(site))
        for server, interface in SERVERS:
            row = f"{server} {interface.upper()}"
            site.write("version.py", "VERSION = 1")
            began = time.time()
            with serving(site, server, f"heavy:{interface}", interface, 4) as program:
                sheet.add(TABLE, row, FIRST, program.first_answer - began)
                for column, value in _reload(site, program).items():
                    sheet.add(TABLE, row, column, value)
                if row == f"{OURS} ASGI":
                    with _traffic(program):
                        sheet.add(IMPORT, COMMAND, "beside the traffic", _import_seconds(site))
            if server in (OURS, "gunicorn"):
                with serving(site, server, f"heavy:{interface}", interface, 1) as program:
                    sheet.add(TABLE, row, RETURN, _kill_the_worker(program))


def _import_seconds(site):
    began = time.monotonic()
    site.spawn(sys.executable, "-c", "import heavy, os; os._exit(0)").process.wait()
    return time.monotonic() - began


def _traffic(program):
    return Traffic(program.port, busy=4, pausing=16, reconnecting=8, path="/")


def _reload(site, program):
    def only_new_code_for_two_seconds():
        nonlocal last_old, seen
        fresh, seen = traffic.answers[seen:], len(traffic.answers)
        last_old = max([last_old, *(a.received for a in fresh if a.version == 1)])
        return any(a.version == 22 and a.received > last_old + 2 for a in fresh)

    gc.disable()  # a pause of ours would count as the server's slowest request
    with _traffic(program) as traffic:
        traffic.wait_for(2000)
        site.write("version.py", "VERSION = 22")
        last_old = began = time.monotonic()
        seen = 0
        program.signal(signal.SIGHUP)
        until(only_new_code_for_two_seconds, 90)
    gc.enable()
    first_new = min(a.received for a in traffic.answers if a.version == 22)
    wait_until_quiet(program)
    return {
        SWITCH: max(last_old, first_new) - began,
        SLOWEST: 1000 * max(a.received - a.sent for a in traffic.answers if a.received > began),
        LOST: traffic.failures.total(),
        MEMORY: total(program, lambda process: process.memory_full_info().pss) / 2**20,
    }


def _kill_the_worker(program):
    worker = max(program.family(), key=lambda process: process.pid)
    began = time.monotonic()
    worker.kill()
    while not answers(program.port):
        assert time.monotonic() < began + 30
    return 1000 * (time.monotonic() - began)


def judge(sheet):
    switch, slowest, memory, back = (
        sheet.column(TABLE, c) for c in (SWITCH, SLOWEST, MEMORY, RETURN)
    )
    (cold,) = sheet.column(IMPORT, "idle machine").values()
    for interface in "ASGI", "WSGI":
        ours = f"{OURS} {interface}"
        for name, measured, bound in (
            ("reload time beyond one cold import (s)", switch[ours] - cold, 0.4),
            ("reload time / fastest peer's", switch[ours] / min(peers(switch)), 0.5),
            ("reload time / uvicorn's", switch[ours] / switch["uvicorn ASGI"], 0.2),
            ("slowest request / best peer's", slowest[ours] / min(peers(slowest)), 2),
            ("memory / leanest peer's", memory[ours] / min(peers(memory)), 0.4),
            ("killed worker's return / gunicorn's", back[ours] / back["gunicorn WSGI"], 0.05),
            ("requests lost in these reloads", sheet.total(TABLE, ours, LOST), 0),
        ):
            sheet.target(f"{interface}: {name}", measured, "≤", bound)
