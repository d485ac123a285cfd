"""Publishing and subscribing."""

import asyncio
import os
import shutil
import signal
from contextlib import ExitStack

import pytest

from rollcluster import cache_sync
from rollcluster.cache.client import topics
from rollcluster.cache.client.process import process_cache
from rollcluster.errors import CacheValueError
from tests.support.site import ROOT
from tests.support.websocket import connect_websocket


def test_a_subscription_hears_its_topic_until_it_is_closed(rollcluster_local, background):
    cache_sync.publish("a", "too early")
    with cache_sync.subscribe("a") as messages:
        assert messages.get(timeout=0) is None
        hearing = background(list, messages)
        for topic, data in ("a", None), ("b", 1), ("a", [2]):
            cache_sync.publish(topic, data)
    cache_sync.publish("a", "too late")
    assert hearing.result() == [
        cache_sync.TopicMessage("a", data, os.getpid(), 0) for data in (None, [2])
    ]
    dropped = cache_sync.subscribe("a")._inbox
    assert dropped not in process_cache.watchers.active()
    with pytest.raises(CacheValueError, match="must be a str"):
        cache_sync.subscribe(7)


def test_a_message_that_comes_just_before_the_close_is_not_lost(rollcluster_local, monkeypatch):
    messages = cache_sync.subscribe("a")

    def find_nothing_a_moment_too_early(_):
        monkeypatch.delattr(messages._inbox, "take")
        cache_sync.publish("a", "last")
        messages.close()

    monkeypatch.setattr(messages._inbox, "take", find_nothing_a_moment_too_early)
    assert [message.data for message in messages] == ["last"]


def test_a_slow_subscriber_is_told_how_many_it_missed(rollcluster_local, monkeypatch):
    monkeypatch.setattr(topics, "MAX_BACKLOG", 500)

    async def hear():
        async with cache_sync.asubscribe("a") as messages:
            assert await messages.aget(timeout=0.01) is None
            for number in range(10):
                await cache_sync.apublish("a", number)
        return [(message.data, message.missed) async for message in messages]

    assert asyncio.run(hear()) == [(7, 7), (8, 0), (9, 0)]


def test_a_frozen_subscriber_harms_nobody_and_learns_what_it_missed(site):
    site.deploy(
        1,
        """
        messages = cache_sync.subscribe("news")  # at import, so each worker inherits it

        def account_for(count):
            heard = missed = 0
            while heard + missed < count:
                message = messages.get(20)
                heard, missed = heard + 1, missed + message.missed
                assert int(message.data[:5]) == heard + missed - 1
            return missed
        """,
    )
    publisher, sleeper = site.run("wsgi").each_worker()
    os.kill(sleeper.pid, signal.SIGSTOP)
    try:
        publisher.eval("[cache_sync.publish('news', f'{n:5}' * 200_000) for n in range(100)]")
    finally:
        os.kill(sleeper.pid, signal.SIGCONT)
    assert sleeper.eval("account_for(100)") > 20


def test_the_chat_gives_the_clients_of_all_workers_one_order(site, background):
    shutil.copy(ROOT / "examples/chat.py", site.path)
    cluster = site.run("chat:app", workers=3)
    assert "WebSocket" in cluster.request()[1]
    with ExitStack() as stack:
        clients, pids = [], cluster.pids()
        for wanted in pids:
            others = [pid for pid in pids if pid != wanted]
            for pid in others:
                os.kill(pid, signal.SIGSTOP)
            try:
                clients.append(
                    stack.enter_context(connect_websocket(f"ws://127.0.0.1:{cluster.port}/room/a"))
                )
            finally:
                for pid in others:
                    os.kill(pid, signal.SIGCONT)
        for name, client in enumerate(clients):
            background(list, map(client.send, [f"{name}: {number}" for number in range(30)]))
        heard = [[client.recv(20) for _ in range(90)] for client in clients]
    assert heard == [heard[0]] * 3
    assert [text for text in heard[0] if text[0] == "1"] == [f"1: {n}" for n in range(30)]
