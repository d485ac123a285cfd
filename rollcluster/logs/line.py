"""A log line, and its form on a terminal."""

import re
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Line = dict[str, "Any"]  # time, level, cluster, worker, generation, pid, logger and message

ACCESS = "rollcluster.access"  # the logger of the access log
# Among a record's fields, these tell the writer what to do with it.
AS_WRITTEN = "_as_written"  # as text, it gets no prefix
INDEX_ONLY = "_index_only"  # a peer's handler has written it

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_COLOURS = {"warning": 33, "error": 31, "critical": 31}


def as_text(line: Line, colour: bool = False) -> str:
    stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(line["time"]))
    level = f"{line['level'].upper():7}"
    if colour and line["level"] in _COLOURS:
        level = f"\x1b[{_COLOURS[line['level']]}m{level}\x1b[0m"
    origin = f"{line['cluster']} {line['worker']} g{line['generation']}"
    # Further lines are indented, so that no message can pose as another record.
    return f"{stamp} {level} [{origin}] " + printable(line["message"]).replace("\n", "\n    ")


def printable(text: str) -> str:
    """The text with nothing in it that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
