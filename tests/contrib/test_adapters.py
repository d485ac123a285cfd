"""The adapters, under the real libraries and across workers, and beside their Redis twins."""

import queue
import random
import shutil
import time

import flask
import flask_caching
import limits
import pytest
import socketio

from rollcluster import cache_sync
from rollcluster.contrib.limits import URI
from tests.support.site import until
from tests.test_docs import blocks

STRATEGIES = limits.strategies.STRATEGIES
FLASK_CACHE = "rollcluster.contrib.flask_caching.Cache"


@pytest.fixture
def redis_socket(site):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    pytest.importorskip("redis")
    path = site.base / "redis.sock"
    site.spawn("redis-server", "--port", 0, "--unixsocket", path, "--save", "")
    until(path.exists)
    return path


def deploy_from_docs(site):
    for code in blocks("docs/adapters.md", "python"):
        site.write(code.partition("\n")[0].removeprefix("# "), code)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_limits_decides_as_on_redis(redis_socket, rollcluster_local, strategy):
    def story(uri):
        limiter = STRATEGIES[strategy](limits.storage.storage_from_string(uri))
        dice, limit, seen = random.Random(1), limits.parse("7/hour"), []
        for _ in range(300):
            client, cost = dice.choice(["a", "b", "ü" * 2000]), dice.choice([1, 1, 2, 9])
            if dice.random() < 0.1:
                limiter.clear(limit, client)
            decided = limiter.test(limit, client, cost=cost), limiter.hit(limit, client, cost=cost)
            reset, remaining = limiter.get_window_stats(limit, client)
            # In a window's first millisecond, Redis says that it ends now and not in an hour.
            seen.append((*decided, remaining, round((reset - time.time()) / 60) % 60))
        assert limiter.storage.check()
        limiter.storage.reset()
        return seen, limiter.get_window_stats(limit, "a").remaining

    assert story(URI) == story(f"redis+unix://{redis_socket}")


@pytest.mark.parametrize(
    ("strategy", "admitted"),
    [("moving-window", [6, 4, 6, 4, 10]), ("sliding-window-counter", [6, 4, 3, 5, 10])],
)
def test_a_window_admits_more_as_time_passes(rollcluster_local, monkeypatch, strategy, admitted):
    limiter = STRATEGIES[strategy](limits.storage.storage_from_string(URI))
    began, counts = time.time(), []
    for seconds, tries in (0, 6), (40, 20), (75, 20), (105, 20), (300, 20):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: began + seconds)
        counts.append([limiter.hit(limits.parse("10/minute")) for _ in range(tries)].count(True))
    assert counts == admitted


def test_a_sliding_window_outlasts_the_lifetime_that_it_began_with(rollcluster_local):
    limiter = STRATEGIES["sliding-window-counter"](limits.storage.storage_from_string(URI))
    limit, store = limits.parse("10/hour"), cache_sync.store("limits")
    limiter.hit(limit)
    (origin,) = [id for id, _ in store.items() if id.startswith("origin")]
    store.touch(origin, 60)  # as when most of two windows has passed
    limiter.hit(limit)
    assert store.ttl(origin) > 3600


def test_flask_caching_answers_as_on_redis(redis_socket, rollcluster_local):
    def story(**config):
        app = flask.Flask("shop")
        cache = flask_caching.Cache(app, config=config)
        other = flask_caching.Cache(app, config=config | {"CACHE_KEY_PREFIX": "other"})
        long = "k" * 5000
        return [
            [cache.get("a"), cache.has("a"), cache.set("a", {"b": (1,)}), cache.get("a")],
            [cache.add("a", 2), cache.add("b", 2, timeout=0), cache.get_many("a", "b", "c")],
            [cache.set("none", None), cache.has("none"), cache.delete("none"), cache.delete("c")],
            [cache.cache.inc("n"), cache.cache.dec("new", 3), cache.get_dict("n", "new")],
            [cache.set_many({long: 1, "d": b"x"}), cache.get(long), cache.delete_many("d", "e")],
            [other.set("a", 1), cache.clear(), cache.get("a"), other.get("a")],
        ]

    twin = story(CACHE_TYPE="RedisCache", CACHE_REDIS_URL=f"unix://{redis_socket}")
    assert story(CACHE_TYPE=FLASK_CACHE) == twin


@pytest.mark.parametrize("app", ["limited:app", "limited_api:app"])
def test_a_limit_counts_for_all_workers_together(site, background, app):
    deploy_from_docs(site)
    cluster = site.run(app, workers=3)
    statuses = [background(cluster.request) for _ in range(130)]
    assert sorted(each.result()[0] for each in statuses) == [200] * 100 + [429] * 30


def test_no_strategy_lets_racing_workers_past_the_limit_and_a_view_is_cached_once(site, background):
    deploy_from_docs(site)
    site.deploy(
        1,
        """
        import cached, limits, rollcluster.contrib.limits
        def race(strategy):
            storage = limits.storage.storage_from_string("rollcluster://")
            limiter = limits.strategies.STRATEGIES[strategy](storage)
            meet(strategy, 3)
            return [limiter.hit(limits.parse("200/hour"), strategy) for _ in range(150)].count(True)
        """,
    )
    workers = site.run("wsgi", workers=3).each_worker()
    for strategy in STRATEGIES:
        races = [background(each.eval, f"race({strategy!r})") for each in workers]
        assert sum(race.result() for race in races) == 200, strategy
    pages = {each.eval("cached.app.test_client().get('/').text") for each in workers}
    assert len(pages) == 1


@pytest.mark.parametrize(
    "words",
    [("chat:app", "--preload=always"), ("chat_sync:app", "--threads=20")],
    ids=["async", "sync"],
)
def test_an_emit_reaches_the_clients_of_every_worker(site, words):
    deploy_from_docs(site)
    module = site.path / words[0].replace(":app", ".py")
    module.write_text(module.read_text() + "import os; sio.on('pid', lambda _: os.getpid())")
    cluster = site.run(*words, workers=2)
    clients, heard = {}, queue.Queue()

    def connect():
        client = socketio.Client(handle_sigint=False, reconnection=False)
        client.on("said", heard.put)
        client.connect(f"http://127.0.0.1:{cluster.port}", transports=["websocket"])
        if clients.setdefault(client.call("pid"), client) is not client:
            client.disconnect()
        return len(clients) == 2

    try:
        until(connect)
        for client in clients.values():
            client.emit("say", {"bytes": b"\0"})
            assert [heard.get(timeout=20) for _ in clients] == [{"bytes": b"\0"}] * 2
    finally:
        for client in clients.values():
            client.disconnect()
    assert heard.empty()
    assert cluster.stop() == 0
    assert [line for line in cluster.log.splitlines() if " INFO " not in line] == []
