"""vLLM's tensors as pdmesh's pools. It reads vLLM's objects by their attributes, and does not import vLLM.

A model with full attention and like pages throughout is *uniform*: it has one unnamed pool, which every
release of pdmesh can exchange. Any other has a group for each kind of page in each of vLLM's groups. That
group is named after its first layer, and its page format has a digest of its layers' names. So two servers
exchange a group only if it has the same layers in the same order, however vLLM numbered or staged them.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pdmesh import ConfigError, KVLayout, KVPool
from pdmesh.integrations.vllm.tables import TableRule, TableSlice


class CacheLayer(NamedTuple):
    """One layer's cache, in the plain values that pipeline stages tell each other."""

    name: str
    group: int  # vLLM's
    kernel: frozenset[
        str
    ]  # the attention backend, and the instruction set by which the CPU's lays out a page
    page: str  # what else decides the inside of a page
    size: tuple[str, int, int]  # the dtype, the heads on this rank, and a head's bytes for one state
    stride: int  # a page with its padding
    dense: bool  # a state for every token, and no padding
    borrowed: bool  # it reads another layer's KV, and has none of its own


class GroupPool(NamedTuple):
    """A pool, and how a table of vLLM's addresses it."""

    pool: KVPool
    table: int  # which of a request's tables
    parts: int  # the pool's blocks are the attention kernel's, and one of vLLM's holds this many

    def blocks(self, moved: TableSlice) -> list[int]:
        return [block * self.parts + part for block in moved.blocks for part in range(self.parts)]


