"""What prefill and decode attention share: where a token lies in the pool, its mask and its scores.

A layer of the pool is seen as a list of vectors, one for each block, head, K or V, and token. Only
vectors that a sequence has written are ever read: masking would not be enough, since a block's stale
tail may hold NaN.
"""

import torch
from torch import Tensor

from pdmesh.layout import KVLayout


class VectorIndex:
    """The numbers of tokens' vectors within a layer, in the order [K or V, head, token]."""

    def __init__(self, layout: KVLayout, table: Tensor) -> None:
        self._table = table
        self._block_size = layout.block_size
        self._per_block = 2 * layout.kv_heads * layout.block_size
        # [K or V, head, 1]: from a token's first vector to each of its others
        offsets = torch.arange(0, self._per_block, layout.block_size, device=table.device)
        self._offsets = offsets.view(-1, 2, 1).transpose(0, 1)

    def of_slots(self, slots: Tensor) -> Tensor:
        return self._of(slots // self._block_size, slots)

    def of_positions(self, rows: Tensor | int, positions: Tensor) -> Tensor:
        """For these positions of the sequences in these rows of the request table."""
        return self._of(self._table[rows, positions // self._block_size].long(), positions)

    def _of(self, blocks: Tensor, positions: Tensor) -> Tensor:
        firsts = blocks * self._per_block + positions % self._block_size
        return (firsts.view(-1) + self._offsets).reshape(-1)


def is_masked(ages: Tensor, window: int | None) -> Tensor:
    """Which keys a query must not see, given how many positions before it each one is."""
    return (ages < 0) | (ages >= window) if window else ages < 0


def attention_scores(queries: Tensor, keys: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = ((queries * scale) @ keys.mT).float()  # scaled first, or float16 could overflow
    return scores.div_(softcap).tanh_().mul_(softcap) if softcap else scores
