"""Which owners a reader talks to."""

import asyncio
import itertools

import pytest

from pdmesh import Mismatch
from tests.connector.conformance import MLA
from tests.connector.engines import HYBRID, engine, has_loaded, keys_of, manifests_of, offer_all

FULL = {"": HYBRID["full"]}
BLOCKS, INTO = {"": [7, 3]}, {"": [0, 1]}
LONG = {"lease_seconds": 600}


def stages(*cuts):
    return [{"": range(start, stop)} for start, stop in itertools.pairwise(cuts)]


def connections(owners):
    return sum(len(owner._endpoint.server.sessions) for owner in owners)


async def load_all(readers, manifests, leases):
    await asyncio.gather(*(reader.load(manifests, INTO) for reader in readers))
    assert all(has_loaded(reader, BLOCKS, INTO) for reader in readers)
    assert {await lease.wait() for lease in leases} == {"released"}


async def test_eight_ranks_to_eight_take_16_calls_over_8_connections_and_then_none(calls):
    async with engine(FULL, 8, computed=True, **LONG) as owners, engine(FULL, 8) as readers:
        await load_all(readers, keys_of(owners), await offer_all(owners, BLOCKS, key="request"))
        assert calls == {"find": 8, "link": 8}
        calls.clear()
        leases = await offer_all(owners, BLOCKS)
        await load_all(readers, manifests_of(leases), leases)
        await load_all(readers, keys_of(owners, "next"), await offer_all(owners, BLOCKS, key="next"))
        assert not calls
        leases = await offer_all(owners, BLOCKS, key="held")
        async with readers[3].hold(keys_of(owners, "held")):
            assert await leases[3].wait_for_reader()
        await asyncio.gather(*(reader.release(manifests_of(leases)) for reader in readers))
        assert [(lease.outcome, lease.declined) for lease in leases] == [("released", 1)] * 8
        assert connections(owners) == 8


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        ((4, None), (2, None), 4),
        ((2, stages(0, 2, 4)), (2, stages(0, 2, 4)), 4),
        ((1, stages(0, 1, 2, 4)), (1, stages(0, 2, 4)), 3),
    ],
)
async def test_by_key_a_reader_dials_only_its_neighbours(theirs, ours, expected):
    async with engine(FULL, *theirs, computed=True, **LONG) as owners, engine(FULL, *ours) as readers:
        await load_all(readers, keys_of(owners), await offer_all(owners, BLOCKS, key="request"))
        assert connections(owners) <= expected + (len(owners) % len(readers))  # one guess may miss


async def test_a_list_out_of_rank_order_and_a_count_of_readers_are_served_by_calling_every_owner(calls):
    async with engine(FULL, 2, computed=True, **LONG) as owners, engine(FULL, 2) as readers:
        await load_all(readers, keys_of(owners, "a")[::-1], await offer_all(owners, BLOCKS, key="a"))
        assert (calls["find"], calls["release"]) == (2, 0)
        await load_all(readers, keys_of(owners, "b"), await offer_all(owners, BLOCKS, key="b", readers=2))
        assert (calls["find"], calls["release"]) == (2, 2)  # only to the owners that were not read


async def test_a_replica_that_is_offered_alone_awaits_every_rank():
    async with engine({"": MLA}, 2, computed=True, **LONG) as owners, engine({"": MLA}, 2) as readers:
        (lease,) = await offer_all(owners[:1], BLOCKS)
        await readers[0].load(lease.manifest, INTO)
        assert lease.outcome is None
        await load_all(readers[1:], lease.manifest, [lease])


async def test_a_rank_that_declines_a_lone_replica_by_key_leaves_it_to_the_others():
    async with engine({"": MLA}, 2, computed=True, **LONG) as owners, engine({"": MLA}, 2) as readers:
        (lease,) = await offer_all(owners[:1], BLOCKS, key="request")
        await readers[0].release(keys_of(owners[:1]))
        assert lease.outcome is None
        await load_all(readers[1:], keys_of(owners[:1]), [lease])


async def test_one_replica_of_each_stage_by_key_is_not_taken_for_all_the_ranks_of_one():
    both = {"groups": {"": MLA}, "tp": 2, "stages": stages(0, 1, MLA.layers), **LONG}
    async with engine(computed=True, **both) as everyone, engine(**both) as readers:
        owners = everyone[::2]
        leases = await offer_all(owners, BLOCKS, key="request")
        await readers[0].load(keys_of(owners), INTO)
        assert leases[0].outcome is None
        await load_all(readers[1:], keys_of(owners), leases)


@pytest.mark.parametrize("by_key", [False, True])
async def test_a_hold_renews_every_lease_that_awaits_a_count_of_readers(by_key):
    async with engine(FULL, 2) as owners, engine(FULL, 2) as readers:
        leases = await offer_all(owners, BLOCKS, key="request", readers=2)
        async with readers[1].hold(keys_of(owners) if by_key else manifests_of(leases)):
            assert [await lease.wait_for_reader() for lease in leases] == [True, True]


async def test_a_stage_that_declines_does_not_end_the_lease_of_another():
    both = {"stages": [{"full": range(4)}, {"state": range(2)}], **LONG}
    async with engine(HYBRID, computed=True, **both) as owners, engine(HYBRID, **both) as readers:
        leases = await offer_all(owners, {"full": [7], "state": [2]}, key="request")
        await readers[0].release(keys_of(owners))
        assert [lease.outcome for lease in leases] == ["released", None]
        await readers[1].load(keys_of(owners), {"state": [0]})
        assert await leases[1].wait() == "released"


@pytest.mark.parametrize("by_key", [False, True])
@pytest.mark.parametrize(
    ("missing", "complaint"),
    [
        ({2, 3}, "this end needs layers 1 to 2 of 4, which none"),
        ({3}, "needs KV head 4 of layer 1, which none"),
    ],
)
async def test_a_gap_is_named_and_frees_the_other_leases(missing, complaint, by_key):
    async with engine(FULL, 2, stages(0, 1, 3, 4), **LONG) as everyone, engine(FULL) as (decode,):
        owners = [owner for index, owner in enumerate(everyone) if index not in missing]
        leases = await offer_all(owners, BLOCKS, key="request")
        with pytest.raises(Mismatch, match=complaint):
            await decode.load(keys_of(owners) if by_key else manifests_of(leases), INTO)
        assert {await lease.wait() for lease in leases} == {"released"}
