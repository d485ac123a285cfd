"""Whatever fails in the master, it says so, recovers, and can be found and stopped."""

import asyncio
import os
import resource
import signal
import sys
import time
from contextlib import closing

import psutil
import pytest

from rollcluster.common.background import keep_running, spawn
from rollcluster.wire import cache
from rollcluster.wire.channel import Channel
from rollcluster.wire.dial import dial
from tests.support.site import is_alive, until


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


def test_a_master_that_lacks_descriptors_for_a_greeting_hangs_up(site):
    cluster = site.run("wsgi", workers=1)
    master, address = psutil.Process(cluster.pid), cluster.status()["address"]
    _, hard = master.rlimit(resource.RLIMIT_NOFILE)
    free = sorted(set(range(1000)) - set(map(int, os.listdir(f"/proc/{cluster.pid}/fd"))))
    master.rlimit(resource.RLIMIT_NOFILE, (free[3], hard))  # enough to accept, but not to pass any
    with closing(Channel(dial(address), cache.to_writer)) as channel:
        channel.send(cache.Join(cache.PROTOCOL, generation=0, options={}, known_master=0))
        with pytest.raises(EOFError):
            channel.receive(10)
    cluster.wait_for_log("Too many open files")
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


@pytest.mark.causes_faults
def test_an_action_that_raises_ends_as_a_failure_and_later_ones_are_carried_out(site):
    site.write(
        "main.py",
        """
        import os
        from rollcluster.cli import main
        from rollcluster.master.processes.releases import Releases
        from rollcluster.master.processes.workers import Workers

        def sabotage(owner, name):
            real = getattr(owner, name)
            def failing(*arguments):
                if os.path.exists(os.path.join(os.environ["NOTES"], name)):
                    raise KeyError("a bug")
                return real(*arguments)
            setattr(owner, name, failing)

        sabotage(Releases, "begin")
        sabotage(Workers, "boot")
        main()
        """,
    )
    site.deploy()
    cluster = site.launch(sys.executable, "main.py", "run", "probe:wsgi", "-w1", "-b127.0.0.1:0")
    for step in "begin", "boot":
        site.note(step)
        assert "KeyError('a bug')" in cluster.try_reload()["reason"]
        (site.base / "notes" / step).unlink()
    cluster.assert_logged("the master failed to carry out", times=2)
    cluster.reload()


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
    cluster.wait_for_log("the template did not fork web 0 within 4s")
    cluster.wait_for_log("it was stopped by a signal")
    assert cluster.stop() == 0


def test_a_janitor_that_takes_no_input_is_replaced_but_none_starts_after_the_end(site):
    """In a process of its own, since `Children` reaps every child."""
    site.write(
        "main.py",
        """
        import asyncio, os, signal, psutil
        from rollcluster.master.processes.children import Children

        def jam(children):
            pid = children.janitor.pid
            os.kill(pid, signal.SIGSTOP)
            while children.janitor:  # until its socket is full
                children.set_grace(0)
            return pid

        def living():
            return [child.pid for child in psutil.Process().children()]

        async def main():
            children = Children("test", grace=0)
            children.tick()
            # A tick reaps first. A briefing starts the next before the last one is reaped.
            for replace in children.tick, lambda: children.set_grace(0):
                last = jam(children)
                os.waitid(os.P_PID, last, os.WEXITED | os.WNOWAIT)
                replace()
                janitor = children.janitor
                children.tick()
                assert (children.janitor, living()) == (janitor, [janitor.pid])
            children.kill_all()
            children.tick()
            assert (children.janitor, living()) == (None, [])

        asyncio.run(main())
        """,
    )
    result = site.execute(sys.executable, "main.py")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("the janitor is out of order") == 2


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
