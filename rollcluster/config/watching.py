"""Which files the `reload` setting watches."""

import os
import re
from fnmatch import fnmatch
from pathlib import PurePath
from typing import Any

import watchfiles

from rollcluster.config.load import DEFAULT_FILE
from rollcluster.settings import Settings


class Watched:
    """Call it as watchfiles calls a filter."""

    def __init__(self, directory: str, settings: Settings) -> None:
        self._directory = directory
        self._is_source = watchfiles.PythonFilter()
        self._is_not_litter = watchfiles.DefaultFilter()
        self._included = settings.reload_include
        self._excluded = settings.reload_exclude
        named = [DEFAULT_FILE, settings.config, settings.env_file, settings.log_config]
        self._named = {self._absolute(path) for path in named if path}
        self._sources = [self._absolute(path) for path in settings.reload_dir] or _importable(
            directory, settings
        )
        self.options: dict[str, Any] = {  # for watchfiles
            "watch_filter": self,
            "force_polling": settings.reload_engine == "poll" or None,
            "step": max(round(settings.reload_delay * 1000), 1),
            "ignore_permission_denied": True,
        }
        homes = [_home(self._absolute(each)) for each in self._included if each[0] not in "*?["]
        self.directories = [*self._sources, *filter(os.path.isdir, homes)]

    def __call__(self, change: watchfiles.Change, path: str) -> bool:
        if path in self._named:
            return True
        if any(self._matches(path, pattern) for pattern in self._excluded):
            return False
        if any(self._matches(path, pattern) for pattern in self._included):
            return self._is_not_litter(change, path)
        is_within = any(PurePath(path).is_relative_to(source) for source in self._sources)
        return is_within and self._is_source(change, path)

    def _matches(self, path: str, pattern: str) -> bool:
        whole = self._absolute(pattern)
        return (
            PurePath(path).is_relative_to(whole)
            or PurePath(path).match(pattern)
            or fnmatch(path, whole.replace("**/", "*"))
        )

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._directory, path))


def _importable(directory: str, settings: Settings) -> list[str]:
    """The app's directory, and those outside it that the app was told to import from."""
    entries = [*settings.pythonpath, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    paths = dict.fromkeys(os.path.normpath(os.path.join(directory, entry)) for entry in entries)
    outside = [path for path in paths if not PurePath(path).is_relative_to(directory)]
    return [directory, *filter(os.path.isdir, outside)]


def _home(pattern: str) -> str:
    """The directory above a file, or above the first wildcard."""
    return pattern if os.path.isdir(pattern) else os.path.dirname(re.split(r"[*?[]", pattern)[0])
