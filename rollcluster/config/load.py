"""Merges the sources of settings: keywords or flags, then variables, then files, then defaults."""

import ipaddress
import os
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from rollcluster.common.addresses import join_address
from rollcluster.config import variables
from rollcluster.config.apart import apart
from rollcluster.config.fields import Layer, fields
from rollcluster.config.files import Files
from rollcluster.config.options import COMMAND, Reading, check, without_address
from rollcluster.errors import ConfigError
from rollcluster.settings import Settings

if TYPE_CHECKING:
    from rollcluster.peers.gunicorn import GunicornApplication

DEFAULT_FILE = "rollcluster.toml"
GUNICORNS_FILE = "gunicorn.conf.py"
PROFILES = ("development", "production")
NO_SECRET = (
    "a fleet needs a secret; set ROLLCLUSTER_SECRET, the same on every host and hub, "
    "to the output of `openssl rand -hex 32`"
)
# The whole difference between the three commands. Every source of settings ranks above these.
DEFAULTS: dict[str, dict[str, Any]] = {
    "run": {},
    "gunicorn": {"workers": 1, "control_path": "off", "socket_mode": "777", "forwarded_for": False},
    "uvicorn": {
        "workers": 1,
        "control_path": "off",
        "socket_mode": "666",
        "forwarded_allow_ips": ("127.0.0.1", "::1"),
        "interface": "asgi",
        "access_log": True,
        "timeout": 0,
    },
}
# uvicorn's worker passes none of these on from gunicorn.
_NOT_FOR_UVICORN = ("limit_request_line", "limit_request_fields", "limit_request_field_size")


class Command(msgspec.Struct, kw_only=True):
    """A command line, beside its settings. A restart hands it over, so new fields need defaults."""

    name: str = "run"
    directory: str = ""  # where it was typed, unless that is the app's directory
    words: list[str] = []
    theirs: dict[str, list[str]] = {}  # those of the words that are for each peer's parser
    app: str | None = None
    run: dict[str, Any] = {}
    notes: list[str] = []
    read_by_root: dict[str, str | None] = {}


class Resolved(NamedTuple):
    settings: Settings
    variables: dict[str, str]  # to put in the app's environment
    notes: list[str]
    warnings: list[str]


def with_command(flags: Layer, command: Command) -> Layer:
    """What a command gives to each release."""
    return flags | {COMMAND: msgspec.to_builtins(command)}


def load(given: Layer, environ: Mapping[str, str], files: Files | None = None) -> Resolved:
    """Leaves this process as it is. Paths are relative to the current directory, the app's."""
    sources = Sources(given, environ, files or Files())
    return apart(sources.resolve, environ) if sources.may_use_peers() else sources.resolve()


