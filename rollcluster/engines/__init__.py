"""One adapter for each HTTP server that we embed. Their private names stay in here."""

import pkgutil
from contextlib import suppress
from typing import TYPE_CHECKING, get_args

from rollcluster.common import native
from rollcluster.errors import ConfigError
from rollcluster.settings import Settings
from rollcluster.wire.messages import Interface

if TYPE_CHECKING:
    from rollcluster.engines.base import HttpEngine

# The first for each interface is its default.
_ADAPTERS = {
    "asgi": {"uvicorn": "uvicorn.engine:UvicornEngine"},
    "wsgi": {
        "gunicorn": "wsgi.engine:WsgiEngine",
        "gevent": "gevent.engine:GeventEngine",
        "gevent-websocket": "gevent.websocket:GeventWebSocketEngine",
    },
}
_REMEDIES = {
    "gevent": "gevent is not installed; install rollcluster's `gevent` extra, or gevent itself",
    "geventwebsocket": "gevent-websocket is not installed; install it, or use the engine gevent",
}


def patch(settings: Settings) -> None:
    """Before the app's import: make the standard library cooperative, if the engine wants that."""
    if settings.engine.startswith("gevent"):
        engine_for("wsgi", settings)  # which explains what is missing
        from gevent import monkey

        if not monkey.is_module_patched("socket"):
            monkey.patch_all()


def engine_for(interface: Interface, settings: Settings) -> "type[HttpEngine]":
    adapters = _ADAPTERS[interface]
    name = next(iter(adapters)) if settings.engine == "auto" else settings.engine
    if name not in adapters:
        raise ConfigError(f"{name} cannot serve this {interface.upper()} app; use engine auto")
    if interface == "asgi" and settings.threads > 1:
        raise ConfigError("threads applies to WSGI apps, and this one is ASGI; remove the setting")
    if name == "gunicorn" and native.is_patched():  # by the app, so its threads are greenlets
        name = "gevent"
    try:
        engine: type[HttpEngine] = pkgutil.resolve_name(f"{__name__}.{adapters[name]}")
    except ImportError as error:
        if remedy := _REMEDIES.get(error.name or ""):
            raise ConfigError(remedy) from None
        if name == (error.name or "").partition(".")[0] == "uvicorn":
            raise unsupported(name, str(error).partition(" (")[0]) from None
        raise
    engine.check(settings)
    return engine


def unsupported(library: str, problem: str) -> ConfigError:
    """For a release of an engine's library that has changed what we rely on."""
    from importlib.metadata import version

    return ConfigError(
        f"this rollcluster cannot run on {library} {version(library)}: {problem}; "
        f"upgrade rollcluster, or install the {library} that you had before"
    )


def preload(known: Interface | None, likely: Interface | None, settings: Settings) -> None:
    """Import engines in the template. What a factory makes is not known until a worker calls it."""
    if known:
        engine_for(known, settings)
        return
    for interface in [likely] if likely else get_args(Interface):
        with suppress(ConfigError):
            engine_for(interface, settings)


# mypy: disable-error-code="import-untyped"
