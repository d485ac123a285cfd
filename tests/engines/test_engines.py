"""The contract of every engine adapter: connections, streams and stops."""

import signal
import socket
import ssl
import time
from collections import Counter
from contextlib import ExitStack, suppress

import psutil
import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.site import COMMAND, TlsConnection, UnixConnection, is_alive, until
from tests.support.tls import make_certificate
from tests.support.traffic import Traffic, post, read_answer
from tests.support.websocket import connect_websocket


@pytest.fixture(params=["asgi", "wsgi", pytest.param("gevent", marks=pytest.mark.thorough)])
def interface(request, site):
    if request.param != "gevent":
        return request.param
    site.env["ROLLCLUSTER_ENGINE"] = "gevent"
    return "wsgi"


@pytest.fixture
def raw():
    """Opens a plain socket to a cluster, and returns it with a stream to read from."""
    with ExitStack() as stack:

        def connect(cluster):
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", cluster.port), 30))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return sock, stack.enter_context(sock.makefile("rb"))

        yield connect


def test_idle_and_busy_connections_move_and_the_old_worker_leaves(site, interface, background):
    cluster = site.run(interface, workers=1)
    with cluster.connect() as idle, cluster.connect() as busy:
        old = idle.get()["pid"]
        running = background(busy.get, "/sleep?s=1.5")
        until(lambda: site.notes("sleeping"))
        site.deploy(2)
        cluster.reload()
        assert idle.get()["version"] == 2
        assert running.result()["version"] == 1
        assert busy.get()["version"] == 2
        until(lambda: not is_alive(old), timeout=5)


@pytest.mark.parametrize("cut", [0, 1, 30, -6, -3], ids=["silent", "byte", "head", "blank", "body"])
def test_a_request_that_a_reload_cuts_in_two_is_answered_once(site, interface, raw, cut):
    cluster = site.run(interface, workers=1)
    sock, stream = raw(cluster)
    request = post("/count", "first")
    sock.sendall(request[:cut])
    until(lambda: cluster.workers()[0]["connections"] == 1)
    site.deploy(2)
    cluster.reload()
    sock.sendall(request[cut:])
    assert read_answer(stream)["body"] == "first"
    sock.sendall(post("/count", "second"))
    read_answer(stream)
    until(lambda: len(cluster.workers(state=None)) == 1)
    sock.sendall(post("/count", "third"))
    assert read_answer(stream)["version"] == 2
    assert site.notes("requests") == ["first", "second", "third"]


def test_the_body_of_an_answered_request_may_arrive_across_a_reload(site, raw):
    cluster = site.run("asgi", workers=1)
    sock, stream = raw(cluster)
    request = post("/unread", "x" * 3_000_000)
    sock.sendall(request[:1000])
    assert read_answer(stream)["length"] == 0
    cluster.reload()
    sock.sendall(request[1000:] + post("/", "next"))
    assert read_answer(stream)["body"] == "next"


def test_endless_pipelining_is_answered_in_order_across_reloads(site, interface, raw, background):
    cluster = site.run(interface, workers=2)
    sock, stream = raw(cluster)

    def reload_ten_times():
        for version in range(2, 12):
            site.deploy(version)
            cluster.reload()

    reloading = background(reload_ten_times)
    sock.sendall(b"".join(post("/count", str(number)) for number in range(5)))
    number, version = 0, 1
    while version < 11 or not reloading.done():  # always five requests ahead
        request = post("/count", str(number + 5))
        sock.sendall(request[:20])
        sock.sendall(request[20:])
        answer = read_answer(stream)
        assert answer["body"] == str(number)
        number, version = number + 1, answer["version"]
    reloading.result()
    assert [read_answer(stream)["body"] for _ in range(5)][-1] == str(number + 4)
    assert site.notes("requests") == [str(each) for each in range(number + 5)]


def test_the_idle_deadline_travels_with_a_connection(site, interface, raw):
    cluster = site.run(interface, "--keep-alive=4", workers=1)
    sock, stream = raw(cluster)
    sock.sendall(post("/", ""))
    read_answer(stream)
    answered = time.monotonic()
    until(lambda: cluster.reload() and time.monotonic() > answered + 2.5)
    assert stream.read() == b""
    assert 3.9 < time.monotonic() - answered < 6.4


@pytest.mark.slow
def test_by_default_a_proxy_may_reuse_a_connection_after_61_seconds(site):
    clusters = [site.run(interface, workers=1) for interface in ("asgi", "wsgi")]
    idle = {seconds: [cluster.connect() for cluster in clusters] for seconds in (2, 5, 61)}
    pids = {seconds: [each.get()["pid"] for each in idle[seconds]] for seconds in idle}
    began = time.monotonic()
    for seconds, connections in idle.items():
        time.sleep(began + seconds - time.monotonic())  # the idle time is the thing under test
        assert [each.get()["pid"] for each in connections] == pids[seconds]


