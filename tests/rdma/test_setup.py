"""Finding ports and registering memory, and what the user is told when that fails."""

import asyncio
import contextlib
import dataclasses
import multiprocessing
import os
import resource
import subprocess
import sys

import pytest
import torch

from pdmesh import KVPool, Unavailable
from pdmesh.config.schema import TransferConfig
from pdmesh.data.rdma import RdmaTransport, describe, perftest, verbs
from pdmesh.data.rdma.ports import select
from tests.data.conformance import Ends
from tests.rdma.fabric import OWNER, READER, WIDE, link_set, run
from tests.waiting import until

pytestmark = pytest.mark.rdma

NOBODY = 65534


def context(blocks=1):
    """Its pool lives as long as it does."""
    pool = KVPool(WIDE, blocks)
    return Ends(pool, pool, []).context(pool, READER)


def test_each_port_is_described_under_its_ipv4_gid():
    assert [(port.name, port.link_layer, port.address, port.mtu) for port in describe()] == [
        ("rxe0:1", "RoCE v2", "192.0.2.1", 4096),
        ("rxe1:1", "RoCE v2", "192.0.2.2", 4096),
    ]


def test_settings_choose_the_port_and_the_gid():
    assert select(TransferConfig(rdma_subnet="192.0.2.2/32")).own[0].device == "rxe1"
    assert select(TransferConfig(rdma_device="rxe1:1", rdma_gid_index=0)).own[0].address.startswith("fe80:")
    with pytest.raises(Unavailable, match=r"rdma_device=rxe1:2; the active ones are rxe0:1 .*rxe1:1"):
        select(TransferConfig(rdma_device="rxe1:2"))


async def test_ports_that_are_down_are_named():
    def problem():
        try:
            describe()
        except Unavailable as error:
            return str(error)

    routes = run("ip route show table 100").splitlines()
    with link_set("rdma0", "down", "up"):
        await until(problem)
        assert "rxe0:1 is down, and needs a cable" in problem()
    for route in routes:  # they go down with their interface
        run(f"ip route replace {route} table 100")
    await until(lambda: not problem() and [port.address for port in describe()] == ["192.0.2.1", "192.0.2.2"])


def test_importing_pyverbs_leaves_logging_alone():
    script = (
        f"import logging, runpy; runpy.run_path({verbs.__file__!r})['Verbs']();"
        "print(logging.root.handlers, logging.root.level)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] 30\n"


def open_as_a_user(soft, hard, results):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, hard))
    os.setuid(NOBODY)
    try:
        results.put(asyncio.run(RdmaTransport.open(context(64))).name)
    except Exception as error:
        results.put(repr(error))


@pytest.mark.parametrize(
    ("hard", "expected"),
    [
        (2 << 20, "at least 4.0 MiB, beside what else this process pins, but its memlock limit is 2.0 MiB"),
        (16 << 20, "rdma"),
    ],
)
def test_the_soft_memlock_limit_is_lifted_and_the_hard_one_explained(hard, expected):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    process = context.Process(target=open_as_a_user, args=(1 << 20, hard, results))
    process.start()
    process.join()
    assert process.exitcode == 0
    assert expected in results.get()


async def test_gpu_memory_that_cannot_be_registered_is_unavailable():
    host = context()
    beyond_reach = host.regions[0]._replace(address=1 << 46, device=torch.device("cuda", 0))
    with pytest.raises(Unavailable, match=r"cannot reach the memory of cuda:0.*nvidia-peermem"):
        await RdmaTransport.open(dataclasses.replace(host, regions=[*host.regions, beyond_reach]))


async def test_ib_read_bw_runs_on_the_ports_that_the_transport_picks():
    async with contextlib.AsyncExitStack() as stack:

        async def start(end, server=None):
            command = perftest.command(TransferConfig(**end), 32768, 18515, server, seconds=4)
            process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
            stack.push_async_callback(process.wait)
            stack.callback(lambda: process.returncode is None and process.kill())
            return process

        await start(OWNER)
        await until(lambda: run("ss -Hltn sport = :18515"))
        output = (await (await start(READER, "127.0.0.1")).communicate())[0].decode()
    assert "rxe0" in output
    assert "192:00:02:02" in output
    assert perftest.gigabytes_per_second(output) > 0
