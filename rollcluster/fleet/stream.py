"""An app's JetStream stream, used as a plain log of signed messages."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple

from nats.aio.msg import Msg

from rollcluster.fleet.connection import NatsConnection
from rollcluster.fleet.keys import FleetKeys
from rollcluster.wire import fleet_log as wire
from rollcluster.wire.base import encode

log = logging.getLogger("rollcluster")

_SECOND = 10**9
_MAX_SILENCE = 2  # of a consumer, which sends a heartbeat twice a second
_PULL_TIMES = {"expires": 30 * _SECOND, "idle_heartbeat": _SECOND // 2}
_NOT_FOUND, _NOT_CLUSTERED, _LIMIT_REQUIRED = 10059, 10074, 10113
_NO_DISK = (10023, 10047, 10005, 10122)
_SMALLEST_LIMIT = 8 * 2**20


class NatsRefusal(ConnectionError):
    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error["description"])
        self.code = error.get("err_code")


class FellBehind(Exception):
    """Messages that we have yet to read are gone."""


class Extent(NamedTuple):
    identity: str
    first: int
    last: int
    has_holes: bool  # someone has deleted single messages


class Stream:
    def __init__(self, connection: NatsConnection, keys: FleetKeys, app: str) -> None:
        self.name = f"rollcluster-{keys.name(app)}"
        self.clock_offset = time.time() - time.monotonic()  # from our monotonic clock to the hubs'
        self.heard_at = 0.0  # from its leader
        self.max_bytes = -1  # a limit that it has, by its operator's wish
        self.wanted_bytes = _SMALLEST_LIMIT  # the limit to give it, if it must have one
        self._subject = (
            f"rollcluster.{keys.name('fleet')}.log{wire.FORMAT_VERSION}.{keys.name(app)}"
        )
        self._connection = connection
        self._keys = keys

    @property
    def max_size(self) -> int:
        """Of a message's content."""
        return self._connection.client.max_payload - 1024

    async def open(self) -> Extent:
        """Ask its leader about the stream, which is created or upgraded if need be."""
        ours = {
            "description": f"rollcluster format {wire.FORMAT_VERSION}",
            "subjects": [self._subject],
            "discard": "new",
        }
        asked = time.monotonic()
        info = await self._find_or_create_log({"name": self.name, **ours})
        if (found := info["config"].get("description")) == "rollcluster format 1":
            # Without their subject, hosts of that format can write no more.
            info = await self._ask(f"STREAM.UPDATE.{self.name}", info["config"] | ours)
        elif found != ours["description"]:
            raise ConnectionError(f"the stream {self.name} is in {found}; upgrade this host")
        self.heard_at, self.max_bytes = time.monotonic(), info["config"]["max_bytes"]
        then, state = datetime.fromisoformat(info["ts"]).timestamp(), info["state"]
        self.clock_offset = min(max(self.clock_offset, then - self.heard_at), then - asked)
        return Extent(
            info["created"], state["first_seq"], state["last_seq"], "num_deleted" in state
        )

    async def append(self, message: wire.Stored) -> None:
        """If this raises, the message may be stored or not."""
        await self._request(self._subject, self._keys.seal(self._subject, encode(message)))

    async def purge(self, last: int) -> None:
        await self._ask(f"STREAM.PURGE.{self.name}", {"seq": last + 1})

    async def reserve(self, size: int) -> bool:
        """Have the hubs set that much disk aside, and say whether they could.

        NATS does so for a stream with a limit. This one stays empty, since a limit on the log
        itself would cut the log if a late request lowered it.
        """
        config = {"name": f"{self.name}-reserve", "max_bytes": size, "max_msgs": 1}
        with _unless(*_NO_DISK):
            if (found := (await self._find_or_create(config))["config"])["max_bytes"] < size:
                await self._ask(f"STREAM.UPDATE.{config['name']}", found | config)
            return True
        return False

    async def read(self, after: int) -> AsyncGenerator[wire.LogEntry]:
        """Each later message, with its sequence, time and size. Raises at any sign of a gap.

        At the start and in each lull, the last sequence comes again with no message.
        We pull. A hub that pushes runs up to 32 MB ahead, which starves the connection's pings.
        """
        client, arrived, count = self._connection.client, asyncio.Queue[Msg](), 0
        config = {
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "ack_policy": "none",
            "inactive_threshold": 10 * _SECOND,
            "num_replicas": 1,
            "mem_storage": True,
        }
        order = {"stream_name": self.name, "config": config}
        consumer = await self._ask(f"CONSUMER.CREATE.{self.name}", order)
        source = f"$JS.API.CONSUMER.MSG.NEXT.{self.name}.{consumer['name']}"
        amount = {"batch": 2000, "max_bytes": client.max_payload + 4096}
        pull = json.dumps(amount | _PULL_TIMES).encode()
        inbox = await client.subscribe(client.new_inbox(), cb=arrived.put)
        try:
            await client.publish(source, pull, inbox.subject)
            yield wire.LogEntry(after)
            while True:
                async with asyncio.timeout(_MAX_SILENCE):
                    message = await arrived.get()
                if not message.reply:
                    headers = message.headers or {}
                    if int(headers.get("Nats-Last-Consumer", count)) != count:
                        raise ConnectionError("a message was lost")
                    if headers.get("Status") in ("408", "409"):  # this pull is over
                        await client.publish(source, pull, inbox.subject)
                    elif headers.get("Status") == "100":
                        yield wire.LogEntry(after)
                    continue
                sequence, number, nanoseconds = _position(message.reply)
                if number != (count := count + 1):
                    raise ConnectionError("a message was lost")
                if sequence > after + 1 and message.subject == self._subject:
                    extent = await self.open()
                    if extent.first > after + 1 or not extent.has_holes:
                        raise FellBehind
                if sequence > after:
                    after, opened = sequence, self._unseal(message)
                    yield wire.LogEntry(sequence, nanoseconds / _SECOND, len(message.data), opened)
                if not arrived.empty():
                    await asyncio.sleep(0)
        finally:
            if client.is_connected:
                await inbox.unsubscribe()

    def _unseal(self, message: Msg) -> wire.LogMessage | None:
        body = self._keys.unseal(message.subject, message.data)
        if body is None:
            log.error("ignored a message of the cache: its signature is wrong")
            return None
        decode = wire.decode if message.subject == self._subject else wire.decode_old
        opened: wire.LogMessage = decode(body)
        return opened

    async def _find_or_create_log(self, config: dict[str, Any]) -> dict[str, Any]:
        with _unless(_LIMIT_REQUIRED):
            return await self._find_or_create(config)
        size = self.wanted_bytes
        while size > _SMALLEST_LIMIT:
            with _unless(*_NO_DISK):
                return await self._find_or_create(config | {"max_bytes": size})
            size //= 2
        return await self._find_or_create(config | {"max_bytes": size})

    async def _find_or_create(self, config: dict[str, Any]) -> dict[str, Any]:
        with _unless(_NOT_FOUND):
            return await self._ask(f"STREAM.INFO.{config['name']}", {})
        with _unless(_NOT_CLUSTERED):  # NATS keeps one copy unless it is told
            return await self._ask(f"STREAM.CREATE.{config['name']}", config | {"num_replicas": 3})
        return await self._ask(f"STREAM.CREATE.{config['name']}", config)

    async def _ask(self, action: str, order: dict[str, Any]) -> dict[str, Any]:
        return await self._request(f"$JS.API.{action}", json.dumps(order).encode())

    async def _request(self, subject: str, data: bytes) -> dict[str, Any]:
        reply = await self._connection.client.request(subject, data, 1 + len(data) / 2**22)
        answer: dict[str, Any] = json.loads(reply.data)
        if "error" in answer:
            raise NatsRefusal(answer["error"])
        return answer


@contextmanager
def _unless(*codes: int) -> Iterator[None]:
    """Go on after the body if NATS refuses it in one of these ways."""
    try:
        yield
    except NatsRefusal as refusal:
        if refusal.code not in codes:
            raise


def _position(reply: str) -> Iterator[int]:
    """A delivery's sequence in the stream and in the consumer, and its time. nats-py is slower."""
    tokens = reply.split(".")
    return map(int, tokens[5:8] if len(tokens) == 9 else tokens[7:10])
