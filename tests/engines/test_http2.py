"""HTTP/2, with another library's client, and with curl, h2load and a browser."""

import json
import re
import socket
import time
from collections import Counter
from contextlib import suppress

import h2.config
import h2.connection
import httpx2
import psutil
import pytest
from h2 import events

from tests.support.browser import chromium
from tests.support.site import until
from tests.support.tls import key_fingerprint, make_certificate

TARGET = [(":path", "/"), (":scheme", "http"), (":authority", "shop")]
BURSTS = """() => {
    const post = () => fetch('/once?' + sent++, {method: 'POST', body: 'x'}).then(r => r.text())
    Object.assign(window, {sent: 0, goesOn: true})
    window.bursts = (async () => {
        while (goesOn) await Promise.allSettled(Array.from({length: 50}, post))
    })()
}"""
APP = """
    import asyncio, json, os, time
    from notes import note, noted

    def chunks(path, query, facts):
        if path == "/raises":
            raise ValueError
        if path == "/once":
            note("ran", query)
        if path == "/page":
            images = "".join(f'<script src="/script?{n}"></script>' for n in range(100))
            return "text/html", [f"<script>n = 0</script>{images}".encode()]
        if path == "/script":
            return "text/javascript", [b"n += 1"]
        if path == "/endless":
            return "text/plain", (note("chunks") or b"x" * 65536 for _ in range(100_000))
        if path == "/breaks":
            return "text/plain", (b"x" * (1 // n) for n in (1, 1, 0))
        return "text/plain", [json.dumps({**facts, "pid": os.getpid()}).encode()]

    def wsgi(environ, start_response):
        path, query = environ["PATH_INFO"], environ["QUERY_STRING"]
        if path == "/wait":
            note("waiting")
            while not noted(query):
                time.sleep(0.01)
        time.sleep(0.02 * (path == "/script"))
        kind, body = chunks(path, query, {
            "version": environ["SERVER_PROTOCOL"][5], "scheme": environ["wsgi.url_scheme"],
            "client": environ["REMOTE_ADDR"], "host": environ["HTTP_HOST"],
            "cookie": environ.get("HTTP_COOKIE"), "size": len(environ["wsgi.input"].read()),
        })
        start_response("200 OK", [("Content-Type", kind)])
        return body

    async def asgi(scope, receive, send):
        if scope["type"] == "websocket":
            return await send({"type": "websocket.accept"}) or await receive() and await receive()
        assert scope["type"] == "http"
        path, query, size = scope["path"], scope["query_string"].decode(), 0
        if path == "/wait":
            note("waiting")
            while not noted(query):
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.5 * (path == "/script"))
        while path != "/unread":
            size += len((event := await receive()).get("body", b""))
            if not event.get("more_body"):
                break
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        kind, body = chunks(path, query, {
            "version": scope["http_version"][0], "scheme": scope["scheme"],
            "client": scope["client"][0], "host": headers["host"],
            "cookie": headers.get("cookie"), "size": size,
        })
        headers = [(b"Content-Type", kind.encode()), (b"connection", b"keep-alive")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for chunk in body:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(0)
        await send({"type": "http.response.body"})
"""


