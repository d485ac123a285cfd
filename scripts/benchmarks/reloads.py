"""A deploy under traffic, and a killed worker, on a heavy app."""

import gc
import signal
import sys
import time

from scripts.benchmarks.servers import answers, new_site, serving, total, wait_until_quiet
from scripts.benchmarks.sheet import OURS
from tests.support.site import until
from tests.support.traffic import Traffic

REPEATS = 3
TABLE = "Heavy app, 4 workers"
SWITCH, SLOWEST, LOST = "only new code after (s)", "slowest request (ms)", "lost"
MEMORY, RETURN = "PSS (MiB)", "killed worker back (ms)"
IMPORT, COMMAND = "Cold import of the app (s)", "python -c 'import heavy'"
PRELOADED = f"{OURS} --preload"
SERVERS = [
    *((server, "asgi") for server in (OURS, PRELOADED, "uvicorn", "granian")),
    *((server, "wsgi") for server in (OURS, PRELOADED, "gunicorn", "granian")),
]


def measure(sheet):
    with new_site() as site:
        site.write("version.py", "VERSION = 1")
        _import_seconds(site)  # fills the bytecode cache
        sheet.add(IMPORT, COMMAND, "idle machine", _import_seconds(site))
        for line, interface in SERVERS:
            row, (server, *flags) = f"{line} {interface.upper()}", line.split()
            site.write("version.py", "VERSION = 1")
            with serving(site, server, f"heavy:{interface}", interface, 4, *flags) as program:
                for column, value in _reload(site, program).items():
                    sheet.add(TABLE, row, column, value)
            if interface == "wsgi" and server != "granian":
                with serving(site, server, "heavy:wsgi", interface, 1, *flags) as program:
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
    gunicorn = sheet.row(TABLE, "gunicorn WSGI")
    for line, column, bound in (
        (OURS, SWITCH, 1.5),
        (OURS, SLOWEST, 0.02),
        (PRELOADED, SWITCH, 0.55),
        (PRELOADED, MEMORY, 0.4),
        (PRELOADED, RETURN, 0.05),
    ):
        ratio = sheet.row(TABLE, f"{line} WSGI")[column] / gunicorn[column]
        sheet.target(f"{line}: {column} / gunicorn's", ratio, "≤", bound)
    ours = [row for row in sheet.rows(TABLE) if row.startswith(OURS)]
    sheet.target("Requests lost", sum(sheet.total(TABLE, row, LOST) for row in ours), "≤", 0)