class Sources:
    """Reads in this process. With a peer in use, `environ` must be what os.environ holds."""

    def __init__(
        self,
        given: Layer,
        environ: Mapping[str, str],
        files: Files,
        gunicorn: "GunicornApplication | None" = None,
    ) -> None:
        """`gunicorn` is from an earlier reading, so that its file need not run twice."""
        self.gunicorn = gunicorn
        self.command = command = msgspec.convert(given.get(COMMAND, {}), Command)
        self._is_command = COMMAND in given  # the peers, too, read their variables only as commands
        settings = {name: value for name, value in given.items() if name != COMMAND}
        self._flags = Reading(settings, command.run, command.notes)
        self._environ = dict(environ)
        self._files = files
        self._added: dict[str, str] = {}
        files.read_by_root = command.read_by_root

    def may_use_peers(self) -> bool:
        return self._is_command or self._is_gunicorns(
            self._read_ours(Reading(), Reading()).settings.get("config")
        )

    def read(self) -> Reading:
        """All that ranks above the TOML file. Of the app's directory, it needs only `env_file`."""
        uvicorn_variables, uvicorn_flags = self._read_uvicorn()
        if "bind" in uvicorn_flags.settings:  # as in uvicorn, a socket wins over a host and a port
            self._flags.settings = without_address(self._flags.settings)
        ours = self._read_ours(uvicorn_variables, uvicorn_flags)
        if not (gunicorn := self._read_gunicorn(ours.settings.get("config"))):
            return _merged(uvicorn_variables, ours)
        below = gunicorn.from_file, uvicorn_variables, gunicorn.from_variable, gunicorn.names_app
        return _merged(*below, ours, gunicorn.from_flags, self._flags, gunicorn.from_worker_class)

    def resolve(self) -> Resolved:
        above = self.read()
        self.reading = reading = _merged(self._read_toml(above.settings), above)
        merged = _merged(Reading(self._defaults(reading.settings)), reading).settings
        self._combine_as_peers(merged, reading.notes)
        if merged.keys() & {"host", "port"}:
            host, port = merged.pop("host", "127.0.0.1"), merged.pop("port", 8000)
            merged["bind"] = (join_address(host, port),)
        for name in merged.keys() & {"services", "conf"}:
            merged[name] = fields()[name].convert(merged[name], "in the settings file or a keyword")
        settings = _checked(Settings(**merged))
        assigned = dict(assignment.split("=", 1) for assignment in settings.raw_env)
        from_gunicorn = self.gunicorn.variables if self.gunicorn else {}
        warnings = [*dict.fromkeys(self._files.warnings), *self._warnings(reading)]
        return Resolved(settings, self._added | from_gunicorn | assigned, reading.notes, warnings)

    def _read_uvicorn(self) -> tuple[Reading, Reading]:
        """What its variables give, and what its flags give."""
        name, words = self.command.name, self.command.theirs.get("uvicorn")
        is_read = self._is_command and name != "gunicorn"
        theirs = variables.prefixed(self._environ, "UVICORN_") if is_read else {}
        if words is None and not theirs:
            return Reading(), Reading()
        from rollcluster.peers.uvicorn import read_line

        return read_line(words or [], theirs)

    def _read_ours(self, uvicorn_variables: Reading, uvicorn_flags: Reading) -> Reading:
        """Our variables, and the flags. Some of the variables may be in the environment file."""
        ours = Reading(variables.ours(self._environ))
        known = _merged(uvicorn_variables, ours, uvicorn_flags, self._flags).settings
        if path := (self._read_toml(known).settings | known).get("env_file"):
            strict = self.command.name != "uvicorn"
            self._added = self._files.variables(path, self._environ, strict)
        ours = Reading(variables.ours(self._environ | self._added))
        return _merged(ours, uvicorn_flags, self._flags)

    def _read_gunicorn(self, config: str | None) -> "GunicornApplication | None":
        command = self.command
        words = list(command.theirs.get("gunicorn", ()))
        if config and self._is_gunicorns(config):
            words[:0] = ["--config", config]
        environ = self._environ | self._added
        reads_variable = self._is_command and command.name != "uvicorn"
        variable = environ.get("GUNICORN_CMD_ARGS", "") if reads_variable else ""
        if not (words or variable or command.name == "gunicorn"):
            self.gunicorn = None
        elif not self.gunicorn or self.gunicorn.words != words:
            from rollcluster.peers.gunicorn import GunicornApplication

            set_variables(self._added)
            # The directory may have been removed since, or be closed to the user that we now are.
            typed_in = command.directory if os.access(command.directory, os.X_OK) else "."
            is_command = command.name == "gunicorn"
            with _working_in(typed_in):
                self.gunicorn = GunicornApplication(words, variable, self._files, is_command)
        return self.gunicorn

    def _is_gunicorns(self, location: str | None) -> bool:
        name = os.path.basename(location or "")
        if not location or name.endswith(".toml"):
            return False
        is_python = location.startswith(("python:", "file:")) or name.endswith(".py")
        return is_python or "gunicorn" in name or self.command.name == "gunicorn"

    def _read_toml(self, above: Layer) -> Reading:
        is_named = "config" in above and not self._is_gunicorns(above["config"])
        path = above["config"] if is_named else DEFAULT_FILE
        document = self._files.toml(path, required=is_named)
        tables = {name: _table(document.pop(name, {}), f"[{name}] in {path}") for name in PROFILES}
        common = _table(document, f"in {path}")
        profile = (common | above).get("profile", PROFILES[0])
        return _merged(Reading(common), Reading(tables[profile]))

    def _defaults(self, given: Layer) -> Layer:
        defaults = dict(DEFAULTS[self.command.name])
        if self.gunicorn and self.gunicorn.worker_kind == "uvicorn":
            defaults["forwarded_for"] = True
        # A PORT in the environment file is the app's own, such as its database's.
        port = self._environ.get("PORT")
        if port and self.command.name != "uvicorn" and not given.keys() & {"bind", "port"}:
            defaults |= check({"host": "0.0.0.0", "port": port}, "from PORT")
        return defaults | variables.conventions(self._environ | self._added)

    def _combine_as_peers(self, merged: Layer, notes: list[str]) -> None:
        """What the peers make of options in combination."""
        name, kind = self.command.name, self.gunicorn and self.gunicorn.worker_kind
        if kind in ("asgi", "uvicorn") and merged.pop("threads", 1) > 1:
            notes.append("threads has no effect on an ASGI app, here as under gunicorn")
        if self.gunicorn and self.gunicorn.engine:
            merged.setdefault("engine", self.gunicorn.engine)
        if name == "gunicorn" and kind == "uvicorn":
            for setting in _NOT_FOR_UVICORN:
                merged.pop(setting, None)
        if name == "uvicorn" and merged.get("reload") and merged["workers"] > 1:
            notes.append("workers has no effect with --reload, here as under uvicorn")
            merged["workers"] = 1
        if self.gunicorn and self.gunicorn.location:
            merged.setdefault("config", self.gunicorn.location)
        proxies = merged.get("forwarded_allow_ips", ())
        if not merged.get("proxy_headers", True):
            merged["forwarded_allow_ips"] = ()
        elif proxies and "unix" not in proxies and name != "uvicorn":
            merged["forwarded_allow_ips"] = (*proxies, "unix")  # gunicorn always trusts that

    def _warnings(self, reading: Reading) -> list[str]:
        location = self.gunicorn and self.gunicorn.location
        if location and not self._is_command:
            unused = sorted(name for name, value in reading.run.items() if value)
            return [f"start() ignores {name.lstrip('-')} in {location}" for name in unused]
        if location and self.command.app not in (None, reading.run.get("app", "")):
            return ["wsgi_app cannot change while the cluster runs; stop it and start it again"]
        is_here = os.path.exists(os.path.join(self.command.directory, GUNICORNS_FILE))
        if is_here and not location and self.command.name == "run":
            name = GUNICORNS_FILE
            return [f"{name} is here, but is not read; to apply it, give `--config {name}`"]
        return []


