"""Each kind of cache and of parallelism that a CPU can run: real servers give an unsplit server's answers."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.sglang.servers import CHUNK, Fleet, assert_same, preload, prompt

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 512}
# By kind: a family of transformers, and its config.
MODELS = {
    "plain": ("llama", {"num_hidden_layers": 3, "hidden_size": 128}),
    "drafter": ("llama", {"hidden_size": 128}),
    "mla": (
        "deepseek_v3",
        {
            **{"num_key_value_heads": 4, "intermediate_size": 96, "rope_parameters": YARN},
            **{"first_k_dense_replace": 3, "moe_layer_freq": 1},
            **{"kv_lora_rank": 32, "q_lora_rank": 32},
            **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
        },
    ),
    "window": (
        "gemma2",
        {
            **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
            **{"head_dim": 32, "hidden_act": "gelu_pytorch_tanh"},
        },
    ),
    "state": (
        "qwen3_next",
        {
            **{"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2},
            **{"full_attention_interval": 2, "num_key_value_heads": 2, "head_dim": 32},
            **{"num_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 96},
            **{"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
            **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
            **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
        },
    ),
}
# The drafter is the model itself, so that many of its drafts are accepted.
DRAFTER = "--speculative-algorithm STANDALONE --speculative-draft-model-path {} --speculative-num-steps 1"
DRAFTER += " --speculative-eagle-topk 1 --speculative-num-draft-tokens 2"
SETUP = ["tests.sglang.kernels:install"]
LONG = 2 * CHUNK + 44
FIRST = prompt(LONG, seed=10)
# After the first, prefixes are cached that end before a window, inside it, and with the prompt.
IN_TURN = [prompt(1), prompt(17, 1), prompt(CHUNK, 2), FIRST, FIRST[:320] + prompt(70, 3), FIRST + [7] * 9, FIRST]
AT_ONCE = [prompt(length, seed) for seed, length in enumerate([5, 300, 33, 64] * 2, start=20)]
CACHED = "--disaggregation-decode-enable-radix-cache"
NO_CACHE = "--disable-radix-cache"
DP = "--tp-size 2 --attn-dp-size 2"
# The kind, the page size, prefill's flags and decode's.
SPLITS = {
    "stages-2to1": ("plain", 16, "--pp-size 2", CACHED),
    "stages-2to2": ("plain", 1, "--pp-size 2", "--pp-size 2"),
    "attention-dp-2to2": ("mla", 16, DP, DP),
    "mla-tp2to1": ("mla", 16, "--tp-size 2", CACHED),
    "mla-tp1to2": ("mla", 1, "", "--tp-size 2"),
    "window-tp2to1": ("window", 1, "--tp-size 2", ""),
    "window-tp1to2": ("window", 16, "", f"--tp-size 2 {CACHED}"),
    "state-tp2to1": ("state", 1, f"--tp-size 2 {NO_CACHE}", ""),
    "state-tp1to2": ("state", 16, NO_CACHE, "--tp-size 2"),
    "drafter-tp2to1": ("drafter", 16, f"--tp-size 2 {NO_CACHE}", ""),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    preload()  # meanwhile
    from tests.models import tiny_model

    return functools.cache(
        lambda kind: tiny_model(tmp_path_factory.mktemp(kind), MODELS[kind][0], **MODELS[kind][1])
    )


def start(fleet, models, kind, mode, flags):
    model = models(kind)
    drafter = DRAFTER.format(model).split() if kind == "drafter" else []
    overlap = "--pp-size" not in flags
    return fleet.server(model, mode, "--skip-server-warmup", *drafter, *flags.split(), overlap=overlap, setup=SETUP)


def ask(server, tokens):
    """The answer, and the number of passes that verified a draft. Only that shows a drafter's own KV."""
    status, text = server.generate(tokens)
    assert status == 200, text
    reply = json.loads(text)["meta_info"]
    chances, ids, _ = zip(*reply["output_token_logprobs"], strict=True)
    return (ids, chances), reply.get("spec_verify_ct")


def ask_all(server):
    answers = [ask(server, each) for each in IN_TURN]
    with ThreadPoolExecutor(len(AT_ONCE)) as threads:
        return answers + list(threads.map(functools.partial(ask, server), AT_ONCE))


@pytest.fixture(scope="module")
def unsplit(models, tmp_path_factory):
    """Gives an unsplit server's answers to all the prompts."""

    @functools.cache
    def answers(kind):
        with Fleet(tmp_path_factory.mktemp("unsplit")) as fleet:
            return ask_all(start(fleet, models, kind, "null", NO_CACHE).wait_until_up())

    return answers


@pytest.mark.parametrize(("kind", "page", "prefill_flags", "decode_flags"), SPLITS.values(), ids=SPLITS)
def test_the_answers_are_an_unsplit_servers(fleet, models, unsplit, kind, page, prefill_flags, decode_flags):
    prefill = start(fleet, models, kind, "prefill", f"--page-size {page} {prefill_flags}")
    decode = start(fleet, models, kind, "decode", f"--page-size {page} {decode_flags}")
    expected = unsplit(kind)
    answers = ask_all(fleet.router(prefill, decode))
    for (answer, _), (theirs, _) in zip(answers, expected, strict=True):
        assert_same(answer, theirs)
    passes = [count for _, count in answers]
    assert passes == [count for _, count in expected]
    assert all(passes) == (kind == "drafter")
    prefill.settle()
    decode.settle()
    assert decode.metric("pdmesh_loaded_bytes_total")
    assert not decode.metric("pdmesh_failed_loads_total")
