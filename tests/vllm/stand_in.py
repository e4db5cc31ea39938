"""A stand-in for a model's layers, over vLLM's real cache specs and tensors.

Each layer writes a fingerprint of every token's context as its state. Before a step it checks, byte for byte,
all that a real layer of its kind would read.
"""

import zlib
from dataclasses import dataclass, replace

import torch
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, HiddenStateCacheSpec, MambaSpec, MLAAttentionSpec

HEADS = 2  # the tiny model's
WINDOW = 40
CHUNK = 48
JUNK = 0xFF  # what memory holds before its first use. As a float it is a NaN


@dataclass
class Layer:
    """A layer's cache on one rank, whose first head is the model's `first_head`."""

    number: int
    config: object
    first_head: int


def layer(number, kind, *, block_size, rank, ranks, caching, scratch):
    """The specs are shaped like those that vLLM's models declare, and are much smaller."""
    full, window = managers.FullAttentionManager.layer_config, managers.SlidingWindowManager.layer_config
    heads = 4 if kind in ("wide", "draft") else HEADS
    shape = {"block_size": block_size, "head_size": 4, "dtype": torch.float32}
    gqa = AttentionSpec(num_kv_heads=max(1, heads // ranks), **shape)
    latent = MLAAttentionSpec(num_kv_heads=1, max_tp_shards=1, **shape)
    packed = {"dtype": torch.uint8, "state_content_bytes": 13, "alignment": 48}
    state = MambaSpec(
        block_size if caching else 256,
        shapes=((3, 16 // ranks), (4 // ranks, 4, 6)),
        dtypes=(torch.bfloat16, torch.float32),
        page_size_padded=gqa.page_size_bytes,
    )
    recurrent = {"enable_prefix_caching": caching, "num_speculative_blocks": scratch}
    config = {
        "full": lambda: full(gqa),
        "mla": lambda: full(latent),
        "window": lambda: window(gqa, sliding_window=WINDOW),
        "chunk": lambda: managers.ChunkedLocalAttentionManager.layer_config(gqa, attention_chunk_size=CHUNK),
        "wide": lambda: full(replace(gqa, head_size=8, head_size_v=8)),
        "draft": lambda: replace(full(replace(gqa, head_size=6, head_size_v=2)), is_draft=True),
        "draft window": lambda: managers.DFlashSlidingWindowManager.layer_config(
            gqa, sliding_window=WINDOW, num_speculative_tokens=3
        ),
        "indexer": lambda: full(replace(latent, head_size=12, dtype=torch.uint8)),
        "state": lambda: managers.MambaManager.layer_config(state, **recurrent),
        "whole state": lambda: managers.MambaManager.layer_config(
            replace(state, shapes=((3, 16),), dtypes=(torch.float32,), tp_replicated=True), **recurrent
        ),
        "compressed": lambda: full(replace(latent, tokens_per_state=4, **packed)),
        "compressed more": lambda: full(replace(latent, tokens_per_state=16, **packed)),
        "latent window": lambda: window(replace(latent, block_size=8, **packed), sliding_window=16),
        "replayed window": lambda: window(
            replace(latent, block_size=8, **packed), sliding_window=16, bounded_replay=True
        ),
        "compressor": lambda: window(replace(latent, block_size=4, alignment=48), sliding_window=8),
        "ring": lambda: managers.CircularBufferManager.layer_config(
            replace(gqa, block_size=4, num_kv_heads=1, max_tp_shards=1, head_size_v=0)
        ),
        "hidden": lambda: full(HiddenStateCacheSpec(num_kv_heads=1, **shape)),
        "reference window": lambda: managers.RSWAManager.layer_config(gqa, rswa_window=WINDOW),
    }[kind]()
    if isinstance(config.spec, MambaSpec):
        return Layer(number, config, 0 if config.spec.tp_replicated else ranks + rank)
    return Layer(number, config, 0 if config.spec.max_tp_shards else rank * heads // ranks)


def marks_of(request, stop):
    """A fingerprint of the context of each of a request's first tokens."""
    lora = request.lora_request and request.lora_request.name
    mark = zlib.crc32(repr((request.cache_salt, lora)).encode())
    return torch.tensor(
        [mark := zlib.crc32(token.to_bytes(4), mark) for token in request.all_token_ids[:stop]]
    )


def forward(layer, spec, tensor, group, table, marks, start, *, replay_start, zeroed):
    """Compute the tokens from `start` on. `tensor` is bytes, and `table` the request's in `group`."""
    stop, size = len(marks), group.block_size
    manager, table = group.manager_cls.__name__, torch.tensor(table)
    _, heads, rows, width = tensor.shape

    def right(positions):
        head = torch.arange(heads)[:, None] + layer.first_head
        place = (layer.number * 16 + head) * 4096 + torch.arange(width) + 1
        return (marks[positions][:, None, None] % 65521 * place * 2654435761 % 65537).to(torch.uint8)

    def cells(positions):
        if manager == "MambaManager":
            blocks, row = table[positions // size], positions * 0
        elif manager == "CircularBufferManager":
            blocks, row = table[positions * 0], positions % size
        else:
            blocks, row = table[positions // size], positions % size // spec.tokens_per_state
        assert blocks.all(), "the null block"
        return blocks * (spec.num_states // rows) + row // rows, slice(None), row % rows

    first, first_new = 0, start
    if manager == "MambaManager":
        first, first_new = start - 1, stop - 1
    elif manager == "CircularBufferManager":
        first, first_new = start - start % size, max(start, stop - size)
    elif manager == "ChunkedLocalAttentionManager":
        first = start - start % CHUNK
    elif manager == "DFlashSlidingWindowManager":  # it reads the window at the step's end, and has no more
        first = stop - WINDOW + 1
        first_new = max(start, (int((table == 0).nonzero().max()) + 1) * size) if 0 in table else start
    elif manager == "SlidingWindowManager":
        first = start - group.manager_config.params.sliding_window + 1
        first = first if group.prefix_cacheable else max(first, replay_start)

    def stored(low, high):
        """A compressed cache stores one state, with the last of its tokens."""
        positions = torch.arange(min(max(0, low), high), high)
        return positions[(positions + 1) % abs(spec.tokens_per_state) == 0]

    old, new = stored(first, start), stored(first_new, stop)
    assert torch.equal(tensor[cells(old)], right(old)), f"wrong KV in layer {layer.number}"
    tensor[cells(new)] = right(new)
    if zeroed and manager == "FullAttentionManager":
        assert not tensor[cells(stored(stop, -(-stop // size) * size))].any(), "stale bytes in a block"
