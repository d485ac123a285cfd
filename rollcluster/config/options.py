"""Turns options, ours and the peers', into settings, whatever their source.

A peer's option that is not a setting of ours is translated into settings; or it is left to the
peer's own code; or it is ignored, with a line in the log, if nobody could tell; or else it is
refused, with the remedy. This module imports neither peer.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollcluster.config.fields import Field, Layer, fields, suggest
from rollcluster.errors import ConfigError
from rollcluster.settings import NAME_PATTERN

COMMAND = "_command"  # in the layer of a command's flags: see `load.Command`

# Sources that the log names, since a base image or a platform may set them unknown to the user.
GUNICORNS_VARIABLE = "from GUNICORN_CMD_ARGS"
UVICORNS_VARIABLES = "from UVICORN_ variables"

# These say how a command starts, so they are not settings.
RUN_SWITCHES = {
    "--factory": "APP is a function that returns the app",
    "--daemon": "Go to the background once the app is served",
    "--enable-stdio-inheritance": "With --daemon, keep standard output and error",
    "--check-config": "Read the settings, import the app, and exit",
    "--print-config": "The same, and print the settings",
}


class Option(NamedTuple):
    flag: str
    value: Any  # a switch has True, or False if it is turned off
    written: str  # how the user named it
    is_default: bool = False  # the peer would have this value anyway


@dataclass
class Reading:
    """What one source gives."""

    settings: Layer = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)  # "app" and RUN_SWITCHES
    notes: list[str] = field(default_factory=list)
    uvicorn: dict[str, Any] = field(default_factory=dict)  # keywords of uvicorn's Config


class Ignored(NamedTuple):
    reason: str


class Refused(NamedTuple):
    remedy: str


Outcome = dict[str, Any] | Ignored | Refused
Rule = Outcome | Callable[[Any], Outcome]

THEIRS: Outcome = {}  # gunicorn's Config and Logger, or uvicorn's Config, carry it out

_FIXED_LIMITS = Refused("the limits of HTTP/2 are fixed; remove it")
_NO_UPGRADE = Refused("an upgrade to HTTP/2 is declined; have clients use prior knowledge")
_STRICT = Refused(
    "lenient parsing lets requests be smuggled; correct the client, or let a proxy rewrite them"
)
_NO_DIRTY_APP = Ignored("there is no dirty app")
_CONTROL = Ignored("commands reach the cluster through a private socket; see --control-group")
_NEVER_WAITS = Ignored("no handshake or close of TLS holds up a worker")


def _name(text: str) -> Outcome:
    """gunicorn takes any text, while ours also names files."""
    if not re.match(NAME_PATTERN, text):
        text = "-".join(re.findall(r"[A-Za-z0-9_]+", text))[:48] or text
    return {"name": text}


def _interface(name: str) -> Outcome:
    if name.lower() == "asgi2":
        return Refused("wrap the app in asgiref.compatibility.guarantee_single_callable")
    return {"interface": name}


# By flag, or by its name in gunicorn's file if it has none.
RULES: dict[str, Rule] = {
    # gunicorn
    "wsgi_app": THEIRS,
    "--paster": THEIRS,
    "--paste-global": THEIRS,
    "--worker-class": THEIRS,
    "--name": _name,
    "default_proc_name": _name,
    "--umask": lambda mask: {"socket_mode": f"{0o777 & ~mask:03o}"},
    "--no-sendfile": lambda sends: {"sendfile": sends},
    "tmp_upload_dir": lambda path: {"worker_tmp_dir": path},
    "secure_scheme_headers": lambda headers: {
        "secure_scheme_headers": [f"{name}:{value}" for name, value in headers.items()]
    },
    **dict.fromkeys(
        [
            *("--spew", "--logger-class", "logconfig_dict", "--log-syslog", "--log-syslog-to"),
            *("--log-syslog-prefix", "--log-syslog-facility"),
            "--disable-redirect-access-to-syslog",
            *("--statsd-host", "--statsd-prefix", "--dogstatsd-tags", "--enable-backlog-metric"),
            *("on_starting", "on_reload", "when_ready", "on_exit", "nworkers_changed"),
            *("pre_fork", "post_fork", "post_worker_init", "worker_int", "worker_abort"),
            *("worker_exit", "child_exit", "pre_request", "post_request", "ssl_context"),
        ],
        THEIRS,
    ),
    "pre_exec": Ignored("SIGUSR2 reloads in place, so no second master is started"),
    "--initgroups": Ignored("--user always brings that user's groups"),
    "--http-parser": Ignored("gunicorn's C parser is always used"),
    "--suppress-ragged-eofs": _NEVER_WAITS,
    "--do-handshake-on-connect": _NEVER_WAITS,
    "--control-socket-mode": _CONTROL,
    "--no-control-socket": _CONTROL,
    "--protocol": Refused("only HTTP is served; in nginx, write proxy_pass in place of uwsgi_pass"),
    "--uwsgi-allow-from": Ignored("it goes with the uwsgi protocol"),
    "--http-protocols": lambda names: {"http2": "h2" in names},
    "--http2-cleartext": lambda how: _NO_UPGRADE if how == "upgrade" else {},
    "--http2-max-concurrent-streams": _FIXED_LIMITS,
    "--http2-initial-window-size": _FIXED_LIMITS,
    "--http2-max-frame-size": _FIXED_LIMITS,
    "--http2-max-header-list-size": _FIXED_LIMITS,
    "--permit-obsolete-folding": _STRICT,
    "--strip-header-spaces": _STRICT,
    "--permit-unconventional-http-method": _STRICT,
    "--permit-unconventional-http-version": _STRICT,
    "--casefold-http-method": _STRICT,
    "--asgi-disconnect-grace-period": Refused(
        "no request is cancelled when its client leaves; have the app watch for http.disconnect"
    ),
    "--dirty-app": Refused(
        "there are no dirty workers; move the work to a task service, in rollcluster.toml"
    ),
    **dict.fromkeys(
        [
            *("--dirty-workers", "--dirty-threads", "--dirty-timeout", "--dirty-graceful-timeout"),
            *("on_dirty_starting", "dirty_post_fork", "dirty_worker_init", "dirty_worker_exit"),
        ],
        _NO_DIRTY_APP,
    ),
    # uvicorn
    "--uds": lambda path: {"bind": [f"unix:{path}"], "socket_mode": "666"},
    "--fd": lambda number: {"bind": [f"fd://{number}"]},
    "--interface": _interface,
    **dict.fromkeys(
        [
            *("--http", "--h11-max-incomplete-event-size", "--limit-connection-max-age"),
            *("--ws", "--ws-max-queue", "--reset-contextvars", "--use-colors", "--ssl-version"),
        ],
        THEIRS,
    ),
    "--timeout-worker-healthcheck": Ignored("workers are not pinged; see --timeout"),
}

# gunicorn's names for settings of ours.
RENAMED = {
    "accesslog": "access_logfile",
    "errorlog": "log_file",
    "loglevel": "log_level",
    "pidfile": "pid",
    "proxy_allow_ips": "proxy_allow_from",
    "preload_app": "preload",
    "proc_name": "name",
}


@functools.cache
def fields_by_flag() -> dict[str, Field]:
    settings = [each for each in fields().values() if not each.is_table]
    return {flag: each for each in settings for flag in (each.flag, *each.aliases)}


def read_options(options: Iterable[Option], source: str) -> Reading:
    """Raises ConfigError, naming all that is refused."""
    reading, refusals = Reading(), []
    ours: Layer = {}
    translated: Layer = {}
    for option in options:
        if option.flag in RUN_SWITCHES:
            reading.run[option.flag] = option.value
        elif option.flag in fields_by_flag() and option.flag not in RULES:
            _add(ours, fields_by_flag()[option.flag], option.value)
        elif not option.is_default:
            named = f"{option.written} ({source})"
            rule = RULES.get(option.flag, Refused("it is newer than this rollcluster; remove it"))
            match rule(option.value) if callable(rule) else rule:
                case Ignored(reason):
                    reading.notes.append(f"{named} has no effect here: {reason}")
                case Refused(remedy):
                    refusals.append(f"{named} is not supported: {remedy}")
                case dict(settings):
                    translated = settings | translated
    if refusals:
        raise ConfigError("\n  ".join(refusals))
    if "bind" in translated:  # as in uvicorn, a socket wins over a host and a port
        ours = without_address(ours)
    reading.settings = check(translated | ours, source)
    if source in (GUNICORNS_VARIABLE, UVICORNS_VARIABLES) and reading.settings:
        reading.notes.append(f"settings {source}: {', '.join(reading.settings)}")
    return reading


def without_address(layer: Layer) -> Layer:
    return {name: value for name, value in layer.items() if name not in ("host", "port")}


def _add(layer: Layer, setting: Field, value: Any) -> None:
    if setting.is_list:
        layer.setdefault(setting.name, []).extend([value] if isinstance(value, str) else value)
    elif setting.name == "preload" and isinstance(value, bool):
        layer[setting.name] = "always" if value else "never"
    else:
        layer[setting.name] = value


def check(values: Mapping[str, object], source: str) -> Layer:
    """Convert one source's values. `None` stands for "not given"."""
    layer: Layer = {}
    for name, value in values.items():
        if name == COMMAND:
            layer[name] = value
            continue
        field = _field_named(name, source)
        if field.name in layer:
            raise ConfigError(f"{field.name} is given twice ({source}); remove one")
        if field.is_table and isinstance(value, dict):
            layer[field.name] = value  # converted once its layers are merged
        elif value is not None:
            layer[field.name] = field.convert(value, source)
    if "bind" in layer and layer.keys() & {"host", "port"}:
        raise ConfigError(f"both bind and host or port are given ({source}); use one of them")
    return layer


def _field_named(name: str, source: str) -> Field:
    plain = name.lower().replace("-", "_")
    if plain in fields():
        return fields()[plain]
    remedy = (
        _advice_on_name(plain)
        or suggest(name, fields(), cutoff=0.7)
        or "see `rollcluster run --help`; the app's own go under conf"
    )
    raise ConfigError(f"unknown setting {name!r} ({source}): {remedy}")


def _advice_on_name(name: str) -> str | None:
    """For a peer's name that is given as a keyword, or in the TOML file."""
    if name in RENAMED:
        return f"here it is called {RENAMED[name]}"
    match RULES.get("--" + name.replace("_", "-"), RULES.get(name)):
        case None:
            return None
        case Ignored(reason):
            return f"remove it; {reason}"
        case Refused(remedy):
            return remedy
    return "it is gunicorn's or uvicorn's; give it as a flag, or in gunicorn's file"
