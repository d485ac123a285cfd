"""What a cluster's processes do alike: their signals, titles and users, and reports of failure."""

import contextlib
import errno
import grp
import importlib
import os
import pwd
import signal
import site
import subprocess
import sys
import traceback
from collections.abc import MutableMapping
from contextlib import suppress

import msgspec

from rollcluster.errors import AppError, ConfigError
from rollcluster.wire.channel import Channel
from rollcluster.wire.messages import Cause, Failure

IS_LINUX = os.uname().sysname == "Linux"  # elsewhere no cluster runs: see app/single.py

# The master's signals, which `pkill` and systemd also send to us.
MASTERS_SIGNALS = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGTTIN,
    signal.SIGTTOU,
)
_FIRST_REAL_TIME: int = getattr(signal, "SIGRTMIN", 0)  # a Mac has none, and runs no cluster
STACK_SIGNAL = _FIRST_REAL_TIME + 7  # dump all stacks and die
# End a function that does not watch for the drain. Off Linux it must still be a harmless signal.
INTERRUPT_SIGNAL = _FIRST_REAL_TIME + 8 if IS_LINUX else signal.SIGURG
DUMP_SIGNAL = _FIRST_REAL_TIME + 9  # dump all stacks and go on
TIMEOUT_SIGNAL = _FIRST_REAL_TIME + 10  # raise in a request that has passed `timeout`
QUIT_HOOK_SIGNAL = _FIRST_REAL_TIME + 11  # run gunicorn's `worker_int`, if there is one
_MAX_ID = 2**32 - 2
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def set_title(cluster: str, role: str) -> None:
    # Otherwise the title overwrites /proc/PID/environ, which operators and `start` read.
    os.environ["SPT_NOENV"] = "1"
    from setproctitle import setproctitle

    setproctitle(f"rollcluster[{cluster}] {role}")
    del os.environ["SPT_NOENV"]


def export_import_path(environ: MutableMapping[str, str]) -> None:
    """A zipapp puts our packages on `sys.path` as it runs, and new interpreters need them too."""
    given = environ.get("PYTHONPATH", "").split(os.pathsep)
    usual = map(os.path.realpath, [*site.getsitepackages(), site.getusersitepackages(), *given])
    if os.path.realpath(os.path.dirname(msgspec.__path__[0])) in usual:
        return
    probe = [sys.executable, "-P", "-c", "import msgspec, rollcluster"]
    if subprocess.run(probe, env=environ, capture_output=True).returncode:
        standard = os.path.dirname(os.__file__)
        added = [os.path.abspath(entry) for entry in sys.path if not entry.startswith(standard)]
        environ["PYTHONPATH"] = os.pathsep.join(added)


def drop_privileges(user: str | None, group: str | None) -> None:
    uid, gid = owner_ids(user, group)
    if (uid, gid) == (os.geteuid(), os.getegid()):
        return
    account = _account(user) if user else None
    try:
        os.setgroups(os.getgrouplist(account.pw_name, gid) if account else [gid])
        os.setgid(gid)
        os.setuid(uid)
    except PermissionError:
        raise ConfigError("only root can change user or group; start as root") from None
    if account:
        os.environ.update(HOME=account.pw_dir, USER=account.pw_name, LOGNAME=account.pw_name)


def owner_ids(user: str | None, group: str | None) -> tuple[int, int]:
    """The user and group ids that the cluster runs with."""
    account = _account(user) if user else None
    uid, gid = (account.pw_uid, account.pw_gid) if account else (os.geteuid(), os.getegid())
    return uid, group_id(group) if group else gid


def _account(user: str) -> pwd.struct_passwd:
    if not user.isdecimal():
        try:
            return pwd.getpwnam(user)
        except KeyError:
            raise ConfigError(
                f"there is no user {user!r}; create it, or correct the name"
            ) from None
    uid = _checked_id(user)
    try:
        return pwd.getpwuid(uid)
    except KeyError:  # as in containers. It must not keep root's group.
        gid = os.getegid() if uid == os.geteuid() else uid
        return pwd.struct_passwd((user, "", uid, gid, "", "/", ""))


def _checked_id(number: str) -> int:
    if len(number) > 10 or int(number) > _MAX_ID:
        raise ConfigError(f"{number} is too large for a user or group; give up to {_MAX_ID}")
    return int(number)


def group_id(group: str) -> int:
    try:
        return _checked_id(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise ConfigError(f"there is no group {group!r}; create it, or correct the name") from None


def report_failure(channel: Channel, error: BaseException) -> int:
    """Tell the master, and return the code to exit with."""
    if isinstance(error, ConfigError | AppError):
        reason, details, code = str(error), getattr(error, "traceback", ""), error.exit_code
    else:
        reason, details, code = summary(error), users_traceback(error), AppError.exit_code
    with suppress(OSError):
        channel.send(Failure(as_text(reason), as_text(details), code, _cause(error, details)))
    return code


def _cause(error: BaseException, details: str) -> Cause:
    if isinstance(error, SyntaxError | ImportError | ConfigError):
        return "code"
    if isinstance(error, RuntimeError) and str(error) == "no running event loop":
        return "loop"
    # By its text, since a failed lifespan gives only that.
    is_in_use = os.strerror(errno.EADDRINUSE).lower() in f"{error}{details}".lower()
    return "address" if is_in_use else "unknown"


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ").splitlines()[0][:500]


def users_traceback(error: BaseException) -> str:
    """The traceback from the app's first frame on, without the frames that carry out imports."""
    report = traceback.TracebackException.from_exception(error)
    machinery = (_PACKAGE, "<frozen ", os.path.dirname(importlib.__file__), contextlib.__file__)
    while len(report.stack) > 1 and report.stack[0].filename.startswith(machinery):
        del report.stack[0]
    _drop_import_frames(report)
    return "".join(report.format()).rstrip()


def _drop_import_frames(report: traceback.TracebackException) -> None:
    importing = ("<frozen importlib", os.path.join(_PACKAGE, "template", ""))
    kept = [frame for frame in report.stack if not frame.filename.startswith(importing)]
    report.stack[:] = kept or report.stack
    for earlier in filter(None, [report.__cause__, report.__context__]):
        _drop_import_frames(earlier)


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()


def as_text(text: str) -> str:
    """With lone surrogates spelt out, so that it can be encoded."""
    return text.encode(errors="backslashreplace").decode()
