"""A Channels layer on publish and subscribe: `"BACKEND": "rollcluster.contrib.channels.Layer"`.

Each channel is a topic. So is each group, which a process follows once for all its members.
"""

import asyncio
import logging
import secrets
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

from channels.layers import BaseChannelLayer  # type: ignore[import-untyped]

from rollcluster import cache_sync
from rollcluster.cache.client.process import process_cache
from rollcluster.cache.client.topics import Inbox, Relayer
from rollcluster.contrib.stores import fitted, join, require
from rollcluster.errors import ConfigError

require("channels", "4.0")

log = logging.getLogger("rollcluster")

_OWN = "!"  # in the names that `new_channel` makes
_NO_QUEUES = (
    "rollcluster's channel layer keeps no queues: a message reaches all who are receiving just "
    "then, and nobody else. For background work use rollcluster's tasks"
)


@dataclass(eq=False)
class _Channel:
    inbox: Inbox
    messages: cache_sync.Subscription
    groups: set[str] = field(default_factory=set)
    has_maker: bool = False  # the task that made it still runs
    receivers: int = 0
    was_read: bool = False


class Layer(BaseChannelLayer):  # type: ignore[misc]
    """`cluster` names the one to attach to from outside. Layers of one `prefix` are one layer."""

    extensions = ("groups", "flush")

    def __init__(self, cluster: str = "", prefix: str = "asgi", **unknown: Any) -> None:
        if unknown:
            raise ConfigError(
                f"rollcluster's channel layer has no use for {', '.join(unknown)}; "
                'its CONFIG takes only "cluster" and "prefix"'
            )
        super().__init__()
        self._cluster = cluster
        self._prefix = prefix
        self._channels: dict[str, _Channel] = {}
        self._groups: dict[str, Relayer] = {}
        self._lock = threading.RLock()  # sync code reaches the layer through loops of its own
        self._has_warned = False

    async def new_channel(self, prefix: str = "specific.") -> str:
        name = f"{prefix}{_OWN}{secrets.token_hex(16)}"
        channel = await self._open(name)

        def outlive_maker(_: object) -> None:
            # Channels does not say when a consumer has ended, but its task does.
            channel.has_maker = False
            if channel.was_read:
                self._close_if_unused(name)

        if maker := asyncio.current_task():
            channel.has_maker = True
            maker.add_done_callback(outlive_maker)
        return name

    async def send(self, channel: str, message: dict[str, Any]) -> None:
        if _OWN not in channel and not self._has_warned:
            self._has_warned = True
            log.warning("a message is sent to the channel %r, but %s", channel, _NO_QUEUES)
        await cache_sync.apublish(self._topic("channel", channel), message)

    async def receive(self, channel: str) -> Any:
        if _OWN not in channel and "channels.worker" in sys.modules:
            raise ConfigError(f"runworker cannot serve {channel!r}, since {_NO_QUEUES}")
        message = None
        while message is None:  # after a flush, which closes the channel under us
            own = self._channels.get(channel) or await self._open(channel)
            own.receivers += 1
            own.was_read = True
            try:
                message = await own.messages.aget()
            finally:
                own.receivers -= 1
                if message is None:
                    self._close_if_unused(channel)
        if message.missed:
            log.warning("the channel %s has missed at least %d messages", channel, message.missed)
        return message.data

    async def group_add(self, group: str, channel: str) -> None:
        with self._lock:
            if (member := self._channels.get(channel)) is None:
                raise RuntimeError(
                    f"the channel {channel!r} is not open in this process, so it cannot join a "
                    "group here; send its consumer a message that makes it call group_add itself"
                )
            if group not in self._groups:
                self._groups[group] = Relayer(self._topic("group", group))
            relayer = self._groups[group]
            relayer.inboxes.add(member.inbox)
            member.groups.add(group)
        await process_cache.awatch(relayer)  # each time, as the first may still be on its way

    async def group_discard(self, group: str, channel: str) -> None:
        with self._lock:
            if (member := self._channels.get(channel)) and group in member.groups:
                self._leave(group, member)

    async def group_send(self, group: str, message: dict[str, Any]) -> None:
        await cache_sync.apublish(self._topic("group", group), message)

    async def flush(self) -> None:
        for name in list(self._channels):
            self._close(name)

    def _topic(self, kind: str, name: str) -> str:
        join(self._cluster)
        return fitted(f"{self._prefix} {kind} {name}")

    async def _open(self, name: str) -> _Channel:
        inbox = Inbox(self._topic("channel", name))
        channel = self._channels[name] = _Channel(inbox, cache_sync.Subscription(inbox))
        try:
            await process_cache.awatch(inbox)
        except BaseException:
            self._close(name)
            raise
        return channel

    def _close_if_unused(self, name: str) -> None:
        if (channel := self._channels.get(name)) and not (channel.has_maker or channel.receivers):
            self._close(name)

    def _close(self, name: str) -> None:
        with self._lock:
            if channel := self._channels.pop(name, None):
                for group in list(channel.groups):
                    self._leave(group, channel)
                channel.messages.close()

    def _leave(self, group: str, member: _Channel) -> None:
        member.groups.remove(group)
        self._groups[group].inboxes.remove(member.inbox)
        if not self._groups[group].inboxes:
            process_cache.unwatch(self._groups.pop(group))
