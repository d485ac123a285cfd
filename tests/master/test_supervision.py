"""Crashes, hangs, recycling, scaling, and the death of the supervisors themselves."""

import os
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from tests.support.site import COMMAND, ROOT, is_alive, until
from tests.support.traffic import Traffic

HOLD_THE_GIL = "__import__('ctypes').PyDLL(None).sleep({})"


def replaced(cluster, old, count=2):
    return lambda: len(set(cluster.pids()) - set(old)) == count


@pytest.mark.parametrize(
    ("death", "cause"),
    [
        ("os._exit(0)", "exited with code 0"),
        ("os._exit(3)", "exited with code 3"),
        ("os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
    ],
)
def test_a_dead_worker_is_replaced_whatever_its_exit_code(site, preload, death, cause):
    cluster = site.run("wsgi", preload, workers=1)
    (old,) = cluster.pids()
    with pytest.raises(ConnectionError):
        cluster.eval(death)
    assert cluster.get()["pid"] != old
    cluster.wait_for_log(f"worker down {old} (web 0, generation 1): {cause}")


def test_a_crash_loop_backs_off_shows_in_status_and_ends_with_a_reload(site):
    site.deploy(1, "def in_factory(): note('boots', time.monotonic()); assert not noted('crash')")
    cluster = site.run("asgi", workers=1)
    site.note("crash")
    os.kill(cluster.pids()[0], signal.SIGKILL)
    until(lambda: len(site.notes("boots")) >= 7)
    times = list(map(float, site.notes("boots")))
    assert times[6] - times[5] >= 2
    report = site.cli("status").stdout
    assert ": down, " in report
    assert "web 0 is in a crash loop" in report
    assert "AssertionError" in report
    site.deploy(2)
    cluster.reload()
    assert cluster.status()["at_strength"]
    assert cluster.get()["version"] == 2


def test_files_broken_in_place_harm_no_other_worker(site, preload):
    cluster = site.run("wsgi", preload)
    victim, survivor = cluster.pids()
    site.deploy(2, "def broken(:")
    os.kill(victim, signal.SIGKILL)
    until(replaced(cluster, [victim]))
    assert survivor in cluster.pids()
    assert {each.get()["version"] for each in cluster.each_worker()} == {1}


def test_all_workers_killed_at_once_return_with_their_ids(site, interface):
    cluster = site.run(interface, workers=4)
    old = cluster.pids()
    for pid in old:
        os.kill(pid, signal.SIGKILL)
    until(replaced(cluster, old, 4))
    assert [c.get()["id"] for c in cluster.each_worker()] == [0, 1, 2, 3]


def test_a_worker_hung_in_c_is_replaced_with_its_stack_logged(site, interface, background):
    site.deploy(1, f"def stuck_here(): {HOLD_THE_GIL.format(1000)}")
    cluster = site.run(interface, "--timeout=2", workers=1)
    (old,) = cluster.pids()
    background(cluster.eval, "stuck_here()")
    until(replaced(cluster, [old], 1), timeout=15)
    until(lambda: not is_alive(old), timeout=10)
    cluster.wait_for_log("in stuck_here")
    cluster.wait_for_log("is hung")
    assert cluster.get()["pid"] != old


@pytest.mark.slow
def test_holding_the_gil_for_eight_seconds_is_no_hang_by_default(site, background):
    site.deploy(1, HOLD_THE_GIL.format(8))
    cluster = site.run("asgi", workers=1)
    pids = cluster.pids()
    assert cluster.eval(HOLD_THE_GIL.format(8)) == 0
    assert cluster.pids() == pids


@pytest.mark.parametrize("limit", ["--max-requests=100", "--max-age=0.7"])
def test_recycling_loses_nothing(site, interface, limit):
    cluster = site.run(interface, limit)
    with Traffic(cluster.port) as traffic:
        cluster.wait_for_log("recycling worker", 6)
        until(lambda: len(cluster.workers()) == 2)
    traffic.assert_lossless(site)
    assert traffic.closes == 0


def test_max_requests_is_a_limit(site, interface):
    cluster = site.run(interface, "--max-requests=2", workers=1)
    with cluster.connect() as kept:
        pids = [kept.get()["pid"] for _ in range(4)] + [cluster.get()["pid"] for _ in range(4)]
    assert max(Counter(pids).values()) == 2


def test_a_successor_starts_before_the_limit_of_requests_is_reached(site):
    site.deploy(1, "time.sleep(1)")
    cluster = site.run("wsgi", "--max-requests=300", workers=1)
    (old,), answered = cluster.pids(), 0
    while cluster.get("/sleep?s=0.02")["pid"] == old:
        answered += 1
    assert 50 < answered < 300


def test_workers_that_outgrow_max_memory_are_replaced_one_at_a_time(site, interface, background):
    site.deploy(1, "hoard = []\ndef in_factory(): time.sleep(0.2)")
    cluster = site.run(interface, "--max-memory=80MB", workers=3)
    old, connections = cluster.pids(), cluster.each_worker()
    for connection in connections:
        connection.eval("hoard.append(b'x' * 100_000_000)")
    slow = [background(connection.get, "/sleep?s=3") for connection in connections]
    while not replaced(cluster, old, 3)():
        states = [worker["state"] for worker in cluster.workers(state=None)]
        assert states.count("serving") == 3
        assert states.count("booting") <= 1
    assert [answer.result()["version"] for answer in slow] == [1, 1, 1]


def test_a_memory_limit_below_the_starting_size_warns_and_does_not_loop(site):
    cluster = site.run("asgi", "--max-memory=1MB")
    pids = cluster.pids()
    cluster.wait_for_log("so it is not recycled", 2)
    until(lambda: cluster.workers()[0]["uptime"] > 2.5)
    assert cluster.pids() == pids


def test_scaling_loses_nothing_and_outlasts_a_reload(site, interface):
    cluster = site.run(interface)
    with Traffic(cluster.port) as traffic:
        assert site.cli("scale", 4).stdout == "web has 4 workers\n"
        cluster.signal(signal.SIGTTIN)
        until(lambda: len(cluster.workers()) == 5)
        traffic.wait_for()
        cluster.signal(signal.SIGTTOU)
        until(lambda: len(cluster.workers(state=None)) == 4)
        site.cli("scale", 1)
        cluster.reload()
        assert [worker["id"] for worker in cluster.workers()] == [0]
    traffic.assert_lossless(site)
    assert "from 1 to 512" in site.cli("scale", 0).stderr


def test_a_worker_that_is_sent_sigterm_waits_for_its_successor(site, interface):
    cluster = site.run(interface, workers=1)
    (old,) = cluster.pids()
    with Traffic(cluster.port) as traffic:
        os.kill(old, signal.SIGTERM)
        until(lambda: not is_alive(old))
    traffic.assert_lossless(site)


def test_a_killed_template_harms_no_request_and_is_restored(site, interface):
    cluster = site.run(interface)
    pids = cluster.pids()
    (template,) = cluster.status()["templates"]
    with Traffic(cluster.port) as traffic:
        os.kill(template["pid"], signal.SIGKILL)
        until(lambda: cluster.status()["templates"] not in ([template], []))
        traffic.wait_for()
    traffic.assert_lossless(site)
    assert cluster.pids() == pids
    os.kill(pids[0], signal.SIGKILL)
    until(replaced(cluster, pids, 1))
    cluster.wait_for_log("was killed by SIGKILL")
    cluster.reload()


def test_a_killed_master_lets_requests_finish_and_leaves_no_orphan(
    site, interface, preload, background
):
    cluster = site.run(interface, preload, "--graceful-timeout=3")
    first, second = cluster.each_worker()
    first.eval("__import__('subprocess').Popen(['sleep', '1000']).pid")
    finishing = background(first.get, "/sleep?s=1")
    background(second.eval, f"note('stuck') or {HOLD_THE_GIL.format(1000)}")
    until(lambda: site.notes("sleeping") and site.notes("stuck"))
    cluster.signal(signal.SIGKILL)
    assert finishing.result()["version"] == 1
    until(lambda: not site.leftovers(), timeout=6)
    assert site.run(interface, bind=f"127.0.0.1:{cluster.port}").get()["generation"] == 1


@pytest.mark.parametrize("as_pid_1", [False, True])
def test_orphans_of_the_app_are_reaped(site, as_pid_1):
    site.deploy()
    namespace = [
        "unshare",
        "--user",
        "--map-root-user",
        "--pid",
        "--fork",
        "--mount-proc",
    ] * as_pid_1
    if as_pid_1 and site.execute(*namespace, "true").returncode:
        pytest.skip("this kernel does not allow user namespaces")
    cluster = site.launch(*namespace, COMMAND, "run", "probe:wsgi", "-w2", "-b127.0.0.1:0")
    pids, family = cluster.pids(), cluster.family()
    assert (cluster.status()["pid"] == 1) == as_pid_1
    for code in 0, 3, 4:
        cluster.eval(f"os.system('(sleep 0.1; exit {code}) &')")
    until(lambda: cluster.family() == family)
    assert cluster.pids() == pids
    assert "ERROR" not in cluster.log
    cluster.reload()
    family[as_pid_1].terminate()
    assert cluster.wait() == 0


def test_the_apps_subprocesses_inherit_nothing_of_ours(site, interface):
    cluster = site.run(interface)
    command = "ls /proc/self/fd; grep -E 'Sig(Blk|Ign)' /proc/self/status; env | grep ^_ROLL"
    *report, ignored = cluster.eval(f"__import__('subprocess').getoutput({command!r})").split()
    assert report == [*"0123", "SigBlk:", "0" * 16, "SigIgn:"]
    # A background shell, and libc's posix_spawn, ignore some for every child of theirs.
    assert not int(ignored, 16) & ~int(subprocess.getoutput(command).split()[-1], 16)
    cluster.eval("os.system('ls /proc/self/fd > fds')")  # unlike subprocess, this closes nothing
    assert (site.path / "fds").read_text().split() == [*"0123"]


def test_a_child_that_the_app_forks_can_be_terminated(site, interface):
    site.deploy(
        1,
        """
        import multiprocessing
        def start_and_terminate():
            started = multiprocessing.Event()
            child = multiprocessing.get_context("fork").Process(
                target=lambda: (started.set(), time.sleep(100))
            )
            child.start(), started.wait(), child.terminate(), child.join(10)
            return child.exitcode
        """,
    )
    cluster = site.run(interface, workers=1)
    pids = cluster.pids()
    assert cluster.eval("start_and_terminate()") == -signal.SIGTERM
    assert cluster.pids() == pids


def test_the_masters_descriptors_do_not_grow_with_reloads(site):
    cluster = site.run("asgi")
    master = psutil.Process(cluster.pid)
    cluster.reload()
    until(lambda: len(cluster.family()) == 5)
    before = master.num_fds()
    with Traffic(cluster.port):
        for _ in range(5):
            cluster.reload()
    until(lambda: master.num_fds() <= before)


def test_processes_have_readable_titles(site):
    cluster = site.run("wsgi", "--name=shop")
    expected = ["master", "template g1", "worker 0 g1", "worker 1 g1"]
    titles = lambda: sorted(" ".join(p.cmdline()).strip() for p in cluster.family())  # noqa: E731
    until(lambda: titles()[1:] == [f"rollcluster[shop] {role}" for role in expected])
    assert titles()[0].endswith("rollcluster[shop] janitor")


@pytest.mark.parametrize("cpus", [1, 2])
def test_there_is_one_worker_for_each_usable_cpu(site, cpus):
    allowed = sorted(os.sched_getaffinity(0))[:cpus]
    cluster = site.run("wsgi", workers=None, preexec_fn=lambda: os.sched_setaffinity(0, allowed))
    assert len(cluster.workers()) == len(allowed)
    cluster.wait_for_log(f"master starting {len(allowed)} workers")


def test_a_short_chaos_run_ends_whole(site):
    result = site.execute(
        sys.executable, "-m", "scripts.chaos", "--seconds=6", "--seed=1", cwd=ROOT
    )
    assert result.returncode == 0, result.stdout + result.stderr
