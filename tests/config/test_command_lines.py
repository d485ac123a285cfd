"""What people type for gunicorn and uvicorn works, is ignored with a line, or is refused."""

import json
import os
import shlex
import signal
import socket
from types import SimpleNamespace

import psutil
import pytest

from rollcluster.config.apart import apart
from rollcluster.config.line import read_line
from rollcluster.config.load import load
from rollcluster.config.options import check
from rollcluster.config.watching import Watched
from rollcluster.errors import ConfigError
from tests.support.site import Connection, UnixConnection, free_port, is_alive, until


def on_new_peers(*values):
    return pytest.param(*values, marks=pytest.mark.new_peers)


@pytest.fixture
def typed(tmp_path, monkeypatch):
    """Reads a line as its command does, and then as a template does."""
    monkeypatch.chdir(tmp_path)

    def typed(line="", command="run", **environ):
        read = apart(lambda: read_line(command, shlex.split(line), str(tmp_path)), environ)
        loaded = load(read.given, environ)
        assert loaded.settings == read.settings
        return SimpleNamespace(app=read.app, **loaded._asdict())

    return typed


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--preload app:app", {"preload": "always"}),
        ("app:app --preload never -w4", {"preload": "never", "workers": 4}),
        ("--log-file - --log-level TRACE", {"log_file": "-", "log_level": "debug"}),
        ("--name 'My App - Python'", {"name": "My-App-Python"}),
        ("-b unix:a -m 007", {"socket_mode": "770"}),
        ("--host :: --uds a", {"bind": ("unix:a",), "socket_mode": "666"}),
        ("--socket-mode 600 --uds a", {"socket_mode": "600"}),
        ("--proxy-protocol app:app --http2", {"proxy_protocol": "auto", "http2": True}),
        on_new_peers(
            "--proxy-protocol v2 --http-protocols h2,h1", {"proxy_protocol": "v2", "http2": True}
        ),
        ("--host ::", {"bind": ("[::]:8000",)}),
        ("--no-proxy-headers --forwarded-allow-ips '*'", {"forwarded_allow_ips": ()}),
        ("--ws-per-message-deflate False app:app", {"ws_per_message_deflate": False}),
        ("--no-server-header --keep-alive=0", {"server_header": False, "keep_alive": 0}),
        ("-e A=1,2 --env B==", {"raw_env": ("A=1,2", "B==")}),
        ("-k uvicorn.workers.UvicornWorker --threads 8", {"threads": 1}),
        ("-k uvicorn_worker.UvicornH11Worker --threads 8", {"threads": 1}),
        ("-k gthread --threads 8", {"threads": 8}),
        on_new_peers(
            "--umask 0 --protocol http --ssl-cert-reqs 2",
            {"socket_mode": "777", "cert_reqs": "required"},
        ),
        ("--header a:b,c --header 'd: e'", {"header": ("a:b,c", "d: e")}),
    ],
)
def test_flags_become_settings(typed, line, expected):
    settings = typed(line).settings
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-k eventlet", "eventlet is not supported.* use the worker class gevent"),
        ("-k gunicorn.workers.geventlet.EventletWorker", "dropped eventlet"),
        ("-k tornado", "tornado is not supported.* remove it"),
        on_new_peers(
            "--protocol uwsgi --strip-header-spaces", "(?s)proxy_pass.*correct the client"
        ),
        ("--header 'a b:c'", "it takes Name:value"),
        ("--ws-max-queue many", "'many' is not a valid integer"),
        ("--engine granian", "--stream-uploads"),
        ("-e hunter2", r"^raw_env \(from a flag\): it takes NAME=value"),
        on_new_peers("--http-protocols h3,h1", "Invalid protocol 'h3'"),
        ("--proxy-allow-from balancer", "give addresses"),
        ("--max-request 5", "in full, as --max-requests or --max-requests-jitter"),
        ("--worker_class sync", "did you mean '--worker-class'"),
        ("--worker-cheese 5", "see `rollcluster run --help`"),
        ("--workers --reload", "--workers .* needs a value"),
        ("app:app extra", "unknown argument 'extra'"),
    ],
)
def test_a_refusal_gives_the_remedy(typed, line, message):
    with pytest.raises(ConfigError, match=message):
        typed(line)


def test_a_peers_name_as_a_keyword_gets_its_own_advice():
    for name, advice in ("http_parser", "remove it"), ("loglevel", "called log_level"):
        with pytest.raises(ConfigError, match=advice):
            check({name: "1"}, "given")


