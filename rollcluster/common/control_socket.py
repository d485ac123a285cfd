"""Asks the kernel about the other end of a unix socket."""

import errno
import socket
import struct


def is_listening(path: str) -> bool:
    """A frozen server counts, even with a full queue."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) not in (errno.ECONNREFUSED, errno.ENOENT)


def credentials(sock: socket.socket) -> tuple[int, int]:
    """The pid and user id at the other end."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid
