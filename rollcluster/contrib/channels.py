"""A Channels layer on publish and subscribe: `"BACKEND": "rollcluster.contrib.channels.Layer"`.

Each channel is a topic. So is each group, whose messages go to its members' inboxes.
"""

import asyncio
import logging
import secrets
import sys
from typing import Any

from channels.layers import BaseChannelLayer  # type: ignore[import-untyped]

from rollcluster import cache_sync
from rollcluster.cache.client.process import process_cache
from rollcluster.cache.client.topics import Inbox
from rollcluster.cache.client.watchers import Watcher
from rollcluster.contrib.stores import fitted, join, require
from rollcluster.errors import ConfigError
from rollcluster.wire import cache as wire

require("channels", "4.0")

log = logging.getLogger("rollcluster")

_OWN = "!"  # in the names that `new_channel` makes
_NO_QUEUES = (
    "rollcluster's channel layer keeps no queues: a message reaches all who are receiving just "
    "then, and nobody else. For background work use rollcluster's tasks"
)


class _Membership(Watcher):
    def __init__(self, topic: str, inbox: Inbox) -> None:
        super().__init__(wire.Source(topic, is_topic=True))
        self._inbox = inbox

    def note_gap(self) -> None:
        self._inbox.note_gap()

    def hear(self, event: wire.Published) -> None:
        self._inbox.hear(event)


class _Channel:
    def __init__(self, topic: str) -> None:
        self.inbox = Inbox(topic)
        self.messages = cache_sync.Subscription(self.inbox)
        self.groups: dict[str, _Membership] = {}
        self.has_maker = False  # the task that made it still runs
        self.receivers = 0
        self.was_read = False

    def leave(self, group: str) -> None:
        if membership := self.groups.pop(group, None):
            process_cache.unwatch(membership)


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
        if (member := self._channels.get(channel)) is None:
            raise RuntimeError(
                f"the channel {channel!r} is not open in this process, so it cannot join a "
                "group here; send its consumer a message that makes it call group_add itself"
            )
        membership = _Membership(self._topic("group", group), member.inbox)
        await process_cache.awatch(member.groups.setdefault(group, membership))
        if member.inbox.is_closed:  # meanwhile, since sync code has loops of its own
            member.leave(group)

    async def group_discard(self, group: str, channel: str) -> None:
        if member := self._channels.get(channel):
            member.leave(group)

    async def group_send(self, group: str, message: dict[str, Any]) -> None:
        await cache_sync.apublish(self._topic("group", group), message)

    async def flush(self) -> None:
        for name in list(self._channels):
            self._close(name)

    def _topic(self, kind: str, name: str) -> str:
        join(self._cluster)
        return fitted(f"{self._prefix} {kind} {name}")

    async def _open(self, name: str) -> _Channel:
        channel = self._channels[name] = _Channel(self._topic("channel", name))
        try:
            await process_cache.awatch(channel.inbox)
        except BaseException:
            self._close(name)
            raise
        return channel

    def _close_if_unused(self, name: str) -> None:
        if (channel := self._channels.get(name)) and not (channel.has_maker or channel.receivers):
            self._close(name)

    def _close(self, name: str) -> None:
        if channel := self._channels.pop(name, None):
            channel.messages.close()
            for group in list(channel.groups):
                channel.leave(group)
