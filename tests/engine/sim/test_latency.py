import statistics

import pytest
from pytest import approx  # noqa: PT013

from pdmesh.config.sources import as_config
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.sequence import Request
from pdmesh.engine.sim.latency import Latency
from pdmesh.request import Sampling

PER_TOKEN = {"prefill_overhead": 10, "prefill_time_per_token": 0.5, "kv_cache_transfer_time_per_token": 0.25}


def model(node="a", jitter=True, **sim):
    return Latency(as_config({"sim": sim, "node.id": node, "scheduler.max_running": 11}), jitter=jitter)


def steps(latency, *lengths, budget=2048, max_tokens=1, loaded=False):
    """The milliseconds of each step that the real scheduler makes of these prompts."""
    scheduler = Scheduler(as_config({"scheduler.token_budget": budget}).scheduler, 256, 16)
    for length in lengths:
        request = Request([1] * length, Sampling(), max_tokens=max_tokens)
        scheduler.add(request)
        if loaded:
            scheduler.reserve(request)
        scheduler.run(request, None, loaded)
    times = []
    while step := scheduler.schedule():
        times.append(latency.step(step) * 1000)
        scheduler.finish(step, [(1, None)] * step.complete)
    return times


def test_nothing_takes_time_until_it_is_set():
    assert steps(model(), 100, max_tokens=2) == [0, 0]
    assert model().transfer(100) == 0


def test_the_constant_forms_replace_the_per_token_ones_unless_they_are_zero():
    constant = model(time_to_first_token=80, kv_cache_transfer_latency=7, **PER_TOKEN)
    assert (*steps(constant, 100), constant.transfer(100)) == approx((80, 0.007))
    per_token = model(time_to_first_token=0, kv_cache_transfer_latency=0, **PER_TOKEN)
    assert (*steps(per_token, 100), per_token.transfer(100)) == approx((60, 0.025))


@pytest.mark.parametrize(
    "sim",
    [{"time_to_first_token": 80, "time_to_first_token_std_dev": 20}, PER_TOKEN | {"prefill_time_std_dev": 9}],
)
def test_chunking_does_not_change_a_prompts_time(sim):
    [whole], chunks = steps(model(seed=1, **sim), 100), steps(model(seed=1, **sim), 100, budget=32)
    assert len(chunks) == 4
    assert sum(chunks) == approx(whole)


def test_prompts_in_a_step_share_their_overhead_and_streams_share_a_gap():
    assert steps(model(inter_token_latency=3, **PER_TOKEN), 100, 20, max_tokens=3) == approx([70, 3, 3])


def test_a_stream_waits_for_the_prompt_in_its_step():
    latency = model(inter_token_latency=3, prefill_time_per_token=1)
    assert steps(latency, 32, 20, budget=32, max_tokens=2) == approx([32, 23, 3])


def test_a_prompt_that_was_handed_over_is_not_charged_again():
    latency = model(time_to_first_token=80, inter_token_latency=3)
    assert steps(latency, 100, max_tokens=2, loaded=True) == approx([0, 3])


def test_load_slows_compute_and_not_transfers():
    latency = model(time_factor_under_load=3, time_to_first_token=10, inter_token_latency=5, **PER_TOKEN)
    assert [latency.load_factor(running) for running in (1, 6, 11)] == [1, 2, 3]
    assert steps(latency, *[4] * 6, max_tokens=2) == approx([20, 10])
    assert latency.transfer(4) == approx(0.001)
    assert [model(time_factor_under_load=3, max_num_seqs=full).load_factor(5) for full in (1, 3, 9)] == [
        1,
        3,
        2,
    ]


@pytest.mark.parametrize(
    ("mean", "deviation", "draw"),
    [
        ("time_to_first_token", "time_to_first_token_std_dev", lambda latency: sum(latency.prefill(1))),
        ("prefill_time_per_token", "prefill_time_std_dev", lambda latency: sum(latency.prefill(1))),
        ("inter_token_latency", "inter_token_latency_std_dev", Latency.gap),
        (
            "kv_cache_transfer_latency",
            "kv_cache_transfer_latency_std_dev",
            lambda latency: latency.transfer(1),
        ),
        (
            "kv_cache_transfer_time_per_token",
            "kv_cache_transfer_time_std_dev",
            lambda latency: latency.transfer(1),
        ),
    ],
)
def test_jitter_is_normal_clamped_and_seeded(mean, deviation, draw):
    def draws(spread=10, seed=1, **options):
        latency = model(seed=seed, **{mean: 100, deviation: spread}, **options)
        return [draw(latency) * 1000 for _ in range(1000)]

    usual = draws()
    assert (statistics.fmean(usual), statistics.stdev(usual)) == approx((100, 10), abs=1)
    assert (min(draws(100)), max(draws(100))) == approx((30, 170))
    assert draws() == usual
    assert usual not in (draws(seed=2), draws(node="b"))
    assert draws(seed=None) != draws(seed=None)
    assert draws(jitter=False) == approx([100] * 1000)
