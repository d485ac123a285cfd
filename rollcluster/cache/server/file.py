"""Keeps a copy of the cache in `cache_file`: appends the changes, and compacts when they add up.

A log is compacted at one and a half times the cache's size. Meanwhile changes go to both logs, and
may amount to a fifth of what has been copied. So the two never take three times that size.
"""

import asyncio
import errno
import fcntl
import logging
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from rollcluster.cache.server.log import BATCH_SIZE, Log, LogBatch, StoredChange, batches_of, stored
from rollcluster.cache.state import CacheChange, CacheState, NotYet
from rollcluster.common.background import spawn
from rollcluster.errors import CacheFull, ConfigError
from rollcluster.settings import MB
from rollcluster.wire import cache as wire

log = logging.getLogger("rollcluster")

_SPARE = 256 * 1024  # of disk, for deletions, which are never refused
_ALLOWANCE = 4 * MB  # so that a small cache is not compacted all the time
_SYNC_EVERY = 32 * MB  # of a compaction, so that writes never wait for one long sync
_RETRY_AFTER = 2.0
_OPTIONS_EVERY = 5.0  # a batch holds those of all stores, of which there may be thousands
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class FileState(msgspec.Struct):
    path: str
    lock: int | None = None
    log: Log | None = None  # None while the path leads to no file of ours
    is_behind: bool = False  # the log lacks changes, until it is written anew
    refusal: str | None = None  # why saves are refused until then

    def fds(self) -> list[int]:
        return [fd for fd in (self.lock, self.log.fd if self.log else None) if fd is not None]


