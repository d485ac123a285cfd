"""What apps and their libraries may count on, beyond what the differential test shows."""

import contextvars
import decimal
import gzip
import json
import os
import socket
import tempfile
import time
from contextlib import ExitStack

import flask
import flask_sock
import pytest
from websockets.exceptions import ConnectionClosed

from rollcluster.engines.wsgi.context import thread_context
from tests.engines.wsgi import mirror
from tests.engines.wsgi.raw import post, request
from tests.support.site import until
from tests.support.tls import make_certificate
from tests.support.websocket import connect_websocket


def environ_of(served, data):
    return json.loads(served.send(data).next().body)


@pytest.mark.parametrize("secure", [False, True])
def test_a_websocket_may_stay_quiet_past_every_timeout(serve, limits, tmp_path, caplog, secure):
    app = flask.Flask(__name__)

    @flask_sock.Sock(app).route("/")
    def echo(websocket):
        while True:
            websocket.send(websocket.receive())

    limits(STALL_LIMIT=0.1)
    trust = make_certificate(tmp_path) if secure else None
    files = {"certfile": str(tmp_path / "cert.pem"), "keyfile": str(tmp_path / "key.pem")}
    served = serve(app, timeout=0.1, keep_alive=0.1, **files if secure else {})
    url = f"{'wss' if secure else 'ws'}://127.0.0.1:{served.address[1]}/"
    with connect_websocket(url, ssl=trust) as websocket:
        time.sleep(0.5)  # the silence is the thing under test
        assert not served.engine.stalls(time.monotonic())
        websocket.send("x" * 500_000)
        assert websocket.recv(10) == "x" * 500_000
    until(lambda: served.engine.activity.requests == 1)
    assert served.engine.activity.errors == 0
    assert "exception" not in caplog.text


def test_a_drain_closes_a_websocket_with_1012(serve):
    app = flask.Flask(__name__)
    flask_sock.Sock(app).route("/")(lambda websocket: websocket.receive())
    served = serve(app, graceful_timeout=0.2)
    with connect_websocket(f"ws://127.0.0.1:{served.address[1]}/") as websocket:
        served.engine.announce_drain()
        with pytest.raises(ConnectionClosed) as closed:
            websocket.recv(10)
    assert closed.value.rcvd.code == 1012


def test_kept_connections_leave_the_app_descriptors_that_select_can_take(site):
    limit = "resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))"
    site.deploy(1, f"import resource; {limit}")
    cluster = site.run("wsgi", workers=1)
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(cluster.connect()).get()
        assert cluster.eval("os.dup(0)") < 200


def test_worker_tmp_dir_serves_where_no_usual_directory_can_be_written(
    serve, monkeypatch, tmp_path
):
    def app(environ, start_response):
        start_response("200 OK", [])
        return [os.readlink(f"/proc/self/fd/{environ['wsgi.input'].fileno()}").encode()]

    def directory_used():
        served = serve(app, worker_tmp_dir=str(tmp_path))
        return os.path.dirname(served.send(post(bytes(2_000_000))).next().body.decode())

    assert directory_used() == tempfile.gettempdir()
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: ["/proc"])
    assert directory_used() == str(tmp_path)


def test_an_answer_that_breaks_off_is_an_error_and_cannot_pass_for_whole(serve, logged):
    def short(environ, start_response):
        start_response("200 OK", [("Content-Length", "10")])
        return [b"half"]

    served = serve(mirror.app)
    assert not served.ask("/replaced-too-late?secret").is_whole
    logged("the app raised an exception for GET /replaced-too-late\n")
    until(lambda: served.engine.activity.errors == 1)
    assert not serve(short).ask().is_whole


def test_a_file_wrapper_sends_what_read_would_give(serve, tmp_path):
    def app(environ, start_response):
        name = environ["PATH_INFO"].strip("/")
        file = (gzip.open if name == "packed" else open)(tmp_path / name, "rb")
        file.read(3)  # which buffers far more
        start_response("200 OK", [])
        return environ["wsgi.file_wrapper"](file)

    (tmp_path / "plain").write_bytes(mirror.CONTENT)
    (tmp_path / "packed").write_bytes(gzip.compress(mirror.CONTENT))
    served = serve(app)
    assert served.ask("/plain").body == served.ask("/packed").body == mirror.CONTENT[3:]


def test_the_apps_socket_timeouts_make_no_thread_wait(serve):
    def app(environ, start_response):
        environ["gunicorn.socket"].settimeout(60)
        return mirror.app(environ, start_response)

    served = serve(app)
    socket.setdefaulttimeout(60)
    try:
        stalled = [served.send(post(b"body")[:-1]), served.send(request())]
        stalled[1].next()
        stalled[1].sock.sendall(post(b"body")[:-1])
        served.send(request("/file-large"))
        served.send(request("/large"))
        assert served.ask().status == 200
    finally:
        socket.setdefaulttimeout(None)


def test_only_a_trusted_proxy_sets_the_script_name_and_the_scheme(serve):
    served = serve(mirror.app, forwarded_allow_ips=("10.0.0.1",), root_path="/root")
    environ = environ_of(served, request("/shop/a", "SCRIPT_NAME: /shop", "X-Forwarded-Ssl: on"))
    assert (environ["SCRIPT_NAME"], environ["PATH_INFO"]) == ("/root", "/shop/a")
    assert environ["wsgi.url_scheme"] == "http"
    assert "HTTP_SCRIPT_NAME" not in environ


def test_the_script_name_variable_works_as_under_gunicorn(serve, monkeypatch):
    monkeypatch.setenv("SCRIPT_NAME", "/shop")
    served = serve(mirror.app)
    environ = environ_of(served, request("/shop/a"))
    assert (environ["SCRIPT_NAME"], environ["PATH_INFO"]) == ("/shop", "/a")
    assert served.ask("/a").status == 500


def test_the_settings_of_headers_and_keep_alive(serve):
    served = serve(mirror.app, server_header=False, date_header=False, keep_alive=0)
    client = served.send(request("/sized") * 2)
    (answer,) = client.all()
    assert [name for name, _ in answer.headers] == ["Connection", "Content-Type", "content-length"]
    assert answer.header("connection") == "close"
    assert served.ask("/hop-by-hop").header("server") == "mine"


def test_the_settings_of_limits(serve):
    def statuses(**settings):
        served = serve(mirror.app, **settings)
        sizes = [request("/" + "a" * 9000), request("/", "X: " + "a" * 9000)]
        return [served.send(data).next().status for data in [*sizes, request("/", *["X: 1"] * 150)]]

    names = "limit_request_line", "limit_request_field_size", "limit_request_fields"
    assert statuses() == [414, 431, 431]
    assert statuses(**dict.fromkeys(names, 0)) == [200, 200, 200]
    assert statuses(**dict.fromkeys(names, 10_000)) == [200, 200, 200]
    assert statuses(**dict(zip(names, (10_000, 100, 200), strict=True))) == [200, 431, 200]


def test_threads_get_the_imports_values_but_share_no_object():
    tenant, session = contextvars.ContextVar("tenant"), contextvars.ContextVar("session")

    def import_app():
        tenant.set(("shop", 1))
        session.set([])
        decimal.setcontext(decimal.Context(rounding=decimal.ROUND_HALF_UP))
        return thread_context(), thread_context()

    one, other = contextvars.Context().run(import_app)
    assert one[tenant] == ("shop", 1)
    assert session not in one
    assert one.run(decimal.getcontext).rounding == decimal.ROUND_HALF_UP
    assert one.run(decimal.getcontext) is not other.run(decimal.getcontext)
