"""Where running clusters can be found: a record and a control socket each, in a private directory.

Commands import this on every run, so it keeps to cheap modules.
"""

import json
import os
import stat
import time
from contextlib import suppress
from typing import TypedDict

from rollcluster.common.control_socket import is_listening
from rollcluster.errors import ConfigError, NotRunning

_DEFAULT_PREFIX = "/tmp/rollcluster-"
RESTORE_WAIT = 0.5  # in which a master puts back what a cleaner of /tmp has removed


class Record(TypedDict):
    name: str
    directory: str  # as it was given, with its symlinks
    served: list[str]  # the resolved directories of its last releases
    pid: int
    socket: str  # for the control API
    address: str  # for the cache and tasks


def home() -> str:
    """This user's directory. It is the same under cron, ssh and a desktop, unlike XDG's."""
    return os.environ.get("ROLLCLUSTER_RUNTIME_DIR") or f"{_DEFAULT_PREFIX}{os.geteuid()}"


def make_home() -> str:
    path = home()
    try:
        os.makedirs(path, 0o700, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"cannot create {path}: {error.strerror}; set ROLLCLUSTER_RUNTIME_DIR"
        ) from None
    if not _is_private(path, os.geteuid()):
        raise ConfigError(
            f"{path} must be a directory of yours with mode 700; "
            "correct that, or set ROLLCLUSTER_RUNTIME_DIR"
        )
    return path


def typed_directory() -> str:
    return as_typed(os.getcwd(), os.environ.get("PWD", ""))


def as_typed(directory: str, pwd: str) -> str:
    """The directory with the symlinks that the user typed, which only the shell's $PWD keeps."""
    is_same = os.path.isabs(pwd) and os.path.realpath(pwd) == os.path.realpath(directory)
    return os.path.normpath(pwd) if is_same else directory


def find(name: str | None = None, *, waits: bool = True) -> Record:
    """The cluster of that name, or else the one that was started in this directory."""
    directory = "" if name else typed_directory()
    matches = _matches(records := running(), name, directory)
    if not matches and waits:
        time.sleep(RESTORE_WAIT)
        return find(name, waits=False)
    if len(matches) == 1:
        return matches[0]
    amount = "several clusters" if matches else "no cluster"
    problem = f"{amount} named {name!r}" if name else f"{amount} started in {directory}"
    if not records:
        raise NotRunning(f"found {problem}, and none is running; start one with `rollcluster run`")
    listing = "".join(f"\n  {r['name']}  (pid {r['pid']}, in {r['directory']})" for r in records)
    raise NotRunning(f"found {problem}; name one of those running:{listing}")


def _matches(records: list[Record], name: str | None, directory: str) -> list[Record]:
    """The closest kind of match that there is."""
    if name:
        return [r for r in records if name in (r["name"], r["name"].partition("@")[0])]
    return (
        [r for r in records if r["directory"] == directory]
        or [r for r in records if _is_same(r["directory"], directory)]
        or [r for r in records if any(_is_same(old, directory) for old in r.get("served", ()))]
    )


def _is_same(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False


def running() -> list[Record]:
    paths = [os.path.join(each, name) for each in _homes() for name in sorted(os.listdir(each))]
    return [record for path in paths if path.endswith(".json") and (record := _read(path))]


def _homes() -> list[str]:
    """Root also sees the clusters that it started with --user."""
    owners = {home(): os.geteuid()}
    if os.geteuid() == 0:
        if home().startswith(_DEFAULT_PREFIX):
            parent, prefix = os.path.split(_DEFAULT_PREFIX)
            for entry in os.listdir(parent):
                if entry.startswith(prefix) and (uid := entry.removeprefix(prefix)).isdecimal():
                    owners[os.path.join(parent, entry)] = int(uid)
        elif os.path.isdir(home()):
            owners[home()] = os.lstat(home()).st_uid
    return [path for path, uid in owners.items() if _is_private(path, uid)]


def _is_private(path: str, uid: int) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == uid and not status.st_mode & 0o077


def _read(path: str) -> Record | None:
    """A master that was killed leaves its files, but nothing listens on its socket."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # root reads other users' directories
    with suppress(OSError, ValueError), open(os.open(path, flags), "rb") as file:
        record: Record = json.loads(file.read(65536))
        if is_listening(path.removesuffix(".json") + ".sock"):
            return record
    return None
