"""No client holds a thread, and what slow ones take is bounded."""

import errno
import hashlib
import os
import random
import socket
import tempfile
import threading
import time
import tracemalloc
from contextlib import suppress

import psutil
import pytest
from werkzeug.wsgi import ClosingIterator

from rollcluster.engines.wsgi import buffers, cuts
from rollcluster.settings import MB
from tests.engines.wsgi.raw import chunked, post, request
from tests.support.site import until
from tests.support.tls import make_certificate

LARGE = random.Random(0).randbytes(12 * MB)  # more than the kernel's buffers take
PIECES = [LARGE[start : start + 50_000] for start in range(0, len(LARGE), 50_000)]


def app(environ, start_response):
    path = environ["PATH_INFO"]
    sized = path in ("/whole", "/file", "/fresh")
    start_response("200 OK", [("Content-Length", str(len(LARGE)))] if sized else [])
    if path == "/file":
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.write(LARGE)
        file.seek(0)
        return environ["wsgi.file_wrapper"](file)
    return {
        "/whole": lambda: iter([LARGE]),
        "/fresh": lambda: [bytes(bytearray(LARGE))],
        "/list": lambda: PIECES,
        "/stream": lambda: iter(PIECES),
        "/endless": lambda: iter(lambda: PIECES[0], None),
        "/": lambda: [digest(environ["wsgi.input"].read())],
    }[path]()


def digest(data):
    return hashlib.sha1(data).hexdigest().encode()


def temporary_bytes():
    total = 0
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            facts = os.fstat(int(fd))
            total += facts.st_size if facts.st_nlink == 0 else 0
    return total


def is_cut(client):
    answer = client.next()
    return not (answer and answer.is_whole)


@pytest.fixture(params=["tcp", "unix", "tls"])
def transport(request, tmp_path):
    if request.param == "tls":
        files = {"certfile": str(tmp_path / "cert.pem"), "keyfile": str(tmp_path / "key.pem")}
        return {"tls": make_certificate(tmp_path), **files}
    return {"path": tmp_path / "s"} if request.param == "unix" else {}


@pytest.mark.parametrize("memory", [1000 * MB, 0], ids=["in memory", "on disk"])
def test_clients_that_stall_hold_no_thread_and_lose_nothing(serve, limits, transport, memory):
    limits(MEMORY_LIMIT=memory, MEMORY_KEPT=memory)
    served = serve(app, keep_alive=0.2, **transport)
    uploads = [
        (post(b"short"), 20, b"short"),
        (post(b"short"), -2, b"short"),
        (post(LARGE), 3 * MB, LARGE),
        (chunked(b"%x\r\n%s\r\n0\r\n\r\n" % (len(LARGE), LARGE)), -3, LARGE),
    ]
    senders = [served.send(data[:cut]) for data, cut, _ in uploads]
    paths = "/whole", "/list", "/stream", "/file"
    readers = [served.send(request(path) + post(b"next")) for path in paths]
    idle = served.send(request())
    assert [answer.body for answer in idle.all()] == [digest(b"")]  # so keep_alive has passed

    for sender, (data, cut, body) in zip(senders, uploads, strict=True):
        sender.sock.sendall(data[cut:])
        assert sender.next().body == digest(body)
    for reader in readers:
        body = reader.next().body
        assert (len(body), digest(body)) == (len(LARGE), digest(LARGE))
        assert reader.next().body == digest(b"next")


def test_what_makes_no_progress_is_cut_and_logged(serve, limits, logged, caplog):
    limits(STALL_LIMIT=1)
    served = serve(app)
    data = post(b"x" * 30, target="/?secret")
    stalled = [served.send(each) for each in (data[:9], data[:-1], request("/whole"))]
    trickling, slow_reader = served.send(data[:-30]), served.send(request("/whole"))
    for _ in range(30):
        trickling.sock.sendall(b"x")
        slow_reader.sock.recv(30_000, socket.MSG_WAITALL)
        time.sleep(0.07)  # a slow client is the thing under test
    assert trickling.next().body == digest(b"x" * 30)
    logged("cut a connection: it sent nothing for 1s (client 127.0.0.1; POST /)")
    logged("cut a connection: it read nothing for 1s (client 127.0.0.1; GET /whole)")
    assert all(map(is_cut, stalled))
    assert caplog.text.count("cut a connection") == 3
    assert "secret" not in caplog.text


def test_a_flood_of_refusals_leaves_a_few_lines_and_a_count(serve, monkeypatch, logged, caplog):
    served = serve(app)
    assert {served.send(b"\n\x1b[31m\r\n\r\n").next().status for _ in range(20)} == {400}
    monkeypatch.setattr(cuts, "PERIOD", 0)
    logged("refused a request with 400 (17 more like it)")
    assert len(caplog.records) == 4


