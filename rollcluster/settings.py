"""The one definition of the settings. Keywords, flags, variables and docs all derive from it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

MB = 1024 * 1024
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
Level = Literal["debug", "info", "warning", "error", "critical"]


def about(description: str, *aliases: str, fixed: bool = False) -> Meta:
    """Describe a setting. `aliases` are further flags; a `fixed` one needs a restart to change."""
    return Meta(description=description, extra={"aliases": aliases, "fixed": fixed})


class Service(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    module: Annotated[str, about("The module whose `@rollcluster.task` functions it runs")]
    workers: Annotated[Count | None, about("Its workers; one per usable CPU if unset")] = None
    autostart: Annotated[bool, about("Start with the cluster, not by `service start`")] = True
    encoder: Annotated[str | None, about("MODULE:FUNCTION from a value to bytes; else JSON")] = None
    decoder: Annotated[str | None, about("MODULE:FUNCTION from bytes to a value")] = None
    performance: Annotated[
        tuple[Annotated[float, Meta(gt=0, le=1e6)], ...], about("Starting index of each worker")
    ] = ()
    enforce_performance: Annotated[bool, about("Hold those indices fixed")] = False


class Settings(Struct, frozen=True, kw_only=True):
    # Listening
    bind: Annotated[
        tuple[str, ...],
        about("HOST:PORT, [IPV6]:PORT or unix:PATH; may be repeated", "-b", fixed=True),
    ] = ("127.0.0.1:8000",)
    host: Annotated[str | None, about("Host to bind, in place of `bind`")] = None
    port: Annotated[Port | None, about("Port to bind, in place of `bind`")] = None
    backlog: Annotated[Number, about("Connections that may wait to be accepted", fixed=True)] = 2048
    socket_mode: Annotated[Mode, about("Permissions of unix sockets", fixed=True)] = "660"
    socket_group: Annotated[str | None, about("Group of unix sockets", fixed=True)] = None
    certfile: Annotated[str | None, about("TLS certificate chain", "--ssl-certfile")] = None
    keyfile: Annotated[str | None, about("TLS private key", "--ssl-keyfile")] = None
    root_path: Annotated[UrlPath, about("URL prefix that a proxy has stripped")] = ""
    forwarded_allow_ips: Annotated[
        tuple[str, ...],
        about("Proxies whose X-Forwarded-* headers count: addresses, networks, `unix` or `*`"),
    ] = ("127.0.0.1", "::1", "unix")

    # Workers
    workers: Annotated[Count | None, about("Web workers; one per usable CPU if unset", "-w")] = None
    threads: Annotated[Count, about("Request threads in each WSGI worker")] = 1
    interface: Annotated[Literal["auto", "asgi", "wsgi"], about("The app's protocol")] = "auto"
    engine: Annotated[
        Literal["auto", "uvicorn", "gunicorn", "granian"],
        about("HTTP server to embed; `auto` is uvicorn for ASGI and gunicorn for WSGI"),
    ] = "auto"
    lifespan: Annotated[Literal["auto", "on", "off"], about("ASGI lifespan events")] = "auto"
    preload: Annotated[
        Literal["auto", "always", "never"],
        about("Import once and fork the workers; `auto` does so if the import is safe to fork"),
    ] = "auto"
    timeout: Annotated[
        Seconds, about("Replace a worker that makes no progress for this long; 0 never does", "-t")
    ] = 30
    graceful_timeout: Annotated[
        Seconds,
        about("Time for running requests in a drain or a stop", "--timeout-graceful-shutdown"),
    ] = 30
    keep_alive: Annotated[
        Deadline, about("Close a connection that is idle for this long", "--timeout-keep-alive")
    ] = 75
    max_requests: Annotated[
        Number, about("Recycle a worker after this many requests; 0 is off", "--limit-max-requests")
    ] = 0
    max_memory: Annotated[Size, about("Recycle a worker above this private memory; 0 is off")] = 0
    max_age: Annotated[Seconds, about("Recycle a worker at this age; 0 is off")] = 0

    # Rollouts
    ready_timeout: Annotated[Deadline, about("Time for an import, and for a worker's startup")] = 60
    release_timeout: Annotated[Deadline, about("Time for the `before_release` hooks")] = 600
    health_path: Annotated[UrlPath, about("A new worker must answer GET of this with 2xx")] = ""
    health_host: Annotated[str, about("Host header of the health check")] = "localhost"
    pause: Annotated[Seconds, about("Wait between the slots of a rollout")] = 0
    canary: Annotated[Seconds, about("Watch the first new worker's 5xx rate for this long")] = 0
    reload: Annotated[bool, about("Roll when source files change", fixed=True)] = False

    # Environment
    config: Annotated[str | None, about("Settings file; `rollcluster.toml` if it exists", "-c")] = (
        None
    )
    profile: Annotated[
        Literal["development", "production"], about("The settings file's table to apply")
    ] = "development"
    env_file: Annotated[str | None, about("File of environment variables for the app")] = None
    chdir: Annotated[str | None, about("The app's directory; may be a symlink", fixed=True)] = None
    user: Annotated[str | None, about("Run as this user once bound", "-u", fixed=True)] = None
    group: Annotated[str | None, about("Run as this group once bound", "-g", fixed=True)] = None
    pid: Annotated[str | None, about("File for the master's pid", "-p", fixed=True)] = None

    # Control
    name: Annotated[
        Name | None, about("The cluster's name; the directory's if unset", "-n", fixed=True)
    ] = None
    control_path: Annotated[
        Route,
        about("Where the app's port serves reloads; `off` removes the routes"),
    ] = "/reload"
    control_socket: Annotated[str | None, about("A further control socket", fixed=True)] = None
    control_group: Annotated[str | None, about("Group that may use it", fixed=True)] = None
    admin: Annotated[
        str | None, about("HOST:PORT for the dashboard, metrics and control API", fixed=True)
    ] = None
    token: Annotated[Token | None, about("Bearer token for control; generated if unset")] = None

    # Logs
    log_level: Annotated[Level, about("Least level to log")] = "info"
    log_format: Annotated[Literal["text", "json"], about("Form of log lines", fixed=True)] = "text"
    log_file: Annotated[
        str | None, about("Log here, not to standard error", "--error-logfile", fixed=True)
    ] = None
    access_log: Annotated[bool, about("Log every request")] = False
    access_logfile: Annotated[
        str | None, about("Log every request to this file; `-` is standard output", fixed=True)
    ] = None
    log_index: Annotated[str | None, about("SQLite file for `rollcluster logs`", fixed=True)] = None
    log_index_level: Annotated[Level, about("Least level to index", fixed=True)] = "warning"

    # Cache
    cache_max_size: Annotated[Size, about("Total size of the cache")] = 512 * MB
    cache_timeout: Annotated[Deadline, about("Longest wait of a cache call for the master")] = 5

    # Many hosts
    cluster: Annotated[
        tuple[str, ...], about("NATS address, to span hosts; may be repeated", fixed=True)
    ] = ()
    secret: Annotated[
        Secret | None, about("The fleet's secret; best given as a variable", fixed=True)
    ] = None
    fleet: Annotated[Name, about("Apps of one fleet can find and call each other", fixed=True)] = (
        "default"
    )
    node: Annotated[Name | None, about("This host's name; the hostname if unset", fixed=True)] = (
        None
    )
    weight: Annotated[Weight, about("This host's share of the hash ring")] = 1
    advertise: Annotated[str | None, about("Host name by which others reach this app")] = None
    cluster_lease: Annotated[
        Term, about("Term of the singleton's lease; must outlast a hub's failover")
    ] = 15
    cluster_credentials: Annotated[str | None, about("NATS `.creds` file", fixed=True)] = None
    cluster_ca: Annotated[str | None, about("Authority of NATS's certificate", fixed=True)] = None
    cluster_certfile: Annotated[
        str | None, about("Client certificate and key for NATS, in one file", fixed=True)
    ] = None

    # Tables, which have no flag or variable
    services: Annotated[dict[ServiceName, Service], about("Task services, by name")] = field(
        default_factory=dict
    )
    conf: Annotated[dict[str, Any], about("The app's own keys: `rollcluster.conf`")] = field(
        default_factory=dict
    )
