"""Merges the sources of settings: keywords or flags, then variables, then the file."""

import ipaddress
from collections.abc import Mapping
from typing import Any

from rollcluster.config.fields import field_named, fields, suggest
from rollcluster.config.files import Files
from rollcluster.errors import ConfigError
from rollcluster.settings import Settings

PREFIX = "ROLLCLUSTER_"
PROFILES = ("development", "production")
NO_SECRET = (
    "a fleet needs a secret; set ROLLCLUSTER_SECRET, the same on every host and hub, "
    "to the output of `openssl rand -hex 32`"
)
Layer = dict[str, Any]


def check(values: Mapping[str, object], source: str) -> Layer:
    """Convert one source's values. `None` stands for "not given"."""
    layer = {}
    for name, value in values.items():
        field = field_named(name, source)
        if field.name in layer:
            raise ConfigError(f"{field.name} is given twice ({source}); remove one")
        if field.is_table and isinstance(value, dict):
            layer[field.name] = value  # converted once its layers are merged
        elif value is not None:
            layer[field.name] = field.convert(value, source)
    if "bind" in layer and layer.keys() & {"host", "port"}:
        raise ConfigError(f"both bind and host or port are given ({source}); use one of them")
    return layer


def load(given: Layer, environ: Mapping[str, str], files: Files) -> tuple[Settings, dict[str, str]]:
    """Return the settings, and the variables that the environment file adds to `environ`."""
    settings = _merge(given, environ, files)
    if not settings.env_file:
        return settings, {}
    variables = files.variables(settings.env_file)
    added = {name: value for name, value in variables.items() if name not in environ}
    return _merge(given, {**added, **environ}, files), added


def _merge(given: Layer, environ: Mapping[str, str], files: Files) -> Settings:
    variables = _from_variables(environ)
    above_file = variables | given
    path = above_file.get("config", "rollcluster.toml")
    document = files.toml(path, required="config" in above_file)
    tables = {name: _table(document.pop(name, {}), f"[{name}] in {path}") for name in PROFILES}
    common = _table(document, f"in {path}")
    profile = (common | above_file).get("profile", PROFILES[0])

    merged: Layer = {}
    for layer in _conventions(environ), common, tables[profile], variables, given:
        if "bind" in layer:
            merged.pop("host", None)
            merged.pop("port", None)
        merged = _overlay(merged, layer)
    if merged.keys() & {"host", "port"}:
        host = merged.pop("host", "127.0.0.1").strip("[]")
        merged["bind"] = (f"{f'[{host}]' if ':' in host else host}:{merged.pop('port', 8000)}",)
    for name in merged.keys() & {"services", "conf"}:
        merged[name] = fields()[name].convert(merged[name], f"in {path} or a keyword")
    return _checked(Settings(**merged))


def _table(values: object, source: str) -> Layer:
    if not isinstance(values, dict):
        raise ConfigError(f"{source} must be a table of settings")
    layer = check(values, source)
    for name in layer.keys() & {"chdir", "config"}:
        raise ConfigError(f"{name} ({source}) decides which file is read; give it as a flag")
    return layer


def _overlay(under: Layer, over: Layer) -> Layer:
    merged = under | over
    for key in under.keys() & over.keys():
        if isinstance(under[key], dict) and isinstance(over[key], dict):
            merged[key] = _overlay(under[key], over[key])
    return merged


def _from_variables(environ: Mapping[str, str]) -> Layer:
    layer: Layer = {}
    for variable, value in environ.items():
        name = variable.removeprefix(PREFIX).lower()
        # Other programs use the prefix too (Kubernetes does), so only a near miss is an error.
        if variable.startswith(PREFIX) and value and suggest(name, fields(), cutoff=0.85):
            layer |= check({name: value}, f"from {variable}")
    return layer


def _conventions(environ: Mapping[str, str]) -> Layer:
    """The defaults that hosting platforms, gunicorn and uvicorn agree on."""
    layer: Layer = {}
    if port := environ.get("PORT"):
        layer |= check({"host": "0.0.0.0", "port": port}, "from PORT")
    for variable, name in (
        ("WEB_CONCURRENCY", "workers"),
        ("FORWARDED_ALLOW_IPS", "forwarded_allow_ips"),
    ):
        layer |= check({name: environ.get(variable) or None}, f"from {variable}")
    return layer


def _checked(settings: Settings) -> Settings:
    if not settings.bind:
        raise ConfigError("bind is empty; give an address such as 127.0.0.1:8000")
    if settings.cluster and not settings.secret:
        raise ConfigError(NO_SECRET)
    if settings.keyfile and not settings.certfile:
        raise ConfigError("keyfile is set but certfile is not; give both")
    if settings.control_group and not settings.control_socket:
        raise ConfigError("control_group needs control_socket, in a place that the group can reach")
    for proxy in set(settings.forwarded_allow_ips) - {"*", "unix"}:
        try:
            ipaddress.ip_network(proxy)
        except ValueError as error:
            raise ConfigError(
                f"forwarded_allow_ips: {error}; give addresses, networks, `unix` or `*`"
            ) from None
    return settings
