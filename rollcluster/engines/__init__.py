"""One adapter for each HTTP server that we embed. Their private names stay in here."""

from typing import TYPE_CHECKING, get_args

from rollcluster.errors import ConfigError
from rollcluster.settings import Settings
from rollcluster.wire.messages import Interface

if TYPE_CHECKING:
    from rollcluster.engines.base import HttpEngine


def engine_for(interface: Interface, settings: Settings) -> "type[HttpEngine]":
    if interface == "wsgi":
        from rollcluster.engines.gunicorn import GunicornEngine

        return GunicornEngine
    if settings.threads > 1:
        raise ConfigError("threads applies to WSGI apps, and this one is ASGI; remove the setting")
    from rollcluster.engines.uvicorn import UvicornEngine

    return UvicornEngine


def preload(interface: Interface | None, settings: Settings) -> None:
    """Import engines in the template. What a factory makes is not known until a worker calls it."""
    for each in [interface] if interface else get_args(Interface):
        if each == "wsgi" or settings.threads == 1:
            engine_for(each, settings)