class Client:
    """It goes on after a GOAWAY, which h2 by itself would not."""

    def __init__(self, port):
        self.sock = socket.create_connection(("127.0.0.1", port), 30)
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="utf-8"))
        self.h2.initiate_connection()
        self.h2.state_machine.process_input = lambda _: []
        self.h2.clear_outbound_data_buffer = lambda: None
        self.statuses, self.bodies, self.ended, self.goaways = {}, {}, {}, []
        self.resets = []
        self.is_closed = False
        self.takes_data = True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sock.close()

    def ask(self, path="/", body=None, headers=(), method=None):
        stream = self.h2.get_next_available_stream_id()
        method = method or ("GET" if body is None else "POST")
        head = [(":method", method), (":path", path), (":scheme", "http"), (":authority", "shop")]
        self.h2.send_headers(stream, [*head, *headers], end_stream=body is None)
        self.bodies[stream] = b""
        while body and stream not in self.ended:
            if size := min(self.h2.local_flow_control_window(stream), 16384):
                self.h2.send_data(stream, body[:size], end_stream=len(body) <= size)
                body = body[size:]
            else:
                self.pump()
        self.sock.sendall(self.h2.data_to_send())
        return stream

    def pump(self):
        with suppress(ConnectionError):  # the server has closed, which reading will show
            self.sock.sendall(self.h2.data_to_send())
        data = b""
        with suppress(ConnectionResetError):
            data = self.sock.recv(65536)
        self.is_closed = not data
        for event in self.h2.receive_data(data):
            match event:
                case events.ResponseReceived():
                    self.statuses[event.stream_id] = int(event.headers[0][1])
                case events.DataReceived():
                    self.bodies[event.stream_id] += event.data
                    if self.takes_data:
                        self.h2.acknowledge_received_data(len(event.data), event.stream_id)
                case events.StreamEnded():
                    self.ended[event.stream_id] = "whole"
                case events.StreamReset():
                    self.resets.append(event.stream_id)
                    self.ended.setdefault(event.stream_id, event.error_code.name)
                case events.ConnectionTerminated():
                    self.goaways.append((event.error_code.name, event.last_stream_id))

    def wait(self, condition):
        while not condition():
            assert not self.is_closed
            self.pump()

    def outcome(self, stream):
        self.wait(lambda: stream in self.ended)
        return self.statuses[stream] if self.ended[stream] == "whole" else self.ended[stream]

    def facts(self, *arguments, **options):
        stream = self.ask(*arguments, **options)
        assert self.outcome(stream) == 200
        return json.loads(self.bodies[stream])


@pytest.fixture
def start(site, interface):
    def start(*flags, threads=4, **options):
        site.deploy()
        site.write("shop.py", APP)
        flags += (f"--threads={threads}",) * (interface == "wsgi")
        return site.run(f"shop:{interface}", "--http2", *flags, **{"workers": 1} | options)

    return start


def test_a_stream_is_treated_as_any_request(site, start):
    limits = "--max-body=1MB", "--limit-request-fields=9"
    cluster = start(*limits, "--access-log", "--token=a-long-token")
    assert cluster.get()["version"] == "1"
    with Client(cluster.port) as client:
        headers = [("cookie", "a=1"), ("cookie", "b=2"), ("x-forwarded-for", "10.0.0.5")]
        facts = client.facts("/", b"x" * 700_000, [*headers, ("x-forwarded-proto", "https")])
        assert list(facts.values())[:6] == ["2", "https", "10.0.0.5", "shop", "a=1; b=2", 700_000]
        assert client.facts("/", b"abc", [("content-length", "3")])["size"] == 3
        assert client.h2.remote_settings.enable_connect_protocol == 0
        for stream, outcome in [
            (client.ask("/", method="HEAD"), 200),
            (client.ask("/", b"x" * 1_100_000), 413),
            (client.ask("/", headers=[("a", "b")] * 10), 431),
            (client.ask("/", b"abc", [("content-length", "2")]), "PROTOCOL_ERROR"),
            (client.ask("/raises"), 500),
            (client.ask("/breaks"), "INTERNAL_ERROR"),
            (client.ask("/reload", headers=[("x-forwarded-for", "10.0.0.5")]), 403),
        ]:
            assert client.outcome(stream) == outcome

        waiting = [client.ask("/wait?go") for _ in range(3)]
        until(lambda: len(site.notes("waiting")) == 3)
        assert client.facts()["version"] == "2"
        assert "/wait" in site.cli("top", "--once").stdout
        site.note("go")
        assert [client.outcome(stream) for stream in waiting] == [200] * 3
    until(lambda: [(w["errors"], w["connections"]) for w in cluster.workers()] == [(2, 0)])
    cluster.wait_for_log("10.0.0.5 POST / 200")


