"""Opens and inspects listening sockets."""

import errno
import os
import select
import socket
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from rollcluster.common.addresses import join_address, split_address
from rollcluster.common.control_socket import is_listening
from rollcluster.common.process import group_id, owner_ids
from rollcluster.errors import ConfigError
from rollcluster.settings import Settings
from rollcluster.wire.channel import wait_for

_TCP_INFO = struct.Struct("24xI")  # on a listener, tcpi_unacked is the length of its queue


def listen_for_app(address: str, settings: Settings, cleanup: ExitStack) -> socket.socket:
    """Open one of the addresses in `settings.bind`."""
    with _explained(address):
        if address.startswith("unix:"):
            sock = _bind_unix(address, cleanup)
            set_permissions(sock, settings)
        elif address.startswith("fd://"):
            sock = cleanup.enter_context(_take_over(address))
        else:
            sock = cleanup.enter_context(_listen_tcp(address, settings.reuse_port, settings.bind))
        # Nobody can connect before this, so there is no moment with the wrong permissions.
        sock.listen(settings.backlog)
    return make_ready(sock)


def set_permissions(sock: socket.socket, settings: Settings) -> None:
    """Give the file of one of the app's unix sockets its owner, group and mode."""
    uid, gid = -1, -1  # unchanged, since a setgid directory may give the group
    if settings.user or settings.group:
        uid, gid = owner_ids(settings.user, settings.group)
    if settings.socket_group:
        gid = group_id(settings.socket_group)
    os.chown(sock.getsockname(), uid, gid)
    os.chmod(sock.getsockname(), int(settings.socket_mode, 8))


def listen(
    address: str, cleanup: ExitStack, mode: str = "600", group: str | None = None
) -> socket.socket:
    """Open a socket of the master's own."""
    with _explained(address):
        if not address.startswith("unix:"):
            return cleanup.enter_context(_listen_tcp(address))
        sock = _bind_unix(address, cleanup)
        os.chown(sock.getsockname(), -1, group_id(group) if group else -1)
        os.chmod(sock.getsockname(), int(mode, 8))
        sock.listen()
        return sock


def make_ready(listener: socket.socket) -> socket.socket:
    listener.setblocking(False)
    if listener.family != socket.AF_UNIX:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _listen_tcp(
    address: str, reuse_port: bool = False, beside: Sequence[str] = ()
) -> socket.socket:
    """An IPv6 socket takes IPv4 too, unless one of the addresses beside it does so on its port."""
    family, where = _resolve(address)
    _, port, *_ = where
    others = [_resolve(other) for other in beside if not other.startswith(("unix:", "fd://"))]
    is_ipv4_taken = port in {taken for kind, (_, taken, *_) in others if kind == socket.AF_INET}
    return socket.create_server(
        where,
        family=family,
        reuse_port=reuse_port,
        dualstack_ipv6=family == socket.AF_INET6 and not is_ipv4_taken,
    )


def _resolve(address: str) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    host, port = split_address(address.removeprefix("tcp://"))
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    choices = [(family, where) for family, *_, where in found]
    ipv4 = [(family, where) for family, where in choices if family == socket.AF_INET]
    return (ipv4 or choices)[0]


def _take_over(address: str) -> socket.socket:
    number = address.removeprefix("fd://")
    if not number.isdecimal() or len(number) > 9:
        raise ConfigError(f"{address!r} is not a descriptor; write one like fd://3")
    # supervisord passes it as standard input, which the app must not get.
    sock = socket.socket(fileno=os.dup(int(number)))
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), int(number), inheritable=int(number) <= 2)
    return sock


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        number = error.errno or 0
        problem = os.strerror(number) if number > 0 else error.strerror or error
        remedy = {
            errno.EADDRINUSE: "stop what uses it, or choose another address",
            errno.EPERM: "start as root, to give the socket another owner",
            errno.EACCES: "choose a port above 1023, or a directory that you can write to",
        }.get(number, "check the address")
        raise ConfigError(f"cannot listen on {address}: {problem}; {remedy}") from None


def url(listener: socket.socket, secure: bool = False) -> str:
    name = listener.getsockname()
    if listener.family == socket.AF_UNIX:
        return f"unix:{os.fsdecode(name)}"
    return f"{'https' if secure else 'http'}://{join_address(*name[:2])}"


def waiting_at(listener: socket.socket) -> int:
    """How many connections wait to be accepted."""
    if listener.family == socket.AF_UNIX:  # it only tells whether there is one
        return 1 if wait_for(listener.fileno(), select.POLLIN, 0) else 0
    info = listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return int(_TCP_INFO.unpack(info)[0])


def unix_path(address: str) -> str:
    return os.path.abspath(address.removeprefix("unix:").removeprefix("//"))


def _bind_unix(address: str, cleanup: ExitStack) -> socket.socket:
    path = unix_path(address)
    _remove_if_stale(path)
    sock = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    sock.bind(path)
    cleanup.callback(remove_own, os.path.realpath(path), os.stat(path))
    return sock


def _remove_if_stale(path: str) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise ConfigError(f"{path} exists and is not a socket; move it, or choose another path")
    if is_listening(path):
        raise OSError(errno.EADDRINUSE, "")
    os.unlink(path)


def remove_own(path: str, made: os.stat_result) -> None:
    """Remove a file, unless a successor has put its own there."""
    with suppress(OSError):
        if os.path.samestat(os.stat(path), made):
            os.unlink(path)
