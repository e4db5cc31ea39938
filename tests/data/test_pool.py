import dataclasses
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from pdmesh import ConfigError, KVLayout, KVPool
from pdmesh.data.memory import HUGE_PAGE
from pdmesh.data.pool import memory_of
from tests.pools import LAYOUT, UNEVEN, filled, rearranged, uneven, untouched

THP = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


def test_an_allocated_pool_is_zeroed_and_has_blocks_then_heads():
    pool = KVPool(LAYOUT, blocks=5)
    assert (pool.layer(2).shape, pool.layer(2).dtype) == ((5, 4, 2, 8, 32), torch.float16)
    assert untouched(pool)


@pytest.mark.skipif(not THP.exists(), reason="this system has no transparent huge pages")
def test_an_allocated_pool_asks_for_huge_pages():
    pool = KVPool(LAYOUT, blocks=512)
    address = pool.layer(0).data_ptr()
    assert address % HUGE_PAGE == 0
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= address < int(end, 16))
    assert "hg" in flags.split()


def test_wrapping_shares_memory_and_shows_blocks_then_heads():
    tensors = [zeros(2, 5, 8, 4, 32) for _ in range(3)]
    pool = KVPool.wrap(LAYOUT, tensors, dims="kv, block, token, head, dim")
    pool.layer(1)[3, 2] = 1
    assert pool.blocks == 5
    assert tensors[1][:, 3, :, 2].all()
    assert tensors[1].count_nonzero() == 2 * 8 * 32


def test_views_of_one_allocation_are_one_region():
    whole = zeros(5, 3, 4, 2, 8, 32)
    (region,) = memory_of(KVPool.wrap(LAYOUT, whole.unbind(1))).regions
    assert (region.address, region.length) == (whole.data_ptr(), whole.nbytes)


def test_opaque_pages_may_interleave_tokens_with_heads():
    layout = dataclasses.replace(LAYOUT, page_format="packed")
    tensors = [zeros(5, 8, 4, 64).transpose(1, 2) for _ in range(3)]
    assert memory_of(KVPool.wrap(layout, tensors)).geometry.order == (1, 2, 0)
    latent = KVLayout(layers=1, kv_heads=1, head_dim=72, page_bytes=16 * 72 * 2, page_format="mla")
    pool = KVPool.wrap(latent, [zeros(5, 16, 72, dtype=torch.bfloat16)], dims=["block", "token", "dim"])
    assert pool.layer(0).shape == (5, 1, 16, 72)


@pytest.mark.parametrize(
    ("layers", "dims", "complaint"),
    [
        ([zeros(5, 4, 2, 8, 32)] * 2, None, "3 layers, but 2"),
        ([zeros(5, 4, 2, 8, 32, dtype=torch.bfloat16)] * 3, None, "not of the layout's dtype"),
        ([zeros(2, 5, 8, 4, 32)] * 3, None, "name its axes with dims="),
        ([zeros(5, 4, 2, 8, 16)] * 3, None, "pages of 2048 bytes"),
        ([zeros(5, 4, 2, 32, 8).transpose(3, 4)] * 3, None, "would need a copy"),
        ([zeros(5, 4, 2, 8, 64)[..., ::2]] * 3, None, "would need a copy"),
        ([zeros(1, 4, 2, 8, 32).expand(5, -1, -1, -1, -1)] * 3, None, "would need a copy"),
        ([zeros(5, 4, 2, 8, 32), zeros(5, 4, 2, 8, 32), zeros(6, 4, 2, 8, 32)], None, "layer 2 differs"),
        ([zeros(5, 4, 2, 8, 32)] * 3, "block head kv token", "each of the tensor's 5 axes"),
        ([zeros(5, 4, 2, 8, 32)] * 3, "block head token kv dim", '"token" has size 2'),
        ([zeros(5, 4, 2, 8, 32).to("meta")] * 3, None, "not on meta"),
        ([zeros(5, 4, 2, 8, 32)] * 3, None, "share memory: give each only once"),
        ([(zeros(5, 4, 8, 32),) * 2 for _ in range(3)], None, "share memory: give each only once"),
        (zeros(7, 4, 2, 8, 32).unfold(0, 5, 1).movedim(-1, 1), None, "share memory: give each only once"),
        (zeros(3, 5, 4, 8, 2, 32), None, r"not \[block, head, 2, 8, 32\]"),
        (zeros(3, 5, 4, 2, 32, 8), None, r"not \[block, head, 2, 8, 32\]"),
        ([tuple(zeros(2, 5, 4, 32, 8)) for _ in range(3)], None, r"not \[block, head, 8, 32\]"),
        (dict(enumerate(zeros(3, 5, 4, 2, 8, 32))), None, "as a list, not as dict"),
        (list(zeros(3, 5, 4, 2, 8, 32).numpy()), None, "not ndarray"),
    ],
)
def test_what_cannot_be_wrapped_is_refused_with_the_cause(layers, dims, complaint):
    with pytest.raises(ConfigError, match=complaint):
        KVPool.wrap(LAYOUT, layers, dims=dims)


