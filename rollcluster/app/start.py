"""Starts a cluster from a script."""

import atexit
import gc
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from rollcluster.app.context import context
from rollcluster.app.loader import Application, from_factory
from rollcluster.common import process
from rollcluster.common.descriptors import memory_file
from rollcluster.common.signatures import accepts
from rollcluster.config.fields import Layer
from rollcluster.config.invocation import describe_script, environ_at_launch
from rollcluster.config.load import load
from rollcluster.config.options import check
from rollcluster.errors import ConfigError
from rollcluster.hooks import Function
from rollcluster.wire.base import encode


def start(
    app_factory: Callable[[], Any] | None = None, *, run: Function | None = None, **settings: Any
) -> NoReturn:
    """Run a cluster whose workers each serve `app_factory()`, or else call `run()`.

    The keywords are settings, such as `bind` and `workers`. This process becomes the master, so the
    call never returns. Each worker runs the program again up to this call, and leaves it by
    raising SystemExit.
    """
    try:
        app = _application(app_factory, run)
        given = check(settings, "given to start()")
        _refuse_unless_rerunnable()
        if context.on_start:
            context.on_start(app, given)
        if not process.IS_LINUX:
            from rollcluster.app import single

            single.start(given, app)
        _launch(app, given)
    except ConfigError as error:
        if context.channel:  # the master reports it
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
    """Turn into the master, which runs this program again as the first release."""
    environ = environ_at_launch()
    launch = describe_script(given, environ, app.serves_http)
    if load(given, environ).settings.chdir:
        raise ConfigError("a script has begun before chdir can apply; start it in that directory")
    process.export_import_path(environ)
    _end_first_run()
    description = memory_file("rollcluster-launch")
    os.set_inheritable(description, True)
    os.write(description, encode(launch))
    # The mask outlasts the exec, so an early signal waits for the master's handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, process.MASTERS_SIGNALS)
    os.chdir(launch.directory)
    command = [sys.executable, "-P", "-m", "rollcluster.master.main", str(description)]
    os.execve(sys.executable, command, environ)


def _end_first_run() -> None:
    """The exec would leave its subprocesses running, and its temporary files on disk."""
    for each in gc.get_objects():
        if issubclass(type(each), subprocess.Popen):  # isinstance would wake lazy proxies
            each.terminate()
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            child.terminate()
    # Python has no public way to do this short of exiting, which would wait for the app's threads
    # and give up the pid. multiprocessing calls it too.
    atexit._run_exitfuncs()
    process.flush_output()
