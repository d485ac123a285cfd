"""`rollcluster.conf`: the app's own settings, read-only."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from rollcluster.config.load import load


class Conf(Mapping[str, Any]):
    """The app's own settings, from `[conf]` in the settings file. They are read-only.

    Read a key as `conf.name` or `conf["name"]`. A table reads the same way, and a list is a tuple.
    """

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = values

    def _loaded(self) -> Mapping[str, Any]:
        if self._values is None:  # outside a cluster
            self._values = load({}, os.environ).settings.conf
        return self._values

    def __getitem__(self, key: str) -> Any:
        return _frozen(self._loaded()[key])

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self:
            raise AttributeError(
                f"conf has no key {key!r}; add it under [conf] in rollcluster.toml"
            )
        return self[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded())

    def __len__(self) -> int:
        return len(self._loaded())

    def __repr__(self) -> str:
        return f"Conf(keys={list(self)})"  # the values may be secrets


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return Conf(value)
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def publish(values: Mapping[str, Any]) -> None:
    Conf.__init__(conf, values)  # a method would hide a key of its name


conf = Conf()
