"""How often a large load returns to Python, where each return may wait 5 ms for the GIL."""

import asyncio
import math
import threading
from collections import Counter

import numpy as np
import pytest

from pdmesh import Connector, KVLayout, KVPool
from pdmesh.connector.reader import slice_pump
from pdmesh.connector.reader.health import RateMeter
from pdmesh.data import iovec
from pdmesh.data.memory import Memory
from pdmesh.data.transport import SLICE_BYTES
from tests.connector.conformance import connected
from tests.pools import filled, same
from tests.waiting import until

LAYOUT = KVLayout(layers=32, kv_heads=2, head_dim=128, dtype="float16")  # pages of 16 KiB
BLOCKS = 256  # so 128 MiB, in 8,192 pieces
CALLS = {
    iovec: ("_vmsplice", "_sendmsg", "_sendmmsg", "_recvmsg", "_recvmmsg", "_process_vm_readv"),
    Memory: ("gather", "scatter"),
    slice_pump.SlicePump: ("_read",),
}


@pytest.fixture(scope="module")
def source():
    return filled(LAYOUT, 2 * BLOCKS)


async def calls_of_a_load(monkeypatch, source, rate, **options):
    """On a link of that rate, from a sender that has found splicing slow."""
    monkeypatch.setattr(RateMeter, "estimate", lambda _: rate)
    monkeypatch.setattr(iovec, "MAX_SPLICE_LAG", 0)
    monkeypatch.setattr(iovec, "COPY_SECONDS", math.inf)
    calls = Counter()

    def count(owner, name, call):
        monkeypatch.setattr(owner, name, lambda *arguments: calls.update([name]) or call(*arguments))

    blocks, into = 2 * np.random.default_rng(0).permutation(BLOCKS), np.arange(BLOCKS)[::-1].copy()
    options["silence_seconds"] = 600  # a receive that times out is one more call
    async with connected(source, KVPool(LAYOUT, BLOCKS), options, options) as (prefill, decode):
        await decode.load((await prefill.offer([0])).manifest, [0])
        for owner, names in CALLS.items():
            for name in names:
                count(owner, name, getattr(owner, name))
        lease = await prefill.offer(blocks)
        prefill.flush()  # so that all is ready at once, staged or not
        await decode.load(lease.manifest, into)
    assert same(source, blocks[::8], decode.pool, into[::8])
    return calls


async def test_over_tcp_each_end_makes_one_call_for_each_of_four_slices(monkeypatch, source):
    calls = await calls_of_a_load(monkeypatch, source, 1e9, transport="tcp")
    assert calls.pop("_vmsplice", 0) <= 2  # the first try of each connection
    assert calls == {"_read": 4, "_sendmmsg": 4, "_recvmmsg": 4}


async def test_over_shm_a_call_takes_as_many_pieces_as_the_kernel_allows(monkeypatch, source):
    calls = await calls_of_a_load(monkeypatch, source, 1e9, transport="shm")
    assert calls["_read"] == 4
    assert calls["_process_vm_readv"] <= 8 + 1  # and one for the confirmation


async def test_staging_makes_a_few_copies_at_each_end(monkeypatch, source):
    calls = await calls_of_a_load(monkeypatch, source, 1e9, transport="tcp", force_staging=True)
    assert (calls["gather"], calls["_recvmsg"], calls["scatter"]) == (4, 8, 8)


@pytest.mark.parametrize("streams", [2, 16])
async def test_incoming_slices_take_at_most_an_eighth_of_staging(streams):
    async with Connector(KVPool(LAYOUT, 4), force_staging=True, staging_mib=64, streams=streams) as decode:
        assert decode._core.transports.receive_staging.region.length <= 8 << 20


async def test_a_slow_link_keeps_short_slices(monkeypatch, source):
    calls = await calls_of_a_load(monkeypatch, source, 1e7, transport="tcp")
    assert calls["_read"] == BLOCKS * LAYOUT.block_bytes // SLICE_BYTES


@pytest.mark.parametrize("staged", [False, True])
async def test_a_load_of_a_few_mib_passes_large_slices(monkeypatch, source, staged):
    gate, held, receive = threading.Event(), [], iovec.receive

    def held_if_large(sock, runs):
        if runs[:, 1].sum() > SLICE_BYTES:
            held.append(sock)
            assert gate.wait(60)
        receive(sock, runs)

    monkeypatch.setattr(iovec, "receive", held_if_large)
    monkeypatch.setattr(RateMeter, "estimate", lambda _: 1e9)
    reader = {"transport": "tcp", "force_staging": staged}
    async with connected(source, KVPool(LAYOUT, 136), reader=reader) as (prefill, decode):
        large = asyncio.create_task(decode.load((await prefill.offer(range(128))).manifest, range(128)))
        await until(lambda: len(held) == 2, seconds=20)
        await decode.load((await prefill.offer(range(128, 136))).manifest, range(128, 136), timeout=20)
        gate.set()
        await large
    assert same(source, range(120, 136), decode.pool, range(120, 136))
