"""Writes the shared memory that `cache.memory` describes. A handle is a record's offset.

A record is in a hash chain, in its store's list, and, if it has a lifetime, in the list for the
second in which that ends. Those lists form a wheel, which goes round in about four hours.

Clearing a store moves its list to that of the dead, which `tidy` removes bit by bit. Until then a
record is known to be dead by its version, which is not above that of the clear.
"""

import array
import mmap
import os
import secrets
import threading
from collections.abc import Iterator

import msgspec
from xxhash import xxh3_64_intdigest

from rollcluster.cache import memory
from rollcluster.cache.memory import BUCKET_MASK, HEADS, NAME_AT, RECORD, STAMPS_SIZE
from rollcluster.cache.server.arena import Arena, ArenaState, block_size
from rollcluster.cache.server.lists import Lists
from rollcluster.common.descriptors import memory_file
from rollcluster.wire.cache import Entry, Key, Value, entry_of, parts_of

_BYTES_PER_HEAD = 256  # of cache_max_size, so that a chain has under two of the smallest entries
_MAX_CHANCES = 3
_MAX_REPRIEVES = 64  # for one eviction, since every entry may have been read
_TIDY_STEPS = 200
_MAX_COUNTED = 5000  # a few milliseconds

_VERSION, _IN_STORE, _IN_WHEEL = 1, 5, 7  # words of a record
_CHANCES = RECORD.size - 3  # and a byte
_CLEARED_AT = 2  # the word that follows the head of a store's list
_STORE_SIZE = 32  # in bytes; no record is as small, so these never move
_DEAD, _SWEEPING, _WHEEL = range(memory.LISTS, memory.LISTS + 6, 2)
_WHEEL_SIZE = 2**14


class TableState(msgspec.Struct):
    """What is not in the shared memory itself."""

    id: int  # also the hash's seed, so that no stranger can pick ids which share a chain
    versions_fd: int
    data_fd: int
    version: int = 0
    records: int = 0
    swept: int = 0  # the wheel has been through all seconds before this one
    stores: dict[str, int] = {}
    arena: ArenaState = msgspec.field(default_factory=ArenaState)


