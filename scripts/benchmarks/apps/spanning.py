"""Times writes and calls between hosts. All are on one machine, so they share a clock."""

import asyncio
import statistics
import sys
import time

import nats
import uvloop

from rollcluster import cache_sync, call

COUNT = 500
PAUSE = 0.004  # so that each is timed alone
delays = []


def listen():
    cache_sync.store("timed").on_change(
        lambda change: delays.append(time.monotonic() - change.data)
    )


def write():
    for _ in range(COUNT):
        cache_sync.store("timed").save("now", time.monotonic())
        time.sleep(PAUSE)


def call_remotely():
    for _ in range(COUNT):
        began = time.monotonic()
        call("two.echo", "ping")
        delays.append(time.monotonic() - began)
        time.sleep(PAUSE)


def median_delay():
    median = statistics.median(delays) * 1e6
    delays.clear()
    return median


async def bare_far_end(client):
    async def respond(message):
        await message.respond(message.data)

    bucket = await client.jetstream().create_key_value(bucket="bare")
    await client.subscribe("echo", cb=respond)
    watcher = await bucket.watch("now")
    print("ready", flush=True)
    async for entry in watcher:
        if entry:
            delays.append(time.monotonic() - float(entry.value))
        if len(delays) == COUNT:
            print("visible", median_delay(), flush=True)


async def bare_near_end(client):
    bucket = await client.jetstream().key_value("bare")
    for _ in range(COUNT):
        await bucket.put("now", repr(time.monotonic()).encode())
        await asyncio.sleep(PAUSE)
    for _ in range(COUNT):
        began = time.monotonic()
        await client.request("echo", b"ping")
        delays.append(time.monotonic() - began)
        await asyncio.sleep(PAUSE)
    print(median_delay())


async def main(end, address, token):
    await globals()[end](await nats.connect(address, token=token))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
