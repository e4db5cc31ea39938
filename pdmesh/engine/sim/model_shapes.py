"""The sim engine's KV layout: from `sim.*` keys, or from a model's config.json with none of its weights."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pdmesh.config import Config
from pdmesh.config.section import Count
from pdmesh.config.sources import read_text
from pdmesh.errors import ConfigError
from pdmesh.layout import KVLayout

# What each size is called, by Llama and then by GPT-2, BLOOM, MPT, ChatGLM, Falcon, BART, T5 and others.
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "decoder_layers", "num_decoder_layers", "num_layers")
HEADS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "decoder_attention_heads",
    "num_heads",
    "attention_heads",
)
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "n_kv_heads")
HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels", "d_kv")
WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
TEXT_MODEL = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
NO_KV = ("linear", "mamba", "conv", "recurrent", "mlp", "moe")  # in the names of layers with a fixed state
DTYPES = ("float32", "float16", "bfloat16")


class Shape(NamedTuple):
    """The sizes of a model that decide its KV layout."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: str = "bfloat16"


TINY = Shape(layers=4, kv_heads=2, head_dim=16)


def layout_of(config: Config, default: Shape = TINY) -> KVLayout:
    """The configured layout. With `sim.model_config`, this reads a file and may download it."""
    sim, dtype = config.sim, config.model.dtype
    shape = read_shape(sim.model_config) if sim.model_config else default
    return KVLayout(
        layers=sim.layers or shape.layers,
        kv_heads=sim.kv_heads or shape.kv_heads,
        head_dim=sim.head_dim or shape.head_dim,
        block_size=config.cache.block_size,
        dtype=shape.dtype if dtype == "auto" else dtype,
    )


def read_shape(name: str) -> Shape:
    text = read_text(_locate(name), "sim.model_config file")
    try:
        table = json.loads(text)
        if not isinstance(table, dict):
            raise ValueError("it is not a JSON object")
        return _shape(table)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"cannot take a layout from sim.model_config {name!r}: {error}; "
            "sim.layers, sim.kv_heads and sim.head_dim can stand in for it"
        ) from None


def _locate(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path / "config.json"
    if (
        os.path.exists(path)
        or name.startswith(("/", ".", "~"))
        or name.count("/") > 1
        or path.suffix == ".json"
    ):
        return path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's client has many kinds, from several libraries
        cause = " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__
        raise ConfigError(
            f"sim.model_config {name!r} is no file here, and the hub has none: {cause}"
        ) from None


def _shape(table: dict[str, Any]) -> Shape:
    while nested := next((table[key] for key in TEXT_MODEL if isinstance(table.get(key), dict)), None):
        table = {"dtype": _dtype(table)} | {key: value for key, value in nested.items() if value is not None}
        table["dtype"] = nested.get("dtype") or nested.get("torch_dtype") or table["dtype"]
    table = _defaults(table) | table
    if isinstance(attention := table.get("attn_config"), dict):
        table |= attention
    layers = _attention_layers(table)
    if rank := _size(table, ("kv_lora_rank",), 0):
        # MLA keeps one latent vector for a token, where others keep a K and a V: each stands for half of it.
        latent = rank + _size(table, ("qk_rope_head_dim",), 0)
        return Shape(layers, kv_heads=1, head_dim=(latent + 1) // 2, dtype=_dtype(table))
    heads = _size(table, HEADS)
    if table.get("multi_query") and not table.get("new_decoder_architecture"):
        kv_heads = 1
    elif table.get("multi_query_attention"):
        kv_heads = _size(table, ("multi_query_group_num",))
    else:
        kv_heads = _size(table, KV_HEADS, heads)
    head_dim = _size(table, HEAD_DIM, 0) or max(1, _size(table, WIDTH) // heads)
    value_dim = _size(table, ("v_head_dim",), head_dim)
    head_dim = (head_dim + value_dim + 1) // 2  # a layout has one size for K and V, so take their mean
    return Shape(layers, kv_heads, head_dim, _dtype(table))


def _defaults(table: dict[str, Any]) -> dict[str, Any]:
    """The defaults of the config's class, which a nested config leaves out and only transformers knows."""
    kind = table.get("model_type")
    if "architectures" in table and all(table.keys() & set(names) for names in (LAYERS, HEADS, WIDTH)):
        return {}
    if not isinstance(kind, str) or all(table.keys() & set(names) for names in (LAYERS, KV_HEADS, HEAD_DIM)):
        return {}
    from pdmesh.text.hub import LOADING

    with LOADING:
        from transformers import CONFIG_MAPPING

        if kind not in CONFIG_MAPPING:
            return {}
        try:
            given: dict[str, Any] = {key: value for key, value in table.items() if isinstance(value, int)}
            return dict(CONFIG_MAPPING[kind](**given).to_dict())
        except Exception as error:
            raise ValueError(" ".join(str(error).split())) from None


def _attention_layers(table: dict[str, Any]) -> int:
    kinds = table.get("layer_types") or table.get("layers_block_type")
    if isinstance(kinds, list):
        layers = sum(not any(word in str(kind) for word in NO_KV) for kind in kinds)
    elif isinstance(indices := table.get("attn_layer_indices"), list):
        layers = len(indices)
    elif isinstance(pattern := table.get("hybrid_override_pattern"), str):
        layers = pattern.count("*")
    else:
        layers = _size(table, LAYERS) // _size(table, ("attn_layer_period", "full_attention_interval"), 1)
    layers -= _size(table, ("num_kv_shared_layers",), 0)
    if layers < 1:
        raise ValueError("no layer keeps a KV cache")
    return layers


def _size(table: dict[str, Any], names: tuple[str, ...], default: int | None = None) -> int:
    for name in names:
        if value := table.get(name):
            try:
                return int(msgspec.convert(value, Count, strict=False))
            except msgspec.ValidationError:
                raise ValueError(f"{name} is {repr(value)[:50]}, not a positive integer") from None
    if default is None:
        raise ValueError(f"it has no {names[0]}")
    return default


def _dtype(table: dict[str, Any]) -> str:
    dtype = table.get("dtype") or table.get("torch_dtype")
    return dtype if dtype in DTYPES else TINY.dtype
