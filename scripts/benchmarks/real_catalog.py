"""Apps built on other people's frameworks: how each is set up, and what a visitor does with it.

A visit returns what it saw, which must be the same on rollcluster as on the app's usual server.
Every request takes a new connection, so that a visit meets all the workers.
"""

import json
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from http.cookiejar import CookieJar
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

from websockets.sync.client import connect

ROUNDS = 9
USER, PASSWORD = "visitor", "a long enough password"
_DATABASE = (
    "python -c \"import sqlite3; sqlite3.connect('data.db').executescript("
    "'create table items (id integer primary key, name text); "
    "insert into items (name) values (char(97)), (char(98))')\""
)
_DJANGO_SETUP = ("python manage.py migrate", "python manage.py createsuperuser --no-input")


class Visitor:
    def __init__(self, port):
        self.port = port
        self._opener = build_opener(ProxyHandler({}), HTTPCookieProcessor(CookieJar()))

    def get(self, path, data=None, headers=None):
        request = Request(f"http://127.0.0.1:{self.port}{path}", data, headers or {})
        try:
            with self._opener.open(request, timeout=60) as response:
                return response.read().decode()
        except HTTPError as error:
            with error:
                return f"status {error.code}"

    def post_json(self, path, body):
        headers = {"Content-Type": "application/json"}
        return json.loads(self.get(path, json.dumps(body).encode(), headers))

    def log_in(self, path, **fields):
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', self.get(path))[1]
        self.get(path, urlencode(fields | {"csrfmiddlewaretoken": token}).encode())


def _wagtail(visitor):
    visitor.log_in("/admin/login/", username=USER, password=PASSWORD)
    return ["Dashboard" in visitor.get("/admin/") for _ in range(ROUNDS)]


def _allauth(visitor):
    visitor.log_in("/accounts/login/", login=USER, password=PASSWORD)
    return [(visitor.get("/"), visitor.get(f"/fail/{number}")) for number in range(ROUNDS)]


def _superset(visitor):
    account = {"username": USER, "password": PASSWORD, "provider": "db"}
    token = visitor.post_json("/api/v1/security/login", account)["access_token"]
    headers = {"Authorization": f"Bearer {token}"}
    pages = (visitor.get("/api/v1/dashboard/", headers=headers) for _ in range(ROUNDS))
    return [(json.loads(page)["result"], "csrf" in visitor.get("/login/")) for page in pages]


def _datasette(visitor):
    return [visitor.get("/data/items.json?_shape=array") for _ in range(ROUNDS)]


def _dash(visitor):
    change = {"output": "graph.figure", "outputs": {"id": "graph", "property": "figure"}}
    return [
        visitor.post_json(
            "/_dash-update-component",
            change | {"inputs": [{"id": "count", "property": "value", "value": count}]},
        )
        for count in range(ROUNDS)
    ]


def _gradio(visitor):
    calls = ({"data": [str(number)]} for number in range(ROUNDS))
    return [visitor.post_json("/gradio_api/run/greet", call)["data"] for call in calls]


def _socketio(visitor):
    url = f"ws://127.0.0.1:{visitor.port}/socket.io/?EIO=4&transport=websocket"
    heard = []
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(url, proxy=None)) for _ in range(ROUNDS)]
        for client in clients:
            client.recv()
            client.send("40")
            client.recv()
        visitor.get("/")  # gives the last worker a moment to subscribe
        clients[0].send('42["shout","hello"]')
        for client in clients:
            with suppress(TimeoutError):
                heard.append(client.recv(3))
    return heard


def _fastapi(visitor):
    return [visitor.get(f"/items/{name}") for name in "ab"] + [
        visitor.get(f"/items/marker-{number}-end") for number in range(ROUNDS)
    ]


def _model(visitor):
    return [visitor.get(f"/?text=sentence+{number}") for number in range(ROUNDS)]


def _flask(visitor):
    return [visitor.get("/") for _ in range(ROUNDS)]


