"""Runs the program that calls `start()`, as Python ran it: as a script or as a module."""

import os
import runpy
import sys
import zlib
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from rollcluster.errors import ConfigError
from rollcluster.wire.template import KeptModules, Launch


def set_path(launch: Launch) -> None:
    """With symlinks resolved, what a worker imports later still comes from its own release."""
    home = os.path.dirname(launch.target) if launch.kind == "script" else "."
    sys.path[:] = [os.path.realpath(entry) for entry in (home, *sys.path)]


def run_until_start(launch: Launch, kept: KeptModules) -> NoReturn:
    """Run it as `__main__`. Its call of `start()` takes the process over."""
    sys.argv[:] = [launch.target, *launch.arguments]
    if launch.kind == "module":
        runpy.run_module(launch.target, run_name="__main__", alter_sys=True)
    else:
        # Not runpy.run_path, which can only read the disk.
        path = launch.target
        source = zlib.decompress(kept[path].packed) if path in kept else Path(path).read_bytes()
        script = sys.modules["__main__"] = ModuleType("__main__")
        script.__file__, script.__loader__ = path, SourceFileLoader("__main__", path)
        exec(compile(source, path, "exec", dont_inherit=True), vars(script))
    raise ConfigError(
        f"{launch.target} ended without calling rollcluster.start(); restore the call"
    )
