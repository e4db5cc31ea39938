import asyncio
import contextlib
import threading
from types import SimpleNamespace

import pytest

from pdmesh import ConfigError, Connector, KVLayout, KVPool, LeaseLost, TransferError
from pdmesh.connector.reader.slices import SliceSchedule
from pdmesh.data.memory import Memory
from pdmesh.data.staging.receive import SLOTS
from pdmesh.data.tcp.link import TcpLink
from tests.connector.conformance import connected
from tests.pools import LAYOUT, filled, refill, same, untouched
from tests.waiting import until

STAGED = {"force_staging": True}
TIGHT = {**STAGED, "staging_mib": 12 * LAYOUT.block_bytes / 2**20}  # 6 blocks out, after 16 pages in


class Gate:
    """Holds the copy engine inside one of Memory's copies."""

    def __init__(self, monkeypatch, copy):
        self.reached, self.opened = threading.Event(), threading.Event()
        original = getattr(Memory, copy)

        def gated(*arguments):
            self.reached.set()
            assert self.opened.wait(30)
            original(*arguments)

        monkeypatch.setattr(Memory, copy, gated)


def broken(*arguments):
    raise RuntimeError("an illegal memory access")


async def round_trip(prefill, decode):
    """Long enough for anything that could happen at either end to happen."""
    for _ in range(5):
        await decode.release((await prefill.offer([], ready=False)).manifest)


@pytest.mark.parametrize(
    ("mode", "waits_in"), [("sync", "mark_ready"), ("non_blocking", "flush"), ("async", None)]
)
async def test_each_mode_waits_where_it_says_and_gives_the_same_bytes(monkeypatch, mode, waits_in):
    gate, calls = Gate(monkeypatch, "gather"), []
    async with connected(owner={**STAGED, "staging": mode}) as (prefill, decode):
        leases = [await prefill.offer([block, block + 8], ready=False) for block in range(8)]

        def model_step():
            calls.append("mark_ready")
            for lease in leases:
                lease.mark_ready()
            calls.append("flush")
            prefill.flush()
            calls.append(None)

        step = asyncio.create_task(asyncio.to_thread(model_step))
        await until(lambda: gate.reached.is_set() and waits_in in calls)
        await round_trip(prefill, decode)
        assert calls[-1] == waits_in
        gate.opened.set()
        await step
        for block, lease in enumerate(leases):
            await decode.load(lease.manifest, [block, block + 8])
    assert same(prefill.pool, range(16), decode.pool, range(16))


async def test_a_sync_offer_of_a_whole_small_pool_returns_with_all_of_it_staged():
    async with connected(owner={**STAGED, "staging": "sync"}) as (prefill, decode):
        lease = await prefill.offer(range(32))
        refill(prefill.pool, seed=1)
        await decode.load(lease.manifest, range(32))
    assert same(filled(), range(32), decode.pool, range(32))


async def test_a_layer_is_announced_and_its_blocks_are_freed_only_after_the_copy(monkeypatch):
    gate = Gate(monkeypatch, "gather")
    async with connected(owner=STAGED) as (prefill, decode):
        read, revoked = await prefill.offer([7, 3]), await prefill.offer([9])
        loading = asyncio.create_task(decode.load(read.manifest, [0, 1]))
        await until(gate.reached.is_set)
        revoked.cancel()
        await round_trip(prefill, decode)
        assert not any(decode.bytes_read.values())
        assert revoked.outcome is None
        gate.opened.set()
        await loading
        assert await revoked.wait() == "cancelled"
    assert same(prefill.pool, [7, 3], decode.pool, [0, 1])


async def test_a_cancelled_load_ends_only_after_its_copy_to_the_pool(monkeypatch):
    gate = Gate(monkeypatch, "scatter")
    async with connected(reader=STAGED) as (prefill, decode):
        loading = asyncio.create_task(decode.load((await prefill.offer([7])).manifest, [0]))
        await until(gate.reached.is_set)
        loading.cancel()
        await round_trip(prefill, decode)
        assert not loading.done()
        gate.opened.set()
        await asyncio.wait([loading])
        assert loading.cancelled()
        await decode.load((await prefill.offer([3])).manifest, [0])
    assert same(prefill.pool, [3], decode.pool, [0])


