import pytest

from pdmesh import Node, Router
from tests.models import greedy, reference_model, tiny_model
from tests.rdma.fabric import OWNER, READER

pytestmark = pytest.mark.rdma

BLOCK = 16
BLOCK_BYTES = 2 * 2 * 2 * BLOCK * 16 * 4  # layers, K and V, heads, tokens, dimensions, float32


@pytest.mark.timeout(400)  # mostly for importing the model's code
async def test_a_real_model_answers_across_rdma_as_it_does_unsplit(tmp_path):
    model = tiny_model(tmp_path)
    prompts = [list(range(first, first + length)) for first, length in [(2, 15), (50, 16), (100, 49)]]
    reference = reference_model(model)
    expected = [greedy(reference, prompt, 6) for prompt in prompts]

    def config(role, end, routers):
        return {
            "model": {"name": model, "dtype": "float32"},
            "node": {"role": role, "port": 0, "routers": routers},
            "cache": {"blocks": 16, "block_size": BLOCK},
            "transfer": {"transport": "rdma", "silence_seconds": 120, **end},  # the guest is slow
        }

    async with (
        Router(config("router", {}, []), nodes=2) as router,
        Node(config("prefill", OWNER, [router.address])),
        Node(config("decode", READER, [router.address])),
    ):
        await router.joined()
        for prompt, answer in zip(prompts, expected, strict=True):
            chunks = [chunk async for chunk in router.generate(prompt, max_tokens=6, temperature=0)]
            assert [token for chunk in chunks for token in chunk.token_ids] == answer
            handoff = chunks[-1].handoff
            assert (handoff.outcome, handoff.transport) == ("split", "rdma")
            assert handoff.nbytes == -(-len(prompt) // BLOCK) * BLOCK_BYTES
        assert [node["blocks"]["held"] for node in (await router.status())["nodes"]] == [0, 0]
