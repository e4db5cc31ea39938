"""What is refused at start-up, and what is warned of."""

from types import SimpleNamespace

import pytest

import pdmesh
from pdmesh.integrations.vllm import supported
from tests.integrations.vllm.fakes import AttentionSpec, group

LAYER = {"layer0": AttentionSpec()}


class NovelSpec(AttentionSpec): ...


@pytest.mark.parametrize(
    ("parallel", "groups", "name"),
    [
        *(({size: 2}, [group(LAYER)], f"{size}=2") for size in supported.UNSUPPORTED_PARALLELISM),
        ({}, [], "without a KV cache"),
        ({}, [group(LAYER), group(LAYER, "NovelManager")], r"NovelManager \(in layer0\)"),
        ({}, [group({"layer0": NovelSpec()})], "NovelSpec"),
        ({}, [group(LAYER, host_resident=True)], "on the host"),
        ({}, [group(LAYER, enable_kv_transfer=False)], "out of transfers"),
        ({}, [group(LAYER, block_size=16)], "unequal block sizes in one group, 8 and 16"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(parallel, groups, name):
    sizes = SimpleNamespace(**dict.fromkeys(supported.UNSUPPORTED_PARALLELISM, 1) | parallel)
    with pytest.raises(pdmesh.ConfigError, match=name):
        supported.check_supported(sizes, groups)


def warnings(version="0.35.1", policy="recompute", media_gb=0, caching=True):
    config = SimpleNamespace(
        kv_transfer_config=SimpleNamespace(is_kv_consumer=True, kv_load_failure_policy=policy),
        model_config=SimpleNamespace(multimodal_config=SimpleNamespace(mm_processor_cache_gb=media_gb)),
        cache_config=SimpleNamespace(enable_prefix_caching=caching),
    )
    return " ".join(supported.warnings(config, version))


def test_each_warning_has_its_own_cause():
    assert warnings() == warnings(caching=False, media_gb=4) == ""
    assert "tested with vLLM 0.35, and this is vLLM 0.36.0rc1" in warnings("0.36.0rc1")
    assert "kv_load_failure_policy" in warnings(policy="fail")
    assert "names media by a counter" in warnings(caching=False)
