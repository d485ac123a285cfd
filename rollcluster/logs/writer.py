"""The cluster's one log writer. It has a thread, so a slow disk or pipe delays nothing else."""

import json
import logging
import os
import queue
import select
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from rollcluster.errors import ConfigError
from rollcluster.logs.line import ACCESS, AS_WRITTEN, INDEX_ONLY, Line, as_text
from rollcluster.logs.rotation import reopen
from rollcluster.settings import MB, Settings
from rollcluster.wire.channel import wait_for
from rollcluster.wire.messages import Logged

if TYPE_CHECKING:
    from rollcluster.logs.index import LogIndex

log = logging.getLogger("rollcluster")

MAX_BACKLOG = 32 * MB
_LINE_OVERHEAD = 400
_BATCH = 1000
_MODE = 0o640
_FINISH_TIMEOUT = 5

Opener = Callable[[str], int]
Entry = tuple[int, Line]  # with its level


def open_log(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, _MODE)


class Output:
    def __init__(self, path: str | None, standard_fd: int, opener: Opener) -> None:
        self._path = os.path.abspath(path) if path and path != "-" else None
        try:
            self.fd = opener(self._path) if self._path else standard_fd
        except OSError as error:
            raise ConfigError(
                f"cannot write the log {self._path}: {error.strerror}; choose another path"
            ) from None
        self._fds = [self.fd]

    def capture_output(self) -> None:
        """Make it standard output and error too, which templates inherit."""
        if self._path:
            for fd in 1, 2:
                os.dup2(self.fd, fd)
                self._fds.append(fd)

    def reopen(self) -> None:
        if not self._path:
            return
        try:
            for fd in self._fds:
                reopen(self._path, fd, _MODE)
        except OSError as error:
            log.error("cannot reopen a log, so the old file stays in use: %s", error)

    def write(self, lines: list[str]) -> None:
        data = memoryview("".join(lines).encode(errors="backslashreplace"))
        with suppress(OSError):  # a full disk or a closed pipe must not stop the cluster
            while data:
                try:
                    data = data[os.write(self.fd, data) :]
                except BlockingIOError:  # whoever shares the pipe has made it non-blocking
                    wait_for(self.fd, select.POLLOUT, None)


class LogWriter(logging.Handler):
    def __init__(self, settings: Settings, opener: Opener) -> None:
        super().__init__()
        self._cluster = ""
        self._generation = 0
        self._json = settings.log_format == "json"
        self._main = self._access = Output(settings.log_file, 2, opener)
        if settings.capture_output:
            self._main.capture_output()
        if settings.access_logfile:
            self._access = Output(settings.access_logfile, 1, opener)
        self._colour = os.isatty(self._main.fd) and "NO_COLOR" not in os.environ
        self._index: LogIndex | None = None
        self._queue: queue.SimpleQueue[Entry | Callable[[], object]] = queue.SimpleQueue()
        # Each of these is written by one thread only.
        self._queued = self._written = self._dropped = self._reported = 0
        self._thread = threading.Thread(target=self._write, name="log writer", daemon=True)
        self._thread.start()
        logging.root.addHandler(self)
        log.setLevel(settings.log_level.upper())

    def name_cluster(self, name: str) -> None:
        self._cluster = name

    def release_took_over(self, generation: int, settings: Settings) -> None:
        self._generation = generation
        log.setLevel(settings.log_level.upper())

    def open_index(self, settings: Settings) -> None:
        if settings.log_index:
            from rollcluster.logs import index  # SQLite takes memory that most masters can keep

            self._index = index.LogIndex(settings.log_index, settings.log_index_level)

    def emit(self, record: logging.LogRecord) -> None:
        message = Logged(record.created, record.levelno, record.name, self.format(record))
        self.put(message, os.getpid(), "master", self._generation)

    def put(self, message: Logged, pid: int | None, worker: str, generation: int) -> None:
        if self._queued - self._written > MAX_BACKLOG:
            self._dropped += 1
            return
        self._queued += len(message.text) + _LINE_OVERHEAD
        line: Line = {
            "time": message.time,
            "level": logging.getLevelName(message.level).lower(),
            "cluster": self._cluster,
            "worker": worker,
            "generation": generation,
            "pid": pid,
            "logger": message.logger,
            "message": message.text,
        }
        self._queue.put((message.level, line | (message.fields or {})))

    def reopen(self) -> None:
        for output in {self._main, self._access}:
            self._queue.put(output.reopen)

    def flush(self) -> None:
        """Wait until what is queued has been written."""
        if self._thread.is_alive():
            written = threading.Event()
            self._queue.put(written.set)
            written.wait(_FINISH_TIMEOUT)

    def finish(self) -> None:
        self._queue.put(sys.exit)  # which ends only the thread that calls it
        self._thread.join(_FINISH_TIMEOUT)

    def _write(self) -> None:
        """The queue has lines, and functions to call once the lines before them are written."""
        while True:
            batch = [self._queue.get() for _ in range(min(self._queue.qsize(), _BATCH) or 1)]
            entries = [item for item in batch if isinstance(item, tuple)]
            try:
                self._write_entries(entries)
            except Exception as error:  # this thread must live, or nothing is logged again
                self._main.write([f"cannot write or index {len(entries)} lines: {error!r}\n"])
            self._written += sum(len(line["message"]) + _LINE_OVERHEAD for _, line in entries)
            for function in filter(callable, batch):
                function()
            if (dropped := self._dropped - self._reported) and self._queue.empty():
                self._reported += dropped
                log.warning("%d log lines were dropped because the output was blocked", dropped)

    def _write_entries(self, entries: list[Entry]) -> None:
        texts: dict[Output, list[str]] = {}
        for _, line in entries:
            if not line.pop(INDEX_ONLY, False):
                output = self._access if line["logger"] == ACCESS else self._main
                texts.setdefault(output, []).append(self._render(line, output) + "\n")
        for output, batch in texts.items():
            output.write(batch)
        if self._index:
            self._index.add(entries)

    def _render(self, line: Line, output: Output) -> str:
        is_as_written = line.pop(AS_WRITTEN, False)
        if self._json:
            stamp = datetime.fromtimestamp(line["time"], UTC).isoformat(timespec="milliseconds")
            return json.dumps(line | {"time": stamp})
        if is_as_written:
            return str(line["message"])
        return as_text(line, self._colour and output is self._main)
