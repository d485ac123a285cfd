"""Over a second of real imports, and over 100 MB of objects."""

import json

import django.contrib.admin
import django.test  # noqa: F401
import fastapi  # noqa: F401
import flask  # noqa: F401
import numpy  # noqa: F401
from version import VERSION

CATALOGUE = [
    json.loads(f'{{"id": {number}, "name": "item {number}", "tags": ["a", "b"]}}')
    for number in range(200_000)
]


def answer(body):
    return json.dumps({"version": VERSION, "body": body.decode()}).encode()


def wsgi(environ, start_response):
    content = answer(environ["wsgi.input"].read())
    start_response("200 OK", [("content-length", str(len(content)))])
    return [content]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        body, more = b"", True
        while more:
            event = await receive()
            body, more = body + event.get("body", b""), event.get("more_body")
        content = answer(body)
        headers = [(b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": content})
