"""The cache's messages, and what both sides must compute alike."""

from typing import TYPE_CHECKING, Any, final

import msgspec

from rollcluster.settings import MB
from rollcluster.wire.base import Message, encode

# It covers these messages, `cache.memory`, and what `cache.server.server` hands over.
PROTOCOL = 2
MAX_ID_SIZE = 1024
MAX_VALUE_SIZE = 32 * MB
ENTRY_OVERHEAD = 128
MAX_PACKET = 100 * 1024  # a larger request travels in a file
INT_RANGE = range(-(2**63), 2**63)
INTERNAL = "rollcluster."  # begins the names of our own stores

if TYPE_CHECKING:
    Key = str | int | bytes  # bytes stand for a UUID
    Value = str | int | bytes  # bytes are a pickle, which the master never opens
else:  # msgspec has no union of str and bytes
    Key = Value = Any


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    value: Value
    expires: float = 0.0  # on the monotonic clock; 0 if it has no lifetime

    def has_expired(self, now: float) -> bool:
        """The moment is negative if a fleet's entry expired before this machine booted."""
        return self.expires != 0 and self.expires <= now


class Options(msgspec.Struct, frozen=True, array_like=True):
    """A store's options, as `cache_sync.store` takes them."""

    max_size: int | None = None
    evict: bool = False
    local: bool = False


def cost(key: Key, value: Value) -> int:
    """The bytes that an entry counts for."""
    if isinstance(key, str) and not key.isascii():  # a value that is text is always ASCII
        key = key.encode()
    return (
        ENTRY_OVERHEAD
        + (8 if isinstance(key, int) else len(key))
        + (8 if isinstance(value, int) else len(value))
    )


# To the master, through the one queue that all writers share. The kernel's order is the cache's.
# Hot paths test `type(request) is`, since `isinstance` is five times as slow on these classes.


@final
class SaveBroadcast(Message, tag="saveBroadcast"):
    store: str
    key: Key
    entry: Entry


@final
class DeleteBroadcast(Message, tag="deleteBroadcast"):
    store: str
    key: Key


@final
class Swap(Message):
    """Replace the entry if it is still `expected`. None stands for no entry."""

    store: str
    key: Key
    expected: Entry | None
    entry: Entry


@final
class Incr(Message):
    store: str
    key: Key
    by: int
    expires: float


@final
class Touch(Message):
    store: str
    key: Key
    expires: float


@final
class Pop(Message):
    store: str
    key: Key


@final
class Clear(Message):
    store: str


@final
class Get(Message):
    """For when shared memory cannot tell. The answer is a value, its expiry and its version."""

    store: str
    key: Key


class ListEntries(Message):
    """The answer comes as `ListingPart`s."""

    store: str
    with_values: bool


class Count(Message):
    """The answer is None if so many entries are expiring that only a listing can tell."""

    store: str


class DeclareStore(Message):
    store: str
    options: Options


class Lock(Message):
    """A claim. The answer is True once it is granted, or False at the deadline.

    It ends with `Unlock`, with its lease, or with the process that made it.
    """

    name: str
    token: str  # unique to this claim
    deadline: float | None = None  # on the monotonic clock
    lease: float | None = None  # in seconds
    lapse: float | None = None  # a lease that begins only when another claim has to wait
    must_span_fleet: bool = False  # then a fleet's master refuses it
    owner: int = 0  # the process, as its `Welcome` has numbered it


class Unlock(Message):
    """Also withdraws a claim that waits. The answer is whether it held the lock."""

    name: str
    token: str


class Extend(Message):
    """Lengthen a lease, or with `is_total` set it. The answer is whether the claim has one."""

    name: str
    token: str
    seconds: float
    is_total: bool


class Holder(Message):
    """The answer is the token of the claim that holds the lock and its lease's end, or None."""

    name: str


class PublishMessage(Message):
    topic: str
    value: Value


class Source(msgspec.Struct, frozen=True, array_like=True):
    """A store, whose changes can be watched, or a topic."""

    name: str
    is_topic: bool = False


class Watch(Message):
    token: int
    source: Source


class Unwatch(Message):
    token: int


@final
class InFile(Message):
    """The request is in the file that came with this."""

    size: int


class Credit(msgspec.Struct, array_like=True, gc=False):
    """Room set aside for writes that need no answer. It is void once the epoch has moved on."""

    store: str
    size: int
    epoch: int


Write = SaveBroadcast | DeleteBroadcast | Swap | Incr | Touch | Pop | Clear
Query = Get | Count
LockRequest = Lock | Unlock | Extend | Holder
Question = Write | Query | ListEntries | LockRequest | DeclareStore | PublishMessage
Request = Question | Watch | Unwatch


class Asked(msgspec.Struct, array_like=True, gc=False):
    """A packet in the queue."""

    writer: int
    ticket: int  # only a request with one is answered
    returned: dict[str, int] | None  # credit that is given back, by store
    request: Request | InFile


def packet(
    writer: int, request: Request | InFile, ticket: int = 0, returned: dict[str, int] | None = None
) -> bytes:
    return encode(Asked(writer, ticket, returned, request))


# Over a writer's own connection


class Join(Message):
    protocol: int
    generation: int
    options: dict[str, Options]
    known_master: int  # the id of the master whose descriptors the process has


class Welcome(Message):
    """Unless this master is the known one, it carries the queue, the shared memory and a lifeline.

    That is a socket which the process keeps open. Its locks end when that closes.
    """

    writer: int
    master: int
    owner: int = 0  # the lifeline's id, if one comes with this


class Answer(Message):
    ticket: int
    result: Any = None
    error: tuple[str, str] | None = None  # the exception's name and message
    credit: Credit | None = None


class ListingPart(Message):
    """A piece of a listing, whose entries replace earlier ones. None stands for one that has gone.

    Together the parts are the store as it was when the last one was made.
    """

    ticket: int
    entries: dict[Key, Value | None]
    is_first: bool  # earlier parts no longer count
    is_last: bool = False


class Begin(Message):
    """A watch begins, or begins again after a gap. Entries of a later version follow as changes."""

    token: int
    version: int
    is_empty: bool


class Changed(Message):
    store: str
    key: Key
    value: Value | None
    pid: int


class Cleared(Message):
    store: str
    keys: list[Key]
    pid: int


class Published(Message):
    topic: str
    value: Value
    pid: int
    missed: int = 0


to_writer = msgspec.msgpack.Decoder(
    Welcome | Answer | ListingPart | Begin | Changed | Cleared | Published
)
