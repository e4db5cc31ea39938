"""The checks of a caller's arguments, made before any address or deadline is computed from them."""

from array import array
from collections import Counter
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np

from pdmesh.data.plan import Blocks
from pdmesh.errors import InvalidRequest


def count(name: str, given: object, least: int = 0) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) < least:
        raise InvalidRequest(f"{name} must be an integer of at least {least}, not {given!r}")
    return int(given)


def seconds(name: str, given: object) -> float:
    if not isinstance(given, Real) or not 0 <= float(given) <= 1e9:
        raise InvalidRequest(f"{name} must be a finite number of seconds, not {given!r}")
    return float(given)


def snapshot(given: Sequence[int]) -> list[int]:
    return list(given.tolist() if hasattr(given, "tolist") else given)


def block_list(name: str, given: Sequence[int], pool_blocks: int, *, distinct: bool = False) -> Blocks:
    """A private copy of `given`, which may also be an array or a tensor."""
    try:
        listed = snapshot(given)
        blocks = array("q", listed)
    except (TypeError, OverflowError):
        raise InvalidRequest(f"`{name}` must be a flat list of block numbers") from None
    if bool in map(type, listed):
        raise InvalidRequest(f"`{name}` must be block numbers, not a mask of booleans")
    extremes = (min(blocks), max(blocks)) if blocks else ()
    for block in extremes:
        if not 0 <= block < pool_blocks:
            raise InvalidRequest(
                f"block {block} of `{name}` is outside the pool, which has {pool_blocks} blocks"
            )
    if distinct and len(set(blocks)) < len(blocks):
        raise InvalidRequest(f"block {Counter(blocks).most_common(1)[0][0]} is in `{name}` twice")
    return np.frombuffer(blocks, dtype=np.int64)
