"""The shm transport: one copy between two processes on one host, with process_vm_readv."""

import os
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from pdmesh.data import iovec
from pdmesh.data.plan import ADDRESSES, Geometry, paired_runs
from pdmesh.data.transport import Cutoff, Disconnect, Link, Read, ThreadedLink, Transport, TransportContext
from pdmesh.errors import ProtocolError, Unavailable

PROOF_BYTES = 16
HOW_TO_ALLOW = (
    "shm needs both ends in one pid namespace, under one user, with permission to ptrace "
    "(kernel.yama.ptrace_scope=0, or CAP_SYS_PTRACE)"
)


@dataclass(frozen=True)
class ShmHandshakeRequest:
    """The reader's host, which must be the owner's too."""

    boot_id: str


@dataclass(frozen=True)
class ShmHandshakeReply:
    """The owner's process and pools, and random bytes at an address, by which a reader recognises it."""

    pid: int
    proof: bytes
    proof_address: int
    geometry: Geometry  # of the first group
    more_geometries: tuple[Geometry, ...] | None = None

    @property
    def geometries(self) -> tuple[Geometry, ...]:
        return self.geometry, *(self.more_geometries or ())


class ShmTransport(Transport[ShmHandshakeRequest, ShmHandshakeReply]):
    """The transport within one host. It serves any host memory, and the owner does no work for a read."""

    name = "shm"
    request_type = ShmHandshakeRequest
    reply_type = ShmHandshakeReply

    def __init__(self, context: TransportContext, boot_id: str) -> None:
        self._context = context
        self._boot_id = boot_id

    @classmethod
    async def open(cls, context: TransportContext) -> Self:
        return cls(context, probe())

    def accept(self, request: ShmHandshakeRequest) -> tuple[ShmHandshakeReply, Disconnect]:
        if request.boot_id != self._boot_id:
            raise Unavailable("the peers are on different hosts")
        # In the reader's pid namespace our pid may be another process, even a fork of this one with the same
        # addresses. Only this process holds these bytes, made just now.
        proof = np.frombuffer(secrets.token_bytes(PROOF_BYTES), dtype=np.uint8).copy()
        first, *more = self._context.sources
        reply = ShmHandshakeReply(os.getpid(), proof.tobytes(), proof.ctypes.data, first, tuple(more) or None)
        return reply, lambda: proof.fill(0)

    async def connect(
        self, host: str, handshake: Callable[[ShmHandshakeRequest], Awaitable[ShmHandshakeReply]]
    ) -> Link:
        reply = await handshake(ShmHandshakeRequest(self._boot_id))
        for geometry in reply.geometries:
            if geometry.invalid_part:
                raise ProtocolError(f"the peer's shm handshake has a bad {geometry.invalid_part}")
        if reply.pid not in range(2**31) or reply.proof_address not in ADDRESSES:
            raise ProtocolError("the peer's shm handshake has a bad proof")
        try:
            found = _read_proof(reply.pid, reply.proof_address)
        except OSError as error:
            raise Unavailable(f"cannot read process {reply.pid}: {error.strerror}; {HOW_TO_ALLOW}") from None
        if found != reply.proof:
            raise Unavailable(f"process {reply.pid} here is not the peer; {HOW_TO_ALLOW}")
        return _ShmLink(reply, self._context.config.streams)

    async def close(self) -> None:
        """Nothing runs at the owner's end."""


class _ShmLink(ThreadedLink):
    """A link that copies straight out of the owner's address space.

    Should the owner die and its pid be reused, no owner confirms the lease, so no such byte is trusted.
    """

    def __init__(self, owner: ShmHandshakeReply, streams: int) -> None:
        super().__init__("shm", streams)
        self._pid = owner.pid
        self._sources = owner.geometries

    def _read(self, read: Read, cutoff: Cutoff) -> None:
        remote, local = paired_runs(read.source(self._sources), read.into)
        iovec.read_process(self._pid, remote, local)


def probe() -> str:
    """This host's identity, if it has the call at all. Whether a peer may be read shows only on trying."""
    own = np.zeros(PROOF_BYTES, dtype=np.uint8)
    try:
        _read_proof(os.getpid(), own.ctypes.data)
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError as error:
        raise Unavailable(
            f"process_vm_readv does not work here ({error.strerror}): it needs Linux, and a container "
            "profile that allows it"
        ) from None


def _read_proof(pid: int, address: int) -> bytes:
    found = np.zeros(PROOF_BYTES, dtype=np.uint8)
    iovec.read_process(pid, np.array([[address, PROOF_BYTES]], dtype=np.int64), iovec.run_of(found))
    return found.tobytes()
