"""A model's identity, from vLLM's configs, and that of its KV. It does not import vLLM."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from pdmesh import KVLayout
from pdmesh.integrations.identity import describe_model
from pdmesh.layout import head_bytes

MAX_FACT_CHARACTERS = 120
# All that `check_compatible` compares, of each group.
LAYOUT_FACTS: dict[str, Callable[[KVLayout], object]] = {
    "dtype": lambda layout: layout.dtype,
    "layers": lambda layout: layout.total_layers,
    "block_size": lambda layout: layout.block_size,
    "tp_size": lambda layout: layout.tp_size if layout.sharing == "opaque" else "any",
    "heads": lambda layout: (
        f"{layout.kv_heads}x({layout.head_dim}+{layout.v_head_dim}) {layout.sharing} {head_bytes(layout)}B"
    ),
    "page_format": lambda layout: layout.page_format,
}


def model_id(model: Any, name: str | None) -> str:
    """Describe the model of vLLM's ModelConfig. Its files are digested, unless `name` stands in for them."""
    return describe_model(
        model.model_weights or model.model,
        model.revision,
        name,
        dtype=str(model.dtype).removeprefix("torch."),
        quantization=model.quantization,
        rope=getattr(model.hf_text_config, "rope_parameters", None),
        hf_overrides=None if callable(model.hf_overrides) else model.hf_overrides,
    )


def drafter_id(speculative: Any, name: str | None) -> str:
    """Describe the drafter of vLLM's SpeculativeConfig, to follow `model_id`. Empty if it is no model."""
    draft = speculative and speculative.draft_model_config
    if not draft or draft is speculative.target_model_config:
        return ""
    return f" drafter={speculative.method}({model_id(draft, name)})"


def kv_facts(identity: str, layouts: Mapping[str, KVLayout]) -> dict[str, str]:
    """Short facts that are all equal at two servers exactly if they can exchange KV.

    `layouts` has every group of every pipeline stage, from any rank.
    """
    names = sorted(layouts)
    facts = {"weights": identity, "groups": ", ".join(names) or "uniform"}
    for fact, read in LAYOUT_FACTS.items():
        facts[fact] = ", ".join(str(read(layouts[name])) for name in names)
    return {fact: _shortened(text) for fact, text in facts.items()}


def _shortened(text: str) -> str:
    if len(text) <= MAX_FACT_CHARACTERS:
        return text
    ending = f"... {hashlib.sha256(ascii(text).encode()).hexdigest()[:16]}"
    return text[: MAX_FACT_CHARACTERS - len(ending)] + ending