@dataclass
class RankCache:
    """One worker's part of vLLM's cache. Each tensor is [block, head, state, content], in any order."""

    tensors: Mapping[str, torch.Tensor]
    groups: Sequence[Any]
    modules: Mapping[str, Any]  # the model's attention layers, by name
    release: str  # vLLM's, as "0.35"
    cache_dtype: str
    kv_heads: int  # the model's total
    tp_size: int = 1
    tp_rank: int = 0
    layers: list[CacheLayer] = field(init=False)

    def __post_init__(self) -> None:
        self.layers = []
        for number, group in enumerate(self.groups):
            owners: dict[int, str] = {}  # by address. Those of different groups coincide, and mean nothing
            for name in group.kv_cache_specs:
                owner = owners.setdefault(self.tensors[name].data_ptr(), name)
                self.layers.append(self._describe(name, number, borrowed=owner != name))

    def pools(self, stages: Sequence[Sequence[CacheLayer]]) -> dict[str, GroupPool]:
        """This worker's pools, by name. `stages` has the `layers` of every pipeline stage, in order."""
        if not all(stages):
            raise ConfigError("PdmeshConnector cannot serve a pipeline stage without a KV cache")
        model = [layer for stage in stages for layer in stage]
        if self._is_uniform(model) and (len(stages) == 1 or _numbered_in_order(model)):
            return {"": self._uniform_pool(model)}
        kinds: dict[object, list[CacheLayer]] = {}
        for layer in model:
            if not layer.borrowed:
                kinds.setdefault(layer._replace(name=""), []).append(layer)
        return {
            layers[0].name: self._named_pool(layers)
            for layers in kinds.values()
            if any(layer in self.layers for layer in layers)
        }

    def _describe(self, name: str, group: int, *, borrowed: bool) -> CacheLayer:
        spec, tensor, module = self.groups[group].kv_cache_specs[name], self.tensors[name], self.modules[name]
        if tensor.ndim != 4:
            raise ConfigError(f"PdmeshConnector cannot serve KV tensors of shape {tuple(tensor.shape)}")
        kernel = {module.get_attn_backend().get_name(), *([module.isa] if hasattr(module, "isa") else [])}
        if _is_state(spec):
            names = ["shapes", "dtypes", "state_alignment", "tp_replicated"]
        else:
            names = ["head_size", "head_size_v", "tokens_per_state", "kv_quant_mode", "max_tp_shards"]
            names += ["num_head_slots", "state_content_bytes"]
        page = " ".join([type(spec).__name__, *(f"{each}={getattr(spec, each)}" for each in names)])
        size = (str(tensor.dtype), spec.num_heads, spec.state_content_size_bytes)
        dense = spec.tokens_per_state == 1 and spec.page_size_bytes == spec.unpadded_page_size_bytes
        return CacheLayer(name, group, frozenset(kernel), page, size, spec.page_size_bytes, dense, borrowed)

    def _is_uniform(self, model: Sequence[CacheLayer]) -> bool:
        one_table = [TableRule.of(group).kind for group in self.groups] == ["full"]
        return one_table and all(layer.dense and layer.size == model[0].size for layer in model)

    def _uniform_pool(self, model: Sequence[CacheLayer]) -> GroupPool:
        """Nothing about this layout may change, or servers of two releases would refuse each other."""
        spec, tensor = self._first(self.layers)
        kv_heads, heads, page_format = self.kv_heads, tensor.shape[1], self._format(model)
        if type(spec).__name__ == "MLAAttentionSpec" and heads == 1:
            kv_heads = 1  # every rank holds the one latent
        elif _is_packed(spec) or heads != max(1, kv_heads // self.tp_size):
            kv_heads = heads * self.tp_size
            page_format += f" {_packing(tensor)} for tp_size={self.tp_size}"
        layers = [layer for layer in model if not layer.borrowed]
        return self._wrap(layers, kv_heads=kv_heads, page_format=page_format)

    def _named_pool(self, layers: Sequence[CacheLayer]) -> GroupPool:
        spec, tensor = self._first(layers)
        digest = hashlib.sha256(" ".join(layer.name for layer in layers).encode()).hexdigest()[:16]
        rule = TableRule.of(self.groups[layers[0].group])
        page_format = f"{self._format(layers)} {rule} layers={digest} {layers[0].page}"
        heads = tensor.shape[1]
        if _is_state(spec):
            sharing = "replicated" if spec.tp_replicated else "opaque"
        elif _is_packed(spec):
            sharing = "replicated" if spec.max_tp_shards == 1 else "opaque"
            page_format += f" {_packing(tensor)}" if heads > 1 else ""
        elif spec.max_tp_shards == 1:
            sharing = "replicated"
        else:
            # The model's total may not be this layer's. If ranks in fact repeat heads, this one is too high,
            # and so differs from that of a server with another TP size.
            sharing, heads = "heads", heads * min(self.tp_size, spec.max_tp_shards or self.tp_size)
        return self._wrap(layers, kv_heads=heads, sharing=sharing, page_format=page_format)

    def _wrap(self, layers: Sequence[CacheLayer], **fields: Any) -> GroupPool:
        """A pool over this stage's share of `layers`."""
        ours = [layer for layer in layers if layer in self.layers]
        spec, tensor = self._first(ours)
        states = tensor.shape[2]
        layout = KVLayout(
            layers=len(ours),
            first_layer=layers.index(ours[0]),
            total_layers=len(layers),
            head_dim=tensor.shape[3] if _is_state(spec) else spec.head_size,
            block_size=states,
            dtype=str(tensor.dtype),
            tp_size=self.tp_size,
            tp_rank=self.tp_rank,
            page_bytes=tensor[0].nbytes,
            **fields,
        )
        pool = KVPool.wrap(layout, [self.tensors[layer.name] for layer in ours])
        return GroupPool(pool, ours[0].group, spec.num_states // states)

    def _first(self, layers: Sequence[CacheLayer]) -> tuple[Any, torch.Tensor]:
        """The spec and the tensor of the first of `layers` that this stage holds."""
        layer = next(layer for layer in layers if layer in self.layers)
        return self.groups[layer.group].kv_cache_specs[layer.name], self.tensors[layer.name]

    def _format(self, layers: Sequence[CacheLayer]) -> str:
        kernels = sorted({name for layer in layers for name in layer.kernel})
        return f"vllm-{self.release} backend={'+'.join(kernels)} kv_cache_dtype={self.cache_dtype}"


def _is_state(spec: Any) -> bool:
    return type(spec).__name__ == "MambaSpec"


def _is_packed(spec: Any) -> bool:
    """Whether the backend packs a page its own way, so that it fits only the same physical order."""
    return (spec.num_head_slots, spec.state_content_bytes) != (None, None)


def _packing(tensor: torch.Tensor) -> str:
    return f"packed by {'head' if tensor.stride(1) >= tensor.stride(2) else 'token'}"


def _numbered_in_order(model: Sequence[CacheLayer]) -> bool:
    """Whether the layers are of one list, in order, as an unstaged server has them.

    A uniform pool does not name its layers, so nothing else would notice another order.
    """
    names = [re.match(r"(\D*)(\d+)", layer.name) for layer in model if not layer.borrowed]
    places = [(name[1], int(name[2])) for name in names if name]
    return len(places) == len(names) and places == sorted(places) and places[0][0] == places[-1][0]
