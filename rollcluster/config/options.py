"""Turns options, ours and the peers', into settings: from flags, variables or gunicorn's file."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollcluster.config.fields import Field, Layer, check, fields
from rollcluster.errors import ConfigError
from rollcluster.peers.options import RULES, Ignored, Outcome, Refused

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
    source: str = ""


@functools.cache
def fields_by_flag() -> dict[str, Field]:
    settings = [each for each in fields().values() if not each.is_table]
    return {flag: each for each in settings for flag in (each.flag, *each.aliases)}


def read_options(options: Iterable[Option], source: str) -> Reading:
    """Raises ConfigError, naming all that is refused."""
    reading, refusals = Reading(source=source), []
    ours: Layer = {}
    translated: Layer = {}
    for option in options:
        if option.flag in RUN_SWITCHES:
            reading.run[option.flag] = option.value
            continue
        match _outcome(option):
            case None:
                _add(ours, fields_by_flag()[option.flag], option.value)
            case Ignored(reason):
                reading.notes.append(f"{option.written} ({source}) has no effect here: {reason}")
            case Refused(remedy):
                refusals.append(f"{option.written} ({source}) is not supported: {remedy}")
            case dict(settings):
                translated = settings | translated
    if refusals:
        raise ConfigError("\n  ".join(refusals))
    if "bind" in translated:  # as in uvicorn, a socket wins over a host and a port
        ours = {name: value for name, value in ours.items() if name not in ("host", "port")}
    reading.settings = check(translated | ours, source)
    return reading


def _outcome(option: Option) -> Outcome | None:
    """None for a setting of ours."""
    if option.flag in fields_by_flag() and option.flag not in RULES:
        return None
    if option.is_default:
        return {}
    rule = RULES.get(option.flag, Refused("it is newer than this rollcluster; remove it"))
    return rule(option.value) if callable(rule) else rule


def _add(layer: Layer, setting: Field, value: Any) -> None:
    if setting.is_list:
        layer.setdefault(setting.name, []).extend([value] if isinstance(value, str) else value)
    elif setting.name == "preload" and isinstance(value, bool):
        layer[setting.name] = "always" if value else "never"
    else:
        layer[setting.name] = value
