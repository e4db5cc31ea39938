"""`pdmesh plan` and `pdmesh bench profile`."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from pdmesh.cli import main
from pdmesh.planner.profile import read_profile
from tests.planner.fleets import PROFILE, conversations, trace, write

ENTRIES = conversations(0, 40, run=512, rate=5)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "trace.jsonl", ENTRIES)


def run(*arguments, status=0, **options):
    result = CliRunner().invoke(
        main, ["plan", "--set", "cache.block_size=512", *map(str, arguments)], **options
    )
    assert result.exit_code == status, result.output
    return result


def report(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def test_a_plan_is_a_table_or_json_and_loads_no_torch(path):
    check = "import pdmesh.cli, sys; pdmesh.cli.main(standalone_mode=False); sys.exit('torch' in sys.modules)"
    command = [sys.executable, "-c", check, "plan", path, "--prefill", "2", "--set", "cache.block_size=512"]
    table, found = subprocess.check_output(command, text=True), report(path, "--prefill", 2)
    assert (found["requests"], found["prompt_tokens"]) == (40, sum(each.input_length for each in ENTRIES))
    for text in (
        "2 prefill + 1 decode",
        "Link load",
        f"{found['cached_tokens']:,} tokens",
        "0.1 ms a prefill",
        "128.0 KiB of KV",
    ):
        assert text in table


def test_every_spelling_of_eight_caches_is_the_same(path):
    spellings = ["--prefill 8", "--prefill 8 --decode 3", "--both 8", "--decode 8", "--devices 8"]
    first, *others = (report(path, "--cache-only", *each.split()) for each in spellings)
    assert len(first["nodes"]) == 8
    assert others == [first] * 4
    assert len(report(path, "--cache-only")["nodes"]) == 1
    assert "The busiest of 8 nodes" in run(path, "--cache-only", "--both", 8).stdout


def test_a_vast_pool_costs_nothing(path):
    vast = report(path, "--cache-only", "--set", f"cache.blocks={2**31 - 1}")
    assert vast["cached_tokens"] == report(path, "--cache-only")["cached_tokens"] > 0


def test_the_trace_is_scaled_and_may_be_piped(path):
    with open(path) as file:
        piped = report("-", "--requests", 10, "--input-scale", 2, "--copies", 3, input=file.read())
    assert (piped["requests"], piped["prompt_tokens"]) == (30, 6 * sum(e.input_length for e in ENTRIES[:10]))
    assert report(path, "--speed", 0.01)["seconds"] > 100 * ENTRIES[-1].at - 1


def test_a_search_says_whether_to_split_and_draws_it(tmp_path):
    path = write(tmp_path / "t.jsonl", trace(*((at / 4, 4000, 80) for at in range(30))))
    found = report(path, "--devices", 4, "--slo-gap-ms", 50, "--chart", tmp_path / "chart.svg")
    assert (found["split"], found["met_slo"], [each["prefill"] for each in found["tried"]]) == (
        (True, 30, [1, 2, 3, 0])
    )
    assert len(ElementTree.parse(tmp_path / "chart.svg").findall("{*}circle")) == 3
    assert "The best split is 2 prefill + 2 decode" in run(path, "--devices", 4, "--slo-gap-ms", 50).stdout
    assert "Not splitting is better" in run(path, "--devices", 2, "--slo-gap-ms", 1000).stdout
    assert "No request meets" in run(path, "--devices", 2, "--slo-ttft-ms", 1).stdout
    assert "cannot be split" in run(path, "--devices", 1, "--slo-gap-ms", 1000).stdout


def test_a_profile_s_words_stay_text_and_refusals_are_shown(path, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(PROFILE | {"model": "[/red]\x1b[2J"}))
    shown = run(path, "--profile", tmp_path / "p.json", "--link-gbit", 25).stdout
    for text in ("[/red][2J", "refused with InvalidRequest", "8 blocks of 512", "25 Gbit/s"):
        assert text in shown


def test_no_setting_is_ignored_silently(path, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(PROFILE))
    assert "ignored" not in run(path, "--profile", tmp_path / "p.json").stderr
    assert "ignored" in run(path, "--profile", tmp_path / "p.json", "--model", "./other").stderr
    assert "no host, disk or store tier" in run(path, "--set", "cache.host_blocks=9").stderr


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("--devices 4 --prefill 1", 2, "chooses the split"),
        ("--chart c.svg", 2, "needs --devices"),
        ("--devices 2 --chart /no/such/c.svg", 2, "not a folder"),
        ("--decode 0", 1, "at least one node"),
        ("--cache-only --both 0", 1, "at least one node"),
        ("--profile /no/such.json", 1, "cannot read the profile"),
    ],
)
def test_bad_arguments_name_the_cause(path, arguments, status, cause):
    assert cause in run(path, *arguments.split(), status=status).stderr


@pytest.mark.system
def test_a_profile_of_the_sim_engine_is_no_quicker_than_its_settings(path, tmp_path):
    output = tmp_path / "profile.json"
    settings = ["sim.prefill_time_per_token=1", "sim.inter_token_latency=2", "cache.blocks=40"]
    command = [sys.executable, "-m", "pdmesh", "bench", "profile", "--engine", "sim", "--seconds", "1"]
    printed = subprocess.check_output([*command, "--json", "-o", output, *(f"--set={s}" for s in settings)])
    profile = read_profile(output)
    assert (printed.decode(), profile.pool_tokens, profile.kv_bytes_per_token) == (
        profile.to_json(),
        640,
        512,
    )
    assert all(point.ms >= point.tokens for point in profile.prefill)
    assert report(path, "--profile", output, "--input-scale", 0.05)["failed"] == 0
