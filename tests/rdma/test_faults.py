"""Faults through the public API, each with reads on the wire."""

import asyncio
import contextlib
import multiprocessing
import time

import pytest

from pdmesh import Connector, KVPool, LeaseLost, Manifest, Timeout, TransferError, Unavailable
from tests.connector.conformance import connected
from tests.pools import filled, refill, same, untouched
from tests.rdma.fabric import CUT, OWNER, READER, SLOW, WIDE, arrived, in_flight
from tests.waiting import until

pytestmark = pytest.mark.rdma

BLOCKS = range(192)  # 12 MiB, which is two slices


def pair(transport="rdma", **owner):
    return connected(filled(WIDE, len(BLOCKS)), owner=OWNER | owner, reader=READER | {"transport": transport})


async def a_small_load_goes_over_rdma(prefill, decode):
    done = await decode.load((await prefill.offer([5])).manifest, [0])
    return done.transport == "rdma" and same(prefill.pool, [5], decode.pool, [0])


async def test_no_byte_lands_after_a_cancelled_load_and_the_next_load_reconnects(wire):
    async with pair() as (prefill, decode):
        lease = await prefill.offer(BLOCKS)
        wire.shape(SLOW)
        loading = await in_flight(decode.load(lease.manifest, BLOCKS), decode.pool)
        loading.cancel()
        with pytest.raises(asyncio.CancelledError):
            await loading
        assert arrived(decode.pool) < 128  # so some of what was posted had yet to come
        decode.pool.layer(0).zero_()
        await wire.emptied()
        assert untouched(decode.pool)
        assert await lease.wait() == "released"
        assert await a_small_load_goes_over_rdma(prefill, decode)


async def test_a_small_load_overtakes_a_large_one(wire, monkeypatch):
    """The slowed wire is one queue, in which what is posted must wait less than a queue pair's time-out."""
    monkeypatch.setattr("pdmesh.data.rdma.path.MIN_POSTED_BYTES", 1 << 20)
    monkeypatch.setattr("pdmesh.data.rdma.path.POSTED_SECONDS", 0)
    blocks = range(1, 512)
    async with connected(filled(WIDE, 512), owner=OWNER, reader=READER) as (prefill, decode):
        wire.shape("rate 80mbit")
        large = await in_flight(decode.load((await prefill.offer(blocks)).manifest, blocks), decode.pool)
        assert await a_small_load_goes_over_rdma(prefill, decode)
        assert arrived(decode.pool) < 384
        await large
    assert same(prefill.pool, blocks, decode.pool, blocks)


async def test_a_lease_that_lapses_under_a_read_fails_the_load(wire):
    async with pair(lease_seconds=1) as (prefill, decode):
        with contextlib.suppress(LeaseLost):  # this only makes the link, which may take the guest a second
            await a_small_load_goes_over_rdma(prefill, decode)
        decode.pool.layer(0).zero_()
        wire.shape(SLOW)
        lease = await prefill.offer(BLOCKS)
        loading = await in_flight(decode.load(lease.manifest, BLOCKS), decode.pool)
        time.sleep(1.2)  # noqa: ASYNC251  Both ends stall, as in a long pause, while their NICs read on.
        assert await lease.wait() == "expired"
        assert arrived(decode.pool) < len(BLOCKS)
        refill(prefill.pool, seed=1)
        with pytest.raises(LeaseLost):
            await loading


async def test_a_load_finishes_over_tcp_when_rdma_fails_under_it(wire):
    async with pair("auto") as (prefill, decode):
        wire.shape(SLOW)
        loading = await in_flight(decode.load((await prefill.offer(BLOCKS)).manifest, BLOCKS), decode.pool)
        wire.shape(CUT)
        assert (await loading).transport == "tcp"
        assert same(prefill.pool, BLOCKS, decode.pool, BLOCKS)
        wire.mend()
        assert await a_small_load_goes_over_rdma(prefill, decode)


async def test_rdma_by_name_never_falls_back_and_reconnects_once_it_can(wire):
    async with pair() as (prefill, decode):
        wire.shape(SLOW)
        loading = await in_flight(decode.load((await prefill.offer(BLOCKS)).manifest, BLOCKS), decode.pool)
        wire.shape(CUT)
        with pytest.raises(Unavailable, match=r"trial read from 192\.0\.2\.2 through rxe0:1"):
            await loading
        assert decode.bytes_read["tcp"] == decode.bytes_read["shm"] == 0
        wire.mend()
        await until(lambda: not decode._core.owners.down())
        assert await a_small_load_goes_over_rdma(prefill, decode)


async def test_auto_passes_over_rdma_that_fails_its_proof_says_why_and_returns_to_it(wire):
    async with pair("auto") as (prefill, decode):
        wire.shape(CUT)
        assert (await decode.load((await prefill.offer([5])).manifest, [0])).transport == "shm"
        assert decode._core.stats().links[prefill.address][1].startswith("no rdma: a trial read")
        wire.mend()
        await until(lambda: a_small_load_goes_over_rdma(prefill, decode))
        assert decode._core.stats().links[prefill.address][:3] == ("rdma", "", False)


def own(tickets):
    async def serve():
        async with Connector(filled(WIDE, len(BLOCKS)), transport="rdma", **OWNER) as prefill:
            lease = await prefill.offer(BLOCKS)
            tickets.send_bytes(lease.manifest.to_bytes())
            await lease.wait()
            await asyncio.Event().wait()

    asyncio.run(serve())


@pytest.fixture
def other_process():
    """An owner and its ticket. It is forked, as importing torch takes the guest most of a minute."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=own, args=(theirs,))
    process.start()
    with ours:
        theirs.close()
        yield process, Manifest.from_bytes(ours.recv_bytes())
    process.kill()
    process.join()


async def test_a_load_from_another_process_is_whole(other_process):
    async with Connector(KVPool(WIDE, len(BLOCKS)), **READER) as decode:
        assert (await decode.load(other_process[1], BLOCKS)).transport == "rdma"
    assert same(filled(WIDE, len(BLOCKS)), BLOCKS, decode.pool, BLOCKS)


async def test_a_peer_killed_under_a_read_fails_the_load_by_name(other_process, wire):
    process, ticket = other_process
    async with Connector(KVPool(WIDE, len(BLOCKS)), transport="rdma", silence_seconds=3, **READER) as decode:
        wire.shape(SLOW)
        loading = await in_flight(decode.load(ticket, BLOCKS), decode.pool)
        process.kill()
        with pytest.raises((Unavailable, Timeout, TransferError), match=ticket.address):
            await loading
        decode.pool.layer(0).zero_()
        await wire.emptied()
        assert untouched(decode.pool)
