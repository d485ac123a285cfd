"""Our own access line. It is made from a record of the peers' loggers, after the app's filters."""

import logging
from collections.abc import Mapping
from contextlib import suppress

from rollcluster.logs.handler import send
from rollcluster.logs.line import ACCESS, AS_WRITTEN, printable
from rollcluster.settings import Settings


class AccessHandler(logging.Handler):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._has_own_form = not settings.access_log_format

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self.formatter or not self._log_parts(record):
                text = printable(self.format(record)).replace("\n", "\\n")
                send(logging.INFO, ACCESS, text, {AS_WRITTEN: True})
        except Exception:
            self.handleError(record)

    def _log_parts(self, record: logging.LogRecord) -> bool:
        """False if the record does not have them, as when a filter has put its own text there."""
        parts = record.args
        exchange = getattr(record, "_exchange", None)
        if exchange and isinstance(parts, tuple) and len(parts) == 5:
            exchange.take_line(*parts)
            return True
        if self._has_own_form and isinstance(parts, Mapping):
            with suppress(KeyError, ValueError, TypeError):
                _log_atoms(parts)
                return True
        return False


def log_access(
    client: str,
    method: str,
    target: str,
    status: int,
    *,
    seconds: float,
    size: int,
    referrer: str,
    user_agent: str,
) -> None:
    fields = {
        "client": client,
        "method": method,
        "target": target,
        "status": status,
        "ms": round(seconds * 1000, 1),
        "size": size,
        "referrer": referrer,
        "user_agent": user_agent,
    }
    quoted = " ".join(
        '"{}"'.format(each.replace('"', '\\"') or "-") for each in (referrer, user_agent)
    )
    text = f"{client or '-'} {method} {target} {status} {fields['ms']}ms {size}B {quoted}"
    send(logging.INFO, ACCESS, text, fields)


def _log_atoms(atoms: Mapping[str, object]) -> None:
    """gunicorn's, in which a quote is escaped and a dash stands for nothing."""
    client, line, referrer, user_agent = (str(atoms[key]).replace('\\"', '"') for key in "hrfa")
    method, _, rest = line.partition(" ")
    log_access(
        client,
        method,
        rest.rpartition(" ")[0],
        int(str(atoms["s"])),
        seconds=float(str(atoms["L"])),
        size=int(str(atoms["B"])),
        referrer="" if referrer == "-" else referrer,
        user_agent="" if user_agent == "-" else user_agent,
    )
