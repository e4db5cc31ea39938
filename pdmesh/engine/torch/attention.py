"""Attention on the paged pool, in the form that transformers lets a model call.

A layer of the pool is seen as a list of vectors, one for each block, head, K or V, and token. Only
vectors that a sequence has written are ever read: masking would not be enough, since a block's stale
tail may hold NaN.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pdmesh.data.pool import KVPool
from pdmesh.engine.runner import OnLayer
from pdmesh.engine.torch.inputs import TILE, Inputs, PromptChunk

MAX_QUERIES = 512  # attention that needs a mask takes this many queries at a time, to bound its memory


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    paged: "PagedStep",
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Tensors come as [1, heads, tokens, head_dim], and the result is [1, tokens, heads, head_dim]."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    paged.write(module.layer_idx, key, value)
    return paged.attend(module.layer_idx, query, key, value, scale, sliding_window, softcap)[None], None


class PagedStep:
    """One step's indices into the pool, worked out once for all layers, and attention over them.

    Nothing here waits for the device.
    """

    def __init__(self, pool: KVPool, table: Tensor, inputs: Inputs, on_layer: OnLayer) -> None:
        self._pool = pool
        self._table = table
        self._inputs = inputs
        self._on_layer = on_layer
        self._block_size = pool.layout.block_size
        self._heads = pool.layout.kv_heads
        self._dim = pool.layout.head_dim
        # [K or V, head, 1]: from a token's first vector to each of its others
        self._offsets = (
            self._range(0, 2 * self._heads).view(self._heads, 2, 1).transpose(0, 1) * self._block_size
        )
        self._writes = self._vectors(inputs.slot_mapping // self._block_size, inputs.slot_mapping)
        self._decodes = len(inputs.rows)
        self._biases: dict[int | None, Tensor] = {}
        self._contexts = {
            chunk: self._context(chunk.row, self._range(0, chunk.start + chunk.count))
            for chunk in inputs.chunks
            if chunk.start
        }
        if self._decodes:
            positions = inputs.tile_starts[:, None] + self._range(0, TILE)
            newest = inputs.positions[inputs.tile_owners, None]
            self._ages = newest - positions  # negative past the end, where the newest token is read again
            self._tiles = self._context(inputs.rows[inputs.tile_owners, None], positions.minimum(newest))
            self._gathered = pool.layer(0).new_empty((len(self._tiles), self._dim))  # reused by every layer

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        vectors = torch.cat([key, value]).view(-1, self._dim)
        self._pool.layer(layer).view(-1, self._dim).index_copy_(0, self._writes, vectors)
        self._on_layer(layer + 1)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """[tokens, heads, head_dim], for decodes and then chunks."""
        memory = self._pool.layer(layer).view(-1, self._dim)
        parts = []
        if self._decodes:
            parts.append(self._decode(memory, query[0, :, : self._decodes], scale, window, softcap))
        for chunk in self._inputs.chunks:
            here = slice(chunk.offset, chunk.offset + chunk.count)
            keys, values = key[:, :, here], value[:, :, here]
            if chunk.start:
                context = memory.index_select(0, self._contexts[chunk])
                keys, values = context.view(2, 1, self._heads, -1, self._dim)
            parts += self._prefill(chunk, query[:, :, here], keys, values, scale, window, softcap)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _decode(
        self, memory: Tensor, query: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """Attend within every tile at once, then merge each sequence's tiles under one softmax."""
        owners = self._inputs.tile_owners
        batch = self._decodes
        heads, dim = self._heads, self._dim
        if window not in self._biases:
            masked = _masked(self._ages, window)
            self._biases[window] = torch.where(masked, -math.inf, 0.0)[:, None]
        bias = self._biases[window]
        torch.index_select(memory, 0, self._tiles, out=self._gathered)
        keys, values = self._gathered.view(2, heads, -1, TILE, dim)
        # The query heads that share a KV head stand where a prompt's tokens would.
        query = query.view(heads, -1, batch, dim).transpose(1, 2)
        if batch == 1 and not softcap:  # its tiles are one context, end to end
            keys, values = keys.view(1, heads, -1, dim), values.view(1, heads, -1, dim)
            mask = bias.view(1, -1).to(query.dtype)
            out = scaled_dot_product_attention(query.transpose(0, 1), keys, values, mask, scale=scale)
            return out.reshape(1, -1, dim)

        scores = _scores(query.index_select(1, owners), keys, scale, softcap).add_(bias)
        peaks = scores.amax(-1)  # [KV head, tile, query head]
        peak = peaks.new_full((heads, batch, peaks.shape[-1]), -math.inf)
        peak.scatter_reduce_(1, owners[None, :, None].expand_as(peaks), peaks, "amax")
        weights = scores.sub_(peak.index_select(1, owners)[..., None]).exp_()
        total = torch.zeros_like(peak).index_add_(1, owners, weights.sum(-1))
        weights /= total.index_select(1, owners)[..., None]
        shares: Tensor = (weights.to(values.dtype) @ values).float().transpose(0, 1).contiguous()
        out = shares.new_zeros((batch, *shares.shape[1:])).index_add_(0, owners, shares)
        return out.view(batch, -1, dim).to(values.dtype)

    def _prefill(
        self,
        chunk: PromptChunk,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> list[Tensor]:
        group = query.shape[1] // self._heads
        if not chunk.start and not softcap and chunk.count <= (window or chunk.count):
            if group > 1:  # not every fused kernel can share KV heads
                keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
            out = scaled_dot_product_attention(query, keys, values, is_causal=True, scale=scale)
            return [out[0].transpose(0, 1)]
        parts = []
        for at in range(0, chunk.count, MAX_QUERIES):
            queries = query[:, :, at : at + MAX_QUERIES]
            start = chunk.start + at
            end = start + queries.shape[2]
            oldest = max(0, start - window + 1) if window else 0
            masked = _masked(self._range(start, end)[:, None] - self._range(oldest, end), window)
            # The query heads that share a KV head follow each other as more tokens would. So a short
            # chunk after a long cached prefix does not copy that prefix for each of them.
            queries = queries.reshape(1, self._heads, -1, self._dim)
            masked = masked.repeat(group, 1)
            near_keys, near_values = keys[:, :, oldest:end], values[:, :, oldest:end]
            if softcap:
                scores = _scores(queries, near_keys, scale, softcap).masked_fill_(masked, -math.inf)
                out = scores.softmax(-1).to(values.dtype) @ near_values
            else:
                out = scaled_dot_product_attention(queries, near_keys, near_values, ~masked, scale=scale)
            parts.append(out.reshape(-1, end - start, self._dim).transpose(0, 1))
        return parts

    def _context(self, rows: Tensor | int, positions: Tensor) -> Tensor:
        return self._vectors(self._table[rows, positions // self._block_size].long(), positions)

    def _vectors(self, blocks: Tensor, positions: Tensor) -> Tensor:
        """The numbers of these tokens' vectors, in the order [K or V, head, token]."""
        firsts = blocks * (2 * self._heads * self._block_size) + positions % self._block_size
        return (firsts.view(-1) + self._offsets).reshape(-1)

    def _range(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self._table.device)


def _masked(ages: Tensor, window: int | None) -> Tensor:
    """Which keys a query must not see, given how many positions before it each one is."""
    return (ages < 0) | (ages >= window) if window else ages < 0


def _scores(queries: Tensor, keys: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = ((queries * scale) @ keys.mT).float()  # scaled first, or float16 could overflow
    return scores.div_(softcap).tanh_().mul_(softcap) if softcap else scores
