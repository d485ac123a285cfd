"""Under systemd's protocols, behind nginx, and as the container examples run it."""

import json
import re
import shlex
import signal
import socket
import sys

import pytest
import yaml
from websockets.exceptions import ConnectionClosed

from rollcluster.config.flags import read_flags
from rollcluster.master.processes.monitor import SHUTDOWN_ALLOWANCE
from rollcluster.settings import Settings
from tests.support.deployment import EXAMPLES, activate, read_unit, start_nginx
from tests.support.site import COMMAND, Connection, UnixConnection, until
from tests.support.traffic import Traffic
from tests.support.websocket import connect_websocket

POD = next(yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text()))["spec"]["template"][
    "spec"
]


def test_systemd_hears_of_readiness_reloads_and_the_stop(site):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(site.base / "notify"))
        systemd.settimeout(30)
        systemd.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)

        def notice(skip="WATCHDOG=1"):
            data, ((_, _, sender),), _, _ = systemd.recvmsg(4096, 64)
            assert int.from_bytes(sender[:4], sys.byteorder) == cluster.pid
            return notice() if data.decode() == skip else data.decode()

        site.deploy(1, "def in_factory(): wait_for_note('go')")
        env = {"NOTIFY_SOCKET": str(site.base / "notify"), "WATCHDOG_USEC": "1500000"}
        cluster = site.run("asgi", env=env, wait=False)
        assert [notice(skip=None) for _ in range(3)] == ["WATCHDOG=1"] * 3
        site.note("go")
        assert notice().startswith("READY=1\n")
        assert len(cluster.wait_until_serving().workers()) == 2
        assert cluster.eval("os.getenv('NOTIFY_SOCKET')") is None
        for code, status in ("", "generation 2 is serving"), ("1 / 0", "failed: ZeroDivisionError"):
            site.deploy(2, code)
            cluster.try_reload()
            assert notice().startswith("RELOADING=1\nMONOTONIC_USEC=")
            ready = notice()
            assert ready.startswith("READY=1\n")
            assert status in ready
        cluster.stop()
        assert notice() == "STOPPING=1"


def test_an_activated_socket_outlasts_a_restart(site, interface):
    site.deploy()
    site.write("main.py", f"import probe, rollcluster; rollcluster.start(probe.create_{interface})")
    path = site.path / "app.sock"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        cluster = activate(site, listener, [COMMAND, "run", f"probe:{interface}"])
        assert cluster.status()["listening"] == [f"unix:{path}"]
        cluster.reload()
        assert cluster.stop() == 0
        between = UnixConnection(path)
        between.request("GET", "/")
        cluster = activate(site, listener, [sys.executable, "main.py"])
        assert between.getresponse().status == 200
        assert cluster.status()["templates"]
        assert UnixConnection(path).eval("os.getenv('LISTEN_FDS')") is None


def behind_nginx(site):
    server = (EXAMPLES / "nginx.conf").read_text()
    return start_nginx(site, server.replace("/run/shop.sock", f"{site.path}/app.sock"))


def test_reloads_behind_nginx_with_upstream_keep_alive_give_no_502(site, interface):
    cluster = site.run(interface, bind="unix:app.sock")
    nginx, port = behind_nginx(site)
    with Connection("127.0.0.1", port) as connection:
        connection.get()
        until(lambda: sum(worker["connections"] for worker in cluster.workers()) == 1)
    with Traffic(port, busy=6) as traffic:
        for version in range(2, 6):
            site.deploy(version)
            cluster.reload()
        traffic.wait_for()
    traffic.assert_lossless(site)
    assert 5 in traffic.versions()
    assert nginx.log == ""
    assert site.execute("curl", "-w%{http_code}", f"localhost:{port}/reload").stdout.endswith("403")


def test_websockets_streams_and_uploads_pass_through_nginx(site):
    code = """
        async def quiet_after_one_event(scope, receive, send):
            if scope.get("path") != "/events":
                return await sys.modules["probe"].asgi(scope, receive, send)
            length = [(b"content-length", b"16")]  # chunks would get past nginx's buffer anyway
            await send({"type": "http.response.start", "status": 200, "headers": length})
            await send({"type": "http.response.body", "body": b"data: 1\\n", "more_body": True})
            await asyncio.to_thread(wait_for_note, "heard")
            await send({"type": "http.response.body", "body": b"data: 2\\n"})
    """
    site.deploy(1, code)
    site.write("site_app.py", "import probe; from release import quiet_after_one_event as app")
    cluster = site.run("site_app:app", bind="unix:app.sock", workers=1)
    _, port = behind_nginx(site)
    with Connection("127.0.0.1", port, timeout=10) as connection:
        assert connection.get("/", b"x" * 2**21)["length"] == 2**21
        connection.request("GET", "/events")
        assert connection.getresponse().readline() == b"data: 1\n"
        site.note("heard")
    with connect_websocket(f"ws://127.0.0.1:{port}/") as websocket:
        websocket.send("hello")
        assert websocket.recv(20) == "1: hello"
        cluster.reload()
        assert websocket.recv(20) == "goodbye"
        with pytest.raises(ConnectionClosed, match="1012"):
            websocket.recv(20)


def test_each_example_gives_a_stop_the_time_that_it_can_take():
    service = read_unit(EXAMPLES / "shop.service", "Service")
    docker = re.search("^CMD (.*)", (EXAMPLES / "Dockerfile").read_text(), re.M)[1]
    for command, killed_after in [
        (shlex.split(service["ExecStart"]), int(service["TimeoutStopSec"])),
        (json.loads(docker), 10),
        (POD["containers"][0]["command"], POD["terminationGracePeriodSeconds"]),
    ]:
        settings = Settings(**read_flags(command[2:], command[1]).ours.settings)
        assert settings.stop_delay + settings.graceful_timeout + SHUTDOWN_ALLOWANCE < killed_after


def test_the_kubernetes_pod_serves_on_after_sigterm_while_it_is_not_ready(site):
    (container,) = POD["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    site.deploy(1, "def in_factory(): wait_for_note('go')")
    site.write("shop/wsgi.py", "import probe; probe.release.in_factory(); application = probe.wsgi")
    words = " ".join(container["command"][1:]).replace(f"0.0.0.0:{ports['admin']}", "127.0.0.1:0")
    pod = site.launch(COMMAND, *words.split(), "--bind=127.0.0.1:0", wait=False)
    pod.wait_until_serving("starting")

    def probes():
        targets = [
            container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")
        ]
        assert {target["port"] for target in targets} == {"admin"}
        with Connection(pod.status()["admin"].removeprefix("http://")) as kubelet:
            return [kubelet.exchange(target["path"])[0] for target in targets]

    assert probes() == [200, 200, 503]
    site.note("go")
    pod.wait_until_serving()
    assert probes() == [200, 200, 200]
    pod.signal(signal.SIGTERM)
    until(lambda: probes() == [200, 200, 503])
    assert pod.get()["version"] == 1
    pod.signal(signal.SIGQUIT)
    assert pod.wait() == 0