@pytest.mark.new_peers
def test_the_peers_variables_rank_below_ours_and_are_named_in_the_log(typed):
    environ = {
        "GUNICORN_CMD_ARGS": "--workers=3 --timeout 9 --threads 2 --http-parser 'fast'",
        "UVICORN_HOST": "::1",
        "UVICORN_PORT": "tcp://10.0.0.1:80",
        "UVICORN_PROXY_HEADERS": "false",
        "UVICORN_RELOAD_INCLUDES": "*.html *.css",
        "UVICORN_APP": "shop:app",
        "UVICORN_THREADS": "is not uvicorn's",
        "ROLLCLUSTER_TIMEOUT": "10",
    }
    loaded = typed("-w 4", **environ)
    settings = loaded.settings
    assert (settings.workers, settings.timeout, settings.threads) == (4, 10, 2)
    assert (settings.bind, settings.forwarded_allow_ips) == (("[::1]:8000",), ())
    assert settings.reload_include == ("*.html", "*.css")
    assert [note.partition(":")[0] for note in loaded.notes] == [
        "settings from UVICORN_ variables",
        "--http-parser (from GUNICORN_CMD_ARGS) has no effect here",
        "settings from GUNICORN_CMD_ARGS",
    ]
    assert loaded.app == "shop:app"
    assert load({}, environ).settings.threads == 1  # as under start()


def test_gunicorns_file_follows_the_rules_for_its_flags(typed, tmp_path):
    (tmp_path / "rollcluster.toml").write_text("workers = 9\nmax_age = 5")
    (tmp_path / ".env").write_text("THREADS=3")
    (tmp_path / "gunicorn.conf.py").write_text(
        "import os\n"
        "host = 'a variable of its own'; print('hello'); os.environ['A'] = 'a'\n"
        "bind = ['unix:a', ':1']; workers = 1; keepalive = 2\n"
        "threads = int(os.environ['THREADS']); timeout = 5; preload_app = True; errorlog = '-'\n"
        "daemon = False; umask = 0; user = None; cert_reqs = 0; max_requests_jitter = 5\n"
        "raw_env = ['B=b']; group = 0; sendfile = True\n"
    )
    assert "gunicorn.conf.py is here, but is not read" in typed().warnings[0]
    loaded = typed("-c gunicorn.conf.py -t 7 --env-file .env")
    settings = loaded.settings
    assert (settings.bind, settings.workers, settings.threads) == (("unix:a", ":1"), 1, 3)
    assert (settings.keep_alive, settings.timeout, settings.max_age) == (2, 7, 5)
    assert (settings.preload, settings.socket_mode, settings.user) == ("always", "660", None)
    assert loaded.variables == {"A": "a", "B": "b", "THREADS": "3"}
    assert loaded.notes == loaded.warnings == []


def test_the_three_commands_differ_only_in_their_defaults(typed, tmp_path):
    def summary(command, line="", **environ):
        found = typed(f"app:app {line}", command, **environ).settings
        return found.workers, found.bind[0], found.control_path, found.access_log, found.timeout

    assert summary("run", PORT="1") == (None, "0.0.0.0:1", "/reload", False, 30)
    assert summary("gunicorn", PORT="1", UVICORN_WORKERS="5") == (1, "0.0.0.0:1", "off", False, 30)
    assert summary("uvicorn", PORT="1", GUNICORN_CMD_ARGS="-w5")[:2] == (1, "127.0.0.1:8000")
    assert summary("uvicorn", WEB_CONCURRENCY="3") == (3, "127.0.0.1:8000", "off", True, 0)
    assert summary("uvicorn", "--reload --workers 3")[0] == 1
    (tmp_path / "rollcluster.toml").write_text("workers = 9\ncontrol_path = '/r'\ntimeout = 4")
    (tmp_path / "gunicorn.conf.py").write_text("timeout = 5")
    for command, timeout in ("run", 4), ("gunicorn", 5), ("uvicorn", 4):
        expected = 9, "127.0.0.1:2", "/r", True, timeout
        assert summary(command, "--port 2 --access-log --canary 1") == expected
    assert summary("gunicorn", "--time 6", ROLLCLUSTER_TIMEOUT="7")[4] == 6  # abbreviated


def test_the_environment_file_is_the_apps_own(typed, tmp_path):
    (tmp_path / ".env").write_text("PORT=5432\nUVICORN_HOST=::\nnot a line\nWEB_CONCURRENCY=2")
    loaded = typed("app:app --env-file .env", "uvicorn")
    assert (loaded.settings.bind, loaded.settings.workers) == (("127.0.0.1:8000",), 2)
    assert loaded.warnings == [".env, line 3: expected NAME=value; correct the line"]
    (tmp_path / ".env").write_text("PORT=5432\nUVICORN_HOST=::")
    assert typed("--env-file .env").settings.bind == ("127.0.0.1:8000",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        on_new_peers("protocol = 'uwsgi'", r"protocol \(in conf.py\) is not supported"),
        ("import os; os._exit(0)", "ended the process"),
        ("\n1 / 0", r"ZeroDivisionError: division by zero \(line 2\)"),
        ("workers = 'many'", "'many' for workers"),
    ],
    ids=["refused", "exits", "raises", "invalid"],
)
def test_a_bad_gunicorn_file_is_refused(typed, tmp_path, text, message):
    (tmp_path / "conf.py").write_text(text)
    with pytest.raises(ConfigError, match=message):
        typed("-c conf.py")


