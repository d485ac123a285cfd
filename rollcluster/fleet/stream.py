"""A JetStream stream that keeps the last signed message of each subject."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from typing import NamedTuple

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import APIError, NotFoundError

from rollcluster.errors import CacheUnavailable, CacheValueError
from rollcluster.fleet.connection import NETWORK_ERRORS, Connection
from rollcluster.fleet.keys import Keys

FORMAT_VERSION = 1
REQUEST_TIMEOUT = 1.0
HEARTBEAT = 0.5
_DESCRIPTION = f"rollcluster format {FORMAT_VERSION}"
_HEADER_ROOM = 512
_WRONG_LAST_SEQUENCE = 10071
_RIVAL_IN_FLIGHT = 10158, 10164  # from later versions of NATS
_NOT_CLUSTERED = 10074


class Conflict(Exception):
    def __init__(self, sequence: int) -> None:
        self.sequence = sequence  # the subject's real last one; 0 if it has none


class Delivery(NamedTuple):
    sequence: int  # 0 in a mere sign of life
    body: bytes | None  # None if it is not ours
    is_latest: bool


class Stream:
    def __init__(self, connection: Connection, keys: Keys, purpose: str, app: str) -> None:
        self.name = f"rollcluster-{purpose}-{keys.name(app)}"
        self._prefix = f"rollcluster.{keys.name('fleet')}.{purpose}.{keys.name(app)}."
        self._connection = connection
        self._keys = keys

    async def ensure(self) -> api.StreamInfo:
        manager = self.client().jsm(timeout=2 * REQUEST_TIMEOUT)
        try:
            info = await manager.stream_info(self.name)
        except NotFoundError:
            config = api.StreamConfig(
                self.name,
                _DESCRIPTION,
                [self._prefix + ">"],
                max_msgs_per_subject=1,
                storage=api.StorageType.FILE,
                num_replicas=3,  # NATS keeps one copy unless it is told
                duplicate_window=30,
            )
            try:
                info = await manager.add_stream(config)
            except APIError as error:
                if error.err_code != _NOT_CLUSTERED:
                    raise
                info = await manager.add_stream(config.evolve(num_replicas=1))
        if info.config.description != _DESCRIPTION:
            raise CacheUnavailable(
                f"the stream {self.name} is in {info.config.description}; upgrade this host"
            )
        return info

    async def write(self, topic: str, body: bytes, deadline: float, after: int, link: int) -> int:
        """Store a message if the topic's last is still `after`, and return its sequence.

        Clustered, NATS 2.9.10 lets two such writes pass if both are in flight. Its check for
        duplicates has no such gap, so all who would follow the same `link` use the same id.
        """
        subject = self._prefix + topic
        sealed = self._keys.seal(subject, body)
        headers = {
            "Nats-Msg-Id": f"{topic}.{link}",
            "Nats-Expected-Last-Subject-Sequence": str(after),
        }
        if len(sealed) > (limit := self.client().max_payload - _HEADER_ROOM):
            raise CacheValueError(
                f"a shared value may have about {limit} bytes, not {len(body)}; "
                "split it, use a local store, or raise max_payload in NATS"
            )
        in_doubt = False
        while (left := min(deadline - time.monotonic(), REQUEST_TIMEOUT)) > 0:
            try:
                reply = await self.client().request(subject, sealed, left, headers=headers)
            except NETWORK_ERRORS as error:
                in_doubt |= not isinstance(error, nats.errors.NoRespondersError)
                await asyncio.sleep(0.05)
                continue
            answer = json.loads(reply.data)
            refusal = answer.get("error") or {}
            if refusal.get("err_code") == _WRONG_LAST_SEQUENCE:
                rival = int(refusal["description"].rpartition(" ")[2])
            elif refusal.get("err_code") in _RIVAL_IN_FLIGHT:
                rival = after
            elif refusal:
                raise CacheUnavailable(f"NATS refused a write: {refusal['description']}")
            elif answer.get("duplicate"):
                rival = answer["seq"] or after
            else:
                return int(answer["seq"])
            if not in_doubt:
                raise Conflict(rival)
            sequence, stored = await self.read(topic)
            if stored == body:  # the rival was our own earlier try
                return sequence
            break
        raise CacheUnavailable("NATS did not acknowledge a write in time; check that most hubs run")

    async def read(self, topic: str) -> tuple[int, bytes | None]:
        subject = self._prefix + topic
        try:
            found = (
                await self.client().jsm(timeout=REQUEST_TIMEOUT).get_last_msg(self.name, subject)
            )
        except NotFoundError:
            await self.ensure()
            return 0, None
        return found.seq or 0, self._keys.unseal(subject, found.data or b"")

    async def purge(self, topic: str, below: int) -> None:
        manager = self.client().jsm(timeout=REQUEST_TIMEOUT)
        await manager.purge_stream(self.name, seq=below, subject=self._prefix + topic)

    async def follow(self, after: int) -> AsyncGenerator[Delivery, None]:
        """Every message past `after`, in order. Raises at the first sign that one was missed."""
        client = self.client()
        inbox: asyncio.Queue[Msg] = asyncio.Queue()
        subscription = await client.subscribe(client.new_inbox(), cb=inbox.put)
        try:
            config = api.ConsumerConfig(
                deliver_subject=subscription.subject,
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
            info = await client.jsm(timeout=REQUEST_TIMEOUT).add_consumer(self.name, config)
            if not info.num_pending and not (info.delivered and info.delivered.consumer_seq):
                yield Delivery(0, None, is_latest=True)
            count = 0
            while True:
                if inbox.empty():
                    async with asyncio.timeout(4 * HEARTBEAT):
                        message = await inbox.get()
                else:
                    message = inbox.get_nowait()
                if message.reply.startswith("$JS.ACK."):
                    count += 1
                    meta = message.metadata
                    if meta.sequence.consumer != count:
                        raise ConnectionError("a message was lost")
                    body = self._keys.unseal(message.subject, message.data)
                    yield Delivery(meta.sequence.stream, body, not meta.num_pending)
                    continue
                headers = message.headers or {}
                if resume := message.reply or headers.get("Nats-Consumer-Stalled"):
                    await client.publish(resume)
                elif headers.get("Nats-Last-Consumer") != str(count):
                    raise ConnectionError("a message was lost")
                else:
                    yield Delivery(0, None, is_latest=True)
        finally:
            if client.is_connected:
                await subscription.unsubscribe()

    def client(self) -> Client:
        if client := self._connection.client:
            return client
        raise CacheUnavailable(f"this host cannot reach NATS ({self._connection.problem})")
