"""Who computes a prompt: the prefill node, the spare one, or the decode node itself."""

import asyncio
import socket
from contextlib import AsyncExitStack

import pytest

import pdmesh
from pdmesh.connector.owner.service import Owner
from pdmesh.request import Sampling
from tests.mesh.meshes import (
    FOREVER,
    B,
    ask,
    asked,
    batches_of,
    computing,
    node,
    pair,
    prompt_of,
    result_of,
    status_of,
    warm,
)
from tests.relay import free_port

PROMPT = prompt_of(4 * B + 1)
SEEDED = {"temperature": 1, "seed": 4, "n": 2}


@pytest.mark.parametrize("trouble", ["dead", "silent", "full", "overloaded", "draining", "broken"])
async def test_the_spare_node_takes_over(trouble, caplog):
    small = {"cache.blocks": 5, "scheduler.max_waiting": 1, "sim.inter_token_latency": FOREVER}
    patience = {"routing.prefill_wait_seconds": 1 if trouble in ("silent", "full") else 3600}
    async with pair(decode=patience) as mesh, node("both", small) as first, AsyncExitStack() as stack:
        reference, address = await ask(mesh.decode, PROMPT, **SEEDED), first.address
        if trouble == "dead":
            address = f"127.0.0.1:{free_port()}"
        elif trouble == "silent":
            address = "{}:{}".format(
                *stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()
            )
        elif trouble == "draining":
            await first._service.drain(0)
        elif trouble == "broken":
            first._service.engine.runner.forward = lambda *step: 1 / 0
        else:
            hog = first.generate(PROMPT, max_tokens=8)
            stack.push_async_callback(hog.aclose)
            await anext(hog)
            if trouble == "overloaded":
                await stack.enter_async_context(first._service.engine.submit(PROMPT, Sampling()))
        result = await asked(mesh.decode, PROMPT, SEEDED, prefill=address, spare_prefill=mesh.prefill.address)
        assert (result, result.handoff.outcome) == (reference, "split")
        kind = {"silent": "Timeout", "full": "Timeout", "overloaded": "Overloaded"}
        kind["broken"] = ("EngineError", "LeaseLost")  # whichever of the call and the load hears first
        assert result.handoff.reason.startswith(kind.get(trouble, "Unavailable"))
        assert result.handoff.reason.endswith("; the spare prefill node was used")
        assert "127.0.0.1" not in result.handoff.reason
        assert mesh.decode._service.counts() == {"spare_prefills": 1}
        assert (await status_of(mesh.decode))["requests"] == {"split": 1, "local": 1, "recomputed": 0}
        assert f"so {mesh.prefill.address} is asked" in caplog.text


async def test_first_tokens_that_were_sent_stand_when_the_spare_node_takes_over():
    async with pair(relayed=True) as mesh, node("both") as spare:
        reference = await ask(spare, PROMPT, **SEEDED)
        mesh.relay.corrupt(after=50)
        mesh.relay.hold(after=100)
        fields = {"prefill": mesh.prefill.address, "spare_prefill": spare.address}
        with computing(mesh.prefill) as there, computing(mesh.decode) as here:
            batches = batches_of(mesh.decode, PROMPT, SEEDED, **fields)
            chunks = await anext(batches)
            await asyncio.to_thread(mesh.relay.holding.wait)
            await mesh.prefill._service.drain(0)
            mesh.relay.resume()
            result = result_of(chunks + [chunk async for batch in batches for chunk in batch])
        assert (result, result.handoff.outcome, there) == (reference, "split", [len(PROMPT)])
        assert sum(here) < B + 1


async def test_with_both_gone_the_decode_node_computes(caplog):
    async with node("decode") as decode:
        first, spare = (f"127.0.0.1:{free_port()}" for _ in range(2))
        result = await asked(decode, PROMPT, prefill=first, spare_prefill=spare)
        assert (result, result.handoff.outcome) == (await ask(decode, PROMPT), "recomputed")
        assert result.handoff.reason == "Unavailable: the other node cannot be reached, or takes no work"
        assert f"peer {spare}" in caplog.text
        with pytest.raises(pdmesh.InvalidRequest, match="control address"):
            await asked(decode, PROMPT, spare_prefill="no port")


@pytest.mark.parametrize(("own", "routers"), [(2 * B, B), (0, 2 * B)])
async def test_a_prompt_is_split_only_if_the_decode_node_lacks_enough_of_it(own, routers):
    async with pair(decode={"routing.min_split_tokens": own}) as mesh:
        fields = {"prefill": mesh.prefill.address, "min_split_tokens": routers}
        for max_tokens in (1, 8):
            for cached, lacking in [(0, 2 * B - 1), (0, 2 * B), (3 * B, 2 * B - 1), (3 * B, 2 * B)]:
                prompt = prompt_of(cached + lacking)
                options = {"max_tokens": max_tokens, "cache_salt": f"{max_tokens} {cached} {lacking}"}
                await warm(mesh.decode, [*prompt[:cached], 1], **options)
                result = await asked(mesh.decode, prompt, options, **fields)
                assert result.handoff.outcome == ("split" if lacking == 2 * B else "local")
                assert (result, result.cached) == (
                    await ask(mesh.decode, prompt, max_tokens=max_tokens),
                    cached,
                )


@pytest.mark.parametrize("staged", [False, True])
async def test_notices_ride_the_prefill_call_unless_the_pool_is_staged(staged, monkeypatch):
    follows, follow = [], Owner._follow
    monkeypatch.setattr(Owner, "_follow", lambda *call: follows.append(call) or follow(*call))
    async with pair(prefill={"transfer.force_staging": staged}) as mesh:
        result = await asked(mesh.decode, PROMPT, prefill=mesh.prefill.address)
        assert (result, result.handoff.outcome) == (await ask(mesh.prefill, PROMPT), "split")
        assert len(follows) == staged
