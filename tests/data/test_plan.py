import ctypes

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pdmesh import KVLayout, KVPool
from pdmesh.data import plan
from pdmesh.data.plan import Pages, paired_runs, runs, total_bytes
from pdmesh.data.pool import memory_of
from tests.gil import handovers
from tests.pools import LAYOUT, UNEVEN, contents, filled, rearranged, uneven

SMALL = KVLayout(layers=2, kv_heads=3, head_dim=4, block_size=2, dtype="uint8")
orders = st.permutations(["block", "head", "kv", "token"]).map(lambda axes: [*axes, "dim"])
block_lists = st.permutations(range(6))


def pages(pool, blocks, layers=None, heads=None):
    layout = pool.layout
    return Pages(
        memory_of(pool).geometry, layers or range(layout.layers), np.array(blocks), heads or layout.heads
    )


def move(sent, received, paired):
    """Carry out a plan as a one-sided read does, or as a stream."""
    if paired:
        for (start, length), (end, same_length) in zip(
            *(side.tolist() for side in paired_runs(sent, received)), strict=True
        ):
            assert length == same_length
            ctypes.memmove(end, start, length)
    else:
        order = sent.geometry.order
        stream = b"".join(ctypes.string_at(*run) for run in runs(sent, order).tolist())
        for address, length in runs(received, order).tolist():
            ctypes.memmove(address, stream[:length], length)
            stream = stream[length:]
        assert not stream


@settings(derandomize=True, deadline=None, max_examples=150)
@given(orders, orders, block_lists, block_lists, st.integers(1, 6), st.integers(1, 3), st.booleans())
def test_a_plan_moves_what_indexing_would(theirs, ours, blocks, into, count, heads, paired):
    source, destination = rearranged(filled(SMALL, 6), theirs), rearranged(KVPool(SMALL, 6), ours)
    blocks, into = blocks[:count], into[:count]
    sent, received = (
        pages(source, blocks, heads=range(3 - heads, 3)),
        pages(destination, into, heads=range(heads)),
    )
    move(sent, received, paired)
    expected = torch.zeros_like(contents(destination))
    expected[:, into, :heads] = contents(source, blocks)[:, :, 3 - heads :]
    assert torch.equal(contents(destination), expected)


@pytest.mark.parametrize(("batch", "max_batched"), [(1, 999), (4, 999), (13, 999), (4, 1)])
@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("paired", [False, True])
def test_batches_change_no_byte(monkeypatch, batch, max_batched, heads, paired):
    monkeypatch.setattr(plan, "BATCH", batch)
    monkeypatch.setattr(plan, "MAX_BATCHED", max_batched)
    source, destination = filled(SMALL, 12), KVPool(SMALL, 12)
    blocks, into = [9, 2, 3, 4, 5, 6, 0, 10, 11], [0, 1, 2, 3, 4, 8, 9, 10, 11]
    sent = pages(source, blocks, heads=range(heads))
    move(sent, pages(destination, into, heads=range(heads)), paired)
    expected = torch.zeros_like(contents(destination))
    expected[:, into, :heads] = contents(source, blocks)[:, :, :heads]
    assert torch.equal(contents(destination), expected)
    assert total_bytes(runs(sent, sent.geometry.order)) == sent.nbytes


@pytest.mark.parametrize(("layers", "blocks"), [(32, 256), (1, 16384)])
def test_a_plan_of_thousands_of_pieces_keeps_the_gil(layers, blocks):
    pool = KVPool(KVLayout(layers=layers, kv_heads=1, head_dim=4, block_size=2), blocks)
    scattered = pages(pool, np.random.default_rng(0).permutation(blocks))
    in_order = pages(pool, range(blocks))

    def make_plans():
        for _ in range(20):
            total_bytes(runs(scattered, scattered.geometry.order))
            paired_runs(scattered, in_order)
            paired_runs(in_order, in_order)

    make_plans()
    assert handovers(make_plans) == 0


def test_neighbours_merge_within_a_layer():
    pool, page = KVPool(LAYOUT, 8), LAYOUT.page_bytes
    order = memory_of(pool).geometry.order
    whole_layers = [[pool.layer(layer).data_ptr(), 8 * page] for layer in range(LAYOUT.layers)]
    assert runs(pages(pool, range(8)), order).tolist() == whole_layers
    assert runs(pages(pool, [2, 3, 4, 0], range(1)), order)[:, 1].tolist() == [3 * page, page]
    theirs, _ = paired_runs(pages(pool, [2, 3, 4, 0], range(1)), pages(pool, [5, 6, 0, 1], range(1)))
    assert theirs[:, 1].tolist() == [2 * page, page, page]


def test_like_strides_move_whole_halves_even_with_tokens_before_heads():
    pool = rearranged(KVPool(LAYOUT, 8), ["kv", "block", "token", "head", "dim"])
    theirs, _ = paired_runs(pages(pool, [5, 2]), pages(pool, [0, 6]))
    assert set(theirs[:, 1]) == {LAYOUT.page_bytes // 2}


forms = st.just("packed") | st.permutations(["block", "head", "token"]).map(
    lambda axes: " ".join(axes) + " dim"
)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(forms, forms, block_lists, block_lists, st.integers(1, 6), st.integers(1, 4), st.booleans())
def test_so_does_a_plan_whose_k_and_v_differ_in_size(theirs, ours, blocks, into, count, heads, paired):
    (source, sent), (destination, received) = (
        uneven(filled(UNEVEN, 6), theirs),
        uneven(KVPool(UNEVEN, 6), ours),
    )
    blocks, into = blocks[:count], into[:count]
    move(
        pages(source, blocks, heads=range(4 - heads, 4)), pages(destination, into, heads=range(heads)), paired
    )
    expected = torch.zeros_like(received())
    expected[:, into, :heads] = sent()[:, blocks, 4 - heads :]
    assert torch.equal(received(), expected)


def test_k_and_v_of_different_sizes_merge_as_far_as_they_are_neighbours():
    pool, page = KVPool(UNEVEN, 8), UNEVEN.page_bytes
    theirs, _ = paired_runs(pages(pool, [2, 3, 4, 0], range(1)), pages(pool, [5, 6, 0, 1], range(1)))
    assert theirs[:, 1].tolist() == [2 * page, page, page]
    pair, _ = uneven(pool, "block token head dim")
    theirs, _ = paired_runs(pages(pair, [2], range(1)), pages(pair, [5], range(1)))
    assert theirs[:, 1].tolist() == [page * 12 // 19, page * 7 // 19]