@pytest.mark.parametrize(
    ("copy", "complaint"), [("gather", "copy to the staging"), ("scatter", "copy from the")]
)
async def test_a_failed_copy_fails_the_load_and_the_next_one_works(monkeypatch, copy, complaint):
    async with connected(owner=STAGED, reader=STAGED) as (prefill, decode):
        lease = await prefill.offer([7], ready=False)
        loading = asyncio.create_task(decode.load(lease.manifest, [0]))
        lease.mark_ready(layers=1)
        await until(lambda: not untouched(decode.pool))
        with monkeypatch.context() as patch:
            patch.setattr(Memory, copy, broken)
            lease.mark_ready()
            with pytest.raises(LeaseLost if copy == "gather" else TransferError, match=complaint):
                await loading
        await decode.load((await prefill.offer([3])).manifest, [0])
    assert same(prefill.pool, [3], decode.pool, [0])


@pytest.mark.parametrize("transport", ["tcp", "auto"])
@pytest.mark.parametrize(("skip", "count"), [(0, 32), (11, 17)])
async def test_a_lease_larger_than_the_staging_pool_streams_through_it(transport, skip, count):
    blocks = [(block * 13) % 32 for block in range(32)]
    async with connected(owner=TIGHT, reader={**TIGHT, "transport": transport}) as (prefill, decode):
        await decode.load((await prefill.offer(blocks)).manifest, range(count), skip=skip)
    assert same(prefill.pool, blocks[skip : skip + count], decode.pool, range(count))


async def test_the_readers_of_a_lease_that_does_not_fit_need_not_come_together():
    async with connected(owner=TIGHT) as (prefill, early), Connector(KVPool(LAYOUT, 32)) as late:
        lease = await prefill.offer(range(32), readers=2)
        for decode in (early, late):
            await decode.load(lease.manifest, range(32), timeout=20)
            assert same(prefill.pool, range(32), decode.pool, range(32))


async def test_a_load_that_comes_after_its_blocks_have_left_staging_has_them_copied_again():
    async with connected(owner=TIGHT) as (prefill, decode):
        lease = await prefill.offer(range(16), ready=False)
        lease.mark_ready(blocks=12)
        first = asyncio.create_task(decode.load(lease.manifest, range(16)))
        await until(lambda: sum(decode.bytes_read.values()) == 12 * LAYOUT.block_bytes)
        await decode.load(lease.manifest, range(16, 28), timeout=20)
        with pytest.raises(LeaseLost):
            await first
    assert same(prefill.pool, range(12), decode.pool, range(16, 28))


@pytest.mark.parametrize("transport", ["tcp", "auto"])
async def test_each_of_ten_large_offers_takes_as_few_slices_as_the_first(monkeypatch, transport):
    slices, arrived = [], SliceSchedule.arrived
    monkeypatch.setattr(SliceSchedule, "arrived", lambda *both: (slices.append(both), arrived(*both)))
    owner = {**STAGED, "staging_mib": 592 * LAYOUT.block_bytes / 2**20}  # 448 blocks out
    async with connected(filled(blocks=512), None, owner, {"transport": transport}) as (prefill, decode):
        offered = [range(start, start + 256) for start in range(0, 250, 25)]
        for lease in [await prefill.offer(blocks) for blocks in offered]:
            slices.clear()
            await decode.load(lease.manifest, range(256))
            assert len(slices) == 1
            assert same(prefill.pool, lease.manifest.blocks, decode.pool, range(256))


@pytest.mark.parametrize("length", [4, 6, 16])
async def test_a_lease_that_waits_for_its_second_reader_stops_no_other(length):
    async with connected(owner=TIGHT) as (prefill, decode):
        shared, other = await prefill.offer(range(length), readers=2), await prefill.offer(range(16, 32))
        await asyncio.gather(
            decode.load(shared.manifest, range(length), timeout=20),
            decode.load(other.manifest, range(16, 32), timeout=20),
        )
        shared.cancel()
    assert same(prefill.pool, range(16, 32), decode.pool, range(16, 32))


