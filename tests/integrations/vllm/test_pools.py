"""How vLLM's tensors become pools."""

import pytest
import torch

import pdmesh
from tests.integrations.vllm.fakes import AttentionSpec, MambaSpec, MLAAttentionSpec, group, rank_cache

SPEC = AttentionSpec()


def stage(specs, **ranks):
    tensors = {name: torch.zeros(4, spec.num_heads, spec.num_states, 8) for name, spec in specs.items()}
    return rank_cache(tensors, group(specs), **ranks)


def layouts(cache, *stages):
    pools = cache.pools([each.layers for each in stages or [cache]])
    return {name: each.pool.layout for name, each in pools.items()}


def test_a_uniform_model_has_the_layout_that_every_release_gives_it():
    assert layouts(stage({"a": SPEC, "b": SPEC})) == {
        "": pdmesh.KVLayout(
            layers=2,
            kv_heads=4,
            head_dim=4,
            block_size=8,
            dtype="float32",
            page_format="vllm-0.35 backend=TEST kv_cache_dtype=auto",
        )
    }


def test_layers_that_share_kv_move_once_but_groups_that_overlay_each_other_all_move():
    tensor = torch.zeros(2, 8, 4, 4, 8)
    tensors = {"a": tensor[0], "b": tensor[1], "c": tensor[1], "d": tensor[0]}
    full, window = group(dict.fromkeys("abc", SPEC)), group({"d": SPEC}, "SlidingWindowManager", 5)
    assert layouts(rank_cache(tensors, full))[""].layers == 2
    assert {name: each.layers for name, each in layouts(rank_cache(tensors, full, window)).items()} == {
        "a": 2,
        "d": 1,
    }


@pytest.mark.parametrize(
    ("spec", "sharing", "kv_heads"),
    [
        (AttentionSpec(num_heads=2), "heads", 8),
        (AttentionSpec(num_heads=1, max_tp_shards=2), "heads", 2),
        (MLAAttentionSpec(num_heads=1, max_tp_shards=1), "replicated", 1),
        (MLAAttentionSpec(num_heads=1, max_tp_shards=1, state_content_bytes=32), "replicated", 1),
        (AttentionSpec(num_heads=2, num_head_slots=2), "opaque", 2),
        (MambaSpec(), "opaque", 1),
        (MambaSpec(tp_replicated=True), "replicated", 1),
    ],
)
def test_each_spec_says_how_ranks_share_it(spec, sharing, kv_heads):
    layout = layouts(stage({"a": SPEC, "b": spec}, tp_size=4))["b"]
    assert (layout.sharing, layout.kv_heads) == (sharing, kv_heads)


def test_stages_name_and_number_a_group_as_an_unstaged_server_does():
    other = AttentionSpec(num_heads=1)
    specs = {"0": SPEC, "1": SPEC, "2": other, "3": SPEC}
    first, second = stage({"0": SPEC, "1": SPEC}), stage({"2": other, "3": SPEC})
    whole = layouts(stage(specs))
    shares = [layouts(each, first, second) for each in (first, second)]
    assert [{name: layout.stage for name, layout in share.items()} for share in shares] == [
        {"0": range(2)},
        {"0": range(2, 3), "2": range(1)},
    ]
    assert {(name, layout.page_format) for share in shares for name, layout in share.items()} == {
        (name, layout.page_format) for name, layout in whole.items()
    }


@pytest.mark.parametrize(("names", "uniform"), [("l.9 l.10", True), ("l.1 l.0", False), ("a.0 b.1", False)])
def test_stages_are_uniform_only_if_their_layers_are_surely_in_order(names, uniform):
    stages = [stage({name: SPEC}) for name in names.split()]
    assert ("" in layouts(stages[1], *stages)) == uniform


def test_a_stage_without_a_cache_is_refused():
    with pytest.raises(pdmesh.ConfigError, match="stage without a KV cache"):
        layouts(first := stage({"a": SPEC}), first, stage({}))
