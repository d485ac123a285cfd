"""This process's place in the cluster, as `rollcluster.worker`."""

from rollcluster.app.context import context as _context

id: int
"""The worker's slot in its pool, from 0. A successor has its predecessor's. 0 at import."""

generation: int
"""The number of the release that this process runs, from 1. It is 0 outside a cluster."""

pool: str | None
"""`web`, `service:NAME`, `singleton:NAME` or `before_release`; None at import."""

draining: bool
"""True once the worker has been told to finish. Long responses and loops should then end."""


def __getattr__(name: str) -> object:
    match name:
        case "id":
            return _context.slot
        case "generation":
            return _context.generation
        case "pool":
            return _context.pool
        case "draining":
            _context.is_drain_watched = True
            return _context.is_draining
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
