"""Whatever fails in the master, it says so, recovers, and can be found and stopped."""

import asyncio
import os
import resource
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from rollcluster.common.background import keep_running, spawn
from rollcluster.master.processes.driver import Driver
from rollcluster.master.rollout import events as e
from rollcluster.master.rollout.machine import Machine
from rollcluster.master.rollout.slots import FREE_RESTARTS, Order
from tests.support.site import COMMAND, is_alive, until


def test_a_master_out_of_descriptors_backs_off_recovers_and_stops(site, preload):
    cluster = site.run("wsgi", preload)
    master = psutil.Process(cluster.pid)
    limits = master.rlimit(resource.RLIMIT_NOFILE)

    def starve(count):
        victim = cluster.pids()[0]
        master.rlimit(resource.RLIMIT_NOFILE, (16, limits[1]))
        os.kill(victim, signal.SIGKILL)
        cluster.wait_for_log("Too many open files", count)

    starve(3)
    cluster.signal(signal.SIGHUP)
    cluster.wait_for_log("reload failed")
    assert cluster.get()["version"] == 1
    master.rlimit(resource.RLIMIT_NOFILE, limits)
    until(lambda: len(cluster.pids()) == 2)
    starve(cluster.log.count("Too many open files") + 1)
    assert cluster.stop() == 0
    assert "Traceback" not in cluster.log


def test_a_fork_that_fails_costs_neither_the_template_nor_the_service(site):
    site.deploy(
        1,
        """
        import errno
        from rollcluster.common import native
        def fork(fork=os.fork):
            if noted("full"):
                raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            return fork()
        native.fork = fork
        """,
    )
    cluster = site.run("wsgi", "--preload")
    templates = cluster.status()["templates"]
    site.note("full")
    os.kill(cluster.pids()[0], signal.SIGKILL)
    until(lambda: "cannot fork a worker: Resource" in "".join(cluster.status()["problems"]))
    assert cluster.get()["id"] == 1
    (site.base / "notes/full").unlink()
    until(lambda: len(cluster.pids()) == 2)
    assert cluster.status()["templates"] == templates


def test_an_action_that_raises_ends_as_a_failure_and_later_events_are_handled(caplog):
    machine, performed, failing = Machine(), [], [e.Load]
    driver = Driver(machine)

    def perform(action):
        performed.append(action)
        if type(action) in failing:
            raise KeyError("a bug")

    driver.watch(perform)
    driver.post(e.ReloadRequested())
    assert "KeyError('a bug')" in performed[-1].failure.reason
    failing.clear()
    driver.post(e.ReloadRequested())
    driver.post(e.Loaded(e.Plan(2, {"web": 1})))
    driver.post(e.WorkerReady(performed[-1].worker.key))
    assert performed[-1] == e.Finish(2, None)
    failing.append(Order)
    driver.post(e.ScaleRequested("web", 2))
    assert [backoff.failures for backoff in machine.slots.backoffs.values()] == [FREE_RESTARTS + 1]
    assert "the master failed to carry out" in caplog.text


def test_a_background_task_that_raises_is_logged_and_a_loop_starts_again(caplog):
    runs = []

    async def flaky():
        runs.append(None)
        assert len(runs) > 2

    async def run():
        await asyncio.wait([spawn(flaky())])
        await keep_running("the loop", flaky)

    asyncio.run(run())
    assert len(runs) == 3
    assert [record.exc_info[0] for record in caplog.records] == [AssertionError] * 2


@pytest.mark.slow
def test_frozen_templates_services_and_janitors_are_replaced(site):
    site.write("rollcluster.toml", "[services.jobs]\nmodule = 'jobs'\nworkers = 1")
    cluster = site.run("wsgi", "--ready-timeout=4", "--timeout=3", workers=1)
    (template,), (service,) = cluster.status()["templates"], cluster.pids("service:jobs")
    janitor = next(p for p in cluster.family() if "janitor" in " ".join(p.cmdline()))
    for pid in template["pid"], service, janitor.pid:
        os.kill(pid, signal.SIGSTOP)
    os.kill(cluster.pids()[0], signal.SIGKILL)
    until(lambda: cluster.status()["state"] == "down")
    until(lambda: cluster.status()["at_strength"] and not is_alive(service))
    assert not is_alive(template["pid"])
    assert "the template did not fork web 0 within 4s" in cluster.log
    assert "it was stopped by a signal" in cluster.log
    assert cluster.stop() == 0


