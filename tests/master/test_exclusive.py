"""A worker that holds a lock or a port stops before its successor starts, and no other does."""

import os
import signal
import sys

import pytest

from rollcluster.master.processes.memory import free_memory
from tests.support.site import free_port, until
from tests.support.traffic import Traffic

ELECTION = """
    import fcntl
    lock = open("scheduler.lock", "w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        note("elected", os.getpid())
    except OSError:
        pass
"""
DATA_FILE = """
    import fcntl
    store = open("store.db", "a")
    fcntl.lockf(store, fcntl.LOCK_EX | fcntl.LOCK_NB)
"""
STOPS_FIRST = "stops before its successor starts"


def elected(cluster):
    return [pid for pid in cluster.pids() if str(pid) in cluster.site.notes("elected")]


@pytest.mark.parametrize("workers", [1, 3])
def test_one_worker_is_elected_after_a_reload_and_after_a_recycle(site, workers):
    site.deploy(1, ELECTION + "    rollcluster.before_release(lambda: note('hooks'))")
    cluster = site.run("wsgi", workers=workers)
    assert len(elected(cluster)) == 1
    with Traffic(cluster.port) as traffic:
        cluster.reload()
    traffic.assert_lossless(site)
    (holder,) = elected(cluster)
    cluster.wait_for_log(f"{STOPS_FIRST}, as it holds the lock on '{site.path}/scheduler.lock'")
    os.kill(holder, signal.SIGTERM)
    until(lambda: len(set(cluster.pids()) - {holder}) == workers)
    assert len(elected(cluster)) == 1
    cluster.assert_logged(STOPS_FIRST, times=2)
    assert len(site.notes("hooks")) == 2
    assert not cluster.status()["crashes"]


def test_a_sole_worker_with_a_data_file_reloads_and_comes_back_after_a_bad_release(site, interface):
    site.deploy(1, DATA_FILE)
    cluster = site.run(interface, workers=1)
    pids = cluster.pids()
    with Traffic(cluster.port) as traffic, cluster.connect() as idle, cluster.connect() as stream:
        assert idle.get()["version"] == 1
        site.deploy(2, "import no_such_module")
        assert cluster.try_reload()["state"] == "failed"
        assert cluster.pids() == pids

        stream.request("GET", "/stream?stubborn=1")
        assert stream.getresponse().readline()
        site.deploy(3, DATA_FILE + "    raise KeyError('bad')")
        outcome = cluster.try_reload()
        assert (outcome["reason"], idle.get()["version"]) == ("KeyError: 'bad'", 1)
        assert outcome["seconds"] < 25  # the stream did not get the grace period

        site.deploy(4, DATA_FILE)
        cluster.reload()
        assert idle.get()["version"] == 4
    traffic.assert_lossless(site)
    assert traffic.closes == 0


def test_a_port_that_the_startup_opens_passes_to_the_successor(site):
    code = f"""
        import socket
        def in_factory():
            global metrics
            metrics = socket.create_server(("127.0.0.1", {(port := free_port())}))
        """
    site.deploy(1, code)
    cluster = site.run("wsgi", workers=1)
    cluster.reload()
    cluster.wait_for_log(f"as it holds port {port}")
    assert not cluster.status()["crashes"]


def test_what_is_not_exclusive_keeps_no_request_waiting(site):
    code = """
        import fcntl, socket, sqlite3
        chosen_by_the_kernel = socket.create_server(("127.0.0.1", 0))
        shared, passing = open("shared", "a+"), open("passing", "a")
        fcntl.flock(shared, fcntl.LOCK_SH)
        fcntl.flock(passing, fcntl.LOCK_EX)
        database = sqlite3.connect("shop.db")
        database.execute("pragma journal_mode = wal")
        database.execute("create table if not exists orders (id)")
        """
    site.deploy(1, code)
    cluster = site.run("wsgi", workers=1)
    pids = cluster.pids()
    cluster.eval("passing.close()")
    until(lambda: cluster.get() and cluster.workers()[0]["requests"] > 2)  # it has reported since
    site.deploy(2, "raise KeyError")
    assert cluster.try_reload()["state"] == "failed"
    assert cluster.pids() == pids


def test_stop_first_covers_what_cannot_be_seen(site):
    code = """
        import atexit
        os.mkdir(f"lease-{VERSION}")
        assert [name for name in os.listdir() if name.startswith("lease")] == [f"lease-{VERSION}"]
        atexit.register(os.rmdir, f"lease-{VERSION}")
        """
    site.deploy(1, code)
    cluster = site.run("wsgi", "--stop-first", workers=1)
    site.deploy(2, code)
    with Traffic(cluster.port) as traffic:
        cluster.reload()
    traffic.assert_lossless(site)
    assert cluster.get()["version"] == 2


def test_a_stop_while_no_worker_serves_answers_the_requests_that_wait(site):
    cluster = site.run("wsgi", "--stop-first", workers=1)
    with cluster.connect() as asking, cluster.connect() as idle:
        assert asking.get()["version"] == idle.get()["version"] == 1
        site.deploy(2, "note('importing'); wait_for_note('never')")
        cluster.begin_reload()
        until(lambda: site.notes("importing"))
        asking.request("GET", "/")
        with cluster.connect() as unaccepted:
            unaccepted.request("GET", "/")
            assert cluster.stop() == 0
            assert unaccepted.getresponse().status == 503
        assert asking.getresponse().status == 503
        assert idle.sock.recv(1) == b""


def test_where_memory_is_short_each_worker_exits_before_the_next_successor_imports(site):
    """The workers and their sizes are real. Only the free memory is made to look small."""
    site.write(
        "main.py",
        """
        from rollcluster.cli import main
        from rollcluster.master.processes import memory
        memory.free_memory = lambda: 1_000_000
        main()
        """,
    )
    code = "import atexit; note('lives', VERSION); atexit.register(note, 'lives', -VERSION)"
    site.deploy(1, code)
    cluster = site.launch(sys.executable, "main.py", "run", "probe:wsgi", "-w2", "-b127.0.0.1:0")
    site.deploy(2, code)
    with Traffic(cluster.port) as traffic:
        outcome = cluster.try_reload()
    traffic.assert_lossless(site)
    assert (outcome["state"], "memory is short" in outcome["steps"][1]) == ("complete", True)
    until(lambda: site.notes("lives").count("-1") == 2)
    assert site.notes("lives") == ["1", "1", "2", "-1", "2", "-1"]


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/app", {"app/memory.max": 900, "app/memory.current": 850, "memory.max": "max"}),
        (
            "4:memory:/app",
            {"memory/app/memory.limit_in_bytes": 900, "memory/app/memory.usage_in_bytes": 850},
        ),
    ],
    ids=["v2", "v1"],
)
def test_free_memory_is_the_cgroups_where_that_is_less(site, line, files):
    site.write("proc/self/cgroup", line)
    for name, value in files.items():
        file = site.write(f"sys/fs/cgroup/{name}", f"{value}\n")
        file.with_name("memory.stat").write_text("inactive_file 25\ntotal_inactive_file 25\n")
    assert free_memory(site.path) == 75
