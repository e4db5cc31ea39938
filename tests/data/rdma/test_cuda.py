"""The calls of the CUDA driver, against a stand-in that records them."""

import ctypes
import mmap
import os
from types import SimpleNamespace

import pytest
import torch

from pdmesh import Unavailable
from pdmesh.data.memory import Region
from pdmesh.data.rdma import cuda
from pdmesh.data.rdma.nic import Nic

GPU = torch.device("cuda", 0)


@pytest.fixture
def library(monkeypatch):
    class Library(SimpleNamespace):
        def __getattr__(self, name):
            return lambda *arguments: self.calls.append(name)

    library = Library(calls=[])
    monkeypatch.setattr(ctypes, "PyDLL", lambda name: library)
    return library


def test_gpu_memory_is_exported_in_whole_pages_and_the_context_is_given_back(library):
    def export(fd, address, length, kind, flags):
        fd._obj.value = 42
        library.calls.append((address.value, length.value))

    library.cuMemGetHandleForAddressRange = export
    page = mmap.PAGESIZE
    region = Region((1 << 40) + 512, page, GPU)
    assert cuda.CudaDriver().export(region) == (42, 512)
    assert library.calls[-4:] == [
        "cuCtxPushCurrent_v2",
        (1 << 40, 2 * page),
        "cuCtxPopCurrent_v2",
        "cuDevicePrimaryCtxRelease_v2",
    ]
    library.cuMemGetHandleForAddressRange = lambda *arguments: 801
    with pytest.raises(Unavailable, match="cuMemGetHandleForAddressRange failed with 801"):
        cuda.CudaDriver().export(region)
    assert library.calls[-1] == "cuDevicePrimaryCtxRelease_v2"


@pytest.mark.parametrize(("ordering", "options", "flushed"), [(0, 3, True), (100, 3, False), (0, 2, False)])
def test_only_a_gpu_that_needs_a_flush_and_has_one_is_flushed(library, ordering, options, flushed):
    def attribute(value, which, device):
        value._obj.value = {117: options, 118: ordering}[which]

    library.cuDeviceGetAttribute = attribute
    flush = cuda.write_flusher(GPU)
    assert bool(flush) == flushed
    if flush:
        flush()
        assert library.calls[-4:-1] == [
            "cuCtxPushCurrent_v2",
            "cuFlushGPUDirectRDMAWrites",
            "cuCtxPopCurrent_v2",
        ]


def test_a_pyverbs_that_takes_no_dma_buf_is_named(library):
    def export(fd, *_):
        fd._obj.value = os.open(os.devnull, os.O_RDONLY)

    def old_dma_buf_mr(*_):
        raise TypeError("Argument 'dmabuf' has incorrect type")

    library.cuMemGetHandleForAddressRange = export
    nic = object.__new__(Nic)
    nic.name, nic.pd = "mlx5_0", None
    nic.verbs = SimpleNamespace(mr=SimpleNamespace(DmaBufMR=old_dma_buf_mr), Error=OSError)
    with pytest.raises(Unavailable, match="older than release 44"):
        nic.register(Region(1 << 40, 4096, GPU), shared=True, as_dma_buf=True)