def test_commands_find_the_cluster_by_any_path_whatever_befalls_the_runtime_directory(site):
    cluster = site.run("wsgi", "--name=shop", workers=1)
    runtime = site.base / "run"
    (site.base / "link").symlink_to(site.path)
    assert site.cli("token", cwd="../link").returncode == 0
    assert "no cluster started in" in site.cli("token", cwd="..").stderr

    for remove in (runtime / "shop.sock").unlink, lambda: shutil.rmtree(runtime):
        remove()
        assert site.cli("token").returncode == 0
        until(lambda: (runtime / "shop.sock").exists() and (runtime / "shop.json").read_text())
        assert cluster.status()["name"] == "shop"
    assert "is running" in site.cli("run", "probe:wsgi", "-b127.0.0.1:0", "--name=shop").stderr

    runtime.rename(site.base / "moved")
    while not runtime.is_file():  # the master may be quicker
        shutil.rmtree(runtime, ignore_errors=True)
        runtime.touch()
    cluster.wait_for_log("cannot keep the cluster's record")
    assert site.cli("cache", "save", "a", "1", "--name=shop").returncode == 0
    assert site.cli("reload").returncode == 0
    assert site.cli("stop").stdout == "stopped\n"
    assert cluster.wait() == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_user_gets_nothing_from_the_abstract_socket(site):
    cluster = site.run("wsgi", workers=1)
    sockets = psutil.Process(cluster.pid).net_connections("unix")
    (name,) = {each.laddr[1:] for each in sockets if "-control-" in each.laddr}
    curl = "curl", "-s", "--abstract-unix-socket", name, "localhost/token"
    assert "token" in site.execute(*curl).stdout
    with socket.socket(socket.AF_UNIX) as stranger:
        # The kernel tells the master who called `connect`.
        subprocess.run("true", user=65534, preexec_fn=lambda: stranger.connect(f"\0{name}"))
        with suppress(BrokenPipeError):
            stranger.sendall(b"GET /token HTTP/1.0\r\n\r\n")
        with suppress(ConnectionResetError):
            assert stranger.recv(1000) == b""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
def test_a_full_runtime_directory_gets_one_line_and_the_cluster_serves(site):
    site.deploy()
    (site.base / "run").mkdir()
    fill = 'mount -t tmpfs -o size=4k,mode=700 none ../run && echo >../run/fill && exec "$@"'
    if site.execute("unshare", "-m", "sh", "-c", fill, "sh", "true").returncode:
        pytest.skip("this kernel does not allow mounts")
    command = COMMAND, "run", "probe:wsgi", "-w1", "-b127.0.0.1:0"
    cluster = site.spawn("unshare", "-m", "sh", "-c", fill, "sh", *command)
    cluster.wait_for_log("serving on")
    assert cluster.log.count("No space left on device; make room there") == 1
    assert site.cli("stop").stdout == "stopped\n"


def test_sigquit_stops_at_once_with_0_and_spares_only_what_the_app_detached(site, background):
    cluster = site.run("wsgi", "--stop-delay=100", workers=1)
    popen = "__import__('subprocess').Popen(['sleep', '100'], start_new_session={}).pid"
    attached, detached = (psutil.Process(cluster.eval(popen.format(new))) for new in (False, True))
    background(cluster.get, "/sleep?s=100")
    until(lambda: site.notes("sleeping"))
    began = time.monotonic()
    cluster.signal(signal.SIGQUIT)
    assert cluster.wait() == 0
    assert time.monotonic() - began < 15
    assert (is_alive(attached), is_alive(detached)) == (False, True)
    detached.kill()
