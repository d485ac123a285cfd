"""Marks functions as tasks, and finds and runs a service's tasks."""

import functools
import inspect
import json
import math
import pkgutil
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, TypeVar, overload

import msgspec

from rollcluster.app.loader import import_module
from rollcluster.common import process
from rollcluster.common.signatures import accepts
from rollcluster.errors import ConfigError
from rollcluster.settings import MB, Service
from rollcluster.tasks.faults import timed_out, too_large, unknown_task
from rollcluster.wire import tasks as wire

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "__rollcluster_task__"
_MAX_PART_SIZE = 4 * MB

marked: list[Callable[..., Any]] = []


@overload
def task(function: F, /) -> F: ...
@overload
def task(
    *,
    retry: bool = False,
    segment: bool = False,
    resource: float | None = None,
    enforce_resource: bool = False,
) -> Callable[[F], F]: ...
def task(function: F | None = None, /, **options: Any) -> F | Callable[[F], F]:
    """Mark a sync or async function of one payload as a task of its module's service.

    `retry`: it is safe to run again if its worker dies. `segment`: it takes `(start, stop)`, a
    stretch of the range given to `map`. `resource`: its cost beside the service's other tasks, as a
    starting value, or for good with `enforce_resource`.
    """
    spec = wire.Spec(**options)
    if spec.resource is not None and not 0 < spec.resource < math.inf:
        raise ConfigError(f"a task's resource cannot be {spec.resource!r}; give a number above 0")

    def mark(function: F) -> F:
        if not accepts(function, 2 if spec.segment else 1):
            wanted = "(start, stop)" if spec.segment else "one payload"
            raise ConfigError(f"the task {function.__name__} must take {wanted}; change it")
        setattr(function, _MARK, spec)
        marked.append(function)
        return function

    return mark if function is None else mark(function)


class Codec(NamedTuple):
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]


# The standard encoder refuses bytes and NaN, which msgspec's would turn into something else.
_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
JSON = Codec(lambda value: _to_json(value).encode(), msgspec.json.Decoder().decode)


@functools.cache
def codec_named(encoder: str | None, decoder: str | None) -> Codec:
    if not encoder and not decoder:
        return JSON
    try:
        encode, decode = pkgutil.resolve_name(encoder or ""), pkgutil.resolve_name(decoder or "")
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"cannot load encoder {encoder!r} and decoder {decoder!r}: {error}; "
            "give both, as MODULE:FUNCTION"
        ) from None

    def encode_to_bytes(value: Any) -> bytes:
        data = encode(value)
        return data.encode() if isinstance(data, str) else bytes(memoryview(data))

    return Codec(encode_to_bytes, decode)


class Tasks:
    """The tasks of one service, ready to run."""

    def __init__(self, name: str, service: Service) -> None:
        members = vars(import_module(service.module)).items()
        self.functions = {key: f for key, f in members if inspect.getattr_static(f, _MARK, None)}
        if not self.functions:
            raise ConfigError(
                f"service {name!r} has no tasks; mark functions in {service.module} "
                "with @rollcluster.task"
            )
        self.specs: dict[str, wire.Spec] = {k: getattr(f, _MARK) for k, f in self.functions.items()}
        self.codec = codec_named(service.encoder, service.decoder)

    def run(
        self, work: wire.Submit, wait: Callable[[Awaitable[Any]], Any], is_batch: bool = False
    ) -> wire.Part | wire.Fault:
        """`wait` finishes what an async task returns. A batch ends early if it is slow or large."""
        name = work.task.partition(".")[2]
        if name not in self.functions:
            return unknown_task(work, self.functions)
        function, codec = self.functions[name], JSON if work.as_json else self.codec
        part, size = wire.Part(work.id, work.start, work.start, []), 0
        enough = time.monotonic() + wire.BUDGET
        try:
            for arguments, count in _calls(work, self.specs[name], codec):
                if time.monotonic() >= work.deadline:
                    return timed_out(work)
                result = function(*arguments)
                data = codec.encode(wait(result) if hasattr(result, "__await__") else result)
                if len(data) > wire.MAX_PAYLOAD:
                    return too_large(work, "a result", len(data))
                part.results.append(data)
                part.stop += count
                size += len(data)
                if is_batch and (size > _MAX_PART_SIZE or time.monotonic() > enough):
                    break
        except BaseException as error:
            text = process.as_text(f"{work.task} raised {process.summary(error)}")
            traceback = process.as_text(process.users_traceback(error))
            return wire.Fault(work.id, "TaskFailed", text, type(error).__name__, traceback)
        return part


def _calls(work: wire.Submit, spec: wire.Spec, codec: Codec) -> Iterator[tuple[Any, int]]:
    """Each call's arguments, and the number of pieces that it covers."""
    if work.pieces is not None:
        for payload in map(codec.decode, work.pieces):
            yield payload if spec.segment else [payload], 1
    elif spec.segment:
        yield (work.start, work.stop), work.stop - work.start
    else:
        yield from (([number], 1) for number in range(work.start, work.stop))
