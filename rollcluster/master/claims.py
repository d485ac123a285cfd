"""What the master holds open, by key, so that a restart can pass on what it could not open again.

The next master asks for what its own settings need. It gets the last one's where the key is the
same, and opens the rest. So keys are part of the restart's format, and must not change.
"""

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from msgspec import Struct

from rollcluster.common.listening import remove_own, unix_path
from rollcluster.wire.channel import close_all


class Claim(Struct, frozen=True):
    fds: tuple[int, ...] = ()
    path: str | None = None  # a file that goes with it


class Claims:
    def __init__(self, inherited: Mapping[str, Claim]) -> None:
        """Until `own`, what is inherited may be needed by another master, so its files stay."""
        self.held: dict[str, Claim] = {}
        self._inherited = dict(inherited)
        self._unclaimed_paths: list[str] = []
        self._is_owner = False

    def own(self) -> None:
        self._is_owner = True
        for path in set(self._unclaimed_paths) - {claim.path for claim in self.held.values()}:
            with suppress(OSError):
                os.unlink(path)

    def inherit(self, key: str, cleanup: ExitStack) -> Claim | None:
        """The caller is to close the descriptors. The file goes at the cleanup."""
        claim = self._inherited.pop(key, None)
        if claim:
            self.held[key] = claim
            if claim.path:
                with suppress(OSError):
                    cleanup.callback(self._remove, claim.path, os.stat(claim.path))
        return claim

    def add(self, key: str, claim: Claim) -> None:
        self.held[key] = claim

    def give_up(self, *keys: str) -> None:
        for key in keys:
            self.held.pop(key, None)

    def sockets(
        self,
        key: str,
        cleanup: ExitStack,
        open_new: Callable[[], list[socket.socket]],
        path: str | None = None,
    ) -> list[socket.socket]:
        if claim := self.inherit(key, cleanup):
            return [cleanup.enter_context(socket.socket(fileno=fd)) for fd in claim.fds]
        opened = open_new()
        self.add(key, Claim(tuple(sock.fileno() for sock in opened), path))
        return opened

    def listener(
        self, purpose: str, address: str, cleanup: ExitStack, open_new: Callable[[], socket.socket]
    ) -> socket.socket:
        key = f"{purpose} {address}"
        while key in self.held:  # port 0 may be given twice
            key += " again"
        path = os.path.realpath(unix_path(address)) if address.startswith("unix:") else None
        (sock,) = self.sockets(key, cleanup, lambda: [open_new()], path)
        return sock

    def drop_unclaimed(self) -> None:
        while self._inherited:
            _, claim = self._inherited.popitem()
            close_all(claim.fds)
            if claim.path:
                self._unclaimed_paths.append(claim.path)

    def _remove(self, path: str, made: os.stat_result) -> None:
        if self._is_owner:
            remove_own(path, made)
