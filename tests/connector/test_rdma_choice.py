"""RDMA that cannot reach the GPU, or whose port comes up late. shm stands in for the NIC."""

import logging
import re

import pytest
from rich.console import Console

import pdmesh
from pdmesh import Connector, KVPool, Unavailable
from pdmesh.cli.status import render_status
from pdmesh.connector import transports
from pdmesh.connector.reader import links
from pdmesh.data.shm import ShmTransport
from tests.connector.conformance import connected
from tests.http.calls import scrape
from tests.mesh.meshes import ask, pair
from tests.pools import LAYOUT, filled, same
from tests.waiting import until

NO_GPUDIRECT = "the trial read into GPU memory gave the wrong bytes"


@pytest.fixture
def ports(monkeypatch):
    """The active ports, by name."""
    active = ["mlx5_0"]

    class Nic(ShmTransport):
        name, reaches_gpu = "rdma", True

        @classmethod
        async def open(cls, context):
            if context.config.rdma_device not in (None, *active) or not active:
                raise Unavailable("no port is up")
            if context.regions[0].device.type == "cuda":
                raise Unavailable(NO_GPUDIRECT)
            return await super().open(context)

    monkeypatch.setitem(transports.TRANSPORTS, "rdma", Nic)
    monkeypatch.setattr(transports.rdma, "describe", lambda: list(active))
    for module, name in [(transports, "PORT_CHECK_SECONDS"), (links, "BACKOFF_SECONDS")]:
        for bound in ("FIRST", "MAX"):
            monkeypatch.setattr(module, f"{bound}_{name}", 0.01)
    return active


async def load(owner, reader):
    done = await reader.load((await owner.offer([7])).manifest, [0])
    assert same(owner.pool, [7], reader.pool, [0])
    return done


@pytest.mark.lazy_gpu_only
async def test_rdma_that_cannot_reach_the_gpu_is_staged_and_says_why(gpu, ports, caplog):
    caplog.set_level(logging.INFO, "pdmesh")
    options = {"transport": "rdma", "staging_mib": 1}
    async with connected(filled(device=gpu.device), KVPool(LAYOUT, 8), options, options) as (owner, reader):
        done = await load(owner, reader)
        assert (done.transport, done.staged) == ("rdma", True)
        assert owner._core.stats().gpu_faults == {"rdma": NO_GPUDIRECT}
        stats = reader._core.stats()
        assert (stats.gpu_faults, stats.bytes_staged) == ({}, {"rdma": LAYOUT.block_bytes})
        assert stats.links[owner.address].staged
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert warning == f"rdma is staged through host memory, which is slower: {NO_GPUDIRECT}"
    assert "over rdma (staged)" in caplog.text


@pytest.mark.lazy_gpu_only
async def test_a_gpu_with_no_rdma_at_all_has_no_fault(gpu, ports):
    ports.clear()
    async with Connector(KVPool(LAYOUT, 1, gpu.device), staging_mib=1) as connector:
        assert connector._core.stats().gpu_faults == {}


@pytest.mark.parametrize("late", ["owner", "reader"])
async def test_auto_notices_a_port_that_comes_up_later(ports, late):
    async with connected(**{late: {"rdma_device": "mlx5_1"}}) as ends:

        async def is_on_rdma():
            return (await load(*ends)).transport == "rdma"

        assert not await is_on_rdma()
        ports.append("mlx5_1")
        await until(is_on_rdma)


@pytest.mark.parametrize("staged", [False, True])
async def test_status_and_metrics_never_show_staged_rdma_as_plain(ports, monkeypatch, staged):
    monkeypatch.setattr(transports.Transports, "faults", {"rdma": NO_GPUDIRECT} if staged else {})
    settings = {"transfer.transport": "rdma", "transfer.force_staging": staged, "transfer.staging_mib": 1}
    async with pair(settings, settings) as mesh:
        handoff = (await ask(mesh.router, "Forty tokens, which make up three blocks")).handoff
        status = await pdmesh.Client(mesh.decode.url).status()
        total = await scrape(mesh.decode)
    assert (handoff.transport, handoff.staged) == ("rdma", staged)
    (node,) = status["nodes"]
    assert [link["staged"] for link in node["links"].values()] == [staged]
    assert node.get("gpu_faults") == ({"rdma": NO_GPUDIRECT} if staged else None)
    with (console := Console(width=200)).capture() as shown:
        console.print(render_status(status, 200))
    assert re.search(r"rdma \(staged\) \d" if staged else r"rdma \d", shown.get())
    assert total("pdmesh_gpu_fault", transport="rdma") == staged
    for name in ("kv_read_bytes_total", "handoff_bytes_total", "handoff_seconds_count", "links"):
        whole = total(f"pdmesh_{name}", transport="rdma")
        assert whole > 0
        assert total(f"pdmesh_{name}", transport="rdma", path="staged") == whole * staged
