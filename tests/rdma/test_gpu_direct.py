"""The test that GPUDirect must pass, on real verbs. The "GPU" is host memory."""

import contextlib

import pytest
import torch

from pdmesh import Unavailable
from pdmesh.config.schema import TransferConfig
from pdmesh.data.memory import HOST
from pdmesh.data.rdma import gpu_direct
from pdmesh.data.rdma.nic import Nic
from pdmesh.data.rdma.ports import select
from tests.rdma.fabric import READER

pytestmark = pytest.mark.rdma


async def prove():
    config = TransferConfig(**READER)
    (port,) = select(config).own
    with contextlib.closing(Nic(port.device, config)) as nic:
        await gpu_direct.prove_gpu_direct(nic, port, HOST, as_dma_buf=False)


async def test_a_sound_path_passes():
    await prove()


@pytest.mark.parametrize(
    ("reads_work", "why"), [(True, "what the NIC wrote did not reach"), (False, "the wrong bytes out of")]
)
async def test_a_nic_whose_transfers_succeed_but_miss_the_gpu_fails(monkeypatch, reads_work, why):
    decoys, region = [], gpu_direct._region

    def astray(buffer):
        decoys.append(buffer.clone() if reads_work else torch.zeros_like(buffer))
        return region(decoys[1] if len(decoys) == 2 else buffer)  # the second is the GPU's

    monkeypatch.setattr(gpu_direct, "_region", astray)
    with pytest.raises(Unavailable, match=f"GPUDirect failed its test between rxe0:1 and cpu: .*{why}"):
        await prove()
