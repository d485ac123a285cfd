"""Caches a function's results, computing each of them once across all workers."""

import functools
import hashlib
import inspect
import io
import logging
import pickle
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar, cast

from rollcluster.app.context import context
from rollcluster.cache.client.codec import MISSING, Lifetime, to_expiry
from rollcluster.cache.client.locks import awith_lock, new_claim, with_lock
from rollcluster.cache.client.store import Store
from rollcluster.errors import CacheFull, CacheValueError

log = logging.getLogger("rollcluster")

P = ParamSpec("P")
R = TypeVar("R")

_PLAIN = (str, int, float, bytes, bool, type(None))
_THIS_PROCESS = secrets.token_hex(4)  # the "release" of a process that the master did not start
_defined: Counter[bytes] = Counter()


def memoized(
    function: Callable[P, R], store: Store, ttl: Lifetime, across_releases: bool, timeout: float
) -> Callable[P, R]:
    to_expiry(ttl)  # refuse a bad one at import, not at the first call
    name = f"{function.__module__}.{function.__qualname__}"[-200:]
    signature, identity = inspect.signature(function), _identity(function)

    def key_for(arguments: inspect.BoundArguments) -> str:
        release = "any" if across_releases else context.release or _THIS_PROCESS
        return f"{name}:{release}:{_digest(name, identity, arguments)}"

    def call(*args: Any, **kwargs: Any) -> Any:
        def compute() -> Any:
            if (result := store.get(key, MISSING)) is MISSING:
                result = function(*args, **kwargs)
                with _tolerating_a_full_store(name):
                    store.save(key, result, ttl)
            return result

        key = key_for(signature.bind(*args, **kwargs))
        if (result := store.get(key, MISSING)) is not MISSING:
            return result
        return with_lock(new_claim(key, timeout), compute)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        async def compute() -> Any:
            if (result := await store.aget(key, MISSING)) is MISSING:
                result = await cast(Awaitable[Any], function(*args, **kwargs))
                with _tolerating_a_full_store(name):
                    await store.asave(key, result, ttl)
            return result

        key = key_for(signature.bind(*args, **kwargs))
        if (result := await store.aget(key, MISSING)) is not MISSING:
            return result
        return await awith_lock(new_claim(key, timeout), compute)

    wrapper = acall if inspect.iscoroutinefunction(function) else call
    return cast(Callable[P, R], functools.wraps(function)(wrapper))


@contextmanager
def _tolerating_a_full_store(name: str) -> Iterator[None]:
    try:
        yield
    except CacheFull as error:
        log.warning("a result of %s is not memoized: %s", name, error)


def _digest(name: str, identity: bytes, bound: inspect.BoundArguments) -> str:
    bound.apply_defaults()
    # A default may be a sentinel that cannot be pickled, and it is the same at each call.
    given = {
        parameter: value
        for parameter, value in bound.arguments.items()
        if type(value) in _PLAIN or value is not bound.signature.parameters[parameter].default
    }
    try:
        return hashlib.blake2b(identity + _fingerprint(given), digest_size=16).hexdigest()
    except Exception as error:
        raise CacheValueError(
            f"the arguments of {name} cannot be pickled ({error}); "
            "memoize a function of plain values, such as ids"
        ) from error


def _identity(function: Callable[..., Any]) -> bytes:
    """Tells apart functions of one name: lambdas, and closures over different values."""
    if context.has_started and ("<" in function.__qualname__ or inspect.ismethod(function)):
        # Up to then all workers define the same, in one order. This may hold a request's data.
        return secrets.token_bytes(16)
    captured = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # not assigned yet
            if type(cell.cell_contents) in _PLAIN:
                captured.append(cell.cell_contents)
    identity = _fingerprint([function.__module__, function.__qualname__, captured])
    _defined[identity] += 1
    return identity + b"%d" % _defined[identity]


def _fingerprint(value: Any) -> bytes:
    """The same bytes for equal arguments in every process, which a plain pickle does not give."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, 5)
    pickler.fast = True  # or equal strings that are distinct objects would pickle differently
    pickler.dump(_ordered(value))
    return buffer.getvalue()


def _ordered(value: Any) -> Any:
    kind = type(value)
    if kind in (set, frozenset):
        return kind.__name__, sorted(map(_fingerprint, value))
    if kind in (list, tuple):
        return kind.__name__, [_ordered(item) for item in value]
    if kind is dict:  # its order stays, since the function can see it
        return kind.__name__, [(_ordered(key), _ordered(item)) for key, item in value.items()]
    return value
