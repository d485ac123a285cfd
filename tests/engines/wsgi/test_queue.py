"""The order of requests, overload, and a stop."""

import json
import queue
import signal
import socket
import threading
import time
from collections import Counter

import pytest

from tests.engines.wsgi.raw import Answers, post, request
from tests.support.site import until
from tests.support.tls import make_certificate

APART = 0.025  # the kernel notes arrivals only to within 10 ms


class Gate:
    """An app that notes its requests, and stays in /hold until it is let go."""

    def __init__(self):
        self.paths = []
        self._holding = queue.Queue()

    def __call__(self, environ, start_response):
        if environ["PATH_INFO"] == "/hold":
            self._holding.put(event := threading.Event())
            event.wait(30)
        else:
            self.paths.append(environ["PATH_INFO"])
        start_response("200 OK", [])
        return [environ["wsgi.input"].read()]

    def hold(self, served):
        """Occupy a thread, and return what frees it."""
        served.send(request("/hold"))
        return self._holding.get(timeout=30).set


def used_connection(served):
    client = served.send(request("/first"))
    assert client.next().status == 200
    return client


def test_new_and_old_connections_are_served_in_order_of_arrival(serve):
    served = serve(gate := Gate())
    old = [used_connection(served) for _ in range(5)]
    gate.paths.clear()
    let_go, clients = gate.hold(served), []
    for number, kind in enumerate("nonnoonnnoon"):
        clients.append(old.pop() if kind == "o" else served.send())
        clients[-1].sock.sendall(request(f"/{number}"))
        time.sleep(APART)
    let_go()
    assert all(client.next().is_whole for client in clients)
    assert gate.paths == [f"/{number}" for number in range(12)]


@pytest.mark.parametrize("unix", [False, True])
def test_a_client_that_pipelines_takes_turns(serve, tmp_path, unix):
    def slow(environ, start_response):
        time.sleep(0.01)
        return gate(environ, start_response)

    gate = Gate()
    served = serve(slow, path=tmp_path / "s" if unix else None)
    let_go = gate.hold(served)
    greedy = served.send(request("/greedy") * 30)
    others = [served.send(request("/other")) for _ in range(5)]
    let_go()
    assert all(client.next().is_whole for client in others + [greedy] * 30)
    assert gate.paths[:15].count("/other") == 5


@pytest.mark.parametrize("unix", [False, True])
def test_a_request_that_waited_too_long_gets_503_and_skips_the_app(serve, tmp_path, unix, logged):
    served = serve(gate := Gate(), path=tmp_path / "s" if unix else None, max_queue_wait=0.5)
    old, uploading = used_connection(served), served.send(post(b"body", target="/upload")[:-1])
    served.wait_for(connections=2)
    let_go = gate.hold(served)
    old.sock.sendall(request("/late"))
    new = served.send(post(b"body", target="/late"))
    time.sleep(0.8)  # the wait is the thing under test
    uploading.sock.sendall(b"y")  # its wait begins only now
    fresh = served.send(request("/fresh"))
    let_go()
    for answer in old.next(), new.next():
        assert (answer.status, answer.header("retry-after")) == (503, "1")
    assert uploading.next().status == fresh.next().status == 200
    assert sorted(gate.paths) == ["/first", "/fresh", "/upload"]
    logged("max_queue_wait")
    until(lambda: served.engine.activity.errors == 2)


def test_a_get_whose_client_has_closed_in_the_queue_gets_503_and_a_post_runs(serve):
    served = serve(gate := Gate())
    let_go = gate.hold(served)
    for data in request("/gone"), post(b"", target="/gone-post"):
        served.send(data).sock.close()
    half_closed = served.send(request("/half-closed"))
    half_closed.sock.shutdown(socket.SHUT_WR)
    time.sleep(0.3)  # the wait is the thing under test
    let_go()
    assert half_closed.next().status == 503
    prompt = served.send(request("/prompt"))
    prompt.sock.shutdown(socket.SHUT_WR)
    assert prompt.next().status == 200
    assert sorted(gate.paths) == ["/gone-post", "/prompt"]


def test_once_a_client_has_left_the_newest_go_first_and_every_tenth_is_the_oldest(serve):
    served = serve(gate := Gate())
    let_go = gate.hold(served)
    served.send(request("/gone")).sock.close()
    clients = []
    for number in range(14):
        time.sleep(APART)
        clients.append(served.send(request(f"/{number}")))
    let_go()
    assert all(client.next().status == 200 for client in clients)
    assert gate.paths == [f"/{number}" for number in (0, *range(13, 4, -1), 1, 4, 3, 2)]


