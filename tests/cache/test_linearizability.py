"""Seeded concurrent histories on real processes, with reloads, restarts and interruptions."""

import json
import math
import os
import random
import signal
from collections import defaultdict

import pytest

from tests.support.linearizability import Operation, is_linearizable
from tests.support.site import until

# Each thread writes a line before and after each operation, so a kill leaves it in doubt.
CLIENTS = """
    import itertools, json, random

    def client(number):
        dice = random.Random(f"{seed} {{worker.id}} {{worker.generation}} {{number}}")
        file = f"history-{{os.getpid()}}-{{number}}"
        for count in itertools.count():
            if worker.draining or noted("stop"):
                return note("stopped", os.getpid())
            key = dice.randrange(4)
            verb = dice.choice(["get"] * 6 + ["save"] * 3 + ["delete", "add", "incr", "update"])
            unique = ((os.getpid() * 2 + number) * 10**6 + count) * 1000
            arguments = {{"save": [unique], "add": [unique], "update": [lambda n: (n or 0) + 1]}}
            note(file, json.dumps([key, verb, unique, time.monotonic()]))
            result = getattr(cache_sync, verb)(key, *arguments.get(verb, []))
            note(file, json.dumps([result, time.monotonic()]))
            if dice.random() < 0.2:
                time.sleep(0.001)

    @rollcluster.on_worker_start
    def start_clients():
        for number in range(2):
            threading.Thread(target=client, args=[number], daemon=True).start()
"""
WITHOUT_FRESHNESS = """
    from rollcluster.cache.client.reader import Reader
    Reader.bucket = lambda reader, store, key: 0  # so writers stamp the wrong one
"""


def record_histories(site, seed, sabotage=""):
    site.deploy(1, CLIENTS.format(seed=seed) + sabotage)
    cluster, dice = site.run("wsgi", workers=3), random.Random(seed)
    files = lambda: (site.base / "notes").glob("history-*")  # noqa: E731
    for _ in range(3):
        old = cluster.pids()
        killed, frozen = dice.sample(old, 2)
        os.kill(killed, signal.SIGKILL)
        os.kill(frozen, signal.SIGSTOP)
        until(lambda old=old: len(set(cluster.pids()) - set(old)) == 1)
        goal = sum(file.stat().st_size for file in files()) + 200_000
        until(lambda goal=goal: sum(file.stat().st_size for file in files()) > goal)
        os.kill(frozen, signal.SIGCONT)
        cluster.reload()
    site.note("stop")
    until(lambda: all(site.notes("stopped").count(str(pid)) == 2 for pid in cluster.pids()))
    until(lambda: len(cluster.workers(state=None)) == 3)

    histories = defaultdict(list)
    for file in files():
        lines = iter(map(json.loads, file.read_text().splitlines()))
        for key, verb, argument, began in lines:
            result, ended = next(lines, (None, math.inf))
            if ended < math.inf or verb != "get":
                histories[key].append(Operation(began, ended, verb, argument, result))
    return cluster, histories


@pytest.mark.parametrize("seed", [1, 2])
def test_histories_are_linearizable_and_workers_end_equal(site, seed):
    cluster, histories = record_histories(site, seed)
    assert sum(map(len, histories.values())) > 5000
    assert [is_linearizable(history) for history in histories.values()] == [True] * 4
    read = "[cache_sync.get(key) for key in range(4)]"
    seen = [each.eval(read) for each in cluster.each_worker()]
    cluster.reload()
    assert seen == [cluster.eval(read)] * 3
    assert "Traceback" not in cluster.output.read_text()


def test_the_check_fails_without_the_freshness_step(site):
    _, histories = record_histories(site, 1, WITHOUT_FRESHNESS)
    assert not all(map(is_linearizable, histories.values()))