@pytest.fixture
def stall(monkeypatch):
    """Holds each TCP read of a lease in `leases`, and lists it in `reads`, until `over` is set."""
    stall, read = SimpleNamespace(leases=set(), reads=[], over=threading.Event()), TcpLink._read

    def held(link, taken, *more):
        if taken.lease in stall.leases:
            stall.reads.append(taken)
            assert stall.over.wait(30)
        read(link, taken, *more)

    monkeypatch.setattr(TcpLink, "_read", held)
    return stall


async def test_a_stalled_readers_many_loads_stop_no_other_reader_and_then_get_the_right_bytes(stall):
    async with (
        connected(filled(blocks=64), KVPool(LAYOUT, 640), STAGED, {"transport": "tcp"}) as (prefill, stalled),
        Connector(KVPool(LAYOUT, 64)) as decode,
    ):
        leases = [await prefill.offer(range(start, start + 32)) for start in range(20)]
        stall.leases = {lease.manifest.lease for lease in leases}
        intos = [range(32 * number, 32 * number + 32) for number in range(20)]
        loads = asyncio.gather(*map(stalled.load, [lease.manifest for lease in leases], intos))
        await until(lambda: stall.reads)
        await round_trip(prefill, decode)
        await decode.load((await prefill.offer(range(63, -1, -1))).manifest, range(64), timeout=20)
        stall.over.set()
        await loads
    assert same(prefill.pool, range(63, -1, -1), decode.pool, range(64))
    for lease, into in zip(leases, intos, strict=True):
        assert same(prefill.pool, lease.manifest.blocks, stalled.pool, into)


async def test_a_staged_link_keeps_sixteen_streams_busy(stall):
    layout = KVLayout(layers=1, kv_heads=4, head_dim=128, block_size=16, dtype="float16")
    reader = {**STAGED, "transport": "tcp", "streams": 16, "staging_mib": 16}  # a slot holds one page
    async with connected(filled(layout), KVPool(layout, 32), {}, reader) as (prefill, decode):
        lease = await prefill.offer(range(32))
        stall.leases = {lease.manifest.lease}
        load = asyncio.ensure_future(decode.load(lease.manifest, range(32)))
        try:
            await until(lambda: len(stall.reads) == 16, seconds=20)
        finally:
            stall.over.set()
        await load
    assert same(prefill.pool, range(32), decode.pool, range(32))


async def test_more_stalled_links_than_slots_stop_no_other_load(stall):
    async with contextlib.AsyncExitStack() as stack:
        decode = await stack.enter_async_context(Connector(KVPool(LAYOUT, 64), transport="tcp", **TIGHT))
        healthy, *owners = [
            await stack.enter_async_context(Connector(filled(seed=n))) for n in range(SLOTS + 2)
        ]
        stack.callback(stall.over.set)
        manifests = [(await owner.offer([7, 3])).manifest for owner in owners]
        stall.leases = {manifest.lease for manifest in manifests}
        intos = [[2 * number, 2 * number + 1] for number in range(len(owners))]
        loads = asyncio.gather(*map(decode.load, manifests, intos))
        await until(lambda: {read.lease for read in stall.reads} == stall.leases, seconds=20)
        await decode.load((await healthy.offer(range(16))).manifest, range(48, 64), timeout=20)
        assert len(stall.reads) <= SLOTS // 2 + len(owners)  # each holds a slot's worth of memory
        stall.over.set()
        await loads
    assert same(healthy.pool, range(16), decode.pool, range(48, 64))
    for owner, into in zip(owners, intos, strict=True):
        assert same(owner.pool, [7, 3], decode.pool, into)


@pytest.mark.parametrize("order", ["at once", "last first"])
async def test_more_offers_than_the_staging_pool_holds_all_get_through(order):
    async with connected(owner=TIGHT) as (prefill, decode):
        leases = [await prefill.offer([block, block + 16]) for block in range(16)]
        loads = [decode.load(lease.manifest, lease.manifest.blocks, timeout=20) for lease in leases]
        if order == "at once":
            await asyncio.gather(*loads)
        else:
            for load in reversed(loads):
                await load
    assert same(prefill.pool, range(32), decode.pool, range(32))


async def test_a_connector_that_can_have_no_copy_thread_does_not_open(monkeypatch):
    def no_thread(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", no_thread)
        with pytest.raises(ConfigError, match="ulimit -u"):
            await Connector(filled(), **STAGED).__aenter__()
