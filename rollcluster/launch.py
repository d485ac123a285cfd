"""Starts a cluster from a script."""

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from rollcluster.cache.link import LocalLink
from rollcluster.cache.replica import replica
from rollcluster.config.files import Files
from rollcluster.config.invocation import describe_script, environ_at_launch
from rollcluster.config.load import Layer, check, load
from rollcluster.descriptors import open_fds
from rollcluster.errors import ConfigError
from rollcluster.hooks import Function
from rollcluster.runtime import process
from rollcluster.runtime.application import Application, from_factory
from rollcluster.settings import Settings
from rollcluster.signatures import accepts
from rollcluster.wire import cache
from rollcluster.wire.channel import encode
from rollcluster.wire.messages import Launch
from rollcluster.worker import forkcheck, template


def start(
    app_factory: Callable[[], Any] | None = None, *, run: Function | None = None, **settings: Any
) -> NoReturn:
    """Run a cluster whose workers each serve `app_factory()`, or else call `run()`.

    The keywords are settings, such as `bind` and `workers`. This process becomes the master, so the
    call never returns. Each reload runs the whole program again, as far as this call.
    """
    try:
        app = _application(app_factory, run)
        given = check(settings, "given to start()")
        _refuse_unless_rerunnable()
        if template.current is None:
            _launch(app, given)
        template.current.run(app, template.current.configure(given))
    except ConfigError as error:
        if template.current:
            raise
        print(f"rollcluster: {error}", file=sys.stderr)
        raise SystemExit(error.exit_code) from None


def _application(factory: Callable[[], Any] | None, function: Function | None) -> Application:
    if factory is not None and function is not None:
        raise ConfigError("start() takes an app factory or run=, not both; remove one")
    if function is not None and not accepts(function, 0):
        raise ConfigError(f"run= takes a function of no arguments, not {function!r}")
    if factory is None:
        return Application(function=function)
    return from_factory(factory, "write start(lambda: app)")


def _refuse_unless_rerunnable() -> None:
    files = [frame.filename for frame in traceback.extract_stack()]
    if any(file.startswith("<frozen importlib") for file in files):
        raise ConfigError(
            "start() was called during an import; put it under `if __name__ == '__main__':`"
        )
    main_file = getattr(sys.modules["__main__"], "__file__", "<none>")
    if main_file.startswith("<") or sys.flags.inspect or any("/_pytest/" in f for f in files):
        raise ConfigError(
            "a reload could not run this program again; call start() from a script of its own"
        )
    if threading.current_thread() is not threading.main_thread():
        raise ConfigError("start() takes over the process; call it from the main thread")


def _launch(app: Application, given: Layer) -> NoReturn:
    """Fork the first template, which keeps what has been imported, and turn into the master."""
    environ = environ_at_launch()
    launch = describe_script(given, environ, app.serves_http)
    settings, variables = load(given, environ, Files())
    if settings.chdir:
        raise ConfigError("a script has begun before chdir can apply; start it in that directory")
    process.flush_output()
    if any(os.environ.get(name) != value for name, value in variables.items()):
        _exec_master(launch, environ)  # our imports ran without the env file, so run them again
    seeds = _local_entries()
    inherited = [fd for fd in open_fds() if _is_inherited(fd, environ)]
    hazard = forkcheck.find_hazard(inherited)
    ours, theirs = socket.socketpair()
    ours.set_inheritable(True)
    # The mask outlasts the exec, so an early signal waits for the master's handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, process.MASTERS_SIGNALS)
    if pid := forkcheck.fork():
        _exec_master(launch, environ, pid, ours.detach())
    ours.close()
    os.setsid()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, process.MASTERS_SIGNALS)
    for fd in inherited:
        os.close(fd)
    _become_first_template(theirs.detach(), app, given, settings, seeds, hazard)


def _become_first_template(
    fd: int,
    app: Application,
    given: Layer,
    settings: Settings,
    seeds: list[tuple[str, cache.Key, cache.Entry]],
    hazard: str | None,
) -> NoReturn:
    first = template.Template(fd)
    try:
        for name in "NOTIFY_SOCKET", "LISTEN_FDS", "LISTEN_PID", "LISTEN_FDNAMES":
            os.environ.pop(name, None)
        process.drop_privileges(settings.user, settings.group)
        sys.path[:] = map(os.path.realpath, sys.path)
        settings = first.configure(given)
        for store, key, entry in seeds:
            replica.link.ask(cache.Swap, store, key, None, entry)  # a fleet may have it already
    except BaseException as error:
        process.fail(first.channel, error)
    first.run(app, settings, hazard)


def _exec_master(launch: Launch, environ: Mapping[str, str], *first_template: int) -> NoReturn:
    description = os.memfd_create("rollcluster-launch", 0)
    os.write(description, encode(launch))
    command = [sys.executable, "-P", "-m", "rollcluster.main", description, *first_template]
    os.chdir(launch.directory)
    os.execve(sys.executable, list(map(str, command)), environ)


def _local_entries() -> list[tuple[str, cache.Key, cache.Entry]]:
    """What the script saved before there was a cluster to save it in."""
    tables = replica.tables.items() if isinstance(replica.link, LocalLink) else ()
    entries = [(name, *item) for name, table in tables for item in table.entries.items()]
    replica.disconnect()
    return entries


def _is_inherited(fd: int, environ: Mapping[str, str]) -> bool:
    """Whether whoever started us passed it. One that C code opened may look the same at first."""
    if environ.get("LISTEN_PID") == str(os.getpid()) and fd < 3 + int(environ["LISTEN_FDS"]):
        return True
    try:
        parents = os.readlink(f"/proc/{os.getppid()}/fd/{fd}")
    except OSError:
        return False
    return os.get_inheritable(fd) and parents == os.readlink(f"/proc/self/fd/{fd}")
