"""Runs tasks in the caller's own process, in unit tests and off Linux."""

import asyncio
import os
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rollcluster.app.context import context
from rollcluster.config.load import load
from rollcluster.errors import UnknownTask
from rollcluster.settings import Service
from rollcluster.tasks.definitions import Tasks, marked


def tasks_for(task: str) -> Tasks:
    """A service that `start` declares is not known here, so then go by the imported tasks."""
    name, _, function = task.partition(".")
    services = context.inline_services or load({}, os.environ).settings.services
    if service := services.get(name):
        return Tasks(name, service)
    modules = {each.__module__ for each in marked if each.__name__ == function}
    modules = {module for module in modules if name in module.split(".")} or modules
    if len(modules) != 1:
        raise UnknownTask(f"cannot tell where {task} is; declare its service in rollcluster.toml")
    return Tasks(name, Service(module=modules.pop()))


def finish(result: Awaitable[Any], loop: asyncio.AbstractEventLoop | None) -> Any:
    """Wait for an async task, which runs on the caller's loop if that is free to run it."""
    finishing = asyncio.wait_for(result, None)
    if loop:
        return asyncio.run_coroutine_threadsafe(finishing, loop).result()
    with ThreadPoolExecutor(1) as thread:  # ours may have a running loop
        return thread.submit(asyncio.run, finishing).result()
