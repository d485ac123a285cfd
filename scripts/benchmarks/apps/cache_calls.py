"""Calls that wait for an answer, beside Redis's. The two take turns, and each gets its median."""

import os
import pickle
import statistics
import time

import redis
from caches import RECORD, dumps

from rollcluster import cache_sync

ROUNDS, CALLS = 9, 300


def hold(lock):
    with lock:
        pass


def time_calls():
    """For each call, the microseconds of ours and of Redis's."""
    client = redis.Redis(unix_socket_path=os.environ["REDIS"])
    ours, theirs = cache_sync.subscribe("heard"), client.pubsub()
    theirs.subscribe("heard")
    theirs.get_message(timeout=5)
    calls = {
        "incr": (lambda: cache_sync.incr("count"), lambda: client.incr("count")),
        "lock and release": (
            lambda: hold(cache_sync.lock("lock")),
            lambda: hold(client.lock("lock", timeout=60)),
        ),
        "publish, then hear": (
            lambda: (cache_sync.publish("heard", RECORD), ours.get()),
            lambda: (
                client.publish("heard", dumps(RECORD)),
                pickle.loads(theirs.get_message(timeout=None)["data"]),
            ),
        ),
    }
    results = {}
    for name, sides in calls.items():
        rounds = [[_time(side) for side in sides] for _ in range(ROUNDS)]
        results[name] = [statistics.median(side) for side in zip(*rounds, strict=True)]
    return results


def _time(call):
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - began) / CALLS * 1e6
