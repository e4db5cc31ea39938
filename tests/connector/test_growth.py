"""Leases that grow, and attachments."""

import asyncio

import msgspec
import pytest

from pdmesh import InvalidRequest, LeaseLost, Manifest
from tests.connector.conformance import connected
from tests.connector.reader.test_faults import relayed
from tests.pools import LAYOUT, same, untouched
from tests.waiting import until


async def has_read(decode, blocks):
    await until(lambda: sum(decode.bytes_read.values()) == blocks * LAYOUT.block_bytes)


@pytest.mark.parametrize("owner", [{}, {"force_staging": True}])
async def test_chunks_are_read_while_later_ones_are_named_and_the_load_ends_with_the_seal(owner):
    async with connected(owner=owner) as (prefill, decode):
        lease = await prefill.offer([7], growing=True)
        loading = asyncio.create_task(decode.load(Manifest.from_bytes(lease.manifest.to_bytes()), [0, 1, 2]))
        await has_read(decode, 1)
        lease.extend([3, 9])
        lease.mark_ready(blocks=2)
        await has_read(decode, 2)
        await asyncio.to_thread(lease.mark_ready)
        await has_read(decode, 3)
        await decode.release((await prefill.offer([])).manifest)  # a round trip later
        assert not loading.done()
        lease.attach(bytearray(b"token"))
        await asyncio.to_thread(lease.seal)
        assert (await loading).attachment == b"token"
    assert lease.manifest.blocks == (7, 3, 9)
    assert same(prefill.pool, [7, 3, 9], decode.pool, [0, 1, 2])


@pytest.mark.parametrize("late", [False, True])
async def test_a_sealed_lease_that_is_shorter_than_into_fails_the_load(late):
    async with connected() as (prefill, decode):
        lease = await prefill.offer([7], growing=True)
        early = lease.manifest
        lease.extend([3])
        lease.seal()
        with pytest.raises(InvalidRequest, match="the sealed lease has 2 blocks: too few"):
            await decode.load(lease.manifest if late else early, [0, 1, 2])
    assert untouched(decode.pool, apart_from=[0, 1])


async def test_a_load_goes_on_from_the_blocks_that_it_knew_when_its_connection_was_reset():
    async with relayed() as (prefill, decode, control, _):
        lease = await prefill.offer([], growing=True)
        loading = asyncio.create_task(decode.load(lease.manifest, [1, 2]))
        lease.extend([7])
        lease.mark_ready()
        await has_read(decode, 2)  # with the load that `relayed` made
        control.reset()
        lease.extend([3])
        lease.seal()
        await loading
    assert same(prefill.pool, [7, 3], decode.pool, [1, 2])


async def test_a_lease_is_not_confirmed_before_its_seal():
    async with connected() as (prefill, decode):
        lease = await prefill.offer([7], growing=True)
        with pytest.raises(LeaseLost):
            await decode.load(msgspec.structs.replace(lease.manifest, growing=False), [0])


@pytest.mark.parametrize("growing", [False, True])
async def test_a_load_of_no_blocks_gets_the_attachment_or_fails(growing):
    async with connected() as (prefill, decode):
        kept, revoked = [await prefill.offer([7], attachment=b"token", growing=growing) for _ in range(2)]
        if growing:
            kept.seal()
        done = await decode.load(kept.manifest, [])
        assert (done.transport, done.attachment) == ("none", b"token")
        revoked.cancel()
        with pytest.raises(LeaseLost):
            await decode.load(revoked.manifest, [])


async def test_misuse_is_named():
    async with connected() as (prefill, _):
        whole, growing, sealed = [await prefill.offer([7], growing=each) for each in (False, True, True)]
        growing.attach(b"")
        sealed.seal()
        sealed.seal()
        for call, complaint in [
            (lambda: whole.extend([1]), "extend needs .* growing=True"),
            (lambda: whole.attach(b""), "attach needs .* growing=True"),
            (whole.seal, "seal needs .* growing=True"),
            (lambda: sealed.extend([1]), "the lease is sealed"),
            (lambda: sealed.attach(b""), "the lease is sealed"),
            (lambda: growing.extend([32]), "outside the pool"),
            (lambda: growing.extend({"full": [1]}), "has a lone pool"),
            (lambda: growing.mark_ready(blocks=2), "has 1 blocks"),
            (lambda: growing.attach(b"again"), "already has an attachment"),
            (lambda: growing.attach("text"), "must be bytes, not str"),
        ]:
            with pytest.raises(InvalidRequest, match=complaint):
                call()
        with pytest.raises(InvalidRequest, match="1,048,577 bytes is over the limit"):
            await prefill.offer([7], attachment=bytes(2**20 + 1))
        for lease in (whole, growing, sealed):
            lease.cancel()
        growing.extend([1])  # a lease can end at any time, so these are no misuse
        growing.seal()
