import pytest

from pdmesh.engine.scheduler.prefill_meter import SAMPLES, PrefillMeter


def measure(meter, tokens, *, overhead=0.02, per_token=1e-4):
    meter.begin(tokens, 100.0)
    meter.end(100.0 + overhead + tokens * per_token)


def test_tiny_prompts_neither_make_a_rate_nor_lower_it():
    meter = PrefillMeter(2048)
    measure(meter, 5)
    assert meter.rate is None
    measure(meter, 2000)
    for tokens in [0, 2, 5, 40, 200] * SAMPLES:
        measure(meter, tokens)
    assert meter.rate == pytest.approx(2000 / 0.22)


def test_a_slow_first_step_is_forgotten_at_the_second():
    meter = PrefillMeter(2048)
    measure(meter, 2000, overhead=30)
    measure(meter, 100, overhead=0)
    assert meter.rate == pytest.approx(10_000)


@pytest.mark.parametrize("tokens", [100, 2000])
@pytest.mark.parametrize("per_token", [1e-5, 1e-2])
def test_the_rate_follows_a_change_of_speed(tokens, per_token):
    meter = PrefillMeter(2048)
    measure(meter, 2000, overhead=0)
    for _ in range(SAMPLES):
        measure(meter, tokens, overhead=0, per_token=per_token)
    assert 1 / 6 < meter.rate * per_token < 6  # short steps only bound it
    for _ in range(SAMPLES):
        measure(meter, 2000, overhead=0, per_token=per_token)
    assert meter.rate == pytest.approx(1 / per_token)


def test_a_prediction_leaves_out_what_the_step_in_flight_has_done():
    meter = PrefillMeter(2048)
    assert meter.seconds_for(3000, 0) is None
    measure(meter, 1000, overhead=0, per_token=1e-3)
    meter.begin(2000, 200.0)
    assert [meter.seconds_for(3000, now) for now in (200.0, 201.5, 300.0)] == pytest.approx([3, 1.5, 1])
    meter.cancel()
    meter.end(900.0)
    assert meter.rate == pytest.approx(1000)
