"""Both ends of ipc: the owner shares its pools once, and a reader maps them after a trial."""

import asyncio
import hashlib
import logging
import os
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch

from pdmesh.data.ipc import sharing
from pdmesh.data.ipc.link import IpcLink, MappedPools
from pdmesh.data.ipc.sharing import SharedAllocation
from pdmesh.data.memory import Region, allocate
from pdmesh.data.plan import ADDRESSES, Geometry, Pages
from pdmesh.data.staging.copier import Copier
from pdmesh.data.transport import Disconnect, Link, Read, Transport, TransportContext
from pdmesh.errors import ConfigError, ProtocolError, TransferError, Unavailable
from pdmesh.tasks import uninterruptible
from pdmesh.threads import in_thread

log = logging.getLogger(__name__)

T = TypeVar("T")
PROOF_BLOCKS = 64
PROOF_BLOCK_BYTES = 4096
PROOF_BYTES = PROOF_BLOCKS * PROOF_BLOCK_BYTES
HOW_TO_SHARE = (
    "ipc needs a pool from torch's default allocator: not from cudaMallocAsync, "
    "nor vLLM's in sleep mode or with its extensible cache"
)
WRONG_BYTES = "a trial read of a peer's GPU memory gave the wrong bytes; check the IOMMU and ACS settings"
HOW_TO_MAP = (
    "ipc needs peer access between the two GPUs (see `nvidia-smi topo -p2p r`), and in containers, "
    "both GPUs and the host's IPC and pid namespaces in each"
)


@dataclass(frozen=True)
class IpcHandshakeRequest:
    """The reader's host, which must be the owner's too, and its process, which must not."""

    boot_id: str
    process: str


@dataclass(frozen=True)
class IpcHandshakeReply:
    """The owner's pools, and a pattern on the same GPU by which a reader tries the path."""

    gpu: str
    geometries: tuple[Geometry, ...]
    allocations: tuple[SharedAllocation, ...]
    proof: SharedAllocation
    seed: bytes  # of the pattern, which is at the start of `proof`


