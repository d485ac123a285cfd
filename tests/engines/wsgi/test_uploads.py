"""`stream_uploads`: the app is called at once, and reads the body as it arrives."""

import socket

import flask
import pytest

from tests.engines.wsgi.raw import chunked, post, request
from tests.engines.wsgi.test_slow_clients import LARGE, digest, transport  # noqa: F401
from tests.support.site import until

app = flask.Flask(__name__)
failures = []


@app.post("/")
def read_whole():
    try:
        return digest(flask.request.get_data())
    except ConnectionError as error:
        failures.append(str(error))
        raise


@app.post("/refuse")
def refuse():
    return "no", 403


@app.post("/echo")
def echo():
    return iter(flask.request.environ["wsgi.input"].readline, b"")


def test_bodies_arrive_whole_and_the_connection_is_kept(serve, transport):  # noqa: F811
    served = serve(app, stream_uploads=True, **transport)
    client = served.send()
    for data in post(LARGE), chunked(b"%x\r\n%s\r\n0\r\n\r\n" % (len(LARGE), LARGE)):
        client.sock.sendall(data + post(b"next"))
        assert [client.next().body, client.next().body] == [digest(LARGE), digest(b"next")]


def test_the_app_decides_whether_the_client_may_continue(serve):
    served = serve(app, stream_uploads=True)
    fields = "Content-Length: 4", "Expect: 100-continue"
    refused = served.send(request("/refuse", *fields, method="POST")).all()
    assert [(each.status, each.header("connection")) for each in refused] == [(403, "close")]
    client = served.send(request("/", *fields, method="POST"))
    assert client.next().status == 100
    client.sock.sendall(b"body")
    assert client.next().body == digest(b"body")


def test_a_refusal_reaches_a_client_that_sends_on_and_the_body_is_no_request(serve):
    served = serve(app, stream_uploads=True)
    answers = served.send(post(request() * 300_000, target="/refuse")).all()
    assert [answer.status for answer in answers] == [403]


def test_the_app_can_answer_each_line_as_it_arrives(serve):
    client = serve(app, stream_uploads=True).send(post(b"one\ntwo\n", target="/echo")[:-4])
    with client.sock.makefile("rb") as lines:
        assert b"one\n" in lines
        client.sock.sendall(b"two\n")
        assert b"two\n" in lines


@pytest.mark.parametrize(
    ("rest", "status", "reason"),
    [
        (b"", 408, "sent nothing for 0.3s"),
        (None, 400, "cut short"),
        (b"nonsense\r\n", 400, "chunk"),
        (b"9\r\n123456789\r\n", 413, "max_body"),
    ],
)
def test_a_body_that_fails_raises_in_the_app_and_is_the_clients_fault(serve, rest, status, reason):
    failures.clear()
    served = serve(app, stream_uploads=True, timeout=0.3, max_body=10)
    client = served.send(chunked(b"4\r\nbody\r\n"))
    until(served.engine.running)
    client.sock.shutdown(socket.SHUT_WR) if rest is None else client.sock.sendall(rest)
    assert [answer.status for answer in client.all()] == [status]
    until(lambda: served.engine.activity.requests)
    assert reason in failures[0].lower()
    assert served.engine.activity.errors == 0
