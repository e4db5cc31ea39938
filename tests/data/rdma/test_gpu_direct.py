"""GPUDirect's own test on the lazy GPU, with a copy in place of the NIC. tests/rdma runs it on real verbs."""

import ctypes
from types import SimpleNamespace

import pytest

from pdmesh import Unavailable
from pdmesh.data.rdma import gpu_direct
from pdmesh.data.rdma.gpu_direct import PATTERN_BYTES, prove_gpu_direct

pytestmark = pytest.mark.lazy_gpu_only


async def prove(device, monkeypatch, written=PATTERN_BYTES, read=PATTERN_BYTES):
    async def exchange(nic, port, host, gpu, *, as_dma_buf):
        assert (gpu.device, as_dma_buf) == (device, True)
        ctypes.memmove(gpu.address + PATTERN_BYTES, host.address, written)
        ctypes.memmove(host.address + PATTERN_BYTES, gpu.address, read)

    monkeypatch.setattr(gpu_direct, "_exchange", exchange)
    await prove_gpu_direct(None, SimpleNamespace(name="mlx5_0:1"), device, as_dma_buf=True)


async def test_a_nic_that_moves_every_byte_passes(gpu, monkeypatch):
    await prove(gpu.device, monkeypatch)


@pytest.mark.parametrize(("way", "why"), [("written", "did not reach the GPU"), ("read", "out of the GPU")])
async def test_one_lost_byte_in_either_direction_fails(gpu, monkeypatch, way, why):
    with pytest.raises(Unavailable, match=f"between mlx5_0:1 and cuda:1: .*{why}.*ACS"):
        await prove(gpu.device, monkeypatch, **{way: PATTERN_BYTES - 1})
