"""Reads settings from environment variables: ours, and those of hosting platforms."""

import re
from collections.abc import Mapping

from rollcluster.config.fields import Layer, fields, suggest
from rollcluster.config.options import check

PREFIX = "ROLLCLUSTER_"

# Kubernetes describes each Service to every pod, in variables that begin with the Service's name.
_SERVICE_LINK = re.compile(
    r"\w+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)\w*)=.*"
    r"|\w+_PORT=(tcp|udp|sctp)://.*"
)
_CONVENTIONS = {"WEB_CONCURRENCY": "workers", "FORWARDED_ALLOW_IPS": "forwarded_allow_ips"}


def ours(environ: Mapping[str, str]) -> Layer:
    layer: Layer = {}
    for variable, value in prefixed(environ, PREFIX).items():
        name = variable.removeprefix(PREFIX).lower()
        # Other programs may use the prefix too, so only a near miss is an error.
        if suggest(name, fields(), cutoff=0.85):
            layer |= check({name: value}, f"from {variable}")
    return layer


def conventions(environ: Mapping[str, str]) -> Layer:
    """The defaults that hosting platforms, gunicorn and uvicorn agree on."""
    layer: Layer = {}
    for variable, name in _CONVENTIONS.items():
        layer |= check({name: environ.get(variable) or None}, f"from {variable}")
    if "SENDFILE" in environ:  # as gunicorn reads it
        layer["sendfile"] = environ["SENDFILE"].lower() in ("y", "1", "yes", "true")
    return layer


def prefixed(environ: Mapping[str, str], prefix: str) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if name.startswith(prefix) and value and not _SERVICE_LINK.fullmatch(f"{name}={value}")
    }
