"""A transfer benchmark's workload: blocks scattered at random on both sides, whose bytes can be checked."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pdmesh.data.device import is_gpu, on_device, synchronize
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
    with on_device(pool.device):
        for layer, span in _chunks(pool.layout, pool.blocks):
            pattern = _pattern(pool.layout, layer, np.arange(pool.blocks)[span])
            _words(pool, layer)[span] = _beside(pool, pattern)
    synchronize(pool.device)


def clear(pool: KVPool, blocks: Blocks) -> None:
    """Zero the blocks, so that bytes left by an earlier round cannot pass for this one's."""
    with on_device(pool.device):
        index = _beside(pool, blocks)
        for layer in range(pool.layout.layers):
            _words(pool, layer)[index] = 0
    synchronize(pool.device)


def check(pool: KVPool, request: TransferRequest) -> None:
    """Raise unless `into` holds what `fill` put in `blocks`."""
    for layer, span in _chunks(pool.layout, len(request.into)):
        with on_device(pool.device):
            arrived = _words(pool, layer)[_beside(pool, request.into[span])]
            if (arrived != _beside(pool, _pattern(pool.layout, layer, request.blocks[span]))).any():
                raise TransferError(f"layer {layer} arrived with wrong bytes")


def _chunks(layout: KVLayout, blocks: int) -> Iterator[tuple[int, slice]]:
    step = max(1, CHUNK_BYTES // layout.page_bytes)
    for layer in range(layout.layers):
        for start in range(0, blocks, step):
            yield layer, slice(start, start + step)


def _words(pool: KVPool, layer: int) -> Any:
    """On the host an array, since torch's threads would go on spinning while a transfer is timed."""
    words = pool.layer(layer).flatten(2).view(torch.int64)
    return words if is_gpu(pool.device) else words.numpy()


def _beside(pool: KVPool, array: NDArray[np.int64]) -> Any:
    return torch.from_numpy(array).to(pool.device) if is_gpu(pool.device) else array


def _pattern(layout: KVLayout, layer: int, blocks: Blocks) -> NDArray[np.int64]:
    firsts = ((layer + 1) << 52) + (blocks[:, None] << 28) + (np.array(layout.heads) << 22)
    words: NDArray[np.int64] = firsts[:, :, None] + np.arange(head_bytes(layout) // 8)
    return words
