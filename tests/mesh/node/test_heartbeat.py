"""What a node and its router say while the node has not joined."""

import logging

import pytest
from msgspec.structs import replace

import pdmesh
from pdmesh.address import Address
from pdmesh.control.endpoint import Endpoint
from pdmesh.mesh.member.heartbeat import JOINED
from pdmesh.mesh.protocol.membership import HEARTBEAT
from tests.mesh.meshes import nodes_of
from tests.mesh.router.test_watcher import heartbeat_of
from tests.mesh.stubs import LAYOUT, Stub, stub_mesh
from tests.relay import RELAY_HOST, Relay, free_port
from tests.waiting import until

QUICK = {"routing.heartbeat_seconds": 0.02}
NO_SUCH_NAME = "no..name"  # it fails before any look-up is sent


async def told(stub, text):
    """Its one router's status, once the reason has this in it."""
    return await until(
        lambda: next((r for r in stub.heartbeats.routers().values() if text in r.reason), None)
    )


@pytest.mark.parametrize(
    ("advertise", "cause"),
    [
        (lambda router: f"127.0.0.1:{free_port()}", "nothing listens there"),
        (lambda router: NO_SUCH_NAME, "cannot resolve 'no..name'"),
        (lambda router: router.address, "another process answers there"),
        (lambda router: router.url.removeprefix("http://"), "pdmesh control port"),
    ],
)
async def test_both_ends_say_why_the_router_cannot_dial_back(advertise, cause, caplog):
    caplog.set_level(logging.INFO, "pdmesh")
    async with stub_mesh() as (router,):
        settings = QUICK | {"node.advertise": advertise(router)}
        async with Stub("node", routers=[router.address], settings=settings) as stub:
            status = await told(stub, cause)
            assert (status.state, len(status.reason) < 200) == ("not_dialled_back", True)
            listed = (await nodes_of(router))["node"]
            assert (listed["state"], listed["reason"]) == ("unreachable", status.reason)
            with pytest.raises(pdmesh.Unavailable, match=r"'node' cannot be reached, and /status says why$"):
                router._service.check_ready()  # which API clients hear, so it names no address
    assert "this node is on no router: cannot join the router" in caplog.text
    assert "joined" not in caplog.text


async def test_a_node_joins_once_its_port_opens(caplog):
    caplog.set_level(logging.INFO, "pdmesh")
    port = free_port()
    settings = QUICK | {"node.control_port": port, "node.advertise": RELAY_HOST}
    async with stub_mesh() as (router,), Stub("node", routers=[router.address], settings=settings) as stub:
        await told(stub, "nothing listens")
        with Relay(port):
            await until(lambda: "joined the router" in caplog.text)
            assert stub.heartbeats.routers() == {router.address: JOINED}


@pytest.mark.parametrize(
    ("router", "secret", "state", "cause"),
    [
        (None, "another secret", "unauthorized", "refused our secret"),
        (None, None, "unauthorized", "pass --secret-file"),
        (f"{NO_SUCH_NAME}:8001", None, "unreachable", "cannot resolve"),
        ("http://127.0.0.1:{}", None, "unreachable", ": Connection refused"),
    ],
)
async def test_a_node_says_why_it_cannot_reach_its_router(router, secret, state, cause, caplog):
    async with (
        pdmesh.Router({"node.port": 0, "security.secret": "the mesh's secret"}) as running,
        Stub(
            "node",
            routers=[(router or running.address).format(free_port())],
            settings={"security.secret": secret},
        ) as stub,
    ):
        assert (await told(stub, cause)).state == state
    assert cause in caplog.text


async def test_an_older_node_gets_the_only_reply_that_it_can_decode():
    async with stub_mesh() as (router,), Endpoint(layout=LAYOUT) as endpoint:
        peer = await endpoint.connect(Address.parse(router.address))
        older = heartbeat_of("node", "both", f"127.0.0.1:{free_port()}")
        await until(lambda: peer.call(HEARTBEAT, replace(older, hears_why=True)))
        assert await peer.call(HEARTBEAT, older) is None