@pytest.mark.new_peers
def test_a_gunicorn_file_runs_outside_the_master_and_again_at_each_reload(site):
    def write_file(colour):
        site.write(
            "deploy/gunicorn.py",
            f"""
            import os
            open(os.environ["NOTES"] + "/readers", "a").write(f"{{os.getpid()}}\\n")
            chdir, wsgi_app, pythonpath = "src", "probe:wsgi", "../lib"
            bind, workers, http_parser = "127.0.0.1:0", 1, "fast"
            raw_env, logconfig_json = ["COLOUR={colour}"], "../logging.json"
            """,
        )

    write_file("red")
    site.deploy(1, "import logging, shade; logging.getLogger('shop').info('hello')", into="src")
    site.write("lib/shade.py", "import os; COLOUR = os.environ['COLOUR']")
    handlers = {"file": {"class": "logging.FileHandler", "filename": "../shop.log"}}
    root = {"level": "INFO", "handlers": ["file"]}
    site.write("logging.json", json.dumps({"handlers": handlers, "root": root}))
    cluster = site.run("", "-c", "deploy/gunicorn.py", "--preload=never", workers=None, bind=None)
    assert cluster.eval("shade.COLOUR") == "red"
    assert "hello" in (site.path / "shop.log").read_text()
    cluster.assert_logged("http_parser (in deploy/gunicorn.py) has no effect", times=1)

    write_file("tan")
    (first,) = cluster.pids()
    os.kill(first, signal.SIGKILL)
    until(lambda: cluster.pids() not in ([], [first]))
    assert cluster.eval("shade.COLOUR") == "red"
    cluster.reload()
    assert cluster.eval("shade.COLOUR") == "tan"
    assert "cannot change" not in cluster.log
    assert str(cluster.pid) not in site.notes("readers")


def test_what_reload_watches(typed, tmp_path):
    for name in "src", "pages":
        (tmp_path / name).mkdir()
    flags = "--reload --reload-dir src --reload-include '*.html' --reload-exclude src/tests"
    watched = Watched(str(tmp_path), typed(f"{flags} --reload-extra-file pages/a.txt").settings)
    assert watched.directories == [str(tmp_path / "src"), str(tmp_path / "pages")]
    heard = ["src/a.py", "src/b/c.html", "pages/a.txt"]
    unheard = ["src/tests/a.py", "src/a.txt", "pages/a.py", "src/node_modules/a.html"]
    assert [path for path in heard + unheard if watched(None, str(tmp_path / path))] == heard


def test_a_daemon_reports_its_start_and_captures_output(site):
    site.deploy(1, "print('imported', flush=True)")
    port = free_port()
    flags = "-D", f"--port={port}", "-w1", "--pid=pid", "--log-file=log", "--capture-output"
    failed = site.cli("run", "probe:nothing", *flags)
    assert (failed.returncode, "see log" in failed.stderr) == (2, True)
    site.cli("run", "probe:wsgi", *flags).check_returncode()
    master = psutil.Process(int((site.path / "pid").read_text()))
    try:
        with Connection("127.0.0.1", port) as connection:
            assert connection.get()["version"] == 1
    finally:
        master.send_signal(signal.SIGTERM)
    until(lambda: not is_alive(master))
    assert (site.path / "log").read_text().count("imported\n") == 2


def test_check_config_imports_the_app_and_serves_nothing(site):
    site.deploy()
    result = site.cli("run", "probe:wsgi", "--print-config", "-w3", "--token=not-to-be-shown")
    assert (result.returncode, "workers = 3\n" in result.stdout) == (0, True)
    assert "not-to-be-shown" not in result.stdout
    site.deploy(2, "1 / 0")
    result = site.cli("run", "probe:wsgi", "--check-config")
    assert (result.returncode, "ZeroDivisionError" in result.stderr) == (3, True)


def test_an_inherited_socket_is_served(site):
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind(str(site.path / "app.sock"))
        site.run("asgi", "--fd=0", bind=None, workers=1, stdin=sock)
    with UnixConnection(site.path / "app.sock") as connection:
        assert connection.eval("os.readlink('/proc/self/fd/0')") == os.devnull