def test_a_slow_reader_holds_the_app_back_and_limits_end_a_connection(site, start):
    cluster = start()
    worker = psutil.Process(cluster.pids()[0])
    before = worker.memory_info().rss
    with Client(cluster.port) as client:
        client.takes_data = False
        stream = client.ask("/endless")
        client.wait(lambda: len(client.bodies[stream]) == 65535)
        time.sleep(0.5)  # in which an app that was not held back would make thousands
        assert len(site.notes("chunks")) < 20
        client.h2.increment_flow_control_window(2**30)
        client.h2.increment_flow_control_window(2**30, stream)
        client.pump()
        time.sleep(0.5)  # the same, with only the socket to hold it back
        assert len(site.notes("chunks")) < 400
        assert worker.memory_info().rss < before + 30 * 2**20

    with Client(cluster.port) as client:
        client.ask("/", headers=[(f"a{n}", "~" * 5000) for n in range(14)])
        client.wait(lambda: client.is_closed)
    with Client(cluster.port) as client:
        for count in range(300):
            client.h2.send_headers(1 + 2 * count, [(":method", "POST"), *TARGET])
            client.h2.reset_stream(1 + 2 * count)
        client.wait(lambda: client.is_closed)
        assert [code for code, _ in client.goaways] == ["ENHANCE_YOUR_CALM"]
    load = site.execute("h2load", "-m50", "-n5000", f"http://127.0.0.1:{cluster.port}/once")
    assert f" {len(site.notes('ran'))} 2xx" in load.stdout  # the end of a long life cuts nothing
    assert cluster.get()["pid"] == worker.pid
    assert "Traceback" not in cluster.log


def test_an_upload_that_is_answered_early_is_reset_only_if_it_is_long(start):
    with Client(start("--max-body=1MB").port) as client:
        head = [(":method", "POST"), (":path", "/unread"), *TARGET[1:], ("content-length", "1")]
        client.h2.send_headers(1, head)
        client.h2.send_data(1, b"x")
        client.bodies[1] = b""
        assert client.outcome(1) == 200
        client.h2.end_stream(1)
        assert (client.facts()["version"], client.resets) == ("2", [])

        client.h2.send_headers(5, [*head[:-1], ("content-length", "9000000")])
        client.bodies[5] = b""
        assert client.outcome(5) == 413
        for _ in range(17):
            client.wait(lambda: client.h2.local_flow_control_window(5) >= 16384)
            client.h2.send_data(5, b"x" * 16384)
        client.wait(lambda: client.resets == [5])


def test_a_drain_sends_goaway_with_the_last_answer_or_else_after_a_wait(site, start):
    cluster = start()
    with Client(cluster.port) as busy, Client(cluster.port) as stuck:
        old, waiting = busy.facts()["pid"], stuck.ask("/wait?go")
        until(lambda: site.notes("waiting"))
        cluster.begin_reload()
        while not busy.goaways:
            assert busy.outcome(last := busy.ask("/once")) == 200
        assert busy.goaways == [("NO_ERROR", last)]
        assert busy.h2.remote_settings.max_concurrent_streams == 1

        stuck.wait(lambda: stuck.goaways)
        assert stuck.goaways == [("NO_ERROR", waiting)]
        stuck.h2.remote_settings.max_concurrent_streams = 2  # as if it had been on its way
        stuck.h2.remote_settings.acknowledge()
        assert stuck.outcome(stuck.ask("/once?late")) == "REFUSED_STREAM"
        site.note("go")
        assert stuck.outcome(waiting) == 200
        assert "late" not in site.notes("ran")
        stuck.wait(lambda: stuck.is_closed)
    until(lambda: old not in cluster.pids(state=None))


def test_httpx_loses_no_request_in_a_reload(start):
    cluster = start()
    with httpx2.Client(http1=False, http2=True, trust_env=False) as client:
        url, old = f"http://127.0.0.1:{cluster.port}/", cluster.pids()[0]
        cluster.begin_reload()
        while (answer := client.post(url, content=b"x")).json()["pid"] == old:
            pass
        assert (answer.http_version, answer.json()["size"]) == ("HTTP/2", 1)


