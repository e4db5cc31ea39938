"""Groups and pipeline stages on real verbs, beyond what the conformance suites ask of every transport."""

import asyncio
import dataclasses

import pytest

from pdmesh import Connector, KVPool
from pdmesh.data.pool import memory_of
from pdmesh.data.rdma.nic import Nic
from pdmesh.data.rdma.queues import QUEUE_PAIRS
from tests.connector.engines import HYBRID, engine, has_loaded, manifests_of, offer_all, own
from tests.pools import LAYOUT, filled, same
from tests.rdma.fabric import OWNER, READER, verbs_objects

pytestmark = pytest.mark.rdma


async def test_overlapping_groups_are_registered_once_and_share_one_path(monkeypatch):
    registered, register = [], Nic.register
    monkeypatch.setattr(
        Nic, "register", lambda nic, region, **how: registered.append(region) or register(nic, region, **how)
    )

    def views(pool):
        middle = KVPool.wrap(dataclasses.replace(LAYOUT, layers=1), [pool.layer(1)])
        return {"all": pool, "middle": middle}

    def queue_pairs():
        return sum(device["qp"] for device in verbs_objects())

    theirs, ours, before = views(filled()), views(KVPool(LAYOUT, 32)), queue_pairs()
    async with (
        Connector(theirs, transport="rdma", **OWNER) as prefill,
        Connector(ours, transport="rdma", **READER) as decode,
    ):
        lease = await prefill.offer({"all": [7, 3], "middle": [9]})
        await decode.load(lease.manifest, {"all": [0, 1], "middle": [2]})
        assert queue_pairs() - before == 2 * QUEUE_PAIRS
    for pools in theirs, ours:
        ((start, length, _),) = memory_of(pools["all"]).regions
        assert [region[:2] for region in registered if 0 <= region.address - start < length] == [
            (start, length)
        ]
    assert same(theirs["all"], [7, 3], ours["all"], [0, 1])
    assert same(theirs["middle"], [9], ours["middle"], [2])


@pytest.mark.parametrize(
    "staging", [{}, {"force_staging": True, "staging_mib": 0.02}], ids=["direct", "staged"]
)
async def test_stages_that_are_cut_elsewhere_and_unequal_ranks_get_their_pages(staging):
    groups = {name: HYBRID[name] for name in ("full", "window")}
    theirs = [{"full": range(1)}, {"full": range(1, 4), "window": range(3)}]
    ours = [{"window": range(1), "full": range(2)}, {"window": range(1, 3), "full": range(2, 4)}]
    blocks, into = {"full": [7, 3, 9], "window": [4, 8]}, {"full": [0, 5, 1], "window": [6, 2]}
    async with (
        engine(groups, 1, theirs, computed=True, transport="rdma", **OWNER, **staging) as owners,
        engine(groups, 2, ours, transport="rdma", verify=True, **READER, **staging) as readers,
    ):
        leases = await offer_all(owners, blocks)
        await asyncio.gather(*(reader.load(manifests_of(leases), own(reader, into)) for reader in readers))
        assert [await lease.wait() for lease in leases] == ["released"] * 2
    assert all(has_loaded(reader, blocks, into) for reader in readers)
