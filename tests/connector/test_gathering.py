"""Small pieces are gathered at the owner. Here shm stands in for a NIC, and its pieces are counted.

tests/rdma/test_gathering.py runs the first of these suites on real verbs.
"""

import asyncio
import contextlib
import dataclasses
import sys
import threading
from typing import ClassVar

import numpy as np
import pytest
import torch

from pdmesh import Connector, KVLayout, KVPool, LeaseLost, Manifest
from pdmesh.address import Address
from pdmesh.connector.owner import gathered_load
from pdmesh.connector.protocol import FOLLOW, Follow
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.messages import Hello
from pdmesh.data import memory, shm
from pdmesh.data.plan import paired_runs
from pdmesh.data.rdma import RdmaTransport
from pdmesh.data.staging import send
from tests.connector.conformance import connected
from tests.pools import contents, filled, rearranged, same, uneven, untouched
from tests.waiting import until

TOKEN = KVLayout(layers=2, kv_heads=4, head_dim=128, block_size=1, dtype="float16")  # a page is 2 KiB
BLOCKS = 1024
READ_BYTES = 32 << 10


def scattered(seed, count=600):
    return np.random.default_rng(seed).permutation(BLOCKS)[:count]


def count_reads(monkeypatch, link_class):
    reads, read = [], link_class.read

    async def counted(link, request):
        reads.extend(paired_runs(request.source(link.geometries), request.into)[0][:, 1].tolist())
        await read(link, request)

    monkeypatch.setattr(link_class, "read", counted)
    return reads


