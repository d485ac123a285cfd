"""Two hosts and a hub, beside bare nats-py on the same hub."""

import shutil
import sys
from contextlib import ExitStack

from rollcluster.fleet.keys import Keys
from scripts.benchmarks.servers import new_site
from scripts.benchmarks.sheet import OURS
from tests.support.fleet import SECRET, Fleet, wait_until_met
from tests.support.traffic import Traffic

REPEATS = 3
TIMES, RELOADS = "Median (µs)", "Five reloads of all hosts under traffic"
READ, WRITE, CALL = "get of a small string", "write visible on another host", "remote call"
BASELINE = "one host, or bare nats-py"
CODE = "from caches import open_cache, run\nfrom spanning import *"


def measure(sheet):
    with new_site() as site:
        for name in "ab":
            shutil.copytree(site.path, site.path / name, ignore=shutil.ignore_patterns("a", "b"))
        fleet = Fleet(site)
        _bare(sheet, site, fleet)
        site.deploy(1, CODE)
        alone = site.run("asgi", workers=1)
        a = fleet.host("a", code=CODE)
        b = fleet.host("b", code=CODE, toml="[services.two]\nmodule = 'work'\nworkers = 2")
        wait_until_met(a, b)
        for host in alone, a:
            host.eval("open_cache('rollcluster', 'small string', 1000)")
        for column, host in ((BASELINE, alone), (OURS, a)) * 3:
            began, ended, calls = host.eval("run('get')")
            sheet.add(TIMES, READ, column, (ended - began) / calls * 1e6)
        b.eval("listen()")
        a.eval("write()")
        sheet.add(TIMES, WRITE, OURS, b.eval("median_delay()"))
        sheet.add(TIMES, CALL, OURS, a.eval("call_remotely() or median_delay()"))
        with ExitStack() as stack:
            loads = [stack.enter_context(Traffic(host.port, path="/")) for host in (a, b)]
            for _ in range(5):
                site.cli("reload", "--all", cwd="a").check_returncode()
        sheet.add(RELOADS, OURS, "requests", sum(len(load.answers) for load in loads))
        sheet.add(RELOADS, OURS, "lost", sum(load.failures.total() for load in loads))


def _bare(sheet, site, fleet):
    login = fleet.addresses[0], Keys(SECRET).hub_token
    far = site.spawn(sys.executable, "spanning.py", "bare_far_end", *login)
    far.wait_for_log("ready")
    near = site.execute(sys.executable, "spanning.py", "bare_near_end", *login)
    sheet.add(TIMES, WRITE, BASELINE, float(far.log.split()[-1]))
    sheet.add(TIMES, CALL, BASELINE, float(near.stdout))
    far.end()


def judge(sheet):
    for row, against, bound in (
        (READ, "on one host", 1.03),
        (WRITE, "a bare put and watch", 2),
        (CALL, "a bare request", 2),
    ):
        times = sheet.row(TIMES, row)
        sheet.target(f"Time of a {row} / {against}", times[OURS] / times[BASELINE], "≤", bound)
    sheet.target("Lost in fleet reloads", sheet.total(RELOADS, OURS, "lost"), "≤", 0)
