"""The engine and its tiers on the lazy GPU, where only what is waited for ever runs."""

from tests.engine.harness import BLOCK, answer, greedily, ids, prompt_of, serving
from tests.engine.test_cache import HOST, empty_pool, reuse

PROMPT = prompt_of(2 * BLOCK + 1)


async def test_chunks_graphs_and_the_host_tier_give_the_cpus_answer(llama, gpu):
    sampling = greedily(3, ignore_eos=True)
    async with serving(llama) as engine:
        expected = ids(await answer(engine, PROMPT, sampling))
    options = {"cache": HOST, "blocks": 5, "token_budget": BLOCK + 4, "max_length": 5 * BLOCK}
    async with serving(llama, device=str(gpu.device), **options) as engine:
        tokens, _ = await reuse(engine, PROMPT, sampling)
        assert ids(tokens) == expected
        await empty_pool(engine)
        tokens, cached = await reuse(engine, PROMPT, sampling)
        assert (ids(tokens), cached) == (expected, 2 * BLOCK)