def test_a_stream_that_is_not_read_holds_its_thread_only_for_the_timeout(serve, limits, logged):
    limits(STREAM_BUFFER=MB)
    served = serve(app, timeout=0.5)
    not_reading = served.send(request("/endless"))
    until(served.engine.running)
    assert served.ask().status == 200
    logged("it read nothing of a stream for 0.5s")
    assert is_cut(not_reading)
    assert served.engine.activity.errors == 0

    for path in "/whole", "/list", "/file":  # these are made already, so nothing waits for them
        client = served.send(request(path))
        assert served.ask().status == 200
        assert digest(client.next().body) == digest(LARGE)
    assert digest(served.ask("/stream").body) == digest(LARGE)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_generator_goes_at_its_clients_pace_until_its_thread_is_needed(serve, wrapped):
    ends = []

    def pieces():
        try:
            yield from PIECES
            ends.append("whole")
        except GeneratorExit:
            ends.append("cancelled")
            raise

    def download(environ, start_response):
        start_response("200 OK", [])
        if environ["PATH_INFO"] == "/":
            return [b"ok"]
        return ClosingIterator(pieces()) if wrapped else pieces()

    served = serve(download)
    with served.send(request("/once")).sock as sock:
        sock.recv(1000)
        until(lambda: [each.is_stream for each in served.engine.activity.running()] == [True])
        time.sleep(0.5)  # no thread is free meanwhile, but none is needed
    assert until(lambda: ends) == ["cancelled"]

    slow = [served.send(request("/once")) for _ in range(3)]
    assert served.ask().body == b"ok"
    assert ends.count("whole") == 3
    assert {digest(client.next().body) for client in slow} == {digest(LARGE)}


def test_a_streams_chunks_go_out_while_its_app_is_busy(serve):
    seen = threading.Event()

    def pausing(environ, start_response):
        start_response("200 OK", [("Content-Length", str(len(LARGE) + 1))])
        yield LARGE
        assert seen.wait(30)
        yield b"."

    with serve(pausing).send(request()).sock.makefile("rb") as stream:
        assert len(stream.read(len(LARGE))) == len(LARGE)
        seen.set()


def test_an_endless_answer_to_head_ends_with_its_client(serve):
    served = serve(app)
    with served.send(request("/endless", method="HEAD")).sock as sock:
        assert sock.recv(1000).endswith(b"\r\n\r\n")
    assert served.ask().status == 200


def test_memory_is_bounded_however_many_do_not_read(serve, limits):
    limits(MEMORY_LIMIT=20 * MB, MEMORY_KEPT=0)
    served = serve(app)
    tracemalloc.start()
    try:
        clients = [served.send(request("/fresh")) for _ in range(12)]
        until(lambda: served.engine.activity.requests == 12)
        until(lambda: tracemalloc.get_traced_memory()[0] < 5 * MB)
        assert tracemalloc.get_traced_memory()[1] < 20 * MB + 3 * len(LARGE)
    finally:
        tracemalloc.stop()
    assert {digest(client.next().body) for client in clients} == {digest(LARGE)}


def test_heads_that_fill_their_memory_cost_the_longest_stalled(serve, limits, logged):
    limits(HEADS_LIMIT=100_000)
    served = serve(app)
    data = request("/", *[f"X: {'x' * 8000}"] * 5)
    clients = []
    for _ in range(3):
        clients.append(served.send(data[:-2]))
        assert served.ask().status == 200
    logged("memory for requests ran short")
    assert is_cut(clients[0])
    for client in clients[1:]:
        client.sock.sendall(data[-2:])
        assert client.next().status == 200


def test_too_much_disk_costs_the_longest_stalled_though_it_trickles(serve, limits, logged):
    limits(DISK_LIMIT=5 * MB, _STALLED_AFTER=0.1)
    served, data, before = serve(app), post(LARGE), temporary_bytes()
    oldest = served.send(data[: 3 * MB])
    until(lambda: temporary_bytes() - before > 2.9 * MB)
    newer = served.send(data[: 3 * MB])

    def trickle():
        with suppress(OSError):
            oldest.sock.sendall(b"x")
            return False
        return True

    until(trickle)
    logged("temporary files take too much")
    newer.sock.sendall(data[3 * MB :])
    assert newer.next().body == digest(LARGE)
    until(lambda: temporary_bytes() <= before + 100_000)


def test_files_that_the_app_has_deleted_count_as_temporary(serve, limits, logged):
    limits(DISK_LIMIT=20 * MB, _STALLED_AFTER=0)
    served = serve(app)
    older = served.send(request("/file"))
    until(lambda: served.engine.activity.requests)
    newer = served.send(request("/file"))
    logged("temporary files take too much")
    assert sorted([is_cut(older), is_cut(newer)]) == [False, True]


@pytest.mark.parametrize("size", [100_000, MB, 12 * MB])
@pytest.mark.parametrize("named", [True, False])
def test_a_file_that_the_next_request_rewrites_arrives_as_it_was(serve, tmp_path, named, size):
    def export(environ, start_response):
        os.pwrite(scratch.fileno(), environ["PATH_INFO"][1].encode() * size, 0)
        start_response("200 OK", [])
        scratch.seek(0)
        return environ["wsgi.file_wrapper"](open(os.dup(scratch.fileno()), "rb"))

    with open(tmp_path / "export", "w+b") if named else tempfile.TemporaryFile() as scratch:
        served = serve(export)
        slow = served.send(request("/a"))
        until(lambda: served.engine.activity.requests)
        assert served.ask("/b").body.count(b"b") == size
        assert digest(slow.next().body) == digest(b"a" * size)


