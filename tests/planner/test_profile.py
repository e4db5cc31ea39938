import codecs
import json

import msgspec
import pytest

from pdmesh.errors import ConfigError
from pdmesh.planner.costs import ProfileCosts
from pdmesh.planner.profile import Profile, read_profile
from tests.planner.fleets import PROFILE, planned, trace

CLEAN = msgspec.convert(PROFILE, Profile)


def costs(**changes):
    return ProfileCosts(msgspec.convert(PROFILE | changes, Profile))


def test_a_plan_takes_its_overheads_and_limits_from_the_profile():
    plan = planned(trace((0, 60, 2), (1, 2048, 1)), costs=costs())
    assert plan.ttft_ms.max == 3 + 70
    last_layer, context = 64 * 0.001 / 10, 60 * 0.01
    assert plan.gap_ms.max == pytest.approx(2 + last_layer + 10 + context, abs=0.01)
    assert list(plan.errors) == [
        "InvalidRequest: it is longer than the model's 2,048 tokens (model.max_length)"
    ]


def test_a_stream_slows_as_its_context_grows():
    plan = planned(trace((0, 10, 1001)), (0, 0, 1), {"cache.block_size": 512}, costs=costs())
    assert plan.seconds == pytest.approx(0.023 + sum(10 + 0.01 * at for at in range(10, 1010)) / 1000)


def test_the_fit_finds_the_costs_behind_the_points_and_goes_beyond_them():
    def ms(tokens, context):
        return 5 + 0.5 * tokens + 0.01 * context + 0.001 * tokens * (context + tokens / 2)

    sizes = [(8, 0), (64, 0), (128, 0), (64, 256), (64, 1024)]
    fitted = costs(prefill=[{"tokens": n, "context": c, "ms": ms(n, c)} for n, c in sizes])
    plan = planned(trace((0, 1500, 1)), settings={"scheduler.token_budget": 1000}, costs=fitted)
    assert plan.ttft_ms.max == pytest.approx(3 + ms(1000, 0) + ms(500, 1000), abs=1)


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t").encode(),
        lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
        lambda text: json.dumps(json.loads(text, parse_int=str, parse_float=str)).encode(),
    ],
)
def test_a_profile_reads_alike_however_it_was_saved(tmp_path, saved):
    (tmp_path / "p.json").write_bytes(saved(CLEAN.to_json()))
    assert read_profile(tmp_path / "p.json") == CLEAN


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(PROFILE | {"version": 2, "new": 1}), "it has version 2, and this pdmesh reads 1"),
        (json.dumps(PROFILE | {"link_gbit": 0}), r"\$.link_gbit"),
        (json.dumps(PROFILE | {"request_ms": "nan"}), r"\$.request_ms"),
        (json.dumps(PROFILE | {"decode": []}), r"\$.decode"),
        (json.dumps(PROFILE | {"prefill": [{"tokens": 1, "context": 0, "ms": -1}]}), r"\$.prefill\[0\].ms"),
        (json.dumps(PROFILE | {"link_gbps": 1}), "unknown field `link_gbps`"),
        (json.dumps(PROFILE)[:-9], "truncated"),
        ("[1]", "not a profile"),
        ("[" * 100_000, "recursion"),
    ],
    ids=range(9),
)
def test_a_bad_profile_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(ConfigError, match=f"p.json: .*{cause}"):
        read_profile(tmp_path / "p.json")