@pytest.mark.parametrize(
    "layers",
    [
        zeros(3, 5, 4, 512),
        zeros(3, 5, 4, 2, 8, 64, dtype=torch.uint8),
        [tuple(zeros(2, 5, 4, 8, 32)) for _ in range(3)],
        [tuple(zeros(2, 5, 4, 256)) for _ in range(3)],
    ],
    ids=["flat", "bytes", "pairs", "flat pairs"],
)
def test_shapes_that_leave_no_doubt_need_no_dims(layers):
    assert KVPool.wrap(LAYOUT, layers).blocks == 5


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [((LAYOUT, 8.0), "whole number"), ((LAYOUT, 8, "gpu"), "not a device"), (({}, 8), "needs a KVLayout")],
)
def test_a_pool_names_an_argument_of_the_wrong_kind(arguments, complaint):
    with pytest.raises(ConfigError, match=complaint):
        KVPool(*arguments)


def test_a_checksum_ignores_strides_and_sees_every_byte():
    pool, blocks, heads = filled(), np.array([9, 2]), range(1, 3)
    before = memory_of(pool).checksum(blocks, heads)
    assert (
        memory_of(rearranged(pool, ["kv", "block", "token", "head", "dim"])).checksum(blocks, heads) == before
    )
    assert memory_of(pool).checksum(blocks[::-1].copy(), heads) != before
    pool.layer(2).view(torch.uint8)[2, 2, 1, 7, 63] ^= 1
    assert memory_of(pool).checksum(blocks, heads) != before


def test_padded_pages_are_wrapped_where_they_lie():
    layout = KVLayout(layers=2, kv_heads=1, head_dim=1, dtype="int8", page_bytes=1000, sharing="opaque")
    padded = zeros(2, 5, 1, 1, 4096, dtype=torch.int8)
    pool = KVPool.wrap(layout, padded[..., :1000])
    geometry = memory_of(pool).geometry
    assert (geometry.bases[1][0], geometry.block_stride) == (padded[1].data_ptr(), 4096)


@pytest.mark.parametrize("form", ["packed", "block token head dim"])
def test_a_checksum_of_k_and_v_of_different_sizes_ignores_their_form(form):
    pool, blocks, heads = filled(UNEVEN), np.array([9, 2]), range(1, 3)
    expected = zlib.crc32(pool.layer(1)[blocks, 1:3].numpy().tobytes())
    for each in (pool, uneven(pool, form)[0]):
        assert memory_of(each).checksum(blocks, heads, range(1, 2)) == expected


@pytest.mark.parametrize(
    ("layer", "dims", "complaint"),
    [
        (
            lambda: (zeros(5, 4, 4, 7), zeros(5, 4, 4, 12)),
            None,
            "half pages of 224 bytes; the layout's have 384",
        ),
        (
            lambda: (zeros(5, 4, 4, 12),) * 2,
            "block head token dim",
            '"dim" has size 12, but the layout says 7',
        ),
        (lambda: (zeros(5, 4, 4, 12), zeros(6, 4, 4, 7)), None, "differs from layer 0 in its blocks"),
        (lambda: (zeros(5, 4, 4, 12), zeros(1, 4, 4, 7).expand(5, -1, -1, -1)), None, "would need a copy"),
        (lambda: (k := zeros(5, 4, 4, 12), k[..., :7]), None, "share memory"),
        (lambda: zeros(5, 4, 19, 4), None, r"not \[block, head, 4, 19\]"),
    ],
)
def test_k_and_v_of_different_sizes_must_each_fit(layer, dims, complaint):
    with pytest.raises(ConfigError, match=complaint):
        KVPool.wrap(UNEVEN, [layer(), layer()], dims)
