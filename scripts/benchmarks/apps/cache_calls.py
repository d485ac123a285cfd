"""Every call of the cache beside its equivalent in Redis, blocking and on an event loop.

A call's sides take turns in short rounds, and each is given its median round.
"""

import functools
import os
import pickle
import statistics
import time

import redis
import redis.asyncio
import uvloop
from caches import VALUES, dumps, keys_of

from rollcluster import cache_sync

ROUNDS = 7
WHOLE_STORE = ("keys", "items", "clear")
store = cache_sync.store("calls")


def unchanged(value):
    return value


def _hold(lock):
    with lock:
        pass


def blocking_calls(value, client, loads):
    def update(key):
        with client.pipeline() as pipe:
            pipe.watch(key)
            new = unchanged(loads(pipe.get(key)))
            pipe.multi()
            pipe.set(key, dumps(new), keepttl=True).execute()

    def items(_):
        keys = client.keys()
        return list(zip(keys, map(loads, client.mget(keys)), strict=True))

    ours, theirs = cache_sync.subscribe("heard"), client.pubsub()
    theirs.subscribe("heard")
    theirs.get_message(timeout=5)
    joining = theirs.subscribe, theirs.unsubscribe
    return {
        "get": (store.get, lambda k: loads(client.get(k))),
        "save": (lambda k: store.save(k, value), lambda k: client.set(k, dumps(value))),
        "save with ttl": (
            lambda k: store.save(k, value, 600),
            lambda k: client.set(k, dumps(value), ex=600),
        ),
        "save, then get": (
            lambda k: (store.save(k, value), store.get(k)),
            lambda k: (client.set(k, dumps(value)), loads(client.get(k))),
        ),
        "delete": (store.delete, client.unlink),
        "add": (
            lambda k: store.add(k + "+", value),
            lambda k: client.set(k + "+", dumps(value), nx=True),
        ),
        "incr": (lambda k: store.incr("count"), lambda k: client.incr("count")),
        "update": (lambda k: store.update(k, unchanged), update),
        "lock and release": (
            lambda k: _hold(cache_sync.lock(k)),
            lambda k: _hold(client.lock(k + "!", timeout=60)),
        ),
        "pop": (store.pop, lambda k: loads(client.getdel(k))),
        "touch": (lambda k: store.touch(k, 600), lambda k: client.expire(k, 600)),
        "ttl": (store.ttl, client.pttl),
        "in": (store.__contains__, client.exists),
        "len": (lambda _: len(store), lambda _: client.dbsize()),
        "keys": (lambda _: store.keys(), lambda _: client.keys()),
        "items": (lambda _: store.items(), items),
        "clear": (lambda _: store.clear(), lambda _: client.flushdb()),
        "publish": (
            lambda _: cache_sync.publish("unheard", value),
            lambda _: client.publish("unheard", dumps(value)),
        ),
        "subscribe and close": (
            lambda k: cache_sync.subscribe(k).close(),
            lambda k: [(act(k), theirs.get_message(timeout=None)) for act in joining],
        ),
        "publish, then hear": (
            lambda _: (cache_sync.publish("heard", value), ours.get()),
            lambda _: (
                client.publish("heard", dumps(value)),
                loads(theirs.get_message(timeout=None)["data"]),
            ),
        ),
    }


def async_calls(value, client, loads):
    async def get(key):
        return loads(await client.get(key))

    async def pop(key):
        return loads(await client.getdel(key))

    async def update(key):
        async with client.pipeline() as pipe:
            await pipe.watch(key)
            new = unchanged(loads(await pipe.get(key)))
            pipe.multi()
            await pipe.set(key, dumps(new), keepttl=True).execute()

    def then(first, second):
        async def both(key):
            await first(key)
            await second(key)

        return both

    saves = lambda k: store.asave(k, value), lambda k: client.set(k, dumps(value))
    return {
        "aget": (store.aget, get),
        "asave": saves,
        "asave, then aget": (then(saves[0], store.aget), then(saves[1], get)),
        "adelete": (store.adelete, client.unlink),
        "aadd": (
            lambda k: store.aadd(k + "+", value),
            lambda k: client.set(k + "+", dumps(value), nx=True),
        ),
        "aincr": (lambda k: store.aincr("count"), lambda k: client.incr("count")),
        "aupdate": (lambda k: store.aupdate(k, unchanged), update),
        "apop": (store.apop, pop),
        "atouch": (lambda k: store.atouch(k, 600), lambda k: client.expire(k, 600)),
        "attl": (store.attl, client.pttl),
        "aclear": (lambda _: store.aclear(), lambda _: client.flushdb()),
        "apublish": (
            lambda _: cache_sync.apublish("unheard", value),
            lambda _: client.publish("unheard", dumps(value)),
        ),
    }


def time_calls(kind, only=None):
    """For each call, the microseconds of ours and of Redis's."""
    return uvloop.run(_time_calls(kind, only))


async def _time_calls(kind, only):
    value, path = VALUES[kind], os.environ["REDIS"]
    loads = pickle.loads
    client, aclient = redis.Redis(unix_socket_path=path), redis.asyncio.Redis(unix_socket_path=path)
    data = dumps(value)
    keys = keys_of(min(max(4_000_000 // len(data), 8), 200))

    def fill_ours():
        store.clear()
        for key in keys:
            store.save(key, value)
        len(store)

    def fill_theirs():
        client.flushdb()
        client.mset(dict.fromkeys(keys, data))

    results = {}
    for is_async, calls in (
        (False, blocking_calls(value, client, loads)),
        (True, async_calls(value, aclient, loads)),
    ):
        for name, (ours, theirs) in calls.items():
            if (only and name not in only) or (name.endswith("incr") and kind != "200 B dict"):
                continue
            batch = keys[:1] if name.endswith(WHOLE_STORE) else keys
            time_round = functools.partial(_round, batch, is_async)
            rounds = [
                (
                    await time_round(ours, fill_ours, store.__len__),
                    await time_round(theirs, fill_theirs, None),
                )
                for _ in range(ROUNDS)
            ]
            results[name] = [statistics.median(side) for side in zip(*rounds, strict=True)]
    store.clear()
    client.flushdb()
    await aclient.aclose()
    return results


async def _round(keys, is_async, call, fill, finish):
    """`finish` waits for the writes that have returned but are not yet applied."""
    fill()
    began = time.perf_counter()
    for key in keys:
        if is_async:
            await call(key)
        else:
            call(key)
    if finish and len(keys) > 1:
        finish()
    return (time.perf_counter() - began) / len(keys) * 1e6