class SharedTable:
    def __init__(self, state: TableState) -> None:
        self.id, self.versions_fd, self.data_fd = state.id, state.versions_fd, state.data_fd
        self.version = state.version  # the master's last stamp
        self._state = state
        self._stores = state.stores  # the heads of their lists
        self._versions = mmap.mmap(self.versions_fd, 0)
        self._stamps = memoryview(self._versions)[:STAMPS_SIZE].cast("Q")
        self._marks = memoryview(self._versions)[STAMPS_SIZE:]
        self._arena = Arena(self.data_fd, state.arena)
        self._data = self._arena.data
        self._lists = Lists(self._arena)
        self._mask = self._arena.words[memory.HEAD_MASK]
        self._heads = self._arena.words[memory.HEAD_COUNT]
        self._tidied_at = self.version
        self._has_dead = bool(self._arena.words[_DEAD] and self._lists.first(_DEAD))
        # ARM reorders stores, but not across a release that is followed by an acquire.
        self._fence = threading.Lock()
        self._fence.acquire()

    @classmethod
    def create(cls, max_size: int) -> "SharedTable":
        fds = memory_file("rollcluster-cache-versions"), memory_file("rollcluster-cache")
        os.ftruncate(fds[0], memory.VERSIONS_SIZE)
        table = cls(TableState(secrets.randbits(63) + 1, *fds))
        for head in range(_DEAD, _WHEEL + 2 * _WHEEL_SIZE, 2):
            table._lists.make_empty(head)
        table._set_heads(min(max(max_size // _BYTES_PER_HEAD, memory.BUCKETS), memory.MAX_HEADS))
        table.stamp_all()
        return table

    def hand_over(self) -> TableState:
        return msgspec.structs.replace(self._state, version=self.version)

    # What readers go by

    def set_word(self, index: int, value: int) -> None:
        self._arena.words[index] = value

    def copy_stamps(self) -> bytes:
        return self._versions[:STAMPS_SIZE]

    def settle(self, stamps: bytes) -> None:
        """Call this once all that was sent before the copy has been handled."""
        if not self._has_dead:  # or readers would find a cleared store's entries
            self._fence.release()
            self._fence.acquire()
            self._data[:STAMPS_SIZE] = stamps

    def stamp_all(self) -> None:
        self._stamps[:] = array.array("Q", [self._stamp(0)]) * memory.BUCKETS
        self._stamp(0)  # for its fence

    def _stamp(self, hash: int) -> int:
        self._stamps[hash & BUCKET_MASK] = version = self.version = self.version + 1
        self._fence.release()
        self._fence.acquire()
        return version

    # Reading

    def find(self, store: str, key: Key) -> int | None:
        if not (head := self._stores.get(store)):
            return None
        name = memory.name_of(store, key)
        return self._search(self._chain(xxh3_64_intdigest(name, self.id)), name, head) or None

    def scan(self, store: str) -> Iterator[int]:
        for node in self._lists.walk(self._stores[store]) if store in self._stores else ():
            yield 8 * (node - _IN_STORE)

    def key(self, handle: int) -> Key:
        _, _, _, _, name_size, _, _, _, store_size = RECORD.unpack_from(self._data, handle)
        start = handle + NAME_AT
        return memory.key_in(self._data[start + store_size : start + name_size])

    def read(self, handle: int) -> Entry:
        _, _, expires, _, name_size, size, kind, _, _ = RECORD.unpack_from(self._data, handle)
        start = handle + NAME_AT + name_size
        return entry_of(memory.DECODERS[kind](self._data[start : start + size]), expires)

    def look_up(self, handle: int) -> tuple[Value, float, int]:
        self._marks[self._hash(handle) & memory.MARK_MASK] = 1
        _, version, *_ = RECORD.unpack_from(self._data, handle)
        value, expires = parts_of(self.read(handle))
        return value, expires, version

    def size_and_expiry(self, handle: int) -> tuple[int, float]:
        _, _, expires, size, _, _, _, _, _ = RECORD.unpack_from(self._data, handle)
        return size, expires

    # Writing

    def write(self, store: str, key: Key, entry: Entry, size: int, renew: bool) -> int:
        value, expires = entry if isinstance(entry, tuple) else (entry, 0.0)
        if isinstance(value, bytes):
            kind = memory.PICKLE
        elif isinstance(value, str):
            kind, value = memory.TEXT, value.encode()
        else:
            kind, value = memory.INTEGER, b"%d" % value
        name, data = memory.name_of(store, key), self._data
        head = self._stores.get(store) or self._add_store(store)
        hash = xxh3_64_intdigest(name, self.id)
        version, chain = self._stamp(hash), self._chain(hash)
        name_size, length = len(name), len(value)
        fixed = NAME_AT + name_size
        if handle := self._search(chain, name, head):
            following, _, expired, old_size, _, old_length, _, chances, _ = RECORD.unpack_from(
                data, handle
            )
            if length != old_length:
                handle = self._resize(handle, fixed, old_length, length)
            if renew:
                self._renew(head, handle)
        else:
            handle = self._arena.allocate(block_size(fixed + length))
            words, expired, old_size, chances = self._arena.words, 0.0, 0, 0
            following, words[chain] = words[chain], handle
            data[handle + NAME_AT : handle + fixed] = name
            self._lists.append(head, handle // 8 + _IN_STORE)
            self._state.records += 1
        RECORD.pack_into(
            data,
            handle,
            following,
            version,
            expires,
            size,
            name_size,
            length,
            kind,
            chances,
            len(store),
        )
        data[handle + fixed : handle + fixed + length] = value
        if expires != expired:
            self._reschedule(handle, expired, expires)
        return int(old_size)

    def set_expiry(self, store: str, handle: int, expires: float, renew: bool) -> None:
        following, _, expired, *rest = RECORD.unpack_from(self._data, handle)
        version = self._stamp(self._hash(handle))
        RECORD.pack_into(self._data, handle, following, version, expires, *rest)
        self._reschedule(handle, expired, expires)
        if renew:
            self._renew(self._stores[store], handle)

    def remove(self, handle: int) -> int:
        following, _, expires, size, name_size, length, _, _, _ = RECORD.unpack_from(
            self._data, handle
        )
        self._relink(handle, following)
        self._lists.remove(handle // 8 + _IN_STORE)
        if expires:
            self._lists.remove(handle // 8 + _IN_WHEEL)
        self._arena.free(handle, block_size(NAME_AT + name_size + length))
        self._state.records -= 1
        return int(size)

    def clear(self, store: str) -> None:
        """Until `tidy` has removed the records nothing settles, so readers ask the master."""
        if (head := self._stores.get(store)) and self._lists.first(head):
            self.stamp_all()
            self._arena.words[head + _CLEARED_AT] = self.version
            self._lists.move_all(head, _DEAD)
            self._has_dead = True

    # Eviction and expiry

    def victim(self, store: str, spared: int | None) -> int:
        """The clock algorithm: an entry that has been read goes to the back of the line instead."""
        head, reprieves = self._stores[store], _MAX_REPRIEVES
        while True:
            handle = 8 * (self._lists.first(head) - _IN_STORE)
            if handle != spared and (reprieves <= 0 or not self._reprieve(handle)):
                return handle
            self._renew(head, handle)
            reprieves -= 1

    def sweep(self, now: float) -> Iterator[tuple[str, int] | None]:
        self._state.swept = max(self._state.swept, int(now) - _WHEEL_SIZE)
        while (node := self._lists.first(_SWEEPING)) or self._state.swept < int(now):
            if not node:
                self._lists.move_all(self._slot(self._state.swept), _SWEEPING)
                self._state.swept += 1
                continue
            handle = 8 * (node - _IN_WHEEL)
            if (expires := self.size_and_expiry(handle)[1]) > now:  # in a later round
                self._lists.remove(node)
                self._lists.append(self._slot(expires), node)
            elif store := self._living_in(handle):
                yield store, handle
                continue
            else:
                self.remove(handle)
            yield None

    def count_expired(self, store: str, now: float) -> int | None:
        count = 0
        for seen, node in enumerate(self._lists.walk(self._slot(now))):
            if seen > _MAX_COUNTED:
                return None
            handle = 8 * (node - _IN_WHEEL)
            count += self.size_and_expiry(handle)[1] <= now and self._living_in(handle) == store
        return count

    def _reprieve(self, handle: int) -> bool:
        """Each round in which it was read earns a chance, and each other round uses one up."""
        hash, chances = self._hash(handle), self._data[handle + _CHANCES]
        if self._marks[hash & memory.MARK_MASK]:
            self._marks[hash & memory.MARK_MASK] = 0
            self._data[handle + _CHANCES] = min(chances + 1, _MAX_CHANCES)
            self._stamp(hash)  # a process that holds a copy must read, and so mark, it again
            return True
        if chances:
            self._data[handle + _CHANCES] = chances - 1
        return chances > 1

    def _renew(self, head: int, handle: int) -> None:
        node = handle // 8 + _IN_STORE
        self._lists.remove(node)
        self._lists.append(head, node)

    def _reschedule(self, handle: int, old: float, new: float) -> None:
        if old and int(old) == int(new):
            return
        if old:
            self._lists.remove(handle // 8 + _IN_WHEEL)
        if new:
            self._lists.append(self._slot(new), handle // 8 + _IN_WHEEL)

    def _slot(self, moment: float) -> int:
        return _WHEEL + 2 * (max(int(moment), self._state.swept) % _WHEEL_SIZE)

    # Upkeep

    def tidy(self) -> bool:
        """Keep up with the changes, and get a little further. Say whether there is more to do."""
        steps, self._tidied_at = _TIDY_STEPS + self.version - self._tidied_at, self.version
        if not self._is_untidy():
            return False
        for _ in range(steps):
            if node := self._lists.last(_DEAD):  # the newest, as those leave the least to move
                self.remove(8 * (node - _IN_STORE))
            elif self._is_crowded():
                self._split_chain()
            else:
                break
        self._arena.compact(2 * steps, self._move, is_thorough=self._has_dead)
        self._tidied_at, self._has_dead = self.version, bool(self._lists.first(_DEAD))
        return self._is_untidy()

    def make_space(self, size: int) -> None:
        """After this, writing that many bytes cannot fail halfway. It may raise OSError."""
        self._arena.extend(size)

    def give_memory_back(self) -> None:
        """Otherwise `tidy` keeps freed memory for reuse, unless more has to be taken."""
        self._arena.allow_shrinking()

    def _is_untidy(self) -> bool:
        return self._has_dead or self._is_crowded() or self._arena.is_wasteful

    def _is_crowded(self) -> bool:
        return self._state.records > 2 * self._heads and self._heads < memory.MAX_HEADS

    def _split_chain(self) -> None:
        """Linear hashing: a new chain takes its records from one old chain, of the same bucket."""
        words, old = self._arena.words, self._chain(self._heads)
        self._stamp(self._heads)
        self._set_heads(self._heads + 1)
        handle, words[old] = words[old], 0
        while handle:
            following, chain = words[handle // 8], self._chain(self._hash(handle))
            words[handle // 8], words[chain] = words[chain], handle
            handle = following

    def _set_heads(self, count: int) -> None:
        words = self._arena.words
        words[memory.HEAD_MASK] = self._mask = (1 << (count - 1).bit_length()) - 1
        words[memory.HEAD_COUNT] = self._heads = count

    # Records

    def _add_store(self, store: str) -> int:
        head = self._stores[store] = self._arena.allocate(_STORE_SIZE) // 8
        self._lists.make_empty(head)
        return head

    def _chain(self, hash: int) -> int:
        """The word that leads to its first record."""
        index = hash & self._mask
        return HEADS + (index if index < self._heads else index & self._mask >> 1)

    def _search(self, chain: int, name: bytes, head: int) -> int:
        """The living record of that name, in the store whose list has that head, or 0."""
        words, data = self._arena.words, self._data
        handle = words[chain]
        while handle:
            following, version, _, _, name_size, _, _, _, _ = RECORD.unpack_from(data, handle)
            start = handle + NAME_AT
            if data[start : start + name_size] == name and version > words[head + _CLEARED_AT]:
                break
            handle = following
        return handle

    def _living_in(self, handle: int) -> str | None:
        """Its store, unless it is dead."""
        start, words = handle + NAME_AT, self._arena.words
        store = self._data[start : start + RECORD.unpack_from(self._data, handle)[-1]].decode()
        is_dead = words[handle // 8 + _VERSION] <= words[self._stores[store] + _CLEARED_AT]
        return None if is_dead else store

    def _resize(self, handle: int, fixed: int, old_length: int, length: int) -> int:
        """Give it a block for a value of another length. The old value may be lost."""
        old_block, block = block_size(fixed + old_length), block_size(fixed + length)
        if block == old_block:
            return handle
        target = self._arena.allocate(block)
        self._move(handle, target, with_value=False)
        self._arena.free(handle, old_block)
        return target

    def _move(self, source: int, target: int, with_value: bool = True) -> None:
        _, _, expires, _, name_size, length, _, _, _ = RECORD.unpack_from(self._data, source)
        self._data.move(target, source, NAME_AT + name_size + (length if with_value else 0))
        self._relink(source, target)
        self._lists.replace(source // 8 + _IN_STORE, target // 8 + _IN_STORE)
        if expires:
            self._lists.replace(source // 8 + _IN_WHEEL, target // 8 + _IN_WHEEL)

    def _relink(self, handle: int, replacement: int) -> None:
        """Make whatever leads to this record in its chain lead to another."""
        hash, words = self._hash(handle), self._arena.words
        self._stamp(hash)
        link = self._chain(hash)
        while words[link] != handle:
            link = words[link] // 8
        words[link] = replacement

    def _hash(self, handle: int) -> int:
        _, _, _, _, name_size, _, _, _, _ = RECORD.unpack_from(self._data, handle)
        return xxh3_64_intdigest(
            self._data[handle + NAME_AT : handle + NAME_AT + name_size], self.id
        )


def revoke(versions_fd: int) -> None:
    """Make every reader of a table that is no longer kept current ask for its master."""
    os.pwrite(versions_fd, b"\xff" * os.fstat(versions_fd).st_size, 0)
    os.close(versions_fd)
