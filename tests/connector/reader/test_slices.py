import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdmesh import Mismatch
from pdmesh.connector.reader.slices import SliceSchedule, assign_heads
from tests.pools import LAYOUT

LAYERS, BLOCKS = 4, 9
marks = st.tuples(st.integers(0, LAYERS), st.integers(0, BLOCKS))
events = st.lists(
    marks | st.sampled_from(["take", "take", "first arrives", "last arrives", "link breaks"]), max_size=40
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(events, st.integers(0, 4), st.integers(5, BLOCKS), st.integers(1, 20))
def test_every_wanted_page_arrives_and_none_is_read_early(events, start, stop, most_pages):
    schedule, in_flight = SliceSchedule(LAYERS, range(start, stop)), []
    written, arrived = np.zeros((LAYERS, BLOCKS), bool), np.zeros((LAYERS, BLOCKS), bool)
    to_the_end = itertools.cycle([(LAYERS, BLOCKS), "take", "first arrives"])
    for event in itertools.chain(events, itertools.islice(to_the_end, 300)):
        if isinstance(event, tuple):
            written[: event[0], : event[1]] = True
            schedule.ready = written.sum(axis=1).tolist()
        elif event == "take" and (taken := schedule.take(most_pages)):
            assert written[np.ix_(*taken)].all()
            assert 0 < len(taken.layers) * len(taken.positions) <= most_pages
            in_flight.append(taken)
        elif event.endswith("arrives") and in_flight:
            taken = in_flight.pop(0 if event == "first arrives" else -1)
            arrived[np.ix_(*taken)] = True
            schedule.arrived(taken)
        elif event == "link breaks":
            for taken in in_flight:
                arrived[np.ix_(*taken)] = False
            in_flight.clear()
            schedule.rewind()
        assert arrived[:, start : schedule.consumed].all()
    assert schedule.finished
    assert arrived.sum() == arrived[:, start:stop].size


def rank(number, size, heads=4):
    return dataclasses.replace(LAYOUT, kv_heads=heads, tp_size=size, tp_rank=number)


def test_readers_spread_over_replicas():
    replicas = [rank(number, 4, heads=1) for number in range(4)]
    assert [assign_heads(rank(number, 2, heads=1), replicas) for number in range(2)] == [
        {0: range(1)},
        {1: range(1)},
    ]


def test_a_missing_rank_is_named():
    with pytest.raises(Mismatch, match=r"needs KV head 2.*rank 0 of 2"):
        assign_heads(rank(0, 1), [rank(0, 2)])
