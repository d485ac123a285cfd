"""Keeps a copy of the cache in `cache_file`: appends the changes, and compacts when they add up."""

import asyncio
import fcntl
import logging
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rollcluster.cache.server.log import BATCH_SIZE, Log, LogBatch, StoredChange, batches_of, stored
from rollcluster.cache.state import CacheState
from rollcluster.common.background import spawn
from rollcluster.errors import CacheFull, ConfigError
from rollcluster.settings import MB
from rollcluster.wire import cache as wire

log = logging.getLogger("rollcluster")

_SPARE = 256 * 1024  # of disk, for deletions, which are never refused
_RETRY_AFTER = 2.0


class CacheFile:
    def __init__(self, path: str, state: CacheState[int]) -> None:
        self.path = os.path.realpath(path)
        self._state = state
        self._options: dict[str, wire.Options] = {}
        self._pending: list[StoredChange] = []
        self._pending_size = 0
        self._problem: str | None = None  # why the log lacks changes, until it is written anew
        self._is_short_of_space = False
        self._next: Log | None = None  # during a compaction
        self._compaction: asyncio.Task[None] | None = None
        self._retry_at = 0.0
        try:
            os.close(_open_private(self.path))  # so that a wrong path gets no lock file
            self._lock = _open_private(self.path + ".lock")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.log = Log(_open_private(self.path))
        except BlockingIOError:
            raise ConfigError(
                f"another cluster uses the cache_file {path}; stop it, or choose another file"
            ) from None
        except OSError as error:
            raise ConfigError(f"cannot open the cache_file {path}: {error.strerror}") from None

    @property
    def is_empty(self) -> bool:
        return os.fstat(self.log.fd).st_size == 0

    def start(self, options: dict[str, wire.Options], is_current: bool) -> None:
        """Go on from where the log has been read to, if that describes the cache."""
        self._options = options
        if is_current:
            self.log.cut()
        else:
            self._rewrite()

    def set_aside(self) -> str:
        """Keep a file that cannot be read, as it may be something else, and return its new path."""
        os.replace(self.path, aside := self.path + ".unreadable")
        os.close(self.log.fd)
        self.log = Log(_open_private(self.path))
        return aside

    def admit(self, size: int) -> None:
        """Make sure of the disk space for an entry, beside all that has been promised."""
        if self._problem is None:
            try:
                self.log.preallocate(size + self._pending_size + self._state.reserved + _SPARE)
                return
            except OSError as error:
                self._is_short_of_space, cause = True, error.strerror
        raise CacheFull(
            f"cannot write to the cache_file {self.path}: {self._problem or cause}; "
            "free some of its disk, or delete entries"
        )

    def record(self, change: wire.Change) -> None:
        store, key, entry, _ = change
        self._pending.append(stored(store, key, entry))
        self._pending_size += wire.cost(key or 0, entry or 0) + len(store)

    def record_options(self, options: dict[str, wire.Options]) -> None:
        self._options = options
        self._append(LogBatch(options=options))

    def flush(self, unless_small: bool = False) -> None:
        """Call this between requests, so that each batch ends in a state that the cache had."""
        if unless_small and self._pending_size < BATCH_SIZE:
            return
        if self._pending:
            batch, self._pending, self._pending_size = LogBatch(self._pending), [], 0
            self._append(batch)
        is_wanted = self._problem or self._is_mostly_history(
            0 if self._is_short_of_space else 4 * MB
        )
        if is_wanted and not self._compaction and time.monotonic() > self._retry_at:
            self._compaction = spawn(self._compact())

    def close(self) -> None:
        if self._pending:
            self._append(LogBatch(self._pending))
        if self._compaction:
            self._compaction.cancel()
        with suppress(OSError):
            os.unlink(self.path + ".new")
        if self._problem:
            self._rewrite()
        try:
            self.log.cut()
            os.fdatasync(self.log.fd)
        except OSError as error:
            self._note_problem(error)
        os.close(self.log.fd)
        os.close(self._lock)

    def _append(self, batch: LogBatch) -> None:
        if self._next:
            try:
                self._next.append(batch)
            except OSError:
                self._next = None  # which ends the compaction
        if self._problem is None:
            try:
                self.log.append(batch)
            except OSError as error:
                self._note_problem(error)

    def _is_mostly_history(self, allowance: int) -> bool:
        return self.log.end > 2 * self._state.size + allowance + 4096

    def _rewrite(self) -> None:
        try:
            with self._writing_anew() as new:
                new.append_whole(self._state, self._options)
                os.fdatasync(new.fd)
        except OSError as error:
            self._give_up_log(error)

    async def _compact(self) -> None:
        """The new log gets every entry in turn, and meanwhile all changes too."""
        try:
            self.flush()
            with self._writing_anew() as new:
                self._next, copied = new, 0
                for batch in batches_of(self._state):
                    before = new.end
                    new.append(batch)
                    copied += new.end - before
                    if 2 * copied >= new.end - BATCH_SIZE:  # or a flood of writes would outrun us
                        await asyncio.sleep(0)
                        self.flush()
                new.append(LogBatch(options=self._options, is_whole=True))
                await asyncio.to_thread(os.fdatasync, new.fd)
                if self._next is None:
                    raise OSError(0, "a write has failed")
        except OSError as error:
            self._retry_at = time.monotonic() + _RETRY_AFTER
            if self._is_short_of_space and self._is_mostly_history(0):
                self._give_up_log(error)  # its space is all that there is for the new one
                self._retry_at = 0
        finally:
            self._next = self._compaction = None

    @contextmanager
    def _writing_anew(self) -> Iterator[Log]:
        """The new log replaces the old if the body succeeds."""
        new = Log(_open_private(self.path + ".new"))
        try:
            new.cut()
            new.begin()
            yield new
            os.replace(self.path + ".new", self.path)
        except OSError:
            with suppress(OSError):
                os.unlink(self.path + ".new")
            raise
        else:
            if self._problem:
                log.info("the cache_file %s is up to date again", self.path)
            self.log, new = new, self.log
            self._problem, self._is_short_of_space = None, False
        finally:
            os.close(new.fd)

    def _give_up_log(self, error: OSError) -> None:
        self.log = Log(self.log.fd)
        self._note_problem(error)
        with suppress(OSError):
            self.log.cut()

    def _note_problem(self, error: OSError) -> None:
        if self._problem is None:
            log.error(
                "cannot write to the cache_file %s: %s; saves raise CacheFull until that works",
                self.path,
                error.strerror,
            )
        self._problem, self._is_short_of_space = error.strerror, True


def check(path: str, is_ours: bool) -> None:
    """Raise ConfigError unless a master could use this file. `is_ours` if the running one does."""
    path = os.path.realpath(path)
    try:
        os.close(_open_private(path))
        with open(_open_private(path + ".lock"), "rb") as lock:
            if not is_ours:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(
            f"another cluster uses the cache_file {path}; stop it, or choose another file"
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot open the cache_file {path}: {error.strerror}") from None


def _open_private(path: str) -> int:
    """Workers unpickle what is in the file, so nobody else may have had a hand in it."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
        os.close(fd)
        raise ConfigError(
            f"{path} is not a regular file of the cluster's user; chown it, or choose another "
            "cache_file"
        )
    os.fchmod(fd, 0o600)
    return fd
