"""WSGI servers and difficult clients: those that stall, and large bodies."""

import http.client
import random
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress

from scripts.benchmarks.servers import new_site, serving
from scripts.benchmarks.sheet import OURS

REPEATS = 3
STALLS = "Beside 1,000 slow clients"
LARGE = "100 MB on Flask (ms)"
APP, WORKERS = "on_clients:wsgi", 2
GUNICORNS = ["gunicorn", "gunicorn sync"]
SLOWEST = "another's slowest request (ms)"
PATIENCE = 2  # seconds, after which a client leaves
SIZE = 100 * 10**6

_POST = b"POST /whole HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n"
SLOW_CLIENTS = [  # what each sends at first, and whether it then trickles
    (b"GET / HTTP/1.1\r\nHost: loc", False),
    (b"GET / HTTP/1.1\r\nHost: localhost\r\nCookie: ", True),
    (_POST + b"x" * 20_000, False),
    (_POST, True),
    (b"GET /report HTTP/1.1\r\nHost: localhost\r\n\r\n", False),  # and never reads
]
_PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'


def measure(sheet):
    with new_site() as site:
        for server in OURS, *GUNICORNS, "granian":
            with serving(site, server, APP, "wsgi", WORKERS) as program:
                sheet.add(STALLS, server, SLOWEST, _slowest_beside_stalls(program.port) * 1000)
        _measure_large_bodies(sheet, site)


def judge(sheet):
    slowest = sheet.row(STALLS, OURS)[SLOWEST]
    sheet.target("Slowest request beside 1,000 slow clients (ms)", slowest, "≤", 50)


def _slowest_beside_stalls(port):
    """From when the first slow client comes until 3 s after the last. At most `PATIENCE`."""
    is_over, slowest = threading.Event(), 0
    crowd = threading.Thread(target=_be_slow_clients, args=(port, is_over))
    crowd.start()
    while crowd.is_alive() and slowest < PATIENCE:
        began = time.monotonic()
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as client:
            try:
                client.request("GET", "/")
                assert client.getresponse().read() == b"Hello, world"
            except OSError:
                slowest = PATIENCE
        slowest = max(slowest, time.monotonic() - began)
        time.sleep(0.005)
    is_over.set()
    crowd.join()
    return min(slowest, PATIENCE)


def _be_slow_clients(port, is_over):
    """They come over 5 s, and those that trickle send a byte about twice a second."""
    with ExitStack() as sockets:
        trickling = []
        for step in range(800):
            for number in range(2 * step, 2 * step + 2) if step < 500 else ():
                data, trickles = SLOW_CLIENTS[number % len(SLOW_CLIENTS)]
                sock = sockets.enter_context(socket.create_connection(("127.0.0.1", port), 10))
                sock.sendall(data)
                if trickles:
                    trickling.append(sock)
            for sock in trickling[step % 50 :: 50]:
                with suppress(OSError):
                    sock.send(b"x")
            if is_over.wait(0.01):
                return


def _measure_large_bodies(sheet, site):
    content = random.Random(0).randbytes(SIZE)
    (site.path / "huge").write_bytes(content)
    transfers = {
        "upload, as a form's file": ("/form", _PART + content + b"\r\n--b--\r\n"),
        "download from a generator": ("/stream", None),
        "download of a file that was just written": ("/file", None),
    }
    with ExitStack() as running:
        ports = {
            server: running.enter_context(serving(site, server, APP, "wsgi", WORKERS)).port
            for server in (OURS, *GUNICORNS)
        }
        for name, (path, body) in transfers.items():
            for server, port in 3 * list(ports.items()):
                sheet.add(LARGE, name, server, _time_transfer(port, path, body) * 1000)


def _time_transfer(port, path, body):
    buffer = bytearray(10**6)
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        began = time.monotonic()
        if body:
            client.request("POST", path, body, {"Content-Type": "multipart/form-data; boundary=b"})
            size = int(client.getresponse().read())
        else:
            client.request("GET", path)
            response = client.getresponse()
            size = sum(iter(lambda: response.readinto(buffer), 0))
        assert size == SIZE
        return time.monotonic() - began
