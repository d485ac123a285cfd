"""An endpoint with ten reads, and a write in one request of ten, on either cache."""

import itertools
import os
import pickle
import random

from caches import RECORD, Redis, Rollcluster, keys_of
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

KEYS = keys_of(1000)
requests = itertools.count()
cache = (Redis if os.environ["CACHE"] == "Redis" else Rollcluster)()
cache.fill(KEYS, RECORD)


async def page(request):
    keys = random.choices(KEYS, k=10)
    if isinstance(cache, Redis):  # one round trip, on the blocking client, which is the faster
        records = map(pickle.loads, cache.client.mget(keys))
    else:
        records = map(cache.get, keys)
    answer = JSONResponse(sum(record["score"] for record in records))
    if next(requests) % 10 == 0:
        cache.save(keys[0], RECORD)
    return answer


app = Starlette(routes=[Route("/", page)])
