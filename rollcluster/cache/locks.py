"""The host's locks. Each is granted in the order of asking. The clock and timers are given."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

import msgspec

from rollcluster.wire import cache as wire

Caller = tuple[int, int]  # a writer and a ticket


class Timer(Protocol):
    def cancel(self) -> None: ...


class LockClaim(msgspec.Struct):
    request: wire.Lock
    caller: Caller
    ends: float | None = None  # its deadline while it waits, and then the end of its lease


class Locks:
    def __init__(
        self,
        answer: Callable[[Caller, object], None],
        clock: Callable[[], float],
        call_later: Callable[[float, Callable[[], None]], Timer],
    ) -> None:
        self._answer = answer
        self._clock = clock
        self._call_later = call_later
        self._lines: dict[str, OrderedDict[str, LockClaim]] = {}  # by token; the holder is first
        self._timers: dict[str, Timer] = {}

    def handle(self, caller: Caller, request: wire.LockRequest) -> None:
        if type(request) is wire.Lock:
            self._acquire(LockClaim(request, caller))
            return
        holder = self._holder(request.name)
        if isinstance(request, wire.Holder):
            self._answer(caller, holder and (holder.request.token, holder.ends))
            return
        held = holder if holder and holder.request.token == request.token else None
        if not isinstance(request, wire.Extend):
            if holder and (claim := self._lines[request.name].get(request.token)):
                self._end(claim)
            self._answer(caller, held is not None)
        elif held and held.ends is not None:
            self._end_at(held, request.seconds + (self._clock() if request.is_total else held.ends))
            self._answer(caller, True)
        else:
            self._answer(caller, False)

    def end_claims_of(self, owner: int) -> None:
        for claim in reversed(self.claims()):  # so that none of them is granted meanwhile
            if claim.request.owner == owner:
                self._end(claim)

    def claims(self) -> list[LockClaim]:
        return [claim for line in self._lines.values() for claim in line.values()]

    def adopt(self, claims: list[LockClaim]) -> None:
        for claim in claims:
            self._lines.setdefault(claim.request.name, OrderedDict())[claim.request.token] = claim
            self._end_at(claim, claim.ends)

    def _holder(self, name: str) -> LockClaim | None:
        return next(iter(self._lines[name].values())) if name in self._lines else None

    def _acquire(self, claim: LockClaim) -> None:
        request, holder = claim.request, self._holder(claim.request.name)
        if holder is None:
            self._lines[request.name] = OrderedDict({request.token: claim})
            self._grant(claim)
        elif request.deadline is not None and request.deadline <= self._clock():
            self._answer(claim.caller, False)
        else:
            self._lines[request.name][request.token] = claim
            self._end_at(claim, request.deadline)
            self._hurry(holder)

    def _grant(self, claim: LockClaim) -> None:
        lease = claim.request.lease
        self._end_at(claim, None if lease is None else self._clock() + lease)
        if len(self._lines[claim.request.name]) > 1:
            self._hurry(claim)
        self._answer(claim.caller, True)

    def _hurry(self, holder: LockClaim) -> None:
        if holder.request.lapse is not None and holder.ends is None:
            self._end_at(holder, self._clock() + holder.request.lapse)

    def _end(self, claim: LockClaim) -> None:
        name = claim.request.name
        was_holder = claim is self._holder(name)
        self._end_at(claim, None)
        del self._lines[name][claim.request.token]
        if not self._lines[name]:
            del self._lines[name]
        elif not was_holder:
            self._answer(claim.caller, False)
        elif successor := self._holder(name):
            self._grant(successor)

    def _end_at(self, claim: LockClaim, moment: float | None) -> None:
        def end() -> None:
            if claim.ends == moment:  # a timer on a thread may be cancelled too late
                self._end(claim)

        claim.ends = moment
        if timer := self._timers.pop(claim.request.token, None):
            timer.cancel()
        if moment is not None:
            self._timers[claim.request.token] = self._call_later(moment - self._clock(), end)
