"""The model's identity."""

import json
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from pdmesh.integrations.vllm.identity import drafter_id, model_id


def saved(folder, shards=("ab",), config=None, **changes):
    folder.mkdir(parents=True)
    weights = {"a": torch.arange(9000.0), "b": torch.ones(3), **changes}
    for shard in shards:
        save_file({name: weights[name] for name in shard}, folder / f"{shard}.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"rms_norm_eps": 1e-5, **(config or {})}))
    return str(folder)


def identity(model, name=None, **fields):
    plain = dict.fromkeys(["model_weights", "revision", "quantization", "hf_text_config", "hf_overrides"])
    return model_id(SimpleNamespace(model=model, **plain | {"dtype": torch.float32} | fields), name)


def test_the_same_files_are_the_same_model_wherever_they_lie(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    expected = identity(saved(tmp_path / "whole"))
    sharded = saved(tmp_path / "sharded", "ba", {"_name_or_path": "elsewhere"})
    (tmp_path / "sharded/unused.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    saved(tmp_path / "models--maker--model/snapshots" / (commit := "c" * 40))
    assert identity(sharded) == identity("maker/model", revision=commit) == expected


def test_whatever_changes_the_kv_changes_the_identity(tmp_path):
    folder = saved(tmp_path / "model")
    identities = [
        identity(folder),
        identity(folder, dtype=torch.float16),
        identity(folder, quantization="fp8"),
        identity(folder, hf_overrides={"rms_norm_eps": 1}),
        identity(folder, hf_text_config=SimpleNamespace(rope_parameters={"rope_theta": 5})),
    ]
    for change in ({"a": -torch.arange(9000.0)}, {"b": torch.zeros(3)}, {"config": {"rms_norm_eps": 1}}):
        shutil.rmtree(folder)
        identities.append(identity(saved(tmp_path / "model", **change)))
    assert len(set(identities)) == len(identities)


def test_a_name_stands_in_for_files_that_are_not_here(tmp_path):
    folder = saved(tmp_path / "model")
    assert identity(folder, model_weights="s3://models/a") == "model=s3://models/a dtype=float32"
    assert identity(folder, "mine") == "model=mine dtype=float32"


def test_a_drafter_is_known_by_its_method_and_its_files(tmp_path):
    plain = dict.fromkeys(["model_weights", "revision", "quantization", "hf_text_config", "hf_overrides"])
    target, first, second = (
        SimpleNamespace(model=saved(tmp_path / str(n), b=torch.full([3], n)), dtype=torch.float32, **plain)
        for n in range(3)
    )

    def drafter(method, model):
        return drafter_id(
            SimpleNamespace(method=method, draft_model_config=model, target_model_config=target), None
        )

    assert drafter_id(None, None) == drafter("ngram", target) == ""
    assert len({"", drafter("eagle", first), drafter("eagle", second), drafter("eagle3", first)}) == 4
