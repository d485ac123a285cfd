"""Lets a drain close a WebSocket that a library runs on the socket which it took from us."""

import select
import socket
import threading
from typing import Any

from rollcluster.wire.channel import wait_for

_SWITCHING = b"HTTP/1.1 101"
_CLOSE_FOR_RESTART = b"\x88\x02" + (1012).to_bytes(2)


class LentSocket:
    """Stands for the socket. Libraries send each frame by one `sendall`, so ours can go between."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._sending = threading.Lock()
        self._has_switched = self._is_closing = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sock, name)

    def sendall(self, data: bytes, flags: int = 0) -> None:
        with self._sending:
            if not self._is_closing:  # no frame may follow a close
                self._sock.sendall(data, flags)
                self._has_switched |= data[: len(_SWITCHING)] == _SWITCHING

    def close_for_restart(self, has_switched: bool) -> bool:
        """False if that cannot be done yet. The library learns of it from the client's answer."""
        if not (has_switched or self._has_switched) or not self._sending.acquire(blocking=False):
            return False
        try:
            if not self._is_closing and wait_for(self._sock.fileno(), select.POLLOUT, 0):
                self._is_closing = True
                self._sock.sendall(_CLOSE_FOR_RESTART)
        except (OSError, ValueError):  # it is closed already
            return True
        finally:
            self._sending.release()
        return self._is_closing
