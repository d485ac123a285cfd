"""Rolls the cluster when its source files change, for development."""

import asyncio
from collections.abc import Callable

from rollcluster.settings import Settings


async def reload_on_change(
    directory: str, settings: Settings, reload: Callable[[], object], stop: asyncio.Event
) -> None:
    import watchfiles

    from rollcluster.config.watching import Watched

    watched = Watched(directory, settings)
    async for _ in watchfiles.awatch(*watched.directories, stop_event=stop, **watched.options):
        reload()
