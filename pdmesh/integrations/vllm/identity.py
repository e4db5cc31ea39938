"""A model's identity, from vLLM's configs. It does not import vLLM."""

from typing import Any

from pdmesh.integrations.identity import describe_model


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
