"""Keeps the text of a release's own modules, so that a worker can return to it after an overwrite.

All of this reads the disk, so the master calls it in a thread.
"""

import os
import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec import Struct

from rollcluster.wire.template import KeptModule, KeptModules


class KeptFile(Struct, frozen=True, array_like=True):
    changed_ns: int
    module: KeptModule


class KeptSources:
    """Modules go by their paths. `names` maps those to the modules' names."""

    def __init__(self, files: dict[str, KeptFile] | None = None) -> None:
        self.files = files or {}
        self.began_ns = time.time_ns()
        self._before_import: dict[str, KeptFile] = {}

    def begin(self, last: "KeptSources | None") -> None:
        """Before the import, read the last release's modules, to notice an overwrite meanwhile."""
        self.began_ns = time.time_ns()
        if last:
            self._before_import = _read_all({p: f.module.name for p, f in last.files.items()})

    def add(self, names: Mapping[str, str]) -> None:
        new = names.keys() - self.files
        known = {path: self._before_import.pop(path) for path in new & self._before_import.keys()}
        others = _read_all({path: names[path] for path in new - known.keys()})
        # One that the last release lacked, and that is newer than the import, the app has written.
        older = {path: file for path, file in others.items() if file.changed_ns <= self.began_ns}
        self.files = self.files | known | older

    def changed(self, paths: Iterable[str] | None = None) -> KeptModules:
        """Those that now have other text on disk, or none."""
        files = self.files
        wanted = files.keys() if paths is None else files.keys() & paths
        return {path: files[path].module for path in wanted if not _is_on_disk(path, files[path])}


def _read_all(names: Mapping[str, str]) -> dict[str, KeptFile]:
    """A module in an archive has no file, and is left out."""
    return {path: file for path, name in names.items() if (file := _read(path, name))}


def _read(path: str, name: str) -> KeptFile | None:
    with suppress(OSError), open(path, "rb") as file:
        module = KeptModule(name, zlib.compress(file.read(), 1))
        return KeptFile(os.fstat(file.fileno()).st_ctime_ns, module)
    return None


def _is_on_disk(path: str, kept: KeptFile) -> bool:
    with suppress(OSError):
        if os.stat(path).st_ctime_ns == kept.changed_ns:
            return True
    now = _read(path, kept.module.name)
    return now is not None and now.module == kept.module
