"""The PROXY protocol, by which a load balancer that passes TCP through says who the client is."""

import ipaddress
import logging
import socket
import struct
import time
from contextlib import suppress
from http import HTTPStatus

from rollcluster.engines.forwarding import AllowList
from rollcluster.engines.limits import Refusal
from rollcluster.settings import Settings

log = logging.getLogger("rollcluster")

Endpoint = tuple[str, int]

_V1, _V2 = b"PROXY ", b"\r\n\r\n\x00\r\nQUIT\n"
_SIGNATURES = {"v1": (_V1,), "v2": (_V2,), "auto": (_V1, _V2)}
_LONGEST_V1 = 107
_V2_FIXED = 16
_V2_LOCAL, _V2_PROXY = 0x20, 0x21
_V2_ADDRESSES = {0x11: struct.Struct("!4s4sHH"), 0x21: struct.Struct("!16s16sHH")}  # TCP's
_PEEK = 4096
_WARN_EVERY = 10.0
_FORBIDDEN = Refusal(HTTPStatus(403), "This address may not use the PROXY protocol.")
_MALFORMED = Refusal(HTTPStatus(400), "The PROXY header is malformed.")


class ProxyRules:
    def __init__(self, settings: Settings) -> None:
        self.signatures = _SIGNATURES[settings.proxy_protocol]
        self.allowed = AllowList((*settings.proxy_allow_from, "unix"))
        self.expects_tls = bool(settings.certfile)
        self._next_warning = 0.0

    def warn(self, peer: str, refusal: Refusal) -> None:
        if time.monotonic() > self._next_warning:
            self._next_warning = time.monotonic() + _WARN_EVERY
            remedy = "; see proxy_allow_from" if refusal is _FORBIDDEN else ""
            reason = refusal.reason.removesuffix(".")
            log.warning("refused a connection from %s: %s%s", peer or "a socket", reason, remedy)


class ProxyHeader:
    """Takes the header off a new connection, and not one byte more, since TLS may follow.

    As under gunicorn, a connection may also begin without one.
    """

    def __init__(self, rules: ProxyRules, sock: socket.socket, peer: str) -> None:
        self.client: Endpoint | None = None  # a proxy's own health check names none
        self.server: Endpoint | None = None
        self.unparsed = b""  # what looked like the start of a header, and was the client's own
        self._rules = rules
        self._sock = sock
        self._peer = peer

    def read(self) -> bool:
        """Whether it is done. Never waits. Raises OSError if the connection must be closed."""
        try:
            while not self._read_more():
                pass
        except BlockingIOError:
            return False
        except (ValueError, struct.error):
            self._refuse(_MALFORMED)
        if self.unparsed and self._rules.expects_tls:
            raise ConnectionAbortedError  # it is neither a header nor TLS
        return True

    def _read_more(self) -> bool:
        if not (peeked := self._sock.recv(_PEEK, socket.MSG_PEEK | socket.MSG_DONTWAIT)):
            raise ConnectionResetError
        data, signatures = self.unparsed + peeked, self._rules.signatures
        if not any(data[: len(each)] == each[: len(data)] for each in signatures):
            return True
        size = None
        if data.startswith(signatures):
            if not self._rules.allowed.trusts(self._peer):
                self._refuse(_FORBIDDEN)
            size = _size_of(data)
        # What is only peeked at would keep the socket readable.
        self.unparsed += self._sock.recv(min(size or len(data), len(data)) - len(self.unparsed))
        if len(self.unparsed) != size:
            return False
        header, self.unparsed = self.unparsed, b""
        if ends := _parse_v1(header) if header.startswith(_V1) else _parse_v2(header):
            self.client, self.server = ends
        return True

    def _refuse(self, refusal: Refusal) -> None:
        self._rules.warn(self._peer, refusal)
        with suppress(OSError):
            self._sock.recv(_PEEK, socket.MSG_DONTWAIT)  # or the close would reset the answer
        self._sock.send(refusal.encode(), socket.MSG_DONTWAIT)
        raise ConnectionAbortedError


def _size_of(data: bytes) -> int | None:
    """That of the header that it begins with, once that is known."""
    if data.startswith(_V2):
        return _V2_FIXED + int.from_bytes(data[14:16]) if len(data) >= _V2_FIXED else None
    if (end := data.find(b"\r\n", 0, _LONGEST_V1)) >= 0:
        return end + 2
    if len(data) >= _LONGEST_V1:
        raise ValueError("the line is too long")
    return None


def _parse_v1(header: bytes) -> tuple[Endpoint, Endpoint] | None:
    _, kind, *words = header.decode("ascii").removesuffix("\r\n").split(" ")
    if kind == "UNKNOWN":
        return None
    client, server, *ports = words
    client_port, server_port = map(int, ports)
    versions = {f"TCP{ipaddress.ip_address(each).version}" for each in (client, server)}
    are_ports = all(each.isdecimal() and int(each) <= 65535 for each in ports)
    if versions != {kind} or not are_ports or "%" in client + server:
        raise ValueError("these are no TCP addresses")
    return (client, client_port), (server, server_port)


def _parse_v2(header: bytes) -> tuple[Endpoint, Endpoint] | None:
    command, family = header[12:14]
    if command not in (_V2_LOCAL, _V2_PROXY):
        raise ValueError("the version or the command is unknown")
    if command == _V2_LOCAL or family not in _V2_ADDRESSES:
        return None
    client, server, client_port, server_port = _V2_ADDRESSES[family].unpack_from(header, _V2_FIXED)
    client, server = (str(ipaddress.ip_address(each)) for each in (client, server))
    return (client, client_port), (server, server_port)
