"""The nodes that a router lists as lost."""

import pytest

import pdmesh
from pdmesh.address import Address
from pdmesh.control.endpoint import Endpoint
from pdmesh.mesh.protocol.messages import STATUS, NodeStatus, Nothing
from pdmesh.mesh.router.lost import LOST_SECONDS, MAX_LOST, LostNodes
from tests.mesh.meshes import node, shows
from tests.mesh.stubs import Stub, joined, member_of, registry_of, stub_mesh
from tests.relay import RELAY_HOST, Relay, free_port
from tests.waiting import until


def status(name, address):
    return NodeStatus(name, "both", "ready", 1, "", address)


def test_losses_are_bounded_in_number_and_in_age():
    now = 0
    lost = LostNodes(lambda: now)
    for now in range(MAX_LOST + 10):
        lost.add(status(str(now), f"host:{now}"), "why")
    assert [each.seconds_ago for each in lost.listed()] == list(range(MAX_LOST))
    now += LOST_SECONDS - 1
    assert [each.id for each in lost.listed()] == [str(MAX_LOST + 9)]


def test_a_node_that_comes_back_clears_one_loss():
    lost = LostNodes(lambda: 0)
    for name, address in (("twin", "a:1"), ("twin", "b:1"), ("other", "c:1")):
        lost.add(status(name, address), "why")
    for name, address, left in (("new", "d:1", "cba"), ("twin", "a:1", "cb"), ("twin", "e:1", "c")):
        lost.came_back(status(name, address))
        assert "".join(each.address[0] for each in lost.listed()) == left


async def test_a_cut_off_node_is_listed_beside_the_members_on_either_port():
    port = free_port()
    async with pdmesh.Router(
        {"node.port": 0, "node.control_port": port, "transfer.silence_seconds": 2}
    ) as router:
        with Relay(port):
            stub = await Stub("node", routers=[f"{RELAY_HOST}:{port}"]).__aenter__()
            await joined(router, stub)
        try:
            await until(router._service.lost)
            for caller in (router, pdmesh.Client(router.url), pdmesh.Client(router.address)):
                body = await caller.status()
                [lost] = body["lost"]
                assert (body["nodes"], lost["id"], lost["state"]) == ([], "node", "lost")
                assert ("connection closed" in lost["reason"], lost["seconds_ago"] >= 0) == (True, True)
            async with Endpoint() as older:
                peer = await older.connect(Address.parse(router.address))
                assert await peer.call(STATUS, Nothing()) == []
        finally:
            await stub.__aexit__()


async def test_a_node_that_exits_the_moment_it_is_drained_is_not_lost():
    async with stub_mesh() as (router,):
        async with node("both", {"routing.heartbeat_seconds": 3600}, router.address) as daemon:
            await shows(router, "both", lambda node: node["state"] == "ready")
            await daemon.drain()
        await until(lambda: not registry_of(router).groups())
        assert await router.status() == {"nodes": []}


@pytest.mark.parametrize(("state", "is_lost"), [("drained", True), ("ready", False)])
async def test_only_the_last_state_counts_and_a_successor_hides_the_loss(state, is_lost):
    """A node that was drained and resumed is lost as any other, unless it has been replaced already."""
    slow = {"routing.heartbeat_seconds": 3600}
    async with stub_mesh(old={"settings": slow}) as (router, old):
        old.change(state=state)
        old.change(state="ready", version="2")
        await until(lambda: member_of(router, old).node.version == "2")
        registry_of(router).now += 1
        async with Stub("other" if is_lost else "old", routers=[router.address]) as new:
            await joined(router, new)
            await old.__aexit__()
            await until(lambda: not member_of(router, old))
            assert bool(router._service.lost()) == is_lost
