"""Parts a command line into our own flags, and the words that are for each peer's parser."""

import functools
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import NamedTuple, get_args

from rollcluster.config.fields import fields, suggest
from rollcluster.config.options import RUN_SWITCHES, Option, Reading, fields_by_flag, read_options
from rollcluster.errors import ConfigError

PEERS = ("gunicorn", "uvicorn")
ALIASES = {"-D": "--daemon", "-R": "--enable-stdio-inheritance", "-n": "--name"}
_SOURCE = "from a flag"
# These may stand alone, so the next word is their value only if it is one of these.
_OPTIONAL_VALUES = {
    "--preload": get_args(fields()["preload"].type),
    "--proxy-protocol": ("off", "v1", "v2", "auto", "true", "false", "none", "1", "0"),
    "--ws-per-message-deflate": ("true", "false", "yes", "no", "on", "off", "1", "0"),
}


class Flags(NamedTuple):
    ours: Reading
    theirs: dict[str, list[str]]  # by peer


def read_flags(words: Sequence[str], command: str = "run") -> Flags:
    """Not by argparse, which would take the app in `--preload app:app` for the flag's value."""
    remaining, options, apps = list(words), [], []
    theirs: dict[str, list[str]] = {} if command == "run" else {command: []}
    while remaining:
        word = remaining.pop(0)
        flag, value = _split(word)
        if _is_ours(flag, command):
            options.append(_own_option(word, remaining))
        elif command != "run":
            theirs[command].append(word)
        elif word == "--":
            apps += remaining
            break
        elif not word.startswith("-"):
            apps.append(word)
        else:
            peer = _owner(flag)
            if value is None and _flags_of(peer)[flag]:
                value = _take_value(flag, remaining)
            theirs.setdefault(peer, []).append(flag if value is None else f"{flag}={value}")
    if len(apps) > 1:
        raise ConfigError(f"unknown argument {apps[1]!r} ({_SOURCE}): the app is {apps[0]!r}")
    ours = read_options(options, _SOURCE)
    ours.run.update(("app", app) for app in apps)
    return Flags(ours, theirs)


def only_ours(peer: str) -> list[str]:
    flags = [each.flag for each in fields().values() if not each.is_table]
    return [flag for flag in flags if flag not in _flags_of(peer)]


def _is_ours(flag: str, command: str) -> bool:
    """On a peer's line, that is only the flags that it lacks, and the settings file."""
    if flag not in _own_flags():
        return False
    return command == "run" or flag not in _flags_of(command) or flag in ("-c", "--config")


def _own_option(word: str, remaining: list[str]) -> Option:
    """Takes the value from `remaining`, if it is not in the word."""
    written, value = _split(word)
    flag = ALIASES.get(written, written)
    is_setting = flag in fields_by_flag()
    if value is None and (_own_flags()[flag] or flag in _OPTIONAL_VALUES):
        value = _take_value(flag, remaining)
    if value is not None and not is_setting:
        raise ConfigError(f"{written} ({_SOURCE}) takes no value; remove {value!r}")
    if not is_setting and flag.startswith("--no-"):
        return Option(flag.replace("--no-", "--", 1), False, written)
    return Option(flag, True if value is None else value, written)


def _take_value(flag: str, remaining: list[str]) -> str | None:
    if flag in _OPTIONAL_VALUES:
        is_given = remaining and remaining[0].lower() in _OPTIONAL_VALUES[flag]
        return remaining.pop(0) if is_given else None
    if not remaining or remaining[0].startswith("--") or remaining[0] in _own_flags():
        raise ConfigError(f"{flag} ({_SOURCE}) needs a value; see `rollcluster run --help`")
    return remaining.pop(0)


def _split(word: str) -> tuple[str, str | None]:
    """The flag and the value in `--flag=value` or `-w4`."""
    if word.startswith("--"):
        flag, equals, value = word.partition("=")
        return flag, value if equals else None
    return word[:2], word[2:].removeprefix("=") or None


@functools.cache
def _own_flags() -> Mapping[str, bool]:
    """Each flag, and whether it takes a value."""
    settings = {flag: each.type is not bool for flag, each in fields_by_flag().items()}
    turned_off = ["--no" + flag[1:] for flag, takes_value in settings.items() if not takes_value]
    return dict.fromkeys([*RUN_SWITCHES, *ALIASES, *turned_off], False) | settings


@functools.cache
def _flags_of(peer: str) -> Mapping[str, bool]:
    return dict(import_module(f"rollcluster.peers.{peer}").flags())


def _owner(flag: str) -> str:
    for peer in PEERS:
        if flag in _flags_of(peer):
            return peer
    known = sorted({*_own_flags(), *(each for peer in PEERS for each in _flags_of(peer))})
    if longer := [each for each in known if each.startswith(flag) and len(flag) > 4]:
        remedy: str | None = "write it in full, as " + " or ".join(longer)
    else:
        remedy = suggest(flag.replace("_", "-"), known, cutoff=0.85)
    remedy = remedy or "see `rollcluster run --help`"
    raise ConfigError(f"unknown argument {flag!r} ({_SOURCE}): {remedy}")
