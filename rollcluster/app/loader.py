"""Finds the user's app, tells WSGI from ASGI, and warms what frameworks would load late."""

import ast
import functools
import importlib
import inspect
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rollcluster.common.signatures import accepts
from rollcluster.config.fields import suggest
from rollcluster.engines.eventloop import call_in_loop
from rollcluster.errors import ConfigError
from rollcluster.hooks import Function
from rollcluster.settings import Settings
from rollcluster.wire.messages import Interface

log = logging.getLogger("rollcluster")

# In the words of asyncio, uvloop, Django and asgiref, which have no common class for these.
_WANTS_LOOP = ("no running event loop",)
_WANTS_NO_LOOP = (
    "cannot be called from a running event loop",
    "event loop is already running",
    "while another loop is running",
    "cannot call this from an async context",
    "in the same thread as an async event loop",
)


@dataclass(frozen=True)
class Application:
    """What a release runs in its main pool: an app, a factory of apps, a function, or nothing."""

    app: Any = None
    factory: Callable[[], Any] | None = None
    function: Function | None = None
    in_loop: bool = False  # the factory was named as for uvicorn

    @property
    def serves_http(self) -> bool:
        return self.app is not None or self.factory is not None

    def build(self, settings: Settings) -> Any:
        """uvicorn calls a factory inside the event loop, and gunicorn outside.

        Only the result shows whether the app is ASGI. So we go by how it was named, and try the
        other way if it fails for that very reason.
        """
        if self.factory is None:
            return self.app
        if settings.interface == "wsgi":
            return self._call_factory()
        call_inside = functools.partial(call_in_loop, self._call_factory, settings)
        is_inside = self.in_loop or settings.interface == "asgi"
        try:
            return call_inside() if is_inside else self._call_factory()
        except Exception as error:
            signs = _WANTS_NO_LOOP if is_inside else _WANTS_LOOP
            if not any(sign in str(error) for sign in signs):
                raise
            log.info("calling the app's factory again, since it raised: %s", error)
        return self._call_factory() if is_inside else call_inside()

    def _call_factory(self) -> Any:
        assert self.factory
        app = self.factory()
        if not callable(app):
            raise ConfigError(f"the app factory returned {app!r}; make it return the app")
        warm_frameworks()
        return app


def from_factory(factory: Any, remedy: str) -> Application:
    if not callable(factory):
        raise ConfigError(
            f"{factory!r} is not an app factory; pass a function that returns the app"
        )
    if not accepts(factory, 0):
        if not accepts(factory, 2) and not accepts(factory, 3):
            raise ConfigError(f"the factory {_name(factory)} needs arguments; wrap it in a lambda")
        raise ConfigError(f"{_name(factory)} is an app, where an app factory belongs; {remedy}")
    if inspect.iscoroutinefunction(factory):
        raise ConfigError(f"the factory {_name(factory)} is async; do async set-up in lifespan")
    return Application(factory=factory)


def from_target(target: str, is_factory: bool) -> Application:
    """Import `module:name`, or `module:factory(arguments)`."""
    if not target:
        return Application()
    module_name, _, expression = target.partition(":")
    name, call = _parse(expression or "application", target)
    found: Any = import_module(module_name)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [name for name in dir(found) if not name.startswith("_")]
            remedy = suggest(part, public) or "write MODULE:APP, with the app's variable as APP"
            raise ConfigError(f"module {module_name!r} has no attribute {name!r}: {remedy}")
        found = getattr(found, part)
    if not callable(found):
        raise ConfigError(f"{target} is a {type(found).__name__}, not an app; name the app")
    is_app = accepts(found, 2) or accepts(found, 3)
    if call or is_factory or (not is_app and accepts(found, 0)):  # uvicorn, too, needs no flag
        remedy = "run it as MODULE:APP, with no --factory"
        return replace(from_factory(call(found) if call else found, remedy), in_loop=not call)
    if not is_app:
        raise ConfigError(
            f"{target} is not a WSGI or ASGI 3 app; if it makes one, write {target}(ARGUMENTS)"
        )
    return Application(app=found)


def import_module(name: str) -> Any:
    if name.endswith(".py") or "/" in name or not all(name.split(".")):
        dotted = name.removesuffix(".py").replace("/", ".").strip(".") or "MODULE"
        raise ConfigError(f"{name!r} is not a module name; write {dotted}")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports failed
        raise ConfigError(
            f"no module named {name!r} in {os.getcwd()}; check the name, or pass --chdir"
        ) from None


def interface_of(app: Any, settings: Settings) -> Interface:
    if settings.interface != "auto":
        return settings.interface
    if any(map(inspect.iscoroutinefunction, (app, type(app).__call__))):
        return "asgi"
    if accepts(app, 2) != accepts(app, 3):
        return "wsgi" if accepts(app, 2) else "asgi"
    if accepts(app, 2):  # an untyped wrapper, and not an async one
        return "wsgi"
    raise ConfigError(f"{_name(app)} is not a WSGI or ASGI app; return one from the factory")


def warm_frameworks() -> None:
    """Django loads its URLconf and views at the first request, so a broken one would pass."""
    if "django.apps" in sys.modules and sys.modules["django.apps"].apps.ready:
        from django.conf import settings
        from django.urls import get_resolver

        if getattr(settings, "ROOT_URLCONF", None):
            _ = get_resolver().reverse_dict


def _parse(expression: str, target: str) -> tuple[str, Callable[[Any], Any] | None]:
    try:
        node = ast.parse(expression, mode="eval").body
        if not isinstance(node, ast.Call):
            return ast.unparse(node), None
        args = [ast.literal_eval(argument) for argument in node.args]
        kwargs = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
    except (SyntaxError, ValueError):
        raise ConfigError(
            f"cannot read {target!r}; write MODULE:APP, or MODULE:FACTORY() with literal arguments"
        ) from None
    return ast.unparse(node.func), lambda factory: functools.partial(factory, *args, **kwargs)


def _name(thing: Any) -> str:
    thing = getattr(thing, "func", thing)
    return getattr(thing, "__name__", None) or f"this {type(thing).__name__}"
