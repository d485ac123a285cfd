"""The same bytes go to gunicorn's threaded worker and to ours, and the results must be alike."""

import json
import re
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path

import httptools
import pytest

from tests.engines.wsgi import mirror
from tests.engines.wsgi.raw import Answers, chunked, post, request
from tests.support.site import Site, free_port, until

PEER = Path(sys.prefix, "peer")  # a current gunicorn, where the installed one is the lowest
# These name the process or the socket, or are what the worker class happens to be.
UNLIKE = {"REMOTE_PORT", "SERVER_SOFTWARE", "wsgi.multithread", "wsgi.multiprocess"}
SENTINEL = request("/sized", "Connection: close")  # is answered only if the connection is kept

SERVED = {
    "plain": request("/a/b?c=d&e=%20"),
    "escapes": request("/a%20b%2Fc%C3%A9%ff%zz%?x=%3F?"),
    "empty query": request("/a?"),
    "fragment": request("/a?b#c?d"),
    "two slashes": request("//a/b?c"),
    "two slashes and a fragment": request("//a/b#c"),
    "whole URL": request("http://other.example:81/a%20b?c"),
    "whole URL with no path": request("http://other.example"),
    "asterisk": request("*", method="OPTIONS"),
    "unusual method": request(method="PROPFIND"),
    "no host": b"GET / HTTP/1.1\r\n\r\n",
    "HTTP/1.0": request(version="1.0"),
    "HTTP/1.0 kept": request("/sized", "Connection: Keep-Alive", version="1.0"),
    "HTTP/1.0 with no length": request("/chunks", "Connection: keep-alive", version="1.0"),
    "HTTP/1.0 file": request("/file", version="1.0"),
    "HTTP/1.0 hints": request("/hints", version="1.0"),
    "close": request("/", "Connection: close"),
    "h2c offer": request("/", "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c"),
    "upgrade not asked for": request("/", "Upgrade: websocket"),
    "empty upgrade": request("/", "Connection: upgrade", "Upgrade:"),
    "repeated fields": request("/", "Cookie: a=1", "X: 1", "cookie: b=2", "X:", "X: 3"),
    "odd values": request("/", "A:  \t spaced \t out \t", "B:", "C: \xe9\xff", "D.!~: x"),
    "underscores": request("/", "X-Id: real", "X_Id: false", "Content_Length: 5", "Remote_User: x"),
    "script name": request("/shop/a%20b", "SCRIPT_NAME: /shop", "path_info: /other"),
    "escaped script name": request("/my%20shop/a", "script_name: /my%20shop"),
    "script name with a dash": request("/shop/a", "Script-Name: /shop"),
    "forwarded proto": request("/", "X-Forwarded-Proto: https"),
    "forwarded ssl": request("/", "X-Forwarded-Ssl: on"),
    "forwarded protocol": request("/", "X-Forwarded-Protocol: ssl", "X-Forwarded-Proto: https"),
    "forwarded as plain": request("/", "X-Forwarded-Ssl: off"),
    "body": post(b"one\ntwo three\nfour\r\n\x00\xff", "Content-Type: text/plain"),
    "empty body": post(b""),
    "body of a GET": request(body=b"odd"),
    "body on disk": post(b"line\n" * 3 + b"x" * 3_000_000),
    "unread body": post(b"x" * 1000, target="/sized"),
    "line break after a body": post(b"body") + b"\r\n",
    "chunked": chunked(b"4\r\none\n\r\nA;x=y\r\n0123456789\r\n0\r\n\r\n"),
    "chunked and empty": chunked(b"0\r\n\r\n"),
    "trailers": chunked(b"1\r\na\r\n0\r\nChecksum: 1\r\n\r\n"),
    "expect": post(b"body", "Expect: 100-Continue"),
    "expect twice": post(b"body", "Expect: 100-continue", "Expect: 100-continue"),
    "expect in HTTP/1.0": request("/", "Expect: 100-continue", version="1.0", body=b"body"),
    "pipelined": post(b"first") + request("/chunks") + chunked(b"1\r\nc\r\n0\r\n\r\n") + request(),
    "closed once each": request("/closing") * 2 + request("/closed"),
    "longest line": request("/" + "a" * 4080),
    "most fields": request("/", *(f"X-{number}: 1" for number in range(99))),
    "longest field": request("/", "X: " + "a" * 8185),
}
REFUSED = {
    "line too long": request("/" + "a" * 4081),
    "too many fields": request("/", *(f"X-{number}: 1" for number in range(100))),
    "field too long": request("/", "X: " + "a" * 8186),
    "nonsense": b"what is this\r\n\r\n",
    "TLS hello": b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03\r\n\r\n",
    "HTTP/2": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    "lower-case method": request(method="get"),
    "relative target": request("a/b"),
    "bad URL": request("http://[/"),
    "unescaped target": request("/\xe9"),
    "bare line feeds": b"GET / HTTP/1.1\nHost: x\n\n",
    "space in a name": request("/", "Content-Length : 0"),
    "folded field": request("/", "A: b", " c"),
    "null in a value": request("/", "A: \0"),
    "two hosts": request("/", "Host: other"),
    "two lengths": post(b"body", "Content-Length: 4"),
    "signed length": request("/", "Content-Length: +0"),
    "negative length": request("/", "Content-Length: -1"),
    "length and chunks": chunked(b"0\r\n\r\n", "Content-Length: 5"),
    "chunked twice": chunked(b"0\r\n\r\n", "Transfer-Encoding: chunked"),
    "chunked in HTTP/1.0": request("/", "Transfer-Encoding: chunked", version="1.0"),
    "unknown coding": request("/", "Transfer-Encoding: magic"),
    "not chunked last": request("/", "Transfer-Encoding: gzip"),
    "bad chunk size": chunked(b"0x1\r\na\r\n0\r\n\r\n"),
    "chunk too long": chunked(b"1\r\nab\r\n0\r\n\r\n"),
    "length in a trailer": chunked(b"0\r\nContent-Length: 1\r\n\r\n"),
    "other expectation": request("/", "Expect: miracles"),
    "bad head and bad chunk": chunked(b"1\r\nab\r\n0\r\n\r\n", "Expect: miracles"),
    "schemes disagree": request("/", "X-Forwarded-Proto: http", "X-Forwarded-Ssl: on"),
    "outside the script name": request("/a", "SCRIPT_NAME: /shop"),
}


