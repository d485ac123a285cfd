"""A consistent hash ring that follows a source of members."""

import functools
import json
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import parse_qs

from uhashring import HashRing

from rollcluster.errors import ConfigError, NotRunning

log = logging.getLogger("rollcluster")

MAX_WEIGHT = 100
Members = Mapping[str, int] | Iterable[str]
C = TypeVar("C", bound=Callable[[dict[str, int]], object])


def owner(weights: frozenset[tuple[str, int]], key: str) -> str:
    return str(_built(weights).get_node(key))


@functools.lru_cache(16)
def _built(weights: frozenset[tuple[str, int]]) -> Any:
    for name, weight in weights:
        if type(weight) is not int or not 1 <= weight <= MAX_WEIGHT:
            raise ConfigError(f"{name} has weight {weight!r}; give a whole number from 1 to 100")
    return HashRing(dict(sorted(weights)))


class Ring:
    """A consistent hash ring: it gives each key an owner, and few keys move when members change.

    In `Ring(source)`, `source()` returns the members: names, or a mapping of names to weights from
    1 to 100. Each lookup calls it.
    """

    def __init__(self, source: Callable[[], Members]) -> None:
        self._source = source
        self._known: dict[str, int] | None = None
        self._callbacks: list[Callable[[dict[str, int]], object]] = []
        self._changing = threading.RLock()

    def node_for(self, key: object) -> str:
        """The member that owns `str(key)`. The same members give the same answer everywhere."""
        if not (members := self.nodes()):
            raise NotRunning("the ring has no members; its source must return at least one")
        return owner(frozenset(members.items()), str(key))

    def nodes(self) -> dict[str, int]:
        """The members and their weights. Like a lookup, this notices any change."""
        if (members := self._members()) == self._known:
            return members
        with self._changing:  # read again, so that changes are announced once and in order
            before, members = self._known, self._members()
            self._known = dict(members)
            if before is not None and before != members:
                self._announce(members)
        return members

    def on_change(self, callback: C) -> C:
        """Call `callback(nodes)` when the members are found to have changed."""
        self._callbacks.append(callback)
        return callback

    def answer(self, path: str, query: str) -> tuple[HTTPStatus, bytes]:
        body: object
        if path.endswith("/nodes"):
            status, body = HTTPStatus.OK, self.nodes()
        elif not path.endswith("/nodes/get"):
            status, body = HTTPStatus.NOT_FOUND, {"error": "ask for /nodes or /nodes/get?key="}
        elif keys := parse_qs(query, keep_blank_values=True).get("key"):
            status, body = HTTPStatus.OK, {"key": keys[0], "node": self.node_for(keys[0])}
        else:
            status, body = HTTPStatus.BAD_REQUEST, {"error": "add ?key="}
        return status, json.dumps(body).encode()

    def wsgi(self, environ: dict[str, Any], start_response: Any) -> list[bytes]:
        """A WSGI app that serves `.../nodes` and `.../nodes/get?key=`."""
        status, body = self.answer(environ["PATH_INFO"], environ.get("QUERY_STRING", ""))
        start_response(f"{status.value} {status.phrase}", [("content-type", "application/json")])
        return [body]

    async def asgi(self, scope: Any, receive: Any, send: Any) -> None:
        """The same as an ASGI app."""
        status, body = self.answer(scope["path"], scope["query_string"].decode("latin-1"))
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": status.value, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _announce(self, members: dict[str, int]) -> None:
        for callback in self._callbacks:
            try:
                callback(dict(members))
            except Exception:
                log.exception("a callback of the ring failed")

    def _members(self) -> dict[str, int]:
        members = self._source()
        return dict(members) if isinstance(members, Mapping) else dict.fromkeys(members, 1)
