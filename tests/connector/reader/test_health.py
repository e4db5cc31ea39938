"""A link's rate, and the times of its probes, on a clock that the test moves."""

import asyncio
import contextlib

import pytest

from pdmesh.connector.reader.health import LinkHealth, RateMeter

MIB = 1 << 20


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def read(meter, clock, nbytes, seconds):
    with meter.reading(nbytes):
        clock.now += seconds


def test_only_time_with_a_read_on_the_link_counts_and_overlapping_reads_count_it_once():
    meter = RateMeter(clock := Clock())
    for _ in range(3):
        with meter.reading(8 * MIB):
            read(meter, clock, 8 * MIB, 0.5)
        clock.now += 2  # waiting for the next layer
    assert meter.bytes_per_second == pytest.approx(32 * MIB)


def test_the_first_reads_to_arrive_give_an_estimate_but_not_a_cancelled_or_failed_one():
    meter = RateMeter(clock := Clock())
    with meter.reading(8 * MIB):
        assert meter.estimate() == 0
        read(meter, clock, 8 * MIB, 0.5)
        assert meter.estimate() == 16 * MIB
    assert meter.estimate() == 32 * MIB
    for error in (asyncio.CancelledError, TimeoutError):
        meter = RateMeter(clock)
        with meter.reading(8 * MIB):
            with contextlib.suppress(error), meter.reading(8 * MIB):
                clock.now += 1
                raise error
            assert meter.estimate() == 0


def test_small_reads_one_hiccup_and_cancelled_reads_do_not_make_a_link_slow():
    meter = RateMeter(clock := Clock())
    read(meter, clock, 64 * MIB, 0.0625)
    for _ in range(2000):
        read(meter, clock, 64 << 10, 0.05)
    read(meter, clock, MIB, 3)
    with meter.reading(8 * MIB), contextlib.suppress(TimeoutError), meter.reading(8 * MIB):
        clock.now += 4
        raise TimeoutError
    assert meter.bytes_per_second == 1024 * MIB


def test_a_link_that_is_never_idle_has_a_rate_and_one_later_load_corrects_it():
    meter = RateMeter(clock := Clock())
    with meter.reading(0):
        for _ in range(6):
            read(meter, clock, 8 * MIB, 1)
        assert meter.bytes_per_second == 8 * MIB
    clock.now += 30
    read(meter, clock, 64 * MIB, 0.0625)
    assert meter.bytes_per_second > 400 * MIB


def give_up_on_every_read(meter, clock, seconds):
    """A read of 8 MiB is posted each second, and cancelled two seconds later."""
    posted = []
    for _ in range(seconds):
        posted.append(meter.reading(8 * MIB))
        posted[-1].__enter__()
        clock.now += 1
        if len(posted) == 2:
            posted.pop(0).__exit__(asyncio.CancelledError, asyncio.CancelledError(), None)
    posted.pop().__exit__(asyncio.CancelledError, asyncio.CancelledError(), None)


def test_a_link_so_slow_that_every_load_gives_up_is_found_slow_until_it_has_been_down_and_healed():
    health = LinkHealth(clock := Clock())
    read(health.rate, clock, 64 * MIB, 0.0625)
    give_up_on_every_read(health.rate, clock, 3)
    assert health.rate.bytes_per_second == 1024 * MIB
    give_up_on_every_read(health.rate, clock, 30)
    assert health.rate.bytes_per_second == pytest.approx(8 * MIB, rel=0.1)
    health.went_down("no byte came")
    health.healed()
    assert health.rate.bytes_per_second is None


def test_a_stale_rate_gets_one_trial_at_a_time_and_a_short_fast_read_disproves_it():
    meter = RateMeter(clock := Clock())
    read(meter, clock, 8 * MIB, 8)
    assert not meter.take_trial()
    for _ in range(2):
        clock.now += 30
        assert [meter.take_trial(), meter.take_trial()] == [True, False]
    read(meter, clock, MIB // 2, 0.5)
    assert meter.bytes_per_second == MIB
    read(meter, clock, MIB // 2, 0.001)
    assert meter.bytes_per_second is None


def test_probes_back_off_and_a_link_that_keeps_going_down_is_held_ever_longer_until_a_load_succeeds():
    health = LinkHealth(clock := Clock())

    def waits(event, times):
        return [(event(), health.probe_at - clock.now)[1] for _ in range(times)]

    def relapse():
        health.healed()
        health.went_down("no byte came")

    assert waits(relapse, 10) == [0.25, 0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    assert waits(health.probe_failed, 6) == [0.25, 0.5, 1, 2, 4, 4]
    health.load_succeeded()
    assert waits(relapse, 1) == [0.25]
