"""Reads the settings file and the environment file."""

import io
import tomllib
from pathlib import Path
from typing import Any

from rollcluster.errors import ConfigError
from rollcluster.settings import MB

MAX_FILE_SIZE = 1 * MB


class Files:
    """Remembers each file as first read, so that all processes of a release see the same text."""

    def __init__(self, texts: dict[str, str | None] | None = None) -> None:
        self.texts = texts or {}

    def toml(self, path: str, *, required: bool) -> dict[str, Any]:
        try:
            return tomllib.loads(self._text(path, required))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid TOML: {error}") from None

    def variables(self, path: str) -> dict[str, str]:
        from dotenv import dotenv_values, parser  # 25 ms that most reloads need not pay

        text = self._text(path, required=True)
        for line in parser.parse_stream(io.StringIO(text)):
            if line.error or (line.key and line.value is None) or "\0" in line.original.string:
                written = line.original.string
                blank_lines = written[: len(written) - len(written.lstrip())].count("\n")
                number = line.original.line + blank_lines
                raise ConfigError(f"{path}, line {number}: expected NAME=value; correct the line")
        values = dotenv_values(stream=io.StringIO(text))
        return {name: value or "" for name, value in values.items()}

    def _text(self, path: str, required: bool) -> str:
        if path not in self.texts:
            self.texts[path] = _read(Path(path))
        text = self.texts[path]
        if text is None and required:
            raise ConfigError(f"{Path(path).absolute()} does not exist; correct the path")
        return text or ""


def _read(path: Path) -> str | None:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_SIZE + 1)
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > MAX_FILE_SIZE:
        raise ConfigError(f"{path} is larger than 1 MB; check that it is the right file")
    return text
