"""Sends a new worker's own engine the warm-up and the health check, before it takes any traffic."""

import http.client
import logging
import time
from contextlib import closing

from rollcluster.engines.base import HttpEngine
from rollcluster.errors import AppError

log = logging.getLogger("rollcluster")

_COUNT_WAIT = 1.0


def prove_fit(engine: HttpEngine) -> None:
    """Raises AppError unless the app answers as it should. None of this is counted as traffic."""
    settings = engine.settings
    for path in settings.warm_up:
        asked = f"warm-up GET {path} (Host: {settings.health_host})"
        status = _get(engine, path or "/", asked)
        if status >= 500:
            raise AppError(f"{asked} answered {status}")
        if status >= 400:
            log.warning("%s answered %d; check warm_up and health_host", asked, status)
    if settings.health_path:
        asked = f"health check GET {settings.health_path} (Host: {settings.health_host})"
        status = _get(engine, settings.health_path, asked)
        if not 200 <= status < 300:
            hint = "; if the app allows only some hosts, set health_host to one" * (status == 400)
            raise AppError(f"{asked} answered {status}, not 2xx{hint}")
    # An engine counts a request a moment after its client has the answer.
    deadline = time.monotonic() + _COUNT_WAIT
    while engine.activity.running() and time.monotonic() < deadline:
        time.sleep(0.001)
    engine.activity.forget()


def _get(engine: HttpEngine, path: str, asked: str) -> int:
    """An app that insists on HTTPS is asked again, as if through a proxy that ends TLS."""
    headers = {"Host": engine.settings.health_host, "Connection": "close"}
    try:
        status, location = _exchange(engine, path, headers)
        if 300 <= status < 400 and location.startswith("https://"):
            secure = {"X-Forwarded-Proto": "https", **engine.proxies.secure_headers}
            with engine.proxies.trusting_all():  # nobody else can reach this worker yet
                status, _ = _exchange(engine, path, headers | secure)
    except (OSError, http.client.HTTPException) as error:
        raise AppError(f"{asked} got no answer: {error!r}") from None
    return status


def _exchange(engine: HttpEngine, path: str, headers: dict[str, str]) -> tuple[int, str]:
    with closing(http.client.HTTPConnection("localhost")) as client:
        client.sock = engine.connect_privately()
        client.request("GET", path, headers=headers)
        response = client.getresponse()
        response.read()
        return response.status, response.getheader("Location", "")
