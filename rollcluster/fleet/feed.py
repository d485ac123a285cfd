"""One hub's copy of a stream, message by message.

We pull. A hub that pushes runs up to 32 MB ahead, which starves the connection's pings.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api

HEARTBEAT = 0.5
_PULL_SIZE = 256 * 1024
_PULL_TIMES = {"expires": 30 * 10**9, "idle_heartbeat": int(HEARTBEAT * 10**9)}


def consumer(after: int) -> api.ConsumerConfig:
    return api.ConsumerConfig(
        deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
        opt_start_seq=after + 1,
        ack_policy=api.AckPolicy.NONE,
        inactive_threshold=10,
        num_replicas=1,
        mem_storage=True,
    )


class Feed:
    def __init__(self, client: Client, consumer: api.ConsumerInfo) -> None:
        self.sequence = 0  # of the message at hand
        self.data = b""
        self._client = client
        self._source = f"$JS.API.CONSUMER.MSG.NEXT.{consumer.stream_name}.{consumer.name}"
        self._inbox = client.new_inbox()
        self._arrived: asyncio.Queue[Msg] = asyncio.Queue()
        self._count = 0
        self._asked = self._room = 0  # bytes in the last pull, and those still to come

    @asynccontextmanager
    async def flowing(self) -> AsyncIterator["Feed"]:
        subscription = await self._client.subscribe(self._inbox, cb=self._arrived.put)
        try:
            await self._pull(_PULL_SIZE)
            yield self
        finally:
            if self._client.is_connected:
                await subscription.unsubscribe()

    async def move_past(self, sequence: int) -> bool:
        """Say whether a later message is at hand, or a lull came. Raises at any sign of a gap."""
        while self.sequence <= sequence:
            if self._arrived.empty():
                async with asyncio.timeout(4 * HEARTBEAT):
                    message = await self._arrived.get()
            else:
                message = self._arrived.get_nowait()
            headers = message.headers or {}
            if message.reply:
                await self._take(message)
            elif "Nats-Last-Consumer" in headers:  # a heartbeat
                self._expect(int(headers["Nats-Last-Consumer"]))
                return False
            elif headers.get("Status") == "408" or "MaxBytes" in headers.get("Description", ""):
                may_be_large = self._room == self._asked and headers["Status"] != "408"
                await self._pull(_PULL_SIZE + may_be_large * self._client.max_payload)
            else:
                raise ConnectionError(f"a hub has stopped feeding us: {headers}")
        return True

    async def _take(self, message: Msg) -> None:
        position = message.metadata.sequence
        self._count += 1
        self._expect(position.consumer)
        self.sequence, self.data = position.stream, message.data
        self._room -= len(message.subject) + len(message.reply) + len(message.data)
        if self._room <= 0:  # NATS says nothing when a pull is filled to the byte
            await self._pull(_PULL_SIZE)

    def _expect(self, count: int) -> None:
        if count != self._count:
            raise ConnectionError("a message was lost")

    async def _pull(self, size: int) -> None:
        self._asked = self._room = size
        order = json.dumps({"batch": size, "max_bytes": size, **_PULL_TIMES})
        await self._client.publish(self._source, order.encode(), reply=self._inbox)