def test_overload_is_found_on_a_unix_socket_too(serve, tmp_path):
    served = serve(gate := Gate(), path=tmp_path / "s")
    let_go = gate.hold(served)
    served.send(request("/gone")).sock.close()
    clients = [served.send(request(f"/{number}")) for number in range(6)]
    let_go()
    assert all(client.next().status == 200 for client in clients)
    assert gate.paths == ["/gone", "/5", "/4", "/3", "/2", "/1", "/0"]


@pytest.mark.parametrize("unix", [False, True])
def test_a_request_behind_a_slow_one_goes_to_a_free_worker(serve, tmp_path, shared_queue, unix):
    busy = serve(gate := Gate(), path=tmp_path / "s" if unix else None, queue=shared_queue)
    kept, uploading = used_connection(busy), busy.send(post(b"body", target="/upload")[:-2])
    until(lambda: (busy.engine.tick().connections, busy.engine.tick().movable) == (2, 1))
    let_go = gate.hold(busy)
    serve(free := Gate(), queue=shared_queue)
    kept.sock.sendall(request("/kept"))
    uploading.sock.sendall(b"dy" + request("/next")[:5])
    assert [kept.next().status, uploading.next().body] == [200, b"body"]
    uploading.sock.sendall(request("/next")[5:])
    assert uploading.next().status == 200
    assert sorted(free.paths) == ["/kept", "/next", "/upload"]
    kept.sock.close(), uploading.sock.close()
    let_go()


def test_the_last_worker_to_withdraw_leaves_nothing_in_the_shared_queue(serve):
    served, successor = serve(gate := Gate()), serve(Gate())
    clients = [used_connection(served) for _ in range(400)]  # more than it holds
    let_go = gate.hold(served)
    for client in clients:
        client.sock.sendall(request())
    until(lambda: served.engine.tick().connections < 300)
    served.engine.withdraw()
    for connection in served.released:
        successor.engine.adopt(connection)
    for client in clients:
        assert client.next().status == 200
        client.sock.close()
    let_go()


@pytest.mark.parametrize("threads", [1, 4])
def test_past_its_limit_of_requests_a_worker_passes_all_on(serve, threads):
    served, other, reached = serve(gate := Gate(), threads=threads), serve(Gate()), []
    clients = [used_connection(served) for _ in range(6)]
    served.engine.limit_requests(3, lambda: reached.append(True))
    clients.pop().sock.close()  # which is no request
    served.wait_for(connections=5)
    for client in clients:
        client.sock.sendall(request() * 2)
    served.wait_for(connections=0)
    served.engine.accept()
    for connection in served.released:
        other.engine.adopt(connection)
    assert [client.next().status for client in clients * 2] == [200] * 10
    assert (gate.paths.count("/"), reached) == (3, [True])
    for client in clients:
        client.sock.close()


def test_tls_connections_cannot_move_so_each_is_owed_one_of_the_limit(serve, tmp_path):
    files = {"certfile": str(tmp_path / "cert.pem"), "keyfile": str(tmp_path / "key.pem")}
    served, reached = serve(gate := Gate(), tls=make_certificate(tmp_path), **files), []
    served.engine.limit_requests(5, lambda: reached.append(True))
    idle = [used_connection(served) for _ in range(2)]
    assert not reached
    idle.append(served.send())
    until(lambda: reached)
    for client in idle:
        client.sock.sendall(request() * 2)
        assert [answer.header("connection") for answer in client.all()] == ["close"]
    assert len(gate.paths) == 5


def test_limit_concurrency_counts_requests_in_flight_and_not_idle_connections(serve):
    served = serve(gate := Gate(), limit_concurrency=2, threads=3)
    for _ in range(3):
        used_connection(served)
    until(lambda: not served.engine.running())
    holders = [gate.hold(served) for _ in range(2)]
    answer = served.ask()
    assert (answer.status, answer.header("connection")) == (503, "close")
    holders.pop()()
    until(lambda: served.ask().status == 200)
    holders.pop()()


def test_in_a_stop_all_workers_share_what_was_queued(site):
    cluster = site.run("wsgi", workers=3)

    def send(expression):
        sock = socket.create_connection(("127.0.0.1", cluster.port), 30)
        sock.sendall(post(expression.encode(), target="/eval"))
        return Answers(sock)

    held = []
    for count in 1, 2, 3:
        held.append(send("note('held') or wait_for_note('go')"))
        until(lambda count=count: len(site.notes("held")) == count)
    # The first three can end only if each has a worker. The rest are more than the pair holds.
    queued = [send("meet('queued', 3) or os.getpid()") for _ in range(3)]
    queued += [send("os.getpid()") for _ in range(600)]
    cluster.signal(signal.SIGTERM)

    def is_refused():
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", cluster.port))

    until(is_refused)
    site.note("go")
    pids = Counter(json.loads(client.next().body)["result"] for client in queued)
    for client in held + queued:
        client.sock.close()
    assert len(pids) == 3
    assert cluster.wait(10) == 0
