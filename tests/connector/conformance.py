"""What the connector must do over every transport. Subclass `Conformance`, and give each end's keywords."""

import asyncio
import contextlib
import dataclasses
from typing import ClassVar

import msgspec
import pytest
import torch

from pdmesh import Connector, KVLayout, KVPool, LeaseLost, Manifest, Timeout
from pdmesh.connector.transports import TRANSPORTS
from tests.connector.engines import HYBRID, engine, has_loaded, manifests_of, offer_all
from tests.pools import LAYOUT, UNEVEN, contents, filled, rearranged, refill, same, uneven, untouched
from tests.waiting import until

MLA = KVLayout(layers=2, kv_heads=1, head_dim=72, block_size=8, page_bytes=8 * 72 * 2, page_format="mla")


@contextlib.asynccontextmanager
async def connected(source=None, destination=None, owner=None, reader=None):
    """An owner and a reader. At the end no lease may be left open."""
    async with (
        Connector(source or filled(), **owner or {}) as prefill,
        Connector(destination or KVPool(prefill.pool.layout, prefill.pool.blocks), **reader or {}) as decode,
    ):
        yield prefill, decode
        await until(lambda: not prefill.leases, seconds=20)


class Conformance:
    transport: ClassVar[str]
    owner: ClassVar[dict] = {}
    reader: ClassVar[dict] = {}

    def options(self, end, **more):
        return {"transport": self.transport, **end, **more}

    def pair(self, source=None, destination=None, **both):
        return connected(
            source, destination, self.options(self.owner, **both), self.options(self.reader, **both)
        )

    async def test_a_manifest_moves_its_blocks_and_frees_them(self):
        async with self.pair() as (prefill, decode):
            lease = await prefill.offer([7, 3, 9])
            done = await decode.load(Manifest.from_bytes(lease.manifest.to_bytes()), into=[0, 5, 2])
            assert await lease.wait() == "released"
        assert (done.transport, done.nbytes) == (self.transport, 3 * LAYOUT.block_bytes)
        assert decode.bytes_read == dict.fromkeys(TRANSPORTS, 0) | {self.transport: done.nbytes}
        assert same(prefill.pool, [7, 3, 9], decode.pool, [0, 5, 2])
        assert untouched(decode.pool, apart_from=[0, 5, 2])

    @pytest.mark.parametrize(("skip", "into"), [(1, [4, 2, 6]), (1, [4]), (0, [4, 2]), (4, []), (0, [])])
    async def test_a_load_may_take_part_of_the_blocks_or_none(self, skip, into):
        blocks = [7, 3, 9, 1]
        async with self.pair() as (prefill, decode):
            lease = await prefill.offer(blocks)
            done = await decode.load(lease.manifest, into, skip=skip)
            assert await lease.wait() == "released"
        assert done.nbytes == sum(decode.bytes_read.values()) == len(into) * LAYOUT.block_bytes
        assert same(prefill.pool, blocks[skip : skip + len(into)], decode.pool, into)
        assert untouched(decode.pool, apart_from=into)

    async def test_each_layer_of_each_chunk_is_read_once_it_is_ready_and_not_before(self):
        async with self.pair() as (prefill, decode):
            lease = await prefill.offer([7, 3, 9], ready=False)
            loading = asyncio.create_task(decode.load(lease.manifest, [0, 1, 2]))
            expected = torch.zeros_like(contents(decode.pool, range(3)))
            for layers, chunk in [(1, slice(0, 2)), (3, slice(0, 2)), (2, slice(2, 3)), (3, slice(2, 3))]:
                assert not loading.done()
                await asyncio.to_thread(lease.mark_ready, layers=layers, blocks=chunk.stop)
                expected[:layers, chunk] = contents(prefill.pool, [7, 3, 9])[:layers, chunk]
                await until(lambda: torch.equal(contents(decode.pool, range(3)), expected))
            await loading

    async def test_many_loads_at_once_each_get_their_own_blocks(self):
        async with self.pair(filled(blocks=64)) as (prefill, decode):
            leases = [await prefill.offer([63 - at, 62 - at]) for at in range(0, 64, 2)]
            await asyncio.gather(
                *(decode.load(lease.manifest, [2 * n, 2 * n + 1]) for n, lease in enumerate(leases))
            )
        assert same(prefill.pool, range(63, -1, -1), decode.pool, range(64))

    async def test_a_load_of_several_slices_is_whole(self):
        layout = KVLayout(layers=2, kv_heads=8, head_dim=128, block_size=128)  # a slice holds 16 pages
        blocks = [(block * 7) % 19 for block in range(19)]
        async with self.pair(filled(layout, 19), verify=True) as (prefill, decode):
            await decode.load((await prefill.offer(blocks)).manifest, range(19))
        assert same(prefill.pool, blocks, decode.pool, range(19))

    async def test_wrapped_pools_with_unlike_strides_exchange_the_right_bytes(self):
        source = rearranged(filled(), ["kv", "block", "token", "head", "dim"])
        half = torch.zeros(8, 4, 8, 32, dtype=torch.float16, device=source.device)
        pairs = [(half.clone(), half.clone()) for _ in range(3)]
        async with self.pair(source, KVPool.wrap(LAYOUT, pairs), verify=True) as (prefill, decode):
            await decode.load((await prefill.offer([9, 4])).manifest, [6, 1])
        arrived = torch.stack([torch.stack(pair, dim=2)[[6, 1]].view(torch.uint8) for pair in pairs])
        assert torch.equal(arrived.cpu(), contents(source, [9, 4]))

    async def test_blocks_that_were_reused_after_the_lease_lapsed_are_never_trusted(self):
        async with self.pair(lease_seconds=0.05) as (prefill, decode):
            lease = await prefill.offer([7, 3])
            manifest = lease.manifest
            assert await lease.wait() == "expired"
            refill(prefill.pool, seed=1)
            with pytest.raises(LeaseLost, match=prefill.address):
                await decode.load(manifest, [0, 1])

    async def test_a_manifest_is_spent_by_its_load(self):
        async with self.pair() as (prefill, decode):
            manifest = (await prefill.offer([7])).manifest
            await decode.load(manifest, [0])
            with pytest.raises(LeaseLost):
                await decode.load(manifest, [1])

    async def test_a_manifest_with_altered_blocks_is_not_confirmed(self):
        async with self.pair() as (prefill, decode):
            manifest = (await prefill.offer([7, 3])).manifest
            with pytest.raises(LeaseLost):
                await decode.load(msgspec.structs.replace(manifest, blocks=(7, 4)), [0, 1])

    async def test_revoking_a_lease_fails_the_load_that_waits_on_it(self):
        async with self.pair() as (prefill, decode):
            lease = await prefill.offer([7], ready=False)
            loading = asyncio.create_task(decode.load(lease.manifest, [0]))
            lease.mark_ready(layers=1)
            await until(lambda: not untouched(decode.pool))
            lease.cancel()
            assert await lease.wait() == "cancelled"
            with pytest.raises(LeaseLost):
                await loading

    async def test_a_cancelled_or_late_load_releases_and_the_next_one_succeeds(self):
        async with self.pair() as (prefill, decode):
            first, second = [await prefill.offer([7], ready=False) for _ in range(2)]
            loading = asyncio.create_task(decode.load(first.manifest, [0]))
            first.mark_ready(layers=1)
            await until(lambda: not untouched(decode.pool))
            loading.cancel()
            with pytest.raises(asyncio.CancelledError):
                await loading
            with pytest.raises(Timeout, match=prefill.address):
                await decode.load(second.manifest, [1], timeout=0.05)
            assert [await first.wait(), await second.wait()] == ["released", "released"]
            await decode.load((await prefill.offer([3])).manifest, [2])
        assert same(prefill.pool, [3], decode.pool, [2])

    @pytest.mark.parametrize(
        ("layout", "theirs", "ours"),
        [
            *(
                (dataclasses.replace(LAYOUT, kv_heads=8), *sizes)
                for sizes in [(1, 2), (2, 1), (2, 8), (4, 2)]
            ),
            (dataclasses.replace(LAYOUT, kv_heads=2), 4, 1),
            (dataclasses.replace(LAYOUT, kv_heads=2), 1, 4),
            (MLA, 4, 2),
        ],
        ids=["1-2", "2-1", "2-8", "4-2", "replicated-4-1", "replicated-1-4", "mla-4-2"],
    )
    async def test_unequal_tensor_parallelism_is_byte_exact(self, layout, theirs, ours):
        whole = filled(layout, blocks=8)

        def share(size, rank):
            part = dataclasses.replace(layout, tp_size=size, tp_rank=rank)
            return KVPool(part, 8), slice(part.heads.start, part.heads.stop)

        async with contextlib.AsyncExitStack() as stack:
            leases = []
            for rank in range(theirs):
                pool, heads = share(theirs, rank)
                for layer in range(layout.layers):
                    pool.layer(layer).copy_(whole.layer(layer)[:, heads])
                prefill = await stack.enter_async_context(Connector(pool, **self.options(self.owner)))
                leases.append(await prefill.offer([5, 2], readers=ours))
            for rank in range(ours):
                pool, heads = share(ours, rank)
                async with Connector(pool, **self.options(self.reader, verify=True)) as decode:
                    done = await decode.load([lease.manifest for lease in leases], [1, 6])
                assert torch.equal(contents(pool, [1, 6]), contents(whole, [5, 2])[:, :, heads])
                assert done.nbytes == decode.bytes_read[self.transport] == 2 * pool.layout.block_bytes
            assert [await lease.wait() for lease in leases] == ["released"] * theirs

    @pytest.mark.parametrize("form", ["packed", "block token head dim"])
    async def test_k_and_v_may_differ_in_size(self, form):
        """From an allocated pool to one rank of two in another form, and back."""
        whole, back = filled(UNEVEN, 8), KVPool(dataclasses.replace(UNEVEN, tp_size=4, tp_rank=3), 8)
        rank, read = uneven(KVPool(dataclasses.replace(UNEVEN, tp_size=2, tp_rank=1), 8), form)
        for source, destination, blocks, into in [
            (whole, rank, [5, 2], [1, 2]),
            (rank, back, [1, 2], [7, 0]),
        ]:
            async with self.pair(source, destination, verify=True) as (prefill, decode):
                done = await decode.load((await prefill.offer(blocks)).manifest, into)
            assert done.nbytes == 2 * destination.layout.block_bytes
        assert torch.equal(read()[:, 1:3].cpu(), contents(whole, [5, 2])[:, :, 2:])
        assert read().count_nonzero() == 2 * rank.layout.block_bytes
        assert torch.equal(contents(back, [7, 0]), contents(whole, [5, 2])[:, :, 3:])
        assert untouched(back, apart_from=[7, 0])

    async def test_groups_and_stages_arrive_under_one_lease_as_it_grows(self):
        blocks, into = {"full": [7, 3, 9], "window": [4], "state": [2]}, {"full": [0, 1], "state": [5]}
        first, second = {"full": range(3), "state": range(2)}, {"full": range(3, 4), "window": range(3)}
        async with (
            engine(HYBRID, stages=[first, second], computed=True, **self.options(self.owner)) as owners,
            engine(HYBRID, **self.options(self.reader, verify=True)) as (decode,),
        ):
            leases = await offer_all(owners, {"full": [7, 3]}, growing=True)
            loading = asyncio.create_task(decode.load(manifests_of(leases), into, skip={"full": 1}))
            await until(lambda: any(decode.bytes_read.values()) or loading.done())
            leases[0].extend({"full": [9], "state": [2]})
            leases[1].extend({"full": [9], "window": [4]})
            leases[1].attach(b"first token")
            for lease in leases:
                lease.seal()
            done = await loading
            assert [await lease.wait() for lease in leases] == ["released"] * 2
        assert (done.transport, done.attachment) == (self.transport, b"first token")
        assert done.nbytes == decode.bytes_read[self.transport]
        assert has_loaded(decode, blocks, into, {"full": 1})


class StagedConformance(Conformance):
    """The same, with both pools behind staging."""

    def options(self, end, **more):
        return super().options(end, force_staging=True, staging_mib=8, **more)
