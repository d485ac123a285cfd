"""A group message to 1,000 WebSockets on 4 workers, until the last of them has it."""

import socket
import statistics
import time
from contextlib import ExitStack

from scripts.benchmarks.servers import new_site, redis_server, serving
from scripts.benchmarks.sheet import OURS, peers

REPEATS = 3
CLIENTS, MESSAGES = 1000, 30
TABLE, TIME = "A group message to 1,000 WebSockets", "time (ms)"
CORE, PUBSUB = (
    "channels_redis.core.RedisChannelLayer",
    "channels_redis.pubsub.RedisPubSubChannelLayer",
)
LAYERS = {
    OURS: (OURS, "rollcluster.contrib.channels.Layer"),
    "uvicorn, RedisChannelLayer": ("uvicorn", CORE),
    "uvicorn, RedisPubSubChannelLayer": ("uvicorn", PUBSUB),
}
UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
HELLO = b"\x81\x85\0\0\0\0hello"  # a frame of text, whose mask changes nothing


def measure(sheet):
    with new_site() as site, redis_server(site):
        for row, (server, layer) in LAYERS.items():
            site.env["LAYER"] = layer
            with serving(site, server, "channels_chat:app", "asgi", 4) as program:
                sheet.add(TABLE, row, TIME, 1000 * _time_messages(program.port))


def _time_messages(port):
    """The clients are bare sockets, so that they take little of the CPU."""
    with ExitStack() as stack:
        clients = []
        for _ in range(CLIENTS):
            clients.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), 30)))
            clients[-1].sendall(UPGRADE)
        for client in clients:
            assert b" 101 " in client.recv(4096)
        times = []
        for _ in range(MESSAGES):
            time.sleep(0.05)
            began = time.monotonic()
            clients[0].sendall(HELLO)
            for client in clients:
                assert b"hello" in client.recv(4096)
            times.append(time.monotonic() - began)
        return statistics.median(times)


def judge(sheet):
    times = sheet.column(TABLE, TIME)
    sheet.target(
        f"{TABLE}: speed / the faster Redis layer's", min(peers(times)) / times[OURS], "≥", 2
    )
