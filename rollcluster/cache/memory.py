"""The layout of the cache's shared memory, and the rule by which it is read without a lock.

There are two files. Only the master writes the *data*: a header, the heads of a hash table's
chains, and the records. It is all that there is of the entries, so the next master takes it up as
it is. Every process writes the *versions*: a stamp for each bucket of keys, and marks that tell
eviction what has been read.

A stamp is a number that is never used twice. The master stamps a bucket before it changes anything
in it, and so does a writer after it has sent a write for which it awaits no answer. From time to
time the master copies the stamps, handles all that is in its queue, and publishes the copy as
*settled*.

So while a bucket's stamp equals its settled one, the table has every write that has returned, and
nothing in that bucket is changing. A reader checks this, reads, and checks that the stamp is still
the same. What it has read then holds for as long as that stamp stays. If a check fails, it asks
the master. Readers hold nothing, and a writer that dies between any two steps leaves no harm.
"""

import struct
from collections.abc import Callable

from rollcluster.wire.cache import Key, Value

# The versions
BUCKETS = 1024
BUCKET_MASK = BUCKETS - 1
STAMPS_SIZE = 8 * BUCKETS
WRITER_SHIFT = 40  # a stamp is its writer's id and count; the master's id is 0
MAX_WRITER = 2**24 - 1
MARK_MASK = 2**21 - 1
VERSIONS_SIZE = STAMPS_SIZE + MARK_MASK + 1

# The data, as indexes of 8-byte words. The settled stamps come first.
# Until PATIENT_UNTIL_MS on the monotonic clock no call times out, since the master is restarting.
HEAD_MASK, CREDIT_EPOCH, TIMEOUT_MS, PATIENT_UNTIL_MS = range(BUCKETS, BUCKETS + 4)
LISTS = 2048  # the master's own
HEADS = 2**16
MAX_HEADS = 2**24  # the file is sparse, so only those in use take memory
RECORDS = 8 * (HEADS + MAX_HEADS)  # in bytes

# The chain's next record, version, expiry, cost, the sizes of name and value, the value's kind,
# its chances against eviction, and the size of its store's name. Four words follow that link it
# into the master's lists, and then the name and the value.
RECORD = struct.Struct("QQdIIIBBBx")
NAME_AT = RECORD.size + 4 * 8
PICKLE, TEXT, INTEGER = range(3)
DECODERS: tuple[Callable[[bytes], Value], ...] = bytes, bytes.decode, int


def name_of(store: str, key: Key) -> bytes:
    """What identifies a record. Store names are printable, so the first control code ends one."""
    if isinstance(key, str):
        return f"{store}\0{key}".encode()
    if isinstance(key, int):
        return f"{store}\1{key}".encode()
    return store.encode() + b"\2" + key


def key_in(tail: bytes) -> Key:
    """`tail` is what follows the store in a name."""
    if tail[0] == 0:
        return tail[1:].decode()
    return int(tail[1:]) if tail[0] == 1 else tail[1:]
