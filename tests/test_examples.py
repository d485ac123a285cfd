"""The examples, an untouched Django project, and an installed package."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.site import ROOT, until


@pytest.fixture
def examples(site):
    shutil.copytree(ROOT / "examples", site.path, dirs_exist_ok=True)
    return site


def put(connection, path, value):
    connection.request("PUT", path, json.dumps(value))
    assert json.load(connection.getresponse()) == value


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def do_the_main_job(site, python):
    env = {"ROLLCLUSTER_PORT": "0", "ROLLCLUSTER_WORKERS": "2"}
    cluster = site.launch(python, "starlette_app.py", env=env)
    with cluster.connect() as connection:
        put(connection, "/items/a", {"colour": "red"})
    edit(site.path / "starlette_app.py", "Edit me, then reload.", "Edited.")
    site.execute(python, "-m", "rollcluster", "reload").check_returncode()
    assert cluster.get()["text"] == "Edited."
    assert cluster.get("/items/a") == {"colour": "red"}
    assert cluster.stop() == 0


def test_starlette(examples):
    do_the_main_job(examples, sys.executable)


def test_fastapi(examples):
    cluster = examples.run("fastapi_app:app")
    answers = [cluster.get("/squares/7") for _ in range(10)]
    assert answers == [answers[0] | {"square": 49}] * 10
    assert cluster.request("/squares/7")[0] == 429


def test_flask(examples):
    cluster = examples.run("flask_app:app")
    assert [cluster.get()["visits"] for _ in range(5)] == [1, 2, 3, 4, 5]


def test_django(examples):
    cluster = examples.run("django_app:application")
    first = cluster.get()
    cluster.reload()
    assert [cluster.get() for _ in range(5)] == [first] * 5


def test_wordcount(examples):
    cluster = examples.launch(sys.executable, "wordcount.py", env={"ROLLCLUSTER_PORT": "0"})
    assert cluster.get("/", b"a b a\n\nA c b") == [["a", 3], ["b", 2], ["c", 1]]
    cluster.reload()
    assert (
        examples.cli("send", "wordcount.count", '"some text"').stdout == '{"some": 1, "text": 1}\n'
    )


def test_mirror(examples):
    cluster = examples.run("mirror:app")
    examples.cli("cache", "save", "--store=rules", "vowels", '"[aeiou]"').check_returncode()
    until(lambda: cluster.get("/?q=a1") == ["digits", "vowels"])
    cluster.reload()
    assert cluster.get("/?q=a1") == ["digits", "vowels"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_does_the_main_job(examples, source):
    def run(*command):
        result = examples.execute(*command, timeout=110)
        assert result.returncode == 0, result.stderr

    uv, python = Path(sys.executable).with_name("uv"), examples.path / "venv/bin/python"
    locked = ROOT / "constraints.txt"
    run(uv, "venv", "--python", sys.executable, "venv")
    if source == "wheel":
        run(uv, "build", "--wheel", "--build-constraints", locked, "--out-dir", ".", ROOT)
    package = f"git+{ROOT.as_uri()}" if source == "git" else next(examples.path.glob("*.whl"))
    pins = "--constraints", locked, "--build-constraints", locked
    run(uv, "pip", "install", "--python", python, *pins, package, "starlette")
    assert list(examples.path.glob("venv/lib/*/site-packages/rollcluster/py.typed"))
    run("venv/bin/rollcluster", "--version")
    do_the_main_job(examples, python)
