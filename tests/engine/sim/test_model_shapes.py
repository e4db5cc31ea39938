import json

import pytest

from pdmesh import ConfigError
from pdmesh.config.sources import as_config
from pdmesh.engine.sim.model_shapes import layout_of

GQA = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
GPT2 = {"n_layer": 12, "n_head": 12, "n_embd": 768}


def shape(name, **settings):
    layout = layout_of(as_config({"sim.model_config": name, **settings}))
    return layout.layers, layout.kv_heads, layout.head_dim, layout.dtype


@pytest.fixture
def saved(tmp_path):
    def save(table, encoding="utf-8"):
        (tmp_path / "config.json").write_text(
            table if isinstance(table, str) else json.dumps(table), encoding
        )
        return tmp_path

    return save


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (GQA, (32, 8, 128)),
        (GQA | {"head_dim": 256}, (32, 8, 256)),
        (GQA | {"head_dim": None, "num_key_value_heads": None}, (32, 32, 128)),
        (GQA | {"num_hidden_layers": "32", "hidden_size": 4096.0}, (32, 8, 128)),
        ({"hidden_size": 1152, "text_config": GQA, "vision_config": GPT2}, (32, 8, 128)),
        ({"thinker_config": {"text_config": GQA}}, (32, 8, 128)),
        (GPT2, (12, 12, 64)),
        (GPT2 | {"multi_query": True}, (12, 1, 64)),
        (GPT2 | {"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 4}, (12, 4, 64)),
        (
            GPT2 | {"multi_query_attention": True, "multi_query_group_num": 2, "kv_channels": 128},
            (12, 2, 128),
        ),
        ({"n_layers": 40, "n_heads": 48, "d_model": 6144, "attn_config": {"kv_n_heads": 8}}, (40, 8, 128)),
        (GQA | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128}, (32, 1, 288)),
        (
            GQA | {"layer_types": ["linear_attention", "sliding_attention", "mamba", "full_attention"]},
            (2, 8, 128),
        ),
        (GQA | {"attn_layer_period": 8}, (4, 8, 128)),
        ({"text_config": {"model_type": "gemma3_text", "num_hidden_layers": 34}}, (34, 4, 256)),
    ],
)
def test_a_layout_comes_from_any_family_of_config(saved, table, expected):
    assert shape(saved(table))[:3] == expected


def test_the_dtype_is_the_models_and_keys_override_the_file(saved):
    folder = saved({"torch_dtype": "float16", "text_config": GQA}, "utf-16")
    assert shape(folder / "config.json") == (32, 8, 128, "float16")
    assert shape(folder, **{"sim.layers": 4, "model.dtype": "float32"}) == (4, 8, 128, "float32")


def test_a_hub_name_fetches_only_the_config(saved, monkeypatch):
    asked = []
    path = saved(GPT2) / "config.json"
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *what: asked.append(what) or path)
    assert shape("someone/model")[:3] == (12, 12, 64)
    assert asked == [("someone/model", "config.json")]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("{", "line 1"),
        ("[]", "not a JSON object"),
        ("[" * 100_000, "recursion"),
        ({"hidden_size": 8}, "no num_hidden_layers"),
        (GQA | {"num_key_value_heads": [8, 4]}, "num_key_value_heads is .* not a positive integer"),
        (GQA | {"layer_types": ["mamba"]}, "no layer keeps a KV cache"),
    ],
    ids=range(6),
)
def test_a_config_that_gives_no_layout_says_why(saved, table, cause):
    with pytest.raises(ConfigError, match=cause):
        shape(saved(table))


def test_a_missing_file_is_not_sought_on_the_hub():
    with pytest.raises(ConfigError, match="No such file"):
        shape("nowhere/config.json")
