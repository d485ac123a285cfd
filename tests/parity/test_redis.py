"""The same calls on django-redis and on our Django backend give the same results."""

import random
import time
from datetime import UTC, datetime, timedelta

import pytest
import redis
from django.conf import settings
from django_redis.cache import RedisCache

from rollcluster.contrib import redis_glob
from rollcluster.contrib.django import Cache
from tests.contrib.test_adapters import redis_socket  # noqa: F401

KEYS = ["a", "ab", "b:1", "b:2", "é", "a*", "[a]"]
PATTERNS = ["*", "a*", "b:?", "b:[12]", "b:[^1]", r"a\*", "*b*", "?", "??", "[a-b]*", r"\[*", "c"]


@pytest.fixture
def caches(redis_socket, rollcluster_local):  # noqa: F811
    if not settings.configured:
        settings.configure()
    common = {"KEY_PREFIX": "p[1]*"}
    return Cache("", common), RedisCache(f"unix://{redis_socket}", common)


def outcome(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except redis.exceptions.LockNotOwnedError:
        return "not owned"
    except redis.exceptions.LockError:
        return "lock error"


def minutes(time_left, unit=1):
    return time_left and round(time_left / unit / 60)


def story(cache, seed):
    dice, later = random.Random(seed), datetime.now(UTC) + timedelta(minutes=7)
    for step in range(400):
        key, pattern = dice.choice(KEYS), dice.choice(PATTERNS)
        timeout, version = dice.choice([None, 0, -1, 120, 600]), dice.choice([None, None, 2])
        seconds = dice.choice([0, -5, 180, timedelta(minutes=4)])
        match dice.randrange(12):
            case 0 | 1 | 2 | 3:
                condition = dice.choice([{}, {}, {"nx": True}, {"xx": True}])
                yield cache.set(key, step, timeout, version, **condition)
            case 4:
                yield cache.expire(key, seconds, version)
            case 5:
                yield cache.pexpire(key, seconds * 1000, version)
            case 6:
                yield cache.expire_at(key, later, version), cache.pexpire_at(key, later, 2)
            case 7:
                yield cache.persist(key, version)
            case 8:
                yield cache.delete_pattern(pattern, version=version)
            case 9:
                yield cache.incr(key, 2, version=version, ignore_key_check=True)
        yield sorted(cache.keys(pattern, version)), sorted(cache.iter_keys(pattern))
        yield cache.get(key), minutes(cache.ttl(key)), minutes(cache.pttl(key, 2), 1000)


def test_lifetimes_patterns_and_conditions(caches):
    assert list(story(caches[0], 1)) == list(story(caches[1], 1))


def test_patterns_match_as_in_redis(redis_socket):  # noqa: F811
    dice, client = random.Random(1), redis.Redis(unix_socket_path=str(redis_socket))
    keys = {"".join(dice.choices("ab-]^\\é", k=dice.randint(1, 3))) for _ in range(200)}
    client.mset(dict.fromkeys(keys, 1))
    for _ in range(2000):
        pattern = "".join(dice.choices("ab*?[]^-\\", k=dice.randint(1, 6)))
        expected = {key.decode() for key in client.keys(pattern)}
        assert set(filter(redis_glob.matcher(pattern), keys)) == expected, pattern
    assert not redis_glob.matcher("*a" * 40 + "*b")("a" * 1000)


def lock_story(cache):
    first, second = (
        cache.lock("k", timeout=120),
        cache.lock("k", blocking_timeout=0.01, sleep=0.005),
    )
    yield outcome(first.release), outcome(first.extend, 1), first.locked(), first.owned()
    yield (
        first.acquire(),
        first.acquire(blocking=False),
        second.acquire(),
        outcome(second.__enter__),
    )
    yield first.owned(), second.owned(), second.locked(), cache.lock("k", version=2).locked()
    yield cache.has_key("k"), minutes(cache.ttl("k")), first.extend(60), minutes(cache.ttl("k"))
    yield first.reacquire(), minutes(cache.ttl("k"))
    yield first.extend(0.01, replace_ttl=True), second.acquire(blocking_timeout=20)
    yield outcome(first.extend, 1), outcome(first.release), outcome(first.release)
    yield cache.ttl("k"), outcome(second.extend, 1), outcome(second.reacquire)
    yield cache.delete("k"), outcome(second.release), cache.has_key("k")
    with cache.lock("k", timeout=120) as held:
        yield held.owned()
    brief = cache.lock("k", timeout=0.001)
    brief.acquire()
    while brief.locked():
        time.sleep(0.001)
    yield outcome(brief.__exit__, None, None, None)


def test_locks(caches):
    assert list(lock_story(caches[0])) == list(lock_story(caches[1]))
