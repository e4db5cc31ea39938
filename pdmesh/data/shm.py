"""The shm transport: one copy between two processes on one host, with process_vm_readv."""

import asyncio
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from pdmesh.data import iovec
from pdmesh.data.mailbox import NAME_PREFIX, PASSWORD_BYTES, Mailbox
from pdmesh.data.plan import ADDRESSES, Geometry, paired_runs
from pdmesh.data.slots import BUCKET_BYTES, bucket_offset
from pdmesh.data.transport import (
    SMALL_BYTES,
    Confirmation,
    Cutoff,
    Disconnect,
    Link,
    Read,
    ThreadedLink,
    Transport,
    TransportContext,
    Verdict,
)
from pdmesh.errors import ProtocolError, Unavailable

T = TypeVar("T")
PROOF_BYTES = PASSWORD_BYTES  # a reader's proof is also its password to the owner's mailbox
STALL_SECONDS = 0.05  # once a read has held the loop so long, none is made there for WARY_SECONDS
WARY_SECONDS = 60.0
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
    proof: bytes = field(repr=False)
    proof_address: int
    geometry: Geometry  # of the first group
    more_geometries: tuple[Geometry, ...] | None = None
    slots_address: int | None = None
    mailbox: bytes = b""  # where releases go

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
        self._mailbox = Mailbox(self._reject)
        self._share = _LoopShare()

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
        reply = ShmHandshakeReply(
            os.getpid(),
            proof.tobytes(),
            proof.ctypes.data,
            first,
            tuple(more) or None,
            self._context.slots.region.address,
            self._mailbox.name,
        )

        def disconnect() -> None:
            proof.fill(0)
            self._mailbox.dismiss(reply.proof)

        return reply, disconnect

    def deliver_releases(self, reply: ShmHandshakeReply, deliver: Callable[[bytes], None]) -> None:
        self._mailbox.admit(reply.proof, deliver)

    def collect_releases(self) -> None:
        self._mailbox.collect()

    async def connect(
        self, host: str, handshake: Callable[[ShmHandshakeRequest], Awaitable[ShmHandshakeReply]]
    ) -> Link:
        reply = await handshake(ShmHandshakeRequest(self._boot_id))
        for geometry in reply.geometries:
            if geometry.invalid_part:
                raise ProtocolError(f"the peer's shm handshake has a bad {geometry.invalid_part}")
        if reply.pid not in range(2**31) or reply.proof_address not in ADDRESSES:
            raise ProtocolError("the peer's shm handshake has a bad proof")
        if (reply.slots_address or 0) not in ADDRESSES:
            raise ProtocolError("the peer's shm handshake has bad slots")
        if reply.mailbox and not reply.mailbox.startswith(NAME_PREFIX):  # so we write to no other program
            raise ProtocolError("the peer's shm handshake has a bad mailbox")
        try:
            found = iovec.read_bytes(reply.pid, reply.proof_address, PROOF_BYTES)
        except OSError as error:
            raise Unavailable(f"cannot read process {reply.pid}: {error.strerror}; {HOW_TO_ALLOW}") from None
        if found != reply.proof:
            raise Unavailable(f"process {reply.pid} here is not the peer; {HOW_TO_ALLOW}")
        return _ShmLink(reply, self._context.config.streams, self._mailbox, self._share)

    async def close(self) -> None:
        self._mailbox.close()

    def _reject(self) -> None:
        self.rejected += 1


class _LoopShare:
    """The event loop's time that all links may take for copies: one short copy in each of its turns."""

    def __init__(self) -> None:
        self.taken = False


class _ShmLink(ThreadedLink):
    """A link that copies straight out of the owner's address space.

    Should the owner die and its pid be reused, that process has no token of its leases, so no such byte is
    trusted. A short copy is made on the event loop, since waking a thread would take longer.
    """

    def __init__(self, owner: ShmHandshakeReply, streams: int, mailbox: Mailbox, share: _LoopShare) -> None:
        super().__init__("shm", streams)
        self.confirms = owner.slots_address is not None
        self._owner = owner
        self._sources = owner.geometries
        self._mailbox = mailbox
        self._share = share
        self._never = Cutoff()
        self._threads_until = 0.0

    async def read_slots(self, offset: int, nbytes: int) -> bytes | None:
        if not self.confirms:
            return None
        if time.monotonic() < self._threads_until:
            return await self._on_thread(lambda _: self._peek(offset, nbytes), nbytes)
        return self._on_loop(lambda _: self._peek(offset, nbytes))

    async def confirm(self, confirmation: Confirmation) -> Verdict:
        verdict = await super().confirm(confirmation)
        return self._release(confirmation) if verdict is Verdict.INTACT else verdict

    async def read_and_confirm(self, read: Read, confirmation: Confirmation) -> Verdict:
        def job(cutoff: Cutoff) -> Verdict:
            self._read(read, cutoff)
            token = confirmation.token
            intact = token in self._peek(bucket_offset(token), BUCKET_BYTES)
            return self._release(confirmation) if intact else Verdict.UNKNOWN

        nbytes = read.into.nbytes
        if nbytes > SMALL_BYTES or self._share.taken or time.monotonic() < self._threads_until:
            return await self._on_thread(job, nbytes)
        self._share.taken = True
        try:
            verdict = self._on_loop(job)
            await asyncio.sleep(0)
        finally:
            self._share.taken = False
        return verdict

    def _on_loop(self, job: Callable[[Cutoff], T]) -> T:
        """The kernel makes a read wait while the owner swaps or forks. Then threads take over for a while."""
        began = time.monotonic()
        try:
            return self._run(job, self._never)
        finally:
            if (now := time.monotonic()) - began > STALL_SECONDS:
                self._threads_until = now + WARY_SECONDS

    def _read(self, read: Read, cutoff: Cutoff) -> None:
        remote, local = paired_runs(read.source(self._sources), read.into)
        iovec.read_process(self._owner.pid, remote, local)

    def _peek(self, offset: int, nbytes: int) -> bytes:
        return iovec.read_bytes(self._owner.pid, (self._owner.slots_address or 0) + offset, nbytes)

    def _release(self, confirmation: Confirmation) -> Verdict:
        sent = self._mailbox.send(self._owner.mailbox, self._owner.proof, confirmation.release)
        return Verdict.RELEASED if sent else Verdict.INTACT


def probe() -> str:
    """This host's identity, if it has the call at all. Whether a peer may be read shows only on trying."""
    own = np.zeros(PROOF_BYTES, dtype=np.uint8)
    try:
        iovec.read_bytes(os.getpid(), own.ctypes.data, PROOF_BYTES)
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError as error:
        raise Unavailable(
            f"process_vm_readv does not work here ({error.strerror}): it needs Linux, and a container "
            "profile that allows it"
        ) from None
