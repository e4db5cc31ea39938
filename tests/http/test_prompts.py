"""A list of prompts that is longer than what runs at once, and a drain."""

import asyncio

import pytest

import pdmesh
from pdmesh.http.openai import prompts
from tests.http.calls import fetch
from tests.mesh.meshes import FOREVER, ask, pair, shows

BODY = {"prompt": ["a", "b", "c"], "max_tokens": 2, "temperature": 0}


@pytest.fixture(autouse=True)
def _one_at_once(monkeypatch):
    monkeypatch.setattr(prompts, "MAX_CONCURRENT", 1)


@pytest.mark.parametrize("role", ["router", "decode"])
async def test_a_drain_serves_the_rest_of_the_list_and_nothing_new(monkeypatch, role):
    async def drained_midway(request):
        async for batch in stream(request):
            if not drains:
                drains.append(asyncio.create_task(daemon.drain(timeout=60)))
                assert (await fetch(daemon, "/v1/completions", BODY))[0] == 503
            yield batch

    async with pair() as mesh:
        daemon = getattr(mesh, role)
        drains, stream = [], daemon._service.stream
        monkeypatch.setattr(daemon._service, "stream", drained_midway)
        status, reply = await fetch(daemon, "/v1/completions", BODY)
        assert (status, len(reply.get("choices", ())), await drains[0]) == (200, 3, 0)
        with pytest.raises(pdmesh.Unavailable, match="drain"):
            await ask(daemon, "Hello")


@pytest.mark.parametrize("role", ["router", "decode"])
async def test_its_time_out_ends_the_list(role):
    async with pair(decode={"sim.inter_token_latency": FOREVER}) as mesh:
        daemon = getattr(mesh, role)
        reply = asyncio.create_task(fetch(daemon, "/v1/completions", BODY))
        await shows(mesh.router, "decode", lambda node: node["running"])
        assert await daemon.drain(timeout=0) > 0
        assert (await reply)[0] == 503
