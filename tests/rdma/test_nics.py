"""Several NICs at each end, and ports that go down, come up or change their address."""

import asyncio
import contextlib
import ctypes
import ipaddress
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from pdmesh.config.schema import TransferConfig
from pdmesh.data.rdma import RdmaTransport, nic_set, transport
from pdmesh.data.rdma.ports import select
from pdmesh.data.rdma.verbs import Verbs
from tests.connector.conformance import connected
from tests.pools import filled, same, untouched
from tests.rdma.fabric import CUT, WIDE, arrived, ip, run, second_rail
from tests.waiting import until

pytestmark = pytest.mark.rdma

BLOCKS = range(192)  # 12 MiB
OWNERS, READERS = {"rdma_device": ["rxe1", "rxe3"]}, {"rdma_device": ["rxe0", "rxe2"]}
CLONE_NEWNET = 0x40000000


@pytest.fixture
def rail():
    with second_rail() as wire:
        yield wire


@pytest.fixture
def links(monkeypatch):
    """Every link that is made."""
    made, connect = [], RdmaTransport.connect

    async def recording(*arguments):
        made.append(await connect(*arguments))
        return made[-1]

    monkeypatch.setattr(RdmaTransport, "connect", recording)
    return made


def pair(owner=OWNERS, reader=READERS, transport="rdma"):
    return connected(filled(WIDE, len(BLOCKS)), owner=owner, reader=reader | {"transport": transport})


async def load_one(prefill, decode):
    decode.pool.layer(0)[0].zero_()
    done = await decode.load((await prefill.offer([5])).manifest, [0])
    assert same(prefill.pool, [5], decode.pool, [0])
    return done.transport


def devices(link):
    return sorted(path.port.device for path in link.paths)


async def test_a_load_goes_over_two_nics_and_one_that_is_cut_leaves_the_other_to_finish(
    wire, rail, links, monkeypatch
):
    monkeypatch.setattr(transport, "FIRST_RENEWAL_SECONDS", 3600)
    async with pair() as (prefill, decode):
        await load_one(prefill, decode)
        await until(lambda: devices(links[0]) == ["rxe0", "rxe2"])
        decode.pool.layer(0).zero_()
        before = wire.carried(), rail.carried()
        rail.shape("rate 4mbit")  # its share would take 12 s
        loading = asyncio.create_task(decode.load((await prefill.offer(BLOCKS)).manifest, BLOCKS))
        await until(lambda: min(wire.carried() - before[0], rail.carried() - before[1]) > 128 << 10)
        rail.shape(CUT)
        assert arrived(decode.pool) < len(BLOCKS)
        assert (await loading).transport == "rdma"
        assert same(prefill.pool, BLOCKS, decode.pool, BLOCKS)
        assert [devices(link) for link in links] == [["rxe0"]]  # the link never broke

        decode.pool.layer(0).zero_()
        rail.shape("rate 1gbit")  # what was held up on it now arrives
        await rail.emptied()
        assert untouched(decode.pool)
        links[0]._renewal._run()  # the backoff is over
        assert await load_one(prefill, decode) == "rdma"
        await until(lambda: devices(links[-1]) == ["rxe0", "rxe2"])


async def test_a_port_that_goes_down_is_dropped_at_once_and_taken_back_when_it_returns(rail, links):
    async with pair() as (prefill, decode):
        await load_one(prefill, decode)
        await until(lambda: devices(links[0]) == ["rxe0", "rxe2"])
        run("ip link set rdma2 down")
        await until(lambda: devices(links[0]) == ["rxe0"])  # it is idle, so only an event can tell
        assert await load_one(prefill, decode) == "rdma"
        ip("link set rdma2 up", "route replace 198.51.100.2 dev rdma2 table 101")

        async def on_both():
            return await load_one(prefill, decode) and devices(links[-1]) == ["rxe0", "rxe2"]

        await until(on_both)


async def test_a_reader_on_another_rail_opens_a_port_on_the_owners(rail, links):
    async with pair({"rdma_device": "rxe3"}, READERS | {"rdma_ports": 1}) as (prefill, decode):
        assert [port.device for port in decode._core.transports.opened["rdma"]._nics.own] == ["rxe0"]
        assert await load_one(prefill, decode) == "rdma"
        assert [devices(link) for link in links] == [["rxe2"]]


async def test_an_owner_whose_address_changes_serves_under_the_new_one(rail):
    async with pair({"rdma_device": "rxe3"}, {"rdma_device": "rxe2"}) as (prefill, decode):
        await load_one(prefill, decode)
        nics = prefill._core.transports.opened["rdma"]._nics
        rules = [
            "pref 16 iif lo from 198.51.100.1 to 198.51.100.3 lookup 101",
            "pref 17 iif lo from 198.51.100.3 to 198.51.100.1 lookup 101",
        ]
        ip(
            "address delete 198.51.100.2/24 dev rdma3",
            "address add 198.51.100.3/24 dev rdma3",
            "route replace 198.51.100.3 dev rdma2 table 101",
            "route replace 198.51.100.1 dev rdma3 table 101",
            *(f"rule add {rule}" for rule in rules),
        )
        try:
            await until(lambda: [port.address for port in nics.own] == ["198.51.100.3"])
            assert await load_one(prefill, decode) == "rdma"
        finally:
            ip(*(f"rule delete {rule}" for rule in rules))


async def test_auto_takes_up_a_port_that_appears_later():
    async def over_rdma():
        await asyncio.sleep(0.2)
        return await load_one(prefill, decode) == "rdma"

    with contextlib.ExitStack() as later:
        async with pair({"rdma_device": "rxe3"}, {"rdma_device": "rxe2"}, "auto") as (prefill, decode):
            assert not await over_rdma()
            later.enter_context(second_rail())
            await until(over_rdma)


async def test_a_second_nic_that_appears_later_joins_the_first(links, monkeypatch):
    async def on_both():
        await asyncio.sleep(0.2)
        return await load_one(prefill, decode) and devices(links[-1]) == ["rxe0", "rxe2"]

    monkeypatch.setattr(nic_set, "WATCH_SECONDS", 0.5)
    monkeypatch.setattr(transport, "FIRST_RENEWAL_SECONDS", 0.5)  # the reader may find its NIC first
    with contextlib.ExitStack() as later:
        async with pair() as (prefill, decode):
            assert not await on_both()
            later.enter_context(second_rail())
            await until(on_both)


def enter_a_pod():
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    return os.getpid()


def seen_from_the_pod():
    """The IPv4 addresses in rxe2's GID table, in its order, and the one that is chosen."""
    ip("address add 198.51.100.9/24 dev pod0", "link set pod0 up")
    table = []
    while "198.51.100.9" not in table:  # the kernel adds a GID in the background
        with Verbs().device.Context(name="rxe2") as context:
            gids = [context.query_gid(1, entry.gid_index).gid for entry in context.query_gid_table(1024)]
        table = [str(mapped) for gid in gids if (mapped := ipaddress.IPv6Address(gid).ipv4_mapped)]
    return table, select(TransferConfig(rdma_device="rxe2")).own[0].address


def test_a_pod_sees_its_hosts_gid_and_chooses_its_own(rail):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pod:
        pid = pod.submit(enter_a_pod).result()
        ip("link add pod0 link rdma2 type macvlan mode bridge", f"link set pod0 netns {pid}")
        assert pod.submit(seen_from_the_pod).result() == (["198.51.100.1", "198.51.100.9"], "198.51.100.9")
        assert select(TransferConfig(rdma_device="rxe2")).own[0].address == "198.51.100.1"
