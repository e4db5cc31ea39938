"""Each family's kind of cache, through vLLM's real planner, scheduler and tensors, around a stand-in."""

import pytest

import pdmesh

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

PROMPT = list(range(1, 151))
PACKED = {"order": "BLHNC"}  # which vLLM needs for groups of unlike pages
V4 = (
    "latent window",
    "compressed",
    "indexer",
    "compressor",
    "latent window",
    "compressed more",
    "compressor",
)
FAMILIES = {
    "Gemma 3": {"layers": ("window", "window", "full") * 2},
    "all windows": {"layers": ("window", "window")},
    "Gemma 4": {"layers": ("window", "window", "wide") * 2},
    "Gemma 4, one table": {
        "layers": ("window", "wide") * 2,
        "flags": {"disable_hybrid_kv_cache_manager": True},
    },
    "Llama 4": {"layers": ("chunk", "chunk", "full")},
    "Nemotron-H": {"layers": ("state", "state", "full", "state", "state", "full", "state")},
    "states, no prefix cache": {"layers": ("state", "full"), "caching": False},
    "states, split blocks": {"layers": ("state", "full"), "block_size": 64, "kernel_block_size": 16},
    "states and windows": {"layers": ("state", "window", "full")},
    "states, a drafter": {"layers": ("state", "full", "full"), "drafts": 2},
    "Kimi-Linear": {"layers": ("state", "state", "mla")},
    "Mamba 2": {"layers": ("state", "state")},
    "DeepSeek V3.2": {"layers": ("mla", "indexer") * 2},
    "DeepSeek V4": {"layers": V4, **PACKED},
    "DeepSeek V4.1": {"layers": ("replayed window", "compressed", "indexer", "ring") * 2, **PACKED},
    "MLA, a GQA drafter": {"layers": ("mla", "mla", "draft")},
    "a DFlash drafter": {"layers": ("full", "draft window")},
    "windows, a drafter": {"layers": ("window", "full", "draft"), "drafts": 3, **PACKED},
}
families = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def server(engine, family):
    return lambda **options: engine(**{"blocks": 400, **FAMILIES[family], **options})


def recomputed(family):
    return max(1, FAMILIES[family].get("drafts", 0))


@families
def test_prompts_at_and_between_block_boundaries(server, family):
    prefill, decode, last = server(), server(), recomputed(family)
    for length in (1, 2, 5, 32, 33, 34, 49, 65, 71, 72, 73, 128, 129, 130):
        prompt = [length, *range(length - 1)]
        assert decode.decode(prompt, prefill.prefill(prompt), max_tokens=2) == min(length, last), length
    assert decode.seen.keys() == {"loaded"}


@families
def test_partial_hits(server, family):
    prefill, decode = server(), server()
    for warm, cached, length in [(decode, 65, 66), (decode, 70, 150), (decode, 129, 140), (prefill, 70, 90)]:
        prompt = [length, *PROMPT][:length]
        warm.decode(prompt[:cached], None, max_tokens=1)
        assert decode.decode(prompt, prefill.prefill(prompt), max_tokens=2) <= recomputed(family), length
        for stop in (65, 129):  # what the load left in the prefix cache must be right too
            decode.decode([*prompt[:stop], 7], None, max_tokens=1)
    assert decode.seen.keys() == {"loaded"}


@families
def test_stages_and_staging(server, family):
    layers = len(FAMILIES[family]["layers"])
    staged = {"force_staging": True, "staging_mib": 0.2}
    pipelined, whole = server(stages=(1, layers - 1), **staged), server()
    assert whole.decode(PROMPT, pipelined.prefill(PROMPT)) == recomputed(family)
    assert pipelined.decode(PROMPT[::-1], whole.prefill(PROMPT[::-1])) == recomputed(family)


@pytest.mark.parametrize("family", ["Gemma 3", "Nemotron-H", "DeepSeek V3.2", "DeepSeek V4.1"])
def test_a_lapsed_lease_and_an_abort(server, rig, family, monkeypatch):
    monkeypatch.setattr("pdmesh.integrations.vllm.worker.OFFER_SECONDS", 0.2)
    brief, lasting, decode = server(lease_seconds=0.2), server(lease_seconds=600), server()
    params = brief.prefill(PROMPT)
    rig.settle(brief)
    assert decode.decode(PROMPT, params) == len(PROMPT)
    assert decode.seen["failed"] == ["LeaseLost"]
    request = decode.add(PROMPT[::-1], lasting.prefill(PROMPT[::-1]))
    decode.step()
    decode.abort(request)
    rig.settle(lasting, decode)
    assert lasting.seen["ended"] == ["released"]


@pytest.mark.parametrize(
    ("layers", "theirs", "ours"),
    [
        (("window", "full", "wide"), 1, 2),
        (("window", "full", "wide"), 2, 1),
        (("mla", "indexer", "draft"), 4, 1),
        (("mla", "indexer", "draft"), 2, 4),
        (("state", "full"), 2, 2),
        (("whole state", "full"), 1, 2),
        (("window", "full"), 4, 4),
    ],
)
def test_each_kind_is_shared_among_ranks_in_its_own_way(engine, rig, layers, theirs, ours):
    prefill = engine(layers=layers, ranks=theirs, stages=(1, len(layers) - 1), lease_seconds=600)
    decode = engine(layers=layers, ranks=ours)
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 1
    rig.settle(prefill, decode)
    assert prefill.seen["ended"] == ["released"] * 2 * theirs


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [((3, 2), (5,)), ((5,), (1, 4)), ((2, 3), (2, 3)), ((1, 1, 3), (3, 2)), ((4, 1), (1, 2, 2))],
)
@pytest.mark.parametrize("kind", ["full", "mla"])
def test_any_stages_to_any(engine, rig, kind, theirs, ours):
    prefill = engine(layers=[kind] * 5, stages=theirs, ranks=2, lease_seconds=600)
    decode = engine(layers=[kind] * 5, stages=ours)
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 1
    rig.settle(prefill, decode)
    assert prefill.seen["ended"] == ["released"] * 2 * len(theirs)


