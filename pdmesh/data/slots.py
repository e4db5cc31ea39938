"""An owner's open leases, laid out in host memory so that a reader can look them up in the data path.

The first part holds a *token* for each open lease: a hash of its id and of its block lists' digest. A reader
that finds its token there after it has read the blocks knows that the lease held throughout, since the owner
removes a token before it frees the blocks, and never publishes it again. The second part holds an *entry*
for the key of each ready lease: its id, and then its manifest.

Either part may lack a lease that is open. So only a find means anything, and a reader that finds nothing
asks the owner's control port.
"""

import contextlib
import mmap
import struct
import sys
from hashlib import blake2s

import numpy as np

from pdmesh.data.memory import HOST, Region

HASH_BYTES = 16
LEASE_BYTES = 32  # of a lease's id, which is text
BUCKETS = 8192
BUCKET_BYTES = 4 * HASH_BYTES
ENTRIES = 512
ENTRY_BYTES = 8192
ENTRY = struct.Struct("!16s16sH")  # the key's hash; a hash of that and the contents; the contents' length
TABLE_BYTES = BUCKETS * BUCKET_BYTES + ENTRIES * ENTRY_BYTES
MADV_WIPEONFORK = 18
_FREE = bytes(HASH_BYTES)


def lease_token(lease: str, digest: int) -> bytes:
    return _hash(b"%s %d" % (lease.encode(), digest))


def key_hash(key: str) -> bytes:
    return _hash(key.encode(errors="surrogatepass"))


def bucket_offset(token: bytes) -> int:
    """Where the BUCKET_BYTES that may hold this token begin."""
    return (token[0] << 8 | token[1]) % BUCKETS * BUCKET_BYTES


def entry_offset(key: bytes) -> int:
    """Where the ENTRY_BYTES that may hold the entry with this `key_hash` begin."""
    return BUCKETS * BUCKET_BYTES + (key[0] << 8 | key[1]) % ENTRIES * ENTRY_BYTES


def entry_contents(key: bytes, entry: bytes) -> bytes | None:
    """What an entry holds, unless it is another key's, or was changed while it was read."""
    found, check, length = ENTRY.unpack_from(entry)
    contents = entry[ENTRY.size : ENTRY.size + length]
    return contents if found == key and check == _hash(key + contents) else None


class LeaseSlots:
    """The table itself. One thread changes it, and any thread, process or NIC may read it meanwhile."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, TABLE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if sys.platform == "linux":  # a fork's copy would stay as it is, and one day might have our pid
            with contextlib.suppress(OSError):
                self._memory.madvise(MADV_WIPEONFORK)
        self.region = Region(np.frombuffer(self._memory, np.uint8).ctypes.data, TABLE_BYTES, HOST)

    def publish(self, token: bytes) -> None:
        """Add a token, if its bucket has room."""
        self._replace(_FREE, token, bucket_offset(token))

    def withdraw(self, token: bytes) -> None:
        self._replace(token, _FREE, bucket_offset(token))

    def holds(self, token: bytes) -> bool:
        start = bucket_offset(token)
        return token != _FREE and token in self._memory[start : start + BUCKET_BYTES]

    def publish_entry(self, key: bytes, contents: bytes) -> None:
        """Add a key's entry, if it is short enough, in place of whichever was there."""
        if ENTRY.size + len(contents) <= ENTRY_BYTES:
            entry = ENTRY.pack(key, _hash(key + contents), len(contents)) + contents
            start = entry_offset(key)
            self._memory[start : start + len(entry)] = entry

    def withdraw_entry(self, key: bytes) -> None:
        start = entry_offset(key)
        if self._memory[start : start + HASH_BYTES] == key:
            self._memory[start : start + HASH_BYTES] = _FREE

    def entry(self, key: bytes) -> bytes | None:
        start = entry_offset(key)
        return entry_contents(key, self._memory[start : start + ENTRY_BYTES])

    def _replace(self, old: bytes, new: bytes, bucket: int) -> None:
        for start in range(bucket, bucket + BUCKET_BYTES, HASH_BYTES):
            if self._memory[start : start + HASH_BYTES] == old:
                self._memory[start : start + HASH_BYTES] = new
                return


def _hash(data: bytes) -> bytes:
    return blake2s(data, digest_size=HASH_BYTES).digest()
