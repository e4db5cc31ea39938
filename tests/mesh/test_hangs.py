"""A daemon that is killed, stopped or cut off, at any stage, costs a bounded wait and delays no other."""

import asyncio

import pytest

import pdmesh
from pdmesh.address import Address
from pdmesh.control.endpoint import Endpoint
from pdmesh.mesh.protocol.messages import GENERATE
from pdmesh.mesh.protocol.validation import make_request
from tests.mesh.meshes import (
    B,
    ask,
    asked,
    idle,
    is_idle,
    node,
    pair,
    prompt_of,
    result_of,
    shows,
    status_of,
)
from tests.mesh.processes import Process, routed, serving, splits
from tests.waiting import until

PROMPT = prompt_of(4 * B)
HOUR = 3600
# Only noticing the silence can end a wait.
PATIENT = {
    "transfer.silence_seconds": HOUR,
    "transfer.lease_seconds": HOUR,
    "transfer.timeout_seconds": HOUR,
    "routing.prefill_wait_seconds": HOUR,
}
ALERT = PATIENT | {"transfer.silence_seconds": 0.5}
FAULTS = [Process.kill, Process.stop, Process.black_hole]


async def reach(stage, request, prefill, decode):
    """Start the request as a task, and hold it at that stage."""
    if stage == "prefill":
        prefill.steps.hold()
    elif stage == "transfer":
        prefill.data.hold(after=5000)
    elif stage == "decode":
        decode.steps.hold(after=3)
    task = asyncio.create_task(request)
    holds = prefill.steps.holding, prefill.data.holding.is_set, decode.steps.holding
    await until(lambda: stage == "before" or any(holding() for holding in holds))
    return task


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("stage", ["before", "prefill", "transfer"])
async def test_a_prefill_node_fails(stage, fault):
    async with routed(ALERT, prefill="prefill", decode="decode") as (router, prefill, decode):
        reference = await ask(router, PROMPT)
        request = await reach(stage, ask(router, PROMPT), prefill, decode) if stage != "before" else None
        await fault(prefill)
        result = await (request or ask(router, PROMPT))
        assert result == reference
        assert result.handoff.outcome != "split"
        await shows(pdmesh.Client(decode.address), "decode", is_idle)
        await prefill.heal()
        await splits(router)
        await idle(router)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("stage", ["before", "prefill", "transfer", "decode"])
async def test_a_decode_node_fails(stage, fault):
    async with (
        routed(ALERT, prefill="prefill", decode="decode") as (router, prefill, decode),
        node("both", ALERT, router.address) as standby,
    ):
        reference = await ask(standby, PROMPT)
        await standby.drain()
        await until(lambda: any(member.node.state == "drained" for member in router._service._registry))
        await splits(router)
        if stage == "before":
            await fault(decode)
        request = await reach(stage, ask(router, PROMPT), prefill, decode)
        if stage != "before":
            await fault(decode)
        await standby.set_role()
        assert await request == reference
        assert (await status_of(standby))["requests"]["local"] >= 2
        prefill.steps.resume()
        await shows(pdmesh.Client(prefill.address), "prefill", is_idle)
        for process in (prefill, decode):
            await process.heal()
        await serving(router, prefill, decode)
        await idle(router)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("stage", ["prefill", "transfer", "decode"])
async def test_a_router_fails(stage, fault):
    async def impatiently():
        request = make_request(PROMPT, None, {"max_tokens": 8, "ignore_eos": True})
        with (await client.connect(Address.parse(router.address))).open(GENERATE, request) as replies:
            return [batch async for batch in replies]

    async with (
        Process("router", ALERT) as router,
        Process("prefill", ALERT, router=router.address) as prefill,
        Process("decode", ALERT, router=router.address) as decode,
        Endpoint(silence_seconds=0.5) as client,
    ):
        await splits(pdmesh.Client(router.address))
        request = await reach(stage, impatiently(), prefill, decode)
        await fault(router)
        with pytest.raises((pdmesh.Unavailable, pdmesh.Timeout), match=f"peer {router.address}"):
            await request
        for process in (prefill, decode):
            process.steps.resume()
            await idle(pdmesh.Client(process.address))
        for process in (router, prefill):
            await process.heal()
        await splits(pdmesh.Client(router.address))


