"""Reads uvicorn's line and variables, and sets up its loggers, with uvicorn's own code."""

import copy
import ipaddress
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import click
import uvicorn
from click.core import ParameterSource
from uvicorn.config import LOGGING_CONFIG
from uvicorn.logging import AccessFormatter

from rollcluster.config.options import UVICORNS_VARIABLES, Option, Reading, read_options
from rollcluster.errors import ConfigError
from rollcluster.peers.active import LOGGING_KEYWORDS

_NOT_FOR_A_WORKER = {  # under gunicorn, these do nothing
    *("host", "port", "uds", "fd", "workers", "timeout_notify"),
    *("reload", "reload_dirs", "reload_includes", "reload_excludes", "reload_delay"),
}


class _Draft:
    """A copy of a log record, which need not be copied again."""

    getMessage = logging.LogRecord.getMessage

    def __init__(self, record: logging.LogRecord) -> None:
        self.__dict__ = vars(record).copy()

    def __copy__(self) -> "_Draft":
        return self


class QuickAccessFormatter(AccessFormatter):
    """uvicorn's own copies each record twice, by pickle's rules: a tenth of a small request."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return super().formatMessage(cast(logging.LogRecord, _Draft(record)))


def set_up_logging(keywords: Mapping[str, Any]) -> None:
    """As uvicorn does for those keywords of its Config."""
    default = copy.deepcopy(LOGGING_CONFIG)
    default["formatters"]["access"]["()"] = QuickAccessFormatter
    given = {name: keywords[name] for name in keywords.keys() & LOGGING_KEYWORDS}
    uvicorn.Config("", workers=1, **{"log_config": default, **given})


def flags() -> dict[str, bool]:
    """Each flag, and whether it takes a value."""
    return {
        flag: not option.is_flag
        for option in uvicorn.main.params
        if isinstance(option, click.Option)
        for flag in (*option.opts, *option.secondary_opts)
    }


def print_own(flag: str) -> None:
    uvicorn.main([flag], prog_name="rollcluster uvicorn")


def read_line(words: Sequence[str], variables: Mapping[str, str]) -> tuple[Reading, Reading]:
    """What these variables give, and what the flags give. Others are hidden from the parser."""
    others = [name for name in os.environ if name.startswith("UVICORN_") and name not in variables]
    hidden = {name: os.environ.pop(name) for name in others}
    try:
        line = uvicorn.main.make_context("uvicorn", list(words), default_map={"app": ""})
    except click.ClickException as error:
        problem = error.format_message().removesuffix(".")
        raise ConfigError(f"{problem}; see `rollcluster uvicorn --help`") from None
    finally:
        os.environ.update(hidden)

    def read(origin: ParameterSource, source: str) -> Reading:
        given = {k: v for k, v in line.params.items() if line.get_parameter_source(k) is origin}
        return _read_keywords(given, source)

    from_variables = read(ParameterSource.ENVIRONMENT, UVICORNS_VARIABLES)
    return from_variables, read(ParameterSource.COMMANDLINE, "from a flag")


def read_worker_class(keywords: Mapping[str, Any]) -> Reading:
    """Its CONFIG_KWARGS."""
    source = "from the worker class"
    keywords = {name: value for name, value in keywords.items() if name not in _NOT_FOR_A_WORKER}
    if unknown := sorted(keywords.keys() - {option.name for option in uvicorn.main.params}):
        raise ConfigError(f"{unknown[0]} ({source}) is not supported: only uvicorn's flags are")
    settings = {name: value for name, value in keywords.items() if name not in LOGGING_KEYWORDS}
    reading = _read_keywords(settings, source)
    reading.uvicorn = dict(keywords)
    return reading


def _read_keywords(keywords: Mapping[str, Any], source: str) -> Reading:
    """Those of uvicorn's Config, which the reading also keeps as they are."""
    notes: list[str] = []
    reading = read_options(_options(keywords, notes), source)
    if "app" in keywords:
        reading.run["app"] = keywords["app"]
    reading.uvicorn = dict(keywords)
    reading.notes += notes
    return reading


def _options(keywords: Mapping[str, Any], notes: list[str]) -> Iterator[Option]:
    for option in uvicorn.main.params:
        name = option.name or ""
        if name not in keywords or name == "app":
            continue
        value = keywords[name]
        if name == "headers":
            value = [each if isinstance(each, str) else ":".join(each) for each in value]
        elif name == "forwarded_allow_ips" and value is not None:
            value = _addresses(value.split(",") if isinstance(value, str) else value, notes)
        elif name == "ssl_cert_reqs":
            value = int(value)
        elif name in ("ws_ping_interval", "ws_ping_timeout"):
            value = value or 0
        yield Option(option.opts[0], value, option.opts[0], is_default=value == option.default)


def _addresses(hosts: Sequence[str], notes: list[str]) -> list[str]:
    """uvicorn takes any text, such as a host's name, which then matches no client."""
    addresses = []
    for host in filter(None, map(str.strip, hosts)):
        try:
            if host not in ("*", "unix"):
                ipaddress.ip_network(host)
            addresses.append(host)
        except ValueError:
            notes.append(f"{host!r} in --forwarded-allow-ips is no address, so it trusts nobody")
    return addresses
