"""Every exception that rollcluster raises. Messages give the cause and the remedy."""


class RollclusterError(Exception):
    """The base of all rollcluster's exceptions."""

    exit_code = 1


class ConfigError(RollclusterError):
    """A setting, a flag or the way of launching is wrong."""

    exit_code = 2


class AppError(RollclusterError):
    """The app failed to import, to start or to pass its health check."""

    exit_code = 3

    def __init__(self, reason: str, traceback: str = "") -> None:
        super().__init__(reason)
        self.traceback = traceback


class NotRunning(RollclusterError):
    """There is no cluster to address."""


class CacheError(RollclusterError):
    """The base of the cache's exceptions."""


class CacheFull(CacheError):
    """The value does not fit. Nothing was changed."""


class CacheUnavailable(CacheError):
    """The master did not answer in time. A write that raises this may still take effect."""


class CacheValueError(CacheError, ValueError):
    """An id, a value or a lifetime is not one that the cache can hold. Nothing was changed."""
