"""A JetStream stream, used as a plain log of signed messages.

We only append, read and delete. Clustered, Debian's NATS 2.9.10 lets two writes with the same
expected sequence both pass, and a hub that restarts after a purge drops messages that were kept.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import NamedTuple

import nats.errors
from nats.aio.client import Client
from nats.js import api
from nats.js.errors import APIError, NotFoundError

from rollcluster.errors import CacheUnavailable, CacheValueError
from rollcluster.fleet.connection import NETWORK_ERRORS, Connection
from rollcluster.fleet.feed import Feed, consumer
from rollcluster.fleet.keys import Keys

FORMAT_VERSION = 1
REQUEST_TIMEOUT = 1.0
_DESCRIPTION = f"rollcluster format {FORMAT_VERSION}"
_HEADER_ROOM = 512
_NOT_CLUSTERED = 10074
_PLACEMENT_TIMEOUT = 5.0
_MAX_SILENCE_NS = 2.5e9  # an idle follower answers its leader every two seconds at most


class Survey(NamedTuple):
    hubs: list[str]  # those that are up to date, with the leader first
    copies: int
    last: int  # sequence

    @property
    def majority(self) -> int:
        return self.copies // 2 + 1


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

    def unseal(self, data: bytes) -> bytes | None:
        return self._keys.unseal(self._subject, data)

    async def survey(self) -> Survey:
        info = await self.client().jsm(timeout=2 * REQUEST_TIMEOUT).stream_info(self.name)
        replicas = (info.cluster and info.cluster.replicas) or []
        # NATS goes on calling a dead hub current for ten seconds.
        alive = [each for each in replicas if (each.active or 0) < _MAX_SILENCE_NS]
        hubs = [_host_of(info), *(each.name or "" for each in alive if each.current)]
        return Survey(hubs, info.config.num_replicas or 1, info.state.last_seq)

    @asynccontextmanager
    async def feeds(
        self, hubs: Collection[str], count: int, after: int
    ) -> AsyncIterator[dict[str, Feed]]:
        """One each from `count` of these hubs. NATS picks a hub at random, so we ask again."""
        if len(hubs) < count:
            raise ConnectionError("too few hubs are up to date")
        client, placed = self.client(), dict[str, Feed]()
        manager = client.jsm(timeout=REQUEST_TIMEOUT)
        async with AsyncExitStack() as stack:
            async with asyncio.timeout(_PLACEMENT_TIMEOUT):
                while len(placed) < count:
                    with suppress(nats.errors.TimeoutError):  # it picked one that is down
                        info = await manager.add_consumer(self.name, consumer(after))
                        if (hub := _host_of(info)) in hubs and hub not in placed:
                            feed = Feed(client, info)
                            placed[hub] = await stack.enter_async_context(feed.flowing())
                        else:
                            await asyncio.sleep(0.01)
            yield placed


def _host_of(info: api.StreamInfo | api.ConsumerInfo) -> str:
    """The name of the hub that leads it, or nothing if NATS is not clustered."""
    if not info.cluster or not info.cluster.name:
        return ""
    if not info.cluster.leader:
        raise ConnectionError("the hubs are electing a leader")
    return info.cluster.leader
