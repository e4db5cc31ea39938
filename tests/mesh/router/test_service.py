"""Joining, leaving, placement and status."""

import asyncio
import os
from contextlib import aclosing
from importlib import metadata

import pytest

import pdmesh
from pdmesh.connector.transports import TRANSPORTS
from pdmesh.mesh.router import registry
from pdmesh.text.tokenizer import ByteTokenizer
from tests.mesh.meshes import BLOCK_BYTES, FOREVER, SIM, ask, idle, node, nodes_of, pair, shows, sim_mesh
from tests.mesh.stubs import Stub, joined, stub_mesh
from tests.relay import free_port
from tests.waiting import until


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(registry, "JOIN_SECONDS", 0.2)


async def test_requests_spread_over_several_pairs():
    async with sim_mesh(prefill=2, decode=2) as mesh:
        results = [await ask(mesh, "Hello") for _ in range(4)]
        assert results == results[:1] * 4
        await idle(mesh)
        nodes = await nodes_of(mesh)
    assert list(nodes) == ["decode-0", "decode-1", "prefill-0", "prefill-1"]
    expected = {
        "id": "decode-1",
        "role": "decode",
        "state": "ready",
        "pid": os.getpid(),
        "version": metadata.version("pdmesh"),
        "blocks": {"total": 64, "free": 64, "cached": 0, "held": 0},
        "leases": 0,
        "running": 0,
        "kv_bytes_read": dict.fromkeys(TRANSPORTS, 0) | {"shm": 2 * BLOCK_BYTES},
        "requests": {"split": 2, "local": 0, "recomputed": 0},
        "tiers": {},
        "peer_fetches": {"hits": 0, "misses": 0, "errors": 0, "blocks": 0},
    }
    assert {name: nodes["decode-1"][name] for name in expected} == expected


async def test_status_says_why_a_link_is_on_tcp():
    async with pair({"transfer.transport": "tcp"}) as mesh:
        await ask(mesh.router, "Hello")
        link = (await nodes_of(mesh.router))["decode"]["links"][mesh.prefill.address]
    assert link["transport"] == "tcp"
    assert "shm" in link["reason"]
    assert "rdma" in link["reason"]
    assert len(link["reason"]) < 180


async def test_a_busy_node_is_passed_over():
    async with sim_mesh({"sim.inter_token_latency": FOREVER}, prefill=0, decode=2) as mesh:
        busy = mesh.generate("Hello")
        await anext(busy)
        for _ in range(3):
            await ask(mesh, "Hello", max_tokens=1)
        assert sorted(status["requests"]["local"] for status in (await nodes_of(mesh)).values()) == [1, 3]
        await busy.aclose()


async def test_daemons_start_in_any_order_and_a_router_may_restart():
    http, control = free_port(), free_port()
    config = SIM | {"node.port": http, "node.control_port": control}
    async with (
        node("decode", router=f"http://127.0.0.1:{http}"),
        pdmesh.Client(f"127.0.0.1:{control}") as client,
    ):
        for _ in range(2):
            with pytest.raises(pdmesh.Unavailable):
                await ask(client, "Hello")
            async with pdmesh.Router(config) as router:
                await router.joined()
                assert (await ask(client, "Hello")).handoff.outcome == "local"
                async with node("prefill", router=router.address):
                    await shows(client, "prefill", bool)
                    assert (await ask(client, "Hello")).handoff.outcome == "split"

                async def left():
                    return "prefill" not in await nodes_of(client)

                await until(left)
                assert (await ask(client, "Hello")).handoff.outcome == "local"


async def test_a_node_joins_every_router():
    async with (
        pdmesh.Router(SIM) as one,
        pdmesh.Router(SIM) as two,
        node("both", {"node.routers": [one.address, two.url]}),
    ):
        await asyncio.gather(one.joined(), two.joined())
        assert await ask(one, "Hello") == await ask(two, "Hello")


async def test_an_unreachable_node_is_listed_without_blocks():
    nowhere = {"node.advertise": f"127.0.0.1:{free_port()}"}
    async with pdmesh.Router(SIM) as router, node("decode", nowhere, router.address):
        await router.joined()
        status = await shows(router, "decode", bool)
        assert (status["state"], "blocks" in status) == ("unreachable", False)
        assert nowhere["node.advertise"] in status["reason"]
        with pytest.raises(pdmesh.Unavailable, match="'decode' cannot be reached") as refusal:
            await ask(router, "Hello")
        assert nowhere["node.advertise"] not in str(refusal.value)  # clients are not told internal addresses


async def test_a_stream_ends_with_an_error_when_its_node_stops():
    async with pdmesh.Router(SIM) as router:
        async with pdmesh.Node(SIM | {"node.routers": [router.address], "sim.inter_token_latency": FOREVER}):
            await router.joined()
            chunks = router.generate("Hello")
            await anext(chunks)
        with pytest.raises(pdmesh.Unavailable, match="stage generate"):
            await anext(chunks)


async def test_a_node_whose_pool_is_too_small_is_passed_over():
    async with (
        pdmesh.Router(SIM, nodes=2) as router,
        node("both", {"node.id": "small", "cache.blocks": 2}, router.address),
        node("both", {"node.id": "large"}, router.address),
    ):
        await router.joined()
        for max_tokens in (28, 28, 29, 29):  # the small pool holds the KV of 5 + 28 tokens, but for the last
            assert len((await ask(router, "Hello", max_tokens=max_tokens)).tokens) == max_tokens
        served = {name: each["requests"]["local"] for name, each in (await nodes_of(router)).items()}
    assert served == {"small": 1, "large": 3}


async def test_a_router_has_no_tokenizer_while_its_nodes_have_two():
    class Unlendable(ByteTokenizer):
        def files(self):
            return None

    async with stub_mesh(old="both") as (router, _):
        assert await router._service.tokenizer()
        async with Stub("new", routers=[router.address], tokenizer=Unlendable()) as new:
            await joined(router, new)
            with pytest.raises(pdmesh.Unavailable, match="unlike tokenizers"):
                await router._service.tokenizer()


async def test_nodes_that_do_both_come_alone():
    async with sim_mesh(both=1) as mesh:
        assert list(await nodes_of(mesh)) == ["both-0"]


async def test_an_open_ended_sim_answer_stops_where_it_would_on_one_node():
    async with pair() as mesh:
        split, alone = [await ask(each, "Hello", max_tokens=None) for each in (mesh.router, mesh.decode)]
        assert (split, split.finish_reason) == (alone, "stop")
        with pytest.raises(pdmesh.InvalidRequest, match="min_tokens cannot be met"):
            await ask(mesh.router, "Hello", min_tokens=1, stop_token_ids=list(range(256)))


async def test_a_drain_that_is_called_off_still_waits_for_open_streams():
    async with sim_mesh(prefill=0, decode=0, both=1, settings={"sim.inter_token_latency": FOREVER}) as router:
        async with aclosing(router.generate("Hello")) as chunks:
            await anext(chunks)
            drain = asyncio.create_task(router.drain(timeout=3600))
            await until(lambda: router._service._lifecycle.state == "draining")
            await pdmesh.Client(router.address).set_role()
            assert (await router.status())["nodes"][0]["running"] == 1
            assert not drain.done()
        assert await drain == 0
