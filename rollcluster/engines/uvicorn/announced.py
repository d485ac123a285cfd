"""Accepts connections that may begin with a PROXY header, which asyncio's servers cannot do."""

import asyncio
import socket

from rollcluster.engines.base import HEAD_TIMEOUT
from rollcluster.engines.proxy_protocol import ProxyHeader, ProxyRules

_RETRY_ACCEPT = 0.1


async def accept(listener: socket.socket) -> socket.socket:
    """Not by `sock_accept`, which may lose a connection when it is cancelled."""
    while True:
        await _readable(listener)
        try:
            return listener.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):  # another worker was first, or it left
            pass
        except OSError:  # out of descriptors
            await asyncio.sleep(_RETRY_ACCEPT)


async def read_header(rules: ProxyRules, sock: socket.socket) -> ProxyHeader:
    """Raises OSError if the connection must be closed."""
    sock.setblocking(False)
    peer = sock.getpeername()
    header = ProxyHeader(rules, sock, peer[0] if isinstance(peer, tuple) else "")
    async with asyncio.timeout(HEAD_TIMEOUT):
        while not header.read():
            await _readable(sock)
    return header


async def _readable(sock: socket.socket) -> None:
    loop, is_readable, fd = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    loop.add_reader(fd, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(fd)
