"""Checks a caller's list of blocks, before any address is computed from it."""

from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from pdmesh.data.plan import Blocks
from pdmesh.errors import InvalidRequest


def block_list(name: str, given: Sequence[int], pool_blocks: int, *, distinct: bool = False) -> Blocks:
    """A private copy of `given`, which may also be an array or a tensor."""
    try:
        blocks = array("q", given.tolist() if hasattr(given, "tolist") else list(given))
    except (TypeError, OverflowError):
        raise InvalidRequest(f"`{name}` must be a flat list of block numbers") from None
    for block in (min(blocks), max(blocks)) if blocks else ():
        if not 0 <= block < pool_blocks:
            raise InvalidRequest(
                f"block {block} of `{name}` is outside the pool, which has {pool_blocks} blocks"
            )
    if distinct and len(set(blocks)) < len(blocks):
        raise InvalidRequest(f"block {Counter(blocks).most_common(1)[0][0]} is in `{name}` twice")
    return np.frombuffer(blocks, dtype=np.int64)