@pytest.mark.parametrize("reloads", [2, pytest.param(20, marks=pytest.mark.thorough)])
def test_reloads_under_curl_lose_no_request_and_run_none_twice(site, start, reloads):
    make_certificate(site.path)
    cluster = start("--certfile=cert.pem", "--keyfile=key.pem", workers=2)
    options = "--cacert cert.pem --noproxy * --parallel --parallel-max 8 --no-progress-meter -d x"
    report = "-w", "%{stderr}%{http_version} %{http_code}\\n"
    answers, sent = Counter(), 0
    for _ in range(reloads):
        generation = cluster.begin_reload()
        while cluster.status()["generation"] < generation or len(cluster.workers(state=None)) > 2:
            url = f"https://127.0.0.1:{cluster.port}/once?[{sent}-{sent + 499}]"
            answers.update(site.execute("curl", *options.split(), *report, url).stderr.splitlines())
            sent += 500
    assert answers == {"2 200": sent}
    assert sorted(map(int, site.notes("ran"))) == list(range(sent))


def test_streams_count_towards_max_requests_and_none_is_lost(site, start):
    make_certificate(site.path)
    cluster = start("--certfile=cert.pem", "--keyfile=key.pem", "--max-requests=100")
    options = "--cacert cert.pem --noproxy * --parallel --parallel-max 8 --no-progress-meter -d x"
    url = f"https://127.0.0.1:{cluster.port}/once?[0-399]"
    answers = site.execute("curl", *options.split(), url).stdout
    served = Counter(re.findall(r'"pid": (\d+)', answers))
    assert sorted(map(int, site.notes("ran"))) == list(range(400))
    assert served.total() == 400
    assert len(served) > 1


def test_a_connection_takes_a_worker_only_just_past_max_requests(site, start):
    with Client(start("--max-requests=5").port) as client:
        while not client.goaways:
            assert client.outcome(client.ask("/once")) == 200
    assert 5 <= len(site.notes("ran")) <= 8


@pytest.mark.thorough
def test_reloads_under_h2load_answer_every_request_that_ran(site, start):
    cluster = start(workers=2)
    for _ in range(20):
        before = len(site.notes("ran"))
        load = site.spawn(
            "h2load", "-c4", "-m8", "-n10000000", f"http://127.0.0.1:{cluster.port}/once"
        )
        until(lambda: len(site.notes("ran")) > before + 100)  # noqa: B023
        cluster.reload()
        load.wait(60)  # it does not connect again after a GOAWAY
        (answered,) = re.findall(r"(\d+) 2xx, 0 3xx, 0 4xx, 0 5xx", load.log)
        assert len(site.notes("ran")) - before == int(answered), load.log


@pytest.mark.parametrize("reloads", [1, pytest.param(20, marks=pytest.mark.thorough)])
def test_a_browser_loses_no_request_in_reloads(site, start, interface, reloads):
    make_certificate(site.path)
    cluster = start("--certfile=cert.pem", "--keyfile=key.pem", threads=2)
    with chromium(f"--ignore-certificate-errors-spki-list={key_fingerprint(site.path)}") as browser:
        page, failures = browser.new_page(), []
        page.on("requestfailed", lambda request: failures.append((request.url, request.failure)))
        page.goto(f"https://127.0.0.1:{cluster.port}/page", wait_until="commit")
        page.evaluate(BURSTS)
        for _ in range(reloads):
            cluster.reload()
            until(lambda: len(cluster.workers(state=None)) == 1)
        page.wait_for_load_state()
        sent = page.evaluate("goesOn = false, bursts.then(() => sent)")
        assert (page.evaluate("n"), failures) == (100, [])
        assert sorted(map(int, site.notes("ran"))) == list(range(sent))
        protocols = "performance.getEntriesByType('resource').map(each => each.nextHopProtocol)"
        assert set(page.evaluate(protocols)) == {"h2"}
        if interface == "asgi":
            page.evaluate("fetch('/')")  # so that it has a connection of HTTP/2 to be tempted by
            opens = "new Promise((yes, no) => Object.assign(new WebSocket('/'), {onopen: () => yes(1), onerror: no}))"  # noqa: E501
            assert page.evaluate(opens) == 1
