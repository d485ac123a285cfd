"""Writes the shared memory that `cache.memory` describes. A record is known by its offset.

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
from rollcluster.wire.cache import Entry, Key

_BYTES_PER_HEAD = 256  # of cache_max_size, so that a chain has under two of the smallest entries
_MIN_HEADS = 2**18  # their number is fixed, and a later release may raise cache_max_size
_MAX_CHANCES = 3
_MAX_REPRIEVES = 64  # for one eviction, since every entry may have been read
_TIDY_STEPS = 200
_MAX_COUNTED = 5000  # a few milliseconds

_IN_STORE, _IN_WHEEL = 5, 7  # words of a record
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
    swept: int = 0  # the wheel has been through all seconds before this one
    stores: dict[str, int] = {}
    arena: ArenaState = msgspec.field(default_factory=ArenaState)


class _Header(msgspec.Struct, gc=False):
    """The fields of `memory.RECORD`."""

    following: int
    version: int = 0
    expires: float = 0.0
    cost: int = 0
    name_size: int = 0
    value_size: int = 0
    kind: int = 0
    chances: int = 0
    store_size: int = 0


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
        self._mask = self.words[memory.HEAD_MASK]
        self._tidied_at = self.version
        self._has_dead = bool(self._lists.first(_DEAD))
        # ARM reorders stores, but not across a release that is followed by an acquire.
        self._fence = threading.Lock()
        self._fence.acquire()

    @classmethod
    def create(cls, max_size: int) -> "SharedTable":
        versions_fd = memory_file("rollcluster-cache-versions")
        os.ftruncate(versions_fd, memory.VERSIONS_SIZE)
        data_fd = memory_file("rollcluster-cache")
        table = cls(TableState(secrets.randbits(63) + 1, versions_fd, data_fd))
        for head in range(_DEAD, _WHEEL + 2 * _WHEEL_SIZE, 2):
            table._lists.make_empty(head)
        heads = min(max(max_size // _BYTES_PER_HEAD, _MIN_HEADS), memory.MAX_HEADS)
        table._mask = table.words[memory.HEAD_MASK] = (1 << (heads - 1).bit_length()) - 1
        table.stamp_all()
        return table

    def hand_over(self) -> TableState:
        return msgspec.structs.replace(self._state, version=self.version)

    # What readers go by

    @property
    def words(self) -> memoryview:
        return self._arena.words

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

    def get(self, store: str, key: Key) -> Entry | None:
        record = self._find(store, key)
        return self._entry(record, self._header(record)) if record else None

    def look_up(self, store: str, key: Key) -> tuple[Entry | None, int]:
        if not (record := self._find(store, key)):
            return None, 0
        header = self._header(record)
        self._marks[self._hash(record, header) & memory.MARK_MASK] = 1
        return self._entry(record, header), header.version

    def size_of(self, store: str, key: Key) -> int:
        record = self._find(store, key)
        return self._header(record).cost if record else 0

    def scan(self, store: str, with_values: bool) -> Iterator[tuple[Key, Entry]]:
        for node in self._lists.walk(self._stores[store]) if store in self._stores else ():
            header = self._header(record := 8 * (node - _IN_STORE))
            entry = self._entry(record, header) if with_values else Entry(0, header.expires)
            yield self._key(record, header), entry

    # Writing

    def write(self, store: str, key: Key, entry: Entry, size: int, renew: bool) -> int:
        value = entry.value
        if isinstance(value, bytes):
            kind = memory.PICKLE
        elif isinstance(value, str):
            kind, value = memory.TEXT, value.encode()
        else:
            kind, value = memory.INTEGER, b"%d" % value
        name, data = memory.name_of(store, key), self._data
        head = self._stores.get(store) or self._add_store(store)
        hash = xxh3_64_intdigest(name, self.id)
        version, fixed = self._stamp(hash), NAME_AT + len(name)
        if record := self._search(hash, name, head):
            old = _Header(*RECORD.unpack_from(data, record))
            if len(value) != old.value_size:
                record = self._resize(record, fixed, old.value_size, len(value))
            if renew:
                self._renew(head, record)
        else:
            record = self._arena.allocate(block_size(fixed + len(value)))
            words, chain = self._arena.words, HEADS + (hash & self._mask)
            old = _Header(following=words[chain])
            words[chain] = record
            data[record + NAME_AT : record + fixed] = name
            self._lists.append(head, record // 8 + _IN_STORE)
        RECORD.pack_into(
            data,
            record,
            old.following,
            version,
            entry.expires,
            size,
            len(name),
            len(value),
            kind,
            old.chances,
            len(store),
        )
        data[record + fixed : record + fixed + len(value)] = value
        if entry.expires != old.expires:
            self._reschedule(record, old.expires, entry.expires)
        return old.cost

    def remove(self, store: str, key: Key) -> int:
        record = self._find(store, key)
        return self._remove(record) if record else 0

    def clear(self, store: str) -> None:
        """Until `tidy` has removed the records nothing settles, so readers ask the master."""
        if (head := self._stores.get(store)) and self._lists.first(head):
            self.stamp_all()
            self.words[head + _CLEARED_AT] = self.version
            self._lists.move_all(head, _DEAD)
            self._has_dead = True

    def tidy(self) -> bool:
        """Keep up with the changes, and get a little further. Say whether there is more to do."""
        steps, self._tidied_at = _TIDY_STEPS + self.version - self._tidied_at, self.version
        if not self._has_dead and not self._arena.is_wasteful:
            return False
        for _ in range(steps):
            if not (node := self._lists.last(_DEAD)):  # the newest leave the least to move
                break
            self._remove(8 * (node - _IN_STORE))
        self._arena.compact(2 * steps, self._move)
        self._tidied_at, self._has_dead = self.version, bool(self._lists.first(_DEAD))
        return self._has_dead or self._arena.is_wasteful

    def make_space(self, size: int) -> None:
        """After this, writing that many bytes cannot fail halfway. It may raise OSError."""
        self._arena.extend(size)

    # Eviction and expiry

    def victim(self, store: str) -> Key:
        """The clock algorithm: an entry that has been read goes to the back of the line instead."""
        head, reprieves = self._stores[store], _MAX_REPRIEVES
        while True:
            header = self._header(record := 8 * (self._lists.first(head) - _IN_STORE))
            if not reprieves or not self._reprieve(record, header):
                return self._key(record, header)
            self._renew(head, record)
            reprieves -= 1

    def sweep(self, now: float) -> Iterator[tuple[str, Key] | None]:
        self._state.swept = max(self._state.swept, int(now) - _WHEEL_SIZE)
        while (node := self._lists.first(_SWEEPING)) or self._state.swept < int(now):
            if not node:
                self._lists.move_all(self._slot(self._state.swept), _SWEEPING)
                self._state.swept += 1
                continue
            header = self._header(record := 8 * (node - _IN_WHEEL))
            if header.expires > now:  # in a later round
                self._lists.remove(node)
                self._lists.append(self._slot(header.expires), node)
            elif store := self._living_in(record, header):
                yield store, self._key(record, header)
                continue
            else:
                self._remove(record)
            yield None

    def count_expired(self, store: str, now: float) -> int | None:
        count = 0
        for seen, node in enumerate(self._lists.walk(self._slot(now))):
            if seen > _MAX_COUNTED:
                return None
            header = self._header(record := 8 * (node - _IN_WHEEL))
            count += header.expires <= now and self._living_in(record, header) == store
        return count

    def _reprieve(self, record: int, header: _Header) -> bool:
        """Each round in which it was read earns a chance, and each other round uses one up."""
        hash = self._hash(record, header)
        if self._marks[hash & memory.MARK_MASK]:
            self._marks[hash & memory.MARK_MASK] = 0
            self._data[record + _CHANCES] = min(header.chances + 1, _MAX_CHANCES)
            self._stamp(hash)  # a process that holds a copy must read, and so mark, it again
            return True
        if header.chances:
            self._data[record + _CHANCES] = header.chances - 1
        return header.chances > 1

    def _renew(self, head: int, record: int) -> None:
        node = record // 8 + _IN_STORE
        self._lists.remove(node)
        self._lists.append(head, node)

    def _reschedule(self, record: int, old: float, new: float) -> None:
        if old and int(old) == int(new):
            return
        if old:
            self._lists.remove(record // 8 + _IN_WHEEL)
        if new:
            self._lists.append(self._slot(new), record // 8 + _IN_WHEEL)

    def _slot(self, moment: float) -> int:
        return _WHEEL + 2 * (max(int(moment), self._state.swept) % _WHEEL_SIZE)

    # Finding and reading records

    def _find(self, store: str, key: Key) -> int:
        if not (head := self._stores.get(store)):
            return 0
        name = memory.name_of(store, key)
        return self._search(xxh3_64_intdigest(name, self.id), name, head)

    def _search(self, hash: int, name: bytes, head: int) -> int:
        """The living record of that name, in the store whose list has that head, or 0."""
        words, data = self._arena.words, self._data
        record = words[HEADS + (hash & self._mask)]
        while record:
            following, version, _, _, name_size, _, _, _, _ = RECORD.unpack_from(data, record)
            start = record + NAME_AT
            if data[start : start + name_size] == name and version > words[head + _CLEARED_AT]:
                break
            record = following
        return record

    def _header(self, record: int) -> _Header:
        return _Header(*RECORD.unpack_from(self._data, record))

    def _hash(self, record: int, header: _Header) -> int:
        start = record + NAME_AT
        return xxh3_64_intdigest(self._data[start : start + header.name_size], self.id)

    def _key(self, record: int, header: _Header) -> Key:
        start = record + NAME_AT
        return memory.key_in(self._data[start + header.store_size : start + header.name_size])

    def _entry(self, record: int, header: _Header) -> Entry:
        start = record + NAME_AT + header.name_size
        value = memory.DECODERS[header.kind](self._data[start : start + header.value_size])
        return Entry(value, header.expires)

    def _living_in(self, record: int, header: _Header) -> str | None:
        """Its store, unless it is dead."""
        store = self._data[record + NAME_AT : record + NAME_AT + header.store_size].decode()
        return store if header.version > self.words[self._stores[store] + _CLEARED_AT] else None

    # Adding, moving and removing them

    def _add_store(self, store: str) -> int:
        head = self._stores[store] = self._arena.allocate(_STORE_SIZE) // 8
        self._lists.make_empty(head)
        return head

    def _resize(self, record: int, fixed: int, old_length: int, length: int) -> int:
        """Give it a block for a value of another length. The old value may be lost."""
        old_block, block = block_size(fixed + old_length), block_size(fixed + length)
        if block == old_block:
            return record
        target = self._arena.allocate(block)
        self._move(record, target, fixed)
        self._arena.free(record, old_block)
        return target

    def _move(self, source: int, target: int, size: int) -> None:
        header = self._header(source)
        self._data.move(target, source, size)
        self._relink(source, header, target)
        self._lists.replace(source // 8 + _IN_STORE, target // 8 + _IN_STORE)
        if header.expires:
            self._lists.replace(source // 8 + _IN_WHEEL, target // 8 + _IN_WHEEL)

    def _remove(self, record: int) -> int:
        header = self._header(record)
        self._relink(record, header, header.following)
        self._lists.remove(record // 8 + _IN_STORE)
        if header.expires:
            self._lists.remove(record // 8 + _IN_WHEEL)
        self._arena.free(record, block_size(NAME_AT + header.name_size + header.value_size))
        return header.cost

    def _relink(self, record: int, header: _Header, replacement: int) -> None:
        """Make whatever leads to this record in its chain lead to another."""
        hash, words = self._hash(record, header), self._arena.words
        self._stamp(hash)
        link = HEADS + (hash & self._mask)
        while words[link] != record:
            link = words[link] // 8
        words[link] = replacement


def revoke(versions_fd: int) -> None:
    """Make every reader of a table that is no longer kept current ask for its master."""
    os.pwrite(versions_fd, b"\xff" * os.fstat(versions_fd).st_size, 0)
    os.close(versions_fd)