def test_connections_that_no_worker_can_take_are_still_answered(site, interface):
    cluster = site.run(interface, workers=1)
    connections = [cluster.connect() for _ in range(40)]
    assert len({connection.get()["pid"] for connection in connections}) == 1
    site.deploy(2, "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))")
    cluster.reload()
    assert {connection.get()["version"] for connection in connections} == {1, 2}


def test_tls_connections_get_an_announced_close_and_the_new_certificate(site, interface):
    first = make_certificate(site.path)
    flags = "--certfile=cert.pem", "--keyfile=key.pem", "--graceful-timeout=0.5"
    cluster = site.run(interface, *flags)
    idle = TlsConnection("localhost", cluster.port, context=first, timeout=30)
    assert idle.get()["scheme"] == "https"
    second = make_certificate(site.path)
    either = ssl.create_default_context(cafile=site.path / "all.pem")
    with Traffic(cluster.port, tls=either) as traffic:
        site.deploy(2)
        cluster.reload()
        until(lambda: min(w["uptime"] for w in cluster.workers()) > 1.5)  # past the grace period
    traffic.assert_lossless(site)
    assert idle.get()["version"] == 1
    assert idle.sock is None  # the answer said `Connection: close`
    assert TlsConnection("localhost", cluster.port, context=second).get()["version"] == 2
    until(lambda: not cluster.workers(state="draining"), timeout=15)


def test_connections_even_out_and_then_stay_put(site, interface):
    cluster = site.run(interface, workers=1)
    connections = [cluster.connect() for _ in range(100)]
    for connection in connections:
        connection.get()
    assert site.cli("scale", 4).returncode == 0

    def homes():
        return {
            sock.raddr.port: pid
            for pid in cluster.pids()
            for sock in psutil.Process(pid).net_connections("tcp")
            if sock.raddr
        }

    until(lambda: len(found := homes()) == 100 and max(Counter(found.values()).values()) <= 27)
    until(lambda: sum(w["connections"] for w in cluster.workers()) == 100)
    evened, uptime = homes(), cluster.status()["uptime"]
    while cluster.status()["uptime"] < uptime + 1.5:
        if interface == "asgi":  # a WSGI worker that is slow for a moment passes a request on
            for connection in connections:
                connection.get()
        assert homes() == evened
    assert [connection.get()["version"] for connection in connections] == [1] * 100


def test_a_worker_with_no_free_thread_leaves_new_connections_to_the_other(site, background):
    cluster = site.run("wsgi")
    for round in range(10):
        pair = [background(cluster.eval, f"meet('{round}', 2) or os.getpid()") for _ in "ab"]
        assert {answer.result(10) for answer in pair} == set(cluster.pids())


def test_a_request_behind_a_slow_one_moves_to_a_free_worker(site, background):
    cluster = site.run("wsgi", workers=1)
    slow, quick = cluster.connect(), cluster.connect()
    crowded = slow.get()["pid"], quick.get()["pid"]
    site.cli("scale", 2)
    waiting = background(slow.eval, "note('busy') or wait_for_note('go')")
    until(lambda: site.notes("busy"))
    assert quick.get()["pid"] not in crowded
    site.note("go")
    waiting.result()


def test_busy_connections_even_out_with_no_failure(site, interface):
    cluster = site.run(interface, workers=1)
    with Traffic(cluster.port, busy=20, pausing=0, reconnecting=0) as traffic:
        site.cli("scale", 2)
        until(lambda: all(7 <= worker["connections"] <= 13 for worker in cluster.workers()))
    traffic.assert_lossless(site)


def test_silent_and_half_sent_requests_hold_no_thread(site, interface, raw):
    cluster = site.run(interface, workers=1)
    raw(cluster)
    raw(cluster)[0].sendall(b"GET / HTTP/1.1\r\nHo")
    until(lambda: cluster.workers()[0]["connections"] == 2)
    sock, stream = raw(cluster)
    sock.settimeout(3)
    sock.sendall(post("/", "through"))
    assert read_answer(stream)["body"] == "through"


def test_nonsense_gets_400_and_the_worker_lives(site, interface, raw):
    cluster = site.run(interface, workers=1)
    pid = cluster.get()["pid"]
    sock, stream = raw(cluster)
    sock.sendall(b"what is this\r\n\r\n")
    assert stream.read().startswith(b"HTTP/1.1 400")
    assert cluster.get()["pid"] == pid


