"""Each cache behind the same four calls, timed inside a worker. Serialization is included."""

import itertools
import multiprocessing
import os
import pickle
import random
import time

import diskcache
import lmdb
import redis
from UltraDict import UltraDict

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
    "small string": "a short piece of text",
    "200 B dict": RECORD,
    "10 kB list": [pickle.loads(pickle.dumps(RECORD)) | {"id": n} for n in range(50)],
    "1 MB bytes": random.Random(0).randbytes(10**6),
}


def dumps(value):
    """Peers that hold bytes take text as it is, as their users would have it."""
    return value.encode() if isinstance(value, str) else pickle.dumps(value, 5)


class Rollcluster:
    def __init__(self, value):
        self.get, self.save, self.incr = cache_sync.get, cache_sync.save, cache_sync.incr
        self.close = cache_sync.clear

    def fill(self, keys, value):
        for key in keys:
            self.save(key, value)


class Redis(Rollcluster):
    def __init__(self, value):
        self.client = client = redis.Redis(unix_socket_path=os.environ["REDIS"])
        loads = bytes.decode if isinstance(value, str) else pickle.loads
        self.get = lambda key: loads(client.get(key))
        self.save = lambda key, value: client.set(key, dumps(value))
        self.incr, self.close = client.incr, client.flushall

    def fill(self, keys, value):
        for start in range(0, len(keys), 10_000):
            self.client.mset(dict.fromkeys(keys[start : start + 10_000], dumps(value)))


class Lmdb:
    incr = None

    def __init__(self, value):
        path = f"lmdb-{time.time_ns()}"
        self.env = lmdb.open(path, map_size=2**33, sync=False, metasync=False, writemap=True)
        self.loads = bytes.decode if isinstance(value, str) else pickle.loads
        self.close = self.env.close

    def get(self, key):
        with self.env.begin() as transaction:
            return self.loads(transaction.get(key.encode()))

    def save(self, key, value):
        self.fill([key], value)

    def fill(self, keys, value):
        data = dumps(value)
        with self.env.begin(write=True) as transaction:
            for key in keys:
                transaction.put(key.encode(), data)


class Diskcache(Rollcluster):
    def __init__(self, value):
        self.cache = cache = diskcache.Cache(
            f"diskcache-{time.time_ns()}", eviction_policy="none", sqlite_synchronous=0
        )
        self.get, self.save, self.incr, self.close = cache.get, cache.set, cache.incr, cache.close

    def fill(self, keys, value):
        with self.cache.transact():
            super().fill(keys, value)


class Ultradict:
    """Its reads return the shared object itself, so an edit by the caller corrupts the replica."""

    incr = None

    def __init__(self, value):
        self.dict = UltraDict(buffer_size=256 * 2**20)
        self.get, self.save, self.close = (
            self.dict.__getitem__,
            self.dict.__setitem__,
            self.dict.unlink,
        )

    fill = Rollcluster.fill


class Manager:
    incr = None

    def __init__(self, value):
        manager = multiprocessing.get_context("fork").Manager()
        self.dict = manager.dict()
        self.get, self.save, self.close = self.dict.get, self.dict.__setitem__, manager.shutdown

    def fill(self, keys, value):
        self.dict.update(dict.fromkeys(keys, value))


class PlainDict(Rollcluster):
    """No peer, as nothing is shared or copied. It shows what the lookup alone costs."""

    incr = save = None

    def __init__(self, value):
        self.dict = {}
        self.get, self.close = self.dict.get, self.dict.clear

    def fill(self, keys, value):
        data = pickle.dumps(value)
        self.dict.update((key, pickle.loads(data)) for key in keys)


CACHES = {
    "rollcluster": Rollcluster,
    "Redis": Redis,
    "LMDB": Lmdb,
    "diskcache": Diskcache,
    "UltraDict": Ultradict,
    "Manager": Manager,
    "(plain dict)": PlainDict,
}
state = {}


def keys_of(count):
    return [f"key:{number}" for number in range(count)]


def open_cache(name, kind, count):
    cache, value = CACHES[name](VALUES[kind]), VALUES[kind]
    cache.fill(keys_of(count), value)
    assert cache.get(f"key:{count - 1}") == value
    dice = random.Random(count)
    batches = [[f"key:{dice.randrange(count)}" for _ in range(200)] for _ in range(1000)]
    state.update(cache=cache, value=value, batches=batches)


def run(operation, seconds=0.4):
    """When it began and ended, and how many calls it made."""
    call, value = getattr(state["cache"], operation), state["value"]
    began, count = time.monotonic(), 0
    for keys in itertools.cycle(state["batches"]) if call else ():
        if operation == "save":
            for key in keys:
                call(key, value)
        else:
            for key in keys if operation == "get" else ["counter"] * len(keys):
                call(key)
        count += len(keys)
        if time.monotonic() > began + seconds:
            break
    return began, time.monotonic(), count


def catch_up():
    """A read of what was written last proves that this replica has all before it."""
    cache_sync.get("last")
    return time.monotonic()


def redis_handover(count):
    client, keys = redis.Redis(unix_socket_path=os.environ["REDIS"]), keys_of(count)
    began = time.monotonic()
    entries = dict(zip(keys, client.mget(keys), strict=True))
    assert all(entries.values())
    return time.monotonic() - began
