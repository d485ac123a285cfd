"""Access lines, loggers, metrics and request hooks are the peer's, byte for byte."""

import base64
import json
import re
import signal
import socket
from contextlib import suppress

import pytest

from tests.support.site import until

SHOP = """
    import io, logging

    def app(environ, start_response):
        path = environ["PATH_INFO"]
        if path == "/raises":
            raise ValueError("no stock")
        if path == "/logs":
            logging.getLogger("gunicorn.error").info("mark: through the server's logger")
            logging.getLogger("gunicorn.error").debug("mark: at debug")
            logging.getLogger("shop").warning("mark: unclaimed")
            print('{"mark": "to wsgi.errors"}', file=environ["wsgi.errors"])
            print("mark: printed", flush=True)
        environ["shop.user"] = "ann"
        start_response("404 Not Found" if path == "/none" else "200 OK", [("X-Stock", "3")])
        if path == "/file":
            return environ["wsgi.file_wrapper"](open(__file__, "rb"))
        return iter([environ.get("HTTP_X_REQUEST_ID", "").encode(), b"hello"])

    async def asgi(scope, receive, send):
        assert scope["type"] == "http"
        if scope["path"] == "/raises":
            raise ValueError("no stock")
        if scope["path"] == "/logs":
            logging.getLogger("uvicorn.error").info("mark: through the server's logger")
            logging.getLogger("uvicorn.error").debug("mark: at debug")
            logging.getLogger("shop").warning("mark: unclaimed")
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"hello"})
"""
BROWSER = {
    "Referer": "https://shop.example/",
    "User-Agent": 'a "quoted" browser',
    "Authorization": "Basic " + base64.b64encode(b"ann:secret").decode(),
    "X-Forwarded-For": "10.0.0.5",
}
PATHS = "/caf%C3%A9?a=b%20c", "/none", "/file", "/raises", "/logs"


def visit(server, paths=PATHS):
    return [server.request(path, None, BROWSER)[0] for path in paths]


def lines(text, pattern):
    """With the times and the pids taken out."""
    text = re.sub(r"\[\d[^]]+\+0000\]|\[\d+\]", "[]", text)
    return [line for line in text.splitlines() if re.search(pattern, line)]


@pytest.fixture(autouse=True)
def shop(parity):
    parity.write("app.py", SHOP)
    for site in parity.sites:
        site.env["TZ"] = "UTC"


@pytest.mark.new_peers
def test_gunicorns_files_and_their_rotation(parity):
    def observe(server):
        access, error = server.site.path / "access.log", server.site.path / "error.log"
        visit(server)
        until(lambda: "/logs" in access.read_text())
        before = lines(access.read_text(), ""), lines(error.read_text(), "mark|ERROR|^ValueError")
        for file in access, error:
            file.rename(f"{file}.1")
        server.signal(signal.SIGUSR1)

        def is_rotated():
            visit(server, ["/logs"])
            with suppress(FileNotFoundError):
                return access.read_text() and len(set(lines(error.read_text(), "mark"))) == 4

        return *before, until(is_rotated)

    # With sendfile, gunicorn logs a file's size as 0, and we log the true one.
    flags = "--access-logfile access.log --error-logfile error.log --capture-output --no-sendfile"
    access, error, _ = parity.compare(f"gunicorn app:app {flags}", observe)
    assert access[1] == (
        '127.0.0.1 - ann [] "GET /none HTTP/1.1" 404 5 "https://shop.example/" '
        '"a \\"quoted\\" browser"'
    )
    assert (len(access), len(error)) == (5, 6)


def test_gunicorns_format_logger_class_and_request_hooks(parity):
    parity.write(
        "gunicorn.conf.py",
        """
        import logging, gunicorn
        from gunicorn.glogging import Logger

        gunicorn.SERVER = "undisclosed"
        logging.basicConfig(format="root %(message)s")
        accesslog = "-"
        loglevel = "DEBUG"
        access_log_format = (
            "mark %(h)s %(m)s %(U)s %(q)s %(H)s %(s)s %(B)s %({X-Forwarded-For}i)s "
            "%({x-request-id}i)s %({x-stock}o)s %({shop.user}e)s %({absent}i)s %(T)s"
        )

        class Quiet(Logger):
            def access(self, resp, req, environ, request_time):
                if req.path != "/none":
                    super().access(resp, req, environ, request_time)

        logger_class = Quiet

        def pre_request(worker, req):
            req.headers.append(("X-REQUEST-ID", "seven"))
            req.note = req.method, req.uri, req.query, req.version, req.scheme, req.peer_addr[0]

        def post_request(worker, req, environ, resp):
            facts = req.note, environ["shop.user"], resp.status, resp.status_code, resp.sent
            worker.log.info("mark %s %s", facts, dict(req.headers)["USER-AGENT"])
        """,
    )

    def observe(server):
        visit(server, ["/caf%C3%A9?a=b", "/none", "/logs"])
        server.wait_for_log("'/logs'")
        logged = lines(server.log, "^(mark|root mark|{)|] mark")
        with server.connect() as connection:
            connection.request("GET", "/")
            response = connection.getresponse()
            return logged, response.read(), response.getheader("Server")

    logged, *answer = parity.compare("gunicorn app:app", observe)
    assert (len(logged), answer) == (10, [b"sevenhello", "undisclosed"])


