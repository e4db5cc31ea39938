"""Writes a release's folder. `record` has pytest run this inside the release's tree, for the fixtures."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

import pdmesh
from tests.releases import ROOT, snapshot, stored
from tests.releases.surface import AREAS
from tests.releases.surface.commands import run, served_config
from tests.waiting import until

FOLDER = Path(os.environ["RELEASE_FOLDER"])


@pytest.fixture(autouse=True)
def _the_release_itself_runs():
    assert Path(pdmesh.__file__).is_relative_to(ROOT)


@pytest.mark.parametrize("area", AREAS)
def test_record_the_surface(area, request):
    (FOLDER / "surface").mkdir(exist_ok=True)
    snapshot.save(AREAS[area](request), FOLDER / "surface" / f"{area}.json")


async def test_record_the_caches(tmp_path):
    _save_tiny_model(FOLDER / "model")
    answers = {}
    async with stored.redis_server(tmp_path) as (url, store):
        for engine in stored.ENGINES:
            tiers = {"cache.disk_path": str(FOLDER / "disk"), "cache.store_url": url}
            async with stored.cache_node(engine, FOLDER, tiers) as node:
                answers[engine] = await stored.answers(node)
                blocks = len(answers) * len(stored.SALTS) * stored.BLOCKS
                await until(lambda n=blocks: store.dbsize() == len(list(FOLDER.glob("disk/*/*.kv"))) == n)
        snapshot.save(
            {key.decode(): store.get(key).hex() for key in store.scan_iter()}, FOLDER / "store.json"
        )
    snapshot.save(answers, FOLDER / "answers.json")


def test_record_a_profile():
    costs = ("--set", "sim.prefill_time_per_token=0.01", "--set", "sim.inter_token_latency=1")
    result = run("bench", "profile", "--engine", "sim", *costs, "--seconds", 3, "-o", FOLDER / "profile.json")
    assert result.exit_code == 0, result.output
    lengths = enumerate((20, 300, 3000))
    trace = ({"timestamp": 60_000 * n, "input_length": length, "output_length": 8} for n, length in lengths)
    (FOLDER / "trace.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in trace))
    snapshot.save(stored.planned(FOLDER), FOLDER / "plan.json")


def test_record_the_config_files():
    (FOLDER / "configs").mkdir()
    files = [Path(shutil.copy(file, FOLDER / "configs")) for file in (ROOT / "configs").glob("*.toml")]
    snapshot.save({file.name: served_config("--config", file) for file in files}, FOLDER / "configs.json")


def _save_tiny_model(folder):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=2, max_position_embeddings=64, initializer_range=0.5, **shape
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(32)}, unk_token="w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
