"""However the network splits a connection's bytes, they mean the same."""

import os
import random
import socket

from hypothesis import example, given
from hypothesis import strategies as st

from rollcluster.engines.forwarding import Proxies
from rollcluster.engines.wsgi.buffers import MemorySpan, OutputBuffer
from rollcluster.engines.wsgi.connection import HttpConnection
from rollcluster.engines.wsgi.request import BadRequest, RequestRules
from rollcluster.settings import Settings
from tests.engines.wsgi.test_like_gunicorn import REFUSED, SERVED

RULES = RequestRules(Settings(), Proxies(Settings()))
GOOD = [data for data in SERVED.values() if len(data) < 1000]


def read(pieces, spills=False):
    """Each request's environ with its body, and last the status of a refusal, if there is one."""
    ours, theirs = socket.socketpair()
    connection, found = HttpConnection(ours, {"REMOTE_ADDR": "127.0.0.1"}, RULES, set()), []
    del connection.environ["gunicorn.socket"]

    def read_on():
        connection.read()
        if request := connection.incoming:
            request.note_continue_sent()
            if spills:
                request.spill()
        return connection.read()

    try:
        for piece in pieces:
            theirs.sendall(piece)
            while read_on():
                request = connection.take_request()
                body = request.environ.pop("wsgi.input").read()
                found.append((request.environ, body, request.keep_alive, request.prefix))
                connection.end_request()
    except BadRequest as error:
        found.append(error.refusal.status)
    connection.close()
    theirs.close()
    return found


@st.composite
def split_streams(draw):
    requests = draw(st.lists(st.sampled_from(GOOD), min_size=1, max_size=4))
    data = b"".join(requests) + draw(st.sampled_from([b"", *REFUSED.values()]))
    cuts = sorted(draw(st.sets(st.integers(1, len(data) - 1), max_size=12)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@given(split_streams(), st.booleans())
@example([bytes([byte]) for byte in b"".join(GOOD)], False)
def test_a_split_changes_no_request(pieces, spills):
    whole = read([b"".join(pieces)])
    assert read(pieces, spills) == whole
    assert isinstance(whole[0], tuple)


class Sink:
    def __init__(self):
        self.taken, self.room = bytearray(), 0

    def send(self, data):
        part = data[: self.room]
        self.taken += part
        self.room -= len(part)
        return len(part)

    def send_file(self, fd, offset, count):
        return self.send(os.pread(fd, count, offset))


@given(st.lists(st.tuples(st.sampled_from(["add", "spill", "send"]), st.integers(1, 40_000))))
def test_output_arrives_whole_and_in_order_however_it_is_stored(steps):
    output, sink, added = OutputBuffer(), Sink(), bytearray()
    for number, (step, size) in enumerate([*steps, ("send", 10**9)]):
        if step == "add":
            data = random.Random(number).randbytes(size)
            output.add(MemorySpan(data, size // 3))
            added += data[size // 3 :]
        elif step == "spill":
            output.spill()
            assert output.memory == 0
        else:
            sink.room = size
            output.flush(sink, 10**9)
        assert output.unsent == len(added) - len(sink.taken) <= output.memory + output.disk
    assert sink.taken == added
    assert (output.memory, output.disk) == (0, 0)


def test_an_empty_part_is_not_left_behind_by_a_full_turn():
    output, sink = OutputBuffer(), Sink()
    sink.room = size = 40_000
    for data in bytes(size), b"":
        output.add(MemorySpan(data))
    assert (output.flush(sink, size), output.memory) == (size, 0)
