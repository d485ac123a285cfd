"""How the master's own steps report that they have failed."""

import logging

from rollcluster.wire.messages import Failure

log = logging.getLogger("rollcluster")


class ReleaseError(Exception):
    def __init__(self, failure: Failure | str) -> None:
        """A bare reason blames the code, so that no worker is stopped to make way for a retry."""
        self.failure = Failure(failure, cause="code") if isinstance(failure, str) else failure
        super().__init__(self.failure.reason)


def failure_of(error: Exception) -> Failure:
    """One that nobody expects is logged, with its traceback."""
    if isinstance(error, ReleaseError):
        return error.failure
    if isinstance(error, OSError):
        return Failure(f"the master lacks a resource: {error.strerror}", exit_code=1, cause="code")
    log.error("the master failed", exc_info=error)
    return Failure(f"the master failed: {error!r}; see its log", exit_code=1, cause="code")
