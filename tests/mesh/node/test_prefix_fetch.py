"""A prefix comes from another node when that is possible, and is computed when it is not."""

import asyncio
import socket
from contextlib import asynccontextmanager
from itertools import cycle

import pytest

import pdmesh
from pdmesh.address import Address
from pdmesh.control.endpoint import Endpoint
from pdmesh.mesh.protocol.kv_transfer import LEND, Lend
from tests.mesh.meshes import (
    BLOCK_BYTES,
    FOREVER,
    B,
    ask,
    computing,
    idle,
    node,
    pair,
    prompt_of,
    status_of,
    warm,
)
from tests.relay import free_port
from tests.waiting import until

PROMPT = prompt_of(4 * B + 1)
NONE = {"hits": 0, "misses": 0, "errors": 0, "blocks": 0}


@asynccontextmanager
async def replicas(owner=None, reader=None):
    async with node("both", owner) as first, node("both", reader) as second:
        yield first, second


async def fetches(daemon):
    return (await status_of(daemon))["peer_fetches"]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize(
    ("length", "theirs", "ours", "fetched"),
    [
        (4 * B + 1, 4, 0, 4),
        (4 * B, 4, 0, 3),
        (4 * B + 1, 3, 1, 2),
        (4 * B + 1, 2, 2, 0),
        (4 * B + 1, 1, 3, 0),
    ],
)
async def test_replicas_share_a_prefix(transport, length, theirs, ours, fetched):
    prompt = PROMPT[:length]
    async with replicas(reader={"transfer.transport": transport}) as (owner, reader):
        reference = await ask(reader, prompt)
        await warm(owner, prompt[: theirs * B], max_tokens=1)
        if ours:
            await warm(reader, prompt[: ours * B], max_tokens=1)
        with computing(reader) as computed:
            result = await warm(pdmesh.Client(reader.url), prompt, peer=owner.address)
        assert (result, result.cached) == (reference, (ours + fetched) * B)
        assert sum(computed) == length - result.cached + 7
        status = await status_of(reader)
        assert status["kv_bytes_read"][transport] == fetched * BLOCK_BYTES
        assert status["peer_fetches"] == NONE | ({"hits": 1, "blocks": fetched} if fetched else {"misses": 1})


async def test_what_was_fetched_can_be_lent_on_and_is_not_fetched_again():
    async with replicas() as (first, second), node("decode") as third:
        reference = await warm(first, PROMPT)
        await warm(second, PROMPT, peer=first.address, max_tokens=1)
        for _ in range(2):
            result = await warm(third, PROMPT, peer=second.address)
            assert (result, result.cached) == (reference, 4 * B)
        assert await fetches(third) == NONE | {"hits": 1, "blocks": 4}


@pytest.mark.parametrize("where", ["the same decode node", "a named peer"])
async def test_a_chats_next_turn_on_a_prefill_node_reuses_the_last_answer(where):
    chat = [{"role": "user", "content": "Tell me a story"}]
    async with pair() as mesh, node("decode") as other:
        caller, peer = (other, other.address) if where == "a named peer" else (mesh.router, None)
        first = await warm(caller, messages=chat, max_tokens=4 * B)
        chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Go on"}]
        with computing(mesh.prefill) as computed:
            second = await warm(mesh.router, messages=chat, peer=peer)

        written = (first.usage.prompt_tokens + 4 * B - 1) // B * B
        assert second.cached == written > first.usage.prompt_tokens + 2 * B
        assert sum(computed) == second.usage.prompt_tokens - written
        assert (second, second.handoff.outcome) == (await ask(other, messages=chat), "split")


async def test_a_decode_node_that_has_to_compute_the_prompt_asks_the_peer_itself():
    async with pair({"cache.blocks": 2}) as mesh, node("both") as owner:
        reference = await warm(owner, PROMPT)
        result = await warm(mesh.router, PROMPT, peer=owner.address)
        assert (result, result.handoff.outcome, result.cached) == (reference, "local", 4 * B)


async def test_a_peer_lends_only_under_the_same_salt():
    async with replicas() as (owner, reader):
        for salt in (None, "a"):
            await ask(owner, PROMPT, cache_salt=salt)
        results = [await ask(reader, PROMPT, cache_salt=salt, peer=owner.address) for salt in ("b", "a")]
        assert [result.cached for result in results] == [0, 4 * B]


async def test_a_prefill_node_takes_the_head_from_its_tier_and_the_rest_from_a_peer():
    async with pair({"cache.blocks": 5, "cache.host_blocks": 32}) as mesh, node("both") as owner:
        reference = await warm(owner, PROMPT)
        await warm(mesh.prefill, PROMPT[: 2 * B], max_tokens=1)
        await ask(mesh.prefill, prompt_of(4 * B + 1, 1))  # it takes the whole pool
        await idle(mesh.prefill)
        with computing(mesh.prefill) as computed:
            result = await warm(mesh.router, PROMPT, peer=owner.address)
        assert (result, result.handoff.outcome, result.cached, computed) == (reference, "split", 4 * B, [1])
        status = await status_of(mesh.prefill)
        assert (status["tiers"]["host"]["hits"], status["peer_fetches"]["blocks"]) == (2, 2)


