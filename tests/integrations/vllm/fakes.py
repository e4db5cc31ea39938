"""Stand-ins for vLLM's objects, for tests that need no vLLM. tests/vllm runs the adapter inside it."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch

from pdmesh.control.keys import Keys
from pdmesh.integrations.vllm.scheduler import FIELD
from pdmesh.integrations.vllm.ticket import SealedTicket

SECRET = "correct horse"


KEYS = Keys(SECRET)


TICKET = SealedTicket(addresses=("127.0.0.1:9",), nonce="ab", prompt="cd", tokens=9)


@dataclass
class AttentionSpec:
    head_size: int = 4
    dtype: object = torch.float32
    num_heads: int = 4
    num_head_slots: int | None = None
    state_content_bytes: int | None = None
    state_content_size_bytes: int = 32
    tokens_per_state: int = 1
    page_size_bytes: int = 512
    unpadded_page_size_bytes: int = 512


class MLAAttentionSpec(AttentionSpec): ...


class MambaSpec(AttentionSpec): ...


def group(*specs, manager="FullAttentionManager"):
    named = {f"layer{number}": spec for number, spec in enumerate(specs)}
    return SimpleNamespace(kv_cache_specs=named, manager_cls=type(manager, (), {}))


def request(name="a", length=10, ticket=None, **fields):
    plain = {
        "request_id": name,
        "prompt_token_ids": list(range(length)),
        "num_prompt_tokens": length,
        "num_computed_tokens": length,
        "kv_transfer_params": {"do_remote_prefill": True, FIELD: ticket},
        "mm_features": [],
        "abort_immediately": False,
        **dict.fromkeys(["cache_salt", "lora_request", "prompt_embeds", "prompt_is_token_ids"]),
    }
    return SimpleNamespace(**plain | fields)
