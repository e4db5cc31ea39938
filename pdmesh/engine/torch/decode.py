"""Decode attention in bounded memory: tiles of context go through one buffer, a group at a time."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pdmesh.data.device import is_gpu
from pdmesh.engine.torch.inputs import TILE, Inputs, bucket
from pdmesh.engine.torch.paging import VectorIndex, attention_scores, is_masked
from pdmesh.layout import KVLayout

GPU_GATHER_BYTES = 512 * 2**20  # a group must keep a GPU busy for longer than launching its kernels takes
CPU_GATHER_BYTES = 64 * 2**20
NO_PEAK = -1e30  # below every score, but finite, so that a masked score less this is not NaN


def allocate_gather_buffer(layout: KVLayout, sequences: int, max_length: int, device: torch.device) -> Tensor:
    """[tile, vector, head_dim]: room for one layer's KV of a group of tiles."""
    dtype: torch.dtype = getattr(torch, layout.dtype)
    tile = 2 * layout.kv_heads * TILE, layout.head_dim
    nbytes = GPU_GATHER_BYTES if is_gpu(device) else CPU_GATHER_BYTES
    useful = bucket(bucket(sequences) * -(-max_length // TILE))
    tiles = min(useful, max(1, nbytes // (math.prod(tile) * dtype.itemsize)))
    return torch.empty(tiles, *tile, dtype=dtype, device=device)


class DecodeAttention:
    """The attention of one step's decodes. Its memory follows the buffer and the batch, not the contexts."""

    def __init__(self, index: VectorIndex, inputs: Inputs, gather_buffer: Tensor) -> None:
        self._index = index
        self._inputs = inputs
        self._buffer = gather_buffer
        self._heads = gather_buffer.shape[1] // (2 * TILE)
        self._starts = range(0, len(inputs.tile_owners), len(gather_buffer))  # of the groups
        self._latest: _TileGroup | None = None

    def attend(
        self, memory: Tensor, query: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """[decode, head, head_dim], from a layer's vectors and a query of [head, decode, head_dim]."""
        _, batch, dim = query.shape
        heads, starts = self._heads, self._starts
        # The query heads that share a KV head stand where a prompt's tokens would.
        query = query.view(heads, -1, batch, dim).transpose(1, 2)
        # One context can go end to end through the fused kernel. On a GPU that would busy one core a KV head.
        if batch == 1 and len(starts) == 1 and not softcap and not is_gpu(memory.device):
            group = self._group(0)
            keys, values = group.gather(memory).view(2, 1, heads, -1, dim).unbind()
            mask = group.bias(window).view(1, -1).to(query.dtype)
            out = scaled_dot_product_attention(query.transpose(0, 1), keys, values, mask, scale=scale)
            return out.reshape(1, -1, dim)

        # A running softmax: `sums` is relative to `peak`, and is scaled down when a group raises that.
        peak = query.new_full(query.shape[:3], NO_PEAK, dtype=torch.float32)
        sums, peak = self._group(0).attend(memory, query, peak, scale, window, softcap)
        for start in starts[1:]:
            more, raised = self._group(start).attend(memory, query, peak, scale, window, softcap)
            sums, peak = more.addcmul_(sums, (peak - raised).exp_()[..., None]), raised
        weighted, total = sums.transpose(0, 1).split_with_sizes([dim, 1], -1)
        out = torch.div(weighted, total, out=query.new_empty(weighted.shape))
        return out.view(batch, -1, dim)

    def _group(self, start: int) -> "_TileGroup":
        """Only the latest is kept, so a step that has one group works out its indices once for all layers."""
        if self._latest is None or self._latest.start != start:
            self._latest = _TileGroup(self._index, self._inputs, self._buffer, start)
        return self._latest


class _TileGroup:
    """As many of a step's tiles, from `start` on, as the buffer holds."""

    def __init__(self, index: VectorIndex, inputs: Inputs, buffer: Tensor, start: int) -> None:
        self.start = start
        self._batch = len(inputs.rows)
        self._heads = buffer.shape[1] // (2 * TILE)
        here = slice(start, start + len(buffer))
        self._owners = inputs.tile_owners[here]
        self._gathered = buffer[: len(self._owners)].flatten(0, 1)
        positions = inputs.tile_starts[here, None] + self._range(TILE)
        newest = inputs.positions[self._owners, None]
        self._ages = newest - positions  # negative past the end, where the newest token is read again
        self._vectors = index.of_positions(inputs.rows[self._owners, None], positions.minimum(newest))
        self._biases: dict[int | None, Tensor] = {}

    def gather(self, memory: Tensor) -> Tensor:
        """The tiles' vectors, by [K or V, head, tile, token], until the next group is gathered."""
        return torch.index_select(memory, 0, self._vectors, out=self._gathered)

    def bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            self._biases[window] = torch.where(is_masked(self._ages, window), -math.inf, 0.0)[:, None]
        return self._biases[window]

    def attend(
        self,
        memory: Tensor,
        query: Tensor,
        peak: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> tuple[Tensor, Tensor]:
        """Each decode's sums over these tiles, and the new peak that their weights are relative to.

        Both are by [KV head, decode, query head]. A sum is the weighted values, and last the weights.
        """
        owners = self._owners
        keys, values = self.gather(memory).view(2, self._heads, -1, TILE, query.shape[-1]).unbind()
        scores = attention_scores(query.index_select(1, owners), keys, scale, softcap).add_(self.bias(window))
        # With this margin a tile's weights sum to at most 1, so its values cannot overflow float16.
        peaks = scores.amax(-1).add_(math.log(TILE))
        peak = peak.scatter_reduce(1, owners.view(-1, 1).expand_as(peaks), peaks, "amax")
        weights = scores.sub_(peak.index_select(1, owners).unsqueeze(-1)).exp_()
        shares = torch.cat([(weights.to(values.dtype) @ values).float(), weights.sum(-1, keepdim=True)], -1)
        # A bag is summed in order. On a GPU, index_add_ would round differently from run to run.
        rows, firsts = self._bags
        sums, *_ = torch.embedding_bag(shares.view(rows.shape[0], -1), rows, firsts)
        return sums.view(*peak.shape, -1), peak

    @cached_property
    def _bags(self) -> tuple[Tensor, Tensor]:
        """The numbers of all [KV head, tile], and the first of them for each [KV head, decode]."""
        tiles = len(self._owners)
        firsts = torch.searchsorted(self._owners, self._range(self._batch))
        return self._range(self._heads * tiles), (self._range(self._heads)[:, None] * tiles + firsts).view(-1)

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self._owners.device)
