"""The connector between pools on the lazy GPU, where only what is waited for ever runs."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pdmesh import Connector, InvalidRequest, KVPool, LeaseLost, SyncConnector, TransferError
from pdmesh.data.device import record_event
from pdmesh.data.staging.copier import FENCE_THREADS
from tests.connector.conformance import connected
from tests.connector.test_staging import broken, round_trip
from tests.pools import LAYOUT, UNEVEN, filled, same, untouched

STAGED = {"transport": "tcp", "staging_mib": 1}
TIGHT = {"transport": "tcp", "staging_mib": 12 * LAYOUT.block_bytes / 2**20}


@pytest.fixture
def pair(gpu):
    with (
        SyncConnector(KVPool(LAYOUT, 32, gpu.device), **STAGED) as prefill,
        SyncConnector(KVPool(LAYOUT, 32, gpu.device), **STAGED) as decode,
    ):
        yield prefill, decode


def compute(pool, truth, layers=None):
    """Queue the kernels that write `truth`."""
    for layer in layers or range(pool.layout.layers):
        pool.layer(layer).copy_(truth.layer(layer))


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (LAYOUT, STAGED | {"staging": "sync"}),
        (LAYOUT, STAGED | {"staging": "non_blocking"}),
        (LAYOUT, STAGED | {"staging": "async", "verify": True}),
        (UNEVEN, STAGED | {"transport": "shm"}),
        (LAYOUT, TIGHT),
    ],
    ids=["sync", "non_blocking", "async", "uneven", "ring"],
)
def test_a_load_follows_the_kernels_at_both_ends_and_ends_with_its_copies(gpu, layout, options):
    truth, stale = (filled(layout, seed=seed, device=gpu.device) for seed in (0, 1))
    blocks = [(block * 13) % 32 for block in range(20)]
    with (
        SyncConnector(KVPool(layout, 32, gpu.device), **options) as prefill,
        SyncConnector(KVPool(layout, 32, gpu.device), **options) as decode,
    ):
        lease = prefill.offer(blocks, ready=False)
        with torch.cuda.stream(torch.cuda.Stream(gpu.device)):
            compute(decode.pool, stale)  # the blocks' last user
            loading = decode.load(lease.manifest, range(20))
        for layer in range(layout.layers):
            compute(prefill.pool, truth, [layer])
            lease.mark_ready(layers=layer + 1)
        prefill.flush()
        loading.result(20)
        assert same(truth, blocks, decode.pool, range(20))
        gpu.finish()
        assert same(truth, blocks, decode.pool, range(20))


@pytest.mark.parametrize("call", ["offer", "mark_ready", "seal"])
@pytest.mark.parametrize("follows", ["an event", "none"])
def test_an_owner_told_what_to_follow_forces_no_later_kernel(gpu, pair, call, follows):
    (prefill, decode), truth = pair, filled(device=gpu.device)
    compute(prefill.pool, truth)
    after = record_event(gpu.device) if follows == "an event" else gpu.finish()
    unrelated = gpu.probe()
    if call == "offer":
        lease = prefill.offer([7, 3], after=after)
    else:
        lease = prefill.offer([7, 3], ready=False, growing=call == "seal")
        getattr(lease, call)(after=after)
    decode.load_sync(lease.manifest, [0, 1], after=None)
    assert not unrelated.is_set()
    assert same(truth, [7, 3], decode.pool, [0, 1])


@pytest.mark.parametrize("call", ["load", "load_sync"])
async def test_the_asynchronous_connector_follows_events_too(gpu, call):
    truth, stale = (filled(seed=seed, device=gpu.device) for seed in (0, 1))
    pools = [KVPool(LAYOUT, 32, gpu.device) for _ in "pd"]
    async with connected(*pools, STAGED, STAGED) as (prefill, decode):
        compute(prefill.pool, truth)
        lease = await prefill.offer([7, 3], after=record_event(gpu.device))
        compute(decode.pool, stale)
        last_use, unrelated = record_event(gpu.device), gpu.probe()
        if call == "load":
            await decode.load(lease.manifest, [0, 1], after=last_use)
        else:
            await asyncio.to_thread(decode.load_sync, lease.manifest, [0, 1], after=last_use)
        assert not unrelated.is_set()
    assert same(truth, [7, 3], decode.pool, [0, 1])


def test_callers_need_not_have_chosen_the_pools_device(gpu):
    def hand_over():
        with (
            SyncConnector(KVPool(LAYOUT, 4, gpu.device), **STAGED) as prefill,
            SyncConnector(destination, **STAGED) as decode,
        ):
            decode.load_sync(prefill.offer([1]).manifest, [2])

    destination = filled(device=gpu.device)
    with ThreadPoolExecutor() as threads:
        threads.submit(hand_over).result()
    assert untouched(destination, apart_from=set(range(32)) - {2})


def test_a_new_pool_is_not_zeroed_after_a_load_that_follows_nothing(gpu):
    with (
        SyncConnector(filled(), **STAGED) as prefill,
        SyncConnector(KVPool(LAYOUT, 32, gpu.device), **STAGED) as decode,
    ):
        decode.load_sync(prefill.offer([7]).manifest, [0], after=None)
    assert same(prefill.pool, [7], decode.pool, [0])


@pytest.mark.parametrize("slow_leases", [1, FENCE_THREADS + 1])
@pytest.mark.lazy_gpu_only
async def test_a_lease_that_waits_for_its_kernels_holds_up_only_its_own_marks_and_a_flush(gpu, slow_leases):
    step_ends = threading.Event()
    owner = STAGED | {"staging": "non_blocking"}
    async with connected(filled(device=gpu.device), KVPool(LAYOUT, 32), owner) as (prefill, decode):
        earlier = record_event(gpu.device)
        gpu.launch(lambda: step_ends.wait(30))
        slow = [await prefill.offer([7], ready=False) for _ in range(slow_leases)]
        for lease in slow:
            lease.mark_ready(layers=1)
            lease.mark_ready(after=None)
        loading = asyncio.gather(*(decode.load(lease.manifest, [1 + n]) for n, lease in enumerate(slow)))
        flush = asyncio.create_task(asyncio.to_thread(prefill.flush))
        try:
            await decode.load((await prefill.offer([3], after=earlier)).manifest, [0], timeout=20)
            await round_trip(prefill, decode)
            assert untouched(decode.pool, apart_from=[0])
            assert not flush.done()
        finally:
            step_ends.set()
        await asyncio.gather(loading, flush)
    assert same(prefill.pool, [3, 7], decode.pool, [0, 1])


@pytest.mark.parametrize("fault", ["recording", "waiting"])
@pytest.mark.lazy_gpu_only
def test_a_device_that_fails_at_a_mark_revokes_the_lease(gpu, pair, monkeypatch, fault):
    prefill, decode = pair
    lease = prefill.offer([7], ready=False)
    loading = decode.load(lease.manifest, [0], after=None)
    with monkeypatch.context() as patch:
        if fault == "recording":
            patch.setattr(torch.cuda, "current_stream", broken)
        else:
            gpu.launch(broken)
        lease.mark_ready()
    assert isinstance(loading.exception(20), LeaseLost)
    assert lease.wait_sync(20) == "cancelled"


@pytest.mark.lazy_gpu_only
def test_a_device_that_fails_before_a_load_fails_it(gpu, pair):
    prefill, decode = pair
    lease = prefill.offer([7], after=None)
    gpu.launch(broken)
    with pytest.raises(TransferError, match="the device failed: an illegal memory access"):
        decode.load_sync(lease.manifest, [0])


@pytest.mark.parametrize("after", [True, "event", "a stream"])
def test_what_is_no_event_is_refused_and_leaves_no_lease_open(gpu, pair, after):
    prefill, decode = pair
    after = torch.Stream(gpu.device) if after == "a stream" else after
    lease = prefill.offer([7], growing=True, ready=False)
    for call in (
        lambda: prefill.offer([3], after=after),
        lambda: lease.mark_ready(after=after),
        lambda: lease.seal(after=after),
        lambda: lease.extend([1]) or decode.load_sync(lease.manifest, [0], after=after),
    ):
        with pytest.raises(InvalidRequest, match="after must be a torch event"):
            call()
    assert (lease.wait_sync(20), prefill.leases) == ("released", 0)


async def test_an_event_that_would_be_ignored_is_refused(gpu):
    event = record_event(gpu.device)
    async with Connector(filled(), **STAGED) as host, Connector(filled(device=gpu.device), **STAGED) as there:
        with pytest.raises(InvalidRequest, match="the pool is on cpu"):
            await host.offer([7], after=event)
        with pytest.raises(InvalidRequest, match="give `after` to mark_ready"):
            await there.offer([7], ready=False, after=event)
