"""One hub's copy of a stream, message by message."""

import asyncio

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api

HEARTBEAT = 0.5


def consumer(inbox: str, after: int) -> api.ConsumerConfig:
    return api.ConsumerConfig(
        deliver_subject=inbox,
        deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
        opt_start_seq=after + 1,
        ack_policy=api.AckPolicy.NONE,
        max_deliver=1,
        flow_control=True,  # or a large load would make us a slow consumer
        idle_heartbeat=HEARTBEAT,
        inactive_threshold=10,
        num_replicas=1,
        mem_storage=True,
    )


class Feed:
    def __init__(self, client: Client) -> None:
        self.sequence = 0  # of the message at hand
        self.data = b""
        self.inbox: asyncio.Queue[Msg] = asyncio.Queue()
        self._client = client
        self._count = 0

    async def move_past(self, sequence: int) -> bool:
        """Say whether a later message is at hand, or a lull came. Raises at any sign of a gap."""
        while self.sequence <= sequence:
            if self.inbox.empty():
                async with asyncio.timeout(4 * HEARTBEAT):
                    message = await self.inbox.get()
            else:
                message = self.inbox.get_nowait()
            headers = message.headers or {}
            if message.reply.startswith("$JS.ACK."):
                position = message.metadata.sequence
                self._count += 1
                if position.consumer != self._count:
                    raise ConnectionError("a message was lost")
                self.sequence, self.data = position.stream, message.data
            elif resume := message.reply or headers.get("Nats-Consumer-Stalled"):
                await self._client.publish(resume)
            elif headers.get("Nats-Last-Consumer") != str(self._count):
                raise ConnectionError("a message was lost")
            else:
                return False
        return True
