"""Finds the real client and scheme behind trusted proxies, for WSGI and ASGI."""

import functools
import ipaddress
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from wsgiref.types import WSGIEnvironment

from rollcluster.settings import Settings

_SCHEMES = {"http": "http", "ws": "http", "https": "https", "wss": "https"}
SOCKET_PEER = "rollcluster.socket_peer"  # in an environ whose REMOTE_ADDR is a PROXY header's
_FOR = "HTTP_X_FORWARDED_FOR"
_PROTO = "HTTP_X_FORWARDED_PROTO"


class AllowList:
    def __init__(self, allowed: Collection[str]) -> None:
        self._any = "*" in allowed
        self._unix = "unix" in allowed
        self._networks = [ipaddress.ip_network(a) for a in allowed if a not in ("*", "unix")]
        self._is_listed = functools.lru_cache(1024)(self._look_up)

    def trusts(self, peer: str | None) -> bool:
        """On a unix socket, `peer` is nothing or a path."""
        return self._any or self._is_listed(peer)

    def _look_up(self, host: str | None) -> bool:
        if not host or not _is_address(host.partition("%")[0]):
            return self._unix
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in network for network in self._networks)


class Proxies(AllowList):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.forwarded_allow_ips)
        self._reads_client = settings.forwarded_for
        pairs = (header.partition(":") for header in settings.secure_scheme_headers)
        self.secure_headers = {name: value.strip() for name, _, value in pairs}
        self._secure = {_key(name): value for name, value in self.secure_headers.items()}
        self._forwarder_names = {name.upper() for name in settings.forwarder_headers}
        self._header_map = settings.header_map
        self.environ_keys = {_FOR, *self._secure}  # `apply` does nothing without one of these

    @contextmanager
    def trusting_all(self) -> Iterator[None]:
        before, self._any = self._any, True
        try:
            yield
        finally:
            self._any = before

    def client_and_port(
        self, forwarded_for: str, believes_any: bool = False
    ) -> tuple[str, int] | None:
        """The nearest hop that is not ours. Anything further left is the client's own claim.

        With `believes_any`, `*` makes every hop ours, as it does under uvicorn.
        """
        if not self._reads_client:
            return None
        is_ours = self.trusts if believes_any else self._is_listed
        for written in reversed(forwarded_for.split(",")):
            if not (hop := _read_hop(written.strip())):
                return None
            host, _ = hop
            if not is_ours(host):
                break
        return hop

    @staticmethod
    def scheme(forwarded_proto: str) -> str | None:
        """`http` or `https`, as the nearest proxy says."""
        return _SCHEMES.get(forwarded_proto.rpartition(",")[2].strip().lower())

    def apply(self, environ: WSGIEnvironment) -> bool:
        """Put in the environ what a trusted proxy says. False if its headers disagree.

        As under gunicorn, `*` never lets a stranger choose REMOTE_ADDR.
        """
        if not self._is_from_proxy(environ):
            return True
        peer = environ["REMOTE_ADDR"]
        if self._is_listed(peer) and (client := self.client_and_port(environ.get(_FOR, ""))):
            host, port = client
            environ["REMOTE_ADDR"], environ["REMOTE_PORT"] = host, str(port)
        claims = {
            environ[key] == word or (key == _PROTO and self.scheme(environ[key]) == word)
            for key, word in self._secure.items()
            if key in environ
        }
        if claims:
            environ["wsgi.url_scheme"] = "https" if all(claims) else "http"
        return len(claims) < 2

    def underscored(
        self, fields: Iterable[tuple[bytes, bytes]], environ: WSGIEnvironment
    ) -> Iterator[tuple[str, str]]:
        """The environ's key and value for each field with an underscore that may reach the app.

        Others could pass for a proxy's, as X_Forwarded_For would. Raises ValueError to refuse.
        """
        names = self._forwarder_names if self._is_from_proxy(environ) else set()
        for name, value in fields:
            if b"_" not in name:
                continue
            text = name.decode().upper()
            if text in names or "*" in names or self._header_map == "dangerous":
                yield _key(text), value.decode("latin-1")
            elif self._header_map == "refuse":
                raise ValueError(f"the header {text} has an underscore in its name")

    def _is_from_proxy(self, environ: WSGIEnvironment) -> bool:
        return self.trusts(environ.get(SOCKET_PEER, environ["REMOTE_ADDR"]))


def _key(name: str) -> str:
    return "HTTP_" + name.upper().replace("-", "_")


def _read_hop(hop: str) -> tuple[str, int] | None:
    """The address and the port, which is 0 unless the proxy has written one."""
    host, port = hop, ""
    if hop.startswith("["):
        host, _, rest = hop[1:].partition("]")
        port = rest.removeprefix(":")
    elif hop.count(":") == 1:
        host, _, port = hop.partition(":")
    if len(hop) > 64 or not _is_address(host):
        return None
    return host, int(port) if port.isdecimal() else 0


@functools.lru_cache(1024)
def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return "%" not in text
