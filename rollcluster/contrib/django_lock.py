"""What the Django backend's `lock` returns: redis-py's lock, on the locks of the host."""

import threading
from types import SimpleNamespace
from typing import Literal, NamedTuple, Self

from rollcluster import errors
from rollcluster.cache.client.locks import end_claim, new_claim
from rollcluster.cache.client.process import process_cache
from rollcluster.wire import cache as wire

try:
    from redis import exceptions as redis
except ImportError:
    LockError: type[Exception] = errors.LockError
    LockNotOwnedError: type[Exception] = errors.LockError
else:  # an app that catches redis-py's exceptions must go on catching them
    LockError = type("LockError", (errors.LockError, redis.LockError), {})
    LockNotOwnedError = type("LockNotOwnedError", (LockError, redis.LockNotOwnedError), {})


class Lock:
    """`timeout` is how long it may be held, and `blocking_timeout` how long to wait for it."""

    def __init__(
        self,
        name: str,
        timeout: float | None,
        blocking: bool,
        blocking_timeout: float | None,
        thread_local: bool,
        must_span_fleet: bool,
    ) -> None:
        self.name = name
        self.timeout = timeout
        self.blocking = blocking
        self.blocking_timeout = blocking_timeout
        self.local = threading.local() if thread_local else SimpleNamespace()
        self._must_span_fleet = must_span_fleet

    def acquire(
        self,
        sleep: float | None = None,
        blocking: bool | None = None,
        blocking_timeout: float | None = None,
    ) -> bool:
        """`sleep` has no effect, since a waiter is told at once."""
        waits = self.blocking if blocking is None else blocking
        patience = self.blocking_timeout if blocking_timeout is None else blocking_timeout
        claim = new_claim(self.name, patience if waits else 0)
        claim.lease = _seconds(self.timeout) if self.timeout else None
        claim.must_span_fleet = self._must_span_fleet
        try:
            if is_granted := bool(process_cache.link.ask(claim)):
                self.local.token = claim.token
            return is_granted
        except BaseException:
            end_claim(claim)
            raise

    def release(self) -> None:
        unlock = wire.Unlock(self.name, self._token("release"))
        self.local.token = None
        try:
            was_held = process_cache.link.ask(unlock)
        except BaseException:
            process_cache.link.unlock(unlock)
            raise
        if not was_held:
            raise self._lost("release")

    def locked(self) -> bool:
        return holder_of(self.name) is not None

    def owned(self) -> bool:
        holder = holder_of(self.name)
        return holder is not None and holder.token == getattr(self.local, "token", None)

    def extend(self, additional_time: float, replace_ttl: bool = False) -> Literal[True]:
        token = self._token("extend")
        if self.timeout is None:
            raise LockError(f"cannot extend {self.name}, which has no timeout")
        extend = wire.Extend(self.name, token, _seconds(additional_time), bool(replace_ttl))
        if not process_cache.link.ask(extend):
            raise self._lost("extend")
        return True

    def reacquire(self) -> Literal[True]:
        return self.extend(self.timeout or 0, replace_ttl=True)

    def __enter__(self) -> Self:
        if not self.acquire():
            raise LockError(f"another holds {self.name}, and did not release it in time")
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _token(self, verb: str) -> str:
        token: str | None = getattr(self.local, "token", None)
        if token is None:
            raise LockError(f"cannot {verb} {self.name}, which this caller has not acquired")
        return token

    def _lost(self, verb: str) -> Exception:
        return LockNotOwnedError(f"cannot {verb} {self.name}, which has timed out or been deleted")


class Holder(NamedTuple):
    token: str
    ends: float | None  # on the monotonic clock


def holder_of(name: str) -> Holder | None:
    answer = process_cache.link.ask(wire.Holder(name))
    return None if answer is None else Holder(*answer)


def _seconds(given: float) -> float:
    if not 0 <= given <= 1e9:
        raise errors.CacheValueError(f"a lock cannot be held for {given!r}; give seconds from 0")
    return float(given)
