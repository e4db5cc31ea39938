"""OpenAI's and vLLM's options that would change the answer, and that pdmesh cannot honour."""

from collections.abc import Mapping
from typing import Any

from pdmesh.mesh.protocol.validation import invalid

# With the values that ask for nothing: routers write out their defaults.
UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    # What goes in
    "add_generation_prompt": (True,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "documents": ([],),
    "lora_path": (),
    "prompt_embeds": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    # Tools and reasoning
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_reasoning": (True,),
    "reasoning_effort": ("none",),
    "thinking_token_budget": (-1,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "web_search_options": (),
    # Constrained and other decoding
    "allowed_token_ids": (),
    "bad_words": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logits_processors": ([],),
    "repetition_detection": (),
    "response_format": ({"type": "text"},),
    "structural_tag": (),
    "structured_outputs": ({},),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # What comes out
    "audio": (),
    "echo": (False,),
    "include_stop_str_in_output": (False,),
    "logprob_token_ids": ([],),
    "modalities": (["text"], []),
    "moderation": (),
    "prompt_logprobs": (),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
}


def check_supported(body: dict[str, Any], *, chat: bool) -> None:
    """Raise for an option that would change the answer. Nulls have been removed from `body`."""
    harmless = {**UNSUPPORTED, "best_of": (body.get("n", 1),)}
    if chat:
        harmless["add_special_tokens"] = (False,)  # a chat template has its own
    for name in sorted(harmless.keys() & body.keys()):
        value = body[name]
        if isinstance(value, dict):
            value = {key: each for key, each in value.items() if each is not None}
        if value not in harmless[name]:
            raise invalid(name, f"{name} is not supported", "unsupported_parameter")
