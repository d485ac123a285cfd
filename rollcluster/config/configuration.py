"""Applies a release's settings to the process that its workers are forked from."""

import os
import sys
from typing import Any

import msgspec

from rollcluster.app import conf
from rollcluster.common import process
from rollcluster.config.cpus import usable_cpus
from rollcluster.config.fields import Layer
from rollcluster.config.files import Files
from rollcluster.config.load import Sources, set_variables
from rollcluster.config.options import COMMAND
from rollcluster.engines import tls
from rollcluster.logs import handler, rotation
from rollcluster.peers import loggers
from rollcluster.peers.active import peers
from rollcluster.settings import FixedSettings, Settings


class Configuration:
    """`files` are as this release first read them. `fixed` are the master's, which always hold."""

    def __init__(
        self, files: dict[str, str | None] | None = None, fixed: FixedSettings | None = None
    ) -> None:
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.files = Files(files)
        self._fixed = msgspec.structs.asdict(fixed) if fixed else {}
        self._assigned: dict[str, str] = {}
        self._displaced: dict[str, str] = {}
        self._logging: object = None

    def apply(self, given: Layer, *, opens_logs: bool = True) -> Settings:
        """Under `start` this runs twice: before the script, and with the script's keywords."""
        self._restore_environment()
        environ = dict(os.environ)
        sources = Sources(given, environ, self.files, peers.gunicorn)
        if (command := sources.command).name != "run":  # apps tell their server by this
            program = os.path.join(os.path.dirname(sys.executable), command.name)
            sys.argv[:] = [program, *command.words]
        loaded = sources.resolve()
        set_variables(loaded.variables)
        self._assigned = {name: os.environ[name] for name in loaded.variables}
        self._displaced = {name: environ[name] for name in self._assigned if name in environ}
        # With symlinks resolved, what a worker imports later still comes from its own release.
        wanted = [*reversed(loaded.settings.pythonpath), *["."] * (COMMAND in given)]
        first = list(dict.fromkeys(map(os.path.realpath, wanted)))
        sys.path[:] = [*first, *(entry for entry in sys.path if entry not in first)]

        self.notes = loaded.notes
        self.warnings = loaded.warnings + [
            f"{name} cannot change while the cluster runs; restart it to apply the new value"
            for name, value in self._fixed.items()
            if _differs(name, getattr(loaded.settings, name), value)
        ]
        settings = msgspec.structs.replace(loaded.settings, **self._fixed)
        if settings.workers is None and process.IS_LINUX and usable_cpus() > 1:
            self.notes.append(
                "there is a worker for each CPU; an app with state in its own memory needs `-w 1`"
            )
        conf.publish(settings.conf)
        peers.command, peers.uvicorn = command.name, sources.reading.uvicorn
        peers.gunicorn = sources.gunicorn
        if peers.gunicorn:
            peers.gunicorn.activate(settings)
        if opens_logs:
            self._open_logs(settings)
        rotation.reopen_on_signal(settings)
        tls.prepare(settings, self.files)
        return settings

    def _open_logs(self, settings: Settings) -> None:
        logging = peers.gunicorn, settings.log_config, settings.logs_access
        if logging != self._logging:
            self._logging = logging
            loggers.set_up(settings, self.files)
        handler.route(settings)

    def _restore_environment(self) -> None:
        for name, value in self._assigned.items():
            if os.environ.get(name) == value:  # or else the script has set it since
                del os.environ[name]
                if name in self._displaced:
                    os.environ[name] = self._displaced[name]


def _differs(name: str, value: Any, fixed: Any) -> bool:
    if name == "chdir" and value and fixed and value != fixed:  # gunicorn follows symlinks
        return os.path.realpath(value) not in (os.path.realpath(fixed), os.getcwd())
    return bool(value != fixed)
