"""Rolls the cluster when its source files change, for development."""

import asyncio
import os
from collections.abc import Callable

from rollcluster.settings import Settings


async def reload_on_change(
    directory: str, settings: Settings, reload: Callable[[], object], stop: asyncio.Event
) -> None:
    import watchfiles

    named = {
        os.path.join(directory, path)
        for path in (settings.config or "rollcluster.toml", settings.env_file)
        if path
    }
    is_source = watchfiles.PythonFilter()

    def matters(change: watchfiles.Change, path: str) -> bool:
        return path in named or is_source(change, path)

    async for _ in watchfiles.awatch(
        directory, watch_filter=matters, stop_event=stop, ignore_permission_denied=True
    ):
        reload()
