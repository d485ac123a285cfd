"""Works out how this program was started, so that each release can be started the same way."""

import os
import shutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from rollcluster.common import discovery
from rollcluster.config.fields import Layer
from rollcluster.wire.template import Launch

_FLAGS_WITH_VALUES = ("-W", "-X", "--check-hash-based-pycs")


class PythonCommand(NamedTuple):
    flags: tuple[str, ...]  # Python's own
    target: str = ""  # a script, or a module
    is_module: bool = False
    arguments: tuple[str, ...] = ()


def environ_at_launch() -> dict[str, str]:
    """Not os.environ: what load_dotenv put there would hide the next release's values."""
    block = Path("/proc/self/environ").read_bytes()
    entries = [entry.partition("=") for entry in os.fsdecode(block).split("\0")[:-1]]
    if all(equals for _, equals, _ in entries):
        return {name: value for name, _, value in entries}
    return _first_variables(len(block))


def _first_variables(size: int) -> dict[str, str]:
    """For when setproctitle has written over the original variables, which leaves their size.

    Variables that were added come last in os.environ. If no first part of it has just that size,
    the script has changed an original, and then we keep all.
    """
    first = {}
    for name, value in os.environ.items():
        first[name] = value
        size -= len(os.fsencode(f"{name}={value}\0"))
        if size == 0:
            break
    return first


def describe_script(given: Layer, environ: Mapping[str, str], serves_http: bool) -> Launch:
    _, target, is_module, arguments = _split_command(sys.orig_argv[1:])
    # The script may have changed directory since. Its own path tells where it began.
    began_in = str(sys.modules["__main__"].__file__).removesuffix("/" + target)
    directory = began_in if not is_module and os.path.isdir(began_in) else os.getcwd()
    directory = discovery.as_typed(directory, environ.get("PWD", ""))
    return msgspec.structs.replace(
        describe_command(target, False, directory, given),
        kind="module" if is_module else "script",
        target=target if is_module else os.path.join(directory, target),
        arguments=arguments,
        serves_http=serves_http,
    )


def describe_command(target: str, is_factory: bool, directory: str, given: Layer) -> Launch:
    return Launch(
        kind="factory" if is_factory else "app",
        target=target,
        python=_python_as_typed(directory),
        python_flags=_split_command(sys.orig_argv[1:]).flags,
        directory=directory,
        serves_http=bool(target),
        given={name: value for name, value in given.items() if name != "conf"},
        started_ns=time.time_ns(),
    )


def _split_command(words: list[str]) -> PythonCommand:
    flags: list[str] = []
    rest = iter(words)
    for word in rest:
        if not word.startswith("-"):
            return PythonCommand(tuple(flags), word, arguments=tuple(rest))
        letters, is_module, module = word.partition("m")
        if is_module and not word.startswith(_FLAGS_WITH_VALUES):  # -m, -um or -mapp
            flags += [letters] if letters != "-" else []
            target = module or next(rest)
            return PythonCommand(tuple(flags), target, is_module=True, arguments=tuple(rest))
        if word == "-c":
            break
        flags += [word, next(rest)] if word in _FLAGS_WITH_VALUES else [word]
    return PythonCommand(tuple(flags))


def _python_as_typed(directory: str) -> str:
    """This interpreter by a path through the `current` symlink, if the release has its own."""
    real_bin, name = os.path.realpath(os.path.dirname(sys.executable)), Path(sys.executable).name
    if Path(real_bin).is_relative_to(release := os.path.realpath(directory)):
        return os.path.join(directory, os.path.relpath(real_bin, release), name)
    for typed in sys.argv[0], shutil.which(sys.orig_argv[0]) or "":
        typed_bin = os.path.dirname(os.path.join(discovery.typed_directory(), typed))
        if os.path.realpath(typed_bin) == real_bin:
            return os.path.join(typed_bin, name)
    return sys.executable
