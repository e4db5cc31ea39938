"""What every transport must do. Subclass `Conformance`, and name the transport."""

import asyncio
import contextlib
import dataclasses
from typing import ClassVar

import numpy as np
import pytest
import torch
from msgspec import msgpack

from pdmesh import KVLayout, KVPool, ProtocolError, TransferError
from pdmesh.address import Address
from pdmesh.config.schema import TransferConfig
from pdmesh.data.memory import join_regions
from pdmesh.data.plan import Pages
from pdmesh.data.pool import memory_of
from pdmesh.data.transport import Read, TransportContext
from tests.pools import LAYOUT, contents, filled, open_descriptors, rearranged, same, untouched
from tests.waiting import until

LEASE = "0" * 32
LARGE = KVLayout(layers=2, kv_heads=4, head_dim=128, dtype="float16")  # 64 KiB a block


class Ends:
    """An owner's transport and a reader's, with one lease of `blocks`. Each has a pool, or a list of them."""

    def __init__(self, source, destination, blocks):
        self.source, self.destination, self.blocks = source, destination, np.array(blocks)
        self.stack = contextlib.AsyncExitStack()

    def context(self, pools, config):
        memories = [memory_of(pool) for pool in (pools if isinstance(pools, list) else [pools])]
        regions = join_regions(region for memory in memories for region in memory.regions)
        return TransportContext(
            [memory.geometry for memory in memories],
            regions,
            Address("127.0.0.1", 0),
            TransferConfig(**config),
            self.leased,
            device=memories[0].device,
        )

    def leased(self, lease, group, layers, positions):
        """Each group's blocks are one higher than the last one's."""
        return self.blocks[positions.start : positions.stop] + group

    async def connect(self, stack=None):
        stack = stack or self.stack

        async def handshake(request):
            reply, disconnect = self.owner.accept(
                msgpack.decode(msgpack.encode(request), type=self.owner.request_type)
            )
            stack.callback(disconnect)
            return msgpack.decode(msgpack.encode(reply), type=self.owner.reply_type)

        link = await self.reader.connect("127.0.0.1", handshake)
        stack.push_async_callback(link.close)
        return link

    def read(self, into, start=0, layers=None, heads=None, into_heads=None):
        layers = layers or range(self.source.layout.layers)
        heads = heads or self.source.layout.heads
        positions = range(start, start + len(into))
        pages = Pages(memory_of(self.destination).geometry, layers, np.array(into), into_heads or heads)
        return Read(LEASE, layers, positions, self.leased(LEASE, 0, layers, positions), heads, pages)

    def read_group(self, group, pool, into, first_layer=0):
        """A read that fills every layer of `pool`, from the owner's `first_layer` on."""
        ours, heads, positions = range(pool.layout.layers), pool.layout.heads, range(len(into))
        theirs = range(first_layer, first_layer + len(ours))
        pages = Pages(memory_of(pool).geometry, ours, np.array(into), heads)
        return Read(
            LEASE, theirs, positions, self.leased(LEASE, group, theirs, positions), heads, pages, group
        )


