"""What becomes of each option of gunicorn and uvicorn that is not simply a setting of ours.

An option is translated into settings; or it is ignored, with a line in the log, if the app is
served the same without it; or else it is refused, with the remedy.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rollcluster.settings import NAME_PATTERN


class Ignored(NamedTuple):
    reason: str


class Refused(NamedTuple):
    remedy: str


class Only(NamedTuple):
    """For an option that changes nothing if its value matches `harmless`."""

    harmless: str
    ignored: Ignored
    refused: Refused

    def __call__(self, value: str) -> Ignored | Refused:
        return self.ignored if re.fullmatch(self.harmless, value, re.IGNORECASE) else self.refused


Outcome = dict[str, Any] | Ignored | Refused
Rule = Outcome | Only | Callable[[Any], Outcome]

_TLS_AT_PROXY = "let a proxy such as nginx end the TLS connections"
_HTTP2 = Refused("only HTTP/1.1 is served; let a proxy such as nginx speak HTTP/2")
_ONLY_HTTP1 = Ignored("only HTTP/1.1 is served")
_STRICT = Refused("such requests get 400 here; correct the client, or let a proxy rewrite them")
_OWN_PARSER = Ignored("each engine has its own parser")
_STATSD = Ignored("metrics are at /metrics on the --admin port")
_SYSLOG = Ignored("the log goes to standard error, or to --log-file")
_LOG_FORM = Ignored("the log's lines have a fixed form; see --log-format")
_WATCHING = Ignored("--reload hears of changes from the kernel")
_SERVICES = Ignored("task services take the place of dirty workers")
_TLS_DEFAULTS = Ignored("TLS 1.2 and 1.3 are served, on Python's defaults")
_CONTROL = Ignored("commands reach the cluster through a private socket; see --control-group")
_TASK_HOOK = "use @rollcluster.{} in a task service's module"

_WSGI_WORKER = re.compile(r"(egg:gunicorn#)?(sync|gthread)|gunicorn\.workers\.(sync|gthread)\.\w+")
_ASGI_WORKER = re.compile(r"asgi|gunicorn\.workers\.gasgi\.\w+|uvicorn(\.|_)worker\w*(\.\w+)+")


def is_asgi_worker(worker_class: str) -> bool:
    return bool(_ASGI_WORKER.fullmatch(worker_class))


def _worker_class(name: str) -> Outcome:
    if _WSGI_WORKER.fullmatch(name) or is_asgi_worker(name):
        return Ignored("WSGI or ASGI is told from the app")
    if re.search("gevent|eventlet", name, re.IGNORECASE):
        return Refused(
            "there are no green threads here; remove it and any monkey-patching, "
            "and give --threads the number of requests that a worker may run at once"
        )
    return Refused(
        "gunicorn's worker classes do not run here; remove it if the app is WSGI or ASGI, "
        "and give what the class sets as flags"
    )


def _name(text: str) -> Outcome:
    """gunicorn takes any text, while ours also names files."""
    if not re.match(NAME_PATTERN, text):
        text = "-".join(re.findall(r"[A-Za-z0-9_]+", text))[:48] or text
    return {"name": text}


def _umask(text: str) -> Outcome:
    try:
        mask = int(text, 8 if re.match(r"0\d", text) else 0)
    except ValueError:
        return Refused("write an octal number such as 007")
    return {"socket_mode": f"{0o777 & ~mask:03o}"}


_CLIENT_CERTIFICATES = Only(
    "0",
    Ignored("clients are never asked for certificates"),
    Refused(f"client certificates are not checked here; {_TLS_AT_PROXY}"),
)
_CIPHERS = Refused(f"the ciphers are Python's defaults; to choose others, {_TLS_AT_PROXY}")
_AUTHORITIES = Ignored("clients are not asked for certificates, and the chain goes in --certfile")

WITH_VALUE: dict[str, Rule] = {
    # gunicorn
    "--worker-class": _worker_class,
    "--name": _name,
    "--umask": _umask,
    "--worker-connections": Ignored("idle connections cost little; see --limit-concurrency"),
    "--worker-tmp-dir": Ignored("workers report to the master over a socket, not through a file"),
    "--reload-engine": _WATCHING,
    "--access-logformat": _LOG_FORM,
    "--logger-class": _LOG_FORM,
    "--log-syslog-to": _SYSLOG,
    "--log-syslog-prefix": _SYSLOG,
    "--log-syslog-facility": _SYSLOG,
    "--statsd-host": Refused("nothing is sent to StatsD; give --admin, and scrape its /metrics"),
    "--statsd-prefix": _STATSD,
    "--dogstatsd-tags": _STATSD,
    "--paste": Refused("write a module whose app is paste.deploy.loadapp(...), and run that"),
    "--paste-global": Ignored("it goes with --paste"),
    "--proxy-protocol": Only(
        "off|false|none|0",
        Ignored("the PROXY protocol is never read"),
        Refused("the PROXY protocol is not read; have the proxy send X-Forwarded-For"),
    ),
    "--proxy-allow-from": Ignored("it goes with the PROXY protocol; see --forwarded-allow-ips"),
    "--protocol": Only(
        "http",
        _ONLY_HTTP1,
        Refused("only HTTP is served; in nginx, write proxy_pass in place of uwsgi_pass"),
    ),
    "--uwsgi-allow-from": _ONLY_HTTP1,
    "--ssl-version": _TLS_DEFAULTS,
    "--cert-reqs": _CLIENT_CERTIFICATES,
    "--ca-certs": _AUTHORITIES,
    "--ciphers": _CIPHERS,
    "--http-protocols": Only("h1", _ONLY_HTTP1, _HTTP2),
    "--http2-cleartext": Only("off", _ONLY_HTTP1, _HTTP2),
    "--http2-max-concurrent-streams": _ONLY_HTTP1,
    "--http2-initial-window-size": _ONLY_HTTP1,
    "--http2-max-frame-size": _ONLY_HTTP1,
    "--http2-max-header-list-size": _ONLY_HTTP1,
    "--http-parser": _OWN_PARSER,
    "--forwarder-headers": Only(
        "SCRIPT_NAME, ?PATH_INFO|PATH_INFO, ?SCRIPT_NAME|SCRIPT_NAME",
        Ignored("a trusted proxy may always send SCRIPT_NAME and PATH_INFO"),
        Refused("a proxy may send SCRIPT_NAME and PATH_INFO; name its other headers with hyphens"),
    ),
    "--header-map": Only(
        "drop",
        Ignored("a header with an underscore in its name is always dropped"),
        Refused("a header with an underscore in its name is dropped; name it with hyphens"),
    ),
    "--asgi-disconnect-grace-period": Ignored("a request is not cancelled when its client leaves"),
    "--dirty-app": Refused("move its work to a task service, under [services] in rollcluster.toml"),
    "--dirty-workers": _SERVICES,
    "--dirty-threads": _SERVICES,
    "--dirty-timeout": _SERVICES,
    "--dirty-graceful-timeout": _SERVICES,
    "--control-socket-mode": _CONTROL,
    # uvicorn
    "--uds": lambda path: {"bind": [f"unix:{path}"], "socket_mode": "666"},
    "--fd": lambda number: {"bind": [f"fd://{number}"]},
    "--interface": lambda name: (
        Refused("wrap the app in asgiref.compatibility.guarantee_single_callable")
        if name.lower() == "asgi2"
        else {"interface": name}
    ),
    "--http": _OWN_PARSER,
    "--ws": Only(
        "auto|websockets|websockets-sansio|wsproto",
        Ignored("each engine has its own WebSocket library"),
        Refused("WebSockets always reach the app, from the engine's own library; remove it"),
    ),
    "--ws-max-queue": Ignored("a WebSocket is read only as fast as the app takes its messages"),
    "--reload-delay": _WATCHING,
    "--limit-connection-max-age": Refused(
        "connections have no age limit, and are evened out among the workers; "
        "remove it, or set the limit in the load balancer"
    ),
    "--timeout-worker-healthcheck": Ignored("--timeout finds a worker that hangs"),
    "--ssl-keyfile-password": Refused("decrypt the key with `openssl pkey`, and give that file"),
    "--ssl-cert-reqs": _CLIENT_CERTIFICATES,
    "--ssl-ca-certs": _AUTHORITIES,
    "--ssl-ciphers": _CIPHERS,
    "--header": Refused(
        "add the header in the app's middleware or in the proxy; see also --no-server-header"
    ),
    "--h11-max-incomplete-event-size": Ignored("h11 is not used; see --limit-request-field-size"),
}

SWITCHES: dict[str, Outcome] = {
    # gunicorn
    "--spew": Ignored("lines are not traced; `rollcluster stack` shows what the workers run"),
    "--no-sendfile": {"sendfile": False},
    "--initgroups": Ignored("--user always brings that user's groups"),
    "--log-syslog": Refused("pipe the log to `logger`, or let systemd collect it"),
    "--disable-redirect-access-to-syslog": _SYSLOG,
    "--enable-backlog-metric": _STATSD,
    "--suppress-ragged-eofs": _TLS_DEFAULTS,
    "--do-handshake-on-connect": _TLS_DEFAULTS,
    "--permit-obsolete-folding": _STRICT,
    "--strip-header-spaces": _STRICT,
    "--permit-unconventional-http-method": _STRICT,
    "--permit-unconventional-http-version": _STRICT,
    "--casefold-http-method": _STRICT,
    "--no-control-socket": _CONTROL,
    # uvicorn
    "--http2": _HTTP2,
    "--use-colors": Ignored("the log is coloured on a terminal"),
    "--no-use-colors": Ignored("the log is coloured only on a terminal, and never with NO_COLOR"),
    "--proxy-headers": {},
    "--no-proxy-headers": {"forwarded_allow_ips": []},
    "--reset-contextvars": Ignored("each request starts from the context that the import left"),
}

ALIASES = {"-k": "--worker-class", "-m": "--umask", "-n": "--name", "--paster": "--paste"}

# What only gunicorn's settings file can give, by its name there.
IN_FILE: dict[str, Rule] = {
    "wsgi_app": lambda target: {"app": target},
    "default_proc_name": Ignored("see --name"),
    "tmp_upload_dir": Ignored("large request bodies wait in the directory that TMPDIR names"),
    "secure_scheme_headers": Only(
        r"\{(('X-FORWARDED-(PROTO': 'https|PROTOCOL': 'ssl|SSL': 'on)')(, )?)+\}",
        Ignored("gunicorn's three default headers set the scheme"),
        Refused("only gunicorn's default headers set the scheme; send X-Forwarded-Proto"),
    ),
    "logconfig_dict": Refused("save it as JSON, and name that file as logconfig_json"),
    "on_starting": Refused("use @rollcluster.before_release in the app"),
    "on_reload": Refused("use @rollcluster.before_release in the app"),
    "pre_exec": Refused("use @rollcluster.before_release in the app"),
    "when_ready": Refused("use @rollcluster.singleton in the app"),
    "pre_fork": Refused("use @rollcluster.on_worker_start in the app"),
    "post_fork": Refused("use @rollcluster.on_worker_start in the app"),
    "post_worker_init": Refused("use @rollcluster.on_worker_start in the app"),
    "worker_int": Refused("use @rollcluster.on_drain in the app"),
    "worker_exit": Refused("use @rollcluster.on_worker_stop in the app"),
    "child_exit": Refused(
        "use @rollcluster.on_worker_stop in the app, or rollcluster.contrib.prometheus for metrics"
    ),
    "on_exit": Refused("use @rollcluster.on_worker_stop in the app, or systemd's ExecStopPost"),
    "worker_abort": Refused("remove it; the stacks of a hung worker are logged"),
    "nworkers_changed": Refused("remove it; `rollcluster status` and /metrics count the workers"),
    "pre_request": Refused("use the framework's middleware"),
    "post_request": Refused("use the framework's middleware"),
    "ssl_context": Refused(f"to change how TLS is set up, {_TLS_AT_PROXY}"),
    "on_dirty_starting": Refused(_TASK_HOOK.format("before_release")),
    "dirty_post_fork": Refused(_TASK_HOOK.format("on_worker_start")),
    "dirty_worker_init": Refused(_TASK_HOOK.format("on_worker_start")),
    "dirty_worker_exit": Refused(_TASK_HOOK.format("on_worker_stop")),
}

# Each of these may also be given as UVICORN_NAME.
UVICORN_OPTIONS = """
    app app_dir factory host port uds fd backlog workers loop http http2 interface lifespan env_file
    reload reload_dirs reload_includes reload_excludes reload_delay
    ws ws_max_size ws_max_queue ws_ping_interval ws_ping_timeout ws_per_message_deflate
    log_config log_level access_log use_colors
    proxy_headers server_header date_header headers forwarded_allow_ips root_path
    limit_concurrency limit_max_requests limit_max_requests_jitter limit_connection_max_age
    timeout_keep_alive timeout_graceful_shutdown timeout_lame_duck timeout_worker_healthcheck
    ssl_keyfile ssl_certfile ssl_keyfile_password ssl_version ssl_cert_reqs ssl_ca_certs ssl_ciphers
    h11_max_incomplete_event_size reset_contextvars
""".split()  # noqa: SIM905

_RENAMED = {
    "accesslog": "access_logfile",
    "errorlog": "log_file",
    "loglevel": "log_level",
    "pidfile": "pid",
    "preload_app": "preload",
    "proc_name": "name",
}


def advice_on_name(name: str) -> str | None:
    """For a peer's name that is given as a keyword, or in the TOML file."""
    if name in _RENAMED:
        return f"here it is called {_RENAMED[name]}"
    flag = "--" + name.replace("_", "-")
    match WITH_VALUE.get(flag) or SWITCHES.get(flag) or IN_FILE.get(name):
        case None:
            return None
        case Ignored(reason):
            return f"remove it; {reason}"
        case Refused(remedy):
            return remedy
    return "it is gunicorn's or uvicorn's; remove it, or see the docs on migrating for its twin"
