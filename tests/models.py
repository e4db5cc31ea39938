"""Tiny models with random weights, saved as real ones are, so that tests need no download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB = 320
EOS = 0
WINDOW = 24  # shorter than most prompts, and not a multiple of a block
TEXT = "the quick brown fox jumps over the lazy dog while she tells me a short story about the weather today"
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,  # large enough for the next token to depend on the whole context
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
    "tie_word_embeddings": False,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": GROUPED,
    "qwen2": {**GROUPED, **ALTERNATING, "use_sliding_window": True},
    "qwen3": {**GROUPED, "head_dim": 32},
    "mistral": {**GROUPED, "sliding_window": WINDOW},
    "gemma2": {
        **GROUPED,
        **ALTERNATING,
        "head_dim": 8,
        "query_pre_attn_scalar": 4,
        "attn_logit_softcapping": 3.0,
    },
    "gemma3_text": {**GROUPED, **ALTERNATING, "head_dim": 8, "query_pre_attn_scalar": 4},
    "gemma3": {**GROUPED, **ALTERNATING, "head_dim": 8, "query_pre_attn_scalar": 4},
    "phi3": {**GROUPED, "sliding_window": WINDOW, "original_max_position_embeddings": 1024},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}


def tiny_model(folder, family="llama", seed=0, **changes) -> str:
    """Save a model and its tokenizer in `folder`, and return its name. `changes` go into its config."""
    options = {**SHAPE, **FAMILIES.get(family, {}), **changes}
    if family == "gemma3":  # the larger Gemma 3 models come with a vision tower
        outer = {key: options[key] for key in ("initializer_range", "eos_token_id", "tie_word_embeddings")}
        options = {"text_config": options, "vision_config": VISION, "mm_tokens_per_image": 4, **outer}
    config = transformers.AutoConfig.for_model(family, **options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def tiny_tokenizer():
    """Byte-level BPE, so that it can encode any text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE
    )


def reference_model(name):
    """The model as transformers runs it by itself, in float32 with eager attention."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )


def greedy(model, prompt, max_tokens, **options) -> list[int]:
    """What transformers' own `generate` answers."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()
