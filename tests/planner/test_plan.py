"""Plans of traces that are small enough to work out on paper, and of random ones."""

import dataclasses

import msgspec
import pytest

import pdmesh
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.planner.costs import ProfileCosts
from pdmesh.planner.mesh import VirtualMesh
from pdmesh.planner.profile import Profile
from pdmesh.planner.scheduler import SkippingScheduler
from pdmesh.planner.slo import Slo, Spread
from pdmesh.planner.traces import token_ids
from tests.planner.fleets import PROFILE, conversations, planned, trace

BOTH = (0, 0, 1)
MS_A_BLOCK = 16 * 512 * 8 / 1e6  # Gbit/s: the link that takes 1 ms for a block of the sim engine's


@pytest.mark.parametrize("fleet", [(1, 1), BOTH])
def test_a_lone_request_takes_its_steps(fleet):
    plan = planned(trace((0, 5000, 101)), fleet)
    assert (plan.ttft_ms, plan.gap_ms) == (Spread(5000, 5000, 5000), Spread(10, 10, 10))
    assert (plan.seconds, plan.output_tokens, plan.met_slo) == (pytest.approx(6), 101, 0)
    assert sum(use.mean for use in plan.busy.values()) == pytest.approx(1)


def test_a_prompt_stalls_a_stream_only_on_the_same_node():
    entries = trace((0, 10, 50), (0.105, 500, 2))
    assert [planned(entries, fleet).gap_ms.max for fleet in (BOTH, (1, 1))] == [510, 10]
    assert [planned(entries, fleet).met_slo for fleet in (BOTH, (1, 1))] == [1, 2]
    assert planned(entries, BOTH, {"scheduler.token_budget": 101}).gap_ms.max == 110


def test_one_slow_gap_in_a_hundred_is_within_the_slo():
    assert [planned(trace((0, 10, n), (0.105, 500, 1)), BOTH).met_slo for n in (100, 101)] == [1, 2]


def test_a_stream_joins_the_batch_at_the_next_step():
    plan = planned(trace((0, 10, 100), (0.1, 13, 2)), settings={"cache.block_size": 512})
    assert plan.gap_ms.max == 17


def test_the_read_overlaps_the_compute():
    entries = trace((0, 160, 2))
    fast, slow = (planned(entries, link_gbit=MS_A_BLOCK / ms) for ms in (4, 40))
    assert fast.gap_ms.max == 10 + 40 / 4  # the last of four layers is left
    assert slow.gap_ms.max == 10 + 400 - 160
    assert fast.ttft_ms.max == slow.ttft_ms.max == 160
    assert (slow.kv_bytes, slow.link_load["decode"].max) == (160 * 512, pytest.approx(400 / 410))


@pytest.mark.parametrize(("fleet", "seconds"), [((2, 2), 1.01), ((1, 2), 2.01), ((2, 1), 2.01)])
def test_reads_share_the_ports_at_both_ends(fleet, seconds):
    plan = planned(trace((0, 160, 2), (0, 160, 2)), fleet, link_gbit=MS_A_BLOCK / 100)
    assert plan.seconds == pytest.approx(seconds)


def test_one_token_moves_no_kv():
    plan = planned(trace((0, 160, 1)))
    assert (plan.kv_bytes, plan.outcomes["split"], plan.gap_ms, plan.busy["decode"].max) == (0, 1, None, 0)


def test_the_sim_keys_set_the_costs():
    settings = {"sim.time_to_first_token": 300, "sim.kv_cache_transfer_latency": 40}
    plan = planned(trace((0, 5000, 3)), settings=settings | {"sim.inter_token_latency_std_dev": 5})
    assert (plan.ttft_ms.max, plan.gap_ms) == (340, Spread(10, 10, 10))


def test_a_cached_prefix_is_neither_computed_nor_moved():
    entries = trace((0, 64, 2, 1, 2, 3, 4), (1, 80, 2, 1, 2, 3, 4, 5))
    plan, cold = planned(entries), planned(entries, settings={"cache.prefix_caching": False})
    assert (plan.cached_tokens, plan.ttft_ms.p50, plan.kv_bytes) == (64, 16, 80 * 512)
    assert (cold.cached_tokens, cold.ttft_ms.max, cold.kv_bytes) == (0, 80, 144 * 512)


def test_a_busy_node_lends_its_prefix_unless_the_read_takes_too_long():
    entries = trace((0, 160, 1, *range(10)), (1, 9000, 1, *range(10)), (1.1, 176, 1, *range(11)))
    plan = planned(entries, (0, 0, 2), link_gbit=MS_A_BLOCK)
    assert (plan.peer_fetches, plan.cached_tokens, plan.kv_bytes) == (1, 320, 160 * 512)
    slow = planned(entries, (0, 0, 2), {"routing.peer_wait_seconds": 0.004}, link_gbit=MS_A_BLOCK)
    assert (slow.peer_fetches, slow.cached_tokens, slow.kv_bytes, slow.ttft_ms.p50) == (0, 160, 64 * 512, 180)


def test_short_prompts_stay_on_the_decode_node():
    plan = planned(trace((0, 99, 2), (1, 100, 2)), settings={"routing.min_split_tokens": 100})
    assert plan.outcomes == {"split": 1, "local": 1, "recomputed": 0}


def test_decode_reserves_before_prefill_starts():
    plan = planned(trace((0, 100, 21), (0, 100, 2)), (2, 1), {"cache.blocks": 8})
    assert plan.ttft_ms.max == 100 + 200 + 100


