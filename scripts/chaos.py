"""Kills workers and templates at random during reloads, and checks that the cluster stays whole.

.venv/bin/python -m scripts.chaos --seed 7 --seconds 60
"""

import argparse
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

from tests.support.site import Site, until
from tests.support.traffic import Traffic

WORKERS = 4
BAD_RELEASES = ["raise ValueError", "def in_factory(): assert worker.id < 2"]


def kill_one(dice, processes):
    if pids := [process["pid"] for process in processes if process["pid"]]:
        with suppress(ProcessLookupError):
            os.kill(dice.choice(pids), signal.SIGKILL)


def wreak_havoc(site, cluster, dice, seconds):
    def reload(code):
        site.deploy(dice.randrange(10**6), code)
        cluster.begin_reload()

    acts = {
        "good reloads": lambda: reload(""),
        "bad reloads": lambda: reload(dice.choice(BAD_RELEASES)),
        "workers killed": lambda: kill_one(dice, cluster.workers(state=None)),
        "templates killed": lambda: kill_one(dice, cluster.status()["templates"]),
        "resets": lambda: cluster.control.post("/reload-reset"),
    }
    done, deadline = Counter(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        (name,) = dice.choices(list(acts), weights=[5, 2, 3, 2, 1])
        acts[name]()
        done[name] += 1
        time.sleep(dice.uniform(0, 0.5))
    return done


def run(interface, seed, seconds):
    with Site() as site:
        cluster = site.run(interface, workers=WORKERS)
        cluster.eval("cache_sync.save('kept', 42)")
        with Traffic(cluster.port, limit=seconds + 100) as traffic:
            done = wreak_havoc(site, cluster, random.Random(seed), seconds)
            site.deploy("last")
            cluster.reload()
            until(lambda: len(cluster.workers(state=None)) == WORKERS)
        # A killed worker takes its own connections with it, and nothing else may fail.
        lost, handled = traffic.failures.total(), site.notes("requests")
        print(f"{interface}: {dict(done)}; {len(traffic.answers)} answered, {lost} lost to kills")
        assert lost <= done["workers killed"] * traffic.clients, traffic.failures
        assert not traffic.failures.keys() & {
            "TimeoutError",
            "ConnectionRefusedError",
            "wrong answer",
        }
        assert len(handled) == len(set(handled)), "a request was handled twice"
        answers = [each.eval("VERSION, cache_sync.get('kept')") for each in cluster.each_worker()]
        assert answers == [["last", 42]] * WORKERS, answers
        until(lambda: len(cluster.family()) == WORKERS + 3)  # the master, janitor and template
        assert "rollcluster/master" not in cluster.log, cluster.log  # no traceback of the master's
        assert cluster.stop() == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    for each in "asgi", "wsgi":
        run(each, options.seed, options.seconds / 2)
