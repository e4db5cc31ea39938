import contextlib
import dataclasses
import inspect

import msgspec
import pytest
import torch

from pdmesh import ConfigError, KVLayout, Manifest, Mismatch
from pdmesh.cache.hashes import root_hash
from pdmesh.layout import NEWER_FIELDS, check_compatible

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
        ({"first_layer": 1}, "do not fit in total_layers 32"),
        ({"first_layer": -1}, "first_layer must be"),
        ({"total_layers": 0}, "total_layers must be"),
        ({"v_head_dim": "64"}, "v_head_dim must be"),
        ({"sharing": "mla"}, "not one of heads, replicated, opaque"),
    ],
)
def test_an_impossible_layout_names_its_fault(change, complaint):
    with pytest.raises(ConfigError, match=complaint):
        dataclasses.replace(LLAMA, **change)


def test_defaults_follow_their_fields_through_a_replace_and_given_values_stay():
    assert dataclasses.replace(LLAMA, layers=4, head_dim=64) == KVLayout(layers=4, kv_heads=8, head_dim=64)
    first = dataclasses.replace(LLAMA, layers=16, total_layers=LLAMA.total_layers)
    assert dataclasses.replace(first, first_layer=16).stage == range(16, 32)
    wide = dataclasses.replace(LLAMA, head_dim=192, v_head_dim=128)
    assert dataclasses.replace(wide, tp_size=8).page_bytes == 16 * (192 + 128) * 2
    assert eval(repr(first)) == first != dataclasses.replace(LLAMA, layers=16)


@pytest.mark.parametrize(("sharing", "heads"), [("replicated", range(8)), ("opaque", range(16, 24))])
def test_heads_that_are_not_shared_out_fit_any_number_of_ranks(sharing, heads):
    assert dataclasses.replace(LLAMA, tp_size=3, tp_rank=2, sharing=sharing).heads == heads


@pytest.mark.parametrize(
    ("ours", "theirs", "field"),
    [
        ({}, {"layers": 8, "first_layer": 24, "total_layers": 32, "tp_size": 2}, None),
        ({"sharing": "replicated"}, {"sharing": "replicated", "tp_size": 3}, None),
        ({}, {"layers": 16}, "layers"),
        ({}, {"total_layers": 64}, "total_layers"),
        ({}, {"sharing": "replicated"}, "sharing"),
        ({}, {"v_head_dim": 64}, "v_head_dim"),
        ({"sharing": "opaque"}, {"sharing": "opaque", "tp_size": 2}, "tp_size"),
    ],
)
def test_stages_and_ranks_of_one_cache_are_compatible_and_nothing_else(ours, theirs, field):
    with pytest.raises(Mismatch, match=f"^group 'g': {field} differs") if field else contextlib.nullcontext():
        check_compatible(dataclasses.replace(LLAMA, **ours), dataclasses.replace(LLAMA, **theirs), "g")


NEWER = [
    {"total_layers": 40},
    {"first_layer": 8, "total_layers": 40},
    {"sharing": "opaque"},
    {"v_head_dim": 64},
]


@pytest.mark.parametrize("newer", [{}, *NEWER])
@pytest.mark.parametrize("page", [{}, {"page_bytes": 4096, "page_format": "mla"}])
def test_a_layout_crosses_the_wire_and_newer_fields_change_its_page_format_there(page, newer):
    layout = dataclasses.replace(LLAMA, tp_size=2, tp_rank=1, **page, **newer)
    manifest = Manifest(address="127.0.0.1:1", layout=layout)
    sent = msgspec.msgpack.decode(manifest.to_bytes())["layout"]
    public = {name for name in inspect.signature(KVLayout).parameters if not name.startswith("_")}
    assert sent.keys() == public - set(NEWER_FIELDS) | newer.keys()
    assert sent["page_format"] == layout.page_format + (" (needs protocol 2)" if newer else "")
    assert Manifest.from_bytes(manifest.to_bytes()) == manifest


def test_newer_fields_give_blocks_other_hashes():
    assert len({root_hash("", dataclasses.replace(LLAMA, **newer)) for newer in [{}, *NEWER]}) == 5


def test_a_users_own_message_may_hold_a_layout():
    assert msgspec.convert({"layers": 32, "kv_heads": 8, "head_dim": 128}, KVLayout) == LLAMA
    stage = dataclasses.replace(LLAMA, first_layer=32, total_layers=64, v_head_dim=64)
    assert msgspec.json.decode(msgspec.json.encode(stage), type=KVLayout) == stage
    with pytest.raises(msgspec.ValidationError, match="layers must be"):
        msgspec.convert({"layers": 0, "kv_heads": 8, "head_dim": 128}, KVLayout)
