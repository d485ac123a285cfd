"""Checks users' ids, values and lifetimes, and converts them to and from the wire's forms."""

import logging
import pickle
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from uuid import UUID

from rollcluster.errors import CacheValueError
from rollcluster.wire.cache import MAX_ID_SIZE, MAX_VALUE_SIZE, Key, Value

log = logging.getLogger("rollcluster")

Id = str | int | UUID
Lifetime = float | timedelta | None
MISSING: Any = object()

_INT_LIMIT = 2**63
_MAX_TTL = 1e10
_NAMES_A_CLASS = pickle.STACK_GLOBAL[0]
_reported: set[str] = set()


def to_key(id: Id) -> Key:
    if isinstance(id, str):
        if len(id) > MAX_ID_SIZE:
            raise CacheValueError(f"an id has {len(id)} characters; hash ids over {MAX_ID_SIZE}")
        if not id.isascii() and not _is_unicode(id):
            raise CacheValueError(f"the id {id!r} is not valid Unicode; decode its bytes properly")
        return id if type(id) is str else str.__str__(id)
    if isinstance(id, int) and not isinstance(id, bool):
        if not -_INT_LIMIT <= id < _INT_LIMIT:
            raise CacheValueError("an integer id must fit in 64 bits; pass str(id)")
        return int(id)
    if isinstance(id, UUID):
        return id.bytes
    raise CacheValueError(f"an id must be a str, an int or a UUID, not {type(id).__name__}")


def is_valid_key(key: Key) -> bool:
    """Whether an entry could have it."""
    if type(key) is str:
        return len(key) <= MAX_ID_SIZE and (key.isascii() or _is_unicode(key))
    return not isinstance(key, int) or -_INT_LIMIT <= key < _INT_LIMIT


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def to_id(key: Key) -> Id:
    return UUID(bytes=key) if isinstance(key, bytes) else key


def to_value(data: Any) -> Value:
    """Plain strings and integers travel as they are: reads are faster and the master can add."""
    kind = type(data)
    if kind is int and -_INT_LIMIT <= data < _INT_LIMIT:
        return int(data)
    value: str | bytes = data if kind is str and data.isascii() else _pickled(data)
    if len(value) > MAX_VALUE_SIZE:
        raise CacheValueError(
            f"a value of {len(value)} bytes is over the limit of {MAX_VALUE_SIZE}; split it"
        )
    return value


def _pickled(data: Any) -> bytes:
    try:
        return _dump(data)
    except Exception as error:
        if _succeeds(_dump, data):
            raise
        raise CacheValueError(
            f"this {type(data).__name__} cannot be pickled and loaded ({error}); save plain data"
        ) from error


def _dump(data: Any) -> bytes:
    value = pickle.dumps(data, 5)
    # Some classes dump but do not load. Find that out here, not in every reader.
    if _NAMES_A_CLASS in value:
        pickle.loads(value)
    return value


def _succeeds(function: Callable[[Any], object], argument: Any) -> bool:
    """If a second try does, the first one's exception came from elsewhere, as from a signal."""
    try:
        function(argument)
    except Exception:
        return False
    return True


def to_data(value: Value | None, key: Key, default: Any = MISSING) -> Any:
    """The caller's own copy."""
    if type(value) is not bytes:
        return default if value is None else value
    try:
        return pickle.loads(value)
    except Exception as error:
        if _succeeds(pickle.loads, value):
            raise
        _report_unloadable(key, repr(error))
        return default


def _report_unloadable(key: Key, cause: str) -> None:
    if cause not in _reported and len(_reported) < 100:
        _reported.add(cause)
        log.warning("this release cannot load cached %r, so it is a miss: %s", to_id(key), cause)


def to_expiry(ttl: Lifetime) -> float:
    """On the monotonic clock, or 0 for no lifetime."""
    if ttl is None:
        return 0.0
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    if not isinstance(seconds, int | float) or not 0 < seconds <= _MAX_TTL:
        raise CacheValueError(f"ttl cannot be {ttl!r}; give seconds above 0, or None for no limit")
    return time.monotonic() + seconds
