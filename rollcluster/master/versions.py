"""Which rollcluster a restart would bring."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

_OWN_PREFIX = Path(sys.prefix).resolve()


def _found_in(places: Iterable[str | Path]) -> str | None:
    """A distribution's folder has its version in its name. importlib.metadata takes 1 MB."""
    folders = (each for place in places for each in Path(place).glob("rollcluster-*.dist-info"))
    return next((folder.stem.removeprefix("rollcluster-") for folder in folders), None)


RUNNING = _found_in(sys.path) or "unknown"  # read now, since an upgrade replaces it on disk


def installed(python: str) -> str:
    """For the interpreter at that path, which a symlink may have moved to another virtualenv."""
    prefix = Path(os.path.dirname(python)).resolve().parent
    its_own = prefix.glob("lib/python3*/site-packages") if prefix != _OWN_PREFIX else ()
    return _found_in([*its_own, *sys.path]) or RUNNING
