"""gevent workers, and apps that patch by themselves. `test_engines` has the rest."""

import hashlib
import os
import socket
from contextlib import ExitStack

import psutil
import pytest
import socketio
from websockets.exceptions import ConnectionClosed

from tests.engines.wsgi.raw import Answers, post, request
from tests.support.site import is_alive, until
from tests.support.tls import make_certificate
from tests.support.traffic import Traffic
from tests.support.websocket import connect_websocket

WAITING = 300
SITE = """
    import hashlib, os, socket, threading, time
    import flask, flask_sock, gevent, rollcluster
    from notes import note

    WAS_PATCHED = socket.socket.__module__.startswith("gevent")
    app = flask.Flask(__name__)
    local, hub = threading.local(), gevent.get_hub()
    rollcluster.on_drain(lambda: note("drains", gevent.get_hub() is hub))

    @app.get("/")
    def facts():
        was_used, local.used = hasattr(local, "used"), True
        return f"{WAS_PATCHED} {was_used}"

    @app.post("/")
    def digest():
        return hashlib.sha1(flask.request.get_data()).hexdigest()

    @app.get("/file")
    def file():
        return flask.send_file("large")

    @app.get("/stream")
    def stream():
        with open("large", "rb") as file:
            yield from iter(lambda: file.read(50_000), b"")

    @flask_sock.Sock(app).route("/ws")
    def echo(websocket):
        while True:
            websocket.send(websocket.receive())
"""


@pytest.mark.parametrize("secure", [False, True])
def test_slow_clients_and_websockets_hold_up_nobody(site, secure):
    large = os.urandom(12_000_000)
    site.deploy()
    site.write("shop.py", SITE)
    (site.path / "large").write_bytes(large)
    trust = make_certificate(site.path) if secure else None
    flags = ["--certfile=cert.pem", "--keyfile=key.pem", "--preload", "--stream-uploads"] * secure
    cluster = site.run("shop:app", "-k", "gevent", "--health-path=/", *flags, workers=1)
    with ExitStack() as stack:

        def send(data):
            sock = socket.create_connection(("127.0.0.1", cluster.port), 30)
            sock = trust.wrap_socket(sock, server_hostname="localhost") if trust else sock
            stack.enter_context(sock).sendall(data)
            return Answers(sock)

        url = f"{'wss' if secure else 'ws'}://127.0.0.1:{cluster.port}/ws"
        websocket = stack.enter_context(connect_websocket(url, ssl=trust))
        readers = [send(request(path, "Connection: close")) for path in ("/file", "/stream")]
        uploader = send(post(large, "Connection: close")[:-1])

        def keeps_a_local():
            first, second = send(request() + request("/", "Connection: close")).all()
            assert first.body == b"True False"  # no other connection sees it
            return second.body == b"True True"

        for _ in range(2):
            until(keeps_a_local)  # it does not if the first was slow, and the second was passed on
        websocket.send("hello")
        assert websocket.recv(10) == "hello"

        (old,) = cluster.pids()
        cluster.reload()
        with pytest.raises(ConnectionClosed) as closed:
            websocket.recv(10)
        assert closed.value.rcvd.code == 1012
        uploader.sock.sendall(large[-1:])
        assert uploader.next().body.decode() == hashlib.sha1(large).hexdigest()
        assert [reader.next().body == large for reader in readers] == [True, True]
    until(lambda: not is_alive(old), timeout=10)
    assert site.notes("drains") == ["True"]
    assert "Traceback" not in cluster.log
    assert "Warning" not in cluster.log


def test_many_wait_at_once_on_few_descriptors_and_a_reload_loses_none(site):
    site.deploy(
        1,
        """
        import gevent

        hub, heard = gevent.get_hub(), []
        cache_sync.on_change(lambda *_: heard.append(gevent.get_hub() is hub))

        @cache_sync.memoize()
        def report():
            wait_for_note("go")
            note("computed")
            return 7
        """,
    )
    cluster = site.run("wsgi", "-k", "gevent", "--timeout=2", workers=1)
    (old,) = cluster.pids()
    cluster.eval("cache_sync.save('a', 1)")
    assert until(lambda: cluster.eval("heard")) == [True]
    with ExitStack() as stack:
        clients = []
        for _ in range(WAITING):
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", cluster.port), 30))
            sock.sendall(post(b"report()", target="/eval"))
            clients.append(Answers(sock))
        until(lambda: f"and {WAITING - 6} more" in site.cli("stack").stdout)
        assert "in report" in site.cli("stack").stdout
        assert cluster.eval("cache_sync.incr('n')") == 1
        assert psutil.Process(old).num_fds() < WAITING + 100
        with Traffic(cluster.port) as traffic:
            cluster.reload()
        traffic.assert_lossless(site)
        site.note("go")
        assert {bytes(client.next().body) for client in clients} == {b'{"result": 7}'}
        until(lambda: not is_alive(old), timeout=10)
        clients[0].sock.sendall(request())
        assert clients[0].next().status == 200
    assert len(site.notes("computed")) == 1


