"""Copies between a pool and host buffers, its regions, and pinned memory."""

import dataclasses
import gc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pdmesh import KVPool
from pdmesh.data.device import synchronize
from pdmesh.data.memory import allocate, allocate_host, bytes_at, join_regions, page_shape
from pdmesh.data.pool import memory_of
from tests.pools import LAYOUT, contents, filled, rearranged, untouched

BLOCKS = np.array([7, 0, 31])
FORMS = {
    "one allocation": lambda pool: pool,
    "one for each layer": lambda pool: rearranged(pool, ("kv", "block", "token", "head", "dim")),
    "a pair for each layer": lambda pool: KVPool.wrap(
        pool.layout,
        [[half.clone() for half in pool.layer(layer).unbind(2)] for layer in range(pool.layout.layers)],
    ),
}


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return request.getfixturevalue("gpu").device if request.param == "gpu" else torch.device("cpu")


class CallCounter(TorchDispatchMode):
    calls = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


def host_pages(layout, blocks, device):
    return allocate_host(blocks * layout.block_bytes, device).view(layout.layers, blocks, *page_shape(layout))


@pytest.mark.parametrize("form", FORMS)
def test_pages_go_both_ways_in_as_many_calls_for_many_layers_as_for_few(device, form):
    calls = []
    for layers in (2, 8):
        layout = dataclasses.replace(LAYOUT, layers=layers)
        truth, heads = filled(layout, device=device), range(4)
        source, copy = (memory_of(FORMS[form](pool)) for pool in (truth, KVPool(layout, 32, device)))
        with_gaps, dense = host_pages(layout, 5, device)[:, 1:4], host_pages(layout, 3, device)
        for _ in ("the first time", "counted"):
            with CallCounter() as counter:
                source.gather(range(layers), BLOCKS, heads, dense)
                copy.scatter(range(layers), BLOCKS[::-1], heads, dense)
                copy.gather(range(layers), BLOCKS[::-1], heads, with_gaps)
        calls.append(counter.calls)
        synchronize(device)
        assert torch.equal(with_gaps.flatten(), contents(truth, BLOCKS).flatten())
    assert calls[0] == calls[1]


@pytest.mark.parametrize("form", FORMS)
def test_deterministic_algorithms_get_no_scatter_that_rewrites_the_pool(gpu, monkeypatch, form):
    index_copy = torch.Tensor.index_copy_

    def only_if_dense(rows, *arguments):
        assert rows.is_contiguous(), "CUDA would copy all of it, gaps included, and write that back"
        return index_copy(rows, *arguments)

    truth, copy = filled(device=gpu.device), memory_of(FORMS[form](KVPool(LAYOUT, 32, gpu.device)))
    pages = host_pages(LAYOUT, 3, gpu.device)
    memory_of(truth).gather(range(3), BLOCKS, range(4), pages)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(torch.Tensor, "index_copy_", only_if_dense)
    copy.scatter(range(3), BLOCKS, range(4), pages)
    assert copy.checksum(BLOCKS, range(4)) == memory_of(truth).checksum(BLOCKS, range(4))


@pytest.mark.parametrize("copy", ["gather", "scatter"])
@pytest.mark.parametrize("block", [-1, 32])
def test_a_block_outside_the_pool_is_not_taken_for_one_of_another_layer(copy, block):
    pool = KVPool(LAYOUT, 32)
    pages = host_pages(LAYOUT, 1, pool.device)[1:2]
    with pytest.raises(IndexError, match="outside the pool's 32"):
        getattr(memory_of(pool), copy)(range(1, 2), np.array([block]), range(4), pages)


def test_copies_with_pinned_memory_are_only_queued(gpu):
    pool, pages = KVPool(LAYOUT, 32, gpu.device), host_pages(LAYOUT, 5, gpu.device)
    earlier = gpu.probe()
    memory_of(pool).gather(range(3), BLOCKS, range(4), pages[:, :3])
    memory_of(pool).scatter(range(1, 2), BLOCKS, range(4), pages[1:2, :3])
    assert not earlier.is_set()
    assert untouched(pool)


def test_a_checksum_is_the_same_on_a_gpu(gpu):
    here, there = (memory_of(filled(device=device)) for device in ("cpu", gpu.device))
    assert there.checksum(BLOCKS, range(1, 3)) == here.checksum(BLOCKS, range(1, 3))


@pytest.mark.lazy_gpu_only
def test_pinned_memory_is_as_large_as_asked_and_is_unpinned_with_its_last_view(gpu):
    view = allocate_host(9 << 20, gpu.device)[5:]
    assert gpu.driver.pinned == {view.data_ptr() - 5: 9 << 20}
    gpu.driver.set_device(0)  # it may be freed on any thread
    del view
    gc.collect(0)
    assert not gpu.driver.pinned


def test_allocations_that_touch_are_one_region_only_on_the_host(device):
    size = 32 * LAYOUT.page_bytes
    arena = allocate(3 * size, device)
    separate = [bytes_at(arena.data_ptr() + layer * size, size, device) for layer in range(3)]
    one, three = (
        memory_of(KVPool.wrap(LAYOUT, [layer.view(32, 4, -1) for layer in layers])).regions
        for layers in (arena.chunk(3), separate)
    )
    assert [region.length for region in one] == [3 * size]
    assert [region.length for region in three] == ([3 * size] if device.type == "cpu" else [size] * 3)
    assert (join_regions(three), join_regions([*one, *three])) == (three, one)