class Gathers:
    """What a transport that gathers must do. Its `reads` fixture lists the length of every piece read."""

    transport: ClassVar[str]
    owner: ClassVar[dict] = {}
    reader: ClassVar[dict] = {}

    def pair(self, source=None, destination=None, **both):
        options = {"transport": self.transport, "gather_mib": 16, **both}
        return connected(
            source or filled(TOKEN, BLOCKS), destination, options | self.owner, options | self.reader
        )

    @pytest.mark.parametrize(
        ("blocks", "into"),
        [(scattered(0), scattered(1)), (scattered(0), np.arange(600)), (np.arange(600), scattered(1))],
        ids=["both", "source", "destination"],
    )
    async def test_scattered_pieces_take_one_read_for_32_kib_at_most(self, reads, blocks, into):
        async with self.pair() as (prefill, decode):
            for _ in range(2):  # the second finds its links open
                done = await decode.load((await prefill.offer(blocks)).manifest, into)
        assert sum(reads) == 2 * done.nbytes >= len(reads) * READ_BYTES
        assert (done.transport, done.staged) == (self.transport, True)
        assert same(prefill.pool, blocks, decode.pool, into)
        assert untouched(decode.pool, apart_from=into)

    @pytest.mark.parametrize(("owners", "readers"), [(1, 4), (4, 1), (3, 4)])
    async def test_so_do_the_slices_of_heads_between_unequal_ranks(self, reads, owners, readers):
        whole = dataclasses.replace(TOKEN, kv_heads=12, head_dim=32)
        options = {"transport": self.transport, "gather_mib": 4}
        theirs = [
            Connector(
                filled(dataclasses.replace(whole, tp_size=owners, tp_rank=rank), BLOCKS, rank),
                **options,
                **self.owner,
            )
            for rank in range(owners)
        ]
        layout = dataclasses.replace(whole, tp_size=readers, tp_rank=min(1, readers - 1))
        blocks = np.arange(300, 900)  # even neighbours do not merge
        async with contextlib.AsyncExitStack() as stack:
            reader = await stack.enter_async_context(
                Connector(KVPool(layout, BLOCKS), **options, **self.reader)
            )
            leases = [await (await stack.enter_async_context(owner)).offer(blocks) for owner in theirs]
            done = await reader.load([lease.manifest for lease in leases], range(600))
        assert sum(reads) == done.nbytes >= len(reads) * READ_BYTES
        expected = torch.cat([contents(owner.pool, blocks) for owner in theirs], dim=2)
        assert torch.equal(contents(reader.pool, range(600)), expected[:, :, list(layout.heads)])

    @pytest.mark.parametrize(("run", "count"), [(8, 1024), (1, 100)], ids=["16 KiB runs", "few pieces"])
    async def test_other_loads_are_direct_and_allocate_nothing(self, reads, run, count):
        order = np.random.default_rng(0).permutation(BLOCKS // run)
        blocks = (order[:, None] * run + np.arange(run)).ravel()[:count]
        layout = dataclasses.replace(TOKEN, layers=2 if run == 1 else 4)
        async with self.pair(filled(layout, BLOCKS)) as (prefill, decode):
            done = await decode.load((await prefill.offer(blocks)).manifest, range(count))
            assert not any(each._core.transports.gathering.path for each in (prefill, decode))
        assert not done.staged
        assert same(prefill.pool, blocks, decode.pool, range(count))


@pytest.mark.skipif(sys.platform != "linux", reason="shm needs Linux")
class TestOverShm(Gathers):
    transport = "shm"

    @pytest.fixture(autouse=True)
    def reads(self, monkeypatch):
        monkeypatch.setattr(shm.ShmTransport, "min_piece_bytes", RdmaTransport.min_piece_bytes)
        monkeypatch.setattr(shm._ShmLink, "geometries", property(lambda link: link._sources))
        return count_reads(monkeypatch, shm._ShmLink)

    async def test_a_lease_passes_through_a_staging_far_smaller_than_itself(self):
        async with self.pair(gather_mib=0.25, verify=True) as (prefill, decode):
            lease = await prefill.offer(scattered(0))
            assert (await decode.load(lease.manifest, scattered(1, 500), skip=77)).staged
        assert same(prefill.pool, scattered(0)[77:577], decode.pool, scattered(1, 500))

    async def test_pools_in_another_order_or_with_uneven_halves_are_gathered_too(self, reads):
        layout = dataclasses.replace(TOKEN, block_size=4, head_dim=32)
        plain, odd = filled(layout, BLOCKS), filled(dataclasses.replace(layout, v_head_dim=24), BLOCKS)
        sources = {
            "a": rearranged(plain, ("kv", "block", "token", "head", "dim")),
            "b": uneven(odd, "packed")[0],
        }
        pools = {"a": KVPool(plain.layout, BLOCKS), "b": KVPool(odd.layout, BLOCKS)}
        async with self.pair(sources, pools) as (prefill, decode):
            lease = await prefill.offer(dict.fromkeys(pools, scattered(0)))
            done = await decode.load(lease.manifest, dict.fromkeys(pools, scattered(1)))
        assert done.nbytes >= len(reads) * READ_BYTES
        assert same(plain, scattered(0), pools["a"], scattered(1))
        assert same(odd, scattered(0), pools["b"], scattered(1))

    async def test_a_growing_lease_is_gathered_as_it_is_written_and_not_before(self, reads):
        blocks, into = scattered(0), scattered(1)
        async with self.pair() as (prefill, decode):
            loading = asyncio.create_task(decode.load(Manifest(address=prefill.address, key="k"), into))
            lease = await prefill.offer(blocks[:0], key="k", ready=False, growing=True)
            for stop in (300, 600):
                lease.extend(blocks[stop - 300 : stop])
                for layers in (1, 2):
                    prefill.pool.layer(layers - 1)[blocks[stop - 300 : stop]] = stop + layers
                    lease.mark_ready(layers=layers)
                    last = decode.pool.layer(layers - 1)[int(into[stop - 1])]
                    await until(last.any)
            lease.seal()
            done = await loading
        assert done.nbytes >= len(reads) * READ_BYTES
        assert same(prefill.pool, blocks, decode.pool, into)

    async def test_gathering_from_a_gpu_follows_the_kernels_behind_each_mark(self, gpu, reads):
        truth, blocks, into = filled(TOKEN, BLOCKS, device=gpu.device), scattered(0), scattered(1)
        async with self.pair(KVPool(TOKEN, BLOCKS, gpu.device), staging_mib=1) as (prefill, decode):
            lease = await prefill.offer(blocks, ready=False)
            loading = asyncio.create_task(decode.load(lease.manifest, into))
            await lease.wait_for_reader()
            for layer in range(TOKEN.layers):
                prefill.pool.layer(layer).copy_(truth.layer(layer))
                lease.mark_ready(layers=layer + 1)
            assert (await loading).nbytes >= len(reads) * READ_BYTES
        assert same(truth, blocks, decode.pool, into)

    async def test_a_load_into_a_gpu_ends_with_its_copies(self, gpu, reads):
        async with self.pair(destination=KVPool(TOKEN, BLOCKS, gpu.device), staging_mib=1) as (
            prefill,
            decode,
        ):
            done = await decode.load((await prefill.offer(scattered(0))).manifest, scattered(1))
            assert same(prefill.pool, scattered(0), decode.pool, scattered(1))
        assert done.nbytes >= len(reads) * READ_BYTES

    @pytest.mark.parametrize("end", ["owner", "reader"])
    async def test_a_staged_end_gathers_only_if_the_other_is_scattered(self, end):
        options = {"transport": "shm", "gather_mib": 16, "staging_mib": 64}
        ends = {name: {**options, "force_staging": name == end} for name in ("owner", "reader")}
        async with connected(filled(TOKEN, BLOCKS), **ends) as (prefill, decode):
            for at_the_other, gathers in ((np.arange(600), False), (scattered(1), True)):
                blocks, into = (scattered(0), at_the_other)[:: 1 if end == "owner" else -1]
                await decode.load((await prefill.offer(blocks)).manifest, into)
                assert bool(prefill._core.transports.gathering.path) == gathers
                assert same(prefill.pool, blocks, decode.pool, into)

    @pytest.mark.parametrize("obstacle", ["owner", "reader", "protocol 1", "no memory", "failed copy"])
    async def test_a_load_that_cannot_be_gathered_is_read_directly(self, monkeypatch, obstacle):
        def fail(*_):
            raise RuntimeError("out of memory")

        if obstacle == "protocol 1":
            monkeypatch.setattr(Hello, "version_with", lambda *_: 1)
        elif obstacle == "no memory":
            monkeypatch.setattr(send, "allocate_host", lambda _, device: memory.allocate_host(2**62, device))
        elif obstacle == "failed copy":
            monkeypatch.setattr(memory.Memory, "gather", fail)
        ends = {
            end: {"transport": "shm", "gather_mib": 0 if end == obstacle else 16}
            for end in ("owner", "reader")
        }
        async with connected(filled(TOKEN, BLOCKS), **ends) as (prefill, decode):
            done = await decode.load((await prefill.offer(scattered(0))).manifest, scattered(1))
        assert (done.transport, done.staged) == ("shm", False)
        assert same(prefill.pool, scattered(0), decode.pool, scattered(1))

    async def test_a_load_whose_gathered_link_breaks_goes_on_directly(self, monkeypatch, reads):
        read = shm._ShmLink.read

        async def break_once(link, request):
            if len(reads) == 3:
                reads.append(0)
                link._fail(OSError("cut"))
            await read(link, request)

        monkeypatch.setattr(shm._ShmLink, "read", break_once)
        async with self.pair(gather_mib=1) as (prefill, decode):
            done = await decode.load((await prefill.offer(scattered(0))).manifest, scattered(1))
        assert (0 in reads, done.transport, done.staged) == (True, "shm", False)
        assert same(prefill.pool, scattered(0), decode.pool, scattered(1))

    async def test_a_full_staging_fails_no_load_and_is_freed_with_its_leases(self, monkeypatch):
        async def load(lease):
            return await decode.load(lease.manifest, scattered(1, 140), timeout=20)

        monkeypatch.setattr(gathered_load, "MAX_WAIT_SECONDS", 0)
        room_for_six = 14 * TOKEN.block_bytes / 2**20  # the slots take eight
        async with self.pair(gather_mib=room_for_six) as (prefill, decode):
            await prefill._core.transports.gather_path("shm")
            stalled = [await prefill.offer(scattered(0, 140)) for _ in range(3)]
            async with Endpoint(layout=TOKEN) as endpoint:
                peer = await endpoint.connect(Address.parse(prefill.address))
                for lease in stalled[:2]:
                    await pin(peer, lease)
                async with Endpoint(layout=TOKEN) as other:
                    await pin(await other.connect(peer.address), stalled[2])
            assert not (await load(await prefill.offer(scattered(2, 140)))).staged
            assert same(prefill.pool, scattered(2, 140), decode.pool, scattered(1, 140))
            for lease in stalled:
                lease.cancel()
            assert (await load(await prefill.offer(scattered(3, 140)))).staged
            assert same(prefill.pool, scattered(3, 140), decode.pool, scattered(1, 140))

    async def test_a_lease_that_is_revoked_after_it_was_gathered_is_not_confirmed(self, monkeypatch):
        read = shm._ShmLink.read

        async def revoke_and_read(link, request):
            if request.layers.stop == TOKEN.layers and request.positions.stop == 600:
                lease.cancel()
            await read(link, request)

        monkeypatch.setattr(shm._ShmLink, "read", revoke_and_read)
        async with self.pair() as (prefill, decode):
            lease = await prefill.offer(scattered(0))
            with pytest.raises(LeaseLost):
                await decode.load(lease.manifest, scattered(1))
            assert prefill._core.transports.gathering.path

    async def test_a_lease_keeps_its_blocks_until_they_are_no_longer_being_gathered(self, monkeypatch):
        began, go, gather = threading.Event(), threading.Event(), memory.Memory.gather

        def slowly(*arguments):
            began.set()
            go.wait()
            gather(*arguments)

        monkeypatch.setattr(memory.Memory, "gather", slowly)
        async with self.pair() as (prefill, decode):
            lease = await prefill.offer(scattered(0))
            loading = asyncio.create_task(decode.load(lease.manifest, scattered(1)))
            try:
                await until(began.is_set)
                lease.cancel()
                with pytest.raises(LeaseLost):
                    await loading
                assert lease.outcome is None
            finally:
                go.set()
            assert await lease.wait() == "cancelled"


async def pin(peer, lease):
    """Take a window, as a reader does that then stalls."""
    with peer.open(FOLLOW, Follow(lease.manifest.lease, "stalled", True, 0, gather=(0, 4))) as notices:
        await anext(aiter(notices))
