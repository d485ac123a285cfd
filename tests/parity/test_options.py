"""Each option of gunicorn does here what it does there, unless the manual says otherwise."""

import json
import os
import re
import signal
import stat
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import uvicorn
from gunicorn.config import KNOWN_SETTINGS
from websockets.exceptions import ConnectionClosed

from rollcluster.config.options import RULES, RUN_SWITCHES, Ignored, Refused, fields_by_flag
from tests.support.site import UnixConnection, is_alive, until
from tests.support.websocket import connect_websocket

MIRROR = """
    import json, os, socket, struct, sys, time

    def listener():
        for fd in map(int, os.listdir("/proc/self/fd")):
            try:
                sock = socket.socket(fileno=os.dup(fd))
            except OSError:
                continue
            with sock:
                if sock.family == socket.AF_INET and sock.getsockopt(1, socket.SO_ACCEPTCONN):
                    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 32)
                    return struct.unpack("28xI", info)[0], sock.getsockopt(1, socket.SO_REUSEPORT)

    def answer(expression, request):
        result = eval(expression or "None", globals(), {"r": request})
        return json.dumps({"result": result}).encode()

    def app(environ, start_response):
        body = answer(environ["wsgi.input"].read(), environ)
        start_response("200 OK", [("Content-Length", str(len(body)))])
        return [body]

    async def asgi(scope, receive, send):
        event = await receive()
        if scope["type"] == "lifespan":
            os.environ["STARTED"] = "yes"
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await send({"type": "lifespan.shutdown.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.accept"})
            while text := (await receive()).get("text"):
                await send({"type": "websocket.send", "text": answer(text, scope).decode()})
        else:
            body = event.get("body", b"")
            while event.get("more_body"):
                body += (event := await receive()).get("body", b"")
            body = answer(body, scope)
            headers = [(b"content-length", b"%d" % len(body))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body})
"""
LOOP = "type(__import__('asyncio').get_running_loop()).__module__.split('.')[0]"


def ask(server, expression, path="/", **headers):
    status, text = server.request(path, expression.encode(), headers)
    return json.loads(text)["result"] if status == 200 else status


def is_closed_within(connection, seconds):
    connection.sock.settimeout(seconds)
    with suppress(TimeoutError):
        return connection.sock.recv(1) == b""
    return False


def close_code(server, text):
    with connect_websocket(f"ws://127.0.0.1:{server.port}/") as websocket:
        websocket.send(text)
        with pytest.raises(ConnectionClosed) as closed:
            websocket.recv(30)
    return closed.value.rcvd.code


def test_every_option_has_a_scenario_or_a_row_in_the_table():
    scenarios = "".join(file.read_text() for file in Path(__file__).parent.glob("test_*.py"))
    options = {
        (each.cli or [each.name])[-1]: [each.name, *(each.cli or ())] for each in KNOWN_SETTINGS
    }
    for each in uvicorn.main.params[1:]:
        options.setdefault(each.opts[0], []).extend([*each.opts, *each.secondary_opts])
    del options["--version"]
    assert options.keys() - {*RULES, *fields_by_flag(), *RUN_SWITCHES} == set()

    def has_scenario(name):
        pattern = rf"(?<![\w-]){name}(?![\w-])" if name[0] == "-" else rf"\b{name}( = |\()"
        return re.search(pattern, scenarios)

    missing = [
        flag
        for flag, names in options.items()
        if not isinstance(RULES.get(flag), Ignored | Refused) and not any(map(has_scenario, names))
    ]
    assert missing == []


def test_defaults(parity):
    parity.write("app.py", MIRROR)

    def observe(server):
        marks = "os.path.basename(sys.argv[0]), sys.argv[1], os.environ['SERVER_SOFTWARE']"
        forwarded = {"X-Forwarded-For": "10.0.0.5", "X-Forwarded-Proto": "https"}
        with UnixConnection(server.site.path / "s") as connection:
            scheme = connection.get("/", b"r['wsgi.url_scheme']", forwarded)["result"]
        return {
            "marks": ask(server, f"{marks}, r['SERVER_SOFTWARE']"),
            "workers": len({ask(server, "os.getpid()") for _ in range(20)}),
            "/reload": ask(server, "r['PATH_INFO']", "/reload"),
            "client": ask(server, "r['REMOTE_ADDR'], r['wsgi.url_scheme']", **forwarded),
            "socket": (scheme, stat.S_IMODE((server.site.path / "s").stat().st_mode)),
            "access log": "POST /" in server.log,
        }

    line = "gunicorn app:app -b unix:s --bind 127.0.0.1:{port}"
    seen = parity.compare(line, observe)
    assert (seen["marks"][0], seen["workers"], seen["socket"]) == ("gunicorn", 1, ("https", 0o777))


