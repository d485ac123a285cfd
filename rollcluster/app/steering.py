"""Asks the master for a reload or a reset, from the app's code or for an HTTP request."""

import ipaddress
import json
import threading
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Literal
from urllib.parse import parse_qsl, urlsplit

from rollcluster.app.context import context
from rollcluster.errors import NotRunning
from rollcluster.settings import Settings
from rollcluster.wire.messages import Caller, Origin, Steer, Steered, is_on, to_steerer

Action = Literal["reload", "reset"]

MAX_WAITING = 32
_PROXY_HEADERS = {"forwarded", "via", "x-real-ip", "origin", "referer"}


def reload() -> int:
    """Ask for a rolling reload, and return at once with the generation that it will start."""
    return int(_ask(Steer("reload")).body["generation"])


def reset_reload() -> None:
    """Abandon the running rollout and the queued one, and end any crash back-off."""
    _ask(Steer("reset"))


class ControlRoutes:
    """`/reload` and `/reload-reset` on the app's port."""

    def __init__(self, settings: Settings) -> None:
        path = settings.control_path
        self.actions: dict[str, Action] = (
            {} if path == "off" else {path: "reload", f"{path}-reset": "reset"}
        )
        self.waiting: set[int] = set()  # threads that wait for the master; the worker outlasts them

    def answer(
        self,
        action: Action,
        method: str,
        query: str,
        headers: Mapping[str, str],
        origin: Origin | None,
    ) -> tuple[HTTPStatus, list[tuple[str, str]], bytes]:
        """`origin` is the real peer; header names are in lower case."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else None
        caller = Caller(bearer, origin, _is_direct(headers))
        wait = is_on(dict(parse_qsl(query, keep_blank_values=True)).get("wait"))
        steered = self._pass_on(method, Steer(action, wait, caller))
        body = json.dumps(steered.body).encode() + b"\n"
        response_headers = [
            ("content-type", "application/json"),
            ("content-length", str(len(body))),
            ("cache-control", "no-store"),
            ("allow", "GET, POST"),
        ]
        return HTTPStatus(steered.status), response_headers, body

    def _pass_on(self, method: str, steer: Steer) -> Steered:
        if method not in ("GET", "POST"):
            return Steered(405, {"error": "use GET or POST"})
        if len(self.waiting) >= MAX_WAITING:
            return Steered(429, {"error": "too many control requests are waiting; try again"})
        self.waiting.add(threading.get_ident())
        try:
            return _ask(steer)
        except NotRunning as error:
            return Steered(503, {"error": str(error)})
        finally:
            self.waiting.discard(threading.get_ident())


def _ask(steer: Steer) -> Steered:
    steered: Steered = context.ask(steer, to_steerer, is_patient=steer.wait)
    if steered.status == HTTPStatus.SERVICE_UNAVAILABLE:
        raise NotRunning(steered.body["error"])
    return steered


def _is_direct(headers: Mapping[str, str]) -> bool:
    if any(name in _PROXY_HEADERS or name.startswith("x-forwarded-") for name in headers):
        return False
    if headers.get("sec-fetch-site", "none") != "none":
        return False
    with suppress(ValueError):
        host = urlsplit("//" + headers.get("host", "")).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False
