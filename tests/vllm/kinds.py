"""A tiny random model for each kind of cache that runs on a CPU, and the bytes of state that each needs."""

import math
from dataclasses import dataclass

FLOAT = 4  # bytes
WINDOW = 40  # not a multiple of a block
ATTENTION = {"hidden_size": 128, "num_key_value_heads": 2, "intermediate_size": 96}  # heads of 32


@dataclass(frozen=True)
class Kind:
    family: str
    config: dict
    block: int = 32  # tokens, once vLLM has fitted its blocks to the model
    stages: int = 1  # of prefill's pipeline


KINDS = {
    "lfm2": Kind(
        "lfm2",
        {
            **ATTENTION,
            "num_hidden_layers": 5,
            "layer_types": ["full_attention", "conv", "conv", "full_attention", "conv"],
            "conv_dim": 128,
            "block_dim": 128,
            "block_ff_dim": 96,
            "tie_word_embeddings": True,  # vLLM ties them regardless
        },
    ),
    "nemotron-h": Kind(
        "nemotron_h",
        {
            **ATTENTION,
            "num_hidden_layers": 6,
            "hybrid_override_pattern": "M*M-M*",
            "head_dim": 32,
            "mamba_num_heads": 8,
            "mamba_head_dim": 32,
            "ssm_state_size": 16,
            "n_groups": 2,
            "chunk_size": 16,
        },
        block=64,  # the least whose page holds a state
    ),
    "gemma3": Kind(
        "gemma3_text",
        {
            **ATTENTION,
            "num_hidden_layers": 3,
            "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
            "sliding_window": WINDOW,
            "head_dim": 32,
            "query_pre_attn_scalar": 8,  # sharp attention, or answers would fall into loops
            "initializer_range": 0.05,  # so that the layers' normalised outputs outweigh the embedding
        },
    ),
    "mla": Kind(
        "deepseek_v3",
        {
            **ATTENTION,
            "num_key_value_heads": 4,
            "first_k_dense_replace": 2,  # no experts
            "q_lora_rank": 32,
            "kv_lora_rank": 512,  # vLLM's CPU backend takes only DeepSeek's own latent
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 32,
            "v_head_dim": 32,
        },
        block=16,
    ),
    "two-stages": Kind("llama", {**ATTENTION, "num_hidden_layers": 3}, stages=2),
}


def save(kind, folder):
    """Save the kind's model in `folder`, and return its name."""
    from tests.models import tiny_model

    return tiny_model(folder, kind.family, **kind.config)


def bytes_needed(config, block, length, cached):
    """The bytes that a decode with `cached` tokens lacks, to compute the last of a prompt's `length` tokens.

    It follows from transformers' `config` alone: whole blocks of attention, and each state once, unpadded.
    """

    def tokens_from(first):
        return (math.ceil((length - 1) / block) - max(first, cached) // block) * block

    def floats(layer):
        if config.model_type == "deepseek_v3":
            return tokens_from(0) * (config.kv_lora_rank + config.qk_rope_head_dim)
        token = 2 * config.num_key_value_heads * config.hidden_size // config.num_attention_heads
        match layer:
            case "full_attention":
                return tokens_from(0) * token
            case "sliding_attention":
                return tokens_from(length - config.sliding_window) * token
            case "conv":
                return (config.conv_L_cache - 1) * config.hidden_size
            case "linear_attention":
                channels = config.mamba_num_heads * config.mamba_head_dim
                convolved = channels + 2 * config.n_groups * config.ssm_state_size
                return (config.conv_kernel - 1) * convolved + channels * config.ssm_state_size
            case "mlp":
                return 0

    layers = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return FLOAT * sum(map(floats, layers))
