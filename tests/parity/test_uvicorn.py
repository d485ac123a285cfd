"""Each option of uvicorn does here what it does there. Logs and TLS have their own tests."""

import json
import re
import signal
import socket
import stat
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.parity.test_options import LOOP, MIRROR, ask, close_code, is_closed_within
from tests.support.site import COMMAND, UnixConnection, until
from tests.support.websocket import connect_websocket

H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
FORWARDED = {"X-Forwarded-For": "10.0.0.5, 10.0.0.6", "X-Forwarded-Proto": "https"}


def head_of(server):
    with server.connect() as connection:
        connection.request("GET", "/")
        headers = connection.getresponse().getheaders()
    return [(name, "" if name == "date" else value) for name, value in headers]


def test_defaults(parity):
    parity.write("app.py", MIRROR)

    def observe(server):
        return {
            "marks": ask(server, f"os.path.basename(sys.argv[0]), os.environ['STARTED'], {LOOP}"),
            "workers": len({ask(server, "os.getpid()") for _ in range(20)}),
            "/reload": ask(server, "r['path']", "/reload"),
            "client": ask(server, "r['client'], r['scheme']", **FORWARDED),
            "head": head_of(server),
            "started": "INFO:     Application startup complete.\n" in server.log,
        }

    seen = parity.compare("uvicorn app:asgi", observe, env={"PORT": "1"})
    assert (seen["marks"], seen["workers"]) == (["uvicorn", "yes", "uvloop"], 1)


@pytest.mark.new_peers
def test_protocols_and_headers(parity):
    parity.write("src/app.py", MIRROR + "\n    def make(): return asgi")
    parity.write("src/loops.py", "import asyncio\nclass Own(asyncio.SelectorEventLoop): pass")
    parity.write(".env", "PORT=5432\nCOLOUR='dark red'\n")

    def observe(server):
        with server.connect() as connection:
            connection.get()
            is_closed = is_closed_within(connection, 20)
        with socket.create_connection(("127.0.0.1", server.port), 30) as sock:
            sock.sendall(b"GET / HTTP/1.1\r\nEndless: " + b"x" * 3000)
            endless = sock.recv(12)
        with connect_websocket(f"ws://127.0.0.1:{server.port}/") as websocket:
            websocket.send("'wsproto' in sys.modules")
            library = websocket.recv(30), "Sec-WebSocket-Extensions" in websocket.response.headers
        return {
            "process": ask(server, f"os.environ['COLOUR'], os.environ.get('STARTED'), {LOOP}"),
            "client": ask(server, "r['client'][0], r['scheme'], r['path']", **FORWARDED),
            "listener": ask(server, "listener()[0]"),
            "head": head_of(server),
            "others": (is_closed, endless, library),
        }

    seen = parity.compare(
        "uvicorn app:make --factory --app-dir src --host 127.0.0.1 --port {port} --env-file .env "
        "--http h11 --h11-max-incomplete-event-size 2000 --loop loops:Own --lifespan off "
        "--ws wsproto --ws-per-message-deflate false --interface asgi3 --backlog 77 "
        "--header server:shop --header 'X-A:b, c' --no-date-header --root-path /shop "
        "--proxy-headers --forwarded-allow-ips * --timeout-keep-alive 1",
        observe,
    )
    assert seen["process"] == ["dark red", None, "loops"]
    assert seen["client"] == ["10.0.0.5", "https", "/shop/"]
    assert seen["others"][:2] == (True, b"HTTP/1.1 400")


def test_a_factory_that_sets_a_loop_policy_keeps_its_loop(parity):
    factory = """
    def make():
        import asyncio, uvloop
        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
        asgi.loop = asyncio.get_running_loop()
        return asgi
    """
    parity.write("app.py", MIRROR + factory)
    line = "uvicorn app:make --factory"
    assert parity.compare(line, lambda server: ask(server, "asgi.loop.is_running()")) is True


@pytest.mark.new_peers
def test_limits_and_context(parity):
    parity.write(
        "app.py",
        MIRROR + "\n    import contextvars; V = contextvars.ContextVar('v'); V.set('imported')",
    )

    def observe(server):
        with server.connect() as connection:
            connection.get()
            time.sleep(1.1)  # the connection's age is the thing under test
            connection.request("GET", "/")
            aged = connection.getresponse().getheader("Connection")
        with connect_websocket(f"ws://127.0.0.1:{server.port}/") as websocket:
            websocket.protocol.send_frame = lambda frame: None  # so it answers no ping
            silent = websocket.protocol, until(lambda: websocket.protocol.close_rcvd)
        return {
            "seen": ask(server, "V.get(None), r['client'][0], r['scheme']", **FORWARDED),
            "head": head_of(server),
            "closes": (aged, close_code(server, "1" * 200), silent[1].code),
        }

    seen = parity.compare(
        "uvicorn app:asgi --reset-contextvars --no-proxy-headers --no-server-header "
        "--limit-connection-max-age 1 --ws-max-size 100 --ws-max-queue 2 "
        "--ws-ping-interval 0.2 --ws-ping-timeout 0.2 --no-access-log",
        observe,
    )
    assert seen["seen"] == [None, "127.0.0.1", "http"]
    assert seen["closes"] == ("close", 1009, 1011)


