"""Caches a function's results, computing each of them once across all workers."""

import functools
import hashlib
import inspect
import io
import logging
import pickle
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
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


class Memo:
    """One memoized function."""

    def __init__(
        self,
        function: Callable[..., Any],
        store: Store,
        ttl: Lifetime,
        across_releases: bool,
        timeout: float,
    ) -> None:
        to_expiry(ttl)  # refuse a bad one at import, not at the first call
        self._function = function
        self._store = store
        self._ttl = ttl
        self._across_releases = across_releases
        self._timeout = timeout
        self._signature = inspect.signature(function)
        self._name = f"{function.__module__}.{function.__qualname__}"[-200:]
        self._identity = _identity(function)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = self._key(args, kwargs)

        def compute() -> Any:
            if (result := self._store.get(key, MISSING)) is MISSING:
                result = self._function(*args, **kwargs)
                with self._tolerating_a_full_store():
                    self._store.save(key, result, self._ttl)
            return result

        if (result := self._store.get(key, MISSING)) is not MISSING:
            return result
        return with_lock(new_claim(key, self._timeout), compute)

    async def acall(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = self._key(args, kwargs)

        async def compute() -> Any:
            if (result := await self._store.aget(key, MISSING)) is MISSING:
                result = await self._function(*args, **kwargs)
                with self._tolerating_a_full_store():
                    await self._store.asave(key, result, self._ttl)
            return result

        if (result := await self._store.aget(key, MISSING)) is not MISSING:
            return result
        return await awith_lock(new_claim(key, self._timeout), compute)

    @contextmanager
    def _tolerating_a_full_store(self) -> Iterator[None]:
        try:
            yield
        except CacheFull as error:
            log.warning("a result of %s is not memoized: %s", self._name, error)

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        defaults = self._signature.parameters
        # A default may be a sentinel that cannot be pickled, and it is the same at each call.
        given = {
            name: value
            for name, value in bound.arguments.items()
            if type(value) in _PLAIN or value is not defaults[name].default
        }
        try:
            digest = hashlib.blake2b(self._identity + _fingerprint(given), digest_size=16)
        except Exception as error:
            raise CacheValueError(
                f"the arguments of {self._name} cannot be pickled ({error}); "
                "memoize a function of plain values, such as ids"
            ) from error
        release = "any" if self._across_releases else context.release or _THIS_PROCESS
        return f"{self._name}:{release}:{digest.hexdigest()}"


def memoized(function: Callable[P, R], memo: Memo) -> Callable[P, R]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return memo.call(args, kwargs)

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await memo.acall(args, kwargs)

    chosen = async_wrapper if inspect.iscoroutinefunction(function) else wrapper
    return cast(Callable[P, R], functools.wraps(function)(chosen))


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
