"""Holds, and what an owner learns of its readers."""

import asyncio

import pytest

from pdmesh import Connector, InvalidRequest, KVPool, Manifest, Unavailable
from tests.connector.conformance import MLA, connected
from tests.connector.engines import engine, keys_of, manifests_of, offer_all
from tests.pools import LAYOUT, filled, same
from tests.relay import free_port


def counts(lease):
    return lease.arrived, lease.confirmed, lease.declined


async def test_a_hold_keeps_a_lease_past_its_term_and_leaving_neither_releases_nor_renews():
    async with connected(owner={"lease_seconds": 0.5}) as (prefill, decode):
        whole = await prefill.offer([7])
        async with decode.hold(whole.manifest), decode.hold(Manifest(address=prefill.address, key="later")):
            keyed = await prefill.offer([3], key="later")
            assert await (await prefill.offer([1])).wait() == "expired"  # so a lease's time has passed
            await decode.load(keyed.manifest, [0])
            assert whole.outcome is None
        assert await whole.wait() == "expired"
    assert (counts(whole), counts(keyed)) == ((1, 0, 0), (1, 1, 0))
    assert same(prefill.pool, [3], decode.pool, [0])


async def test_a_hold_waits_for_an_owner_that_is_not_there_yet():
    address = f"127.0.0.1:{free_port()}"
    manifest = Manifest(address=address, key="request")
    async with Connector(KVPool(LAYOUT, 1)) as decode, decode.hold(manifest):
        with pytest.raises(Unavailable):
            await decode.release(Manifest(address=address, key="another"))
        async with Connector(filled(), listen=address) as prefill:
            assert await (await prefill.offer([7], key="request")).wait_for_reader()


async def test_a_hold_refuses_what_is_no_manifest_and_leaves_a_lost_lease_to_the_load():
    async with connected() as (prefill, decode):
        lease = await prefill.offer([7])
        for wrong in ([], lease.manifest.to_bytes()):
            with pytest.raises(InvalidRequest, match=r"[Mm]anifest"):
                async with decode.hold(wrong):
                    pass
        lease.cancel()
        await decode._core.hold(lease.manifest)  # it ends by itself


async def test_an_owner_tells_a_reader_that_declined_from_one_that_gave_up_or_read():
    async with connected() as (prefill, decode):
        declined, aborted, read = [await prefill.offer([7], ready=False) for _ in range(3)]
        nobody = asyncio.create_task(declined.wait_for_reader())
        loads = [asyncio.create_task(decode.load(lease.manifest, [0])) for lease in (aborted, read)]
        assert [await aborted.wait_for_reader(), await read.wait_for_reader()] == [True, True]
        await decode.release(declined.manifest)
        loads[0].cancel()
        read.mark_ready()
        await asyncio.wait(loads)
        assert not await nobody
    assert [counts(lease) for lease in (declined, aborted, read)] == [(0, 0, 1), (1, 0, 1), (1, 1, 0)]


@pytest.mark.parametrize("by_key", [False, True])
async def test_a_replica_that_was_not_needed_has_not_been_declined(by_key):
    async with engine({"": MLA}, 2, lease_seconds=600) as owners, engine({"": MLA}) as (decode,):
        leases = await offer_all(owners, {"": [7]}, key="request")
        await decode.load(keys_of(owners) if by_key else manifests_of(leases), [0])
        assert [await lease.wait() for lease in leases] == ["released"] * 2
    assert [counts(lease) for lease in leases] == [(1, 1, 0), (1, 0, 0)]
