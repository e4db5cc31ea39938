"""One copy between two processes on one host, with process_vm_readv. It serves any host memory."""

import os
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from pdmesh.data import iovec
from pdmesh.data.plan import ADDRESSES, Geometry, paired_runs
from pdmesh.data.transport import Disconnect, Link, Read, ThreadedLink, Transport, TransportContext
from pdmesh.errors import ProtocolError, Unavailable

PROOF_BYTES = 16
HOW_TO_ALLOW = (
    "shm needs both ends in one pid namespace, under one user, with permission to ptrace "
    "(kernel.yama.ptrace_scope=0, or CAP_SYS_PTRACE)"
)


@dataclass(frozen=True)
class ShmHandshakeRequest:
    boot_id: str


@dataclass(frozen=True)
class ShmHandshakeReply:
    pid: int
    proof: bytes
    proof_address: int
    geometry: Geometry


class ShmTransport(Transport[ShmHandshakeRequest, ShmHandshakeReply]):
    name = "shm"
    request_type = ShmHandshakeRequest
    reply_type = ShmHandshakeReply

    def __init__(self, site: TransportContext, boot_id: str) -> None:
        self._site = site
        self._boot_id = boot_id

    @classmethod
    async def open(cls, site: TransportContext) -> Self:
        return cls(site, probe())

    def accept(self, ask: ShmHandshakeRequest) -> tuple[ShmHandshakeReply, Disconnect]:
        if ask.boot_id != self._boot_id:
            raise Unavailable("the peers are on different hosts")
        # In the reader's pid namespace our pid may be another process, even a fork of this one with the same
        # addresses. Only this process holds these bytes, made just now.
        proof = np.frombuffer(secrets.token_bytes(PROOF_BYTES), dtype=np.uint8).copy()
        answer = ShmHandshakeReply(os.getpid(), proof.tobytes(), proof.ctypes.data, self._site.source)
        return answer, lambda: proof.fill(0)

    async def connect(
        self, host: str, handshake: Callable[[ShmHandshakeRequest], Awaitable[ShmHandshakeReply]]
    ) -> Link:
        answer = await handshake(ShmHandshakeRequest(self._boot_id))
        if answer.geometry.flaw or answer.pid not in range(2**31) or answer.proof_address not in ADDRESSES:
            raise ProtocolError(f"the peer's shm handshake has a bad {answer.geometry.flaw or 'proof'}")
        try:
            found = _peek(answer.pid, answer.proof_address)
        except OSError as error:
            raise Unavailable(f"cannot read process {answer.pid}: {error.strerror}; {HOW_TO_ALLOW}") from None
        if found != answer.proof:
            raise Unavailable(f"process {answer.pid} here is not the peer; {HOW_TO_ALLOW}")
        return _ShmLink(answer, self._site.config.streams)

    async def close(self) -> None:
        """Nothing runs at the owner's end."""


class _ShmLink(ThreadedLink):
    """Should the owner die and its pid be reused, no owner confirms the lease, so no such byte is trusted."""

    def __init__(self, owner: ShmHandshakeReply, streams: int) -> None:
        super().__init__("shm", streams)
        self._owner = owner

    def _read(self, read: Read) -> None:
        iovec.read_process(self._owner.pid, *paired_runs(read.source(self._owner.geometry), read.into))


def probe() -> str:
    """This host's identity, if it has the call at all. Whether a peer may be read shows only on trying."""
    own = np.zeros(PROOF_BYTES, dtype=np.uint8)
    try:
        _peek(os.getpid(), own.ctypes.data)
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError as error:
        raise Unavailable(
            f"process_vm_readv does not work here ({error.strerror}): it needs Linux, and a container "
            "profile that allows it"
        ) from None


def _peek(pid: int, address: int) -> bytes:
    found = np.zeros(PROOF_BYTES, dtype=np.uint8)
    iovec.read_process(pid, np.array([[address, PROOF_BYTES]], dtype=np.int64), iovec.run_of(found))
    return found.tobytes()
