"""Applies a release's settings to the process that its workers are forked from."""

import os
import sys
from typing import Any

import msgspec

from rollcluster.common import process
from rollcluster.config.cpus import usable_cpus
from rollcluster.config.fields import COMMAND, Layer
from rollcluster.config.files import Files
from rollcluster.config.load import Sources, set_variables
from rollcluster.engines import tls
from rollcluster.logs import rotation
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
        self.gunicorn: Any = None  # its Application, under `rollcluster gunicorn` or with its file
        self._files = Files(files)
        self._fixed = msgspec.structs.asdict(fixed) if fixed else {}
        self._assigned: dict[str, str] = {}
        self._displaced: dict[str, str] = {}
        self._logging: object = None

    @property
    def files(self) -> dict[str, str | None]:
        return self._files.texts

    def apply(self, given: Layer, *, opens_logs: bool = True) -> Settings:
        """Under `start` this runs twice: before the script, and with the script's keywords."""
        self._restore_environment()
        environ = dict(os.environ)
        sources = Sources(given, environ, self._files, peers.gunicorn)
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
        self._activate_peers(sources, settings)
        logging = peers.gunicorn, settings.log_config, settings.logs_access
        if opens_logs and logging != self._logging:
            self._logging = logging
            loggers.set_up(settings, self._files)
        rotation.reopen_on_signal(settings)
        tls.prepare(settings, self._files)
        return settings

    def _activate_peers(self, sources: Sources, settings: Settings) -> None:
        peers.command, peers.uvicorn = sources.command.name, sources.reading.uvicorn
        peers.gunicorn = gunicorn = sources.gunicorn
        if gunicorn:
            gunicorn.activate(settings, is_command=peers.command == "gunicorn")
        has_hooks = peers.command == "gunicorn" or (gunicorn and gunicorn.location)
        self.gunicorn = gunicorn if has_hooks else None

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
