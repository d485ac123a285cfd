"""The one definition of the settings. Keywords, flags, variables and docs all derive from it.

After its type, a setting's annotation has its description, and then any further flags. The first
setting of a section has the section's name before those.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

MB = 1024 * 1024
GB = 1024 * MB
NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,47}\Z"

Count = Annotated[int, Meta(ge=1, le=512, extra={"takes": "a whole number from 1 to 512"})]
Number = Annotated[int, Meta(ge=0, lt=2**31, extra={"takes": "a whole number, 0 or more"})]
Seconds = Annotated[float, Meta(ge=0, le=1e9, extra={"takes": "a number of seconds, 0 or more"})]
Deadline = Annotated[float, Meta(gt=0, le=1e6, extra={"takes": "a number of seconds above 0"})]
Size = Annotated[int, Meta(ge=0, lt=2**62, extra={"takes": "a size such as 512MB or 2GB"})]
Port = Annotated[int, Meta(ge=0, le=65535, extra={"takes": "a port from 0 to 65535"})]
Name = Annotated[
    str, Meta(pattern=NAME_PATTERN, extra={"takes": "up to 48 letters, digits, '_', '.' or '-'"})
]
ServiceName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,48}\Z")]
UrlPath = Annotated[
    str, Meta(pattern=r"^(/[!-~]*)?\Z", extra={"takes": "a path that begins with /"})
]
Route = Annotated[str, Meta(pattern=r"^(off|/[!-~]+)\Z", extra={"takes": "a path or `off`"})]
Mode = Annotated[str, Meta(pattern=r"^(0o?)?[0-7]{3}\Z", extra={"takes": 'octal text like "660"'})]
Token = Annotated[
    str, Meta(pattern=r"^[!-~]{8,}\Z", extra={"takes": "8 or more characters, with no spaces"})
]
Secret = Annotated[str, Meta(min_length=16, extra={"takes": "16 or more random characters"})]
Weight = Annotated[int, Meta(ge=1, le=100, extra={"takes": "a whole number from 1 to 100"})]
Term = Annotated[float, Meta(ge=2, le=3600, extra={"takes": "from 2 to 3600 seconds"})]
Assignment = Annotated[str, Meta(pattern=r"^[^=\x00]+=[^\x00]*\Z", extra={"takes": "NAME=value"})]
Header = Annotated[
    str,
    Meta(
        pattern=r"^[-!#$%&'*+.^_`|~0-9A-Za-z]+:[\t -~\x80-\xff]*\Z", extra={"takes": "Name:value"}
    ),
]
Level = Literal["debug", "info", "warning", "error", "critical"]


SECTIONS = (
    LISTENING := "Listening",
    TLS := "TLS",
    PROXIES := "Proxies",
    WORKERS := "Workers",
    REQUESTS := "Requests",
    ROLLOUTS := "Rollouts",
    ENVIRONMENT := "Environment",
    DEVELOPMENT := "Development",
    CONTROL := "Control",
    LOGS := "Logs",
    CACHE := "Cache",
    FLEET := "Many hosts",
    TABLES := "Tables",  # these have no flag or variable
)


class Service(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    module: Annotated[str, "The module whose `@rollcluster.task` functions it runs"]
    workers: Annotated[Count | None, "Its workers; one per usable CPU if unset"] = None
    autostart: Annotated[bool, "Start with the cluster, not by `service start`"] = True
    encoder: Annotated[str | None, "MODULE:FUNCTION from a value to bytes; else JSON"] = None
    decoder: Annotated[str | None, "MODULE:FUNCTION from bytes to a value"] = None
    performance: Annotated[
        tuple[Annotated[float, Meta(gt=0, le=1e6)], ...], "Starting index of each worker"
    ] = ()
    enforce_performance: Annotated[bool, "Hold those indices fixed"] = False


class FixedSettings(Struct, frozen=True, kw_only=True):
    """Those that need a restart to change. Every process has them from the master."""

    bind: Annotated[
        tuple[str, ...],
        LISTENING,
        "HOST:PORT, [IPV6]:PORT, unix:PATH or fd://N; may be repeated",
        "-b",
    ] = ("127.0.0.1:8000",)
    backlog: Annotated[Number, "Connections that may wait to be accepted"] = 2048
    reuse_port: Annotated[bool, "Let other processes bind the same port"] = False
    socket_mode: Annotated[Mode, "Permissions of unix sockets"] = "660"
    socket_group: Annotated[str | None, "Group of unix sockets"] = None

    reload: Annotated[bool, DEVELOPMENT, "Reload when a Python or settings file changes"] = False
    reload_dir: Annotated[
        tuple[str, ...], "Watch this directory, not the app's; may be repeated"
    ] = ()
    reload_include: Annotated[
        tuple[str, ...],
        "Also watch this file, or pattern like `*.html`; may be repeated",
        "--reload-extra-file",
    ] = ()
    reload_exclude: Annotated[
        tuple[str, ...], "Do not watch this directory, file or pattern; may be repeated"
    ] = ()
    reload_engine: Annotated[
        Literal["auto", "poll", "inotify"],
        "How to hear of changes; a network file system needs `poll`",
    ] = "auto"
    reload_delay: Annotated[Seconds, "Wait this long for further changes before a reload"] = 0.05

    chdir: Annotated[str | None, ENVIRONMENT, "The app's directory; may be a symlink"] = None
    user: Annotated[str | None, "Run as this user once bound", "-u"] = None
    group: Annotated[str | None, "Run as this group once bound", "-g"] = None
    pid: Annotated[str | None, "File for the master's pid", "-p"] = None

    name: Annotated[Name | None, CONTROL, "The cluster's name; the directory's if unset", "-n"] = (
        None
    )
    control_socket: Annotated[str | None, "A further control socket"] = None
    control_group: Annotated[str | None, "Group that may use it"] = None
    admin: Annotated[str | None, "HOST:PORT for the dashboard, metrics and control API"] = None

    log_format: Annotated[Literal["text", "json"], LOGS, "Form of log lines"] = "text"
    log_file: Annotated[str | None, "Log here, not to standard error", "--error-logfile"] = None
    capture_output: Annotated[bool, "Send what the app prints to `log_file`"] = False
    access_logfile: Annotated[
        str | None, "Log every request to this file; `-` is standard output"
    ] = None
    log_index: Annotated[str | None, "SQLite file for `rollcluster logs`"] = None
    log_index_level: Annotated[Level, "Least level to index"] = "warning"

    cache_file: Annotated[str | None, CACHE, "Keep the cache in this file across restarts"] = None

    cluster: Annotated[tuple[str, ...], FLEET, "NATS address, to span hosts; may be repeated"] = ()
    secret: Annotated[Secret | None, "The fleet's secret; best given as a variable"] = None
    fleet: Annotated[Name, "Apps of one fleet can find and call each other"] = "default"
    node: Annotated[Name | None, "This host's name; the hostname if unset"] = None
    cluster_credentials: Annotated[str | None, "NATS `.creds` file"] = None
    cluster_ca: Annotated[str | None, "Authority of NATS's certificate"] = None
    cluster_certfile: Annotated[str | None, "Client certificate and key for NATS, in one file"] = (
        None
    )


class Settings(FixedSettings, frozen=True, kw_only=True):
    """All that one release runs with."""

    host: Annotated[str | None, LISTENING, "Host to bind, in place of `bind`"] = None
    port: Annotated[Port | None, "Port to bind, in place of `bind`"] = None
    http2: Annotated[bool, "Serve HTTP/2 too: by ALPN, or to clients that begin with it"] = False

    certfile: Annotated[str | None, TLS, "Certificate chain", "--ssl-certfile"] = None
    keyfile: Annotated[str | None, "Private key", "--ssl-keyfile"] = None
    keyfile_password: Annotated[str | None, "The key's password", "--ssl-keyfile-password"] = None
    ca_certs: Annotated[
        str | None, "Authorities of clients' certificates, and of the chain", "--ssl-ca-certs"
    ] = None
    cert_reqs: Annotated[
        Literal["none", "optional", "required"],
        "Whether clients show a certificate; or 0, 1 or 2",
        "--ssl-cert-reqs",
    ] = "none"
    ciphers: Annotated[str | None, "OpenSSL's list of ciphers for TLS 1.2", "--ssl-ciphers"] = None

    root_path: Annotated[UrlPath, PROXIES, "URL prefix that a proxy has stripped"] = ""
    proxy_headers: Annotated[bool, "Believe the headers of trusted proxies"] = True
    forwarded_allow_ips: Annotated[
        tuple[str, ...], "Trusted proxies: addresses, networks, `unix` or `*`"
    ] = ("127.0.0.1", "::1", "unix")
    forwarded_for: Annotated[
        bool, "Take the client's address from a trusted proxy's X-Forwarded-For"
    ] = True
    proxy_protocol: Annotated[
        Literal["off", "auto", "v1", "v2"],
        "Take the client's address from a PROXY header; the bare flag is `auto`",
    ] = "off"
    proxy_allow_from: Annotated[
        tuple[str, ...], "Who may send that header: addresses, networks or `*`"
    ] = ("127.0.0.1", "::1")
    secure_scheme_headers: Annotated[
        tuple[Header, ...], "Name:value by which a proxy tells a WSGI app of HTTPS; may be repeated"
    ] = ("X-Forwarded-Proto:https", "X-Forwarded-Protocol:ssl", "X-Forwarded-Ssl:on")
    forwarder_headers: Annotated[
        tuple[str, ...], "Names with an underscore that a proxy may send to a WSGI app, or `*`"
    ] = ("SCRIPT_NAME", "PATH_INFO")
    header_map: Annotated[
        Literal["drop", "refuse", "dangerous"],
        "What becomes of other such names; `dangerous` lets them through",
    ] = "drop"

    workers: Annotated[Count | None, WORKERS, "Web workers; one per usable CPU if unset", "-w"] = (
        None
    )
    threads: Annotated[Count, "Request threads in each WSGI worker"] = 1
    worker_connections: Annotated[Number, "Requests that a gevent worker runs at once"] = 1000
    interface: Annotated[Literal["auto", "asgi", "wsgi"], "The app's protocol"] = "auto"
    engine: Annotated[
        Literal["auto", "uvicorn", "gunicorn", "gevent", "gevent-websocket"],
        "HTTP server to embed; `auto` is uvicorn for ASGI and gunicorn for WSGI",
    ] = "auto"
    lifespan: Annotated[Literal["auto", "on", "off"], "ASGI lifespan events", "--asgi-lifespan"] = (
        "auto"
    )
    loop: Annotated[
        str,
        "ASGI event loop: `asyncio`, `uvloop` or another of uvicorn's; `auto` is uvloop",
        "--asgi-loop",
    ] = "auto"
    preload: Annotated[
        Literal["auto", "always", "never"],
        "Import the app once and fork the workers from it; `auto` is `never`",
    ] = "auto"
    timeout: Annotated[
        Seconds, "Replace a worker that makes no progress for this long; 0 never does", "-t"
    ] = 30
    graceful_timeout: Annotated[
        Seconds, "Time for running requests in a drain or a stop", "--timeout-graceful-shutdown"
    ] = 30
    keep_alive: Annotated[
        Seconds,
        "Close a connection that is idle for this long; 0 closes it after each answer",
        "--timeout-keep-alive",
    ] = 75
    max_requests: Annotated[
        Number, "Recycle a worker after this many requests; 0 is off", "--limit-max-requests"
    ] = 0
    max_requests_jitter: Annotated[
        Number,
        "Raise each worker's `max_requests` by a random number up to this",
        "--limit-max-requests-jitter",
    ] = 0
    max_memory: Annotated[Size, "Recycle a worker above this private memory; 0 is off"] = 0
    max_age: Annotated[Seconds, "Recycle a worker at this age; 0 is off"] = 0
    stop_delay: Annotated[
        Seconds, "Serve on for this long after SIGTERM, with /ready failing", "--timeout-lame-duck"
    ] = 0

    max_body: Annotated[Size, REQUESTS, "Answer a larger request body with 413; 0 is no limit"] = (
        16 * GB
    )
    stream_uploads: Annotated[
        bool, "Call a WSGI app at once, and let it read the body as it arrives"
    ] = False
    worker_tmp_dir: Annotated[
        str | None, "Where temporary files go if no usual place can be written"
    ] = None
    max_queue_wait: Annotated[
        Seconds, "Answer a request that has waited this long with 503; 0 is off"
    ] = 0
    limit_concurrency: Annotated[
        Number, "Answer 503 beyond this many requests in a worker; 0 is off"
    ] = 0
    limit_request_line: Annotated[
        Number | None, "Bytes in a request line; 0 is no limit; the engine's own if unset"
    ] = None
    limit_request_fields: Annotated[
        Number | None, "Headers in a request; the engine's own if unset"
    ] = None
    limit_request_field_size: Annotated[
        Number | None,
        "Bytes in a header; 0 is no limit; the engine's own if unset",
        "--limit-request-field_size",
    ] = None
    ws_max_size: Annotated[Size, "Largest WebSocket message", "--websocket-max-message-size"] = (
        16 * MB
    )
    ws_ping_interval: Annotated[Seconds, "Ping each WebSocket this often; 0 is off"] = 20
    ws_ping_timeout: Annotated[Seconds, "Wait for the answer to a ping; 0 is no limit"] = 20
    ws_per_message_deflate: Annotated[bool, "Compress WebSocket messages"] = True
    sendfile: Annotated[bool, "Send a WSGI app's files by sendfile(2)"] = True
    server_header: Annotated[bool, "Send a Server header"] = True
    date_header: Annotated[bool, "Send a Date header"] = True
    header: Annotated[tuple[Header, ...], "Name:value to add to every answer; may be repeated"] = ()

    ready_timeout: Annotated[
        Seconds, ROLLOUTS, "Time for an import, and for a worker's startup; 0 chooses it"
    ] = 0
    stop_first: Annotated[bool, "Stop each web worker before its successor starts"] = False
    release_timeout: Annotated[Deadline, "Time for the `before_release` hooks"] = 600
    health_path: Annotated[UrlPath, "A new worker must answer GET of this with 2xx"] = ""
    health_host: Annotated[str, "Host header of the health check"] = "localhost"
    warm_up: Annotated[
        tuple[UrlPath, ...], "A new worker answers GET of this first; may be repeated"
    ] = ()
    keep_previous: Annotated[
        Seconds, "Keep the last release's template for this long, for a rollback"
    ] = 0
    pause: Annotated[Seconds, "Wait between the slots of a rollout"] = 0
    canary: Annotated[Seconds, "Watch the first new worker's 5xx rate for this long"] = 0

    config: Annotated[
        str | None,
        ENVIRONMENT,
        "Settings file, in TOML or gunicorn's Python; `rollcluster.toml` if it exists",
        "-c",
    ] = None
    profile: Annotated[
        Literal["development", "production"], "The settings file's table to apply"
    ] = "development"
    env_file: Annotated[str | None, "File of environment variables for the app"] = None
    raw_env: Annotated[
        tuple[Assignment, ...], "NAME=value to set for the app; may be repeated", "-e", "--env"
    ] = ()
    pythonpath: Annotated[
        tuple[str, ...], "Import from this directory first; may be repeated", "--app-dir"
    ] = ()

    control_path: Annotated[
        Route, CONTROL, "Where the app's port serves reloads; `off` removes the routes"
    ] = "/reload"
    token: Annotated[Token | None, "Bearer token for control; generated if unset"] = None

    log_level: Annotated[Level, LOGS, "Least level to log"] = "info"
    access_log: Annotated[bool, "Log every request"] = False
    access_log_format: Annotated[
        str | None, "The access line, in gunicorn's notation", "--access-logformat"
    ] = None
    log_config: Annotated[
        str | None, "JSON, YAML or INI file that sets up the app's loggers", "--log-config-json"
    ] = None

    cache_max_size: Annotated[Size, CACHE, "Total size of the cache"] = 512 * MB
    cache_timeout: Annotated[Deadline, "Longest wait of a cache call for the master"] = 5

    weight: Annotated[Weight, FLEET, "This host's share of the hash ring"] = 1
    advertise: Annotated[str | None, "Host name by which others reach this app"] = None
    cluster_lease: Annotated[
        Term, "Term of the singleton's lease; must outlast a hub's failover"
    ] = 15

    services: Annotated[dict[ServiceName, Service], TABLES, "Task services, by name"] = field(
        default_factory=dict
    )
    conf: Annotated[dict[str, Any], "The app's own keys: `rollcluster.conf`"] = field(
        default_factory=dict
    )

    @property
    def logs_access(self) -> bool:
        return self.access_log or bool(self.access_logfile)

    def fixed(self) -> FixedSettings:
        names = FixedSettings.__struct_fields__
        return FixedSettings(**{name: getattr(self, name) for name in names})
