"""Loads and leases that involve several tensor-parallel ranks."""

import asyncio
import contextlib
import dataclasses

import pytest

from pdmesh import Connector, KVPool, LeaseLost, Manifest, Timeout
from tests.connector.conformance import connected
from tests.pools import LAYOUT, contents, filled
from tests.waiting import until


@contextlib.asynccontextmanager
async def ranks(size, **options):
    async with contextlib.AsyncExitStack() as stack:
        layouts = [dataclasses.replace(LAYOUT, tp_size=size, tp_rank=rank) for rank in range(size)]
        yield [await stack.enter_async_context(Connector(filled(layout), **options)) for layout in layouts]


def keyed_manifests(owners):
    return [Manifest(address=owner.address, key="request") for owner in owners]


async def test_a_rank_that_fails_does_not_leave_the_caller_marked_as_cancelled():
    async with ranks(2) as owners, Connector(KVPool(LAYOUT, 4)) as decode:
        leases = [await owner.offer([7], ready=False) for owner in owners]
        leases[1].cancel()
        with pytest.raises(LeaseLost):
            await decode.load([lease.manifest for lease in leases], [0])
        assert asyncio.current_task().cancelling() == 0
        assert await leases[0].wait() == "released"


@pytest.mark.parametrize("early", [0, 1])
async def test_an_early_ranks_lease_is_renewed_while_a_late_offer_is_awaited(early):
    async with ranks(2, lease_seconds=1) as owners, Connector(KVPool(LAYOUT, 4)) as decode:
        loading = asyncio.create_task(decode.load(keyed_manifests(owners), [0]))
        await owners[early].offer([7], key="request")
        assert await (await owners[early].offer([3])).wait() == "expired"  # so a lease's time has passed
        await owners[1 - early].offer([7], key="request")
        await loading


async def test_a_time_out_names_the_rank_whose_offer_never_came():
    async with ranks(2) as owners, Connector(KVPool(LAYOUT, 4)) as decode:
        await decode.release([(await owner.offer([3])).manifest for owner in owners])  # connects
        await owners[0].offer([7], key="request")
        with pytest.raises(Timeout) as caught:
            await decode.load(keyed_manifests(owners), [0], timeout=0.5)
    assert (caught.value.peer, caught.value.stage) == (owners[1].address, "find")


async def test_offer_timeout_bounds_the_wait_for_an_offer_and_declines_the_key():
    async with connected() as (prefill, decode):
        with pytest.raises(LeaseLost, match="nothing is on offer") as caught:
            await decode.load(Manifest(address=prefill.address, key="private"), [0], offer_timeout=0.01)
        assert await (await prefill.offer([7], key="private")).wait() == "released"
    assert "private" not in str(caught.value)


@pytest.mark.parametrize(
    "options", [{}, {"force_staging": True, "staging_mib": 12 * LAYOUT.block_bytes / 2**20}]
)
async def test_a_lease_for_every_rank_ends_with_the_last_of_them(options):
    async with Connector(filled(), **options) as prefill, ranks(2) as readers:
        lease = await prefill.offer(range(32), readers=None)
        first = asyncio.create_task(readers[0].load(lease.manifest, range(32)))
        await until(lambda: first.done() or (options and any(readers[0].bytes_read.values())))
        await readers[1].release((await prefill.offer([], ready=False)).manifest)
        assert lease.outcome is None
        await asyncio.gather(first, readers[1].load(lease.manifest, range(32)))
        await lease.wait()
        assert prefill._core.stats().leases_ended == {"released": 2, "expired": 0, "cancelled": 0}
    assert contents(readers[1].pool).equal(contents(prefill.pool)[:, :, 2:])


async def test_every_rank_may_decline_before_the_offer():
    async with Connector(filled()) as prefill, ranks(2) as readers:
        await readers[0].release(keyed_manifests([prefill]))
        lease = await prefill.offer([7], readers=None, key="request")
        assert lease.outcome is None
        await readers[1].release(keyed_manifests([prefill]))
        assert await lease.wait() == "released"
