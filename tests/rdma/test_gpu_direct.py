"""The test that GPUDirect must pass, on real verbs. The "GPU" is host memory."""

import contextlib

import pytest
import torch

from pdmesh import Connector, KVPool, Unavailable
from pdmesh.config.schema import TransferConfig
from pdmesh.data.memory import HOST
from pdmesh.data.rdma import gpu_direct, transport
from pdmesh.data.rdma.nic import Nic
from pdmesh.data.rdma.ports import select
from tests.pools import LAYOUT, filled, same
from tests.rdma.fabric import OWNER, READER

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


@pytest.mark.parametrize("sound", [True, False])
async def test_a_gpu_pool_is_read_directly_only_if_the_test_passes(gpu, monkeypatch, caplog, sound):
    async def dropping_everything(*arguments, as_dma_buf):
        pass

    flushes = []
    monkeypatch.setattr(transport, "write_flusher", lambda device: lambda: flushes.append(device))
    if not sound:
        monkeypatch.setattr(gpu_direct, "_exchange", dropping_everything)
    source, into = filled(device=gpu.device), KVPool(LAYOUT, 8, device=gpu.device)
    options = {"transport": "rdma", "staging_mib": 1, "silence_seconds": 60}
    async with (
        Connector(source, **options, **OWNER) as prefill,
        Connector(into, **options, **READER) as decode,
    ):
        done = await decode.load((await prefill.offer([7, 3])).manifest, [0, 1])
    assert same(source, [7, 3], into, [0, 1])
    assert (done.transport, done.staged, flushes) == ("rdma", not sound, [gpu.device] * sound)
    assert ("GPUDirect failed its test" in caplog.text) != sound
