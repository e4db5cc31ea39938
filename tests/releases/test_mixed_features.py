"""What protocol 2 brought, between today's connector and a release that lacks it."""

import numpy as np
import pytest

from tests.releases.conftest import RemoteError
from tests.releases.test_mixed_connectors import EMPTY, INTO, KV, LAYOUT, OFFERED, check_load

pytestmark = pytest.mark.system

NEW_POOLS = {
    "groups": {"full": LAYOUT, "window": LAYOUT},
    "a stage": {"": LAYOUT | {"first_layer": 3, "total_layers": 6}},
    "sharing": {"": LAYOUT | {"sharing": "replicated"}},
    "v_head_dim": {"": LAYOUT | {"v_head_dim": 32}},
}
NEW_LEASES = {"a growing lease": {"growing": True}, "an attachment": {"attachment": b"a token"}}
by_key = pytest.mark.parametrize("by_key", [False, True], ids=["by manifest", "by key"])


def offer(owner, source, blocks, by_key, **options):
    ticket = owner.offer(source, blocks, key="a key", **options)
    return {"address": source, "key": "a key"} if by_key else ticket


def check_refused(reader, target, ticket, into, error):
    reader.start_load(target, [ticket], into, timeout=20)
    with pytest.raises(RemoteError, match=error):
        reader.finish_load(target)


@by_key
@pytest.mark.parametrize("feature", NEW_POOLS)
def test_a_released_reader_refuses_a_new_kind_of_pool(versions, feature, by_key):
    owner, reader = versions["new"], versions["old"]
    source, target = owner.grouped_connector(NEW_POOLS[feature], 24), reader.connector(LAYOUT, KV)
    ticket = offer(owner, source, dict.fromkeys(NEW_POOLS[feature], OFFERED), by_key)
    check_refused(reader, target, ticket, INTO, "^Mismatch.*protocol")
    assert np.array_equal(reader.contents(target), KV)


@by_key
@pytest.mark.parametrize(
    ("feature", "field"),
    [("groups", "groups"), ("a stage", "total_layers"), ("sharing", "sharing"), ("v_head_dim", "v_head_dim")],
)
def test_a_new_kind_of_pool_refuses_a_released_owner(versions, feature, field, by_key):
    owner, reader = versions["old"], versions["new"]
    source, target = owner.connector(LAYOUT, KV), reader.grouped_connector(NEW_POOLS[feature], 24)
    ticket, into = offer(owner, source, OFFERED, by_key), dict.fromkeys(NEW_POOLS[feature], INTO)
    check_refused(reader, target, ticket, into, f"^Mismatch: {'protocol' if by_key else field} differ")


@by_key
@pytest.mark.parametrize("feature", NEW_LEASES)
def test_a_released_reader_refuses_a_new_kind_of_lease_and_frees_it(versions, feature, by_key):
    owner, reader = versions["new"], versions["old"]
    source, target = owner.connector(LAYOUT, KV), reader.connector(LAYOUT, EMPTY)
    ticket = offer(owner, source, OFFERED, by_key, **NEW_LEASES[feature])
    check_refused(reader, target, ticket, INTO, f"^Mismatch.*{feature} .needs protocol 2")
    assert not reader.contents(target).any()
    assert owner.lease(source, "wait_sync") == "released"
    assert owner.readers(source) == (0, 1)


@pytest.mark.parametrize("feature", NEW_LEASES)
def test_a_new_kind_of_lease_is_never_confirmed_to_a_released_reader_nor_misread_after_one(versions, feature):
    new, old = versions["new"], versions["old"]
    source = new.connector(LAYOUT, KV)
    ticket = new.offer(source, OFFERED, readers=2, **NEW_LEASES[feature])
    if feature == "a growing lease":
        new.lease(source, "seal")
    disguised = new.relay(ticket, growing=False, attached=False)
    check_refused(old, old.connector(LAYOUT, EMPTY), disguised, INTO, "^LeaseLost.*stage release")
    check_refused(new, new.connector(LAYOUT, EMPTY), old.relay(ticket), INTO, f"^Mismatch.*{feature}")


@pytest.mark.parametrize(("flag", "feature"), [("growing", "a growing lease"), ("attached", "an attachment")])
def test_a_released_owner_is_refused_for_a_new_kind_of_lease(versions, flag, feature):
    owner, reader = versions["old"], versions["new"]
    ticket = reader.relay(owner.offer(owner.connector(LAYOUT, KV), OFFERED), **{flag: True})
    check_refused(
        reader, reader.connector(LAYOUT, EMPTY), ticket, INTO, f"^Mismatch.*{feature} needs version 2"
    )


def test_a_hold_keeps_a_released_owners_lease_past_its_term(versions):
    owner, reader = versions["old"], versions["new"]
    source, target = (
        owner.connector(LAYOUT, KV, lease_seconds=3),
        reader.connector(LAYOUT, EMPTY, transport="tcp"),
    )
    reader.hold(target, {"address": source, "key": "a key"})
    ticket = owner.offer(source, OFFERED, key="a key")
    with pytest.raises(RemoteError, match=r"^Timeout: the lease is still open"):
        owner.lease(source, "wait_sync", timeout=4)
    reader.start_load(target, [ticket], INTO, skip=1)
    check_load(reader, target, "tcp")


@by_key
@pytest.mark.parametrize("heads", [4, 1], ids=["sharded", "replicated"])
@pytest.mark.parametrize(("theirs", "ours"), [("old", "new"), ("new", "old")])
def test_every_rank_meets_every_owner_where_one_engine_is_released(versions, theirs, ours, heads, by_key):
    def ranks(puppet, contents, size):
        for rank in range(size):
            held = slice(rank * heads // size, -(-(rank + 1) * heads // size))
            layout = LAYOUT | {"kv_heads": heads, "tp_size": size, "tp_rank": rank}
            yield puppet.connector(layout, contents[:, :, held], transport="tcp", lease_seconds=600), held

    owner, reader = versions[theirs], versions[ours]
    sources = [source for source, _ in ranks(owner, KV, 4)]
    tickets = [offer(owner, source, OFFERED, by_key, readers=None) for source in sources]
    for target, held in reversed(list(ranks(reader, EMPTY, 2))):
        reader.start_load(target, tickets, INTO, skip=1)
        check_load(reader, target, "tcp", held)
    assert [owner.lease(source, "wait_sync", timeout=20) for source in sources] == ["released"] * 4
    if theirs == "new":
        counts = [owner.readers(source) for source in sources]
        assert counts == ([(1, 0)] * 4 if heads == 4 else [(1, 0), (1, 0), (0, 0), (0, 0)])