def _celery(visitor):
    return [visitor.get(f"/{number}") for number in range(ROUNDS)]


def _scheduler(visitor):
    """Whether its job still runs."""
    before = int(visitor.get("/"))
    time.sleep(1)
    return [int(visitor.get("/")) > before for _ in range(ROUNDS)]


@dataclass
class App:
    folder: str  # of its virtualenv
    requirements: str
    server: str
    target: str
    visit: Callable
    setup: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    companion: str = ""  # a command that runs beside it
    reports: bool = False  # its SDK sends the mock a marker for each round of a visit


_ADMIN = {
    "DJANGO_SUPERUSER_USERNAME": USER,
    "DJANGO_SUPERUSER_PASSWORD": PASSWORD,
    "DJANGO_SUPERUSER_EMAIL": "visitor@example.com",
}
APPS = {
    "Flask, one route": App("flask", "flask", "gunicorn", "with_flask:app", _flask),
    "Django, Celery": App(
        "celery",
        "django celery[redis]",
        "gunicorn",
        "with_celery.wsgi",
        _celery,
        companion="celery -A with_celery worker --pool solo",
    ),
    "FastAPI, APScheduler, DuckDB": App(
        "scheduler",
        "fastapi apscheduler<4 filelock duckdb",
        "uvicorn",
        "with_scheduler:app",
        _scheduler,
    ),
    "Wagtail": App(
        "wagtail",
        "wagtail",
        "gunicorn",
        "mysite.wsgi",
        _wagtail,
        ("wagtail start mysite .", *_DJANGO_SETUP),
        _ADMIN,
    ),
    "Django, allauth, Sentry": App(
        "allauth",
        "django-allauth[socialaccount] sentry-sdk",
        "gunicorn",
        "mysite.wsgi",
        _allauth,
        ("env -u DJANGO_SETTINGS_MODULE django-admin startproject mysite .", *_DJANGO_SETUP),
        _ADMIN | {"DJANGO_SETTINGS_MODULE": "allauth_settings"},
        reports=True,
    ),
    "Superset, on gevent": App(
        "superset",
        "apache-superset gevent rich cachetools flask-caching<2.4",  # 6.1 needs the last three
        "gunicorn",
        "superset.app:create_app()",
        _superset,
        (
            "superset db upgrade",
            f"superset fab create-admin --username {USER} --password '{PASSWORD}' "
            "--firstname A --lastname Visitor --email visitor@example.com",
            "superset init",
        ),
        {
            "SUPERSET_CONFIG_PATH": "superset_config.py",
            # The line from its docs, but for the address, the number of workers and StatsD.
            "GUNICORN_CMD_ARGS": "-k gevent --worker-connections 1000 --timeout 120 "
            "--limit-request-line 0 --limit-request-field_size 0",
        },
    ),
    "Datasette": App(
        "datasette", "datasette", "uvicorn", "with_datasette:app", _datasette, (_DATABASE,)
    ),
    "Dash": App("dash", "dash pandas", "gunicorn", "with_dash:server", _dash),
    "Gradio": App(
        "gradio",
        "gradio",
        "uvicorn",
        "with_gradio:app",
        _gradio,
        env={"GRADIO_ANALYTICS_ENABLED": "False"},
    ),
    "python-socketio, Redis": App(
        "socketio", "python-socketio redis", "uvicorn", "with_socketio:app", _socketio
    ),
    "FastAPI, SQLAlchemy, OpenTelemetry": App(
        "fastapi",
        "fastapi sqlalchemy[asyncio] opentelemetry-sdk opentelemetry-exporter-otlp-proto-http "
        "opentelemetry-instrumentation-fastapi opentelemetry-instrumentation-sqlalchemy",
        "uvicorn",
        "with_fastapi:app",
        _fastapi,
        (_DATABASE,),
        reports=True,
    ),
    "sentence-transformers": App(
        "embeddings",
        "fastapi sentence-transformers torch==2.13.0",
        "uvicorn",
        "with_model:app",
        _model,
    ),
}
