"""When `up` restarts a node, and when it gives up."""

import asyncio
import re
from types import SimpleNamespace

import pytest

import pdmesh
from pdmesh.config.sources import as_config
from pdmesh.launch import supervisor
from tests.mesh.meshes import SIM, node, nodes_of
from tests.relay import free_port
from tests.waiting import until


async def test_the_backoff_doubles_up_to_a_limit_until_a_node_stays_up(monkeypatch, caplog):
    clock, joined, lifetimes = SimpleNamespace(now=0.0), asyncio.Event(), asyncio.Queue()
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(supervisor, "FIRST_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(supervisor, "LONGEST_BACKOFF_SECONDS", 0.004)

    async def life():
        joined.set()
        clock.now += await lifetimes.get()
        return pdmesh.Unavailable("it died")

    async with supervisor.supervised(SimpleNamespace(joined=joined.wait), [life]):
        for seconds in (1, 1, 1, 1, 3600, 1):
            lifetimes.put_nowait(seconds)
        await until(lambda: len(caplog.records) == 6)
    assert re.findall(r"it died; restarting it in 0.00(\d) s", caplog.text) == list("124412")


async def test_a_node_that_ends_before_the_mesh_is_whole_is_an_error_and_stops_the_rest():
    stopped = []

    async def steady():
        try:
            await asyncio.Future()
        finally:
            stopped.append(True)

    async def failing():
        return pdmesh.ConfigError("no such model")

    with pytest.raises(pdmesh.ConfigError, match="no such model"):
        async with supervisor.supervised(SimpleNamespace(joined=asyncio.Event().wait), [steady, failing]):
            pass
    assert stopped


async def test_the_drain_of_up_covers_its_own_nodes_and_outlasts_a_dead_one():
    async with (
        supervisor.SupervisingRouter(as_config(SIM), 2, print) as router,
        node("prefill", router=router.address) as own,
        node("decode", router=router.address),
    ):
        await router.joined()
        router.handle_report("prefill", supervisor.ChildReport.of(own))
        router.handle_report("dead", supervisor.ChildReport("", address=f"127.0.0.1:{free_port()}"))
        assert await router.drain() == 0
        states = {name: each["state"] for name, each in (await nodes_of(router)).items()}
    assert states == {"prefill": "drained", "decode": "ready"}


async def test_a_fault_in_watching_a_node_is_an_error_and_no_hang():
    async def broken():
        raise KeyError

    with pytest.raises(pdmesh.Error, match=r"internal error \(KeyError\)"):
        async with supervisor.supervised(SimpleNamespace(joined=asyncio.Event().wait), [broken]):
            pass