@pytest.fixture(scope="module")
def servers():
    """The TCP and unix addresses of gunicorn, then ours."""
    with Site() as site:
        shutil.copy(mirror.__file__, site.path)
        port, paths = free_port(), [str(site.path / name) for name in ("theirs", "ours")]
        binds = "-b", f"127.0.0.1:{port}", "-b", f"unix:{paths[0]}"
        gunicorn = Path(sys.executable).with_name("gunicorn")
        env = {"HOME": str(site.base), "PYTHONPATH": str(PEER)}
        site.spawn(gunicorn, "mirror:app", "-k", "gthread", *binds, env=env)
        cluster = site.run("mirror:app", "-b", f"unix:{paths[1]}", workers=1)
        until(Path(paths[0]).exists)
        yield {"tcp": [("127.0.0.1", port), ("127.0.0.1", cluster.port)], "unix": paths}


def connect(address):
    sock = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    sock.settimeout(30)
    sock.connect(address)
    return sock


def outcome(address, data):
    with connect(address) as sock:
        with suppress(BrokenPipeError):
            sock.sendall(data + SENTINEL)
        return [comparable(answer, address) for answer in Answers(sock).all()]


def comparable(answer, address):
    if answer.status >= 400 and answer.body != b"our own page":
        return answer.status, answer.header("connection")  # the wording is each server's own
    body = bytes(answer.body)
    if answer.header("content-type") == "application/json":
        body = {key: value for key, value in json.loads(body).items() if key not in UNLIKE}
        for key in "SERVER_NAME", "SERVER_PORT":
            if body[key] == (address if isinstance(address, str) else str(address[1])):
                body[key] = "where it listens"
    headers = [(name, "now" if value.endswith("GMT") else value) for name, value in answer.headers]
    return answer.version, answer.status, headers, body, answer.is_whole


@pytest.mark.parametrize("name", SERVED)
def test_a_request_is_served_alike(servers, name):
    theirs, ours = (outcome(address, SERVED[name]) for address in servers["tcp"])
    assert ours == theirs
    assert ours[-1][1] == 200


@pytest.mark.parametrize("name", REFUSED)
def test_a_request_is_refused_alike(servers, name):
    theirs, ours = (outcome(address, REFUSED[name]) for address in servers["tcp"])
    assert ours == theirs
    assert [connection for _, connection in ours] == ["close"]


@pytest.mark.parametrize("way", mirror.WAYS)
def test_an_answer_is_written_alike(servers, way):
    if way == "not-modified" and httptools.__version__ == "0.6.1":
        pytest.skip("this test's own client would wait for the body of a 304")
    theirs, ours = (outcome(address, request(f"/{way}")) for address in servers["tcp"])
    assert ours == theirs != []
    assert "stolen" not in str(ours)


@pytest.mark.parametrize("data", [b"\x16\x03\x01\x02\x00\x01", b"GET / HTTP/1.1\r\n\r\xd4"])
def test_nonsense_is_refused_before_its_line_ends(servers, data):
    for address in servers["tcp"]:
        with connect(address) as sock:
            sock.sendall(data)
            assert Answers(sock).next().status == 400


def test_a_body_that_raises_is_closed_alike(servers):
    for address in servers["tcp"]:
        outcome(address, request("/closed"))
        assert [whole for *_, whole in outcome(address, request("/closing?fail"))] == [False]
        assert outcome(address, request("/closed"))[0][3] == b"1"


@pytest.mark.parametrize("way", ["chunks", "sized", "file", "file-part", "written", "no-content"])
def test_head_is_answered_alike(servers, way):
    def raw_answers(address):
        with connect(address) as sock, sock.makefile("rb") as stream:
            sock.sendall(request(f"/{way}", method="HEAD") + SENTINEL)
            return re.sub(rb"Date: .*GMT", b"", stream.read())

    theirs, ours = map(raw_answers, servers["tcp"])
    assert ours == theirs
    assert ours.count(b"HTTP/1.1 2") == 2


def test_a_client_that_waits_for_100_continue_gets_it(servers):
    for address in servers["tcp"]:
        with connect(address) as sock:
            answers = Answers(sock)
            sock.sendall(post(b"body", "Expect: 100-continue").removesuffix(b"body"))
            assert answers.next().status == 100
            sock.sendall(b"body")
            assert json.loads(answers.next().body)["read"][0] == "body"


@pytest.mark.parametrize(
    "data",
    [
        request(),
        request("/", "X-Forwarded-Proto: https"),
        request("/shop/a", "SCRIPT_NAME: /shop"),
        b"GET / HTTP/1.1\r\nHost: example.com:81\r\n\r\n",
        b"GET / HTTP/1.0\r\n\r\n",
        request("/file-large"),
    ],
    ids=["host", "https", "script name", "port", "no host", "file"],
)
def test_a_unix_socket_is_served_alike(servers, data):
    theirs, ours = (outcome(address, data) for address in servers["unix"])
    assert ours == theirs != []
