"""The host's locks, as the app, `update` and memoize take them.

A claim belongs to its process, and not to a connection. So whoever makes one ends it, also when an
exception interrupts the asking. Ending it twice does no harm.
"""

import os
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Self, TypeVar

from rollcluster.cache.client.codec import Id, Lifetime, to_id, to_key
from rollcluster.cache.client.process import process_cache
from rollcluster.errors import CacheUnavailable, CacheValueError, LockError, LockTimeout
from rollcluster.wire import cache as wire

T = TypeVar("T")

_LONGEST_WAIT = 1e9


def new_claim(name: str, timeout: float | None) -> wire.Lock:
    deadline = None if timeout is None or timeout > _LONGEST_WAIT else time.monotonic() + timeout
    return wire.Lock(name, os.urandom(12).hex(), deadline)


def end_claim(claim: wire.Lock) -> bool:
    return process_cache.link.unlock(wire.Unlock(claim.name, claim.token))


def still_computing(name: str) -> CacheUnavailable:
    return CacheUnavailable(f"timed out while another caller was computing {name}")


def with_lock(claim: wire.Lock, body: Callable[[], T]) -> T:
    """It takes a function, since a `with` could be interrupted before it has begun."""
    try:
        if not process_cache.link.ask(claim):
            raise still_computing(claim.name)
        result = body()
        end_claim(claim)
    except BaseException:  # unlike `finally`, this also covers an interrupted `end_claim`
        end_claim(claim)
        raise
    return result


async def awith_lock(claim: wire.Lock, body: Callable[[], Awaitable[T]]) -> T:
    try:
        if not await process_cache.link.aask(claim):
            raise still_computing(claim.name)
        return await body()
    finally:
        end_claim(claim)


class _BaseLock:
    def __init__(self, id: Id, timeout: Lifetime) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
            raise CacheValueError(
                f"timeout cannot be {timeout!r}; give seconds from 0, or None to wait without end"
            )
        self._name = f"the lock {to_id(to_key(id))!r}"
        self._timeout = seconds
        self._held: tuple[int, wire.Lock] | None = None  # with the pid, as a fork inherits no lock

    def _new_claim(self, blocking: bool) -> wire.Lock:
        return new_claim(self._name, self._timeout if blocking else 0)

    def _note(self, claim: wire.Lock, is_granted: bool) -> bool:
        if is_granted:
            self._held = os.getpid(), claim
        return is_granted

    def _give_up(self) -> wire.Unlock | None:
        """Return what has yet to reach the master, if anything."""
        held, self._held = self._held, None
        if held is None:
            raise LockError(
                f"{self._name} is not held through this object, so it cannot release it"
            )
        pid, claim = held
        if pid != os.getpid() or end_claim(claim):
            return None
        return wire.Unlock(claim.name, claim.token)

    def _timed_out(self) -> LockTimeout:
        return LockTimeout(f"another has held {self._name} for {self._timeout:g}s, and still does")


class HostLock(_BaseLock):
    """A lock for all processes of a host. `with` raises LockTimeout if it cannot be had in time."""

    def acquire(self, blocking: bool = True) -> bool:
        """Say whether it was had within the timeout, or without `blocking` at once."""
        claim = self._new_claim(blocking)
        try:
            return self._note(claim, process_cache.link.ask(claim))
        except BaseException:
            end_claim(claim)
            raise

    def release(self) -> None:
        """Raises LockError unless this object holds it."""
        if unsent := self._give_up():
            process_cache.link.ask(unsent)

    def locked(self) -> bool:
        """Whether anyone holds it."""
        return process_cache.link.ask(wire.Holder(self._name)) is not None

    def __enter__(self) -> Self:
        if not self.acquire():
            raise self._timed_out()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class AsyncHostLock(_BaseLock):
    """The same lock, for `async with`. Its methods are awaited."""

    async def acquire(self, blocking: bool = True) -> bool:
        """Say whether it was had within the timeout, or without `blocking` at once."""
        claim = self._new_claim(blocking)
        try:
            return self._note(claim, await process_cache.link.aask(claim))
        except BaseException:
            end_claim(claim)
            raise

    async def release(self) -> None:
        """Raises LockError unless this object holds it."""
        if unsent := self._give_up():
            await process_cache.link.aask(unsent)

    async def locked(self) -> bool:
        """Whether anyone holds it."""
        return await process_cache.link.aask(wire.Holder(self._name)) is not None

    async def __aenter__(self) -> Self:
        if not await self.acquire():
            raise self._timed_out()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()
