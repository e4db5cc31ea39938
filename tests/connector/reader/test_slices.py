import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pdmesh.connector.reader.slices import SliceSchedule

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


def test_the_backlog_is_what_is_ready_and_named_but_not_taken():
    schedule = SliceSchedule(3, range(2, 8))
    schedule.ready = [9, 5, 1]
    assert (schedule.backlog(9), schedule.backlog(4)) == (6 + 3, 2 + 2)
    schedule.take(4)
    assert schedule.backlog(9) == 2 + 3
