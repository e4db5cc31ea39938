"""SGLang's buffers as pdmesh's pools. It reads SGLang's objects by their attributes, and imports none.

SGLang lists its buffers by *component*: the target's KV, a drafter's, and each kind of state. A component has
one list of indices for a request, and becomes one group, or one for each size of page that it has. Groups are
named by component, so two servers that differ in one refuse each other by that name.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdmesh import ConfigError, KVLayout, KVPool
from pdmesh.data.device import is_gpu
from pdmesh.layout import ITEM_BYTES, Sharing

# Which of prefill's indices decode lacks: those past its cached prefix, those of them that a window reaches,
# or all.
Reach = Literal["suffix", "window", "all"]
STATES: dict[str, Reach] = {
    "mamba": "all",
    "swa": "window",
    "dsa": "suffix",
    "block_scale": "suffix",
    "block_scale_swa": "window",
}
BY_TOKEN = "sglang K or V by token"
Indices = NDArray[np.integer[Any]]


class StageLayer(NamedTuple):
    """One buffer of a component on this rank, which is one layer of a pool."""

    address: int
    page_bytes: int
    pages: int
    part: int = 0  # which of its model layer's buffers in this component, such as a convolution's or an SSM's
    stride: int | None = None  # from one page to the next, if they are not back to back


class Component(NamedTuple):
    """Buffers that one list of indices addresses."""

    name: str
    state: int | None  # its place among a request's state indices, or None if it goes by the KV's pages
    reach: Reach
    layers: list[StageLayer]
    fields: dict[str, Any]  # of its layout


class StateGroup(NamedTuple):
    pool: KVPool
    state: int | None
    reach: Reach


# What pipeline stages tell each other: for each component, the part and the page size of each layer.
StageKinds = dict[str, list[tuple[int, int]]]


@dataclass
class RankPools:
    """One rank's groups, and how SGLang's indices address them."""

    groups: dict[str, StateGroup]
    page_size: int
    window: int  # the tokens of a sliding window's tail

    @property
    def pools(self) -> dict[str, KVPool]:
        return {name: group.pool for name, group in self.groups.items()}

    @property
    def on_gpu(self) -> bool:
        return any(is_gpu(group.pool.device) for group in self.groups.values())

    def nbytes(self, blocks: Mapping[str, Indices]) -> int:
        return sum(len(each) * self.groups[name].pool.layout.block_bytes for name, each in blocks.items())

    def blocks(self, pages: Indices, states: Sequence[Any] | None) -> dict[str, Any]:
        """Each group's blocks. Only a request's last chunk has `states`."""
        blocks = {}
        for name, group in self.groups.items():
            if group.state is None:
                blocks[name] = pages
            elif states:
                blocks[name] = np.asarray(states[group.state], np.int64).reshape(-1)
        return blocks

    def skips(self, cached: int, tokens: int) -> dict[str, int]:
        """The blocks that decode leaves out if it has `cached` of a prompt's `tokens`. Prefill offers all."""
        first_in_window = max(0, tokens - self.window) // self.page_size
        pages = cached // self.page_size
        skips = {"suffix": pages, "window": max(0, pages - first_in_window), "all": 0}
        return {name: skips[group.reach] for name, group in self.groups.items()}


