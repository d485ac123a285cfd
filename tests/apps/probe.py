"""The app that most tests run, as `probe:wsgi` or `probe:asgi`. Tests deploy new `release.py`s."""

import asyncio
import inspect
import json
import os
import time
from urllib.parse import parse_qsl

import release
from notes import note

import rollcluster
from rollcluster import cache_sync, worker

SCOPE = {**vars(release), **globals(), "cache_sync": cache_sync}


def evaluate(body):
    return eval(body, SCOPE)


def is_for_another(query):
    pid = int(query.get("pid", os.getpid()))
    return pid != os.getpid() and os.path.exists(f"/proc/{pid}")


def identify(path, body, request):
    if path == "/count":
        note("requests", body.split()[0].decode())
    return {
        "version": release.VERSION,
        "pid": os.getpid(),
        "id": worker.id,
        "generation": worker.generation,
        "body": body[:100].decode(),
        "length": len(body),
        **request,
    }


def failure(error):
    return {"error": type(error).__name__, "message": str(error)}


def wsgi(environ, start_response):
    path, query = environ["PATH_INFO"], dict(parse_qsl(environ["QUERY_STRING"]))
    body = b"" if path == "/unread" else environ["wsgi.input"].read()
    if path == "/stream":
        start_response("200 OK", [("content-type", "text/event-stream")])
        return events("stubborn" in query)
    if path == "/sleep":
        note("sleeping", os.getpid())
        time.sleep(float(query["s"]))
    if path == "/eval" and is_for_another(query):
        answer = None
    elif path == "/eval":
        try:
            answer = {"result": evaluate(body)}
        except Exception as error:
            answer = failure(error)
    else:
        request = {
            "client": environ["REMOTE_ADDR"],
            "scheme": environ["wsgi.url_scheme"],
            "root": environ["SCRIPT_NAME"],
            "url": environ["SCRIPT_NAME"] + path,
        }
        answer = identify(path, body, request)
    content = json.dumps(answer, default=repr).encode()
    start_response(f"{release.status(path)} Status", [("content-length", str(len(content)))])
    return [content]


def events(stubborn):
    while stubborn or not worker.draining:
        yield b"data: tick\n\n"
        time.sleep(0.02)
    yield b"data: bye\n\n"


async def asgi(scope, receive, send):
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        note("shutdowns", os.getpid())
        return await send({"type": "lifespan.shutdown.complete"})
    if scope["type"] == "websocket":
        return await echo(receive, send)
    path = scope["path"].removeprefix(scope["root_path"])
    query, body = dict(parse_qsl(scope["query_string"].decode())), b""
    while path != "/unread":
        event = await receive()
        body += event.get("body", b"")
        if not event.get("more_body"):
            break
    if path == "/stream":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        stream = events("stubborn" in query)
        while chunk := await asyncio.to_thread(next, stream, b""):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        return await send({"type": "http.response.body"})
    if path == "/sleep":
        note("sleeping", os.getpid())
        await asyncio.sleep(float(query["s"]))
    if path == "/eval":
        try:
            result = evaluate(body)
            answer = {"result": await result if inspect.isawaitable(result) else result}
        except Exception as error:
            answer = failure(error)
    else:
        request = {
            "client": scope["client"][0] if scope["client"] else "",
            "scheme": scope["scheme"],
            "root": scope["root_path"],
            "url": scope["path"],
        }
        answer = identify(path, body, request)
    content = json.dumps(answer, default=repr).encode()
    headers = [(b"content-length", b"%d" % len(content))]
    await send({"type": "http.response.start", "status": release.status(path), "headers": headers})
    return await send({"type": "http.response.body", "body": content})


async def echo(receive, send):
    async def say_goodbye():
        await send({"type": "websocket.send", "text": "goodbye"})

    await receive()
    await send({"type": "websocket.accept"})
    rollcluster.on_drain(say_goodbye)
    while (event := await receive())["type"] == "websocket.receive":
        await send({"type": "websocket.send", "text": f"{release.VERSION}: {event['text']}"})


def create_wsgi():
    release.in_factory()
    return wsgi


def create_asgi():
    release.in_factory()
    return asgi
