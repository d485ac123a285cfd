"""Keeps the text of a release's own modules, so that a worker can return to it if it is changed."""

import asyncio
import time
import zlib
from collections.abc import Iterable, Mapping

from msgspec import Struct

from rollcluster.master.identity import SourceFile, read_source
from rollcluster.wire.template import KeptModule, KeptModules


class KeptFile(Struct, frozen=True, array_like=True):
    source: SourceFile
    module: KeptModule


class KeptSources:
    def __init__(self) -> None:
        # By path, and None if the app itself wrote it. Threads read this, so it is replaced whole.
        self.files: dict[str, KeptFile | None] = {}
        self._began_ns = time.time_ns()
        self._before_import: dict[str, KeptFile] = {}

    def names(self) -> dict[str, str]:
        """Each kept path, with its module's name."""
        return {path: file.module.name for path, file in self.files.items() if file}

    async def begin(self, expected: Mapping[str, str]) -> None:
        """Read the modules that the import is likely to load, to notice an overwrite meanwhile."""
        self._began_ns = time.time_ns()
        self._before_import = await asyncio.to_thread(_read_all, expected)

    async def add(self, names: Mapping[str, str]) -> None:
        new = {path: self._before_import.get(path) for path in names if path not in self.files}
        unexpected = {path: names[path] for path, file in new.items() if file is None}
        added = {path: file for path, file in new.items() if file} | {
            path: file if file.source.changed_ns <= self._began_ns else None
            for path, file in (await asyncio.to_thread(_read_all, unexpected)).items()
        }
        self.files = added | self.files

    async def changed(self, paths: Iterable[str]) -> KeptModules:
        """Those of these that now have other text on disk, or none."""
        kept = {path: file for path in paths if (file := self.files.get(path))}
        return await asyncio.to_thread(_changed, kept) if kept else {}


def _read_all(names: Mapping[str, str]) -> dict[str, KeptFile]:
    files = {}
    for path, name in names.items():
        if found := read_source(path):  # a module in an archive has no file of its own
            source, text = found
            files[path] = KeptFile(source, KeptModule(name, zlib.compress(text, 1)))
    return files


def _changed(kept: Mapping[str, KeptFile]) -> KeptModules:
    return {path: file.module for path, file in kept.items() if not file.source.is_at(path)}
