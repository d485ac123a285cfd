"""The same work for rollcluster's services, ProcessPoolExecutor and a ZeroMQ broker."""

import json
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import rollcluster

PAYLOAD = {"text": "a few words", "number": 7}
SPEEDS = [1, 4, 3, 2]
PIECE = 0.04  # seconds, at speed 1


@rollcluster.task
def echo(payload):
    return payload


@rollcluster.task
def crunch(seed):
    return sum(n * n % 7 for n in range(seed, seed + 100_000))


@rollcluster.task
def doze(_):
    time.sleep(PIECE / SPEEDS[rollcluster.worker.id])


def seconds(function, *arguments):
    began = time.monotonic()
    function(*arguments)
    return time.monotonic() - began


def time_calls(make_caller, callers=4, count=4000):
    """The median latency of one caller in microseconds, and the rate of several."""

    def call_many(_):
        call = make_caller()
        return [seconds(call, PAYLOAD) for _ in range(count)]

    latency = statistics.median(call_many(0)) * 1e6
    with ThreadPoolExecutor(callers) as pool:
        return latency, callers * count / seconds(lambda: list(pool.map(call_many, range(callers))))


def on_rollcluster():
    return time_calls(lambda: lambda payload: rollcluster.call("two.echo", payload))


def on_executor():
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        pool.submit(echo, 0).result()
        return time_calls(lambda: lambda payload: pool.submit(echo, payload).result())


def zmq_socket(kind, method, address):
    import zmq

    sock = zmq.Context.instance().socket(getattr(zmq, kind))
    getattr(sock, method)(f"ipc://{address}")
    return sock


def zmq_broker():
    import zmq

    zmq.proxy(zmq_socket("ROUTER", "bind", "front"), zmq_socket("DEALER", "bind", "back"))


def zmq_worker():
    sock = zmq_socket("REP", "connect", "back")
    while True:
        sock.send(json.dumps(echo(json.loads(sock.recv()))).encode())


def on_zmq():
    def make_caller():
        sock = zmq_socket("REQ", "connect", "front")
        return lambda payload: sock.send(json.dumps(payload).encode()) or json.loads(sock.recv())

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=each) for each in (zmq_broker, zmq_worker, zmq_worker)]
    for process in processes:
        process.start()
    try:
        return time_calls(make_caller)
    finally:
        for process in processes:
            process.kill()
            process.join()
