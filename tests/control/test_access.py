"""Who may steer."""

import base64
import json
import socket
import sys

import pytest

from rollcluster.wire.tasks import MAX_PAYLOAD
from tests.support.site import Connection, until

FETCH = (
    "import http.client as h, sys; {before}; c = h.HTTPConnection('127.0.0.1', {port}); "
    "c.request('POST', '/reload'); print(c.getresponse().status)"
)


def curl(cluster, path="/reload", *headers):
    flags = [f"-H{header}" for header in headers]
    result = cluster.site.execute(
        "curl", "-w%{http_code}", *flags, f"localhost:{cluster.port}{path}"
    )
    return int(result.stdout[-3:]), result.stdout[:-3]


def test_only_a_plain_local_command_steers_without_the_token(site, interface):
    site.deploy(1, "def status(path): note('paths', path); return 200")
    cluster = site.run(interface)
    for header in (
        "X-Forwarded-For: 127.0.0.1",
        "Forwarded: for=127.0.0.1",
        "Host: shop.example",
        "Origin: http://shop.example",
        "Sec-Fetch-Site: cross-site",
        "Authorization: Bearer wrong",
    ):
        for path in "/reload", "/reload-reset":
            status, body = curl(cluster, path, header)
            assert (status, "rollcluster token" in body) == (403, True), header
    assert curl(cluster, "/%72eload", "Via: proxy")[0] == 403

    proxy = FETCH.format(port=cluster.port, before="s = h.socket.create_server(('127.0.0.1', 0))")
    assert site.execute(sys.executable, "-c", proxy).stdout == "403\n"
    with socket.create_server(("127.0.0.1", 0)) as far_end:
        connected = f"s = h.socket.create_connection({far_end.getsockname()})"
        tunnel = FETCH.format(port=cluster.port, before=connected)
        assert site.execute(sys.executable, "-c", tunnel).stdout == "403\n"
    parent = (
        "import socket, subprocess, sys; s = socket.create_server(('127.0.0.1', 0)); "
        "subprocess.run(sys.argv[1:])"
    )
    child = sys.executable, "-c", FETCH.format(port=cluster.port, before="0")
    assert site.execute(sys.executable, "-c", parent, *child).stdout == "403\n"
    cluster.eval(f"os.system('(curl -s localhost:{cluster.port}/reload > inside) &')")
    until(
        lambda: (site.path / "inside").exists() and "may not" in (site.path / "inside").read_text()
    )

    assert "reload requested" not in cluster.log
    assert site.notes("paths") == ["/eval"]
    status, body = curl(cluster)
    assert (status, json.loads(body)) == (202, {"generation": 2, "state": "running"})


@pytest.mark.parametrize("flag", ["--profile=production", "--token=chosen-by-hand"])
def test_production_or_a_chosen_token_asks_everyone_for_it(site, flag):
    cluster = site.run("asgi", flag)
    assert curl(cluster)[0] == 403
    token = site.cli("token").stdout.strip()
    assert curl(cluster, "/reload", f"Authorization: Bearer {token}", "Via: proxy")[0] == 202


def test_the_control_path_can_move_or_go(site, interface):
    site.write("rollcluster.toml", "control_path = '/-/roll'")
    cluster = site.run(interface)
    assert cluster.get("/reload")["version"] == 1
    assert curl(cluster, "/-/roll-reset")[0] == 200
    site.write("rollcluster.toml", "control_path = 'off'")
    assert curl(cluster, "/-/roll?wait=1")[0] == 200
    assert cluster.get("/-/roll")["generation"] == 2


def test_every_admin_route_needs_the_token_and_other_sites_cannot_ride_a_login(site):
    cluster = site.run("asgi", "--admin=127.0.0.1:0", "--token=chosen-by-hand")

    def ask(path, body=None, **headers):
        with Connection(cluster.status()["admin"].removeprefix("http://")) as connection:
            return connection.exchange(path, body, headers)[0]

    basic = "Basic " + base64.b64encode(b":chosen-by-hand").decode()
    for path in "/", "/status", "/metrics", "/token", "/reload", "/stop", "/nothing":
        assert ask(path) == ask(path, b"", Authorization="Bearer wrong") == 401
    assert ask("/status", Authorization=basic) == 200
    assert ask("/reload", Authorization=basic) == ask("/stop", b"", Authorization=basic) == 403
    assert "reload requested" not in cluster.log
    assert ask("/scale", b"{", Authorization="Bearer chosen-by-hand") == 400
    assert ask("/reload?wait=1", b"", Authorization="Bearer chosen-by-hand") == 200


def test_a_runtime_directory_that_others_can_enter_is_refused(site):
    site.deploy()
    (site.base / "run").mkdir(0o755)
    assert "mode 700" in site.cli("run", "probe:wsgi", "--port=0").stderr


def test_the_admin_port_speaks_http_to_ordinary_and_to_faulty_clients(site):
    site.write("rollcluster.toml", "[services.jobs]\nmodule = 'jobs'\nworkers = 1")
    cluster = site.run("wsgi", "--admin=127.0.0.1:0", "--token=chosen-by-hand", workers=1)
    admin = cluster.status()["admin"]

    def curl(path, *flags):
        token = "-H", "Authorization: Bearer chosen-by-hand"
        text = site.execute("curl", "-s", "-w", "%{http_code}", *token, *flags, admin + path).stdout
        return int(text[-3:]), text[:-3]

    site.write("large", large := json.dumps("x" * 3_000_000))
    (site.path / "huge").write_bytes(bytes(MAX_PAYLOAD + 1))
    for framing in "X-Plain: 1", "Transfer-Encoding: chunked":
        assert curl("/tasks/jobs.echo", "-H", framing, "--data-binary", "@large") == (200, large)
        assert curl("/tasks/jobs.echo", "-H", framing, "--data-binary", "@huge")[0] == 413
    assert curl("/ready", "--head")[0] == curl("/ready", "--http2")[0] == 200
    assert [curl(path)[0] for path in ("/stop", "/nothing", "/rollouts/9")] == [405, 404, 404]
    assert curl("/ready", "-H", "X-Long: " + "x" * 100_000)[0] == 400
    assert curl("/ready", "-X", "no method")[0] == 400
    with socket.create_connection(("127.0.0.1", admin.rpartition(":")[2])) as silent:
        silent.sendall(b"GET /rea")
        assert cluster.stop() == 0
    assert "Traceback" not in cluster.log