class CacheFile:
    def __init__(
        self, file: FileState, state: CacheState, options: dict[str, wire.Options]
    ) -> None:
        self.path = file.path
        self._file = file
        self._state = state
        self._limits = state.limits
        self._options = options
        self._options_due: float | None = None
        self._pending: list[StoredChange] = []
        self._pending_size = 0
        self._is_short_of_space = False
        self._has_complained = self._was_lost = False  # since it was last written anew
        self._compaction: asyncio.Task[None] | None = None
        self._next: Log | None = None  # during a compaction
        self._headroom = 0  # how many bytes of changes the compaction still allows
        self._retry_at = 0.0

    # Beginning and ending

    def open(self) -> Log:
        """Raises ConfigError."""
        self._take_lock()
        self._file.log = Log(_open_private(self.path))
        return self._file.log

    def start(self, is_current: bool) -> None:
        """Go on from where the log has been read to, if that describes the cache."""
        if is_current and self._file.log:
            self._file.log.cut()
        else:
            self._file.is_behind = True
            self._rewrite()

    def carry_on(self, is_current: bool) -> None:
        """For a cache that is already serving. `is_current` if the last master kept this file."""
        self._file.is_behind = True
        try:
            found = self.open()
        except ConfigError as error:
            self._complain(str(error))
        else:
            self._file.is_behind = not (is_current and found.skip_to_end())

    def set_aside(self, suffix: str) -> str:
        """Keep what is there, as it may be something else, and return its new path."""
        os.replace(self.path, self.path + suffix)
        self._let_go_of_log()
        self.open()
        return self.path + suffix

    def hand_over(self) -> FileState:
        self._flush(with_options=True)
        return self._file

    def bring_up_to_date(self) -> None:
        self._flush(with_options=True)
        if self._compaction:
            self._compaction.cancel()
            self._compaction = self._next = None
            with suppress(OSError):
                os.unlink(self.path + ".new")
        self._check_path()
        if self._file.is_behind:
            self._rewrite()

    def close(self) -> None:
        self.bring_up_to_date()
        if current := self._file.log:
            try:
                current.cut()
                os.fdatasync(current.fd)
            except OSError as error:
                self._fall_behind(error)
        for fd in self._file.fds():
            os.close(fd)

    # Changes

    def admit(self, size: int) -> None:
        """Make sure of the disk space for an entry, beside all that has been promised."""
        file, cause = self._file, self._file.refusal
        if file.log and not file.is_behind:
            try:
                file.log.preallocate(size + self._pending_size + self._limits.reserved + _SPARE)
            except OSError as error:
                self._is_short_of_space, cause = True, error.strerror
                self._complain(
                    f"the cache_file {self.path} cannot grow: {cause}; saves raise CacheFull"
                )
        if cause:
            raise CacheFull(
                f"cannot write to the cache_file {self.path}: {cause}; "
                "free some of its disk, or delete entries"
            )
        if self._compaction and size > self._headroom:
            raise NotYet("the cache_file to be compacted; check its disk")

    def record(self, change: CacheChange) -> None:
        store, key, entry = change.store, change.key, change.entry
        size = wire.cost(key or 0, entry.value if entry else 0) + len(store)
        self._pending.append(stored(store, key, entry))
        self._pending_size += size
        if entry is not None:
            self._headroom -= size

    def note_new_options(self) -> None:
        self._options_due = self._options_due or time.monotonic() + _OPTIONS_EVERY

    def flush_if_large(self) -> None:
        """Call this between requests, so that each batch ends in a state that the cache had."""
        if self._pending_size >= BATCH_SIZE:
            self._flush()
            self._compact_if_due()

    def tick(self) -> None:
        self._check_path()
        self._flush(with_options=time.monotonic() > (self._options_due or 0))
        self._compact_if_due()

    def _flush(self, with_options: bool = False) -> None:
        batch, self._pending, self._pending_size = LogBatch(self._pending), [], 0
        if with_options and self._options_due:
            batch.options, self._options_due = self._options, None
        if not batch.changes and batch.options is None:
            return
        if self._next:
            try:
                self._next.append(batch)
            except OSError:
                self._next = None  # which ends the compaction
        if self._file.log and not self._file.is_behind:
            try:
                self._file.log.append(batch)
            except OSError as error:
                self._fall_behind(error)

    # Writing it anew

    def _compact_if_due(self) -> None:
        file, allowance = self._file, 0 if self._is_short_of_space else _ALLOWANCE
        is_due = file.is_behind or (file.log and self._is_long(file.log.end - allowance))
        if is_due and not self._compaction and time.monotonic() > self._retry_at:
            self._headroom = _ALLOWANCE
            self._compaction = spawn(self._compact())

    def _is_long(self, size: int) -> bool:
        return size > 1.5 * self._limits.size + 4096

    async def _compact(self) -> None:
        """The new log gets every entry in turn, and meanwhile all changes too."""
        for in_place in False, True:
            try:
                self._flush()
                with self._writing_anew(in_place) as new:
                    self._next, synced = new, 0
                    for batch, size in batches_of(self._state):
                        new.append(batch)
                        self._headroom += size // 5
                        if new.end > synced + _SYNC_EVERY:
                            await asyncio.to_thread(os.fdatasync, new.fd)
                            synced = new.end
                        await asyncio.sleep(0)
                        self._flush()
                    new.append(LogBatch(options=self._options, is_whole=True))
                    await asyncio.to_thread(os.fdatasync, new.fd)
                    if self._next is None:
                        raise OSError(errno.EIO, "a write has failed")
                break
            except (OSError, ConfigError) as error:
                self._next, self._retry_at = None, time.monotonic() + _RETRY_AFTER
                if in_place or not self._must_write_in_place(error):
                    break
        self._next = self._compaction = None

    def _rewrite(self) -> None:
        for in_place in False, True:
            try:
                with self._writing_anew(in_place) as new:
                    new.append_whole(self._state, self._options)
                    os.fdatasync(new.fd)
                return
            except (OSError, ConfigError) as error:
                if in_place or not self._must_write_in_place(error):
                    return

    def _must_write_in_place(self, error: OSError | ConfigError) -> bool:
        """After a failure: whether the old log's own space is all that there is, and will do."""
        file = self._file
        is_full = isinstance(error, OSError) and error.errno in _NO_ROOM
        is_needed = is_full and (file.is_behind or self._is_short_of_space)
        if is_needed and file.log and self._is_long(os.fstat(file.log.fd).st_size):
            return True
        cause = error.strerror if isinstance(error, OSError) else str(error)
        if is_full and file.is_behind:
            file.refusal = cause
        state = "lacks the latest changes" if file.is_behind else "keeps growing"
        self._complain(f"the cache_file {self.path} {state}, as it cannot be written anew: {cause}")
        return False

    @contextmanager
    def _writing_anew(self, in_place: bool) -> Iterator[Log]:
        """The new log replaces the old if the body succeeds."""
        file = self._file
        old = file.log or self._reopen()
        new = Log(os.dup(old.fd) if in_place else _open_private(self.path + ".new"))
        try:
            if in_place:  # over the old one, so that nobody else can take its space meanwhile
                file.is_behind, file.refusal = True, os.strerror(errno.ENOSPC)
            else:
                new.cut()
            new.begin()
            yield new
            if in_place:
                new.cut()
            else:
                os.replace(self.path + ".new", self.path)
        except BaseException as error:
            os.close(new.fd)
            if isinstance(error, OSError):
                with suppress(OSError):
                    os.unlink(self.path + ".new")
            raise
        if self._has_complained or self._was_lost:
            log.info("the cache_file %s is up to date again", self.path)
        self._let_go_of_log()
        file.log, file.is_behind, file.refusal = new, False, None
        self._has_complained = self._was_lost = self._is_short_of_space = False

    def _reopen(self) -> Log:
        found = self.open()
        if not os.fstat(found.fd).st_size:
            return found
        log.warning("what was in the cache_file's place is kept as %s", self.set_aside(".replaced"))
        return self._file.log or found

    # Trouble

    def _check_path(self) -> None:
        """Another program may have removed, replaced or emptied the file, or removed its lock."""
        file = self._file
        if file.log is None or (file.is_behind and self._compaction):
            return
        with suppress(ConfigError):
            self._take_lock()
            if _leads_to(self.path, file.log.fd) and (file.is_behind or file.log.is_intact()):
                return
        log.warning(
            "the cache_file %s was removed or replaced, and will be written again", self.path
        )
        self._let_go_of_log()
        file.is_behind = True
        file.refusal = self._next = None
        self._was_lost = True

    def _take_lock(self) -> None:
        old = self._file.lock
        if old is None or not _leads_to(self.path + ".lock", old):
            self._file.lock = _lock(self.path)
            if old is not None:
                os.close(old)

    def _let_go_of_log(self) -> None:
        if old := self._file.log:
            self._file.log = None
            # The last close of a large file that has no name any more takes long.
            asyncio.get_running_loop().run_in_executor(None, os.close, old.fd)

    def _fall_behind(self, error: OSError) -> None:
        self._file.is_behind, self._file.refusal = True, error.strerror
        self._complain(
            f"cannot write to the cache_file {self.path}: {error.strerror}; saves raise CacheFull"
        )

    def _complain(self, text: str) -> None:
        """Once, until the file has been written anew."""
        if not self._has_complained:
            self._has_complained = True
            log.error("%s", text)


def check(path: str, is_ours: bool) -> None:
    """Raise ConfigError unless a master could use this file. `is_ours` if the running one does."""
    path = os.path.realpath(path)
    os.close(_open_private(path + ".lock") if is_ours else _lock(path))


def _leads_to(path: str, fd: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(fd))
    except OSError:
        return False


def _lock(path: str) -> int:
    os.close(_open_private(path))  # so that a wrong path gets no lock file
    fd = _open_private(path + ".lock")
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(fd)
        if isinstance(error, BlockingIOError):
            raise ConfigError(
                f"another cluster uses the cache_file {path}; stop it, or choose another file"
            ) from None
        raise ConfigError(f"cannot lock the cache_file {path}: {error.strerror}") from None
    return fd


def _open_private(path: str) -> int:
    """Workers unpickle what is in the file, so nobody else may have had a hand in it."""
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    except OSError as error:
        raise ConfigError(f"cannot open the cache_file {path}: {error.strerror}") from None
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
        os.close(fd)
        raise ConfigError(
            f"{path} is not a regular file of the cluster's user; chown it, or choose another "
            "cache_file"
        )
    os.fchmod(fd, 0o600)
    return fd
