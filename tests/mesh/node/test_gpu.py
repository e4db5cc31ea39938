"""A request that is split between nodes on the lazy GPU, where only what is waited for ever runs."""

import pytest

from tests.mesh.meshes import B, ask, pair, prompt_of

PROMPT = prompt_of(2 * B + 3)


@pytest.mark.lazy_gpu_only
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_split_answer_is_exact_and_its_load_forces_no_kernel(llama, gpu, role):
    on_cpu = {
        "model.engine": "torch",
        "model.name": llama,
        "model.device": "cpu",
        "model.dtype": "float32",
        "model.threads": 1,
        "model.max_length": 4 * B,
        "cache.blocks": 8,
        "scheduler.max_running": 1,
        "transfer.transport": "tcp",
        "transfer.staging_mib": 1,
    }
    settings = {"prefill": on_cpu, "decode": on_cpu, role: on_cpu | {"model.device": str(gpu.device)}}
    async with pair(**settings) as mesh:
        expected = await ask(mesh.decode, PROMPT, max_tokens=3)
        connector, unrelated, forced = mesh.decode._service.connector, gpu.probe(), []
        load = connector.load

        async def watched(*arguments, **options):
            loaded = await load(*arguments, **options)
            forced.append(unrelated.is_set())
            return loaded

        connector.load = watched
        split = await ask(mesh.router, PROMPT, max_tokens=3)
    assert (split, split.handoff.outcome) == (expected, "split")
    assert forced == [role == "prefill"]  # whose own step comes behind it
