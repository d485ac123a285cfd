"""Each cache behind the same calls, timed inside a worker. Serialization is included."""

import itertools
import os
import pickle
import random
import statistics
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
VALUES = {
    "200 B dict": RECORD,
    "1 MB bytes": random.Random(0).randbytes(10**6),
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


def hit_ratio(name, space, requests=120_000, keys=100_000):
    """Read through a cache of `space` bytes, with values of 1 kB whose popularity is Zipf's."""
    if name == "Redis":
        client = redis.Redis(unix_socket_path=os.environ["REDIS"])
        get, save = client.get, client.set
        client.config_set("maxmemory", client.info("memory")["used_memory"] + space)
        client.config_set("maxmemory-policy", "allkeys-lru")
    else:
        store = cache_sync.store("zipf", max_size=space, evict=True)
        get, save = store.get, store.save
    weights = [1 / rank for rank in range(1, keys + 1)]
    hits = []
    for key in random.Random(1).choices(keys_of(keys), weights, k=requests):
        hits.append(get(key) is not None)
        if not hits[-1]:
            save(key, "x" * 1000)
    return 100 * statistics.mean(hits[requests // 3 :])