def test_an_old_file_is_not_copied_and_a_change_cuts_its_download(
    serve, tmp_path, monkeypatch, logged
):
    def download(environ, start_response):
        start_response("200 OK", [])
        return environ["wsgi.file_wrapper"](open(tmp_path / environ["PATH_INFO"][1:], "rb"))

    monkeypatch.setattr(buffers, "_FRESH_FOR", -1)
    for name in "changed", "deleted":
        (tmp_path / name).write_bytes(LARGE)
        os.utime(tmp_path / name, (0, 0))
    served, before = serve(download), temporary_bytes()
    changed, deleted = served.send(request("/changed")), served.send(request("/deleted"))
    until(lambda: served.engine.activity.requests == 2)
    assert temporary_bytes() < before + MB
    (tmp_path / "changed").write_bytes(bytes(len(LARGE)))
    (tmp_path / "deleted").unlink()
    cut = changed.next()
    assert not cut.is_whole
    assert LARGE.startswith(cut.body)
    logged("the file was changed while it was sent")
    assert digest(deleted.next().body) == digest(LARGE)


def test_a_full_disk_costs_the_stalled_first_and_then_gives_507(serve, monkeypatch, limits, logged):
    before, append = temporary_bytes(), buffers.Spool.append

    def append_to_small_disk(spool, data):
        if temporary_bytes() - before + len(data) > 5 * MB:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append(spool, data)

    monkeypatch.setattr(buffers.Spool, "append", append_to_small_disk)
    served, body = serve(app), LARGE[: 4 * MB]
    stalled = served.send(post(body)[:-1])
    until(lambda: temporary_bytes() - before > 3.9 * MB)
    limits(_PAUSED_AFTER=0)
    assert served.send(post(body)).next().body == digest(body)
    logged("the disk for temporary files is full, and it had stalled longest")
    assert is_cut(stalled)
    assert served.send(post(LARGE)).next().status == 507
    logged("No space left on device")


def test_a_body_that_could_not_go_to_disk_stays_in_memory(serve, monkeypatch, limits):
    has_failed = threading.Event()

    def append_to_full_disk(spool, data):
        has_failed.set()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(buffers.Spool, "append", append_to_full_disk)
    limits(MEMORY_KEPT=0)
    body = LARGE[:100_000]
    client = serve(app).send(post(body)[:-1])
    assert has_failed.wait(30)
    client.sock.sendall(body[-1:])
    assert client.next().body == digest(body)


def test_a_body_over_max_body_gets_413_at_once(serve):
    served = serve(app, max_body=1000)
    announced = request("/", "Content-Length: 1001", "Expect: 100-continue", method="POST")
    endless = chunked((b"64\r\n" + b"x" * 100 + b"\r\n") * 11)
    for data in announced, endless, post(LARGE):
        answer = served.send(data).next()
        assert (answer.status, answer.header("connection")) == (413, "close")
    assert served.send(post(b"x" * 1000)).next().status == 200
    until(lambda: served.engine.activity.requests == 1)


def test_an_upload_that_is_cut_off_never_reaches_the_app(serve):
    served = serve(app)
    for data in post(b"body")[:-1], chunked(b"4\r\nbody\r\n"):
        client = served.send(data)
        client.sock.shutdown(socket.SHUT_WR)
        assert client.next() is None
    assert served.engine.activity.requests == 0


def test_a_lack_of_descriptors_costs_the_longest_stalled(site):
    site.deploy(1, "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))")
    cluster = site.run("wsgi", workers=1)
    stalled = []
    for _ in range(400):
        stalled.append(socket.create_connection(("127.0.0.1", cluster.port), 30))
        stalled[-1].sendall(post(b"body")[:-1])
    assert cluster.eval("len([open(os.devnull) for _ in range(8)])") == 8
    cluster.wait_for_log("descriptors ran short")
    assert psutil.Process(cluster.pids()[0]).num_fds() < 120
    with pytest.raises(ConnectionResetError):
        stalled[0].recv(1)
    stalled[-1].sendall(b"y")
    assert stalled[-1].recv(12) == b"HTTP/1.1 200"
    for sock in stalled:
        sock.close()


def test_a_drain_finishes_what_is_buffered_and_then_releases(serve):
    served = serve(app)
    client = served.send(request("/whole"))
    until(lambda: served.engine.activity.requests)
    served.engine.withdraw()
    assert served.engine.tick().connections == 1
    assert not served.released
    assert digest(client.next().body) == digest(LARGE)
    os.close(until(lambda: served.released)[0].fd)


def test_a_failed_tls_handshake_is_logged(serve, tmp_path, logged):
    make_certificate(tmp_path)
    served = serve(app, certfile=str(tmp_path / "cert.pem"), keyfile=str(tmp_path / "key.pem"))
    assert is_cut(served.send(request()))
    logged("cut a connection: its TLS failed (client 127.0.0.1; HTTP_REQUEST)")
