"""The peers' defaults, and what becomes of each of their options that is not a setting of ours.

An option is translated into settings; or it is left to the peer's own code; or it is ignored, with
a line in the log, if nobody could tell; or else it is refused, with the remedy. This module imports
neither peer.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rollcluster.settings import NAME_PATTERN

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
LOGGING_KEYWORDS = {"log_config", "log_level", "access_log", "use_colors"}  # of uvicorn's Config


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

_RENAMED = {
    "accesslog": "access_logfile",
    "errorlog": "log_file",
    "loglevel": "log_level",
    "pidfile": "pid",
    "proxy_allow_ips": "proxy_allow_from",
    "preload_app": "preload",
    "proc_name": "name",
}


def advice_on_name(name: str) -> str | None:
    """For a peer's name that is given as a keyword, or in the TOML file."""
    if name in _RENAMED:
        return f"here it is called {_RENAMED[name]}"
    match RULES.get("--" + name.replace("_", "-"), RULES.get(name)):
        case None:
            return None
        case Ignored(reason):
            return f"remove it; {reason}"
        case Refused(remedy):
            return remedy
    return "it is gunicorn's or uvicorn's; give it as a flag, or in gunicorn's file"
