"""Signed messages between hosts, on core NATS: at most once, in order, and of any size."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Callable
from typing import Any

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg

from rollcluster.fleet.keys import FleetKeys
from rollcluster.wire import hosts as wire
from rollcluster.wire.base import Message, encode

log = logging.getLogger("rollcluster")

EVERYONE = "all"
VERSION = 2  # part of every subject, so hosts that cannot understand each other never meet
_ENVELOPE_SIZE = 256
# Far more than are alive, so that the messages of past masters cannot be played again.
_SENDERS_KEPT = 2000


class Fragment(msgspec.Struct, array_like=True):
    """NATS limits a message, by default to 1 MiB."""

    sender: str
    sequence: int
    index: int
    is_last: bool
    data: bytes


_decode_fragment = msgspec.msgpack.Decoder(Fragment).decode


class Bus:
    def __init__(self, keys: FleetKeys) -> None:
        self.id = secrets.token_hex(8)  # of this run of this master
        self.epoch = 0
        self._handlers: dict[type[Message], Callable[[str, Any], None]] = {}
        self._keys = keys
        self._prefix = f"rollcluster.{keys.name('fleet')}.bus{VERSION}."
        self._sequence = itertools.count(1)
        self._outbox: asyncio.Queue[tuple[str, Message]] | None = None
        self._heard: dict[tuple[str, str], int] = {}  # by sender and subject, the latest last
        self._partial: dict[str, dict[str, list[bytes]]] = {}  # by sender, and then subject

    def handle(self, handler: Callable[[str, Any], None], *kinds: type[Message]) -> None:
        """Call it with the sender's id and each message of those kinds."""
        self._handlers |= dict.fromkeys(kinds, handler)

    def forget(self, sender: str) -> None:
        self._partial.pop(sender, None)

    def send(self, to: str, message: Message) -> None:
        """Without a connection it is dropped."""
        if self._outbox:
            self._outbox.put_nowait((self._prefix + to, message))

    async def flush(self) -> None:
        if self._outbox:
            await self._outbox.join()

    async def run(self, client: Client, on_open: Callable[[], None]) -> None:
        for to in EVERYONE, self.id:
            await client.subscribe(self._prefix + to, cb=self._receive)
        outbox = self._outbox = asyncio.Queue()
        self.epoch += 1
        on_open()
        try:
            while True:
                subject, message = await outbox.get()
                data, size = encode(message), client.max_payload - _ENVELOPE_SIZE
                for index, start in enumerate(range(0, len(data), size)):
                    is_last, part = start + size >= len(data), data[start : start + size]
                    body = encode(Fragment(self.id, next(self._sequence), index, is_last, part))
                    await client.publish(subject, self._keys.seal(subject, body))
                    if not is_last:  # or the server may drop the receiver as a slow consumer
                        await client.flush()
                outbox.task_done()
        finally:
            self._outbox = None
            self._partial.clear()

    async def _receive(self, message: Msg) -> None:
        body = self._keys.unseal(message.subject, message.data)
        if body is None:
            return
        fragment = _decode_fragment(body)
        if fragment.sender == self.id or not (data := self._assemble(fragment, message.subject)):
            return
        try:
            decoded = wire.between_hosts.decode(data)
            self._handlers[type(decoded)](fragment.sender, decoded)
        except Exception:
            log.exception("a message from another host could not be handled")

    def _assemble(self, fragment: Fragment, subject: str) -> bytes | None:
        """The whole message, if this fragment ends one of which none was lost."""
        sender = fragment.sender
        if fragment.sequence <= self._heard.get((sender, subject), 0):
            return None  # somebody plays it again
        follows = fragment.sequence == self._heard.pop((sender, subject), 0) + 1
        self._heard[sender, subject] = fragment.sequence
        if len(self._heard) > _SENDERS_KEPT:
            del self._heard[next(iter(self._heard))]
        earlier = self._partial.get(sender, {}).pop(subject, [])
        if fragment.index and not (follows and fragment.index == len(earlier)):
            return None
        parts = [*earlier[: fragment.index], fragment.data]
        if fragment.is_last:
            return b"".join(parts)
        self._partial.setdefault(sender, {})[subject] = parts
        return None
