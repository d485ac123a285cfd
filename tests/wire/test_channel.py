"""Frames survive any way in which the kernel may cut them up."""

import asyncio
import itertools
import os
import socket

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from rollcluster.wire import tasks as wire
from rollcluster.wire.cache import PublishMessage
from rollcluster.wire.channel import Channel, frame
from rollcluster.wire.peer import Peer


@settings(derandomize=True, deadline=None)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 300, 130_000, 400_000]), min_size=1, max_size=5),
    first_cuts=st.lists(st.integers(1, 20) | st.integers(1, 50_000), max_size=40),
)
def test_messages_arrive_whole_and_as_soon_as_their_last_byte(sizes, first_cuts):
    messages = [wire.Part(id, 0, 1, [bytes([id]) * size]) for id, size in enumerate(sizes)]
    frames = [frame(message) for message in messages]
    stream, ends = b"".join(frames), list(itertools.accumulate(map(len, frames)))
    cuts = itertools.chain(first_cuts, itertools.repeat(50_000))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel, sent, taken = Channel(ours, wire.to_caller), 0, []
        while sent < len(stream):
            sent += theirs.send(stream[sent : sent + next(cuts)])
            while channel.fill():
                pass
            taken += (message for message, _ in iter(channel.take, None))
            assert len(taken) == sum(end <= sent for end in ends)
        assert taken == messages
        assert not channel.unread


def test_a_conversation_goes_on_from_any_byte():
    decoder = msgspec.msgpack.Decoder(PublishMessage)
    large, small = PublishMessage("out", "x" * 2_000_000), PublishMessage("in", 1)

    async def converse(cut):
        ours, theirs = socket.socketpair()
        heard, old = asyncio.Queue(), Peer(ours, decoder)
        old.send(large)
        theirs.send(frame(small)[:cut])
        old.channel.fill()
        state = msgspec.structs.replace(old.hand_over(), fd=os.dup(ours.fileno()))
        old.close()
        new = Peer.adopt(state, decoder)
        new.take_over(on_message=lambda message, _: heard.put_nowait(message))
        theirs.send(frame(small)[cut:])
        with theirs:
            assert (await asyncio.to_thread(Channel(theirs, decoder).receive, 10))[0] == large
            assert await asyncio.wait_for(heard.get(), 10) == small
        new.close()

    for cut in 2, 9, len(frame(small)):
        asyncio.run(converse(cut))
