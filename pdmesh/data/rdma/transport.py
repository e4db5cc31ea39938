"""Both ends of RDMA: the pools are registered once, and each reader gets a queue pair."""

import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Self

import numpy as np

from pdmesh.data.rdma import ports
from pdmesh.data.rdma.handshake import (
    PROOF_BYTES,
    TOKEN_BYTES,
    RdmaHandshakeReply,
    RdmaHandshakeRequest,
    RegisteredRegion,
    validate_reply,
)
from pdmesh.data.rdma.link import RdmaLink
from pdmesh.data.rdma.nic import Nic
from pdmesh.data.rdma.queues import Requester, Responder
from pdmesh.data.rdma.requests import MemoryKeys, RequestPlanner
from pdmesh.data.rdma.verbs import ACCESS_LOCAL_WRITE, ACCESS_REMOTE_READ
from pdmesh.data.transport import Disconnect, Link, Transport, TransportContext
from pdmesh.errors import TransferError, Unavailable

log = logging.getLogger(__name__)

REPEATS = PROOF_BYTES // TOKEN_BYTES


class RdmaTransport(Transport[RdmaHandshakeRequest, RdmaHandshakeReply]):
    """The transport over InfiniBand or RoCE. The owner's NIC answers reads without its processor."""

    name = "rdma"
    reaches_gpu = True
    min_piece_bytes = 16 << 10  # one core cannot post smaller ones as fast as a NIC reads them
    request_type = RdmaHandshakeRequest
    reply_type = RdmaHandshakeReply

    def __init__(self, context: TransportContext, nic: Nic) -> None:
        self._context = context
        self._nic = nic
        bases = np.concatenate([source.base_array.ravel() for source in context.sources])
        local = []
        self._shared = []  # the regions that peers may read, under their remote keys
        for region in context.regions:
            shared = bool(((bases >= region.address) & (bases < region.address + region.length)).any())
            ours, theirs = nic.register(region, shared=shared)
            local.append(ours)
            if shared:
                self._shared.append(theirs)
        self._keys = MemoryKeys(local)
        self._token = secrets.token_bytes(TOKEN_BYTES)
        self._proof = nic.buffer(PROOF_BYTES, ACCESS_REMOTE_READ)
        self._proof.write(self._token * REPEATS, PROOF_BYTES)

    @classmethod
    async def open(cls, context: TransportContext) -> Self:
        """Open a port and register the memory, which blocks the loop once, at start-up.

        Registering holds the GIL, so a thread would not help.
        """
        nic = Nic(ports.select(context.config, context.regions).own[0], context.config.rdma_traffic_class)
        try:
            transport = cls(context, nic)
        except BaseException:
            nic.close()
            raise
        log.info("RDMA uses %s", nic.port)
        return transport

    def accept(self, request: RdmaHandshakeRequest) -> tuple[RdmaHandshakeReply, Disconnect]:
        queue = Responder(self._nic)
        try:
            queue.connect(request.end)
        except BaseException:
            queue.close()
            raise
        proof = RegisteredRegion(self._proof.buf, PROOF_BYTES, self._proof.buf, self._proof.rkey)
        first, *more = self._context.sources
        reply = RdmaHandshakeReply(
            queue.info, first, tuple(self._shared), proof, self._token, tuple(more) or None
        )
        return reply, queue.close

    async def connect(
        self, host: str, handshake: Callable[[RdmaHandshakeRequest], Awaitable[RdmaHandshakeReply]]
    ) -> Link:
        async with contextlib.AsyncExitStack() as on_failure:
            queue = Requester(self._nic)
            on_failure.callback(queue.close)
            reply = await handshake(RdmaHandshakeRequest(queue.info))
            validate_reply(reply)
            limits = queue.connect(reply.end)
            planner = RequestPlanner(
                reply.geometries, MemoryKeys(reply.windows), self._keys, limits.max_message
            )
            link = RdmaLink(queue, planner, self._context.config.silence_seconds)
            on_failure.push_async_callback(link.close)
            await self._trial_read(link, reply)
            on_failure.pop_all()
        return link

    async def _trial_read(self, link: RdmaLink, reply: RdmaHandshakeReply) -> None:
        """Read the owner's token, and one byte of its pool, which may lie behind another PCI path."""
        proof, pool = reply.proof, reply.windows[0]
        with self._nic.buffer(PROOF_BYTES + 1, ACCESS_LOCAL_WRITE) as scratch:
            requests = [
                (proof.key, proof.iova, scratch.lkey, scratch.buf, PROOF_BYTES),
                (pool.key, pool.iova, scratch.lkey, scratch.buf + PROOF_BYTES, 1),
            ]
            try:
                await link.perform(np.array(requests, dtype=np.int64).T)
                if scratch.read(PROOF_BYTES, 0) != reply.token * REPEATS:
                    raise TransferError("the wrong bytes came")
            except TransferError as error:
                raise Unavailable(
                    f"a trial read from {reply.end.address} through {self._nic.port} did not work: {error}. "
                    "Check the route and the MTU between them, or choose other ports with "
                    "transfer.rdma_device or transfer.rdma_subnet"
                ) from None

    async def close(self) -> None:
        self._nic.close()
