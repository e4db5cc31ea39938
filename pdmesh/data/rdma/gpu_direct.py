"""The test that a NIC and a GPU exchange the right bytes, which GPUDirect must pass before it carries KV.

ACS or an IOMMU can break that PCIe path in one direction. Writes on it are not acknowledged, so one that is
dropped may still complete as a success.
"""

import contextlib
import secrets

import torch

from pdmesh.data.device import on_device
from pdmesh.data.memory import HOST, Region
from pdmesh.data.rdma.nic import Nic, Registration
from pdmesh.data.rdma.path import Path
from pdmesh.data.rdma.ports import Port
from pdmesh.data.rdma.posting import KeyedRequests
from pdmesh.data.rdma.queues import Requester, Responder
from pdmesh.errors import TransferError, Unavailable
from pdmesh.threads import in_thread

PATTERN_BYTES = 64 << 10  # one of a GPU's pages
SENT, RECEIVED = range(2)  # the rows of each buffer
ADVICE = "Check that the IOMMU is off or passes through, and that ACS is off on the PCI bridges between them"


async def prove_gpu_direct(nic: Nic, port: Port, device: torch.device, *, as_dma_buf: bool) -> None:
    """Send a pattern each way between the host and `device` through the NIC, or raise Unavailable."""
    patterns = torch.frombuffer(bytearray(secrets.token_bytes(2 * PATTERN_BYTES)), dtype=torch.uint8)
    to_gpu, from_gpu = patterns.view(2, PATTERN_BYTES)
    host = torch.stack([to_gpu, ~from_gpu])  # so every byte that does not arrive is wrong

    def upload() -> torch.Tensor:
        with on_device(device):
            return torch.stack([from_gpu, ~to_gpu]).to(device)  # it returns once the bytes are there

    def download() -> torch.Tensor:
        with on_device(device):
            return gpu[RECEIVED].clone().to(HOST)  # a kernel reads it, as one will read the KV

    try:
        gpu = await in_thread(upload)
        await _exchange(nic, port, _region(host), _region(gpu), as_dma_buf=as_dma_buf)
        if not torch.equal(host[RECEIVED], from_gpu):
            raise TransferError("the NIC read the wrong bytes out of the GPU")
        if not torch.equal(await in_thread(download), to_gpu):
            raise TransferError("what the NIC wrote did not reach the GPU")
    except (TransferError, Unavailable, RuntimeError) as error:  # torch's are RuntimeErrors
        raise Unavailable(
            f"GPUDirect failed its test between {port.name} and {device}: {error}. {ADVICE}"
        ) from None


async def _exchange(nic: Nic, port: Port, host: Region, gpu: Region, *, as_dma_buf: bool) -> None:
    """Read each buffer's first row into the other's second, over a queue pair from the port to itself."""
    async with contextlib.AsyncExitStack() as stack:
        in_host = nic.register(host, shared=True)
        stack.callback(in_host.mr.close)
        in_gpu = nic.register(gpu, shared=True, as_dma_buf=as_dma_buf)
        stack.callback(in_gpu.mr.close)
        responder = stack.enter_context(contextlib.closing(Responder(nic, port, count=1)))
        requester = stack.enter_context(contextlib.closing(Requester(nic, port, count=1)))
        responder.connect(requester.info)
        requester.connect(responder.info)
        path = Path(requester, [], [], nic.config.silence_seconds)
        stack.push_async_callback(path.close)
        await path.trial([_read(in_host, in_gpu), _read(in_gpu, in_host)])


def _read(source: Registration, into: Registration) -> KeyedRequests:
    remote = source.remote.iova + SENT * PATTERN_BYTES
    local = into.local.iova + RECEIVED * PATTERN_BYTES
    return KeyedRequests(source.remote.key, into.local.key, [remote], [local], [PATTERN_BYTES])


def _region(buffer: torch.Tensor) -> Region:
    return Region(buffer.data_ptr(), buffer.nbytes, buffer.device)
