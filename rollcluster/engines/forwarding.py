"""Finds the real client and scheme behind trusted proxies, alike for WSGI and ASGI."""

import functools
import ipaddress
from collections.abc import Collection


class Proxies:
    def __init__(self, allowed: Collection[str]) -> None:
        self._any = "*" in allowed
        self._unix = "unix" in allowed
        self._networks = [ipaddress.ip_network(a) for a in allowed if a not in ("*", "unix")]
        self._trusts = functools.lru_cache(1024)(self._is_allowed)

    def trusts(self, peer: str | None) -> bool:
        """On a unix socket, `peer` is nothing or a path."""
        return self._any or (self._trusts(peer) if peer else self._unix)

    def client(self, forwarded_for: str) -> str | None:
        """The nearest hop that is not ours. Anything further left is the client's own claim."""
        hop = None
        for written in reversed(forwarded_for.split(",")):
            hop = _address(written.strip())
            if not hop or not self.trusts(hop):
                break
        return hop

    @staticmethod
    def is_secure(forwarded_proto: str) -> bool:
        return forwarded_proto.rpartition(",")[2].strip().lower() in ("https", "wss")

    def _is_allowed(self, host: str) -> bool:
        if not _is_address(host.partition("%")[0]):
            return self._unix
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in network for network in self._networks)


def _address(hop: str) -> str | None:
    """The address in a hop, which some proxies write with a port."""
    if hop.startswith("["):
        hop = hop[1:].partition("]")[0]
    elif hop.count(":") == 1:
        hop = hop.partition(":")[0]
    return hop if len(hop) < 64 and _is_address(hop) else None


@functools.lru_cache(1024)
def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return "%" not in text
