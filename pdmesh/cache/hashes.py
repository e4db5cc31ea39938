"""The names of cached blocks. Tiers keep them for good, so they are the same in every process.

A full block's hash is the SHA-256 of its parent's hash and then its token ids, as little-endian 64-bit
integers. The first block's parent is the root, which covers all else that decides the block's bytes.
"""

import json
import sys
from array import array
from hashlib import sha256

from pdmesh.layout import KVLayout, newer_fields

VERSION = 1  # raise it whenever the same hash could come to mean other bytes


def root_hash(model_id: str, layout: KVLayout, salt: str | None = None) -> bytes:
    """The parent of a prompt's first block.

    The fields go in as a JSON list, so that no part of one can pass for part of the next.
    """
    shape = [layout.layers, layout.kv_heads, layout.head_dim, layout.block_size]
    page = [layout.dtype, layout.page_format, layout.page_bytes]
    fields = ["pdmesh", VERSION, model_id, *shape, *page, layout.tp_size, layout.tp_rank, salt]
    if newer := newer_fields(layout):  # without any, the hash is what it was before they existed
        fields.append(newer)
    return sha256(json.dumps(fields, separators=(",", ":")).encode()).digest()


def block_hashes(parent: bytes, tokens: "list[int] | array[int]", block_size: int) -> list[bytes]:
    """A hash for each full block of the tokens that follow `parent`, which is a root or a block's hash."""
    words = array("q", tokens)
    if sys.byteorder == "big":
        words.byteswap()
    data = words.tobytes()
    step = block_size * words.itemsize
    hashes = []
    for end in range(step, len(data) + 1, step):
        parent = sha256(parent + data[end - step : end]).digest()
        hashes.append(parent)
    return hashes
