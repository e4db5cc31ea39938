"""Connectors with several groups: what they refuse, and what their one confirmation covers."""

import asyncio
import dataclasses

import msgspec
import pytest

from pdmesh import ConfigError, Connector, InvalidRequest, KVPool, LeaseLost, Mismatch, SyncConnector
from tests.connector.engines import (
    HYBRID,
    compute,
    engine,
    has_loaded,
    keys_of,
    manifests_of,
    offer_all,
    pools_for,
    wrote_only,
)
from tests.waiting import until

BLOCKS = {"full": [7, 3], "window": [4], "state": [2]}
INTO = {"full": [0, 1], "window": [5], "state": [1]}
LONG = {"lease_seconds": 600}


@pytest.mark.parametrize(
    ("pools", "complaint"),
    [
        ({}, "at least one pool"),
        ({"full": [1]}, "needs a KVPool, not list"),
        (pools_for({"": HYBRID["full"], "state": HYBRID["state"]}), "empty name"),
        (
            pools_for({"a": HYBRID["full"], "b": dataclasses.replace(HYBRID["full"], tp_size=2)}),
            "one tp_rank",
        ),
    ],
)
def test_pools_that_make_no_connector_are_named(pools, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Connector(pools)


def test_a_lone_pool_is_the_group_with_no_name():
    pool = KVPool(HYBRID["full"], 1)
    assert Connector(pool).pools == {"": pool}
    with pytest.raises(AttributeError, match="use `pools`"):
        _ = Connector({"full": pool}).pool


async def test_a_wrong_argument_names_its_group_and_costs_no_lease():
    async with engine(HYBRID, **LONG) as owners, engine(HYBRID) as (decode,):
        for arguments, complaint in [
            ({"into": [0]}, "`into` must be a mapping from the groups 'full', 'window'"),
            ({"into": {"fool": [0]}}, "there is no group 'fool': this connector has 'full'"),
            ({"into": {"state": [12]}}, r"block 12 of `into\['state'\]` is outside"),
            ({"into": {"window": [0, 1]}}, "group 'window': the manifest has 1 blocks"),
            ({"into": INTO, "skip": 1}, "`skip` must be a mapping"),
            ({"into": INTO, "skip": {"full": -1}}, r"skip\['full'\] must be"),
        ]:
            (lease,) = await offer_all(owners, BLOCKS)
            with pytest.raises(InvalidRequest, match=complaint):
                await decode.load(lease.manifest, **arguments)
            assert await lease.wait() == "released"
        with pytest.raises(InvalidRequest, match="must be a mapping"):
            await owners[0].offer([1])
        with pytest.raises(InvalidRequest, match="no group 'fool'"):
            lease.mark_ready(group="fool")
        with pytest.raises(InvalidRequest, match="has 2 layers"):
            lease.mark_ready(layers=3, group="state")
        assert not owners[0].leases
    assert wrote_only(decode, {})


@pytest.mark.parametrize("by_key", [False, True])
@pytest.mark.parametrize(
    ("groups", "tp", "complaint"),
    [
        (
            HYBRID | {"full": dataclasses.replace(HYBRID["full"], block_size=4)},
            1,
            "'full': block_size differs",
        ),
        (HYBRID, 2, "group 'state': tp_size differs"),
        ({"draft": HYBRID["full"]}, 1, "group 'draft': layers differ: this end needs layers 0 to 3 of 4"),
        ({"": HYBRID["full"]}, 1, "groups differ: a lone pool here"),
    ],
)
async def test_a_mismatch_names_the_group_and_the_field_and_frees_the_blocks(groups, tp, complaint, by_key):
    async with engine(HYBRID, **LONG) as owners, engine(groups, tp) as readers:
        leases = await offer_all(owners, BLOCKS, key="request")
        for reader in readers:
            with pytest.raises(Mismatch, match=complaint):
                await reader.load(keys_of(owners) if by_key else manifests_of(leases), {})
        assert await leases[0].wait() == "released"
        assert (leases[0].confirmed, leases[0].declined) == (0, tp)


@pytest.mark.parametrize("blocks", [{"state": (9,)}, {"full": (7, 3, 4), "window": ()}])
async def test_the_confirmation_covers_every_groups_list(blocks):
    async with engine(HYBRID) as owners, engine(HYBRID) as (decode,):
        (lease,) = await offer_all(owners, BLOCKS)
        groups = [
            group._replace(blocks=blocks.get(group.name, group.blocks)) for group in lease.manifest.groups
        ]
        with pytest.raises(LeaseLost):
            await decode.load(msgspec.structs.replace(lease.manifest, groups=tuple(groups)), {"full": [0]})
        assert (lease.confirmed, lease.declined) == (0, 1)


async def test_loads_that_each_fill_the_staging_of_one_group_do_not_wait_for_each_other():
    tiny = {"force_staging": True, "staging_mib": 0.001}  # one block of each group
    async with engine(HYBRID, computed=True, **tiny) as owners, engine(HYBRID) as (decode,):
        leases = [(await offer_all(owners, {"full": [n], "state": [n]}, ready=False))[0] for n in (0, 1)]
        loads = asyncio.gather(
            *(decode.load(leases[n].manifest, {"full": [n], "state": [n]}, timeout=20) for n in (0, 1))
        )
        leases[0].mark_ready(group="full")
        leases[1].mark_ready(group="state")
        both = HYBRID["full"].block_bytes + HYBRID["state"].block_bytes
        await until(lambda: sum(decode.bytes_read.values()) == both)
        for lease in leases:
            lease.mark_ready()
        await loads
    both = {"full": [0, 1], "state": [0, 1]}
    assert has_loaded(decode, both, both)


def test_a_sync_connector_holds_and_loads_a_growing_lease_of_groups():
    with SyncConnector(pools_for(HYBRID)) as prefill, SyncConnector(pools_for(HYBRID)) as decode:
        with decode.hold(keys_of([prefill])) as hold:
            lease = prefill.offer({}, key="request", growing=True)
            assert lease.wait_for_reader_sync(30)
            hold.close()
        into = {name: list(blocks) for name, blocks in INTO.items()}
        load = decode.load(keys_of([prefill]), into)
        into["full"].clear()
        for name in HYBRID:
            compute(prefill, name)
        lease.extend(BLOCKS)
        lease.attach(bytes(1 << 20))
        lease.seal()
        assert load.result().attachment == bytes(1 << 20)
        assert lease.wait_sync(30) == "released"
        left_open = decode.hold(keys_of([prefill], "never offered"))
    left_open.close()
    assert has_loaded(decode, BLOCKS, INTO)