def test_only_a_windows_tail_and_one_state_move(engine):
    prefill, decode = (engine(layers=("window", "state", "full")) for _ in range(2))
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 1
    page = {name: tensor[0].nbytes for name, tensor in decode.workers[0].tensors.items()}
    assert decode.loaded == 2 * page["layers.0.attn"] + page["layers.1.attn"] + 5 * page["layers.2.attn"]


@pytest.mark.parametrize("kind", ["state", "window"])
@pytest.mark.parametrize(("length", "computed"), [(129, 1 + 1 + 1), (150, 1 + 150 + 22)])
def test_other_samples_can_use_a_load_only_if_it_ends_a_block(engine, kind, length, computed):
    prefill, decode, prompt = engine(layers=(kind, "full")), engine(layers=(kind, "full")), PROMPT[:length]
    params = prefill.prefill(prompt)
    decode.run(*[decode.add(prompt, params, name=f"{index}_parent", max_tokens=1) for index in range(3)])
    assert (decode.computed, len(decode.seen["loaded"])) == (computed, 1)


def test_attention_that_is_cached_beyond_the_last_state_does_not_move(engine):
    prefill, decode = (engine(layers=("state", "full")) for _ in range(2))
    decode.decode(other := [*PROMPT[:100], *PROMPT], prefill.prefill(other))  # which leaves no state at 96
    before = decode.loaded
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 1
    state, attention = (tensor[0].nbytes for _, tensor in sorted(decode.workers[0].tensors.items()))
    assert decode.loaded - before == state + 2 * attention


@pytest.mark.parametrize("last", ["draft", "full"], ids=["unlike blocks", "like blocks"])
@pytest.mark.parametrize("cached", [129, 140])
def test_a_group_of_attention_that_is_evicted_before_another(engine, last, cached):
    options = {"layers": ("state", "full", last), "flags": {"prefix_match_unit": 8}}
    prefill, decode = engine(**options), engine(**options)
    decode.decode(PROMPT[:41], None, max_tokens=1)  # which leaves a hit that ends inside a block
    longer, manager = decode.add(PROMPT[:cached], max_tokens=2), decode.scheduler.kv_cache_manager
    while not longer.num_output_tokens:
        decode.step()
    table = manager.get_block_ids(longer.request_id)[-1]
    decode.run(longer)
    manager.block_pool.evict_blocks(set(table[1:]))
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 1


@pytest.mark.parametrize(
    ("theirs", "ours", "error"),
    [
        ({"layers": ("state", "full"), "ranks": 2}, {}, "differs"),
        ({"layers": ("window", "full"), "ranks": 4}, {"ranks": 2}, "kv_heads differs"),
        ({"layers": ("window", "full"), "block_size": 64, "kernel_block_size": 32}, {}, "page_format"),
        ({"layers": ("window", "full")}, {"flags": {"disable_hybrid_kv_cache_manager": True}}, "group"),
        ({"layers": ("mla", "mla")}, {"layers": ("mla", "mla", "draft")}, "group"),
        ({"layers": ("window", "full") * 3, "names": "abcdef"}, {"names": "abedcf"}, "page_format differs"),
        # Lists of layers, which stages interleave.
        ({"layers": ["full"] * 4, "names": ("a0", "b0", "a1", "b1"), "stages": (2, 2)},
         {"names": ("a0", "a1", "b0", "b1")}, "group"),
    ],
)  # fmt: skip
def test_an_unlike_peer_is_refused(engine, caplog, theirs, ours, error):
    prefill, decode = engine(lease_seconds=1, **theirs), engine(**{"layers": theirs["layers"], **ours})
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == len(PROMPT)
    assert decode.seen["failed"] == ["Mismatch"] * len(decode.workers)
    assert error in caplog.text


def test_a_state_is_loaded_whole_or_not_at_all(engine, monkeypatch):
    prefill, decode = engine(layers=("state", "full")), engine(layers=("state", "full"))
    matched = decode.scheduler.connector.get_num_new_matched_tokens

    def whole_blocks(request, cached):
        tokens, _ = matched(request, cached)
        return tokens - tokens % 32, tokens >= 32

    monkeypatch.setattr(decode.scheduler.connector, "get_num_new_matched_tokens", whole_blocks)
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == len(PROMPT)
    drafting = engine(layers=("state", "full"), drafts=2)  # it must compute more than prefill left out
    assert drafting.decode(PROMPT, prefill.prefill(PROMPT)) == len(PROMPT)
    assert (decode.loaded, drafting.loaded) == (0, 0)


def test_a_prompt_that_must_stay_whole_gets_no_ticket(engine):
    prefill, decode = engine(layers=("state", "full")), engine(layers=("state", "full"))
    params = prefill.prefill(PROMPT, sampling={"prompt_logprobs": 1})
    assert (prefill.computed, params["do_remote_prefill"]) == (len(PROMPT), False)
    assert decode.decode(PROMPT, params) == len(PROMPT)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("hidden", "the pages of a HiddenStateCacheSpec"), ("reference window", "under RSWAManager")],
)
def test_what_it_cannot_serve_is_refused_at_start_up(engine, kind, reason):
    with pytest.raises(pdmesh.ConfigError, match=f"PdmeshConnector cannot serve .*{reason}"):
        engine(layers=(kind, kind))
