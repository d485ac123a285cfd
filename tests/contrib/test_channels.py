"""The Channels layer, and a Django site that runs on the manual's settings with no Redis."""

import asyncio
import json
import sys
from contextlib import ExitStack

import pytest
from asgiref.sync import async_to_sync

from rollcluster.cache.client.process import process_cache
from rollcluster.contrib.channels import Layer
from rollcluster.errors import ConfigError
from tests.support.fleet import Fleet
from tests.support.websocket import connect_websocket
from tests.test_docs import blocks


def test_each_member_gets_its_own_copy_in_order_and_leaves_nothing_behind(rollcluster_local):
    layer, watched = Layer(), set(process_cache.watchers.all)

    async def consume(joined, count, leaves=False):
        name = await layer.new_channel()
        await layer.group_add("room", name)
        with pytest.raises(TimeoutError):  # which must not end the channel
            await asyncio.wait_for(layer.receive(name), 0.001)
        if leaves:
            await layer.group_discard("room", name)
        joined.set_result(name)
        return [(await layer.receive(name))["numbers"].pop() for _ in range(count)]

    async def converse():
        joined = [asyncio.Future() for _ in range(3)]
        members = [consume(joined[0], 3), consume(joined[1], 2), consume(joined[2], 1, leaves=True)]
        consuming = asyncio.gather(*members)
        names = await asyncio.gather(*joined)
        await Layer(prefix="other").group_send("room", {"numbers": [0]})
        await layer.group_send("room", {"numbers": [1]})
        await asyncio.to_thread(async_to_sync(layer.send), names[0], {"numbers": [2]})
        await layer.group_send("room", {"numbers": [3]})
        await layer.send(names[2], {"numbers": [4]})
        return await consuming

    assert asyncio.run(converse()) == [[1, 2, 3], [1, 3], [4]]
    assert set(process_cache.watchers.all) == watched


def test_what_it_cannot_do_is_said(rollcluster_local, caplog):
    with pytest.raises(ConfigError, match="no use for hosts"):
        Layer(hosts=[("127.0.0.1", 6379)])
    with pytest.raises(RuntimeError, match="not open in this process"):
        asyncio.run(Layer().group_add("room", "specific.!elsewhere"))
    asyncio.run(Layer().send("thumbnails", {}))
    assert "keeps no queues" in caplog.text


APP = """
    import os
    from asgiref.sync import async_to_sync
    from channels.generic.websocket import JsonWebsocketConsumer
    from channels.layers import get_channel_layer
    from django.core.cache import cache
    from django.http import JsonResponse
    from django.urls import path
    import rollcluster

    def announce(text):
        async_to_sync(get_channel_layer().group_send)("room", {"type": "said", "text": text})

    class Chat(JsonWebsocketConsumer):
        def connect(self):
            async_to_sync(self.channel_layer.group_add)("room", self.channel_name)
            self.accept()
            self.send_json(os.getpid())

        def receive_json(self, text):
            announce(text)

        def said(self, event):
            self.send_json(event["text"])

    def visit(request):
        cache.add("rate", 0, 60)
        if cache.incr("rate") > 3:
            return JsonResponse("slow down", status=429, safe=False)
        request.session["visits"] = request.session.get("visits", 0) + 1
        announce("from a view")
        rollcluster.call("jobs.announce", "from a task")
        return JsonResponse(request.session["visits"], safe=False)

    def locked(request):
        try:
            return JsonResponse(cache.lock("report").acquire(blocking=False), safe=False)
        except rollcluster.cache_sync.LockError as error:
            return JsonResponse(str(error), safe=False)

    urlpatterns = [path("visit", visit), path("locked", locked)]
"""
CHANNELS = """
INSTALLED_APPS += ["channels"]
ASGI_APPLICATION = "shop.asgi.application"
"""
ASGI = """
from channels.routing import ProtocolTypeRouter
from shop.urls import Chat
application = ProtocolTypeRouter({"http": application, "websocket": Chat.as_asgi()})
"""
JOBS = """
    import rollcluster, shop.asgi, shop.urls

    @rollcluster.task
    def announce(text):
        shop.urls.announce(text)
"""


def make_project(site):
    site.execute(sys.executable, "-m", "django", "startproject", "shop", ".").check_returncode()
    site.write("shop/urls.py", APP)
    site.write("jobs.py", JOBS)
    site.write("rollcluster.toml", '[services.jobs]\nmodule = "jobs"\nworkers = 1')
    settings = blocks("docs/without-redis.md", "python")[0] + CHANNELS
    for name, text in ("settings", settings), ("asgi", ASGI):
        with (site.path / f"shop/{name}.py").open("a") as file:
            file.write(text)
    manage(site, "migrate").check_returncode()


def manage(site, *words):
    return site.execute(sys.executable, "manage.py", *words)


def join_chat(stack, clusters, workers):
    """A client of each worker."""
    clients = {}
    while len(clients) < workers:
        for cluster in clusters:
            client = stack.enter_context(connect_websocket(f"ws://127.0.0.1:{cluster.port}/"))
            clients.setdefault(client.recv(20), client)
    return list(clients.values())


def assert_all_hear(clients, *texts):
    for client in clients:
        assert [json.loads(client.recv(20)) for _ in texts] == list(texts)


def test_a_site_with_channels_sessions_a_rate_limit_and_a_lock(site):
    make_project(site)
    cluster = site.run("shop.asgi", "--name=shop")
    with ExitStack() as stack:
        clients = join_chat(stack, [cluster], 2)
        clients[0].send('"from a client"')
        assert_all_hear(clients, "from a client")
        with cluster.connect() as connection:
            connection.request("GET", "/visit")
            cookie = {"Cookie": connection.getresponse().headers["set-cookie"].partition(";")[0]}
        assert_all_hear(clients, "from a view", "from a task")
        assert [cluster.get("/locked"), cluster.get("/locked")] == [True, False]
        code = "from shop.urls import *; announce(cache.lock('report').locked() and 'a command')"
        manage(site, "shell", "-c", code).check_returncode()
        assert_all_hear(clients, "a command")
    answers = [cluster.request("/visit", headers=cookie) for _ in range(3)]
    assert answers == [(200, "2"), (200, "3"), (429, '"slow down"')]
    assert "runworker cannot serve 'thumbnails'" in manage(site, "runworker", "thumbnails").stderr
    assert "Traceback" not in cluster.log


def test_the_chat_spans_hosts_and_a_lock_does_not_pass_for_a_fleets(site):
    make_project(site)
    flag = f"--cluster=nats://{Fleet(site).addresses[0]}"
    hosts = []
    for node in "ab":
        site.execute("cp", "-r", site.path / "shop", "jobs.py", site.write(f"{node}/x", "").parent)
        env = {"ROLLCLUSTER_NODE": node}
        hosts.append(site.run("shop.asgi", "--name=shop", flag, cwd=node, env=env, workers=1))
    with ExitStack() as stack:
        clients = join_chat(stack, hosts, 2)
        for number, client in enumerate(clients):
            client.send(str(number))
            assert_all_hear(clients, number)
    assert "only the workers of this host" in hosts[0].get("/locked")