async def test_a_node_whose_model_hangs_gives_its_work_away_until_it_moves_on():
    async with routed(PATIENT | {"scheduler.stall_seconds": 0.3}, hung="both") as (router, hung):
        reference = await ask(router, PROMPT)
        request = await reach("decode", ask(router, PROMPT), hung, hung)
        async with node("both", PATIENT, router.address):
            assert await request == reference
            await shows(router, "hung", lambda status: status["state"] == "stalled" and status["running"])
            with pytest.raises(pdmesh.Unavailable, match="the node is stalled"):
                await ask(pdmesh.Client(hung.address), PROMPT)
        await hung.heal()
        await serving(router, hung)
        await idle(router)
        assert await ask(router, PROMPT) == reference


async def test_a_step_that_is_only_long_is_no_stall():
    async with node("both", {"scheduler.stall_seconds": 0.3, "sim.time_to_first_token": 700}) as daemon:
        await ask(daemon, PROMPT, max_tokens=1)


async def test_requests_that_share_an_id_are_kept_apart():
    async with pair() as mesh:
        prompts = [prompt_of(2 * B, salt) for salt in range(8)]
        references = [await ask(mesh.decode, prompt) for prompt in prompts]
        tasks = [asyncio.create_task(asked(mesh.router, prompt, request_id="same")) for prompt in prompts]
        await until(lambda: mesh.decode._service.metrics.in_flight or tasks[0].done())
        tasks[0].cancel()
        assert await asyncio.gather(*tasks[1:]) == references[1:]


async def test_a_stopped_prefill_node_holds_up_only_its_own_requests():
    """Here nobody ever gives up on it, and it is sent more than its sockets can hold."""
    settings = PATIENT | {"routing.heartbeat_seconds": HOUR}
    async with (
        routed(settings, stopped="prefill", healthy="prefill") as (router, stopped, _),
        node("decode", settings, router.address) as decode,
    ):
        reference = await ask(decode, PROMPT)
        await splits(router)
        peer = await decode._service.endpoint.connect(Address.parse(stopped.address))
        await stopped.stop()
        for _ in range(32):
            peer.open(GENERATE, make_request("x" * 2**20, None, {}))
        one_each = [asyncio.create_task(ask(router, PROMPT)) for _ in range(2)]
        _, [stuck] = await asyncio.wait(one_each, return_when=asyncio.FIRST_COMPLETED)
        for _ in range(4):
            result = await ask(router, PROMPT)
            assert (result, result.handoff.outcome) == (reference, "split")
        assert not stuck.done()
        await stopped.kill()
        assert (await stuck, stuck.result().handoff.outcome) == (reference, "split")  # by the spare


async def test_a_prefill_node_that_fell_silent_is_passed_over_until_it_answers():
    async def outcome(**fields):
        return (await asked(decode, PROMPT, prefill=prefill.address, **fields)).handoff.outcome

    async def split():
        return await outcome() == "split"

    async with Process("prefill", ALERT) as prefill, node("decode", ALERT) as decode, node("both") as spare:
        await until(split)
        await prefill.black_hole()
        assert [await outcome(), await outcome()] == ["recomputed", "local"]
        assert await outcome(spare_prefill=spare.address) == "split"
        assert decode._service.counts() == {"spare_prefills": 0}
        await prefill.heal()
        await until(split)


async def test_a_client_that_stops_reading_holds_up_no_other_on_its_connection():
    async with pair(PATIENT, PATIENT) as mesh, pdmesh.Client(mesh.router.address) as client:
        reference = await ask(mesh.decode, PROMPT)
        for caller in (mesh.router, client):
            stalled = caller.generate("Hi", max_tokens=50, n=8, logprobs=20)
            first = await anext(stalled)
            await idle(mesh.router)
            assert await ask(caller, PROMPT) == reference
            assert result_of([first] + [chunk async for chunk in stalled]).usage.completion_tokens == 400
