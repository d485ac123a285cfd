"""Converts one setting's value by its definition, and says what is wrong in a user's terms."""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import msgspec

from rollcluster.errors import ConfigError
from rollcluster.settings import SECTIONS, FixedSettings, Service, Settings, Size

Layer = dict[str, Any]  # the settings that one source gives

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)
_UNITS = {"": 1, "k": 1024, "m": 1024**2, "g": 1024**3, "t": 1024**4}
SECRETS = ("token", "secret", "raw_env", "keyfile_password")
_WITH_COMMAS = ("raw_env", "header", "secure_scheme_headers")  # lists whose items may hold them
_SWITCH = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "off", "0"], False),
}
_SYNONYMS = {"trace": "debug", "warn": "warning", "asgi3": "asgi"}
_CERT_REQS = {"0": "none", "1": "optional", "2": "required"}


class Field(NamedTuple):
    name: str
    type: Any
    default: Any
    section: str
    description: str
    aliases: tuple[str, ...]
    fixed: bool

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_table(self) -> bool:
        return get_origin(self.type) is dict

    @property
    def is_list(self) -> bool:
        return get_origin(self.type) is tuple

    @property
    def takes(self) -> str:
        if get_origin(self.type) is Literal:
            return "one of " + ", ".join(get_args(self.type))
        if self.is_table:
            return "a table"
        plain = "true or false" if self.type is bool else "text"
        return next((extra["takes"] for extra in _extras(self.type) if "takes" in extra), plain)

    @property
    def shown_default(self) -> str:
        if self.is_list:
            return ",".join(self.default)
        if self.type == Size and self.default:
            unit = "g" if self.default % _UNITS["g"] == 0 else "m"
            return f"{self.default // _UNITS[unit]}{unit.upper()}B"
        return "" if self.default is None else str(self.default).lower()

    def convert(self, value: object, source: str) -> Any:
        try:
            return msgspec.convert(self._tidy(value), self.type, strict=False)
        except (msgspec.ValidationError, ValueError, OverflowError) as error:
            shown = "" if self.name in SECRETS or self.is_table else f" cannot be {value!r}"
            detail = f" ({error})" if self.is_table else ""
            if (self.name, value) == ("engine", "granian"):
                detail = "; granian is gone, and --stream-uploads now does what it was for"
            raise ConfigError(
                f"{self.name}{shown} ({source}): it takes {self.takes}{detail}"
            ) from None

    def _tidy(self, value: object) -> object:
        """Accept the spellings that flags, variables and people use."""
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if self.is_list and isinstance(value, str | list | tuple):
            given = [value] if isinstance(value, str) else value
            if self.name in _WITH_COMMAS:
                return given
            return [part.strip() for item in given for part in str(item).split(",") if part.strip()]
        if self.name == "services" and isinstance(value, dict):
            _refuse_unknown_keys(value)
        if self.name in ("user", "group") and type(value) is int:
            return str(value)
        if self.name == "proxy_protocol" and str(value).lower() in (*_SWITCH, "none"):
            return "auto" if _SWITCH.get(str(value).lower()) else "off"
        if self.name == "cert_reqs" and str(value) in _CERT_REQS:
            return _CERT_REQS[str(value)]
        if not isinstance(value, str) or self.name in ("keyfile_password", "access_log_format"):
            return value
        text = value.strip()
        if self.type == Size:
            return parse_size(text)
        if self.type is bool:
            return _SWITCH.get(text.lower(), text)
        if get_origin(self.type) is Literal:
            return _SYNONYMS.get(text.lower(), text.lower())
        return text


@functools.cache
def fields(definition: type[msgspec.Struct] = Settings) -> dict[str, Field]:
    found, section = {}, ""
    for info in msgspec.structs.fields(definition):
        kind, *notes = get_args(info.type)
        limits = [note for note in notes if isinstance(note, msgspec.Meta)]
        texts = [note for note in notes if isinstance(note, str)]
        if texts[0] in SECTIONS:
            section = texts.pop(0)
        description, *aliases = texts
        found[info.name] = Field(
            name=info.name,
            type=Annotated[kind, *limits] if limits else kind,
            default=None if info.default is msgspec.NODEFAULT else info.default,
            section=section,
            description=description,
            aliases=tuple(aliases),
            fixed=info.name in FixedSettings.__struct_fields__,
        )
    return found


def suggest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib  # only a mistake needs it, so no process keeps it in memory

    close = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=cutoff)
    return f"did you mean {close[0]!r}?" if close else None


def parse_size(text: str) -> int:
    """Bytes in a size like `1.5GB`. Units are powers of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size; write one like 512MB")
    return int(float(match[1]) * _UNITS[(match[2] or "").lower()])


def _refuse_unknown_keys(services: dict[str, object]) -> None:
    known = Service.__struct_fields__
    for name, service in services.items():
        for key in service if isinstance(service, dict) else ():
            if key not in known:
                remedy = suggest(str(key), known) or f"use {', '.join(known)}"
                raise ConfigError(f"service {name!r} has an unknown setting {key!r}: {remedy}")


def _extras(annotation: Any) -> Iterator[dict[str, Any]]:
    for part in get_args(annotation):
        if isinstance(part, msgspec.Meta):
            yield part.extra or {}
        else:
            yield from _extras(part)
