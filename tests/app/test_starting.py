"""Ways to start a cluster, the usual mistakes, and how commands find one."""

import json
import os
import shutil
import socket
import stat
import sys

import psutil
import pytest

from tests.support.site import Connection, UnixConnection, free_port, until

START = "rollcluster.start({}, bind='127.0.0.1:0', workers={})"


def test_a_script_keeps_its_pid_sheds_its_memory_and_runs_again_in_each_worker(site):
    site.deploy()
    script = f"""
        import sys, probe, rollcluster
        from notes import note
        ballast = b"x" * 200_000_000
        note("above", sys.argv[1:])
        try:
            {START}
        finally:
            note("below")
    """
    site.write("main.py", script.format("lambda: probe.wsgi", 1))
    cluster = site.launch(sys.executable, "-u", "-X", "utf8", "main.py", "-m", "argument")
    assert cluster.status()["pid"] == cluster.pid
    assert psutil.Process(cluster.pid).memory_info().rss < 100_000_000
    site.write("main.py", script.format("lambda: probe.asgi", 3))
    cluster.reload()
    assert len(cluster.workers()) == 3
    assert cluster.eval("asyncio.get_running_loop().is_running(), sys.flags.utf8_mode") == [True, 1]
    assert site.cli("stop").stdout == "stopped\n"
    assert cluster.wait() == 0
    assert site.notes("above") == ["['-m', 'argument']"] * 5  # once at first, and in each worker
    assert len(site.notes("below")) == 4
    assert "WARNING" not in cluster.log


def test_a_module_with_relative_imports_can_start_a_cluster(site):
    site.deploy()
    site.write("shop/views.py", "from probe import create_wsgi")
    site.write(
        "shop/__main__.py",
        "import rollcluster\nfrom . import views\n" + START.format("views.create_wsgi", 1),
    )
    cluster = site.launch(sys.executable, "-um", "shop")
    site.deploy(2)
    cluster.reload()
    assert cluster.get()["version"] == 2


def test_a_script_that_changes_directory_and_loads_dotenv_gets_fresh_values(site):
    site.deploy(into="app")
    site.write("app/.env", "COLOUR=red")
    site.write(
        "app/main.py",
        f"""
        import os, dotenv
        os.chdir(os.path.dirname(__file__))
        dotenv.load_dotenv()
        import probe, rollcluster
        {START.format("probe.create_wsgi", 1)}
        """,
    )
    cluster = site.launch(sys.executable, "app/main.py")
    site.write("app/.env", "COLOUR=blue")
    assert site.cli("reload").returncode == 0
    assert cluster.eval("os.environ['COLOUR']") == "blue"


def test_a_scripts_imports_see_the_env_file_from_the_first_release_on(site):
    site.deploy(1, "COLOUR = os.getenv('COLOUR')")
    site.write(".env", "COLOUR=red")
    start = "rollcluster.start(probe.create_wsgi, port=0, env_file='.env')"
    assert site.script(f"import probe, rollcluster; {start}").eval("COLOUR") == "red"


def test_a_script_whose_import_starts_a_thread_has_it_in_every_worker(site):
    site.deploy(1, "ticker = threading.Thread(target=time.sleep, args=[999]); ticker.start()")
    cluster = site.script("import probe, rollcluster\n" + START.format("probe.create_wsgi", 2))
    alive = "ticker.is_alive() and os.path.exists(f'/proc/self/task/{ticker.native_id}')"
    assert [each.eval(alive) for each in cluster.each_worker()] == [True, True]


def assert_one_line(site, result, *expected):
    assert result.returncode == 2, result.stderr
    (line,) = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert all(text in line for text in expected), line
    assert not site.leftovers()
    assert not list(site.base.glob("run/*"))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("nowhere:app", ["no module named 'nowhere'", "--chdir"]),
        ("probe.py:wsgi", ["not a module name", "write probe"]),
        ("probe:wsig", ["no attribute 'wsig'", "did you mean 'wsgi'"]),
        ("probe:SCOPE", ["is a dict, not an app"]),
        ("probe:wsgi --factory", ["where an app factory belongs", "no --factory"]),
        ("probe:evaluate", ["not a WSGI or ASGI 3 app", "probe:evaluate(ARGUMENTS)"]),
        ("probe:create_wsgi(name)", ["literal arguments"]),
        ("release:in_factory()", ["returned None", "make it return the app"]),
        ("probe:wsgi -w 0", ["workers cannot be '0'", "from 1 to 512"]),
        ("probe:wsgi --wrokers 2", ["did you mean '--workers'"]),
        ("probe:wsgi --max-memory lots", ["a size such as 512MB"]),
        ("probe:wsgi -b 8000", ["write HOST:PORT"]),
        ("probe:wsgi -b unix:probe.py", ["is not a socket"]),
        ("probe:wsgi --pid probe.py", ["is not a pid file"]),
        ("probe:wsgi --certfile none.pem", ["none.pem does not exist"]),
        ("probe:wsgi --env-file none", ["does not exist"]),
        ("probe:wsgi --chdir none", ["cannot enter"]),
        ("probe:wsgi --user no-such-user", ["there is no user"]),
        ("probe:asgi --threads 4", ["threads applies to WSGI"]),
        ("", ["nothing to run"]),
    ],
)
def test_a_mistake_on_the_command_line_gets_one_line(site, words, expected):
    site.deploy()
    result = site.cli("run", *words.split(), env={"ROLLCLUSTER_BIND": "127.0.0.1:0"})
    assert_one_line(site, result, *expected)
    assert (site.path / "probe.py").stat().st_size > 1000


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("start(probe.wsgi)", ["where an app factory belongs", "start(lambda: app)"]),
        ("start(probe.create_wsgi, workers=0)", ["workers cannot be 0"]),
        ("start(probe.create_wsgi, worker=2)", ["unknown setting 'worker'", "'workers'"]),
        ("start(probe.create_wsgi, port={port})", ["already in use", "another address"]),
    ],
)
def test_a_mistake_in_a_script_gets_one_line(site, call, expected):
    site.deploy()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        call = call.format(port=taken.getsockname()[1])
        site.write("main.py", f"import probe, rollcluster\nrollcluster.{call}")
        assert_one_line(site, site.execute(sys.executable, "main.py"), *expected)


