"""The tasks that tests call."""

import asyncio
import os
import time

import release
from notes import note, noted, wait_for_note

import rollcluster
from rollcluster import cache_sync, worker

HOST = os.environ.get("ROLLCLUSTER_NODE")


@rollcluster.task
def echo(payload):
    return payload


@rollcluster.task
def who(payload):
    time.sleep(0.002)
    return {"id": worker.id, "host": HOST, "version": release.VERSION, "payload": payload}


@rollcluster.task
def once(payload):
    note("once", payload)
    return payload


@rollcluster.task
async def nap(seconds):
    await asyncio.sleep(seconds)
    return cache_sync.incr("naps")


@rollcluster.task
def relay(payload):
    return rollcluster.call("other.echo", payload)


@rollcluster.task
def fail(payload):
    raise KeyError(payload)


@rollcluster.task
def inflate(size):
    return "x" * size


@rollcluster.task
def block(name):
    note("blocked", os.getpid())
    wait_for_note(name)
    return HOST


@rollcluster.task(retry=True)
def block_safely(name):
    return block(name)


@rollcluster.task(retry=True)
def crash(_):
    note("crashes")
    os._exit(1)


@rollcluster.task(segment=True, resource=2, enforce_resource=True)
def stretch(start, stop):
    return [HOST, worker.id, start, stop]


@rollcluster.task
def uneven(_):
    time.sleep(0.2 if worker.id == 0 and noted("slow") else 0.005)
    return worker.id
