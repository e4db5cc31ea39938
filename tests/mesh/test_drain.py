"""A draining node takes no new work, finishes what it has, and cuts what is left at the time-out."""

import asyncio
import threading
from contextlib import contextmanager

import aiohttp
import pytest

import pdmesh
from pdmesh.address import Address
from pdmesh.control.endpoint import Endpoint
from pdmesh.mesh.protocol.messages import DRAIN, SET_ROLE, Drain, SetRole
from tests.mesh.meshes import (
    FOREVER,
    B,
    ask,
    asked,
    is_idle,
    node,
    pair,
    prompt_of,
    result_of,
    shows,
    status_of,
    warm,
)
from tests.waiting import until

PROMPT = prompt_of(4 * B + 1)
STUCK = {"sim.inter_token_latency": FOREVER}
HOUR = 3600


@contextmanager
def paused(daemon):
    """The model takes no step inside the block."""
    runner, go = daemon._service.engine.runner, threading.Event()
    forward = runner.forward
    runner.forward = lambda *step: go.wait() and forward(*step)
    try:
        yield
    finally:
        go.set()
        del runner.forward


async def draining(daemon, seconds=HOUR):
    task = asyncio.create_task(daemon._service.drain(seconds))
    await asyncio.sleep(0)
    return task


async def health(daemon):
    async with aiohttp.ClientSession() as session, session.get(f"{daemon.url}/health") as response:
        return response.status


async def test_running_and_queued_requests_finish_and_new_ones_are_refused():
    async with node("both", {"cache.blocks": 5}) as daemon:
        reference = await ask(daemon, PROMPT)
        with paused(daemon):
            requests = [asyncio.create_task(ask(daemon, PROMPT)) for _ in range(2)]
            await shows(daemon, "both", lambda status: status["running"] and status["waiting"])
            drain = await draining(daemon)
            assert ((await status_of(daemon))["state"], await health(daemon)) == ("draining", 503)
            with pytest.raises(pdmesh.Unavailable, match="the node is draining"):
                await ask(daemon, PROMPT)
            assert not drain.done()
        assert (await asyncio.gather(*requests), await drain) == ([reference] * 2, 0)
        assert ((await status_of(daemon))["state"], await health(daemon)) == ("drained", 503)

        daemon._service.set_role(None)
        assert (await ask(daemon, PROMPT), await health(daemon)) == (reference, 200)


async def test_a_client_that_has_not_read_its_answer_is_waited_for():
    async with node("both") as daemon:
        chunks = daemon.generate(PROMPT, max_tokens=200)
        first = await anext(chunks)
        await shows(daemon, "both", is_idle)
        drain = await draining(daemon)
        assert (await status_of(daemon))["state"] == "draining"
        assert len(result_of([first] + [chunk async for chunk in chunks]).tokens) == 200
        assert await drain == 0


async def test_overlapping_drains_are_one_and_outlast_their_callers():
    async with node("both", STUCK) as daemon:
        streams = [daemon.generate(prompt_of(B, salt)) for salt in range(2)]
        await asyncio.gather(*map(anext, streams))
        patient, leaving = await draining(daemon), await draining(daemon, 0.05)
        leaving.cancel()
        later = await draining(daemon)
        assert await asyncio.gather(patient, later) == [2, 2]
        assert is_idle(await status_of(daemon))
        for stream in streams:
            with pytest.raises(pdmesh.Unavailable, match="draining, and its time is up"):
                await anext(stream)
        assert await daemon._service.drain(None) == 0


async def test_a_new_role_calls_off_a_drain_and_its_time_out():
    async with node("decode", STUCK) as daemon, node("both") as other:
        engine, stream = daemon._service.engine, daemon.generate(PROMPT)
        await anext(stream)
        drain = await draining(daemon, 0.01)
        daemon._service.set_role("prefill")
        with pytest.raises(pdmesh.Unavailable, match="called off"):
            await drain
        await asyncio.sleep(0.02)
        status = await status_of(daemon)
        assert (status["role"], status["state"], status["running"]) == ("prefill", "ready", 1)
        await stream.aclose()
        assert (await asked(other, PROMPT, prefill=daemon.address)).handoff.outcome == "split"
        assert daemon._service.engine is engine
        with pytest.raises(pdmesh.InvalidRequest, match="not 'router'"):
            daemon._service.set_role("router")


async def test_an_open_lease_is_waited_for_and_no_new_one_is_given(caplog):
    async with pair(relayed=True) as mesh:
        reference = await warm(mesh.prefill, PROMPT)
        mesh.relay.hold(after=100)
        request = asyncio.create_task(ask(mesh.router, PROMPT))
        await asyncio.to_thread(mesh.relay.holding.wait)
        drain = await draining(mesh.prefill)
        refused = await asked(mesh.decode, PROMPT, prefill=mesh.prefill.address)
        assert refused.handoff.reason.endswith("takes no work")
        assert "computes the prompt: 'the node is draining" in caplog.text
        assert (await warm(mesh.decode, PROMPT, peer=mesh.prefill.address)).cached == 0
        assert not drain.done()
        mesh.relay.resume()
        assert (await request, refused, await drain) == (reference, reference, 0)
        assert request.result().handoff.outcome == "split"


@pytest.mark.parametrize("work", ["prefill", "loan", "ticket"])
async def test_the_time_out_revokes_a_lease(work):
    patient = {"transfer.lease_seconds": HOUR, "routing.peer_wait_seconds": HOUR}
    async with pair(patient, patient, relayed=True) as mesh:
        reference = await warm(mesh.prefill, PROMPT)
        fields = {"prefill": {"prefill": mesh.prefill.address}, "loan": {"peer": mesh.prefill.address}}
        if work == "ticket":
            leg = await asked(mesh.prefill, PROMPT, {"cache_salt": None}, remote_decode=True)
            fields[work] = {"ticket": leg.ticket}
        mesh.relay.corrupt(after=50)
        mesh.relay.hold(after=100)
        request = asyncio.create_task(asked(mesh.decode, PROMPT, {"cache_salt": None}, **fields[work]))
        await asyncio.to_thread(mesh.relay.holding.wait)
        assert await mesh.prefill._service.drain(0) == 1
        assert is_idle(await status_of(mesh.prefill))
        mesh.relay.resume()
        assert await request == reference


async def test_routers_hear_of_a_drain_and_a_new_role_between_heartbeats():
    rare = {"routing.heartbeat_seconds": HOUR}
    async with pair(rare, rare) as mesh, Endpoint() as endpoint:
        peer = await endpoint.connect(Address.parse(mesh.decode.address))
        assert (await peer.call(DRAIN, Drain())).cut == 0

        async def healthy(wanted):
            return await health(mesh.router) == wanted

        await until(lambda: healthy(503))
        await peer.call(SET_ROLE, SetRole("both"))
        await until(lambda: healthy(200))
        assert (await ask(mesh.router, PROMPT)).handoff.outcome == "local"
