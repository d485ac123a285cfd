"""Commands find a cluster by its files in the runtime directory, which its master keeps there."""

import os
import shutil
import signal

import pytest

from tests.support.site import COMMAND, until


def test_commands_find_the_cluster_by_any_path_and_after_a_cleaner_has_been(site):
    cluster = site.run("wsgi", "--name=shop", workers=1)
    runtime = site.base / "run"
    (site.base / "link").symlink_to(site.path)
    assert site.cli("token", cwd="../link").returncode == 0
    assert "no cluster started in" in site.cli("token", cwd="..").stderr

    for remove in (runtime / "shop.sock").unlink, lambda: shutil.rmtree(runtime):
        remove()
        assert site.cli("token").returncode == 0
        assert cluster.status()["name"] == "shop"
    assert "is running" in site.cli("run", "probe:wsgi", "-b127.0.0.1:0", "--name=shop").stderr

    runtime.rename(site.base / "moved")
    while not runtime.is_file():  # the master may be quicker
        shutil.rmtree(runtime, ignore_errors=True)
        runtime.touch()
    cluster.wait_for_log("cannot keep the cluster's record")
    assert cluster.get()["version"] == 1
    runtime.unlink()
    assert site.cli("cache", "save", "a", "1", "--name=shop").returncode == 0
    assert site.cli("reload").returncode == 0
    assert site.cli("stop").stdout == "stopped\n"
    assert cluster.wait() == 0


def test_the_files_of_a_killed_master_name_no_cluster(site):
    cluster = site.run("wsgi", "--name=shop", workers=1)
    cluster.signal(signal.SIGKILL)
    cluster.wait()
    assert "none is running" in site.cli("token").stderr
    assert site.run("wsgi", "--name=shop", workers=1).status()["name"] == "shop"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
def test_a_full_runtime_directory_gets_one_line_and_the_cluster_serves(site):
    site.deploy()
    runtime = site.base / "run"
    runtime.mkdir()
    fill = 'mount -t tmpfs -o size=4k,mode=700 none ../run && echo >../run/fill && exec "$@"'
    if site.execute("unshare", "-m", "sh", "-c", fill, "sh", "true").returncode:
        pytest.skip("this kernel does not allow mounts")
    command = COMMAND, "run", "probe:wsgi", "-w1", "-b127.0.0.1:0"
    cluster = site.spawn("unshare", "-m", "sh", "-c", fill, "sh", *command)
    cluster.wait_for_log("serving on")
    inside = "nsenter", "--mount", "--wd", f"--target={cluster.pid}"
    assert site.execute(*inside, COMMAND, "token", f"--control-socket={runtime}/site.sock").stdout
    site.execute(*inside, "rm", runtime / "fill")
    until(lambda: site.execute(*inside, COMMAND, "stop").stdout == "stopped\n")
    cluster.assert_logged("No space left on device; make room there", times=1)