class Conformance:
    transport: ClassVar[type]
    owner_config: ClassVar[dict] = {}
    reader_config: ClassVar[dict] = {}

    @contextlib.asynccontextmanager
    async def ends(self, source, destination, blocks):
        ends = Ends(source, destination, blocks)
        async with ends.stack:
            ends.owner = await self.transport.open(ends.context(source, self.owner_config))
            ends.stack.push_async_callback(ends.owner.close)
            ends.reader = await self.transport.open(ends.context(destination, self.reader_config))
            ends.stack.push_async_callback(ends.reader.close)
            yield ends

    async def test_scattered_blocks_arrive_and_no_others_change(self):
        blocks, into = [7, 3, 4, 5, 31, 0], [0, 9, 10, 2, 3, 15]
        async with self.ends(filled(), KVPool(LAYOUT, 16), blocks) as ends:
            await (await ends.connect()).read(ends.read(into))
        assert same(ends.source, blocks, ends.destination, into)
        assert untouched(ends.destination, apart_from=into)

    async def test_a_read_takes_only_its_layers_positions_and_heads(self):
        async with self.ends(filled(), KVPool(LAYOUT, 16), [7, 3, 9]) as ends:
            read = ends.read([5], start=1, layers=range(1, 2), heads=range(2, 4), into_heads=range(1, 3))
            await (await ends.connect()).read(read)
        expected = torch.zeros_like(contents(ends.destination))
        expected[1, 5, 1:3] = contents(ends.source)[1, 3, 2:4]
        assert torch.equal(contents(ends.destination), expected)

    @pytest.mark.parametrize(
        ("theirs", "ours"),
        [
            ("kv block token head dim", "kv block token head dim"),
            ("kv block token head dim", "block head kv token dim"),
            ("block head kv token dim", "head block token kv dim"),
        ],
    )
    async def test_pools_may_have_any_strides(self, theirs, ours):
        source, destination = (
            rearranged(filled(), theirs.split()),
            rearranged(KVPool(LAYOUT, 8), ours.split()),
        )
        async with self.ends(source, destination, [9, 2, 3]) as ends:
            await (await ends.connect()).read(ends.read([4, 5, 1]))
        assert same(source, [9, 2, 3], destination, [4, 5, 1])
        assert untouched(destination, apart_from=[4, 5, 1])

    async def test_one_link_carries_groups_of_unlike_pages_and_strides(self):
        state = KVLayout(layers=1, kv_heads=1, head_dim=1, block_size=1, dtype="uint8", page_bytes=1001)
        by_token = rearranged(filled(seed=1), ["kv", "block", "token", "head", "dim"])
        theirs = [filled(LARGE, 8), by_token, filled(state, 8, seed=2)]
        ours = [KVPool(pool.layout, 4) for pool in theirs]
        async with self.ends(theirs, ours[::-1], [5, 2]) as ends:
            link = await ends.connect()
            await asyncio.gather(*(link.read(ends.read_group(*each, [3, 0])) for each in enumerate(ours)))
        for group, (source, destination) in enumerate(zip(theirs, ours, strict=True)):
            assert same(source, [5 + group, 2 + group], destination, [3, 0])
            assert untouched(destination, apart_from=[3, 0])

    async def test_groups_may_be_views_of_the_same_memory(self):
        def views(whole):
            flat = dataclasses.replace(LAYOUT, layers=1, kv_heads=1, page_bytes=200, page_format="state")
            return [whole, KVPool.wrap(flat, [whole.layer(1).view(whole.blocks, 1, -1)[..., :100]])]

        theirs, ours = views(filled()), views(KVPool(LAYOUT, 8))
        async with self.ends(theirs, ours, [4]) as ends:
            assert len(ends.context(theirs, {}).regions) == 1
            link = await ends.connect()
            await link.read(ends.read_group(0, ours[0], [2]))
            await link.read(ends.read_group(1, ours[1], [7]))
        assert same(theirs[0], [4], ours[0], [2])
        assert same(theirs[1], [5], ours[1], [7])
        assert contents(ours[0]).count_nonzero() == LAYOUT.block_bytes + 200

    async def test_a_stage_reads_some_of_the_owners_layers_into_its_own(self):
        stage = KVPool(dataclasses.replace(LAYOUT, layers=2, first_layer=1, total_layers=3), 4)
        async with self.ends(filled(), stage, [6, 1]) as ends:
            await (await ends.connect()).read(ends.read_group(0, stage, [0, 3], first_layer=1))
        assert torch.equal(contents(stage, [0, 3]), contents(ends.source, [6, 1])[1:])

    @pytest.mark.parametrize("groups", [1, 2])
    async def test_a_read_of_no_such_group_is_refused(self, groups):
        async with self.ends([filled()] * groups, KVPool(LAYOUT, 8), [1]) as ends:
            with pytest.raises(ProtocolError, match="no such group"):
                await (await ends.connect()).read(ends.read_group(groups, ends.destination, [0]))
        assert untouched(ends.destination)

    async def test_a_read_may_have_more_pieces_than_one_system_call_takes(self):
        layout = KVLayout(layers=1, kv_heads=1, head_dim=8, block_size=2, dtype="uint8")
        blocks, into = np.random.default_rng(0).permutation(5000), np.random.default_rng(1).permutation(5000)
        async with self.ends(filled(layout, 5000), KVPool(layout, 5000), blocks) as ends:
            await (await ends.connect()).read(ends.read(into))
        assert same(ends.source, blocks, ends.destination, into)

    async def test_one_link_carries_many_reads_at_once(self):
        async with self.ends(filled(LARGE, 96), KVPool(LARGE, 96), range(95, -1, -1)) as ends:
            link = await ends.connect()
            await asyncio.gather(*(link.read(ends.read(range(at, at + 8), at)) for at in range(0, 96, 8)))
        assert same(ends.source, ends.blocks, ends.destination, range(96))

    @pytest.mark.parametrize("abort", [False, True])
    async def test_nothing_is_written_once_a_cancelled_read_has_ended(self, abort):
        async with self.ends(filled(LARGE, 128), KVPool(LARGE, 128), range(128)) as ends:
            link = await ends.connect()
            reading = asyncio.create_task(link.read(ends.read(range(128))))
            await asyncio.sleep(0)
            reading.cancel()
            if abort:
                link.abort()
            await asyncio.wait([reading])
            for layer in range(LARGE.layers):
                ends.destination.layer(layer).zero_()
            assert link.broken == abort
        assert untouched(ends.destination)

    async def test_an_aborted_link_stays_broken_and_a_new_one_works(self):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1, 2]) as ends:
            link = await ends.connect()
            link.abort()
            with pytest.raises(TransferError):
                await link.read(ends.read([3, 4]))
            await link.close()
            assert untouched(ends.destination)
            await (await ends.connect()).read(ends.read([3, 4]))
        assert same(ends.source, [1, 2], ends.destination, [3, 4])

    async def test_links_leave_no_descriptor_behind(self):
        async with self.ends(filled(), KVPool(LAYOUT, 8), [1]) as ends:
            await ends.connect()
            before = open_descriptors()
            for _ in range(10):
                async with contextlib.AsyncExitStack() as stack:
                    await (await ends.connect(stack)).read(ends.read([0]))
            await until(lambda: open_descriptors() <= before + 5)
