"""The `rollcluster_local` fixture, which pytest finds by itself."""

from collections.abc import Iterator

import pytest


@pytest.fixture
def rollcluster_local(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Give the test empty, private stores, and run its task calls inline."""
    from rollcluster.app.context import context
    from rollcluster.cache.client import lifecycle

    monkeypatch.setattr(context, "_locate", None)
    monkeypatch.setattr(context, "inline_services", {})  # the settings file declares them
    with lifecycle.isolated():
        yield
