"""Sets up `gunicorn.*` and `uvicorn.*`, the loggers that apps borrow, filter and reformat.

Under a peer's command they are as that peer makes them. Under `run` they lead to the cluster's log.
"""

import io
import json
import logging
import os
from typing import Any

from rollcluster.config.files import Files
from rollcluster.errors import ConfigError, RollclusterError
from rollcluster.logs.access import AccessHandler
from rollcluster.logs.handler import IndexHandler, LogHandler
from rollcluster.peers.active import LOGGING_KEYWORDS, peers
from rollcluster.settings import Settings


def set_up(settings: Settings, files: Files) -> None:
    needs_our_log = settings.log_file or settings.access_logfile or settings.access_log_format
    peers.writes_log = peers.command == "gunicorn" or (
        peers.command == "uvicorn" and not needs_our_log and settings.log_format == "text"
    )
    try:
        _configure(settings, files)
    except RollclusterError:
        raise
    except Exception as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        problem = " ".join(f"{type(error).__name__}: {error}{cause}".split())
        source = f" from {settings.log_config}" if settings.log_config else ""
        raise ConfigError(f"cannot set up logging{source}: {problem}; correct it") from None
    if not peers.writes_log:
        _lead_access_to_our_log(settings)
    elif settings.log_index:
        logging.getLogger(f"{peers.command}.error").addHandler(IndexHandler())


def _configure(settings: Settings, files: Files) -> None:
    cfg = peers.gunicorn and peers.gunicorn.cfg
    peers.gunicorn_log = _make_gunicorns(cfg, settings) if cfg else None
    path = settings.log_config
    if peers.command == "uvicorn" and peers.writes_log:
        keywords: dict[str, Any] = {"access_log": settings.access_log}
        if settings.log_level != "info":
            keywords["log_level"] = settings.log_level
        from_file = {"log_config": _read(path, files), "use_colors": None} if path else {}
        _configure_uvicorn(keywords | peers.uvicorn | from_file)
    elif path and not (cfg and (cfg.logconfig or cfg.logconfig_json)):
        from logging.config import dictConfig, fileConfig

        if isinstance(config := _read(path, files), dict):
            dictConfig({"version": 1, "disable_existing_loggers": False} | config)
        else:
            places = {"__file__": path, "here": os.path.dirname(path)}
            fileConfig(config, places, disable_existing_loggers=False)


def _make_gunicorns(cfg: Any, settings: Settings) -> Any:
    if not peers.writes_log:  # the master has the files, and `_configure` reads log_config
        cfg.set("errorlog", "-")
        cfg.set("accesslog", "-" if settings.logs_access else None)
        cfg.set("logconfig", None)
        cfg.set("logconfig_json", None)
    log = cfg.logger_class(cfg)
    error_log, access_log = map(logging.getLogger, ("gunicorn.error", "gunicorn.access"))
    if not peers.writes_log:
        _replace_stream(error_log, LogHandler())
        _replace_stream(access_log, AccessHandler(settings))
    elif peers.has_uvicorn_worker:
        for name, source in ("uvicorn.error", error_log), ("uvicorn.access", access_log):
            logger = logging.getLogger(name)
            logger.handlers, logger.propagate = source.handlers, False
            logger.setLevel(source.level)
        if peers.uvicorn.keys() & LOGGING_KEYWORDS:
            _configure_uvicorn({"log_config": None} | peers.uvicorn)
    return log


def _replace_stream(logger: logging.Logger, ours: logging.Handler) -> None:
    """Only the handler that gunicorn has added unasked, which it marks."""
    for handler in list(logger.handlers):
        if type(handler) is logging.StreamHandler and hasattr(handler, "_gunicorn"):
            logger.removeHandler(handler)
            logger.addHandler(ours)


def _configure_uvicorn(keywords: dict[str, Any]) -> None:
    from rollcluster.peers.uvicorn import set_up_logging  # a WSGI app need not load uvicorn

    set_up_logging(keywords)


def _lead_access_to_our_log(settings: Settings) -> None:
    for name in ("gunicorn.access", "uvicorn.access") if settings.logs_access else ():
        logger = logging.getLogger(name)
        if not logger.handlers:
            logger.addHandler(AccessHandler(settings))
            logger.setLevel(logging.INFO)
            logger.propagate = False


def _read(path: str, files: Files) -> dict[str, Any] | io.StringIO:
    text = files.text(path)
    if path.endswith(".json"):
        return dict(json.loads(text))
    if path.endswith((".yaml", ".yml")):
        import yaml  # whoever has such a file has PyYAML, as uvicorn needs it too

        return dict(yaml.safe_load(text))
    return io.StringIO(text)
