"""The app's own modules: which they are, and how to import them once the disk has changed."""

import os
import sys
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source, spec_from_file_location
from pathlib import Path
from types import ModuleType

import rollcluster
from rollcluster.wire.template import KeptModules

_NOT_THE_APPS = (
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(rollcluster.__file__) + os.sep,
)


def own_modules() -> dict[str, str]:
    """The path and the name of each loaded module that was not installed. These are the app."""
    found = {}
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType:  # others may be lazy
            path, spec = vars(module).get("__file__"), vars(module).get("__spec__")
            if isinstance(path, str) and _is_own(path):
                found[path] = getattr(spec, "name", name)
    return found


def _is_own(path: str) -> bool:
    is_installed = "/site-packages/" in path or "/dist-packages/" in path
    return path.endswith(".py") and not is_installed and not path.startswith(_NOT_THE_APPS)


def drop_stale_bytecode(directories: Iterable[str], since_ns: int) -> None:
    """Python misses an edit that keeps a file's size and modification second. The ctime tells."""
    for directory in directories:
        for source in Path(directory).glob("*.py"):
            with suppress(OSError):
                if (edited := source.stat().st_ctime_ns) > since_ns:
                    cached = Path(cache_from_source(source))
                    if edited >= cached.stat().st_ctime_ns:
                        cached.unlink()


def import_from_kept(kept: KeptModules) -> None:
    """Serve these modules from their kept text. Nearly always there are none."""
    if kept:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _KeptFinder(kept))


class _KeptFinder:
    def __init__(self, kept: KeptModules) -> None:
        self._modules = {module.name: (path, module.packed) for path, module in kept.items()}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        file, packed = self._modules[name]
        # The app's own import hook may have chosen a kind of loader, and that one is extended.
        on_disk = PathFinder.find_spec(name, path, target)
        loader = on_disk.loader if on_disk else None
        base = type(loader) if isinstance(loader, SourceFileLoader) else SourceFileLoader

        class KeptLoader(base):  # type: ignore[misc, valid-type]
            def get_data(self, path: str) -> bytes:
                return zlib.decompress(packed) if path == file else bytes(super().get_data(path))

            def path_stats(self, path: str) -> dict[str, object]:
                raise OSError("the disk has other code")  # so no bytecode is read or written

        return spec_from_file_location(name, file, loader=KeptLoader(name, file))
