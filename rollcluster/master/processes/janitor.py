"""Waits for the master to die, then kills whatever is left after the grace period.

Workers stop by themselves when their channel closes. This is for those that cannot: one stuck in C
code, an import that never ends, the app's own subprocesses. Each line of input is the grace period
followed by the process groups.

It starts with all signals blocked, and imports next to nothing, to stay small.
"""

import os
import sys
import time

_SIGKILL = 9


def signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


def main() -> None:
    words = ["0"]
    for line in sys.stdin:
        words = line.split()
    deadline, groups = time.monotonic() + float(words[0]), [int(word) for word in words[1:]]
    while (groups := [g for g in groups if signal_group(g, 0)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    for group in groups:
        signal_group(group, _SIGKILL)


if __name__ == "__main__":
    main()