@pytest.mark.new_peers
def test_statsd_and_syslog(parity):
    parity.write(
        "gunicorn.conf.py",
        """
        import os
        statsd_host = "unix://" + os.path.abspath("statsd")
        syslog_addr = "unix://" + os.path.abspath("syslog") + "#dgram"
        """,
    )
    mocks = {}
    for site in parity.sites:
        for name in "statsd", "syslog":
            mocks[site, name] = mock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            mock.bind(str(site.path / name))

    def observe(server):
        heard = []

        def has_heard_all():
            for name in "statsd", "syslog":
                with suppress(BlockingIOError):
                    while data := mocks[server.site, name].recv(65536, socket.MSG_DONTWAIT):
                        heard.append(re.sub(r":[\d.]+\|ms", "|ms", data.decode()))
            return all(word in "".join(heard) for word in ("status.200", "gunicorn.backlog:"))

        with server.connect() as connection:  # the mocks must be read while it starts
            connection.request("GET", "/logs")
            until(has_heard_all)
        return sorted(lines("\n".join(heard), "request|mark|GET"))

    try:
        seen = parity.compare(
            "gunicorn app:app --statsd-prefix shop --dogstatsd-tags a:b --log-syslog "
            "--log-syslog-prefix shop --log-syslog-facility local3 "
            "--disable-redirect-access-to-syslog --enable-backlog-metric",
            observe,
        )
    finally:
        for mock in mocks.values():
            mock.close()
    assert seen[0].startswith("<158>gunicorn.shop.error: [] mark: through")
    assert seen[1:] == [
        "shop.gunicorn.request.duration|ms|#a:b",
        "shop.gunicorn.request.status.200:1|c|@1.0|#a:b",
        "shop.gunicorn.requests:1|c|@1.0|#a:b",
    ]


CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"own": {"format": "own %(name)s %(message)s"}},
    "handlers": {"out": {"class": "logging.StreamHandler", "formatter": "own"}},
    "root": {"level": "INFO", "handlers": ["out"]},
    "loggers": {"gunicorn.access": {"propagate": True}},
}
INI = """
    [loggers]
    keys = root, access
    [handlers]
    keys = out
    [formatters]
    keys = own
    [logger_root]
    level = INFO
    handlers = out
    [logger_access]
    qualname = gunicorn.access
    handlers =
    [handler_out]
    class = StreamHandler
    formatter = own
    [formatter_own]
    format = own %(name)s %(message)s
"""


@pytest.mark.parametrize(
    "line",
    [
        "gunicorn app:app -c conf.py",
        pytest.param("gunicorn app:app --log-config-json log.json", marks=pytest.mark.thorough),
        pytest.param("gunicorn app:app --log-config log.ini", marks=pytest.mark.thorough),
        "uvicorn app:asgi --log-config log.json",
        pytest.param("uvicorn app:asgi --log-config log.ini", marks=pytest.mark.thorough),
    ],
)
def test_a_logging_configuration(parity, line):
    parity.write("conf.py", f"logconfig_dict = {CONFIG}")
    parity.write("log.json", json.dumps(CONFIG))
    parity.write("log.ini", INI)

    def observe(server):
        visit(server, ["/logs"])
        server.wait_for_log("GET /logs")
        return lines(server.log, "^own .*(mark|GET)")

    seen = parity.compare(line, observe)
    assert "own shop mark: unclaimed" in seen
    assert ".access" in seen[-1]


def test_uvicorns_lines(parity):
    def observe(server):
        visit(server)
        server.wait_for_log("GET /logs")
        return lines(server.log, "mark|GET|Exception in|^ValueError")

    seen = parity.compare("uvicorn app:asgi --log-level debug --use-colors --access-log", observe)
    assert len(seen) == 10
    assert "\x1b[" in seen[0]
