"""`cache_sync.lock`: its rules, in one process, and across a cluster."""

import asyncio
import os
import signal
import sys
import types
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollcluster import cache_sync
from rollcluster.cache.locks import Locks
from rollcluster.wire import cache as wire
from tests.support.site import RemoteError, until

STEPS = st.tuples(
    st.sampled_from(["lock", "lock", "unlock", "die", "wait", "restart"]),
    st.integers(0, 5),
    st.sampled_from([None, 0, 2]),
    st.sampled_from([None, 3]),
)


@settings(max_examples=100)
@given(st.lists(STEPS, max_size=40))
def test_one_holds_at_a_time_in_order_and_every_claim_is_answered_once(steps):
    answers, timers, clock, claims = {}, {}, types.SimpleNamespace(now=0), []

    def answer(caller, result):
        assert not caller[1] or caller[1] not in answers
        answers[caller[1]] = result

    def call_later(seconds, callback):
        timers[callback] = clock.now + seconds
        return mock.Mock(cancel=lambda: timers.pop(callback, None))

    locks = Locks(answer, lambda: clock.now, call_later)
    for verb, number, patience, lease in [*steps, *(("die", owner, 0, 0) for owner in range(6))]:
        if verb == "lock":
            deadline = None if patience is None else clock.now + patience
            claims.append(wire.Lock("a", str(len(claims) + 1), deadline, lease, owner=number))
            locks.handle((0, len(claims)), claims[-1])
        elif verb == "unlock":
            locks.handle((0, 0), wire.Unlock("a", str(len(claims) - number)))
        elif verb == "die":
            locks.end_claims_of(number)
        elif verb == "restart":
            timers.clear()
            last, locks = locks, Locks(answer, lambda: clock.now, call_later)
            locks.adopt(last.claims())
        else:
            clock.now += number
            while due := [callback for callback, at in timers.items() if at <= clock.now]:
                due[0]()
        line = [int(claim.request.token) for claim in locks.claims()]
        assert line == sorted(line)
        assert [answers.get(ticket) for ticket in line] == [True, *[None] * 40][: len(line)]
        assert all(claim.ends is None or claim.ends > clock.now for claim in locks.claims())
    assert (set(answers) - {0}, timers) == ({*range(1, len(claims) + 1)}, {})


def test_a_lock_outside_a_cluster(rollcluster_local):
    async def contend():
        async with cache_sync.alock("a") as held:
            assert await held.locked()
            assert not cache_sync.lock("a").acquire(blocking=False)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(cache_sync.alock("a").acquire(), 0.01)
            with pytest.raises(cache_sync.LockTimeout, match="the lock 'a'"):
                await cache_sync.alock("a", timeout=0.01).__aenter__()
            waiter = asyncio.create_task(cache_sync.alock("a").acquire())
            await asyncio.sleep(0)
        return await waiter

    assert asyncio.run(contend())
    with cache_sync.lock(1), cache_sync.lock("1", timeout=0):
        pass
    with pytest.raises(cache_sync.LockError, match="not held"):
        cache_sync.lock("a").release()
    with pytest.raises(cache_sync.CacheValueError, match="seconds from 0"):
        cache_sync.lock("a", timeout=-1)


LOCKING = """
    from concurrent.futures import ThreadPoolExecutor

    shared = cache_sync.lock("count")

    def add_one(_):
        with shared:
            cache_sync.save("n", cache_sync.get("n", 0) + 1)

    async def add_one_on_a_loop():
        async with cache_sync.alock("count"):
            await cache_sync.asave("n", await cache_sync.aget("n", 0) + 1)

    async def count():
        with ThreadPoolExecutor(3) as pool:
            threads = pool.map(add_one, range(100))
            await asyncio.gather(*[add_one_on_a_loop() for _ in range(100)])
            return len(list(threads))

    def hold(name):
        with cache_sync.lock(name):
            if not (child := os.fork()):  # it outlives its parent, and must not keep the lock
                wait_for_note("end")
                os._exit(0)
            note("holding", os.getpid())
            wait_for_note(name)
"""


def test_a_lock_spans_workers_outlasts_a_reload_and_ends_with_its_holder(site, background):
    site.deploy(1, LOCKING)
    cluster = site.run("wsgi")
    first, second = cluster.each_worker()
    for counting in [background(each.eval, "asyncio.run(count())") for each in (first, second)]:
        counting.result()
    assert cluster.eval("cache_sync.get('n')") == 400

    background(first.eval, "hold('a')")
    until(lambda: site.notes("holding"))
    generation = cluster.begin_reload()
    until(lambda: len(set(cluster.pids()) - {first.pid, second.pid}) == 2)
    with pytest.raises(RemoteError, match="LockTimeout"):
        cluster.eval("cache_sync.lock('a', timeout=0.1).__enter__()")
    waiting = background(cluster.eval, "cache_sync.lock('a').acquire()")
    os.kill(first.pid, signal.SIGKILL)
    assert waiting.result(30)
    site.note("end")
    cluster.outcome(generation)


GREENLETS = """
    from gevent import monkey; monkey.patch_all()
    import gevent, os
    from rollcluster import cache_sync

    cache_sync.attach("shop")
    most = 0

    def work(number):
        global most
        with cache_sync.subscribe(str(number)) as messages, cache_sync.lock("a"):
            seen = cache_sync.get("n", 0)
            gevent.sleep(0)
            cache_sync.save("n", seen + 1)
            gevent.spawn(cache_sync.publish, str(number), number)
            assert messages.get(20).data == number
            most = max(most, len(os.listdir("/proc/self/fd")))
        cache_sync.save(number, "x" * 20_000)
        return cache_sync.update("updated", lambda n: n + 1, 0)

    with cache_sync.lock("a"):
        with gevent.Timeout(0.05, False):
            cache_sync.lock("a").acquire()
        greenlets = [gevent.spawn(work, number) for number in range(300)]
        gevent.sleep(0.05)
    counts = sorted(greenlet.get() for greenlet in greenlets)
    print(cache_sync.get("n"), counts == [*range(1, 301)], len(cache_sync.items()), most < 30)
"""


def test_greenlets_wait_without_blocking_the_hub_or_taking_descriptors(site):
    site.run("wsgi", "--name=shop", workers=1)
    result = site.execute(sys.executable, site.write("green.py", GREENLETS))
    assert (result.stdout, result.stderr) == ("300 True 302 True\n", "")
