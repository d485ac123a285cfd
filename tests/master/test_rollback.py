"""Which release serves, what the disk has, and the way back."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest

from rollcluster.master.identity import Fingerprint, identify, with_edits
from tests.support.site import until
from tests.support.traffic import Traffic

HOOKED = "rollcluster.before_release(lambda: note('hooks', VERSION))"


def point_current_at(site, name):
    (site.path / "next").symlink_to(name)
    (site.path / "next").replace(site.path / "current")


def test_a_rollback_returns_to_the_previous_directory_and_runs_no_hook(site):
    for number in 1, 2:
        site.deploy(number, HOOKED, into=f"releases/{number}")
        site.write(f"releases/{number}/REVISION", f"commit-{number}\n")
    point_current_at(site, "releases/1")
    cluster = site.run("wsgi", cwd="current")
    assert "no previous release" in site.cli("rollback", cwd="current").stderr
    point_current_at(site, "releases/2")
    assert cluster.status()["on_disk"]["revision"] == "commit-2"
    cluster.reload()
    status = cluster.status()
    assert status["release"] == {"directory": f"{site.path}/releases/2", "revision": "commit-2"}
    assert (status["on_disk"], status["notices"]) == (None, [])
    cluster.wait_for_log("from commit-2 in ")

    with Traffic(cluster.port) as traffic:
        result = site.cli("rollback", cwd="releases/1")  # as from a shell that was left there
        assert result.stdout.endswith(": commit-1\n"), result.stderr
        rolled_back = time.monotonic()
        traffic.wait_for()
    traffic.assert_lossless(site)
    assert traffic.versions(since=rolled_back) == {1}
    assert site.notes("hooks") == ["1", "2"]
    status = cluster.status()
    history = [(rollout["kind"], rollout["release"]["revision"]) for rollout in status["rollouts"]]
    assert history == [("start", "commit-1"), ("reload", "commit-2"), ("rollback", "commit-1")]
    assert "which was rolled back" in status["notices"][0]
    assert status["rollback"]["release"]["revision"] == "commit-2"

    shutil.rmtree(site.path / "releases/2")
    assert "have been changed or removed" in site.cli("rollback", cwd="releases/1").stderr


def test_the_previous_release_outlasts_reloads_and_restarts_that_change_nothing(site):
    for name, version in ("good", 1), ("bad", 2), ("retried", 2):
        site.deploy(version, HOOKED, into=name)
        site.write(f"{name}/REVISION", f"v{version}")
        site.write(f"{name}/.env", f"COLOUR={version}")
    site.write(
        "path/sitecustomize.py",
        """
        import os, rollcluster.wire
        rollcluster.wire.VERSION += os.path.exists(os.environ["NOTES"] + "/upgraded")
        """,
    )
    point_current_at(site, "good")
    env = {"PYTHONPATH": str(site.path / "path")}
    cluster = site.run("wsgi", "--env-file=.env", cwd="current", workers=1, env=env)
    cluster.reload()
    assert "no previous release" in cluster.status()["rollback"]["refusal"]
    point_current_at(site, "bad")
    cluster.reload()
    point_current_at(site, "retried")
    site.write("retried/rollcluster.toml", "backlog = 99")
    cluster.reload()
    assert cluster.status()["notices"] == ["the change of backlog waits for `rollcluster restart`"]
    for note in "the same rollcluster", "upgraded":
        site.note(note)
        assert cluster.try_restart()["state"] == "complete"
        assert cluster.status()["awaiting_restart"] == []

    site.write("good/.env", "COLOUR=edited")
    hooks = site.notes("hooks")
    assert cluster.control.post("/rollback?wait=1")["release"]["revision"] == "v1"
    assert cluster.eval("VERSION, os.environ['COLOUR']") == [1, "1"]
    assert site.notes("hooks") == hooks

    point_current_at(site, "good")  # only its settings differ now
    cluster.reload()
    assert cluster.eval("os.environ['COLOUR']") == "edited"
    assert cluster.control.post("/rollback?wait=1")["state"] == "complete"
    assert cluster.eval("VERSION, os.environ['COLOUR']") == [1, "1"]


def test_a_kept_template_brings_back_files_that_were_overwritten(site, preload):
    site.deploy(1, HOOKED + "\ndef in_factory(): assert not noted('broken')")
    cluster = site.run("wsgi", preload, "--keep-previous=600")
    site.deploy(2, HOOKED)
    cluster.reload()
    assert cluster.try_restart()["state"] == "complete"
    assert cluster.status()["rollback"]["kept_until"] > time.time() + 500
    with Traffic(cluster.port) as traffic:
        site.note("broken")
        assert "rollback failed: AssertionError" in site.cli("rollback").stderr
        (site.base / "notes/broken").unlink()
        for version in 1, 2, 1:
            outcome = json.loads(site.cli("rollback", "--json").stdout)
            answer = cluster.get()
            assert (answer["version"], answer["generation"]) == (version, outcome["generation"])
    traffic.assert_lossless(site)
    assert traffic.closes == 0
    assert site.notes("hooks") == ["1", "2", "2"]
    os.kill(cluster.pids()[0], signal.SIGKILL)
    until(lambda: cluster.status()["crashes"][-1]["generation"] == 7 and len(cluster.pids()) == 2)
    assert {each.get()["version"] for each in cluster.each_worker()} == {1}

    site.deploy(3)
    cluster.reload()
    until(lambda: len(cluster.family()) == 6)  # with two templates, and no more


def test_a_template_is_kept_only_for_its_time_and_one_request_starts_one_rollout(site):
    site.write(".env", "ROLLCLUSTER_RELEASE=v1")
    cluster = site.run("wsgi", "--keep-previous=0.5", "--env-file=.env", workers=1)
    assert cluster.status()["release"]["revision"] == "v1"
    site.deploy(2, "wait_for_note('go')")
    assert cluster.control.post("/reload?once=a")["generation"] == 2
    assert "a rollout is in progress" in site.cli("rollback").stderr
    site.note("go")
    assert cluster.control.post("/reload?once=a&wait=1")["generation"] == 2
    until(lambda: len(cluster.family()) == 4)
    assert "set keep_previous" in site.cli("rollback").stderr
    assert len(cluster.status()["rollouts"]) == 2


def test_optional_recycling_waits_while_the_files_are_not_the_releases(site):
    cluster = site.run("wsgi", "--max-age=3", workers=1)
    site.deploy(2, "raise ImportError")
    until(lambda: any("recycling waits" in notice for notice in cluster.status()["notices"]))
    status = cluster.status()
    assert "have changed" in status["notices"][0]
    assert status["state"] == "serving"
    pids = cluster.pids()
    site.deploy(1)
    until(lambda: cluster.pids() != pids and cluster.status()["notices"] == [])


def test_status_says_when_another_rollcluster_is_installed(site):
    (site.path / "path").mkdir()
    cluster = site.run("wsgi", workers=1, env={"PYTHONPATH": "path"})
    assert cluster.status()["installed_version"] is None
    site.write("path/rollcluster-99.dist-info/METADATA", "Name: rollcluster\nVersion: 99\n")
    assert "but 99 is installed" in cluster.status()["notices"][0]
    cluster.try_restart()
    status = cluster.status()
    assert (status["version"], status["notices"]) == ("99", [])


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_the_commit_is_what_git_says_it_is(tmp_path):
    def git(*words, cwd=tmp_path / "main"):
        command = "git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words
        return subprocess.check_output(command, cwd=cwd, text=True).strip()

    (tmp_path / "main/app").mkdir(parents=True)
    git("init", "-q")
    assert identify(tmp_path / "main").revision is None
    for words in (
        ("commit", "--allow-empty", "-m", "one"),
        ("pack-refs", "--all"),
        ("commit", "--allow-empty", "-m", "two"),
        ("checkout", "-q", "HEAD~"),
    ):
        git(*words)
        assert identify(tmp_path / "main/app").revision == git("rev-parse", "HEAD")
    git("worktree", "add", "-q", "../other")
    git("commit", "--allow-empty", "-m", "three", cwd=tmp_path / "other")
    assert identify(tmp_path / "other").revision == git("rev-parse", "other")

    fingerprint = Fingerprint(identify(tmp_path / "main"), {})
    assert fingerprint.is_intact()
    git("commit", "--allow-empty", "-m", "only a page template changes")
    assert not fingerprint.is_intact()

    module, names = tmp_path / "main/app/shop.py", []
    module.write_text("committed")
    git("add", ".")
    git("commit", "-m", "four")
    for text in "edited", "edited again", "committed":
        module.write_text(text)
        names.append(with_edits(identify(module.parent), [str(module)]))
    assert [name.partition(".")[0].removeprefix(names[2]) for name in names] == ["+edited"] * 2 + [
        ""
    ]
    assert (len(set(names)), names[2]) == (3, git("rev-parse", "HEAD"))
