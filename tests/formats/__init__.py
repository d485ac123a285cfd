"""The shape of each format that two versions of rollcluster may have to share.

Each release has a record of them here. `python -m tests.formats 0.3.0` writes that of 0.3.0.
"""

import dataclasses
import struct
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import msgspec
from msgspec import inspect as types


class Format(NamedTuple):
    version: str  # as MODULE:NAME
    parts: tuple[str, ...]  # MODULE:NAME, or a MODULE for all its structs
    may_grow: bool = False  # by fields with defaults, which are found by their names


FORMATS = {
    "messages between processes": Format(
        "wire:VERSION",
        (
            *("wire.messages", "wire.template", "wire.tasks", "wire.fleet", "wire.cache"),
            *("wire.channel", "common.activity", "master.processes.adoption"),
            "master.restart.state:Conversations",
        ),
    ),
    "the cache's protocol": Format("wire.cache:PROTOCOL", ("wire.cache", "cache.memory")),
    "the cache's layout": Format(
        "cache.server.server:LAYOUT", ("cache.server.server:CacheHandover", "cache.memory")
    ),
    "the cache file": Format("cache.server.log:FORMAT_VERSION", ("cache.server.log",), True),
    "a fleet's log": Format(
        "wire.fleet_log:FORMAT_VERSION",
        ("wire.fleet_log", "wire.hosts:LeaseClaim", "wire.hosts:LastRollout"),
        True,
    ),
    "messages between hosts": Format("fleet.bus:VERSION", ("fleet.bus", "wire.hosts"), True),
    "what a restart hands over": Format(
        "master.restart.state:FORMAT",
        ("master.restart.state:RestartState", "master.restart.state:Verdict"),
        True,
    ),
    "the log index": Format("logs.index:FORMAT_VERSION", ("logs.index:_SCHEMA",)),
}
OPTIONAL = ", optional"


def describe():
    """Each format's version, and a line for each field. What is missing is left out."""
    described = {}
    for name, each in FORMATS.items():
        shape = {}
        for part in each.parts:
            for label, value in values_of(part).items():
                if isinstance(value, type):
                    with suppress(TypeError):  # one that cannot be decoded is never sent
                        _name(types.type_info(value), shape)
                else:
                    shape[label] = value.format if isinstance(value, struct.Struct) else value
        for version in values_of(each.version).values():
            described[name] = {"version": version, "shape": dict(sorted(shape.items()))}
    return described


def breaks(before, now, may_grow):
    """The lines that a reader of the one shape would get wrong in the other."""

    def is_harmless(key):
        is_new_type = key.partition(".")[0] not in before
        return may_grow and key not in before and (is_new_type or now[key].endswith(OPTIONAL))

    keys = sorted(before.keys() | now.keys())
    return [
        f"{key}: {before.get(key)} -> {now.get(key)}"
        for key in keys
        if before.get(key) != now.get(key) and not is_harmless(key)
    ]


def values_of(part):
    path, _, name = f"rollcluster.{part}".partition(":")
    if not find_spec(path):
        return {}
    found = vars(import_module(path))
    if name:
        return {part: found[name]} if name in found else {}
    return {
        f"{part}:{name}": value
        for name, value in found.items()
        if isinstance(value, struct.Struct)
        or (path.endswith(".memory") and name.isupper() and isinstance(value, int))
        or (isinstance(value, type(msgspec.Struct)) and value.__module__ == path)
    }


def _name(info, shape):
    """A type's name. The fields of each class that it holds are added to `shape`."""
    match info:
        case types.Metadata():
            return _name(info.type, shape)
        case types.UnionType():
            return " | ".join(sorted(_name(each, shape) for each in info.types))
        case types.LiteralType():
            return " | ".join(sorted(map(repr, info.values)))
        case types.EnumType():
            return " | ".join(sorted(repr(each.value) for each in info.cls))
        case types.StructType() | types.NamedTupleType() | types.DataclassType():
            _add_fields(info, shape)
            return info.cls.__name__
    held = [getattr(info, field) for field in info.__struct_fields__]
    held = [each for value in held for each in (value if isinstance(value, tuple) else [value])]
    inner = ", ".join(_name(each, shape) for each in held if isinstance(each, types.Type))
    name = type(info).__name__.removesuffix("Type").lower()
    return f"{name}[{inner}]" if inner else name


def _add_fields(info, shape):
    name = info.cls.__name__
    if name in shape:
        return
    is_array = getattr(info, "array_like", not dataclasses.is_dataclass(info.cls))
    tag = getattr(info, "tag", None)
    shape[name] = ("array" if is_array else "map") + (f" tagged {tag}" if tag is not None else "")
    for place, field in enumerate(info.fields):
        text = f"{place}: " * is_array + _name(field.type, shape)
        shape[f"{name}.{field.encode_name}"] = text + OPTIONAL * (not field.required)