# Values of many sizes, so that records move. One of the stores is too small for them.
ON_A_LOOP = """
    import itertools, json, random

    stores = cache_sync.store("kept"), cache_sync.store("tight", max_size="2MB", evict=True)

    async def client(number, history):
        dice = random.Random(f"{worker.id} {worker.generation} {number}")
        for count in itertools.count():
            if worker.draining or noted("stop"):
                return
            store, key = dice.choice(stores), dice.randrange(300)
            verb = dice.choice(["get"] * 4 + ["save"] * 3 + ["delete", "add", "pop"])
            unique = f"{os.getpid()} {number} {count}"
            sizes = 10, 1000, 20_000, 50_000 if int(time.monotonic()) % 2 else 120_000
            arguments = [f"{unique}:".ljust(dice.choice(sizes))] if verb in ("save", "add") else []
            began = time.monotonic()
            result = await getattr(store, "a" + verb)(key, *arguments)
            result = result.partition(":")[0] if isinstance(result, str) else result
            history.append([store.name, key, began, time.monotonic(), verb, unique, result])
            await asyncio.sleep(dice.random() / 20)

    async def run_clients():
        history = []
        await asyncio.gather(*[client(number, history) for number in range(40)])
        note("histories", json.dumps(history))

    @rollcluster.on_worker_start
    def start_clients():
        note("started")
        threading.Thread(target=asyncio.run, args=[run_clients()]).start()
"""


def test_async_histories_are_linearizable_through_restarts_moves_and_evictions(site):
    site.deploy(1, ON_A_LOOP)
    cluster, histories = site.run("wsgi"), defaultdict(list)
    for _ in range(3):
        assert cluster.try_restart()["state"] == "complete"
    site.note("stop")
    until(lambda: len(site.notes("histories")) == len(site.notes("started")))
    for line in site.notes("histories"):
        for store, key, *operation in json.loads(line):
            histories[store, key].append(Operation(*operation))
    assert sum(map(len, histories.values())) > 2000
    assert cluster.status()["cache"]["stores"]["tight"]["evicted"] > 20
    for (store, _), history in histories.items():
        assert is_linearizable(history, may_evict=store == "tight")


# A request runs on the main thread, where signal handlers run.
INTERRUPTED = """
    import random

    def interrupted_calls(count):
        dice, history, is_armed = random.Random(worker.id), [], False

        def ring(*_):
            if is_armed:
                raise TimeoutError

        signal.signal(signal.SIGALRM, ring)
        for number in range(count):
            key, unique = dice.randrange(4), (worker.id * 10**6 + number + 1) * 1000
            verb = dice.choice("get get get save save delete add incr update pop touch".split())
            arguments = {"save": [unique], "add": [unique], "touch": [None]}.get(verb, [])
            arguments = [lambda n: (n or 0) + 1] if verb == "update" else arguments
            began, result, failed = time.monotonic(), None, False
            has_deadline = dice.random() < 0.5
            try:
                is_armed = has_deadline
                signal.setitimer(signal.ITIMER_REAL, 1e-6 * 2 ** dice.uniform(0, 8))
                result = getattr(cache_sync, verb)(key, *arguments)
                is_armed = False
            except Exception:
                is_armed, failed = False, True
                assert has_deadline
                len(cache_sync.store())  # answered after whatever the failed call had sent
            signal.setitimer(signal.ITIMER_REAL, 0)
            history.append([key, began, time.monotonic(), verb, unique, result, failed])
        return history, len(os.listdir("/proc/self/fd"))
"""


def test_an_exception_at_any_point_of_a_call_harms_no_other(site, background):
    site.deploy(1, INTERRUPTED)
    cluster, histories = site.run("wsgi", workers=3), defaultdict(list)
    for running in [background(w.eval, "interrupted_calls(3000)") for w in cluster.each_worker()]:
        history, descriptors = running.result()
        assert descriptors < 50
        for key, *operation in history:
            histories[key].append(Operation(*operation))
    failed = {each.verb for history in histories.values() for each in history if each.failed}
    assert failed >= {"get", "save", "add", "incr", "update", "pop", "touch"}
    assert [is_linearizable(history) for history in histories.values()] == [True] * 4
    assert "Traceback" not in cluster.log


def test_the_checker_knows_a_stale_read_from_an_overlapping_one():
    save = Operation(0, 2, "save", 7, 7)
    assert is_linearizable([save, Operation(1, 3, "get", None, None)])
    assert not is_linearizable([save, Operation(3, 4, "get", None, None)])
    in_doubt, seen = save._replace(ended=math.inf), Operation(3, 4, "get", None, 7)
    assert is_linearizable([in_doubt, seen])
    assert not is_linearizable([in_doubt, seen, Operation(5, 6, "get", None, None)])
    failed = save._replace(failed=True)
    assert is_linearizable([failed, seen])
    assert not is_linearizable(
        [failed, seen._replace(result=None), seen._replace(began=5, ended=6)]
    )
