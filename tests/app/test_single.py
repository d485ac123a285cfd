"""Off Linux. No Mac runs these tests, so they hide what only Linux has."""

import signal
import socket
import sys
from contextlib import suppress

import pytest

from tests.support.site import COMMAND, Connection, UnixConnection, free_port, until

NOT_LINUX = r"""
import contextlib, fcntl, mmap, os, posix, re, resource, select, signal, socket, sys, time
import _signal, _socket
ONLY_LINUX = (
    "memfd_create|MFD_|eventfd|EFD_|timerfd|pidfd|P_PIDFD|sched_[gs]etaffinity|pipe2|waitid$|splice"
    "|unshare|[gs]etxattr|[gs]etres[ug]id|posix_fa|fdatasync|copy_file_range|O_PATH|O_TMPFILE"
    "|epoll|EPOLL|POLLRDHUP|SIGRT|SIGPWR|sigtimedwait|sigwaitinfo|prlimit|CLOCK_BOOTTIME"
    "|SOCK_NONBLOCK|SOCK_CLOEXEC|SO_PEERCRED|SO_PASSCRED|SO_DOMAIN|SO_PROTOCOL|MSG_CMSG_CLOEXEC"
    "|MSG_NOSIGNAL|MSG_MORE|AF_NETLINK|TCP_(INFO|CORK|QUICKACK|KEEPIDLE|DEFER_ACCEPT|USER_TIMEOUT)"
    "|MADV_(DONTDUMP|DONTFORK|REMOVE|HUGEPAGE|NOHUGEPAGE)|MAP_POPULATE|F_ADD_SEALS|F_SEAL|F_OFD"
)
for module in os, posix, select, signal, _signal, socket, _socket, resource, time, fcntl, mmap:
    for name in filter(re.compile(ONLY_LINUX).match, dir(module)):
        delattr(module, name)
        with contextlib.suppress(AttributeError, ValueError):
            module.__all__.remove(name)
os.process_cpu_count = os.cpu_count  # as Python has it without sched_getaffinity
system = os.uname_result(("Darwin", *os.uname()[1:]))
os.uname = lambda: system

def hide(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(2, "No such file or directory")
    if event == "ctypes.dlsym" and arguments[1] in ("memfd_create", "prctl", "fallocate"):
        raise AttributeError(arguments[1])
    if event in ("socket.bind", "socket.connect") and arguments[1][:1] in ("", "\0", b"\0"):
        raise OSError("there are no abstract sockets")
sys.addaudithook(hide)
"""
HOOKS = """
for name in "before_release", "on_worker_start", "on_drain", "on_worker_stop":
    getattr(rollcluster, name)(lambda name=name: note("life", name))

@rollcluster.singleton
def clock():
    cache_sync.save("clock", os.getpid())
    while not worker.draining:
        time.sleep(0.01)
    note("clock ended")
"""
LIFE = ["before_release", "on_worker_start", "on_drain", "on_worker_stop"]


@pytest.fixture
def mac(site):
    site.write("system/sitecustomize.py", NOT_LINUX)
    site.env["PYTHONPATH"] = str(site.path / "system")
    site.env["ROLLCLUSTER_PORT"] = str(free_port())
    return site


def evaluate(site, expression):
    with suppress(OSError), Connection("127.0.0.1", int(site.env["ROLLCLUSTER_PORT"])) as client:
        return client.eval(expression)
    return None


def test_every_public_name_loads_and_the_stores_work(mac):
    code = """
import importlib, os, pkgutil, rollcluster.contrib
assert not hasattr(os, "eventfd")
for name in dir(rollcluster):
    getattr(rollcluster, name)
for adapter in pkgutil.iter_modules(rollcluster.contrib.__path__):
    importlib.import_module("rollcluster.contrib." + adapter.name)
from rollcluster import cache_sync
double = cache_sync.memoize()(lambda number: 2 * number)
print(cache_sync.update("a", double, default=cache_sync.incr("b", ttl=9)), len(rollcluster.nodes()))
"""
    result = mac.execute(sys.executable, "-c", code)
    assert result.stdout == "2 1\n", result.stderr
    assert "found no cluster" in mac.cli("status").stderr


