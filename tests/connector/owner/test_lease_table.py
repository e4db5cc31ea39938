import pytest

from pdmesh import InvalidRequest, LeaseLost
from pdmesh.connector.owner.departures import Departure
from pdmesh.connector.owner.lease_table import LeaseTable
from tests.pools import LAYOUT

DECLINED = Departure("declined", {"": LAYOUT}, neighbours=True)


def grant(table, name="a", *, key=None, readers=1, now=0):
    return table.grant(name, key=key, readers=readers, now=now)


def test_one_renewed_lease_outlives_fifty_newer_ones():
    table = LeaseTable(10, {"": LAYOUT})
    old = grant(table, "old")
    newer = [grant(table, str(number), now=1) for number in range(50)]
    table.renew(old, budget=100, now=9)
    for record in [old, *newer]:
        table.expire(record, now=12)
    assert list(table.open) == ["old"]
    assert {record.outcome for record in newer} == {"expired"}


def test_renewal_never_outlasts_the_budget_nor_shortens_the_lease():
    table = LeaseTable(10, {"": LAYOUT})
    record = grant(table)
    table.renew(record, budget=1, now=2)
    assert record.deadline == 10
    table.renew(record, budget=3, now=9)
    assert record.deadline == 12


def test_only_distinct_readers_count_and_an_outcome_is_final():
    table = LeaseTable(10, {"": LAYOUT})
    record = grant(table, readers=2)
    for reader in "xx":
        table.release(record, reader, DECLINED, now=1)
    assert record.outcome is None
    table.release(record, "y", DECLINED, now=1)
    table.expire(record, now=99)
    assert record.outcome == "released"


def test_a_key_is_awaited_then_open_then_spent_and_at_last_forgotten():
    table = LeaseTable(10, {"": LAYOUT})
    assert table.find("k", now=0) is None
    record = grant(table, key="k")
    assert table.find("k", now=0) is record
    with pytest.raises(InvalidRequest, match="already on offer"):
        grant(table, "b", key="k")
    table.end(record, "cancelled", now=1)
    with pytest.raises(LeaseLost):
        table.find("k", now=2)
    assert table.find("k", now=11) is None


@pytest.mark.parametrize(("offered_at", "outcome"), [(9, "released"), (10, None)])
def test_a_release_that_overtakes_its_offer_counts_for_a_while(offered_at, outcome):
    table = LeaseTable(10, {"": LAYOUT})
    table.release_early("k", "x", DECLINED, now=0)
    assert grant(table, key="k", now=offered_at).outcome == outcome