def test_decode_computes_the_prompt_when_the_hand_off_is_out_of_time():
    plan = planned(trace((0, 160, 2)), settings={"transfer.timeout_seconds": 1}, link_gbit=MS_A_BLOCK / 1000)
    assert (plan.outcomes["recomputed"], plan.ttft_ms.max, plan.output_tokens) == (1, 160, 2)
    assert plan.gap_ms.max == 1000 - 160 + 161
    waiting = {"cache.blocks": 10, "routing.prefill_wait_seconds": 0.05}
    plan = planned(trace((0, 150, 2), (0, 150, 2)), (1, 2), waiting)
    assert (plan.outcomes["recomputed"], plan.ttft_ms.max) == (1, 50 + 150)


def test_refusals_are_counted_by_their_cause():
    limits = {"cache.blocks": 8, "model.max_length": 200, "scheduler.max_waiting": 1}
    plan = planned(trace((0, 190, 11), (0, 120, 10), *[(0, 100, 5)] * 5), (0, 0, 2), limits)
    assert plan.errors == {
        "InvalidRequest: it is longer than the model's 200 tokens (model.max_length)": 1,
        "InvalidRequest: it can never fit in a pool of 128 tokens (cache.blocks)": 1,
        "Overloaded: the queue is full (scheduler.max_waiting is 1)": 1,
    }
    assert (plan.requests, plan.failed, plan.met_slo) == (7, 3, 4)
    assert planned(trace((0, 500, 1)), settings=limits).goodput_per_second == 0


CROWDED = {
    "cache.blocks": 13,
    "scheduler.max_waiting": 6,
    "scheduler.token_budget": 64,
    "routing.prefill_wait_seconds": 0.3,
    "routing.peer_wait_seconds": 0.05,
    "transfer.timeout_seconds": 0.6,
}


@pytest.mark.parametrize("fleet", [(1, 3), (2, 2, 1), (0, 0, 3)])
def test_a_crowded_fleet_ends_empty_and_plans_alike_with_every_step_taken(fleet, monkeypatch):
    monkeypatch.setattr("pdmesh.engine.scheduler.admission.LOOKAHEAD", 0)
    meshes = []
    monkeypatch.setattr(
        "pdmesh.planner.plan.VirtualMesh", lambda *given: meshes.append(VirtualMesh(*given)) or meshes[-1]
    )
    costs, entries = ProfileCosts(msgspec.convert(PROFILE, Profile)), conversations(5, 200, rate=45)
    skipping = planned(entries, fleet, CROWDED, costs=costs, slo=Slo(400, 1000))
    assert skipping.preemptions
    assert 0 < skipping.met_slo < 200 - skipping.failed
    for node in meshes[0].nodes:
        stats = node.scheduler.stats()
        assert (stats.held, stats.running, stats.waiting) == (0, 0, 0)
    assert planned(entries, fleet, CROWDED, costs=costs, slo=Slo(400, 1000)) == skipping

    monkeypatch.setattr(SkippingScheduler, "uneventful", lambda *_: 0)
    stepping = planned(entries, fleet, CROWDED, costs=costs, slo=Slo(400, 1000))
    for name in ("ttft_ms", "met_slo", "cached_tokens", "outcomes", "errors", "preemptions", "output_tokens"):
        assert getattr(skipping, name) == getattr(stepping, name)
    assert skipping.seconds == pytest.approx(stepping.seconds)
    assert dataclasses.astuple(skipping.gap_ms) == pytest.approx(
        dataclasses.astuple(stepping.gap_ms), rel=0.01
    )


def test_the_work_grows_with_events_and_not_with_tokens(monkeypatch):
    steps, finish = [], Scheduler.finish
    monkeypatch.setattr(Scheduler, "finish", lambda *given: steps.append(finish(*given)))
    plan = planned(trace((0, 10, 50_000)), settings={"cache.block_size": 512})
    assert plan.output_tokens == 50_000
    assert len(steps) < 250


async def test_a_real_mesh_caches_and_moves_what_the_plan_says():
    entries, settings = conversations(6, 40, rate=0.01), {"cache.blocks": 24}
    cached = moved = 0
    async with pdmesh.loopback(engine="sim", settings=settings) as mesh:
        for entry in entries:
            prompt = list(token_ids(entry))
            *_, last = [chunk async for chunk in mesh.generate(prompt, max_tokens=entry.output_length)]
            cached, moved = cached + last.usage.cached_tokens, moved + last.handoff.nbytes
    plan = planned(entries, settings=settings)
    assert plan.cached_tokens == cached > 0
    assert plan.kv_bytes == moved


@pytest.mark.parametrize("fleet", [(1, 1), (0, 0, 1)])
@pytest.mark.parametrize("limit", [{"scheduler.max_waiting": 2}, {"scheduler.max_wait_seconds": 1}])
@pytest.mark.parametrize("load", [2, 5])
def test_a_limit_keeps_an_overloaded_fleet_at_its_capacity(fleet, limit, load):
    entries = trace(*[(number * 0.2 / load, 200, 2) for number in range(40 * load)])  # each takes 0.2 s
    plan = planned(entries, fleet, limit, slo=Slo(2000, 2000))
    assert all(error.startswith("Overloaded") for error in plan.errors)
    assert plan.met_slo == plan.requests - plan.failed >= 0.9 * 40
    assert not plan.outcomes["recomputed"]
    assert planned(entries, fleet, slo=Slo(2000, 2000)).met_slo < 0.5 * 40


def test_identical_prompts_are_read_once():
    entries = trace(*[(0, 64, 2, 1, 2, 3, 4)] * 10)
    assert planned(entries).kv_bytes == planned(entries[:1]).kv_bytes * (4 + 9) / 4
