"""Answers from a GPU: against transformers' own on the host, and split between two nodes."""

import asyncio

import pytest
import transformers.modeling_utils  # noqa: F401 - before the lazy GPU replaces the classes that it names

from tests.engine.harness import answer, greedily, prompt_of, serving
from tests.engine.torch.test_models import assert_as_reference
from tests.mesh.meshes import ask, pair
from tests.models import FAMILIES, reference_model, tiny_model

pytestmark = pytest.mark.system

RANDOM = {"temperature": 1, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.2, "presence_penalty": 0.5}


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_family_in_chunks_and_graphs_equals_eager_attention(gpu, family, tmp_path):
    name, prompts = tiny_model(tmp_path, family), [prompt_of(length, salt=length) for length in (1, 17, 81)]
    options = {"device": str(gpu.device), "token_budget": 40, "max_running": 2, "max_length": 128}
    async with serving(name, **options) as engine:
        answers = await asyncio.gather(*(answer(engine, each, greedily(4, logprobs=0)) for each in prompts))
    reference = reference_model(name)
    for prompt, tokens in zip(prompts, answers, strict=True):
        assert_as_reference(reference, prompt, tokens, tolerance=1e-3)


@pytest.mark.parametrize(
    ("staging", "dtype"), [("sync", "float32"), ("non_blocking", "float16"), ("async", "auto")]
)
async def test_a_split_answer_equals_one_nodes_to_the_last_bit(gpu, llama, staging, dtype):
    """Both nodes size their pools from the GPU's free memory."""
    settings = {
        "model.engine": "torch",
        "model.name": llama,
        "model.device": str(gpu.device),
        "model.dtype": dtype,
        "model.threads": 1,
        "model.max_length": 128,
        "cache.blocks": None,
        "scheduler.max_running": 1,
        "scheduler.token_budget": 40,
        "transfer.transport": "tcp",
        "transfer.staging": staging,
        "transfer.staging_mib": 1,
    }
    async with pair(settings, settings) as mesh:
        for length, sampling in (33, {}), (81, RANDOM):
            options = {"max_tokens": 4, "logprobs": 1, "ignore_eos": True} | sampling
            split = await ask(mesh.router, prompt_of(length), **options)
            assert (split.handoff.outcome, split.handoff.staged) == ("split", True)
            assert split == await ask(mesh.decode, prompt_of(length), **options)
