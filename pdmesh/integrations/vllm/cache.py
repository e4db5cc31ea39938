"""vLLM's KV cache in pdmesh's terms: which kinds are served, and how their tensors become a pool.

It reads vLLM's config objects by their attributes, and does not import vLLM.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pdmesh import ConfigError, KVLayout, KVPool

SUPPORTED_SPECS = ("AttentionSpec", "MLAAttentionSpec")
UNSUPPORTED_PARALLELISM = (
    "pipeline_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
)


def check_supported(parallel: Any, groups: Sequence[Any]) -> None:
    """Raise ConfigError unless all layers keep pages of one shape for every token, in one block table."""
    if reason := _unsupported_reason(parallel, groups):
        raise ConfigError(f"PdmeshConnector cannot serve {reason}")


def _unsupported_reason(parallel: Any, groups: Sequence[Any]) -> str | None:
    for name in UNSUPPORTED_PARALLELISM:
        if (size := getattr(parallel, name)) > 1:
            return f"{name}={size}"
    managers = [group.manager_cls.__name__ for group in groups]
    if managers == ["SlidingWindowManager"]:
        return "a model whose layers all have a sliding window: pass --disable-sliding-window"
    if managers != ["FullAttentionManager"]:
        return f"a KV cache under {' and '.join(managers) or 'no manager'}: it needs one FullAttentionManager"
    specs = groups[0].kv_cache_specs
    for layer, spec in specs.items():
        if type(spec).__name__ not in SUPPORTED_SPECS:
            return f"the {type(spec).__name__} of {layer}"
        if spec.tokens_per_state != 1:
            return f"the compressed cache of {layer} (tokens_per_state={spec.tokens_per_state})"
        if spec.page_size_bytes != spec.unpadded_page_size_bytes:
            return f"the padded pages of {layer}"
    first, *others = specs
    for layer in others:
        for name in ("dtype", "num_heads", "state_content_size_bytes"):
            if getattr(specs[layer], name) != getattr(specs[first], name):
                return f"layers with unlike pages: {name} differs between {first} and {layer}"
    return None


def wrap(
    tensors: Mapping[str, torch.Tensor], group: Any, *, kv_heads: int, tp_size: int, tp_rank: int, kernel: str
) -> KVPool:
    """A pool over vLLM's own tensors, each [block, head, token, content] in any physical order.

    The pool's blocks are the attention kernel's, of which one of vLLM's may hold several. `kv_heads` is the
    model's total, and `kernel` names whatever decides the inside of a page.
    """
    # A layer that shares another's KV has the very same view.
    layers = list({tensors[name].data_ptr(): tensors[name] for name in group.kv_cache_specs}.values())
    first, spec = layers[0], next(iter(group.kv_cache_specs.values()))
    if first.ndim != 4:
        raise ConfigError(f"PdmeshConnector cannot serve KV tensors of shape {tuple(first.shape)}")
    _, heads, tokens, _ = first.shape
    page_format = f"vllm-0.35 {kernel}"
    if type(spec).__name__ == "MLAAttentionSpec" and heads == 1:
        kv_heads = 1  # every rank holds the one latent
    elif (spec.num_head_slots, spec.state_content_bytes, heads) != (None, None, max(1, kv_heads // tp_size)):
        # The backend packs the page its own way, so it fits only the same rank of the same arrangement.
        kv_heads = heads * tp_size
        order = "head" if first.stride(1) >= first.stride(2) else "token"
        page_format += f" packed by {order} for tp_size={tp_size}"
    layout = KVLayout(
        layers=len(layers),
        kv_heads=kv_heads,
        head_dim=spec.head_size,
        block_size=tokens,
        dtype=str(first.dtype),
        tp_size=tp_size,
        tp_rank=tp_rank,
        page_bytes=first[0].nbytes,
        page_format=page_format,
    )
    return KVPool.wrap(layout, layers)


def pool_blocks(table: Sequence[int], block_size: int, layout: KVLayout, tokens: range) -> list[int]:
    """The pool's blocks that hold `tokens` of a request, given its table of vLLM's blocks."""
    parts = block_size // layout.block_size
    positions = range(tokens.start // layout.block_size, -(-tokens.stop // layout.block_size))
    return [table[position // parts] * parts + position % parts for position in positions]
