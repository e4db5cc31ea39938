"""A block as the disk and the store keep it: a header, then its pages.

docs/operate/cache.md gives the format.
"""

import struct
import zlib

MAGIC = b"pdmeshKV"
VERSION = 1
PREAMBLE = struct.Struct("<8sI")  # the magic and the version, with which every version begins
FIELDS = struct.Struct("<8sI32sQ")  # those, the block's hash, and the length of its pages
HEADER_BYTES = FIELDS.size + 4


def header(key: bytes, pages: memoryview) -> bytes:
    """A block's header. A record is valid if its header equals the one for the hash that was asked for."""
    fields = FIELDS.pack(MAGIC, VERSION, key, len(pages))
    return fields + zlib.crc32(pages, zlib.crc32(fields)).to_bytes(4, "little")


def is_newer_version(start: bytes) -> bool:
    """Whether a record that starts so is a newer version's, which is neither read nor removed."""
    if len(start) < PREAMBLE.size:
        return False
    magic, version = PREAMBLE.unpack_from(start)
    return bool(magic == MAGIC and version > VERSION)
