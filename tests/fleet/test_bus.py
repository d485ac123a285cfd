"""What the bus accepts, without NATS."""

import asyncio
from types import SimpleNamespace

from rollcluster.fleet.bus import Bus, Fragment
from rollcluster.fleet.keys import FleetKeys
from rollcluster.wire.base import encode
from rollcluster.wire.hosts import Goodbye


def test_a_message_counts_once_and_past_masters_are_not_remembered_for_ever():
    keys, heard = FleetKeys("secret"), []
    bus = Bus(keys)
    bus.handle(lambda sender, _: heard.append(sender), Goodbye)

    async def hear_each_twice():
        for sender in range(5000):
            body = encode(Fragment(str(sender), 1, 0, True, encode(Goodbye())))
            for _ in range(2):
                await bus._receive(SimpleNamespace(subject="s", data=keys.seal("s", body)))

    asyncio.run(hear_each_twice())
    assert len(heard) == 5000
    assert len(bus._heard) <= 2000


def test_fragments_make_a_message_only_if_none_is_lost():
    bus = Bus(FleetKeys("secret"))

    def hear(sequence, index, is_last, subject="s"):
        return bus._assemble(Fragment("a", sequence, index, is_last, b"%d" % sequence), subject)

    assert [hear(1, 0, False), hear(9, 0, True, "other"), hear(2, 1, True)] == [None, b"9", b"12"]
    assert [hear(3, 0, False), hear(6, 1, True)] == [None, None]
    assert [hear(7, 0, False), hear(10, 0, True)] == [None, b"10"]
