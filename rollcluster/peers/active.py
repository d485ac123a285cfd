"""What this process has of the peers. `Configuration.apply` sets it, and workers inherit it."""

from typing import Any

LOGGING_KEYWORDS = {"log_config", "log_level", "access_log", "use_colors"}  # of uvicorn's Config


class ActivePeers:
    def __init__(self) -> None:
        self.command = "run"  # or "gunicorn", or "uvicorn"
        self.gunicorn: Any = None  # gunicorn's Application, if any of its options is in use
        self.gunicorn_log: Any = None  # its `cfg.logger_class(cfg)`
        self.worker: Any = None  # what gunicorn's hooks get as this worker
        self.uvicorn: dict[str, Any] = {}  # the keywords of uvicorn's Config that were given
        self.writes_log = False  # the peer's handlers do, in the peer's form

    @property
    def has_gunicorn_hooks(self) -> bool:
        return self.command == "gunicorn" or bool(self.gunicorn and self.gunicorn.location)

    @property
    def has_uvicorn_worker(self) -> bool:
        return bool(self.gunicorn and self.gunicorn.worker_kind == "uvicorn")


peers = ActivePeers()
