"""The checks of a caller's arguments, made before any address or deadline is computed from them."""

import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pdmesh.connector.block_list import SHORT
from pdmesh.connector.manifest import MAX_KEY
from pdmesh.connector.protocol import MAX_ATTACHMENT_BYTES
from pdmesh.data.plan import Blocks
from pdmesh.data.pool import KVPool
from pdmesh.errors import ConfigError, InvalidRequest

BYTES_PER_OBJECT = 128  # a scan of so many bytes costs as much as making and checking one integer
_INT64 = np.dtype(np.int64)

BlockNumbers = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor
# Each is one pool's, or a mapping from groups' names.
Pools = KVPool | Mapping[str, KVPool]
BlockLists = BlockNumbers | Mapping[str, BlockNumbers]
Skips = int | Mapping[str, int]


def as_groups(given: Pools) -> dict[str, KVPool]:
    """A connector's pools by group. A lone pool is the group ""."""
    pools = dict(given) if isinstance(given, Mapping) else {"": given}
    for pool in pools.values():
        if not isinstance(pool, KVPool):
            raise ConfigError(f"a connector needs a KVPool, not {type(pool).__name__}: see KVPool.wrap")
    if not pools:
        raise ConfigError("a connector needs at least one pool")
    ranks = {name: (pool.layout.tp_rank, pool.layout.tp_size) for name, pool in pools.items()}
    if len(set(ranks.values())) > 1:
        raise ConfigError(
            f"a connector's groups must have one tp_rank and tp_size, not {ranks}: "
            'give sharing="replicated" to a group that every rank holds whole'
        )
    return pools


def count(name: str, given: Any, least: int = 0) -> int:
    integral = type(given) is int or (isinstance(given, Integral) and not isinstance(given, bool))
    if not integral or int(given) < least:
        raise InvalidRequest(f"{name} must be an integer of at least {least}, not {given!r}")
    return int(given)


def seconds(name: str, given: object) -> float:
    if not isinstance(given, float | int | Real) or not 0 <= float(given) <= 1e9:
        raise InvalidRequest(f"{name} must be a finite number of seconds, not {given!r}")
    return float(given)


def checked_key(given: object) -> str | None:
    if given is None or (isinstance(given, str) and len(given) <= MAX_KEY):
        return given
    raise InvalidRequest(f"a key must be a string of at most {MAX_KEY} characters")


def checked_attachment(given: object) -> bytes:
    """A private copy of `given`."""
    if not isinstance(given, bytes | bytearray | memoryview):
        raise InvalidRequest(f"an attachment must be bytes, not {type(given).__name__}")
    data = bytes(given)
    if len(data) > MAX_ATTACHMENT_BYTES:
        raise InvalidRequest(
            f"an attachment of {len(data):,} bytes is over the limit of {MAX_ATTACHMENT_BYTES:,}"
        )
    return data


def check_group(name: object, pools: Mapping[str, KVPool]) -> None:
    if not (isinstance(name, str) and name in pools):
        have = "a lone pool" if "" in pools else ", ".join(map(repr, pools))
        raise InvalidRequest(f"there is no group {name!r}: this connector has {have}")


def block_lists(
    name: str, given: BlockLists, pools: Mapping[str, KVPool], *, distinct: bool = False
) -> dict[str, Blocks]:
    """A private list for every group, which is empty for those that `given` leaves out."""
    lists = _by_group(name, given, pools)
    return {
        group: block_list(_item(name, group), lists.get(group, ()), pool.blocks, distinct=distinct)
        for group, pool in pools.items()
    }


def skips(given: Skips, pools: Mapping[str, KVPool]) -> dict[str, int]:
    """A count for every group. The default, 0, serves for a connector with groups too."""
    counts = {} if type(given) is int and not given else _by_group("skip", given, pools)
    return {group: count(_item("skip", group), counts[group]) if group in counts else 0 for group in pools}


def _by_group(name: str, given: object, pools: Mapping[str, KVPool]) -> Mapping[str, Any]:
    if isinstance(given, list | np.ndarray) or not isinstance(given, Mapping):  # the second test is slow
        if "" not in pools:
            raise InvalidRequest(f"`{name}` must be a mapping from the groups {', '.join(map(repr, pools))}")
        return {"": given}
    for group in given:
        check_group(group, pools)
    return given


def _item(name: str, group: str) -> str:
    return f"{name}[{group!r}]" if group else name


def snapshots(given: BlockLists) -> BlockLists:
    """A private copy, for a load that checks it later. Raises TypeError if it is no list at all."""
    if isinstance(given, Mapping):
        return {group: _snapshot(blocks) for group, blocks in given.items()}
    return _snapshot(given)


def _snapshot(given: Any) -> list[Any] | Blocks:
    """A copy of a flat array or tensor of integers as an array, and of anything else as a list."""
    if type(given) is np.ndarray and given.dtype is _INT64 and given.ndim == 1 and len(given) <= SHORT:
        return given.copy()
    if isinstance(given, torch.Tensor) and given.dtype in (torch.int32, torch.int64):
        given = given.numpy(force=True)
    if (
        type(given) is np.ndarray
        and given.ndim == 1
        and given.dtype.kind in "iu"
        and given.dtype != np.uint64
    ):
        return np.frombuffer(bytearray(given.astype(np.int64, copy=False).data), dtype=np.int64)
    return list(given.tolist() if hasattr(given, "tolist") else given)


def block_list(name: str, given: BlockNumbers, pool_blocks: int, *, distinct: bool = False) -> Blocks:
    """A private copy of `given`, whose blocks are in the pool."""
    try:
        blocks = _snapshot(given)
        if isinstance(blocks, list):
            if bool in map(type, blocks[:SHORT]):
                raise InvalidRequest(f"`{name}` must be block numbers, not a mask of booleans")
            blocks = np.frombuffer(bytearray(struct.pack(f"{len(blocks)}q", *blocks)), dtype=np.int64)
    except (TypeError, struct.error):
        raise InvalidRequest(f"`{name}` must be a flat list of block numbers") from None
    long = len(blocks) > max(SHORT, pool_blocks // BYTES_PER_OBJECT)
    if len(blocks) and not (long and _fits(blocks, pool_blocks, distinct)):
        _check_each(name, blocks.tolist(), pool_blocks, distinct)
    return blocks


def _fits(blocks: Blocks, pool_blocks: int, distinct: bool) -> bool:
    """Check a long list by ticking its blocks off. Unlike other indexing, `flat` keeps the GIL."""
    ticks = bytearray(pool_blocks)
    try:
        np.frombuffer(ticks, dtype=np.uint8).flat[blocks] = 1
    except IndexError:
        return False
    signs = blocks.astype("<i8", copy=False).tobytes()[7::8]
    return signs.isascii() and (not distinct or ticks.count(1) == len(blocks))


def _check_each(name: str, blocks: list[int], pool_blocks: int, distinct: bool) -> None:
    for block in (min(blocks), max(blocks)):
        if not 0 <= block < pool_blocks:
            raise InvalidRequest(
                f"block {block} of `{name}` is outside the pool, which has {pool_blocks} blocks"
            )
    if distinct and len(set(blocks)) < len(blocks):
        raise InvalidRequest(f"block {Counter(blocks).most_common(1)[0][0]} is in `{name}` twice")
