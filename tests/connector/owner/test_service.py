"""What an owner serves, refuses and announces."""

import asyncio

import msgspec
import pytest

from pdmesh import (
    Connector,
    KVLayout,
    KVPool,
    Mismatch,
    ProtocolError,
)
from pdmesh.address import Address
from pdmesh.connector import protocol
from pdmesh.connector.owner import offer
from tests.connector.conformance import connected
from tests.pools import LAYOUT, filled, untouched


async def test_the_owner_refuses_a_link_to_an_unlike_reader_that_asks_anyway():
    async with connected(owner={"model_id": "a"}) as (prefill, decode):
        peer = await decode._endpoint.connect(Address.parse(prefill.address))
        with pytest.raises(Mismatch, match="model_id"):
            await peer.call(protocol.LINK, {"transport": "tcp", "ask": {}})


async def test_tcp_serves_only_the_pages_that_are_ready():
    async with connected(reader={"transport": "tcp"}) as (prefill, decode):
        lease = await prefill.offer([1, 2], ready=False)
        lease.mark_ready(blocks=1)
        claim = msgspec.structs.replace(lease.manifest, ready=True)
        with pytest.raises(ProtocolError, match="not ready"):
            await decode.load(claim, [0, 1])
    assert untouched(decode.pool)


async def test_release_declines_and_a_second_one_does_nothing():
    async with connected() as (prefill, decode), Connector(KVPool(LAYOUT, 1)) as other:
        lease = await prefill.offer([1], readers=2)
        for _ in range(2):
            await decode.release(lease.manifest)
        assert lease.outcome is None
        await other.release([lease.manifest])
        assert lease.outcome == "released"
        await other.release(lease.manifest)


async def test_small_notices_are_coalesced(monkeypatch):
    monkeypatch.setattr(offer, "NOTICE_SECONDS", 600)
    layout = KVLayout(layers=32, kv_heads=8, head_dim=128)  # 16 pages are worth a notice
    async with connected(KVPool(layout, 1)) as (prefill, decode):
        lease = await prefill.offer([0], ready=False)
        peer = await decode._endpoint.connect(Address.parse(prefill.address))
        with peer.open(protocol.FOLLOW, protocol.Follow(lease.manifest.lease, "", False, 0)) as notices:
            for layers in range(1, 33):
                lease.mark_ready(layers=layers)
                for _ in range(2):
                    await peer.call(protocol.RENEW, protocol.Renew(lease.manifest.lease, 60))
            assert [sum(notice.blocks) async for notice in notices] == [16, 32]
        lease.cancel()


async def test_an_owner_that_leaves_the_moment_it_is_released_has_still_confirmed():
    async with Connector(KVPool(LAYOUT, 4)) as decode:
        for _ in range(30):
            async with Connector(filled()) as prefill:
                lease = await prefill.offer([1])
                loading = asyncio.create_task(decode.load(lease.manifest, [0]))
                await lease.wait()
            await loading
