import dataclasses

import msgspec
import pytest
import torch

from pdmesh import ConfigError, KVLayout, Manifest

LLAMA = KVLayout(layers=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16)


def test_sizes_follow_from_the_shape_also_after_a_replace():
    assert (LLAMA.dtype, LLAMA.page_bytes, LLAMA.block_bytes) == ("bfloat16", 64 << 10, 2 << 20)
    assert dataclasses.replace(LLAMA, tp_size=2).page_bytes == 32 << 10


@pytest.mark.parametrize(
    ("size", "rank", "heads"), [(1, 0, range(8)), (4, 3, range(6, 8)), (16, 5, range(2, 3))]
)
def test_a_rank_holds_its_share_of_the_heads(size, rank, heads):
    assert dataclasses.replace(LLAMA, tp_size=size, tp_rank=rank).heads == heads


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"dtype": "bf16"}, "not one of"),
        ({"layers": 0}, "layers must be"),
        ({"tp_size": 3}, "cannot be shared"),
        ({"tp_rank": 1}, "not a rank"),
        ({"page_bytes": 100, "page_format": "mla"}, "whole heads"),
        ({"page_bytes": 1024}, "give another page_format"),
        ({"page_bytes": "1024"}, "must be an integer"),
    ],
)
def test_an_impossible_layout_names_its_fault(change, complaint):
    with pytest.raises(ConfigError, match=complaint):
        dataclasses.replace(LLAMA, **change)


@pytest.mark.parametrize("page", [{}, {"page_bytes": 4096, "page_format": "mla"}])
def test_every_public_field_crosses_the_wire_and_no_other(page):
    manifest = Manifest(
        address="127.0.0.1:1", layout=dataclasses.replace(LLAMA, tp_size=2, tp_rank=1, **page)
    )
    public = {field.name for field in dataclasses.fields(KVLayout) if not field.name.startswith("_")}
    assert msgspec.msgpack.decode(manifest.to_bytes())["layout"].keys() == public
    assert Manifest.from_bytes(manifest.to_bytes()) == manifest
