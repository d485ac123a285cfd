"""Starts the app in one process, for development on a system other than Linux.

This does a template's part, and the process then goes on as the only worker. There is no master,
so the stores are the process's own, and tasks run in their caller.
"""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import NoReturn

from rollcluster import hooks
from rollcluster.app.context import context
from rollcluster.app.loader import Application
from rollcluster.common import process
from rollcluster.config.configuration import Configuration
from rollcluster.config.fields import Layer
from rollcluster.config.invocation import describe_script
from rollcluster.config.load import load
from rollcluster.errors import AppError, ConfigError
from rollcluster.logs import handler as logs
from rollcluster.peers.active import peers
from rollcluster.runner.unsupervised import UnsupervisedWorker
from rollcluster.settings import Settings
from rollcluster.tasks.definitions import Tasks

log = logging.getLogger("rollcluster")

# Set for a program that we run again, so that it does not do so in its turn.
_WATCHED = "_ROLLCLUSTER_WATCHED"
_CONFIGURED = "_ROLLCLUSTER_CONFIGURED"
_EXIT_WAIT = 2.0  # beyond the grace period


def start(given: Layer, app: Application) -> NoReturn:
    """For a script, whose imports ran before its settings were known."""
    typed_in = describe_script(given, os.environ, app.serves_http).directory
    loaded = load(given, os.environ)
    is_watcher = loaded.settings.reload and _WATCHED not in os.environ
    if not os.environ.pop(_CONFIGURED, None) and loaded.variables and not is_watcher:
        sys.stdout.flush()
        os.chdir(typed_in)
        os.execve(sys.executable, _command(), {**os.environ, **loaded.variables, _CONFIGURED: "1"})
    run(given, typed_in, lambda: app)


def run(given: Layer, typed_in: str, import_app: Callable[[], Application]) -> NoReturn:
    """`typed_in` is where this program began. The current directory is the app's."""
    settings = load(given, os.environ).settings
    if settings.reload and not os.environ.pop(_WATCHED, None):
        _rerun_on_change(settings, typed_in)
    try:
        settings = _configure(given)
        _serve(import_app(), settings)
    except ConfigError:
        raise
    except AppError as error:
        print(f"{error.traceback}\nrollcluster: {error}".strip(), file=sys.stderr)
        sys.exit(error.exit_code)
    except Exception as error:
        print(process.users_traceback(error), file=sys.stderr)
        sys.exit(AppError.exit_code)


def _serve(app: Application, settings: Settings) -> NoReturn:
    logs.route(settings)
    for name, service in settings.services.items():
        Tasks(name, service)  # imports it
    if not (app.serves_http or app.function or settings.services or hooks.singletons):
        raise ConfigError("there is nothing to run; give an app, a function or a singleton")

    hooks.releasing.run()
    UnsupervisedWorker(settings).run(app)


def _configure(given: Layer) -> Settings:
    configuration = Configuration()
    settings = configuration.apply(given)
    context.inline_services = settings.services
    log.warning(
        "rollcluster: a cluster needs Linux, so this serves in one process, for development"
    )
    if peers.has_gunicorn_hooks:
        log.warning("gunicorn's server and worker hooks need Linux too")
    for warning in configuration.warnings:
        log.warning("%s", warning)
    for note in configuration.notes:
        log.info("%s", note)
    return settings


def _command() -> list[str]:
    return [sys.executable, *sys.orig_argv[1:]]


def _rerun_on_change(settings: Settings, typed_in: str) -> NoReturn:
    """This process only watches, so it outlasts an edit that breaks the import."""
    import watchfiles

    from rollcluster.config.watching import Watched

    def run_program() -> "subprocess.Popen[bytes]":
        # In a session of its own, or it would hear Ctrl-C twice: from the terminal and from us.
        environ = {**os.environ, _WATCHED: "1"}
        return subprocess.Popen(_command(), cwd=typed_in, env=environ, start_new_session=True)

    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    watched = Watched(os.path.realpath("."), settings)
    program = run_program()
    try:
        for _ in watchfiles.watch(*watched.directories, raise_interrupt=False, **watched.options):
            _end(program, settings)
            program = run_program()
    finally:
        _end(program, settings)
    sys.exit(0)


def _end(program: "subprocess.Popen[bytes]", settings: Settings) -> None:
    program.terminate()
    try:
        program.wait(settings.graceful_timeout + _EXIT_WAIT)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        program.kill()
        program.wait()
