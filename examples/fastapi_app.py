"""rollcluster run fastapi_app:app"""

import asyncio

from fastapi import FastAPI, HTTPException, Request

from rollcluster import cache_sync, worker

app = FastAPI()


@cache_sync.memoize(ttl=60)
async def slow_square(number: int) -> dict:
    await asyncio.sleep(0.2)
    return {"square": number**2, "computed_by": worker.id}


@app.get("/squares/{number}")
async def square(number: int, request: Request):
    # A rate limit that all workers share: ten requests a minute for each client.
    if await cache_sync.aincr(f"rate:{request.client.host}", ttl=60) > 10:
        raise HTTPException(429)
    return await slow_square(number)