@pytest.mark.new_peers
def test_process_and_sockets(parity):
    parity.write("src/app.py", MIRROR)
    parity.write("lib/shade.py", "NAME = 'red'")

    def observe(server):
        path = server.site.path
        with UnixConnection(path / "src/s") as connection:
            connection.get()
            is_closed = is_closed_within(connection, 20)
        return {
            "directory": os.path.relpath(ask(server, "os.getcwd()"), path),
            "seen": ask(server, "__import__('shade').NAME, os.environ['A'], r['wsgi.multithread']"),
            "listener": ask(server, "listener()[0]"),
            "mode": stat.S_IMODE((path / "src/s").stat().st_mode),
            "pid": int((path / "src/pid").read_text()) == server.pid,
            "title": "shop" in psutil.Process(server.pid).cmdline()[0],
            "control": until((path / "src/ctl").is_socket),
            "closed": is_closed,
            "line": [server.request("/" + "x" * size)[0] for size in (80, 120)],
            "fields": [ask(server, "1", **{f"A{i}": "b" for i in range(n)}) for n in (2, 9)],
            "field": [ask(server, "1", A="b" * size) for size in (60, 90)],
        }

    seen = parity.compare(
        "gunicorn app:app --chdir src --pythonpath ../lib -b unix:s -b 127.0.0.1:{port} -w 2 "
        "--worker-class gthread --threads 2 --worker-connections 50 --env A=1,2 --backlog 77 "
        "--umask 007 --pid pid --name shop --control-socket ctl --keep-alive 1 "
        "--limit-request-line 100 --limit-request-fields 8 --limit-request-field_size 80",
        observe,
    )
    assert seen["seen"] == ["red", "1,2", True]
    assert (seen["listener"], seen["mode"], seen["fields"]) == (77, 0o770, [1, 431])


def test_what_proxies_may_say(parity):
    parity.write("app.py", MIRROR)
    parity.write(
        "conf.py",
        """
        wsgi_app = "app:app"
        default_proc_name = "shop"
        tmp_upload_dir = "/tmp"
        secure_scheme_headers = {"X-FORWARDED-PORT": "443", "X-FORWARDED-PROTO": "https"}
        """,
    )

    def observe(server):
        scheme = "r['wsgi.url_scheme'], r['REMOTE_ADDR']"
        return [
            ask(server, scheme, **{"X-Forwarded-Port": "443", "X-Forwarded-For": "10.0.0.5"}),
            ask(server, scheme, **{"X-Forwarded-Ssl": "on"}),
            ask(server, scheme, **{"X-Forwarded-Port": "80", "X-Forwarded-Proto": "https"}),
            ask(server, "r['HTTP_REMOTE_USER']", REMOTE_USER="ann"),
            ask(server, "1", SCRIPT_NAME="/a"),
            ask(server, "listener()[1]"),
        ]

    line = "gunicorn --config conf.py --forwarded-allow-ips * --forwarder-headers REMOTE_USER"
    seen = parity.compare(f"{line} --header-map refuse --reuse-port --worker-tmp-dir .", observe)
    assert seen == [["https", "127.0.0.1"], ["http", "127.0.0.1"], 400, "ann", 400, 1]


def test_underscores_recycling_and_timeouts(parity):
    parity.write("app.py", MIRROR + "\n    IMPORTER = os.getpid()")

    def observe(server):
        pids = [ask(server, "os.getpid()") for _ in range(5)]
        return {
            "requests of the first worker": 2 <= pids.count(pids[0]) <= 3,
            "preloaded": ask(server, "IMPORTER != os.getpid()"),
            "underscore": ask(server, "r.get('HTTP_API_KEY')", api_key="k"),
            "hang": ask(server, "time.sleep(60)") // 100,
            "afterwards": ask(server, "1"),
        }

    seen = parity.compare(
        "gunicorn app:app --preload --max-requests 2 --max-requests-jitter 1 --timeout 1 "
        "--graceful-timeout 1 --header-map dangerous",
        observe,
    )
    assert list(seen.values()) == [True, True, "k", 5, 1]


@pytest.mark.new_peers
def test_gunicorns_own_asgi_worker(parity):
    parity.write("app.py", MIRROR)

    def observe(server):
        expression = f"r['root_path'], r['client'][0], os.environ.get('STARTED'), {LOOP}"
        seen = ask(server, expression, "/?a=1", **{"X-Forwarded-For": "10.0.0.5", "Referer": "/b"})
        lines = until(lambda: re.findall("^access (.*)", server.log, re.MULTILINE))
        return seen, lines[0], close_code(server, "1" * 200)

    seen = parity.compare(
        "gunicorn app:asgi -k asgi --asgi-loop asyncio --asgi-lifespan off --root-path /shop "
        "--websocket-max-message-size 100 --access-logfile - "
        "--access-logformat 'access %(h)s %(m)s %(q)s %(s)s %(b)s %(f)s %({content-length}o)s'",
        observe,
    )
    assert seen[0] == ["/shop", "127.0.0.1", None, "asyncio"]


