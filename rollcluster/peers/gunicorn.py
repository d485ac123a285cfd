"""Reads gunicorn's line, variable and file with gunicorn's own parser and loader.

The file is the user's code. It runs in a template, or in a child that reports to the master.
"""

import argparse
import os
import re
import shlex
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NoReturn

from gunicorn import SERVER_SOFTWARE, debug, util
from gunicorn.app.base import Application
from gunicorn.app.wsgiapp import WSGIApplication
from gunicorn.config import KNOWN_SETTINGS, Config
from gunicorn.glogging import Logger

from rollcluster.config.files import Files
from rollcluster.config.options import GUNICORNS_VARIABLE, RENAMED, Option, Reading, read_options
from rollcluster.errors import ConfigError
from rollcluster.settings import Settings

_WSGI_WORKER = re.compile(r"(egg:gunicorn#)?(sync|gthread)|gunicorn\.workers\.(sync|gthread)\.\w+")
_ASGI_WORKER = re.compile(r"asgi|gunicorn\.workers\.gasgi\.\w+")
_GEVENT_WORKER = re.compile(
    r"(egg:gunicorn#)?gevent(_wsgi|_pywsgi)?|gunicorn\.workers\.ggevent\.\w+"
    r"|geventwebsocket\.gunicorn\.workers\.\w+|flask_sockets\.worker"
)
_UVICORN_WORKER = re.compile(
    r"uvicorn(\.workers|_worker(\.workers|\._workers)?)\.Uvicorn(H11)?Worker"
)
# gunicorn's names for the settings that hooks and loggers read, which any source may have given.
_SHOWN_TO_HOOKS = (
    *("bind", "workers", "threads", "timeout", "graceful_timeout", "max_requests"),
    *("loglevel", "errorlog", "accesslog", "access_log_format", "capture_output"),
    *("certfile", "keyfile", "ca_certs"),
)


def flags() -> dict[str, bool]:
    """Each flag, and whether it takes a value."""
    return {
        flag: setting.action in (None, "store", "append")
        for setting in KNOWN_SETTINGS
        for flag in setting.cli or ()
    }


def print_own(flag: str) -> None:
    Config("%(prog)s [OPTIONS] [APP_MODULE]", "rollcluster gunicorn").parser().parse_args([flag])


class GunicornConfig(Config):  # type: ignore[misc]
    variable = ""  # GUNICORN_CMD_ARGS, unless it does not apply

    def get_cmd_args_from_env(self) -> list[str]:
        return shlex.split(self.variable)

    def parser(self) -> argparse.ArgumentParser:
        def refuse(message: str) -> NoReturn:
            raise ConfigError(f"{message}; see `rollcluster gunicorn --help`")

        parser = super().parser()
        parser.error = refuse
        return parser  # type: ignore[no-any-return]


