"""Block lists as arrays: in a manifest, on the wire, and as they grow.

A list may have a million blocks, so nothing here makes an object for each. And bytes are moved by slicing,
not by numpy, which gives up the GIL for any long array: beside a busy thread, each such call costs 5 ms.
"""

import struct
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta, Raw
from msgspec.msgpack import Decoder

from pdmesh.control.messages import decode, encode
from pdmesh.data.plan import Blocks

BlockIds = tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...]

SHORT = 256  # up to this many blocks, an object for each is the cheaper way
ARRAY_32 = b"\xdd"  # msgpack's tags, each of which is followed by four bytes, big-endian
UINT_32 = b"\xce"


class BlockArray:
    """A block list that never changes. The tuple of its numbers is made only on demand, and once."""

    def __init__(self, array: Blocks) -> None:
        self.array = array

    @cached_property
    def numbers(self) -> BlockIds:
        return struct.unpack(f"{len(self.array)}q", self.array.data)

    def __len__(self) -> int:
        return len(self.array)


def as_array(blocks: BlockArray | Sequence[int]) -> Blocks:
    return blocks.array if isinstance(blocks, BlockArray) else np.array(blocks, dtype=np.int64)


def as_tuple(blocks: BlockArray | BlockIds) -> BlockIds:
    return blocks.numbers if isinstance(blocks, BlockArray) else blocks


def pack(blocks: Blocks) -> Raw:
    """A msgpack array of these numbers. In a long one each takes five bytes, so they can be cut out again."""
    if len(blocks) <= SHORT:
        return Raw(encode(blocks.tolist()))
    words = blocks.astype("<i8", copy=False).tobytes()
    packed = bytearray(UINT_32) * (5 + 5 * len(blocks))
    packed[:5] = ARRAY_32 + len(blocks).to_bytes(4)
    for byte in range(4):
        packed[9 - byte :: 5] = words[byte::8]
    return Raw(packed)


def unpack(raw: Raw) -> Blocks:
    """The numbers in a msgpack array, whoever wrote it. Raises ProtocolError unless they are BlockIds."""
    packed = bytes(raw)
    count = len(packed) // 5 - 1
    if (
        count <= SHORT
        or packed[:5] != ARRAY_32 + count.to_bytes(4)
        or packed[5::5] != UINT_32 * count
        or not packed[6::5].isascii()  # one is 2**31 or more
    ):
        return as_array(decode(_DECODER, packed))
    words = bytearray(8 * count)
    for byte in range(4):
        words[byte::8] = packed[9 - byte :: 5]
    return np.frombuffer(words, dtype="<i8")


class BlockList:
    """A list that only grows. `blocks` is replaced and never changed, so other threads may read it."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks = blocks
        self._buffer = bytearray()  # from the first `extend` on, `blocks` is a view of its start

    def extend(self, more: Blocks) -> None:
        if not len(more):
            return
        used, total = self.blocks.nbytes, self.blocks.nbytes + more.nbytes
        if total > len(self._buffer):
            self._buffer = bytearray(2 * total)
            self._buffer[:used] = self.blocks.data
        self._buffer[used:total] = more.data
        self.blocks = np.frombuffer(self._buffer, dtype=np.int64, count=len(self.blocks) + len(more))


_DECODER = Decoder(BlockIds)
