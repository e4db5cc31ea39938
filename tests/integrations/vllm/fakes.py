"""Stand-ins for vLLM's objects, for tests that need no vLLM. tests/vllm runs the adapter inside it."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch

from pdmesh.control.keys import Keys
from pdmesh.integrations.vllm.pools import RankCache
from pdmesh.integrations.vllm.tables import TableRule
from pdmesh.integrations.vllm.ticket import FIELD, SealedTicket

SECRET = "correct horse"


KEYS = Keys(SECRET)


TICKET = SealedTicket(addresses=("127.0.0.1:9",), nonce="ab", prompt="cd", tokens=9)


FULL, STATE = TableRule("full", 4), TableRule("state", 4)


@dataclass(frozen=True)
class AttentionSpec:
    block_size: int = 8
    num_states: int = 8
    head_size: int = 4
    head_size_v: int = 4
    num_heads: int = 4
    max_tp_shards: int | None = None
    num_head_slots: int | None = None
    state_content_bytes: int | None = None
    state_content_size_bytes: int = 32
    tokens_per_state: int = 1
    kv_quant_mode: int = 0
    page_size_bytes: int = 512
    unpadded_page_size_bytes: int = 512


class MLAAttentionSpec(AttentionSpec): ...


@dataclass(frozen=True)
class MambaSpec:
    block_size: int = 8
    num_states: int = 1
    num_heads: int = 1
    tokens_per_state: int = -1
    shapes: tuple = ((3, 4),)
    dtypes: tuple = (torch.float32,)
    state_alignment: int = 1
    tp_replicated: bool = False
    state_content_size_bytes: int = 48
    page_size_bytes: int = 512


def group(specs, manager="FullAttentionManager", reach=0, **fields):
    plain = {"block_size": 8, "host_resident": False, "enable_kv_transfer": True}
    return SimpleNamespace(
        kv_cache_specs=specs,
        distinct_specs=tuple(specs.values()),
        manager_cls=type(manager, (), {}),
        sliding_window_reach=reach,
        **plain | fields,
    )


def rank_cache(tensors, *groups, kv_heads=4, **ranks):
    module = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: "TEST"))
    return RankCache(tensors, groups, dict.fromkeys(tensors, module), "0.35", "auto", kv_heads, **ranks)


def request(name="a", length=10, ticket=None, **fields):
    plain = {
        "request_id": name,
        "prompt_token_ids": list(range(length)),
        "num_prompt_tokens": length,
        "num_computed_tokens": length,
        "kv_transfer_params": {"do_remote_prefill": True, FIELD: ticket},
        "max_tokens": 1,
        "mm_features": [],
        "abort_immediately": False,
        **dict.fromkeys(["cache_salt", "lora_request", "prompt_embeds", "prompt_is_token_ids"]),
    }
    return SimpleNamespace(**plain | fields)
