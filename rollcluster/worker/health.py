"""Asks a new worker's own engine for the health path, before it takes any traffic."""

import http.client
import socket
import time
from contextlib import closing

from rollcluster.engines.base import Connection, HttpEngine
from rollcluster.errors import AppError


def check_health(engine: HttpEngine) -> None:
    settings = engine.settings
    ours, theirs = _loopback_pair()
    engine.adopt(Connection(theirs.detach(), time.monotonic() + settings.keep_alive), pinned=True)
    asked = f"health check GET {settings.health_path} (Host: {settings.health_host})"
    with closing(http.client.HTTPConnection(settings.health_host)) as client:
        client.sock = ours
        try:
            headers = {"Host": settings.health_host, "Connection": "close"}
            client.request("GET", settings.health_path, headers=headers)
            response = client.getresponse()
            response.read()
        except (OSError, http.client.HTTPException) as error:
            raise AppError(f"{asked} got no answer: {error!r}") from None
    if not 200 <= response.status < 300:
        raise AppError(f"{asked} answered {response.status}, not 2xx")


def _loopback_pair() -> tuple[socket.socket, socket.socket]:
    """TCP and not a socketpair, since apps expect a client to have an address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ours = socket.create_connection(listener.getsockname(), timeout=None)
        while True:
            theirs, peer = listener.accept()
            if peer == ours.getsockname():
                return ours, theirs
            theirs.close()