def test_a_subclass_of_uvicorns_worker(parity):
    parity.write("app.py", MIRROR)
    parity.write(
        "gunicorn.conf.py",
        """
        from uvicorn.workers import UvicornWorker

        class Worker(UvicornWorker):
            CONFIG_KWARGS = {
                "lifespan": "off", "http": "h11", "loop": "asyncio", "root_path": "/shop",
                "headers": [["Pragma", "no-cache"]], "port": 1, "log_config": None,
            }

        worker_class = "__config__.Worker"
        accesslog = "-"
        limit_request_line = 50
        threads = 4
        """,
    )

    def observe(server):
        with server.connect() as connection:
            expression = f"r['path'], r['client'], os.environ.get('STARTED'), {LOOP}"
            headers = {"X-Forwarded-For": "10.0.0.5"}
            connection.request("POST", "/" + "x" * 60, expression, headers)
            response = connection.getresponse()
            body = json.load(response)["result"]
        lines = until(lambda: [line for line in server.log.splitlines() if "POST" in line])
        return body, response.getheader("Pragma"), response.getheader("Server"), lines

    seen = parity.compare("gunicorn app:asgi", observe)
    assert seen[0][1:] == [["10.0.0.5", 0], None, "asyncio"]


@pytest.mark.thorough
def test_checking_and_printing_the_settings(parity):
    parity.write("app.py", MIRROR)

    def observe(server):
        code = server.wait()
        return bool(code), re.findall(r"^(?:workers|keepalive) += .*", server.log, re.MULTILINE)

    code, lines = parity.compare("gunicorn app:app -w 3 --print-config", observe)
    assert (code, len(lines)) == (False, 2)
    assert parity.compare("gunicorn app:nothing --check-config", observe) == (True, [])


@pytest.mark.thorough
def test_a_daemon_that_reloads_on_changes(parity):
    parity.write("app.py", MIRROR + "\n    TEXT = open('page.txt').read(); print('up', flush=True)")
    parity.write("page.txt", "old")

    def observe(server):
        def answers(text):
            with suppress(OSError):
                return ask(server, "TEXT") == text

        code = server.wait()
        until(lambda: answers("old"))
        master = psutil.Process(int((server.site.path / "pid").read_text()))
        try:
            until(
                lambda: (server.site.write("page.txt", "new") and time.sleep(1.5)) or answers("new")
            )
        finally:
            master.send_signal(signal.SIGTERM)
            until(lambda: not is_alive(master))
        return code, "up\n" in server.log

    line = "gunicorn app:app --daemon --enable-stdio-inheritance -p pid --reload"
    flags = "--reload-engine poll --reload-extra-file page.txt"
    assert parity.compare(f"{line} {flags}", observe, wait=False) == (0, True)


@pytest.mark.thorough
def test_paste_and_spew(parity):
    parity.write(
        "shop.py",
        """
        def make(defaults, **own):
            def app(environ, start_response):
                start_response("200 OK", [])
                return [f"{defaults['colour']} {own['size']}".encode()]
            return app
        """,
    )
    parity.write("site.ini", "[app:main]\nuse = call:shop:make\nsize = 3")
    line = "gunicorn --paster site.ini --paste-global colour=red"
    assert parity.compare(line, lambda server: server.request()) == (200, "red 3")

    def is_traced(server):
        server.request()
        return until(lambda: 'start_response("200 OK", [])' in server.log)

    assert parity.compare(
        "gunicorn shop:make({'colour':1},size=2) --spew".replace("'", "\\'"), is_traced
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its group")
def test_user_and_group(parity):
    parity.write("app.py", MIRROR)
    line = "gunicorn app:app --user root --group 100124"
    assert parity.compare(line, lambda server: ask(server, "os.getuid(), os.getgid()")) == [
        0,
        100124,
    ]


@pytest.mark.parametrize(
    ("flags", "how", "version"),
    [
        ("--proxy-protocol v1 --proxy-allow-from 127.0.0.0/8", "--haproxy-protocol", "HTTP/1.1"),
        (
            "--http-protocols h2,h1 --http2-cleartext prior-knowledge",
            "--http2-prior-knowledge",
            "HTTP/2.0",
        ),
    ],
    ids=["proxy", "http2"],
)
@pytest.mark.new_peers
def test_the_proxy_protocol_and_http2(parity, flags, how, version):
    parity.write("app.py", MIRROR)

    def observe(server):
        names = "SERVER_PROTOCOL", "REMOTE_ADDR", "wsgi.url_scheme", "PROXY_PROTOCOL", "PROXY_ADDR"
        command = f"curl --noproxy * --interface 127.0.0.7 -H X-Forwarded-Proto:https {how} -d"
        words = f"list(map(r.get, {names}))", f"127.0.0.1:{server.port}"
        return json.loads(server.site.execute(*command.split(), *words).stdout)["result"]

    line = f"gunicorn app:app -k gthread --forwarded-allow-ips 127.0.0.7 {flags}"
    assert parity.compare(line, observe)[:3] == [version, "127.0.0.7", "https"]