class GunicornApplication(WSGIApplication):  # type: ignore[misc]
    """Loads in the current directory. What each source gave is then in the readings."""

    app_uri: str | None

    def __init__(self, words: Sequence[str], variable: str, files: Files, is_command: bool) -> None:
        self.words = list(words)
        self.location: str | None = None  # of the file that was read
        self.engine: str | None = None  # if the worker class asks for one
        self.worker_kind = "wsgi"  # or "asgi", or "uvicorn"
        self._variable_text = variable
        self._files = files
        self._is_command = is_command  # `rollcluster gunicorn`
        self._in_file: Iterable[str] = ()
        environ = dict(os.environ)
        super().__init__("%(prog)s [OPTIONS] [APP_MODULE]", prog="gunicorn")
        self.variables = dict(os.environ.items() - environ.items())  # what the file has set

    def do_load_config(self) -> None:
        """Where gunicorn would print an error and exit, this raises it."""
        self.cfg = GunicornConfig(self.usage, prog=self.prog)
        self.cfg.variable = self._variable_text
        self.cfg.set("chdir", home := os.getcwd())
        self._typed = typed = self.cfg.parser().parse_args(self.words)
        try:
            self._variable = self.cfg.parser().parse_args(self.cfg.get_cmd_args_from_env())
        except (ConfigError, ValueError) as error:
            raise ConfigError(f"cannot read GUNICORN_CMD_ARGS: {error}") from None
        argv, sys.argv = sys.argv, [sys.argv[0], *self.words]
        try:
            Application.load_config(self)  # not WSGIApplication's, since ours may name the app
            uvicorn_keywords = self._read_worker_class()
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"gunicorn refuses its settings: {error}") from None
        finally:
            sys.argv = argv
            os.chdir(home)
        self.app_uri = self.app_uri or self.cfg.wsgi_app
        self.from_file = self._reading(self._in_file, f"in {self.location}")
        self.from_variable = self._reading(_given(self._variable), GUNICORNS_VARIABLE)
        self.from_flags = self._reading(_given(typed), "from a flag")
        self.names_app = Reading(run={"app": target} if (target := self._target()) else {})
        self.from_worker_class = Reading()
        if uvicorn_keywords:
            from rollcluster.peers.uvicorn import read_worker_class

            self.from_worker_class = read_worker_class(uvicorn_keywords)

    def chdir(self) -> None:
        """The app's directory is the release's own, wherever a symlink points by now."""
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())

    def load_config_from_file(self, location: str) -> None:
        if not (self._typed.config or self._variable.config):
            if not self._is_command:
                return
            location = os.path.basename(location)
        self.location = location
        try:
            names = super().load_config_from_file(location)
        except ConfigError:
            raise
        except BaseException as error:
            raise ConfigError(
                f"cannot read {location}: {_explain(error, location)}; correct the file"
            ) from None
        self._in_file = [name for name in self.cfg.settings if names.get(name) is not None]

    def get_config_from_filename(self, filename: str) -> dict[str, Any]:
        """From the text that this release first read, and never from stale bytecode."""
        source = self._files.source(filename)
        module = sys.modules["__config__"] = ModuleType("__config__")
        module.__file__ = os.path.abspath(filename)
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
        return vars(module)

    def _target(self) -> str | None:
        """The app, as MODULE:APP."""
        if not self._typed.paste:
            return self.app_uri
        arguments = f"{self.app_uri!r}, defaults={self.cfg.paste_global_conf!r}"
        return f"gunicorn.app.pasterapp:get_wsgi_app({arguments})"

    def _reading(self, names: Iterable[str], source: str) -> Reading:
        return read_options(self._options(names, source), source)

    def _options(self, names: Iterable[str], source: str) -> Iterator[Option]:
        for name in names:
            setting = self.cfg.settings[name]
            flag, value = setting.cli[-1] if setting.cli else name, setting.get()
            if value is None or name in ("ssl_version", "config"):  # gunicorn ignores the first
                continue
            written = name if source.startswith("in ") else flag
            # Many files list every default. The umask's would open our socket to all.
            is_default = value == type(setting)().get() and written != "--umask"
            if name == "loglevel" and value.lower() not in (*Logger.LOG_LEVELS, "trace", "warn"):
                value = "info"  # as gunicorn reads it
            if name in ("pythonpath", "chdir") and not value:
                continue
            yield Option(flag, int(value) if name == "cert_reqs" else value, written, is_default)

    def _read_worker_class(self) -> dict[str, Any]:
        """The keywords that it gives to uvicorn's Config. No worker class runs here."""
        given = self.cfg.settings["worker_class"].get()
        name = given if isinstance(given, str) else f"{given.__module__}.{given.__name__}"
        if _WSGI_WORKER.fullmatch(name):
            return {}
        if _ASGI_WORKER.fullmatch(name):
            self.worker_kind = "asgi"
            return {}
        if _GEVENT_WORKER.fullmatch(name):
            self.engine = "gevent-websocket" if "socket" in name else "gevent"
            return {}
        self.worker_kind = "uvicorn"
        if _UVICORN_WORKER.fullmatch(name):
            return {"loop": "asyncio", "http": "h11"} if "H11" in name else {}
        if "eventlet" in name.lower():
            raise ConfigError(
                f"the worker class {name} is not supported, as gunicorn has dropped eventlet too; "
                "use the worker class gevent"
            )
        return _uvicorn_keywords(given, name)

    def activate(self, settings: Settings) -> None:
        """Put in `cfg` what all the sources came to, and mark the process as gunicorn does."""
        if self._is_command:
            os.environ["SERVER_SOFTWARE"] = SERVER_SOFTWARE
        if self.cfg.spew:
            debug.spew()
        for name in _SHOWN_TO_HOOKS:
            value = getattr(settings, RENAMED.get(name, name))
            if isinstance(value, tuple | float):
                value = list(value) if isinstance(value, tuple) else round(value)
            if value is not None:
                self.cfg.set(name, value)
        if settings.access_log and not settings.access_logfile:
            self.cfg.set("accesslog", "-")


def _given(parsed: argparse.Namespace) -> list[str]:
    return [name for name, value in vars(parsed).items() if value is not None and name != "args"]


def _uvicorn_keywords(given: str | type, name: str) -> dict[str, Any]:
    """uvicorn's docs have people subclass its worker, only to set CONFIG_KWARGS."""
    if "." in name and not name.startswith(("gunicorn.", "egg:")):
        worker_class = util.load_class(given)
        for base in worker_class.__mro__:
            if _UVICORN_WORKER.fullmatch(f"{base.__module__}.{base.__name__}"):
                return dict(worker_class.CONFIG_KWARGS)
            if any(callable(value) for value in vars(base).values()):
                break
    raise ConfigError(
        f"the worker class {name} is not supported: its code would replace our worker's; "
        "remove it if the app is WSGI or ASGI, and give what it sets as flags or hooks"
    )


def _explain(error: BaseException, location: str) -> str:
    frames = list(traceback.walk_tb(error.__traceback__))
    path = os.path.abspath(location.removeprefix("file:"))
    lines = [line for frame, line in frames if frame.f_code.co_filename == path]
    # gunicorn's validators do not say which setting they were given.
    settings = [
        frame.f_locals["name"] for frame, _ in frames if frame.f_code is Config.set.__code__
    ]
    place = f" (line {lines[-1]})" if lines else f" for {settings[-1]}" if settings else ""
    return f"{type(error).__name__}: {error}{place}"
