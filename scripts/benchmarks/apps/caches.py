"""Each cache behind the same calls, timed inside a worker. Serialization is included."""

import itertools
import os
import pickle
import random
import time

import redis

from rollcluster import cache_sync

RECORD = {
    "id": 123456,
    "name": "Ada Lovelace",
    "email": "ada.lovelace@example.com",
    "active": True,
    "score": 98.5,
    "roles": ["admin", "editor"],
    "city": "London",
    "since": "2024-05-17T09:30:00Z",
}


def dumps(value):
    return pickle.dumps(value, 5)


class Rollcluster:
    def __init__(self):
        self.get, self.save, self.clear = cache_sync.get, cache_sync.save, cache_sync.clear

    def fill(self, keys, value):
        for key in keys:
            self.save(key, value)


class Redis:
    def __init__(self):
        self.client = client = redis.Redis(unix_socket_path=os.environ["REDIS"])
        self.get = lambda key: pickle.loads(client.get(key))
        self.save = lambda key, value: client.set(key, dumps(value))
        self.clear = client.flushall

    def fill(self, keys, value):
        for start in range(0, len(keys), 10_000):
            self.client.mset(dict.fromkeys(keys[start : start + 10_000], dumps(value)))


CACHES = {"rollcluster": Rollcluster, "Redis": Redis}
state = {}


def keys_of(count):
    return [f"key:{number}" for number in range(count)]


def open_cache(name, count):
    dice = random.Random(os.getpid())
    batches = [[f"key:{dice.randrange(count)}" for _ in range(200)] for _ in range(1000)]
    state.update(cache=CACHES[name](), batches=batches[:900], warming=batches[900:])


def fill(count):
    cache = state["cache"]
    cache.fill(keys_of(count), RECORD)
    for key in itertools.chain(*state["warming"]):  # so that the pages are mapped
        assert cache.get(key) == RECORD


def run(operation, seconds):
    """Microseconds a call."""
    cache, value = state["cache"], RECORD
    call = getattr(cache, operation)
    began, count = time.monotonic(), 0
    for keys in itertools.cycle(state["batches"]):
        if operation == "save":
            for key in keys:
                call(key, value)
        else:
            for key in keys:
                call(key)
        count += len(keys)
        if time.monotonic() > began + seconds:
            break
    cache.get(keys[-1])  # it waits for whatever has not been applied yet
    return (time.monotonic() - began) / count * 1e6
