"""How others find this master: its files in the runtime directory, and its pid file."""

import fcntl
import itertools
import json
import logging
import os
import re
import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from rollcluster.common import discovery
from rollcluster.common.listening import listen, remove_own
from rollcluster.errors import ConfigError
from rollcluster.master.claims import Claim, Claims
from rollcluster.settings import FixedSettings

log = logging.getLogger("rollcluster")

_DIRECTORIES_KEPT = 10


class Registration:
    """Claims a name, by a lock on its record, and puts back what a cleaner of /tmp removes."""

    def __init__(
        self, settings: FixedSettings, directory: str, claims: Claims, cleanup: ExitStack
    ) -> None:
        self.app = settings.name or _default_name(directory)
        # With its node in the name, one machine can stand in for several hosts of an app.
        label = f"{self.app}@{settings.node}" if settings.node else self.app
        self._home = Path(discovery.make_home())
        self._claims = claims
        self._record_key = f"record {self._home}/{label}"
        self._socket_key = f"socket {self._home}/{label}"
        self._files = cleanup.enter_context(ExitStack())
        self._is_failing = False
        # For each control socket that replaces a removed one.
        self.on_new_socket: Callable[[socket.socket], object] = lambda _: None

        if (claim := claims.inherit(self._record_key, self._files)) and claim.path:
            self._record_fd, self._record_path = claim.fds[0], Path(claim.path)
            self._files.callback(os.close, self._record_fd)
        else:
            self._lock_record([label] if settings.name else _numbered(label))
        self.name = self._record_path.stem
        self._record = discovery.Record(
            name=self.name,
            directory=directory,
            served=[],
            pid=os.getpid(),
            socket=str(self._record_path.with_suffix(".sock")),
            address="",
        )
        self.socket = self._open_socket()

    def publish(self, address: str) -> None:
        self._record["address"] = address
        self._save()

    def add_directory(self, resolved: str) -> None:
        """A shell that is still in an old release's directory finds the cluster by this."""
        if resolved not in self._record["served"]:
            self._record["served"] = [*self._record["served"], resolved][-_DIRECTORIES_KEPT:]
            self._save()

    def tick(self) -> None:
        if self._is_failing or not self._is_in_place():
            self._save()

    def _save(self) -> None:
        """The site can serve without a record, so a failure only gets one warning."""
        try:
            if not self._is_in_place():
                self._restore()
            text = json.dumps(self._record).encode()
            os.pwrite(self._record_fd, text, 0)
            os.ftruncate(self._record_fd, len(text))
        except (OSError, ConfigError) as error:
            if not self._is_failing:
                log.warning(
                    "cannot keep the cluster's record in %s, where commands look for it: %s; "
                    "make room there, or set ROLLCLUSTER_RUNTIME_DIR",
                    *(self._home, error.strerror if isinstance(error, OSError) else error),
                )
            self._is_failing = True
        else:
            self._is_failing = False

    def _is_in_place(self) -> bool:
        return _is_at(self._record_fd, self._record_path) and os.path.exists(self._record["socket"])

    def _restore(self) -> None:
        discovery.make_home()
        self._files.close()
        self._record_fd = -1
        self._claims.give_up(self._record_key, self._socket_key)
        self._lock_record([self.name])
        self.socket = self._open_socket()
        self.on_new_socket(self.socket)

    def _lock_record(self, names: Iterable[str]) -> None:
        """Under the first of these names that is free."""
        for name in names:
            path = self._home / f"{name}.json"
            if (fd := _lock(path)) is not None:
                self._record_fd, self._record_path = fd, path
                self._files.callback(os.close, fd)
                self._files.callback(remove_own, str(path), os.fstat(fd))
                self._claims.add(self._record_key, Claim((fd,), str(path)))
                return
        raise ConfigError(f"a cluster named {name!r} is running; stop it, or use another name")

    def _open_socket(self) -> socket.socket:
        path = self._record["socket"]
        (sock,) = self._claims.sockets(
            self._socket_key, self._files, lambda: [listen(f"unix:{path}", self._files)], path
        )
        return sock


def write_pid_file(name: str, cleanup: ExitStack) -> str:
    """Returns its absolute path."""
    path = Path(name).resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if path.exists():
            _refuse_unless_stale(path)
        with draft.open("x") as file:
            cleanup.callback(remove_own, str(draft), draft.stat())
            file.write(f"{os.getpid()}\n")
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}; choose another path") from None
    cleanup.callback(remove_own, str(path), path.stat())
    return str(path)


def _refuse_unless_stale(path: Path) -> None:
    with path.open("rb") as file:
        text = file.read(32).strip()
    if not path.is_file() or (text and not text.isdigit()):
        raise ConfigError(f"{path} exists and is not a pid file; choose another path")
    with suppress(psutil.Error, OverflowError):
        pid = int(text or os.getpid())
        if pid != os.getpid() and "] master" in " ".join(psutil.Process(pid).cmdline()):
            raise ConfigError(f"{path} names a running master; stop it, or choose another path")


def _default_name(directory: str) -> str:
    path = Path(directory)
    name = path.parent.name if path.name == "current" else path.name
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip(".-")[:40] or "app"


def _numbered(name: str) -> Iterable[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _lock(path: Path) -> int | None:
    """The file, emptied and locked, or None if another master holds it."""
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    except OSError as error:
        raise ConfigError(
            f"cannot write {path}: {error.strerror}; make room, or set ROLLCLUSTER_RUNTIME_DIR"
        ) from None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    if not _is_at(fd, path):  # its last holder has just removed it
        os.close(fd)
        return _lock(path)
    os.ftruncate(fd, 0)
    return fd


def _is_at(fd: int, path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(fd))
    return False
