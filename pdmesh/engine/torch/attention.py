"""Attention on the paged pool, in the form that transformers lets a model call."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from pdmesh.data.device import is_gpu
from pdmesh.data.pool import KVPool
from pdmesh.engine.runner import OnLayer
from pdmesh.engine.torch.decode import DecodeAttention
from pdmesh.engine.torch.inputs import Inputs, PromptChunk
from pdmesh.engine.torch.paging import VectorIndex, attention_scores, is_masked

MAX_QUERIES = 512  # attention that may need a mask takes this many queries at a time, to bound its memory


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

    def __init__(
        self, pool: KVPool, table: Tensor, inputs: Inputs, gather_buffer: Tensor, on_layer: OnLayer
    ) -> None:
        self._pool = pool
        self._inputs = inputs
        self._on_layer = on_layer
        self._device = table.device
        self._heads = pool.layout.kv_heads
        self._dim = pool.layout.head_dim
        index = VectorIndex(pool.layout, table)
        self._writes = index.of_slots(inputs.slot_mapping)
        self._decodes = len(inputs.rows)
        self._contexts = {
            chunk: index.of_positions(chunk.row, self._range(0, chunk.start + chunk.count))
            for chunk in inputs.chunks
            if chunk.start
        }
        self._decode = DecodeAttention(index, inputs, gather_buffer)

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
            parts.append(self._decode.attend(memory, query[0, :, : self._decodes], scale, window, softcap))
        for chunk in self._inputs.chunks:
            here = slice(chunk.offset, chunk.offset + chunk.count)
            keys, values = key[:, :, here], value[:, :, here]
            if chunk.start:
                context = memory.index_select(0, self._contexts[chunk])
                keys, values = context.view(2, 1, self._heads, -1, self._dim)
            parts += self._prefill(chunk, query[:, :, here], keys, values, scale, window, softcap)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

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
            if is_gpu(self._device) and not softcap and end <= (window or end):
                out = self._causal(queries, keys[:, :, :end], values[:, :, :end], scale)
            else:
                out = self._masked(queries, keys, values, start, scale, window, softcap)
            parts.append(out.reshape(-1, end - start, self._dim).transpose(0, 1))
        return parts

    def _causal(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Attention of a context's last tokens. A GPU's fused kernels do that with no mask in memory."""
        # The query heads that share a KV head stand as a batch, over which the keys are not copied.
        queries = torch.unflatten(queries[0], 0, (self._heads, -1)).transpose(0, 1)
        keys, values = (each.expand(len(queries), -1, -1, -1) for each in (keys, values))
        causal = causal_lower_right(queries.shape[2], keys.shape[2])
        return scaled_dot_product_attention(queries, keys, values, causal, scale=scale).transpose(0, 1)

    def _masked(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        start: int,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        end = start + queries.shape[2]
        oldest = max(0, start - window + 1) if window else 0
        masked = is_masked(self._range(start, end)[:, None] - self._range(oldest, end), window)
        # The query heads that share a KV head follow each other as more tokens would. So a short
        # chunk after a long cached prefix does not copy that prefix for each of them.
        masked = masked.repeat(queries.shape[1] // self._heads, 1)
        queries = queries.reshape(1, self._heads, -1, self._dim)
        keys, values = keys[:, :, oldest:end], values[:, :, oldest:end]
        if not softcap:
            return scaled_dot_product_attention(queries, keys, values, ~masked, scale=scale)
        scores = attention_scores(queries, keys, scale, softcap).masked_fill_(masked, -math.inf)
        return scores.softmax(-1).to(values.dtype) @ values

    def _range(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self._device)