@dataclass
class RankBuffers:
    """One rank's part of SGLang's cache."""

    args: Any  # SGLang's KVArgs
    storage: Any
    draft_pool: Any
    kv_heads: int  # the model's total
    device: str = "cpu"
    tp_size: int = 1
    tp_rank: int = 0

    def __post_init__(self) -> None:
        self.components = [component for component in self._components() if component.layers]
        self.kinds: StageKinds = {
            each.name: [(layer.part, layer.page_bytes) for layer in each.layers] for each in self.components
        }

    def pools(self, stages: Sequence[StageKinds], stage: int) -> RankPools:
        """This rank's pools. `stages` has the `kinds` of every pipeline stage, in order."""
        if not all(stages):
            raise ConfigError("pdmesh cannot serve a pipeline stage without a KV cache")
        groups = {}
        for component in self.components:
            by_stage = [each.get(component.name, []) for each in stages]
            everywhere = [kind for kinds in by_stage for kind in kinds]
            if (
                len(stages) > 1
                and component.name == "mamba"
                and not self.args.state_layer_ids[component.state]
            ):
                raise ConfigError(
                    "pdmesh cannot serve pipeline stages of a state cache beside sliding windows"
                )
            kinds = sorted(dict.fromkeys(everywhere), key=lambda kind: kind[0])
            for number, kind in enumerate(kinds):
                if layers := [layer for layer in component.layers if (layer.part, layer.page_bytes) == kind]:
                    first = sum(earlier.count(kind) for earlier in by_stage[:stage])
                    pool = self._pool(component, layers, first, everywhere.count(kind))
                    name = f"{component.name}.{number}" if number else component.name
                    groups[name] = StateGroup(pool, component.state, component.reach)
        return RankPools(
            groups, self.args.page_size, max(self.storage.retained_window_lengths().values(), default=0)
        )

    def _components(self) -> Iterator[Component]:
        args = self.args
        buffers = _buffers(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)
        target = len(buffers) - args.num_draft_entries
        owner = self.storage.view(self.storage.owner)
        yield self._attention("kv", None, "suffix", buffers[:target], owner)
        yield self._attention("draft", None, "suffix", buffers[target:], self.draft_pool)
        for state, state_type in enumerate(args.state_types):
            name = state_type.value
            if name not in STATES or args.state_types.count(state_type) > 1:
                raise ConfigError(f"pdmesh cannot serve a model with {name} state")
            buffers = _buffers(
                args.state_data_ptrs[state], args.state_data_lens[state], args.state_item_lens[state]
            )
            if name == "swa":
                yield self._attention(name, state, STATES[name], buffers, owner.swa_kv_pool)
                continue
            if name.startswith("block_scale"):
                buffers = _in_parts(buffers, list(range(len(buffers) // 2)) * 2)  # all K's, then all V's
            elif layer_ids := args.state_layer_ids[state]:
                buffers = _in_parts(buffers, layer_ids)
            if name == "mamba" and (by_head := self._state_by_head(state, buffers)):
                yield by_head
                continue
            yield self._opaque(
                name, state, STATES[name], buffers, "replicated" if name == "dsa" else "opaque"
            )

    def _attention(
        self, name: str, state: int | None, reach: Reach, buffers: list[StageLayer], pool: Any
    ) -> Component:
        """K and V as tokens of heads where the pool says that they are, so that TP sizes may differ."""
        pool = getattr(pool, "full_kv_pool", pool)
        if not buffers or hasattr(pool, "kv_lora_rank"):  # MLA: every rank holds the one latent
            return self._opaque(name, state, reach, buffers, "replicated", "latent")
        half = len(buffers) // 2
        dtype = str(pool.store_dtype).removeprefix("torch.")
        order = getattr(pool, "kv_cache_layout", type(pool).__name__)
        if order == "nhd" and dtype in ITEM_BYTES:
            heads = pool.head_num
            row = self.args.page_size * heads * ITEM_BYTES[dtype]
            sizes = [row * pool.head_dim] * half + [row * pool.v_head_dim] * half
            if [buffer.page_bytes for buffer in buffers] == sizes:
                # K and V are layers of their own. As halves of one page they would alternate on the wire,
                # and neighbouring pages could not move as one piece.
                layers = [each for pair in zip(buffers[:half], buffers[half:], strict=True) for each in pair]
                # A window or a drafter may have other heads than the model. With one head a rank, its total
                # cannot be told. A wrong one does no harm: such ranks read only their neighbours, and a
                # server that has more a rank knows the total, and is refused.
                usual = heads == max(1, self.kv_heads // self.tp_size)
                total = self.kv_heads if usual else heads * self.tp_size
                fields = {"kv_heads": total, "head_dim": pool.head_dim, "dtype": dtype}
                return Component(name, state, reach, layers, fields | {"page_format": BY_TOKEN})
        if len(buffers) % 2:
            raise ConfigError(f"pdmesh cannot serve the buffers of a {type(pool).__name__}")
        return self._opaque(name, state, reach, _in_parts(buffers, list(range(half)) * 2), "opaque", order)

    def _state_by_head(self, state: int, buffers: list[StageLayer]) -> Component | None:
        """A state cache as heads, so that TP sizes may differ, or None if SGLang does not say how it is cut.

        A buffer's slot is rows of channels. A convolution's row is sections, such as q, k and v, and a rank
        has its share of each. So each section of each row is a layer of its own.
        """
        args, tp_size = self.args, self.tp_size
        widths, named = args.state_dim_per_tensor[state], args.state_conv_shard_groups[state]
        if not any(named):
            return None
        sections = [each or [width * tp_size] for each, width in zip(named, widths, strict=True)]
        heads = math.gcd(*(channels for each in sections for channels in each))
        # Ranks repeat the channels of a buffer of width 0, and those of which there are too few to go round.
        if heads % tp_size or any(
            not width or sum(each) != width * tp_size for each, width in zip(sections, widths, strict=True)
        ):
            return None
        layers = []
        for buffer, each, rows in zip(buffers, sections, args.state_slice_outer_counts[state], strict=True):
            address = buffer.address
            for channels in list(each) * rows:
                size = buffer.page_bytes // rows * channels // sum(each)
                layers.append(buffer._replace(address=address, page_bytes=size, stride=buffer.page_bytes))
                address += size
        return Component("mamba", state, "all", layers, {"kv_heads": heads, "page_format": "sglang state"})

    def _opaque(
        self,
        name: str,
        state: int | None,
        reach: Reach,
        buffers: list[StageLayer],
        sharing: Sharing,
        form: str = "",
    ) -> Component:
        layers = [buffer for buffer in buffers if buffer.pages]  # a layer may borrow another's
        return Component(
            name, state, reach, layers, {"sharing": sharing, "page_format": f"sglang {form or name}"}
        )

    def _pool(self, component: Component, layers: Sequence[StageLayer], first: int, total: int) -> KVPool:
        fields = {"kv_heads": 1, "head_dim": 1, "dtype": "uint8", **component.fields}
        layout = KVLayout(
            layers=len(layers),
            first_layer=first,
            total_layers=total,
            block_size=self.args.page_size,
            tp_size=self.tp_size,
            tp_rank=self.tp_rank,
            page_bytes=layers[0].page_bytes,
            **fields,
        )
        addresses, pages = [layer.address for layer in layers], min(layer.pages for layer in layers)
        dims = "block token head dim" if layout.page_format == BY_TOKEN else None
        return KVPool.from_addresses(
            layout, addresses, pages, block_stride=layers[0].stride, device=self.device, dims=dims
        )


def _buffers(addresses: Sequence[int], lengths: Sequence[int], page_bytes: Sequence[int]) -> list[StageLayer]:
    return [
        StageLayer(address, size, size and length // size)
        for address, length, size in zip(addresses, lengths, page_bytes, strict=True)
    ]


def _in_parts(buffers: Sequence[StageLayer], layer_ids: Sequence[int]) -> list[StageLayer]:
    """Number each layer's buffers. SGLang lists them part by part, so stages' lists cannot be joined."""
    seen: Counter[int] = Counter()
    parts = []
    for buffer, layer in zip(buffers, layer_ids, strict=True):
        parts.append(buffer._replace(part=seen[layer]))
        seen[layer] += 1
    return parts