def test_an_exception_is_a_logged_and_counted_500(site, interface):
    site.deploy(1, "def status(path): return 200 if path == '/' else open('/no/such/file')")
    cluster = site.run(interface, workers=1)
    assert cluster.request("/raise")[0] == 500
    cluster.get()
    cluster.wait_for_log("FileNotFoundError")
    until(lambda: [(w["requests"], w["errors"]) for w in cluster.workers()] == [(2, 1)])


def test_threads_serve_requests_at_once(site, background):
    cluster = site.run("wsgi", "--threads=3", workers=1)
    waiting = [background(cluster.eval, "note('in') or wait_for_note('go')") for _ in range(3)]
    until(lambda: len(site.notes("in")) == 3)
    site.note("go")
    assert [each.result() for each in waiting] == [None] * 3


def open_stream(cluster, path):
    connection = cluster.connect()
    connection.request("GET", path)
    response = connection.getresponse()
    assert response.readline() == b"data: tick\n"
    return response


def test_a_stream_is_told_to_finish(site, interface):
    site.deploy(1, "rollcluster.on_drain(lambda: note('drains', worker.draining))")
    cluster = site.run(interface, workers=1)
    stream = open_stream(cluster, "/stream")
    cluster.reload()
    assert stream.read().endswith(b"data: bye\n\n")
    assert until(lambda: site.notes("drains")) == ["True"]


def test_the_grace_period_bounds_a_stubborn_stream_and_shutdown_still_runs(site, interface):
    site.deploy(1, "rollcluster.on_worker_stop(lambda: note('stops', os.getpid()))")
    cluster = site.run(interface, "--graceful-timeout=2", workers=1)
    streams, pids = [open_stream(cluster, "/stream?stubborn=1")], cluster.pids()
    cluster.reload()
    assert cluster.pids(state="draining") == pids  # the rollout did not wait for it
    until(lambda: not is_alive(pids[0]), timeout=5)
    streams.append(open_stream(cluster, "/stream?stubborn=1"))
    pids += cluster.pids()
    cluster.signal(signal.SIGTERM)
    assert cluster.wait(timeout=6) == 0
    assert site.notes("stops") == list(map(str, pids))
    assert site.notes("shutdowns") == (list(map(str, pids)) if interface == "asgi" else [])


def test_a_websocket_gets_a_last_message_and_code_1012(site):
    cluster = site.run("asgi")
    url = f"ws://127.0.0.1:{cluster.port}/"
    with connect_websocket(url) as websocket:
        websocket.send("hello")
        assert websocket.recv(10) == "1: hello"
        site.deploy(2)
        cluster.reload()
        assert websocket.recv(10) == "goodbye"
        with pytest.raises(ConnectionClosed) as closed:
            websocket.recv(10)
    assert closed.value.rcvd.code == 1012
    with connect_websocket(url) as websocket:
        websocket.send("again")
        assert websocket.recv(10) == "2: again"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_finishes_running_and_queued_requests(site, interface, raw, background, number):
    cluster = site.run(interface, workers=1)
    running = background(cluster.get, "/sleep?s=2")
    until(lambda: site.notes("sleeping"))
    sock, stream = raw(cluster)
    sock.sendall(post("/", "queued"))
    cluster.signal(number)

    def is_refused():
        with (
            suppress(ConnectionRefusedError),
            socket.create_connection(("127.0.0.1", cluster.port)),
        ):
            return False
        return True

    until(is_refused)
    assert not running.done()
    assert running.result()["version"] == 1
    assert read_answer(stream)["body"] == "queued"
    assert cluster.wait() == 0
    assert not site.leftovers()


def test_a_stop_shares_what_is_queued_among_blocked_event_loops(site, raw, background):
    site.deploy(1, "def status(path): time.sleep(0.05); return 200")
    cluster = site.run("asgi")
    blocked = [
        background(each.eval, "note('in') or wait_for_note('go')") for each in cluster.each_worker()
    ]
    until(lambda: len(site.notes("in")) == 2)
    clients = [raw(cluster) for _ in range(40)]
    for sock, _ in clients:
        sock.sendall(post("/", "queued"))
    cluster.signal(signal.SIGTERM)
    cluster.wait_for_log("master stopping")
    site.note("go")
    shares = Counter(read_answer(stream)["pid"] for _, stream in clients)
    assert max(shares.values()) <= 28
    assert [each.result() for each in blocked] == [None, None]


def test_a_slow_shutdown_is_no_hang_and_background_tasks_are_cancelled(site):
    site.deploy(
        1,
        """
        async def background():
            try:
                await asyncio.sleep(1000)
            finally:
                note("cancelled")

        tasks = []
        rollcluster.on_worker_start(lambda: tasks.append(asyncio.create_task(background())))
        rollcluster.on_worker_stop(lambda: asyncio.sleep(2))
        """,
    )
    assert site.run("asgi", "--timeout=0.5", workers=1).stop() == 0
    assert site.notes("shutdowns")
    assert site.notes("cancelled")


