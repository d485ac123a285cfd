"""Closes the connections that have been idle too long, or whose descriptors are needed."""

from time import monotonic

from rollcluster.engines.base import STOP_LINGER
from rollcluster.engines.wsgi.cuts import CutLog
from rollcluster.engines.wsgi.scheduler import Scheduler
from rollcluster.engines.wsgi.transfers import Transfers

_STALLED_AFTER = 0.1  # no connection is cut for its descriptor sooner
_IDLE_AFTER = 1.0  # nor an idle one, whose next request may be on its way
_CUT_SHARE = 32  # of the descriptors, freed at a time so that we sort seldom


class Closer:
    def __init__(self, scheduler: Scheduler, transfers: Transfers, cuts: CutLog) -> None:
        self._scheduler = scheduler
        self._transfers = transfers
        self._cuts = cuts
        self._next_descriptor_search = 0.0

    def close_idle(self, now: float, *, is_hurried: bool) -> None:
        """Those past their deadline, or in a hurry all that have no request on its way."""
        for connection in self._scheduler.idle():
            active = connection.active
            deadline = active + STOP_LINGER if is_hurried else connection.idle_deadline
            if now > deadline and self._scheduler.remove_idle(connection, active):
                if connection.is_in_handshake:
                    self._cuts.note("cut a connection: its TLS handshake stalled", connection, None)
                connection.end_output()
                connection.close()

    def free_descriptors(self) -> bool:
        """Cut the connections that have stalled longest, and say whether there were any."""
        now = monotonic()
        if now < self._next_descriptor_search:
            return False
        stalled = self._transfers.stalled(before=now - _STALLED_AFTER)
        for connection in self._scheduler.idle():
            if (active := connection.active) < now - _IDLE_AFTER:
                stalled[connection] = active
        count = self._scheduler.descriptors.first_spare // _CUT_SHARE + 1
        reason = "descriptors ran short (see ulimit -n), and it had stalled longest"
        has_freed = False
        for connection in sorted(stalled, key=lambda each: stalled[each])[:count]:
            if self._scheduler.remove_idle(connection, stalled[connection]):
                self._cuts.note(f"cut a connection: {reason}", connection, None)
                connection.close()
                has_freed = True
            elif self._transfers.cut(connection, reason):
                has_freed = True
        if not has_freed:
            self._next_descriptor_search = now + _STALLED_AFTER / 2
        return has_freed
