"""Reads a command line for the master that it starts. This runs in a child: see `apart`."""

import os
from contextlib import suppress
from typing import Any, NamedTuple

from rollcluster.common.process import owner_ids
from rollcluster.config.fields import Layer
from rollcluster.config.files import Files
from rollcluster.config.flags import read_flags
from rollcluster.config.load import Command, Sources, with_command
from rollcluster.config.variables import ours
from rollcluster.errors import ConfigError
from rollcluster.logs.rotation import file_handlers
from rollcluster.settings import Settings


class Line(NamedTuple):
    directory: str  # the app's
    given: Layer
    run: dict[str, Any]
    settings: Settings

    @property
    def app(self) -> str:
        return str(self.run.get("app", ""))

    def has(self, switch: str) -> bool:
        return bool(self.run.get(switch))


def read_line(name: str, words: list[str], typed_in: str) -> Line:
    flags, theirs = read_flags(words, name)
    command = Command(
        name=name, directory=typed_in, words=words, theirs=theirs, run=flags.run, notes=flags.notes
    )
    environ, given = dict(os.environ), with_command(flags.settings, command)
    first_directory = _enter(typed_in, ours(environ) | flags.settings)
    first = Sources(given, environ, files := Files())
    reading = first.read()
    directory = _enter(typed_in, reading.settings)  # gunicorn's file may name another
    if directory != first_directory:
        location = first.gunicorn and first.gunicorn.location
        files = Files({path: text for path, text in files.texts.items() if path == location})
    sources = Sources(given, environ, files, first.gunicorn)
    settings = sources.resolve().settings

    command.app = sources.reading.run.get("app", "")
    if not command.app and name != "run":
        raise ConfigError(f"no app is named; write `rollcluster {name} MODULE:APP`")
    if directory == typed_in:
        command.directory = ""
    line = Line(directory, {}, sources.reading.run, settings)
    if name == "gunicorn" and not (line.has("--check-config") or line.has("--print-config")):
        _create_logs(sources.gunicorn, settings)
    if settings.user and os.geteuid() == 0:
        for path in filter(None, (settings.certfile, settings.keyfile, settings.ca_certs)):
            files.pem(path)
        command.read_by_root = files.texts
    return line._replace(given=with_command(flags.settings, command))


def _enter(typed_in: str, settings: Layer) -> str:
    directory = os.path.normpath(os.path.join(typed_in, settings.get("chdir", "")))
    try:
        os.chdir(directory)
    except OSError as error:
        raise ConfigError(f"cannot enter {directory}: {error.strerror}; correct chdir") from None
    return directory


def _create_logs(gunicorn: Any, settings: Settings) -> None:
    """Templates open gunicorn's logs, and may no longer be root by then."""
    gunicorn.activate(settings)
    with suppress(Exception):  # the template will meet it too, and say so
        gunicorn.cfg.logger_class(gunicorn.cfg)
    if settings.user and os.geteuid() == 0:
        for handler in file_handlers():
            if os.path.isfile(path := handler.baseFilename) and not path.startswith("/dev/"):
                os.chown(path, *owner_ids(settings.user, settings.group), follow_symlinks=False)
