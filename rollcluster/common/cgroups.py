"""Finds the control groups that limit this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def own_cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Our cgroup and its ancestors. A container may show only the last, as the mount's top."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                own = Path(path.lstrip("/"))
                yield from (mount / part for part in (own, *own.parents))