def test_a_launch_that_cannot_be_rerun_is_refused(site):
    site.write("main.py", "import rollcluster; rollcluster.start(lambda: print)")
    site.write("test_it.py", "import rollcluster\ndef test(): rollcluster.start(lambda: print)")
    python = sys.executable
    assert_one_line(site, site.execute(python, "-c", "import main"), "during an import")
    assert_one_line(site, site.cli("run", "main:app", "--port=0"), "during an import")
    assert_one_line(site, site.execute(python, "-c", "exec(open('main.py').read())"), "script")
    assert "script of its own" in site.execute(python, "-m", "pytest").stdout


def test_commands_address_one_cluster_or_do_nothing(site):
    assert "none is running" in site.cli("stop").stderr
    site.deploy(into="a")
    site.deploy(into="b")
    first, second = site.run("wsgi", cwd="a"), site.run("wsgi", "--name=shop", cwd="b")
    elsewhere = site.cli("stop")
    assert elsewhere.returncode == 1
    assert all(f"{name}  (pid" in elsewhere.stderr for name in ("a", "shop"))
    assert "is running" in site.cli("run", "probe:wsgi", "--name=shop", "--port=0", cwd="a").stderr
    assert json.loads(site.cli("status", "--json", cwd="a").stdout)["pid"] == first.pid
    site.cli("stop", "--name=shop", cwd="a").check_returncode()
    assert second.wait() == 0
    assert first.get()["version"] == 1


def test_several_binds_serve_one_app(site, interface):
    port = free_port()
    has_ipv6 = os.path.exists("/proc/net/if_inet6") and "lo" in open("/proc/net/if_inet6").read()  # noqa: SIM115
    cluster = site.run(interface, "-b", "unix:app.sock", *["-b", f"[::1]:{port}"] * has_ipv6)
    connections = [cluster.connect(), UnixConnection(site.path / "app.sock")]
    connections += [Connection("::1", port)] * has_ipv6
    clients = ["127.0.0.1", "", "::1"][: len(connections)]
    for generation in 1, 2:
        answers = [connection.get() for connection in connections]
        assert [(a["client"], a["generation"]) for a in answers] == [
            (c, generation) for c in clients
        ]
        cluster.reload()


def test_a_unix_socket_has_its_mode_and_group_and_replaces_only_a_stale_one(site):
    path, group = site.path / "app.sock", 1 if os.geteuid() == 0 else os.getegid()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    cluster = site.run("wsgi", "--socket-mode=640", f"--socket-group={group}", bind="unix:app.sock")
    cluster.reload()
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) == (0o640, group)
    assert "already in use" in site.cli("run", "probe:wsgi", "-b", "unix:app.sock").stderr
    assert UnixConnection(path).get()["generation"] == 2
    cluster.stop()
    assert not path.exists()


def test_the_pid_file_and_a_further_control_socket(site):
    flags = "--pid=app.pid", "--control-socket=control.sock", f"--control-group={os.getegid()}"
    cluster = site.run("wsgi", *flags)
    assert (site.path / "app.pid").read_text() == f"{cluster.pid}\n"
    assert stat.S_IMODE((site.path / "control.sock").stat().st_mode) == 0o660
    assert "running master" in site.cli("run", "probe:wsgi", "--port=0", flags[0]).stderr
    site.cli("stop", "--control-socket", site.path / "control.sock", cwd="..").check_returncode()
    cluster.wait()
    assert not list(site.path.glob("*.[ps][io][dc]*"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
def test_the_whole_cluster_runs_as_the_given_user(site):
    site.base.chmod(0o777)
    # The interpreter may be in root's home, so the new user keeps the right to read and no other.
    reader = [
        "--securebits=+no_setuid_fixup",
        "--inh-caps=+dac_read_search",
        "--ambient-caps=+dac_read_search",
    ]
    site.deploy()
    words = "run", "probe:wsgi", "-w2", "--port=0", "--user=nobody", "--group=1"
    cluster = site.launch(
        shutil.which("setpriv"), *reader, sys.executable, "-m", "rollcluster", *words
    )
    site.cli("reload").check_returncode()
    until(lambda: len(cluster.family()) == 5)
    assert {(p.username(), p.gids().effective) for p in cluster.family()} == {("nobody", 1)}
    assert cluster.eval("os.getgroups(), cache_sync.incr('n')") == [[1], 1]


def test_as_under_uvicorn_a_factory_needs_no_flag_and_an_import_may_start_a_task(site):
    site.deploy(1, "ticker = asyncio.create_task(asyncio.sleep(0.3, 'done'))")
    cluster = site.run("probe:create_asgi")
    assert [each.eval("ticker") for each in cluster.each_worker()] == ["done", "done"]