def test_run_serves_in_one_process_with_hooks_singletons_and_tasks(mac, interface):
    mac.deploy(1, HOOKS)
    mac.write("rollcluster.toml", "[services.work]\nmodule = 'jobs'")
    program = mac.spawn(COMMAND, "run", f"probe:create_{interface}()", "-w4", "--access-log")
    program.wait_for_log("listening on")
    assert until(lambda: evaluate(mac, "cache_sync.get('clock')")) == program.pid
    assert evaluate(mac, "rollcluster.call('work.echo', (1, 2))") == [1, 2]
    assert len(program.family()) == 1
    assert program.stop() == 0
    assert (mac.notes("life"), mac.notes("clock ended")) == (LIFE, [""])
    assert program.log.count("one process") == 1
    assert "POST /eval" in program.log


def test_a_wsgi_app_on_a_unix_socket_has_an_empty_remote_addr(mac):
    mac.write(
        "shop.py",
        """
        def app(environ, start_response):
            start_response("200 OK", [])
            return [repr(environ["REMOTE_ADDR"]).encode()]
        """,
    )
    mac.spawn(COMMAND, "run", "shop:app", "--bind=unix:shop.sock").wait_for_log("listening on")
    with UnixConnection(mac.path / "shop.sock") as client:
        client.request("GET", "/")
        assert client.getresponse().read() == b"''"


def test_start_calls_a_function_and_its_imports_see_the_env_file(mac):
    mac.deploy(1, HOOKS + "COLOUR = os.getenv('COLOUR')")
    mac.write(".env", "COLOUR=red")
    mac.write(
        "main.py",
        """
        from release import *
        def work():
            note("working", COLOUR)
            time.sleep(60)
        rollcluster.start(run=work, env_file=".env", graceful_timeout=0.2)
        """,
    )
    program = mac.spawn(sys.executable, "main.py")
    assert until(lambda: mac.notes("working")) == ["red"]
    program.signal(signal.SIGINT)
    assert (program.wait(), mac.notes("life")) == (0, LIFE)


def test_a_stop_waits_for_a_request_but_not_for_idle_clients_nor_a_second_signal(mac, background):
    mac.deploy(1, HOOKS)
    program = mac.spawn(COMMAND, "run", "probe:asgi", "--graceful-timeout=100")
    program.wait_for_log("listening on")
    address = "127.0.0.1", int(mac.env["ROLLCLUSTER_PORT"])
    with Connection(*address) as idle, Connection(*address) as busy:
        idle.get()
        running = background(busy.get, "/sleep?s=100")
        until(lambda: mac.notes("sleeping"))
        program.signal(signal.SIGINT)
        assert idle.sock.recv(1) == b""
        assert until(lambda: mac.notes("clock ended"))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address).close()
        assert not running.done()
        program.signal(signal.SIGINT)
        assert (program.wait(), mac.notes("life")) == (0, LIFE)


def test_an_app_that_patches_with_gevent_is_served(mac):
    mac.deploy(1, "from gevent import monkey; monkey.patch_all()" + HOOKS)
    program = mac.spawn(COMMAND, "gunicorn", "probe:wsgi", "-k", "gevent")
    program.wait_for_log("listening on")
    with Connection("127.0.0.1", int(mac.env["ROLLCLUSTER_PORT"]), timeout=30) as client:
        assert client.get()["pid"] == program.pid
    assert (program.stop(), mac.notes("life")) == (0, LIFE)


def test_a_child_that_the_app_forks_can_be_terminated(mac):
    mac.write(
        "main.py",
        """
        import multiprocessing, os, rollcluster, signal, time
        def work():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
            child.start()
            child.terminate()
            child.join()
            print(child.exitcode)
            os.kill(os.getpid(), signal.SIGTERM)
        rollcluster.start(run=work)
        """,
    )
    result = mac.execute(sys.executable, "main.py")
    assert (result.returncode, result.stdout) == (0, f"{-signal.SIGTERM}\n"), result.stderr


def test_a_taken_port_gets_one_line_from_a_script(mac):
    mac.deploy()
    mac.write("main.py", "import probe, rollcluster; rollcluster.start(probe.create_wsgi)")
    with socket.create_server(("127.0.0.1", int(mac.env["ROLLCLUSTER_PORT"]))):
        result = mac.execute(sys.executable, "main.py")
    assert result.returncode == 2
    assert "already in use" in result.stderr
    assert "Traceback" not in result.stderr


def test_reload_starts_the_process_again_even_after_a_broken_edit(mac):
    mac.deploy(1)
    program = mac.spawn(COMMAND, "run", "probe:asgi", "--reload")
    assert until(lambda: evaluate(mac, "VERSION")) == 1
    mac.deploy(2, "1 / 0")
    program.wait_for_log("ZeroDivisionError")
    mac.deploy(3)
    assert until(lambda: evaluate(mac, "VERSION")) == 3
    assert program.stop() == 0
