"""A real model behind two nodes. Only the process that `ahead` starts imports this."""

import asyncio

from pdmesh import Node, Router
from tests.models import greedy, reference_model, tiny_model
from tests.rdma.fabric import OWNER, READER


def unsplit(folder, prompts, tokens):
    """Save a model in `folder`, and return what transformers answers with it."""
    reference = reference_model(tiny_model(folder))
    return [greedy(reference, prompt, tokens) for prompt in prompts]


def split(folder, prompts, tokens):
    """The chunks of each answer from a mesh, and then its status."""

    def config(role, end, routers):
        return {
            "model": {"name": str(folder), "dtype": "float32"},
            "node": {"role": role, "port": 0, "routers": routers},
            "cache": {"blocks": 16, "block_size": 16},
            "transfer": {"transport": "rdma", "silence_seconds": 120, **end},  # the guest is slow
            "security": {"secret": "a secret for the guest"},
        }

    async def ask():
        async with (
            Router(config("router", {}, []), nodes=2) as router,
            Node(config("prefill", OWNER, [router.address])),
            Node(config("decode", READER, [router.address])),
        ):
            await router.joined()
            answers = [
                [chunk async for chunk in router.generate(prompt, max_tokens=tokens, temperature=0)]
                for prompt in prompts
            ]
            return answers, await router.status()

    return asyncio.run(ask())
