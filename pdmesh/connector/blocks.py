"""Checks a caller's list of blocks, before any address is computed from it."""

from collections.abc import Sequence

import numpy as np

from pdmesh.data.plan import Blocks
from pdmesh.errors import InvalidRequest


def block_list(name: str, given: Sequence[int], pool_blocks: int, *, distinct: bool = False) -> Blocks:
    """A private copy of `given`, which may also be an array or a tensor."""
    try:
        blocks = np.array(given.tolist() if hasattr(given, "tolist") else given)
    except ValueError:
        blocks = np.array(None)
    if blocks.ndim != 1 or (len(blocks) and blocks.dtype.kind != "i"):
        raise InvalidRequest(f"`{name}` must be a flat list of block numbers")
    ordered = np.sort(blocks)
    for block in ordered[:1].tolist() + ordered[-1:].tolist():
        if not 0 <= block < pool_blocks:
            raise InvalidRequest(
                f"block {block} of `{name}` is outside the pool, which has {pool_blocks} blocks"
            )
    if distinct and len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise InvalidRequest(f"block {repeated[0]} is in `{name}` twice")
    return blocks.astype(np.int64, copy=False)
