"""Reads the settings file and the environment file."""

import io
import os
from collections import ChainMap
from collections.abc import Callable, Mapping
from importlib.util import decode_source
from typing import Any

from rollcluster.errors import ConfigError
from rollcluster.settings import MB

MAX_FILE_SIZE = 1 * MB


class Files:
    """Remembers each file as first read, so that all processes of a release see the same text."""

    def __init__(self, texts: dict[str, str | None] | None = None) -> None:
        self.texts = texts or {}
        self.read_by_root: Mapping[str, str | None] = {}  # at the start, before the change of user
        self.warnings: list[str] = []

    def toml(self, path: str, *, required: bool) -> dict[str, Any]:
        if not (text := self.text(path, required=required)):
            return {}
        import tomllib  # most sites have no such file

        try:
            return tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid TOML: {error}") from None

    def variables(self, path: str, environ: Mapping[str, str], strict: bool) -> dict[str, str]:
        """What an environment file adds. `environ` wins over it, within `${NAME}` too."""
        from dotenv import parser, variables  # 25 ms that most reloads need not pay

        added: dict[str, str] = {}
        known, size = ChainMap(added, dict(environ)), 0
        for line in parser.parse_stream(io.StringIO(self.text(path))):
            if line.error or (line.key and line.value is None) or "\0" in line.original.string:
                written = line.original.string
                blank_lines = written[: len(written) - len(written.lstrip())].count("\n")
                number = line.original.line + blank_lines
                problem = f"{path}, line {number}: expected NAME=value; correct the line"
                if strict:
                    raise ConfigError(problem)
                self.warnings.append(problem)
            elif line.key and line.key not in environ:
                parts = variables.parse_variables(line.value or "")
                added[line.key] = "".join(part.resolve(known) for part in parts)
                size += len(added[line.key])
                if size > MAX_FILE_SIZE:
                    raise ConfigError(f"{path} gives over 1 MB, up to {line.key}; shorten it")
        return added

    def source(self, path: str) -> str:
        """A Python file, in the encoding that it declares."""
        return self.text(path, decode=decode_source)

    def pem(self, path: str) -> str:
        """The text around its blocks may be in any encoding."""
        return self.text(path, decode=lambda content: content.decode("latin-1"))

    def text(
        self, path: str, *, required: bool = True, decode: Callable[[bytes], str] | None = None
    ) -> str:
        if path not in self.texts:
            self.texts[path] = self._read(path, decode or _decode)
        if self.texts[path] is None and required:
            raise ConfigError(f"{os.path.abspath(path)} does not exist; correct the path")
        return self.texts[path] or ""

    def _read(self, path: str, decode: Callable[[bytes], str]) -> str | None:
        try:
            with open(path, "rb") as file:
                content = file.read(MAX_FILE_SIZE + 1)
        except FileNotFoundError:
            return None
        except OSError as error:
            if isinstance(error, PermissionError) and path in self.read_by_root:
                self.warnings.append(
                    f"only root can read {path}, so it applies as it was at the start; "
                    "to change it, stop the cluster and start it again"
                )
                return self.read_by_root[path]
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        if len(content) > MAX_FILE_SIZE:
            raise ConfigError(f"{path} is larger than 1 MB; check that it is the right file")
        try:
            return decode(content)
        except (UnicodeDecodeError, SyntaxError):
            raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _decode(content: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
