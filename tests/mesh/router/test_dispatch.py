"""What a router does when a node refuses a request or drops it, and when the router itself is drained."""

import asyncio

import aiohttp
import pytest

import pdmesh
from pdmesh.address import Address
from pdmesh.control.endpoint import Endpoint
from pdmesh.mesh.protocol import membership
from pdmesh.mesh.protocol.messages import SET_ROLE, SetRole, Ticket
from pdmesh.mesh.router import registry
from pdmesh.request import Sent
from tests.mesh.meshes import ask, chunks_of
from tests.mesh.stubs import Stub, joined, registry_of, stub_mesh
from tests.waiting import until

WHOLE = list(range(8))


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr(membership, "FIRST_RETRY_SECONDS", 0.001)


def counts_of(router):
    return {name: count for name, count in router._service.counts().items() if count}


@pytest.mark.parametrize("fault", [pdmesh.Unavailable, pdmesh.Overloaded, pdmesh.EngineError, None])
@pytest.mark.parametrize("after", [0, 3])
async def test_another_node_takes_over(fault, after):
    async with stub_mesh(a="both", b="both") as (router, a, b):
        a.faults = b.faults = [(after, fault and fault("it broke"))]
        assert (await ask(router, "Hello", temperature=1)).tokens == WHOLE
        first, second = sorted([*a.requests, *b.requests], key=lambda request: len(request.sent))
        assert len(a.requests) == len(b.requests) == 1
        assert second.sent == ((Sent(WHOLE[:after]),) if after else ())
        assert first.sampling.seed == second.sampling.seed is not None
        assert first.request_id == second.request_id != ""
        assert counts_of(router) == {"placed": 1, "resumed" if after else "retried": 1}
        assert [group.placement.mean_load(0) for group in registry_of(router).groups()] == [0]


@pytest.mark.parametrize("fault", [pdmesh.InvalidRequest, pdmesh.NotFound, pdmesh.Unauthorized])
async def test_the_requests_own_error_is_not_retried(fault):
    async with stub_mesh(a="both", b="both") as (router, a, b):
        a.faults = b.faults = [(0, fault("no good"))]
        with pytest.raises(fault, match="no good"):
            await ask(router, "Hello")
        assert counts_of(router) == {"placed": 1}


async def test_when_every_node_is_full_the_client_hears_so_at_once():
    async with stub_mesh(a="both", b="both") as (router, a, b):
        a.faults = b.faults = [(0, pdmesh.Overloaded("full"))] * 9
        with pytest.raises(pdmesh.Overloaded):
            await ask(router, "Hello")
        assert counts_of(router) == {"placed": 1, "retried": 1, "failed": 1}


async def test_a_stream_that_has_begun_waits_for_a_full_node():
    async with stub_mesh(node="both") as (router, stub):
        stub.faults = [(2, pdmesh.Unavailable("gone")), (0, pdmesh.Overloaded("full"))]
        assert (await ask(router, "Hello")).tokens == WHOLE


@pytest.mark.parametrize("retries", [0, 2])
async def test_retries_are_bounded(retries):
    async with stub_mesh({"routing.retries": retries}, node="both") as (router, stub):
        stub.faults = [(0, pdmesh.Unavailable("gone"))] * 9
        with pytest.raises(pdmesh.Unavailable, match=rf"gone \(stage generate, peer {stub.address}"):
            await ask(router, "Hello")
        assert len(stub.requests) == 1 + retries


async def test_progress_renews_the_retries():
    async with stub_mesh({"routing.retries": 1}, node="both") as (router, stub):
        stub.faults = [(1, pdmesh.Unavailable("gone"))] * 7
        assert (await ask(router, "Hello")).tokens == WHOLE
        assert counts_of(router) == {"placed": 1, "resumed": 7}


@pytest.mark.parametrize(("fault", "cached"), [(pdmesh.Unavailable, 0), (pdmesh.Overloaded, 50)])
async def test_what_a_failed_attempt_left_in_a_cache_is_no_hit(fault, cached):
    async with stub_mesh(a="both", b="both") as (router, a, b):
        a.faults = b.faults = [(0, fault("not now"))]
        assert (await ask(router, [1] * 100)).cached == cached


async def test_a_stream_resumes_only_on_its_own_model(monkeypatch):
    monkeypatch.setattr(registry, "JOIN_SECONDS", 600)
    async with stub_mesh() as (router,), Stub("new", routers=[router.address], model_id="new") as new:
        await joined(router, new)
        new.change(state="draining")
        async with Stub("old", routers=[router.address]) as old:
            await joined(router, old)
            await until(lambda: any(member.node.state == "draining" for member in registry_of(router)))
            old.faults = [(1, asyncio.Event())] * 2
            streams = [router.generate("Hello", max_tokens=2) for _ in range(2)]
            for stream in streams:
                await anext(stream)
            new.change(state="ready")
        await ask(router, "Hello")
        resumed = asyncio.ensure_future(anext(streams[0]))
        async with Stub("old again", routers=[router.address]):
            assert (await resumed).token_ids == [1]
        await until(lambda: len(registry_of(router).groups()) == 1)
        monkeypatch.setattr(registry, "JOIN_SECONDS", 0.1)
        with pytest.raises(pdmesh.Unavailable, match=old.address):
            await anext(streams[1])
        assert len(new.requests) == 1


