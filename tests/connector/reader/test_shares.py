import dataclasses
import itertools

import pytest

from pdmesh import Mismatch
from pdmesh.connector.owner.departures import Departure, all_have_left
from pdmesh.connector.ranks import are_neighbours
from pdmesh.connector.reader.shares import assign_shares
from tests.connector.engines import rank_layouts
from tests.pools import LAYOUT


def ranks(size, heads=4, cuts=(0, 3)):
    stages = [{"": range(*pair)} for pair in itertools.pairwise(cuts)]
    return rank_layouts({"": dataclasses.replace(LAYOUT, kv_heads=heads)}, size, stages)


def test_readers_spread_over_replicas():
    replicas = dict(enumerate(ranks(4, heads=1)))
    assert [list(assign_shares(reader, replicas)) for reader in ranks(2, heads=1)] == [[0], [3]]


def test_a_missing_rank_is_named():
    with pytest.raises(Mismatch, match=r"needs KV head 2.*rank 0 of 2"):
        assign_shares(ranks(1)[0], {0: ranks(2)[0]})


def test_ranks_whose_stages_do_not_line_up_are_refused():
    with pytest.raises(Mismatch, match="layers differ among the owners that hold layer 0"):
        assign_shares(ranks(1)[0], {0: ranks(2)[0], 1: ranks(2, cuts=(0, 1, 3))[1]})


@pytest.mark.parametrize("heads", [1, 6, 12])
def test_neighbours_hold_all_that_a_reader_needs_and_an_owner_awaits_just_its_neighbours(heads):
    engines = [ranks(size, heads, cuts) for size in (1, 2, 3, 6) for cuts in [(0, 3), (0, 1, 3), (0, 2, 3)]]
    for owners, readers in itertools.product(engines, repeat=2):
        for reader in readers:
            assert all(
                are_neighbours(reader, owners[at]) for at in assign_shares(reader, dict(enumerate(owners)))
            )
        owner = owners[-1]
        everyone = [Departure("read", reader, neighbours=True) for reader in readers]
        neighbours = [each for each in everyone if are_neighbours(each.layouts, owner)]
        assert all_have_left(owner, neighbours)
        for late in (neighbours[0], neighbours[-1]):
            assert not all_have_left(owner, [each for each in everyone if each is not late])
