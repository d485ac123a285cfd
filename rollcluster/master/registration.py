"""How others find this master: its files in the runtime directory, and its pid file."""

import fcntl
import itertools
import json
import logging
import os
import re
import secrets
import socket
import time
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
_RETRY_AFTER = 5.0


class Registration:
    """Claims a name, by a lock on its record, and puts back what a cleaner of /tmp removes."""

    def __init__(
        self, settings: FixedSettings, directory: str, claims: Claims, cleanup: ExitStack
    ) -> None:
        self.app = settings.name or _default_name(directory)
        # With its node in the name, one machine can stand in for several hosts of an app.
        label = f"{self.app}@{settings.node}" if settings.node else self.app
        self._home = Path(discovery.make_home())
        self._directory = directory
        self._claims = claims
        self._key = f"{self._home}/{label}"
        self._files = cleanup.enter_context(ExitStack())
        self._address = ""
        self._served: list[str] = []
        # For each control socket that replaces a removed one.
        self.on_new_socket: Callable[[socket.socket], object] = lambda _: None
        self._retry_at: float | None = None  # while the files are not in order

        if (claim := claims.take_over(f"record {self._key}", self._files)) and claim.path:
            self._record, self._record_path = claim.fds[0], Path(claim.path)
            self._files.callback(os.close, self._record)
        elif not self._lock_record([label] if settings.name else _numbered(label)):
            raise ConfigError(f"a cluster named {label!r} is running; stop it, or use another name")
        self.name = self._record_path.stem
        self._socket_path = self._record_path.with_suffix(".sock")
        if claim := claims.take_over(f"socket {self._key}", self._files):
            self.socket = self._files.enter_context(socket.socket(fileno=claim.fds[0]))
        else:
            self._open_socket()
        prefix = discovery.abstract_prefix()
        (self.abstract_socket,) = claims.sockets(
            prefix, cleanup, lambda: [listen_abstract(prefix + secrets.token_hex(8), cleanup)]
        )

    def describe(self) -> discovery.Record:
        return discovery.Record(
            name=self.name,
            directory=self._directory,
            served=self._served,
            pid=os.getpid(),
            socket=str(self._socket_path),
            address=self._address,
        )

    def publish(self, address: str) -> None:
        self._address = address
        self._attempt(self._write_record)

    def add_directory(self, resolved: str) -> None:
        """A shell that is still in an old release's directory finds the cluster by this."""
        if resolved not in self._served:
            self._served = [*self._served, resolved][-_DIRECTORIES_KEPT:]
            self._attempt(self._write_record)

    def tick(self) -> None:
        if self._retry_at is None:
            is_due = not self._is_in_place()
        else:
            is_due = time.monotonic() >= self._retry_at
        if is_due:
            self._attempt(self._restore)

    def _attempt(self, step: Callable[[], None]) -> None:
        """Commands reach the abstract socket meanwhile, so a failure need not stop anything."""
        try:
            step()
        except (OSError, ConfigError) as error:
            if self._retry_at is None:
                log.warning(
                    "cannot keep the cluster's record in %s: %s; "
                    "make room there, or set ROLLCLUSTER_RUNTIME_DIR",
                    *(self._home, error.strerror if isinstance(error, OSError) else error),
                )
            self._retry_at = time.monotonic() + _RETRY_AFTER
        else:
            self._retry_at = None

    def _is_in_place(self) -> bool:
        with suppress(OSError):
            is_ours = os.path.samestat(self._record_path.stat(), os.fstat(self._record))
            return is_ours and self._socket_path.exists()
        return False

    def _restore(self) -> None:
        if not self._is_in_place():
            discovery.make_home()
            self._files.close()
            self._record = -1
            self._claims.give_up(f"record {self._key}", f"socket {self._key}")
            if not self._lock_record([self.name]):
                raise ConfigError(f"another cluster has taken the name {self.name!r}")
            self._open_socket()
            self.on_new_socket(self.socket)
        self._write_record()

    def _lock_record(self, names: Iterable[str]) -> bool:
        for name in names:
            path = self._home / f"{name}.json"
            if (fd := _lock(path)) is not None:
                self._record, self._record_path = fd, path
                self._files.callback(os.close, fd)
                self._files.callback(remove_own, str(path), os.fstat(fd))
                self._claims.add(f"record {self._key}", Claim((fd,), str(path)))
                return True
        return False

    def _open_socket(self) -> None:
        self.socket = listen(f"unix:{self._socket_path}", self._files)
        claim = Claim((self.socket.fileno(),), str(self._socket_path))
        self._claims.add(f"socket {self._key}", claim)

    def _write_record(self) -> None:
        text = json.dumps(self.describe()).encode()
        os.pwrite(self._record, text, 0)
        os.ftruncate(self._record, len(text))


def listen_abstract(name: str, cleanup: ExitStack) -> socket.socket:
    """In Linux's abstract namespace, which has no files to remove, and no permissions."""
    sock = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    sock.bind("\0" + name)
    sock.listen(socket.SOMAXCONN)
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
    for _ in range(5):  # a command that reads a stale record holds its lock for a moment
        try:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        except OSError as error:
            raise ConfigError(
                f"cannot write {path}: {error.strerror}; make room, or set ROLLCLUSTER_RUNTIME_DIR"
            ) from None
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(path.stat(), os.fstat(fd)):  # not just removed
                os.ftruncate(fd, 0)
                return fd
        os.close(fd)
        time.sleep(0.005)
    return None
