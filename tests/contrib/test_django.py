"""A project as `django-admin startproject` makes it, and the cache backend."""

import asyncio
import re
import sys
import threading
import time

import pytest

from rollcluster.cache.client import reader
from rollcluster.contrib.django import Cache
from tests.support.traffic import Traffic

VIEWS = """
from django.http import JsonResponse
from django.views.decorators.csrf import csrf_exempt

@csrf_exempt
def count(request):
    return JsonResponse({{"version": {version}, "body": request.body.decode()}})

def visit(request):
    request.session["visits"] = request.session.get("visits", 0) + 1
    return JsonResponse({{"visits": request.session["visits"]}})
"""
URLS = """
from . import views
urlpatterns += [path("count", views.count), path("visit", views.visit)]
"""


@pytest.fixture
def project(site):
    site.execute(sys.executable, "-m", "django", "startproject", "shop", ".").check_returncode()
    return site


def append(file, text):
    file.write_text(file.read_text() + text)


def test_an_untouched_project_serves_reloads_and_refuses_a_broken_view(project, interface):
    cluster = project.run(f"shop.{interface}")
    assert "The install worked successfully" in cluster.request("/")[1]
    assert cluster.status()["templates"]
    append(project.path / "shop/urls.py", URLS)
    project.write("shop/views.py", VIEWS.format(version=1))
    cluster.reload()
    with Traffic(cluster.port, reconnecting=0) as traffic:
        project.write("shop/views.py", VIEWS.format(version="= broken"))
        refused = project.cli("reload")
        assert refused.returncode != 0
        assert re.search(r"views\.py.*SyntaxError", refused.stderr, re.DOTALL)
        project.write("shop/views.py", VIEWS.format(version=2))
        cluster.reload()
        reloaded = time.monotonic()
        traffic.wait_for()
    assert not traffic.failures
    assert traffic.versions(since=reloaded) == {2}


def test_cached_sessions_and_a_management_command_that_attaches(project):
    def manage(*words):
        return project.execute(sys.executable, "manage.py", *words)

    append(project.path / "shop/urls.py", URLS)
    project.write("shop/views.py", VIEWS.format(version=1))
    append(
        project.path / "shop/settings.py",
        "SESSION_ENGINE = 'django.contrib.sessions.backends.cached_db'\n"
        "CACHES = {'default': {'BACKEND': 'rollcluster.contrib.django.Cache', 'LOCATION': 'shop'}}",
    )
    manage("migrate").check_returncode()
    clear = "shell", "-c", "from django.core.cache import cache; cache.clear()"
    assert "no cluster named 'shop'" in manage(*clear).stderr

    cluster = project.run("shop.wsgi", "--name=shop")
    with cluster.connect() as connection:
        connection.request("GET", "/visit")
        cookie = {"Cookie": connection.getresponse().headers["set-cookie"].partition(";")[0]}
    assert [cluster.get("/visit", headers=cookie)["visits"] for _ in range(6)] == [2, 3, 4, 5, 6, 7]
    assert cluster.status()["cache"]["entries"] == 1
    manage(*clear).check_returncode()
    assert cluster.status()["cache"]["entries"] == 0
    assert cluster.get("/visit", headers=cookie)["visits"] == 8


@pytest.fixture
def cache(rollcluster_local):
    return Cache("", {"OPTIONS": {"STORE": "django-test", "MAX_SIZE": "100kB"}})


def test_every_documented_method(cache):
    cache.set("none", None)
    assert (cache.get("none", 1), cache.get("absent", 1), "none" in cache) == (None, 1, True)
    assert [cache.add("a", 1), cache.add("a", 2), cache.get_or_set("a", 3)] == [True, False, 1]
    assert cache.get_or_set("b", lambda: 4) == 4
    assert [cache.incr("a", 10), cache.decr("a"), asyncio.run(cache.aincr("a"))] == [11, 10, 11]
    with pytest.raises(ValueError, match="not found"):
        cache.incr("absent")
    assert cache.set_many({"c": 5, "d": 6}) == []
    cache.delete_many(["c", "absent"])
    assert cache.get_many(["b", "c", "d"]) == {"b": 4, "d": 6}
    assert [cache.delete("none"), cache.delete("none")] == [True, False]
    assert cache.incr_version("d") == 2
    assert (cache.get("d"), cache.get("d", version=2)) == (None, 6)
    cache.clear()
    assert not cache.has_key("a")
    cache.close()


def test_timeouts(cache, monkeypatch):
    cache.set_many({"default": 1, "zeroed": 1, "touched": 1})
    cache.set("forever", 1, None)
    cache.set("zeroed", 2, 0)
    cache.incr("default")
    assert [cache.touch("touched", None), cache.touch("absent"), cache.add("x", 1, -1)] == [
        True,
        False,
        True,
    ]
    assert "zeroed" not in cache
    assert "x" not in cache
    later = time.monotonic() + 301
    for module in time, reader:
        monkeypatch.setattr(module, "monotonic", lambda: later)
    assert list(cache.get_many(["default", "touched", "forever"])) == ["touched", "forever"]


def test_it_evicts_and_never_leaves_a_stale_value(cache):
    for number in range(200):
        cache.set(number, "x" * 1000)
    assert (0 in cache, 199 in cache) == (False, True)
    assert cache.set_many({199: "x" * 200_000}) == [199]
    assert 199 not in cache
    with pytest.raises(TypeError, match="cannot pickle"):  # as from Django's own backends
        cache.set("lock", threading.Lock())
    cache.set("none", None)
    with pytest.raises(TypeError):
        cache.incr("none")