async def test_a_caller_cannot_set_what_is_the_routers_to_decide():
    async with stub_mesh({"routing.min_split_tokens": 3}, node="decode") as (router, stub):
        own = {
            "prefill": "127.0.0.1:1",
            "spare_prefill": "127.0.0.1:1",
            "sent": (Sent([1]),),
            "ticket": Ticket("127.0.0.1", 1, "", "", [], ""),
            "remote_decode": True,
        }
        passed = {"request_id": "mine", "traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
        await chunks_of(router, "Hello", min_split_tokens=9, **own, **passed)
        [request] = stub.requests
        assert not any(getattr(request, name) for name in own)
        assert (request.request_id, request.min_split_tokens) == ("mine", 3)
        assert request.traceparent[:35] == passed["traceparent"][:35]


async def test_a_drained_router_finishes_its_streams_and_admits_none():
    async with (
        stub_mesh(node="both") as (router, stub),
        aiohttp.ClientSession() as http,
        Endpoint() as caller,
    ):
        stub.faults = [(1, go := asyncio.Event())]
        running = asyncio.ensure_future(ask(router, "Hello"))
        await until(lambda: stub.requests)
        draining = asyncio.ensure_future(router._service.drain(600))
        assert (await http.get(f"{router.url}/health")).status == 503
        with pytest.raises(pdmesh.Unavailable, match="draining"):
            await ask(router, "Hello")
        assert not draining.done()
        go.set()
        assert ((await running).tokens, await draining) == (WHOLE, 0)

        peer = await caller.connect(Address.parse(router.address))
        with pytest.raises(pdmesh.InvalidRequest):
            await peer.call(SET_ROLE, SetRole("decode"))
        await peer.call(SET_ROLE, SetRole())
        assert (await ask(router, "Hello")).tokens == WHOLE


async def test_a_drain_cuts_the_streams_that_outlast_it():
    settings = {"node.drain_seconds": 0.01, "routing.policy": "least_load"}  # so no stream of cache events
    async with stub_mesh(settings, node="both") as (router, stub):
        stub.faults = [(1, asyncio.Event())]
        stream = router.generate("Hello", max_tokens=2)
        await anext(stream)
        assert await router._service.drain(None) == 1
        with pytest.raises(pdmesh.Unavailable, match="drained"):
            await anext(stream)
        assert len(stub.requests) == 1
        await until(lambda: not any(session.streams for session in stub.endpoint.server.sessions.values()))


async def test_a_drain_that_was_called_off_does_not_cut_during_the_next():
    async with stub_mesh(node="both") as (router, stub):
        stub.faults = [(1, go := asyncio.Event())]
        stream = router.generate("Hello", max_tokens=2)
        await anext(stream)
        first = asyncio.ensure_future(router.drain(timeout=0.05))
        await asyncio.sleep(0)
        router._service._end_drain(None, SetRole())
        second = asyncio.ensure_future(router.drain(timeout=600))
        assert await first == 0
        await asyncio.sleep(0.1)  # past the first one's timeout
        assert not second.done()
        go.set()
        assert [chunk.token_ids async for chunk in stream] == [[1]]
        assert await second == 0


async def test_a_drain_counts_only_streams_and_cancels_no_task_of_their_callers():
    async with stub_mesh(node="both") as (router, stub):
        stub.faults = [(1, asyncio.Event())]
        async with router._service.admitted():
            stream = router.generate("Hello", max_tokens=2)
            await anext(stream)
            assert await router.drain(timeout=0) == 1
            assert not asyncio.current_task().cancelling()
            with pytest.raises(pdmesh.Unavailable, match="the router is draining"):
                await ask(router, "Hello")
        with pytest.raises(pdmesh.Unavailable, match="the router was drained before the answer ended"):
            await anext(stream)


async def test_an_open_stream_does_not_let_its_caller_start_another_during_a_drain():
    async with stub_mesh(node="both") as (router, stub):
        stub.faults = [(1, asyncio.Event())]
        stream = router.generate("Hello", max_tokens=2)
        await anext(stream)
        drain = asyncio.ensure_future(router.drain(timeout=600))
        await asyncio.sleep(0)
        with pytest.raises(pdmesh.Unavailable, match="the router is draining"):
            await ask(router, "Hello")
        await router.__aexit__()
        assert await drain == 0
        with pytest.raises(pdmesh.Unavailable, match="the router is shutting down"):
            await anext(stream)