def set_variables(values: Mapping[str, str]) -> None:
    """As UTF-8 bytes, which is what the files hold, whatever the locale."""
    for name, value in values.items():
        os.environ[name] = os.fsdecode(value.encode(errors="surrogateescape"))


@contextmanager
def _working_in(directory: str) -> Iterator[None]:
    """gunicorn goes by $PWD, which keeps the symlink that a deploy repoints."""
    before = os.environ.get("PWD", "")
    os.environ["PWD"] = before if directory == "." else directory
    try:
        with chdir(directory):
            yield
    finally:
        os.environ["PWD"] = before


def _table(values: object, source: str) -> Layer:
    if not isinstance(values, dict):
        raise ConfigError(f"{source} must be a table of settings")
    if misplaced := sorted(values.keys() & {"chdir", "config", COMMAND}):
        raise ConfigError(
            f"{misplaced[0]} ({source}) decides which file is read; give it as a flag"
        )
    return check(values, source)


def _merged(*readings: Reading) -> Reading:
    """A later one wins."""
    merged = Reading()
    for reading in readings:
        below = without_address(merged.settings) if "bind" in reading.settings else merged.settings
        merged = Reading(
            settings=_overlay(below, reading.settings),
            run=merged.run | reading.run,
            notes=list(dict.fromkeys(merged.notes + reading.notes)),
            uvicorn=merged.uvicorn | reading.uvicorn,
        )
    return merged


def _overlay(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = under | over
    for key in under.keys() & over.keys():
        if isinstance(under[key], dict) and isinstance(over[key], dict):
            merged[key] = _overlay(under[key], over[key])
    return merged


def _checked(settings: Settings) -> Settings:
    if not settings.bind:
        raise ConfigError("bind is empty; give an address such as 127.0.0.1:8000")
    if settings.cluster and not settings.secret:
        raise ConfigError(NO_SECRET)
    if settings.keyfile and not settings.certfile:
        raise ConfigError("keyfile is set but certfile is not; give both")
    if settings.control_group and not settings.control_socket:
        raise ConfigError("control_group needs control_socket, in a place that the group can reach")
    for directory in settings.reload_dir if settings.reload else ():
        if not os.path.isdir(directory):
            raise ConfigError(f"reload_dir {directory!r} is not a directory; correct the path")
    for name in "forwarded_allow_ips", "proxy_allow_from":
        for proxy in set(getattr(settings, name)) - {"*", "unix"}:
            try:
                ipaddress.ip_network(proxy)
            except ValueError as error:
                remedy = "give addresses, networks, `unix` or `*`"
                raise ConfigError(f"{name}: {error}; {remedy}") from None
    if settings.http2 and not find_spec("zttp"):
        raise ConfigError("http2 needs zttp; install rollcluster's `http2` extra")
    return settings
