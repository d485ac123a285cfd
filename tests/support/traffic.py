"""POST clients that never retry: busy keep-alive, pausing keep-alive and reconnecting ones."""

import asyncio
import itertools
import json
import random
import re
import threading
import time
from collections import Counter
from typing import NamedTuple

import uvloop

from tests.support.site import until

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_CLOSE = re.compile(rb"connection: *close", re.IGNORECASE)


class Answer(NamedTuple):
    sent: float
    received: float
    version: object


class Traffic:
    """Runs while the `with` block does, and at most `limit` seconds."""

    def __init__(self, port, busy=2, pausing=2, reconnecting=2, path="/count", tls=None, limit=100):
        self.answers = []
        self.failures = Counter()
        self.closes = 0  # announced ones, on keep-alive connections
        self._target = port, path, tls
        self._kinds = ["busy"] * busy + ["pausing"] * pausing + ["reconnecting"] * reconnecting
        self.clients = len(self._kinds)
        self._ids = itertools.count()
        self._deadline = time.monotonic() + limit
        self._thread = threading.Thread(target=lambda: uvloop.run(self._run()))

    def __enter__(self):
        self._thread.start()
        self.wait_for(self.clients * 3)
        return self

    def __exit__(self, *_):
        self._deadline = 0
        self._thread.join()

    def wait_for(self, more=50):
        goal = len(self.answers) + more
        until(lambda: len(self.answers) >= goal)

    def versions(self, since=0):
        return {answer.version for answer in self.answers if answer.sent >= since}

    def assert_lossless(self, site):
        assert not self.failures, self.failures
        handled = site.notes("requests")
        assert len(handled) == len(set(handled)) == len(self.answers)

    async def _run(self):
        await asyncio.gather(*(self._client(kind, seed) for seed, kind in enumerate(self._kinds)))

    async def _client(self, kind, seed):
        pauses, (port, _, tls) = random.Random(seed), self._target
        reader = writer = None
        while time.monotonic() < self._deadline:
            sent, reusable = time.monotonic(), False
            try:
                async with asyncio.timeout(30):
                    if writer is None:
                        reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=tls)
                    reusable = await self._exchange(reader, writer, sent, kind == "reconnecting")
            except (OSError, EOFError, ValueError) as error:
                self.failures[type(error).__name__] += 1
                await asyncio.sleep(0.01)
            if writer and not reusable:
                writer.close()
                writer = None
            if kind != "busy":
                await asyncio.sleep(pauses.uniform(0, 0.2 if kind == "pausing" else 0.005))
        if writer:
            writer.close()

    async def _exchange(self, reader, writer, sent, last):
        body = str(next(self._ids))
        writer.write(post(self._target[1], body, "Connection: close\r\n" * last))
        head = await reader.readuntil(b"\r\n\r\n")
        length = _LENGTH.search(head)
        content = await reader.readexactly(int(length[1])) if length else b""
        if head[9:12] != b"200":
            self.failures[f"status {head[9:12].decode()}"] += 1
        elif (answer := json.loads(content))["body"] != body:
            self.failures["wrong answer"] += 1
        else:
            self.answers.append(Answer(sent, time.monotonic(), answer["version"]))
        closing = bool(_CLOSE.search(head))
        self.closes += closing and not last
        return not closing and not last


def post(path, body, headers=""):
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n{headers}"
    return f"{head}\r\n{body}".encode()


def read_answer(stream):
    """The next JSON answer on a raw connection."""
    head = b"".join(iter(lambda: stream.readline() or _closed(), b"\r\n"))
    assert head[9:12] == b"200", head
    return json.loads(stream.read(int(_LENGTH.search(head)[1])))


def _closed():
    raise EOFError("the server closed the connection")
