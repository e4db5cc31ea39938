"""Each kind of cache and of parallelism in real servers, which give an unsplit server's answers."""

import functools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.relay import free_port
from tests.sglang.servers import CHUNK, Fleet, assert_same, preload, prompt

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

LLAMA = {"family": "llama", "hidden_size": 128}
MLA = {
    "family": "deepseek_v3",
    "num_key_value_heads": 4,
    "intermediate_size": 96,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512},
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank"], 32),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16),
}
WINDOW = {
    "family": "gemma2",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "hidden_act": "gelu_pytorch_tanh",
}
STATE = {
    "family": "qwen3_next",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_experts_per_tok": 1,
    "linear_num_value_heads": 4,
    **dict.fromkeys(
        ["full_attention_interval", "num_key_value_heads", "linear_num_key_heads", "num_experts"], 2
    ),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 64),
    **dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 32),
}
MODELS = {
    "plain": LLAMA | {"num_hidden_layers": 3},
    "drafter": LLAMA,
    "mla": MLA,
    "window": WINDOW,
    "state": STATE,
}

CACHED, NO_CACHE = "--disaggregation-decode-enable-radix-cache", "--disable-radix-cache"
DP = "--tp-size 2 --attn-dp-size 2 --enable-dp-lm-head"
EAGLE = "--speculative-algorithm EAGLE --speculative-num-steps 1 --speculative-eagle-topk 1"
# The kind, the page size, prefill's flags and decode's.
SPLITS = {
    "stages-2to1": ("plain", 16, "--pp-size 2", CACHED),
    "stages-2to2": ("plain", 1, "--pp-size 2", "--pp-size 2"),
    "mla-tp2to1": ("mla", 16, "--tp-size 2", CACHED),
    "mla-dp2to2": ("mla", 1, DP, DP),
    "window-tp2to1": ("window", 1, "--tp-size 2", ""),
    "window-tp1to2": ("window", 16, "", f"--tp-size 2 {CACHED}"),
    "state-tp2to1": ("state", 1, f"--tp-size 2 {NO_CACHE}", ""),
    "state-tp1to2": ("state", 16, NO_CACHE, "--tp-size 2"),
    "drafter-tp2to1": ("drafter", 16, "--tp-size 2", ""),
}

FIRST = prompt(2 * CHUNK + 44, seed=10)
# After FIRST, a cached prefix ends before the window, inside it, and with the prompt.
IN_TURN = [prompt(1), prompt(17, 1), FIRST, FIRST[:320] + prompt(70, 3), FIRST + [7] * 9, FIRST]
AT_ONCE = [prompt(length, seed) for seed, length in enumerate([5, CHUNK, 33, 64], start=20)]


def save_model(folder, kind):
    import torch
    from safetensors.torch import load_file, save_file

    from tests.models import tiny_model

    if kind == "drafter":  # EAGLE's: one layer, which takes a token and the model's last hidden state
        drafter = Path(tiny_model(folder / "drafter", seed=1, num_hidden_layers=1, **LLAMA))
        weights = load_file(drafter / "model.safetensors")
        weights = {name.removeprefix("model."): each for name, each in weights.items() if ".layers." in name}
        weights["fc.weight"] = torch.randn(128, 256, generator=torch.Generator().manual_seed(0)) / 16
        weights["fc.bias"] = torch.zeros(128)
        save_file(weights, drafter / "model.safetensors")
        config = drafter / "config.json"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"architectures": ["LlamaForCausalLMEagle"]})
        )
    tiny_model(folder / "model", **MODELS[kind])
    return folder


def start(fleet, folder, mode, flags):
    flags = [*flags.split(), "--skip-server-warmup"]
    if (folder / "drafter").exists():
        flags += [
            *EAGLE.split(),
            "--speculative-num-draft-tokens",
            2,
            "--speculative-draft-model-path",
            folder / "drafter",
        ]
    ports = [
        free_port() for _ in range(10)
    ]  # attention DP binds seven in a row, at a fixed distance from the first
    options = {
        "overlap": "--pp-size" not in flags,
        "ports": ports[:2],
        "setup": ["tests.sglang.kernels:install"],
    }
    return fleet.server(folder / "model", mode, *flags, **options)


def ask(front, decode):
    """The answers to all the prompts, and the drafts for those that go in turn."""
    answers = [front.answer(each) for each in IN_TURN]
    drafts = re.findall(r"drafted (.*)", decode.log.read_text())
    with ThreadPoolExecutor(len(AT_ONCE)) as threads:
        return answers + list(threads.map(front.answer, AT_ONCE)), drafts


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    preload()  # meanwhile
    return functools.cache(lambda kind: save_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def unsplit(models, tmp_path_factory):
    @functools.cache
    def answers(kind):
        with Fleet(tmp_path_factory.mktemp("unsplit")) as fleet:
            server = start(fleet, models(kind), "null", NO_CACHE).wait_until_up()
            return ask(server, server)

    return answers


@pytest.mark.parametrize(("kind", "page", "prefill_flags", "decode_flags"), SPLITS.values(), ids=SPLITS)
def test_the_answers_are_an_unsplit_servers(fleet, models, unsplit, kind, page, prefill_flags, decode_flags):
    prefill = start(fleet, models(kind), "prefill", f"--page-size {page} {prefill_flags}")
    decode = start(fleet, models(kind), "decode", f"--page-size {page} {decode_flags}")
    expected, expected_drafts = unsplit(kind)
    answers, drafts = ask(fleet.router(prefill, decode), decode)
    for answer, theirs in zip(answers, expected, strict=True):
        assert_same(answer, theirs)
    assert drafts == expected_drafts
    assert bool(drafts) == (kind == "drafter")
    prefill.settle()
    decode.settle()
    assert decode.metric("pdmesh_loaded_bytes_total")
    assert not decode.metric("pdmesh_failed_loads_total")