def test_a_second_interrupt_hurries(site, interface, background):
    cluster = site.run(interface)
    background(cluster.get, "/sleep?s=60")
    until(lambda: site.notes("sleeping"))
    cluster.signal(signal.SIGINT)
    cluster.wait_for_log("master stopping")
    cluster.signal(signal.SIGINT)
    assert cluster.wait(timeout=6) == 0


@pytest.mark.parametrize("trusted", [True, False])
@pytest.mark.parametrize(("bind", "peer"), [("127.0.0.1:0", "127.0.0.1"), ("unix:app.sock", "")])
def test_forwarded_headers_count_only_from_trusted_proxies(site, interface, trusted, bind, peer):
    allowed = "127.0.0.1,10.0.0.0/8" if trusted else "10.0.0.0/8"
    trusted = trusted or not peer  # as under gunicorn, a unix socket's peer always is
    cluster = site.run(interface, f"--forwarded-allow-ips={allowed}", bind=bind)
    headers = {
        "X-Forwarded-For": "198.51.100.1, 203.0.113.7, 10.1.2.3",
        "X-Forwarded-Proto": "https",
    }
    with cluster.connect() if peer else UnixConnection(site.path / "app.sock") as connection:
        answer = connection.get(headers=headers)
    expected = ("203.0.113.7", "https") if trusted else (peer, "http")
    assert (answer["client"], answer["scheme"]) == expected


def test_root_path_means_the_same_for_both_interfaces(site, interface):
    cluster = site.run(interface, "--root-path=/shop")
    answer = cluster.get("/cart")
    assert (answer["root"], answer["url"]) == ("/shop", "/shop/cart")
    assert cluster.request("/reload", headers={"Via": "proxy"})[0] == 403


def test_good_and_bad_reloads_under_traffic_lose_nothing(site, interface, preload):
    cluster = site.run(interface, preload, "--health-path=/health", workers=3)
    token = {"Authorization": f"Bearer {site.cli('token').stdout.strip()}"}
    with Traffic(cluster.port, busy=4, pausing=4, reconnecting=4) as traffic:
        for version, sick in (2, None), (3, 2), (4, None):
            site.deploy(
                version,
                f"def status(p): return 503 if (p, worker.id) == ('/health', {sick}) else 200",
            )
            assert cluster.request("/reload?wait=1", headers=token)[0] == (500 if sick else 200)
            assert {cluster.get()["version"] for _ in range(20)} == {2 if sick else version}
        until(lambda: len(cluster.workers(state=None)) == 3)
    traffic.assert_lossless(site)


def test_an_idle_connection_outlasts_the_grace_period(site, interface):
    cluster = site.run(interface, "--graceful-timeout=0.2", workers=1)
    with cluster.connect() as idle:
        idle.get()
        cluster.reload()
        until(lambda: cluster.workers()[0]["uptime"] > 1.5)
        assert idle.get("/", b"still here")["body"] == "still here"
        until(lambda: len(cluster.workers(state=None)) == 1, timeout=5)


def test_a_hang_is_found_but_a_slow_client_is_not_taken_for_one(site, interface, background):
    def trickle():
        yield b"x"
        time.sleep(2.5)  # a slow client is the thing under test
        yield b"x"

    site.deploy(1, "def stuck_here(): os.read(os.pipe()[0], 1)")
    cluster = site.run(interface, "--timeout=1.5", workers=1)
    (old,) = cluster.pids()
    assert cluster.get("/", trickle())["length"] == 2
    stream = open_stream(cluster, "/stream")
    assert all(stream.readline() for _ in range(250))
    assert cluster.pids() == [old]
    stream.close()
    background(cluster.eval, "stuck_here()")
    until(lambda: not is_alive(old), timeout=15)
    cluster.wait_for_log("in stuck_here")
    cluster.wait_for_log("is hung")
    cluster.wait_for_log("POST /eval")
    assert cluster.get()["pid"] != old


def test_an_engine_for_the_other_interface_is_refused(site):
    site.deploy()
    assert (
        "cannot serve this WSGI app"
        in site.cli("run", "probe:wsgi", "--port=0", "--engine=uvicorn").stderr
    )


def test_pre_request_may_add_a_header_to_an_asgi_request_with_a_body(site):
    site.deploy()
    site.write("gunicorn.conf.py", "def pre_request(worker, req): req.headers.append(('A', '1'))")
    cluster = site.launch(COMMAND, "gunicorn", "probe:asgi", "-k", "asgi", "-b", "127.0.0.1:0")
    assert cluster.eval("1 + 1") == 2
