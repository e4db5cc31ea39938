"""Which KV caches the adapter takes, and how it wraps them."""

from types import SimpleNamespace

import pytest
import torch

import pdmesh
from pdmesh.integrations.vllm import cache
from tests.integrations.vllm.fakes import AttentionSpec, MambaSpec, group


def test_layers_that_share_kv_move_once():
    tensor, layers = torch.zeros(2, 8, 4, 4, 8), group(*[AttentionSpec()] * 3)
    tensors = {"layer0": tensor[0], "layer1": tensor[1], "layer2": tensor[1]}
    assert cache.wrap(tensors, layers, kv_heads=4, tp_size=1, tp_rank=0, kernel="").layout.layers == 2


@pytest.mark.parametrize(
    ("parallel", "groups", "name"),
    [
        *(({size: 2}, [group(AttentionSpec())], f"{size}=2") for size in cache.UNSUPPORTED_PARALLELISM),
        ({}, [], "no manager"),
        ({}, [group(AttentionSpec()), group(MambaSpec(), manager="MambaManager")], "MambaManager"),
        ({}, [group(AttentionSpec(), manager="SlidingWindowManager")], "sliding window"),
        ({}, [group(MambaSpec())], "MambaSpec of layer0"),
        ({}, [group(AttentionSpec(tokens_per_state=4))], "tokens_per_state=4"),
        ({}, [group(AttentionSpec(page_size_bytes=576))], "padded"),
        ({}, [group(AttentionSpec(), AttentionSpec(dtype=torch.uint8))], "dtype differs"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(parallel, groups, name):
    sizes = SimpleNamespace(**dict.fromkeys(cache.UNSUPPORTED_PARALLELISM, 1) | parallel)
    with pytest.raises(pdmesh.ConfigError, match=name):
        cache.check_supported(sizes, groups)
