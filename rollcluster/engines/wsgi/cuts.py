"""Logs the connections that the engine cuts or refuses, without letting clients flood the log."""

import logging
import ssl
import time
from collections import Counter, deque

from rollcluster.common import native
from rollcluster.engines.wsgi.connection import HttpConnection

log = logging.getLogger("rollcluster")

PERIOD = 10.0
LINES_PER_PERIOD = 3  # for each kind; the rest are counted


class CutLog:
    """Callers may hold locks, and the app's log handlers may wait. So only `flush` writes."""

    def __init__(self) -> None:
        self._lock = native.Lock()
        self._lines: deque[str] = deque()
        self._counts: Counter[str] = Counter()
        self._began = 0.0

    def note(self, kind: str, connection: HttpConnection, detail: str = "") -> None:
        """`kind` is one of a few fixed sentences, and `detail` may be the client's own text."""
        with self._lock:
            if not self._counts:
                self._began = time.monotonic()
            self._counts[kind] += 1
            if self._counts[kind] > LINES_PER_PERIOD:
                return
        facts = [f"client {connection.environ['REMOTE_ADDR'] or 'on a unix socket'}"]
        if (request := connection.incoming or connection.answering) and request.method:
            facts.append(request.describe())
        if detail:
            facts.append(ascii(detail[:200])[1:-1])
        self._lines.append(f"{kind} ({'; '.join(facts)})")

    def note_failure(self, connection: HttpConnection, error: OSError) -> None:
        """Most only mean that the client has hung up, which is no news."""
        if type(error) is ssl.SSLError:
            self.note("cut a connection: its TLS failed", connection, error.reason or "")

    def flush(self, *, at_once: bool = False) -> None:
        while self._lines:
            log.warning("%s", self._lines.popleft())
        with self._lock:
            if not at_once and time.monotonic() < self._began + PERIOD:
                return
            counts, self._counts = self._counts, Counter()
        for kind, count in counts.items():
            if count > LINES_PER_PERIOD:
                log.warning("%s (%d more like it)", kind, count - LINES_PER_PERIOD)