def test_a_unix_socket_and_no_websockets(parity):
    parity.write("app.py", MIRROR)

    def observe(server):
        path = server.site.path / "s"
        until(path.is_socket)

        def seen():
            with suppress(ConnectionError), UnixConnection(path) as connection:
                upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
                kind = connection.exchange("/", None, upgrade)[0]
                return kind, connection.get("/", b"r['client'], r['scheme']", FORWARDED)["result"]

        return until(seen), stat.S_IMODE(path.stat().st_mode)

    seen = parity.compare("uvicorn app:asgi --uds s --ws none", observe, wait=False)
    assert seen == ((200, [None, "http"]), 0o666)


@pytest.mark.parametrize(
    "parser", ["auto", "h11", pytest.param("zttp", marks=pytest.mark.thorough)]
)
def test_a_declined_upgrade_keeps_its_body_and_a_reload_loses_nothing(site, parser):
    """uvicorn itself drops such a body on httptools, so there is nothing to compare with."""
    site.write("app.py", MIRROR)
    line = f"uvicorn app:asgi --port 0 --http {parser}"
    cluster = site.launch(COMMAND, *line.split())
    expression = b"dict(r['headers'])[b'upgrade'].decode() + '%b'[:1]" % (b"x" * 200_000)
    with cluster.connect() as connection:
        for body in expression, iter([expression[:9], expression[9:]]):
            assert connection.get("/", body, H2C) == {"result": "h2cx"}
        assert connection.get("/", None, H2C) == {"result": None}
        old = connection.eval("os.getpid()")
        cluster.reload()
        can_move = parser != "zttp"
        assert (connection.eval("os.getpid()") != old) == can_move
        assert bool(connection.sock) == can_move  # or else the answer has announced the close


@pytest.mark.thorough
def test_workers_recycling_concurrency_and_the_stop(parity):
    parity.write("app.py", MIRROR)

    def observe(server):
        def pid():
            with suppress(OSError):  # uvicorn may cut one as it recycles a worker
                return ask(server, "os.getpid()")

        pids = set()
        until(lambda: pids.add(pid()) or len(pids - {None, 503}) > 2, 60)
        return True

    flags = "--workers 2 --limit-max-requests 2 --limit-max-requests-jitter 1"
    assert parity.compare(f"uvicorn app:asgi {flags}", observe)

    def stop(server):
        ask(server, "1")
        server.signal(signal.SIGTERM)
        time.sleep(0.5)  # within the delay
        late = ask(server, "1")
        url = f"ws://127.0.0.1:{server.port}/"
        with connect_websocket(url), connect_websocket(url), connect_websocket(url):
            crowded = ask(server, "1")
        server.wait(20)
        return late, crowded

    flags = "--timeout-lame-duck 3 --timeout-graceful-shutdown 1 --limit-concurrency 3"
    assert parity.compare(f"uvicorn app:asgi {flags}", stop) == (1, 503)


@pytest.mark.thorough
def test_reloading_on_changes(parity):
    parity.write("src/app.py", MIRROR + "\n    TEXT = open('src/page.txt').read()")
    parity.write("src/page.txt", "old")

    def observe(server):
        first = ask(server, "os.getpid()")
        time.sleep(1)  # for the watcher to begin
        server.site.write("src/skipped.py", "")
        server.site.write("outside.py", "")
        time.sleep(2)  # in which nothing may happen
        stayed = ask(server, "os.getpid()") == first
        server.site.write("src/page.txt", "new")
        return stayed, until(lambda: ask(server, "TEXT") == "new")

    seen = parity.compare(
        "uvicorn src.app:asgi --reload --reload-dir src --reload-include *.txt "
        "--reload-exclude skipped.py --reload-delay 0.1",
        observe,
    )
    assert seen == (True, True)


@pytest.mark.thorough
def test_an_inherited_socket_and_a_wsgi_app(parity):
    seen = []
    parity.write("app.py", MIRROR)
    heads = [Path(COMMAND).with_name("uvicorn")], [COMMAND, "uvicorn"]
    for site, head in zip(parity.sites, heads, strict=True):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.bind(str(site.path / "s"))
            sock.listen()
            server = site.spawn(*head, "app:app", "--fd", "0", "--interface", "wsgi", stdin=sock)
        with UnixConnection(site.path / "s") as connection:
            answer = connection.get("/a?b", b"r['PATH_INFO']")
        server.wait_for_log("POST")
        seen.append((answer, [line for line in server.log.splitlines() if "POST" in line]))
    assert seen[0] == seen[1] == ({"result": "/a"}, ['INFO:      - "POST /a?b HTTP/1.1" 200 OK'])


@pytest.mark.new_peers
def test_http2(parity):
    parity.write("app.py", MIRROR)

    def observe(server):
        expression = "{k: str(v) for k, v in r.items() if k not in ('client', 'server', 'headers')}"
        words = "curl", "--noproxy", "*", "--http2-prior-knowledge", "-d", expression
        answer = server.site.execute(*words, f"127.0.0.1:{server.port}/a%20b?c").stdout
        server.wait_for_log("POST")
        return json.loads(answer)["result"], re.findall('"POST.*', server.log)

    scope, lines = parity.compare("uvicorn app:asgi --http zttp --http2 --root-path /r", observe)
    assert (scope["path"], lines) == ("/r/a b", ['"POST /r/a%20b?c HTTP/2" 200 OK'])