class IpcTransport(Transport[IpcHandshakeRequest, IpcHandshakeReply]):
    """The transport between GPUs of one host, or two processes on one GPU, over NVLink or PCIe.

    A pool that cannot be shared can still read from others.
    """

    name = "ipc"
    reaches_gpu = True
    request_type = IpcHandshakeRequest
    reply_type = IpcHandshakeReply

    def __init__(self, context: TransportContext) -> None:
        self._context = context
        self._device = context.device
        self._gpu = sharing.gpu_name(self._device)
        self._here = _this_process()
        self._copier = Copier(self._device)
        self._proof: torch.Tensor | None = None
        self._reply: IpcHandshakeReply | None = None
        self._why_unshared = ""
        self._why_unread: dict[str, str] = {}  # by the owner's GPU

    @property
    def fault(self) -> str:
        """Why this pool cannot be shared, or that a peer's gave the wrong bytes; or "".

        A peer that cannot be mapped is no fault: that is usual between containers.
        """
        return self._why_unshared or (WRONG_BYTES if WRONG_BYTES in self._why_unread.values() else "")

    @classmethod
    async def open(cls, context: TransportContext) -> Self:
        transport = cls(context)
        try:
            await transport._on_copy_thread(transport._share)
        except Unavailable as error:
            transport._why_unshared = f"{error.message}; {HOW_TO_SHARE}"
            log.warning("peers cannot read this pool over ipc: %s", transport._why_unshared)
        except BaseException:
            await transport.close()
            raise
        return transport

    def _share(self) -> None:
        seed = secrets.token_bytes(16)
        self._proof = allocate(PROOF_BYTES, self._device).copy_(_pattern(seed))
        geometries = tuple(self._context.sources)
        bases = {base for geometry in geometries for halves in geometry.bases for base in halves}
        (proof,) = sharing.export([self._proof.data_ptr()], self._device)
        self._reply = IpcHandshakeReply(
            self._gpu, geometries, sharing.export(bases, self._device), proof, seed
        )

    def accept(self, request: IpcHandshakeRequest) -> tuple[IpcHandshakeReply, Disconnect]:
        if request.boot_id != self._here.boot_id:
            raise Unavailable("the peers are on different hosts")
        if request.process == self._here.process:
            raise Unavailable("the peers are in one process, which cannot map its own GPU memory")
        if self._why_unshared:
            raise Unavailable(f"at the peer, {self._why_unshared}")
        assert self._reply
        return self._reply, lambda: None  # a handle cannot be taken back

    async def connect(
        self, host: str, handshake: Callable[[IpcHandshakeRequest], Awaitable[IpcHandshakeReply]]
    ) -> Link:
        reply = await handshake(self._here)
        _validate(reply)
        try:
            if await self._passes_trial(reply):
                link = await self._link(self._context.regions, reply.allocations, reply.geometries)
                self._why_unread.pop(reply.gpu, None)
                return link
            reason = WRONG_BYTES
        except (Unavailable, TransferError) as error:
            reason = f"{error.message}; {HOW_TO_MAP}"
        if self._why_unread.get(reply.gpu) != reason:  # it is tried again every minute
            log.warning("%s cannot read %s over ipc: %s", self._gpu, reply.gpu, reason)
        self._why_unread[reply.gpu] = reason
        raise Unavailable(reason)

    async def _link(
        self, ours: Sequence[Region], allocations: Sequence[SharedAllocation], geometries: Sequence[Geometry]
    ) -> IpcLink:
        pools = MappedPools(ours)
        link = IpcLink(self._copier, pools)
        try:
            await self._on_copy_thread(lambda: pools.map(allocations, geometries))
        except BaseException:
            await link.close()
            raise
        return link

    async def _passes_trial(self, reply: IpcHandshakeReply) -> bool:
        """Read the pattern as KV is read. Where an IOMMU breaks peer access, the driver may not say so."""
        landing = await self._on_copy_thread(lambda: allocate(PROOF_BYTES, self._device))
        region = Region(landing.data_ptr(), PROOF_BYTES, self._device)
        into = Pages(_proof_geometry(region.address), range(1), np.arange(PROOF_BLOCKS), range(1))
        link = await self._link([region], [reply.proof], [_proof_geometry(reply.proof.address)])
        try:
            await link.read(Read("", into.layers, range(PROOF_BLOCKS), into.blocks, into.heads, into))
        finally:
            await link.close()
        return torch.equal(await self._on_copy_thread(landing.cpu), _pattern(reply.seed))

    async def _on_copy_thread(self, job: Callable[[], T]) -> T:
        results: list[T] = []
        try:
            await uninterruptible(asyncio.wrap_future(self._copier.submit(lambda: results.append(job()))))
        except (RuntimeError, ConfigError) as error:  # no thread or no memory is to be had, or the GPU failed
            raise Unavailable(sharing.first_line(error)) from None
        return results[0]

    async def close(self) -> None:
        await in_thread(self._copier.close)
        self._proof = None


def _this_process() -> IpcHandshakeRequest:
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return IpcHandshakeRequest(boot_id, f"{os.getpid()} in {Path('/proc/self/ns/pid').readlink()}")
    except OSError as error:
        raise Unavailable(f"it needs Linux, with /proc: {error}") from None


def _pattern(seed: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(hashlib.shake_128(seed).digest(PROOF_BYTES)), dtype=torch.uint8)


def _proof_geometry(address: int) -> Geometry:
    size = PROOF_BLOCK_BYTES
    return Geometry(((address,),), (1, 1, 1, size), size, size, size)


def _validate(reply: IpcHandshakeReply) -> None:
    for geometry in reply.geometries:
        if geometry.invalid_part:
            raise ProtocolError(f"the peer's ipc handshake has a bad {geometry.invalid_part}")
    for each in (reply.proof, *reply.allocations):
        if not all(number in ADDRESSES for number in (each.address, each.nbytes, each.offset)):
            raise ProtocolError("the peer's ipc handshake has a bad allocation")
