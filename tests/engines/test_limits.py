"""The settings that bound a request, and the count of errors, on uvicorn."""

import socket
import time

import pytest
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from websockets.exceptions import ConnectionClosed

from rollcluster.engines import engine_for
from rollcluster.errors import ConfigError
from rollcluster.settings import Settings
from tests.support.site import until
from tests.support.websocket import connect_websocket

CHUNKED = "POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"


def exchange(cluster, request):
    """The answer, up to the server's close."""
    with socket.create_connection(("127.0.0.1", cluster.port), 30) as sock:
        sock.sendall(request.encode())
        return sock.makefile("rb").read().decode().lower()


def get(target="/", headers=""):
    return f"GET {target} HTTP/1.1\r\nHost: x\r\n{headers}\r\n"


def test_a_request_past_a_limit_is_refused_and_keep_alive_may_be_off(site):
    limits = "line=100", "fields=5", "field-size=50"
    flags = [f"--limit-request-{limit}" for limit in limits]
    cluster = site.run("asgi", *flags, "--max-body=10", "--keep-alive=0", workers=1)
    for request, status in [
        (get("/" + "x" * 86), 200),
        (get("/" + "x" * 87), 414),
        (get("/?" + "x" * 86), 414),
        (get(headers="A: b\r\n" * 4), 200),
        (get(headers="A: b\r\n" * 5), 431),
        (get(headers=f"A: {'b' * 45}\r\n"), 200),
        (get(headers=f"A: {'b' * 46}\r\n"), 431),
        (get(headers="Content-Length: 10\r\n") + "x" * 10, 200),
        (get(headers="Content-Length: 11\r\nExpect: 100-continue\r\n"), 413),
        (CHUNKED + "a\r\n0123456789\r\n0\r\n\r\n", 200),
        (CHUNKED + "a\r\n0123456789\r\n1\r\nx\r\n0\r\n\r\n", 413),
    ]:
        answer = exchange(cluster, request)
        assert answer.startswith(f"http/1.1 {status}"), request
        assert "connection: close" in answer
    assert "Traceback" not in cluster.log


def test_an_overloaded_event_loop_answers_503(site, background):
    cluster = site.run("asgi", "--limit-concurrency=2", "--max-queue-wait=0.5", workers=1)
    blocking = background(cluster.eval, "note('blocked') or wait_for_note('go')")
    until(lambda: site.notes("blocked"))
    with socket.create_connection(("127.0.0.1", cluster.port), 30) as sock:
        sock.sendall(get("/count").encode())
        time.sleep(1)  # the wait is the thing under test
        site.note("go")
        late = sock.makefile("rb").read()
    assert late.startswith(b"HTTP/1.1 503")
    assert b"retry-after: 1" in late
    blocking.result()
    until(lambda: cluster.workers()[0]["connections"] == 0)
    for _ in range(2):
        background(cluster.get, "/sleep?s=2")
    until(lambda: len(site.notes("sleeping")) == 2)
    assert cluster.request()[0] == 503


def test_uvicorn_honours_the_settings_of_headers_and_websockets(site):
    flags = "--no-server-header", "--no-date-header", "--ws-max-size=100"
    cluster = site.run("asgi", *flags, "--ws-per-message-deflate=false", workers=1)
    head = exchange(cluster, get(headers="Connection: close\r\n")).partition("\r\n\r\n")[0]
    assert "server:" not in head
    assert "date:" not in head
    with connect_websocket(f"ws://127.0.0.1:{cluster.port}/") as websocket:
        assert "Sec-WebSocket-Extensions" not in websocket.response.headers
        websocket.send("x" * 101)
        with pytest.raises(ConnectionClosed) as closed:
            websocket.recv(10)
    assert closed.value.rcvd.code == 1009
    with socket.create_connection(("127.0.0.1", cluster.port), 30) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nEndless: ")
        with pytest.raises(ConnectionError):
            sock.sendall(b"x" * 50_000_000)


BREAKING = """
    import asyncio, time

    def wsgi(environ, start_response):
        start_response("200 OK", [])
        yield b"begun"
        time.sleep(0.1)
        raise ValueError

    async def asgi(scope, receive, send):
        assert scope["type"] == "http"
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"begun", "more_body": True})
        await asyncio.sleep(0.1)
        raise ValueError
"""


def test_an_answer_that_breaks_off_is_an_error_and_does_not_look_whole(site, interface):
    site.write("breaking.py", BREAKING)
    cluster = site.run(f"breaking:{interface}", workers=1)
    answer = exchange(cluster, get(headers="Connection: close\r\n"))
    assert answer.endswith("begun\r\n")
    until(lambda: [(w["requests"], w["errors"]) for w in cluster.workers()] == [(1, 1)])


def test_a_uvicorn_without_a_name_that_we_need_is_refused(monkeypatch):
    engine_for("asgi", Settings())
    monkeypatch.delattr(HttpToolsProtocol, "send_400_response")
    with pytest.raises(ConfigError, match=r"cannot run on uvicorn [\d.]+: .* no send_400_response"):
        engine_for("asgi", Settings())
