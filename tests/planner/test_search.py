import dataclasses

import pytest

from pdmesh.planner.search import search
from pdmesh.planner.slo import Spread
from tests.planner.fleets import planned, trace

SOME = planned(trace((0, 10, 2)))


def searched(devices, outcome):
    return search(devices, lambda fleet: dataclasses.replace(SOME, **fleet._asdict(), **outcome(fleet)))


@pytest.mark.parametrize("devices", [2, 3, 8, 9, 16, 37, 100])
def test_it_finds_a_peak_wherever_that_is(devices):
    for peak in range(1, devices):
        found = searched(devices, lambda f, at=peak: {"met_slo": f.prefill and 500 - abs(f.prefill - at)})
        assert (found.best.prefill, found.best.decode) == (peak, devices - peak)


def test_a_large_fleet_takes_few_plans():
    found = searched(10_000, lambda fleet: {"met_slo": 10_000 - abs(fleet.prefill - 3333)})
    assert abs(found.best.prefill - 3333) <= 100
    assert len(found.splits) <= 15


def test_of_equal_splits_the_one_with_most_room_is_best_and_an_equal_unsplit_fleet_beats_it():
    found = searched(8, lambda fleet: {"ttft_ms": Spread(1, 500 + abs(fleet.prefill - 5), 999)})
    assert (found.best_split.prefill, found.best.both) == (5, 8)
