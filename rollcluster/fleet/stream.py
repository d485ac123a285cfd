"""A JetStream stream, used as a plain log of signed messages.

We only append, read and delete. Clustered, Debian's NATS 2.9.10 lets two writes with the same
expected sequence both pass, and a hub that restarts after a purge drops messages that were kept.
A leader that was cut off may keep its uncommitted messages in place of the true ones, so we read
only from the leader of the moment.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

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
_NOT_CLUSTERED = 10074
_CHECK_LEADER_EVERY = 1.0


class Deposed(ConnectionError):
    """What we have read lately may not be what the other hubs hold."""


class Stream:
    def __init__(self, connection: Connection, keys: Keys, app: str) -> None:
        self.name = f"rollcluster-{keys.name(app)}"
        self._subject = f"rollcluster.{keys.name('fleet')}.log.{keys.name(app)}"
        self._connection = connection
        self._keys = keys

    def client(self) -> Client:
        if client := self._connection.client:
            return client
        raise CacheUnavailable(f"this host cannot reach NATS ({self._connection.problem})")

    async def ensure(self) -> api.StreamInfo:
        manager = self.client().jsm(timeout=2 * REQUEST_TIMEOUT)
        try:
            info = await manager.stream_info(self.name)
        except NotFoundError:
            config = api.StreamConfig(
                self.name,
                _DESCRIPTION,
                [self._subject],
                storage=api.StorageType.FILE,
                num_replicas=3,  # NATS keeps one copy unless it is told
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

    async def append(self, body: bytes) -> int:
        """Store a message, and return its sequence. After a timeout it may be stored or not."""
        client, subject = self.client(), self._subject
        if len(body) > (limit := client.max_payload - _HEADER_ROOM):
            raise CacheValueError(
                f"a shared value may have about {limit} bytes, not {len(body)}; "
                "split it, use a local store, or raise max_payload in NATS"
            )
        reply = await client.request(subject, self._keys.seal(subject, body), REQUEST_TIMEOUT)
        answer = json.loads(reply.data)
        if refusal := answer.get("error"):
            raise CacheUnavailable(f"NATS refused a write: {refusal['description']}")
        return int(answer["seq"])

    async def delete(self, sequences: Sequence[int]) -> None:
        """Delete messages in that order, up to the first failure, which only wastes space."""
        with suppress(*NETWORK_ERRORS, CacheUnavailable):
            for sequence in sequences:
                order = json.dumps({"seq": sequence, "no_erase": True}).encode()
                subject = f"$JS.API.STREAM.MSG.DELETE.{self.name}"
                reply = await self.client().request(subject, order, REQUEST_TIMEOUT)
                if not json.loads(reply.data).get("success"):
                    return

    async def follow(self, after: int) -> AsyncGenerator[tuple[int, bytes | None], None]:
        """Each message past `after`, in order: its sequence, and its body if that is ours.

        In a lull, the last sequence comes again with no body. Raises at any sign of a gap.
        """
        async with self._feed_from_leader(after + 1) as (inbox, hub):
            yield after, None
            count, checked = 0, time.monotonic()
            while True:
                async with asyncio.timeout(4 * HEARTBEAT if inbox.empty() else None):
                    message = await inbox.get()
                if time.monotonic() > checked + _CHECK_LEADER_EVERY:
                    if await self._leader() != hub:
                        raise Deposed(f"the hub that feeds us, {hub}, has lost the lead")
                    checked = time.monotonic()
                headers = message.headers or {}
                if message.reply.startswith("$JS.ACK."):
                    sequence, count = message.metadata.sequence, count + 1
                    if sequence.consumer != count:
                        raise ConnectionError("a message was lost")
                    after = sequence.stream
                    yield after, self._keys.unseal(message.subject, message.data)
                elif resume := message.reply or headers.get("Nats-Consumer-Stalled"):
                    await self.client().publish(resume)
                elif headers.get("Nats-Last-Consumer") != str(count):
                    raise ConnectionError("a message was lost")
                else:
                    yield after, None

    @asynccontextmanager
    async def _feed_from_leader(self, start: int) -> AsyncIterator[tuple[asyncio.Queue[Msg], str]]:
        """NATS puts a consumer on any hub that has a copy, so ask until it picks the leader."""
        client = self.client()
        while True:
            inbox: asyncio.Queue[Msg] = asyncio.Queue()
            subscription = await client.subscribe(client.new_inbox(), cb=inbox.put)
            try:
                hub = await self._add_consumer(subscription.subject, start)
                if hub == await self._leader():
                    yield inbox, hub
                    return
            finally:
                if client.is_connected:
                    await subscription.unsubscribe()

    async def _add_consumer(self, inbox: str, start: int) -> str:
        config = api.ConsumerConfig(
            deliver_subject=inbox,
            deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=start,
            ack_policy=api.AckPolicy.NONE,
            max_deliver=1,
            flow_control=True,  # or a large load would make us a slow consumer
            idle_heartbeat=HEARTBEAT,
            inactive_threshold=10,
            num_replicas=1,
            mem_storage=True,
        )
        manager = self.client().jsm(timeout=REQUEST_TIMEOUT)
        return _host_of(await manager.add_consumer(self.name, config))

    async def _leader(self) -> str:
        return _host_of(await self.client().jsm(timeout=2 * REQUEST_TIMEOUT).stream_info(self.name))


def _host_of(info: api.StreamInfo | api.ConsumerInfo) -> str:
    """The name of the hub that leads it, or nothing if NATS is not clustered."""
    if not info.cluster or not info.cluster.name:
        return ""
    if not info.cluster.leader:
        raise ConnectionError("the hubs are electing a leader")
    return info.cluster.leader
