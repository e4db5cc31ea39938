"""A transfer benchmark's workload: blocks scattered at random on both sides, whose bytes can be checked."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pdmesh.data.plan import Blocks
from pdmesh.data.pool import KVPool
from pdmesh.errors import TransferError
from pdmesh.layout import KVLayout, head_bytes

CHUNK_BYTES = 1 << 20  # filled or checked at once, so that neither shows in the process's peak memory


def layout_of(piece_bytes: int, layers: int = 32) -> KVLayout:
    """A layout whose pages, the pieces of a transfer, have this size."""
    return KVLayout(layers=layers, kv_heads=1, head_dim=piece_bytes // 64, block_size=16, dtype="bfloat16")


class TransferRequest(NamedTuple):
    """The owner's blocks to read, and the reader's blocks to write."""

    blocks: Blocks
    into: Blocks


def draw(pool_blocks: int, blocks: int, seed: int, requests: int = 1) -> list[TransferRequest]:
    """Requests of `blocks` blocks each, which share none."""
    generator = np.random.default_rng(seed)
    source, destination = (
        generator.choice(pool_blocks, (requests, blocks), replace=False) for _ in ("source", "destination")
    )
    return [TransferRequest(*pair) for pair in zip(source, destination, strict=True)]


def fill(pool: KVPool) -> None:
    """Give every word a value of its own, by its layer, block, head and place."""
    for layer, span in _chunks(pool.layout, pool.blocks):
        _words(pool, layer)[span] = _pattern(pool.layout, layer, np.arange(pool.blocks)[span])


def check(pool: KVPool, request: TransferRequest) -> None:
    """Raise unless `into` holds what `fill` put in `blocks`."""
    for layer, span in _chunks(pool.layout, len(request.into)):
        arrived = _words(pool, layer)[request.into[span]]
        if not np.array_equal(arrived, _pattern(pool.layout, layer, request.blocks[span])):
            raise TransferError(f"layer {layer} arrived with wrong bytes")


def _chunks(layout: KVLayout, blocks: int) -> Iterator[tuple[int, slice]]:
    step = max(1, CHUNK_BYTES // layout.page_bytes)
    for layer in range(layout.layers):
        for start in range(0, blocks, step):
            yield layer, slice(start, start + step)


def _words(pool: KVPool, layer: int) -> NDArray[np.int64]:
    return pool.layer(layer).flatten(2).view(torch.int64).numpy()


def _pattern(layout: KVLayout, layer: int, blocks: Blocks) -> NDArray[np.int64]:
    firsts = ((layer + 1) << 52) + (blocks[:, None] << 28) + (np.array(layout.heads) << 22)
    words: NDArray[np.int64] = firsts[:, :, None] + np.arange(head_bytes(layout) // 8)
    return words
