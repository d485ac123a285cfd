"""This process's place in the cluster, as `rollcluster.worker`. The modules below run a worker."""

id = 0
"""The worker's slot in its pool, from 0. A successor has the id of its predecessor."""

generation = 0
"""The number of the release that this process runs, from 1. It is 0 outside a cluster."""

pool: str | None = None
"""`web`, `service:NAME`, `singleton:NAME` or `before_release`; None at import."""

draining: bool
"""True once the worker has been told to finish. Long responses and loops should then end."""

_has_started = False
_draining = False
_draining_is_watched = False


def __getattr__(name: str) -> bool:
    global _draining_is_watched
    if name != "draining":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _draining_is_watched = True
    return _draining
