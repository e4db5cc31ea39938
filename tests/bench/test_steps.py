"""The timing of an engine's steps."""

import msgspec
import pytest

from pdmesh.bench.steps import StepTimer
from pdmesh.config.sources import as_config
from pdmesh.engine.engine import Engine


@pytest.mark.parametrize("seconds", [1000, 1], ids=["with time to spare", "on a slow machine"])
async def test_each_point_times_the_step_that_it_names(seconds):
    limits = {"scheduler.token_budget": 24, "scheduler.max_running": 3, "cache.prefix_caching": False}
    config = as_config({"model.engine": "sim", "cache.blocks": 40, **limits})
    async with Engine.load(config) as engine:
        seen, forward = set(), engine.runner.forward

        def watched(step, on_layer):
            seen.add((sum(step.counts), step.sequences[-1].computed, bool(step.decodes)))
            return forward(step, on_layer)

        engine.runner.forward = watched
        steps = StepTimer(engine, config, lambda line: None)
        steps.now = iter(range(10**6)).__next__
        prefill, decode = await steps.measure(seconds)
        assert engine.stats().held == 0
    assert [point[:2] for point in map(msgspec.structs.astuple, prefill)] == [
        *((tokens, 0) for tokens in (8, 16, 24)),
        *((24, context) for context in (128, 512)),
    ]
    assert {(point.tokens, point.context, False) for point in prefill} <= seen
    assert [(point.tokens, point.context) for point in decode] == [(1, 8), (2, 8), (3, 8), (2, 128), (2, 256)]