@pytest.mark.parametrize("trouble", ["evicted", "itself"])
async def test_a_peer_without_the_prefix_is_a_miss(trouble):
    async with replicas({"cache.blocks": 5}) as (owner, reader):
        reference = await warm(owner, PROMPT)
        if trouble == "evicted":
            await ask(owner, PROMPT)
        peer = reader if trouble == "itself" else owner
        result = await warm(reader, PROMPT, peer=peer.address)
        assert (result, result.cached, await fetches(reader)) == (reference, 0, NONE | {"misses": 1})


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("dead", "cannot connect"),
        ("silent", "not done in 0.2 s"),
        ("router", "holds no KV"),
        ("unlike", "dtype differs"),
    ],
)
async def test_a_peer_that_cannot_lend_fails_no_request(trouble, reason, caplog):
    patience = {"routing.peer_wait_seconds": 0.2 if trouble == "silent" else 60}
    async with pair(patience) as mesh, node("both", {"model.dtype": "float16"}) as unlike:
        with socket.create_server(("127.0.0.1", 0)) as silent:
            peer = {
                "dead": f"127.0.0.1:{free_port()}",
                "silent": f"127.0.0.1:{silent.getsockname()[1]}",
                "router": mesh.router.address,
                "unlike": unlike.address,
            }[trouble]
            await warm(unlike, PROMPT)
            result = await warm(mesh.router, PROMPT, peer=peer)
        assert (result, result.cached) == (await ask(mesh.decode, PROMPT), 0)
        assert (result.handoff.outcome, await fetches(mesh.prefill)) == ("split", NONE | {"errors": 1})
        assert reason in caplog.text


async def test_the_lender_refuses_by_itself():
    async with node("both") as owner:
        await warm(owner, PROMPT)
        async with Endpoint(layout=owner._service.engine.pool.layout, model_id="another") as endpoint:
            peer = await endpoint.connect(Address.parse(owner.address))
            with pytest.raises(pdmesh.Mismatch, match="model_id differs"):
                await peer.call(LEND, Lend(PROMPT, None, 0))


@pytest.mark.parametrize("ending", ["time-out", "lapse", "abort"])
async def test_a_fetch_that_was_not_confirmed_is_neither_used_nor_cached(ending):
    patience = {"routing.peer_wait_seconds": 0.3 if ending == "time-out" else 3600}
    async with pair({"transfer.lease_seconds": 3600}, patience, relayed=True) as mesh:
        owner, reader = mesh.prefill, mesh.decode
        reference = await warm(owner, PROMPT)
        mesh.relay.corrupt(after=100)
        mesh.relay.hold(after=200)
        request = asyncio.create_task(warm(reader, PROMPT, peer=owner.address))
        await asyncio.to_thread(mesh.relay.holding.wait)
        if ending == "lapse":
            owner._service.connector.owner.close()
        if ending == "abort":
            request.cancel()
        await idle(owner)
        mesh.relay.resume()
        if ending != "abort":
            assert (await request, request.result().cached) == (reference, 0)
            assert await fetches(reader) == NONE | {"errors": 1}
        await idle(reader)
        again = await warm(reader, PROMPT)
        assert (again, again.cached) == (reference, 0 if ending == "abort" else 4 * B)


async def test_lent_blocks_are_not_evicted():
    async with pair({"cache.blocks": 5}, {"routing.peer_wait_seconds": 3600}, relayed=True) as mesh:
        owner, reader = mesh.prefill, mesh.decode
        reference = await warm(owner, PROMPT)
        mesh.relay.hold(after=100)
        request = asyncio.create_task(warm(reader, PROMPT, peer=owner.address))
        await asyncio.to_thread(mesh.relay.holding.wait)
        churn = asyncio.create_task(ask(owner, prompt_of(4 * B + 1, 1)))
        await until(lambda: owner._service.engine.stats().waiting)
        assert (await status_of(owner))["blocks"]["held"] == 4
        mesh.relay.resume()
        assert (await request, request.result().cached) == (reference, 4 * B)
        await churn


async def test_a_node_with_no_free_block_and_a_full_queue_still_lends():
    full = {"cache.blocks": 5, "scheduler.max_waiting": 1, "sim.inter_token_latency": FOREVER}
    async with replicas(full) as (owner, reader):
        hog = owner.generate(PROMPT, max_tokens=8)
        await anext(hog)
        queued = asyncio.create_task(ask(owner, PROMPT))
        await until(lambda: owner._service.engine.stats().waiting)
        result = await warm(reader, PROMPT, peer=owner.address)
        assert (result, result.cached) == (await ask(reader, PROMPT), 4 * B)
        queued.cancel()
        await asyncio.wait([queued])
        await hog.aclose()


async def test_64_requests_with_fetches_in_both_directions_through_room_for_two():
    """No wait may end by time here, so nodes that waited for each other would hang."""
    waits = ("routing.peer_wait_seconds", "routing.prefill_wait_seconds", "transfer.timeout_seconds")
    small = {"cache.blocks": 8} | dict.fromkeys(waits, 3600)
    async with pair(small, small) as mesh, node("both", small) as other, node("both") as lone:
        prompts = [prompt_of(2 * B, number % 3) + prompt_of(1 + number % B, number) for number in range(64)]
        for daemon, prompt in zip((mesh.prefill, mesh.decode, other), prompts, strict=False):
            await warm(daemon, prompt)
        routes = [
            (mesh.decode, other.address),
            (other, mesh.decode.address),
            (mesh.router, other.address),
            (other, mesh.prefill.address),
            (mesh.router, None),
            (mesh.prefill, mesh.decode.address),
            (other, None),
        ]
        asks = [warm(caller, prompt, peer=peer) for prompt, (caller, peer) in zip(prompts, cycle(routes))]
        async with asyncio.timeout(60):
            results = await asyncio.gather(*asks)
        assert results == [await ask(lone, prompt) for prompt in prompts]
        assert "recomputed" not in {result.handoff.outcome for result in results}
        counts = [await fetches(daemon) for daemon in (mesh.prefill, mesh.decode, other)]
        assert sum(each["hits"] for each in counts) > 0 == sum(each["errors"] for each in counts)