def test_worker_connections_bounds_the_requests_that_run(site, background):
    cluster = site.run("wsgi", "-k", "gevent", "--worker-connections=2", workers=2)
    asked = "note('in', os.getpid()) or wait_for_note('go')"
    waiting = [background(cluster.eval, asked) for _ in range(6)]
    until(lambda: len(site.notes("in")) >= 4)
    assert sorted(site.notes("in")) == sorted(map(str, cluster.pids() * 2))
    site.note("go")
    assert [each.result() for each in waiting] == [None] * 6


@pytest.mark.parametrize(
    ("worker_class", "prelude"),
    [
        ("gevent", "import sys; sys.modules['geventwebsocket'] = None"),
        ("geventwebsocket.gunicorn.workers.GeventWebSocketWorker", ""),
    ],
)
def test_flask_socketio(site, worker_class, prelude):
    site.write(
        "chat.py",
        f"""
        {prelude}
        import flask, flask_socketio
        app = flask.Flask(__name__)
        io = flask_socketio.SocketIO(app, async_mode="gevent")
        io.on_event("echo", lambda text: text)
        """,
    )
    cluster = site.run("chat:app", "-k", worker_class, workers=1)
    for transport in "websocket", "polling":
        with socketio.SimpleClient(reconnection=False) as client:
            client.connect(f"http://127.0.0.1:{cluster.port}", transports=[transport])
            assert client.call("echo", "hello", timeout=10) == "hello"
            client.client.eio.queue.join()
    url = f"ws://127.0.0.1:{cluster.port}/socket.io/?EIO=4&transport=websocket"
    with connect_websocket(url) as websocket:
        assert "sid" in websocket.recv(10)
        cluster.reload()
        with pytest.raises(ConnectionClosed) as closed:
            websocket.recv(10)
    assert closed.value.rcvd.code == 1012
    assert "Traceback" not in cluster.log


PATCH = "from gevent import monkey; monkey.patch_all()\n"


@pytest.mark.parametrize(
    ("interface", "flags"),
    [
        ("wsgi", []),
        ("wsgi", ["--threads=2", "--preload"]),
        ("wsgi", ["-c", "gunicorn.conf.py"]),
        ("asgi", []),
    ],
    ids=["app", "preloaded", "file", "asgi"],
)
def test_an_app_may_patch_by_itself(site, interface, flags):
    site.write("gunicorn.conf.py", PATCH)
    site.deploy(1, PATCH + "import gevent")
    cluster = site.run(interface, *flags, "--timeout=1", workers=1)
    with Traffic(cluster.port) as traffic:
        cluster.reload()
    traffic.assert_lossless(site)
    if interface == "wsgi":
        cluster.eval("bool(gevent.spawn_later(0.05, note, 'while idle'))")
        until(lambda: site.notes("while idle"))
    if "--threads=2" not in flags:
        assert cluster.request("/eval", b"time.sleep(1000)")[0] == 500
    assert cluster.stop() == 0


def test_a_view_may_patch_while_the_worker_serves(site):
    cluster = site.run("wsgi", workers=1)
    cluster.eval("__import__('gevent.monkey').monkey.patch_all()")
    with Traffic(cluster.port) as traffic:
        cluster.reload()
    traffic.assert_lossless(site)


def test_a_script_may_patch_and_its_singletons_and_tasks_work(site):
    site.deploy()
    site.write("work.py", "import rollcluster\n@rollcluster.task\ndef double(n): return 2 * n")
    cluster = site.script(
        PATCH
        + """
import probe, rollcluster, time
from notes import note

@rollcluster.singleton
def clock():
    note("singleton")
    while not rollcluster.worker.draining:
        time.sleep(0.05)

services = {"jobs": {"module": "work", "workers": 1}}
rollcluster.start(probe.create_wsgi, port=0, workers=1, engine="gevent", services=services)
"""
    )
    calls = "[__import__('gevent').spawn(rollcluster.call, 'jobs.double', n) for n in range(400)]"
    assert cluster.eval(f"sum(call.get() for call in {calls})") == 399 * 400
    assert cluster.eval("len(os.listdir('/proc/self/fd'))") < 200
    for count in 1, 2:
        assert cluster.eval("rollcluster.call('jobs.double', 21)") == 42
        until(lambda count=count: len(site.notes("singleton")) == count)
        cluster.reload()
    assert cluster.stop() == 0
    assert "Traceback" not in cluster.log


def test_without_gevent_the_error_says_how_to_get_it(site):
    site.deploy()
    site.write("hidden/sitecustomize.py", "import sys; sys.modules['gevent'] = None")
    result = site.cli("run", "probe:wsgi", "--port=0", "-k", "gevent", env={"PYTHONPATH": "hidden"})
    assert "install rollcluster's `gevent` extra" in result.stderr
