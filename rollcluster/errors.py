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


class LockError(CacheError):
    """A lock cannot be used in that way, such as released by one who does not hold it."""


class LockTimeout(LockError, TimeoutError):
    """Another held the lock for as long as the caller would wait."""


class TaskError(RollclusterError):
    """The base of the exceptions of `call` and `map`."""


class UnknownTask(TaskError):
    """No service has a task of that name."""


class ServiceStopped(TaskError):
    """The service is declared, but has been stopped. The task did not start."""


class TaskTimeout(TaskError, TimeoutError):
    """There was no answer in time. A task that had not started never will."""


class TaskFailed(TaskError):
    """The task raised. `type` is the name of its exception, and `traceback` is the worker's."""

    def __init__(self, message: str, type: str = "", traceback: str = "") -> None:
        super().__init__(message)
        self.type = type
        self.traceback = traceback
        if traceback:
            self.add_note(f"In the worker:\n{traceback}")


class WorkerLost(TaskError):
    """The worker, or its host, went away. The task may have run in part, or whole."""


class QueueFull(TaskError):
    """Too much work waits for that service. The task did not start."""


class PayloadTooLarge(TaskError):
    """A payload or a result is over the limit."""


class BadPayload(TaskError, ValueError):
    """A payload cannot be encoded, or a result cannot be decoded."""
