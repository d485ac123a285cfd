"""Whether there is memory for a second set of workers, and whether `--preload` would save much."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from rollcluster.common.cgroups import own_cgroups
from rollcluster.master.processes.usage import private_memory
from rollcluster.settings import MB

log = logging.getLogger("rollcluster")

_MARGIN = 1.2  # an import peaks above what it keeps
_WORTH_SAVING = 256 * MB
# The limit, the usage, and the line of memory.stat that counts what the kernel can take back.
_CGROUP_NAMES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


async def has_room_for_successors(pids: Iterable[int | None]) -> bool:
    needed = sum(await private_memory(pids)) * _MARGIN
    return not needed or needed <= await asyncio.to_thread(free_memory)


async def suggest_preload(pids: Iterable[int | None]) -> None:
    """For web workers that have just started."""
    sizes = await private_memory(pids)
    if (saving := sum(sizes) - max(sizes, default=0)) > _WORTH_SAVING:
        log.info(
            "each worker has imported the app for itself; if the app is right under "
            "gunicorn --preload, --preload can save up to %d MB",
            saving // MB,
        )


def free_memory(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().available, *_free_in_cgroups(root)])


def _free_in_cgroups(root: Path) -> Iterator[int]:
    for directory in own_cgroups("memory", root):
        for limit, usage, reclaimable in _CGROUP_NAMES:
            with suppress(OSError, ValueError):  # no such controller, or a limit of `max`
                free = int((directory / limit).read_text()) - int((directory / usage).read_text())
                stats = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                yield free + int(stats.get(reclaimable, 0))
